"""What the plans for a model's calls have been."""

from dataclasses import dataclass, field

from logitless.hf.backbone.memory.budget import AUTO, in_units


@dataclass
class MemoryReport:
    """`report.memory`. It counts the calls with gradients."""

    budget: int | str
    """"auto" or bytes, as asked for."""
    limit_bytes: int = 0
    """What the last plan had to stay within, weights and all."""
    planned_calls: int = 0
    """Not those that were replayed, which have the plan of their recording."""
    unplanned_calls: dict[str, int] = field(default_factory=dict)
    """How many calls were left to the model's own checkpointing, for each reason."""
    layers_run: int = 0
    """The decoder layers of all planned and replayed calls."""
    layers_recomputed: int = 0
    """How many of those were recomputed. Checkpointing would have recomputed them all."""
    layers_offloaded: int = 0
    """How many of the recomputed ones had their input wait in host memory."""
    tiled_calls: int = 0
    peak_bytes: int = 0
    """The highest peak that a plan has expected."""
    host_bytes: int = 0
    """The host memory that offloading holds."""
    last_plan: str = ""

    def rows(self) -> list[tuple[str, str]]:
        asked = AUTO if isinstance(self.budget, str) else in_units(self.budget)
        rows = [("memory", f"{asked}: {self.summary()}" if self.planned_calls else asked)]
        rows += [("", f"last call: {self.last_plan}")] if self.last_plan else []
        return rows + [("", f"not planned: {count} x {reason}") for reason, count in self.unplanned_calls.items()]

    def summary(self) -> str:
        """Say in one line what the planned calls did."""
        parts = [f"recomputed {self.layers_recomputed / max(self.layers_run, 1):.0%} of the layers' work"]
        if self.layers_offloaded:
            parts.append(f"offloaded to {in_units(self.host_bytes)} of host memory")
        if self.tiled_calls:
            parts.append(f"tiled the MLP in {self.tiled_calls} of {self.planned_calls} calls")
        return f"{', '.join(parts)}; planned for up to {in_units(self.peak_bytes)} of {in_units(self.limit_bytes)}"
