"""The config's `dpo` section. TRL has options of the same names, but finds their faults once a model has loaded."""

import dataclasses
import math
from typing import Literal

from logitless.finetune.errors import brief, suggestion

# These depend only on the difference of the two rewards, so another divergence can take the place of reverse KL.
OF_THE_MARGIN = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo", "sft")
SORTING = ("aot", "aot_unpaired")
LOSSES = (*OF_THE_MARGIN, *SORTING, "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")
SMOOTHED = ("robust", "exo_pair", "udpo", *SORTING)


@dataclasses.dataclass(frozen=True)
class Dpo:
    beta: float = 0.1
    loss_type: str | list[str] = "sigmoid"
    loss_weights: list[float] | None = None
    label_smoothing: float = 0.0
    ld_alpha: float | None = None
    use_weighting: bool = False
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    discopop_tau: float = 0.05
    router_aux_loss_coef: float | None = None
    disable_dropout: bool = True

    @property
    def losses(self) -> list[str]:
        return [name.lower() for name in ([self.loss_type] if isinstance(self.loss_type, str) else self.loss_type)]

    def __post_init__(self) -> None:
        for name in self.losses or [""]:
            if name not in LOSSES:
                raise ValueError(f"loss_type must be among {LOSSES}, not {brief(name)}.{suggestion(name, LOSSES)}")
        self.check_ranges()
        self.check_combinations(set(self.losses))

    def check_ranges(self) -> None:
        for key in ("beta", "discopop_tau"):
            if not 0 < (value := getattr(self, key)) < math.inf:
                raise ValueError(f"{key} must be above 0, not {value}.")
        if not 0 <= self.label_smoothing < 0.5:
            raise ValueError(f"label_smoothing must be at least 0 and below 0.5, not {self.label_smoothing}.")
        if not 0 <= (self.ld_alpha or 0) <= 1:
            raise ValueError(f"ld_alpha must be from 0 to 1, not {self.ld_alpha}.")
        if min([*(self.loss_weights or ()), self.router_aux_loss_coef or 0]) < 0:
            raise ValueError("neither loss_weights nor router_aux_loss_coef can be negative.")

    def check_combinations(self, losses: set[str]) -> None:
        if self.loss_weights is not None and len(self.loss_weights) != len(self.losses):
            raise ValueError(f"loss_weights is {self.loss_weights}, but needs a weight for each of {self.losses}.")
        if self.label_smoothing and losses.isdisjoint(SMOOTHED):
            raise ValueError(f"label_smoothing would be ignored, since only these losses use it: {SMOOTHED}.")
        if "exo_pair" in losses and not self.label_smoothing:
            raise ValueError("loss_type 'exo_pair' needs a label_smoothing above 0, such as 0.001.")
        if self.f_divergence_type != "reverse_kl" and not losses.issubset(OF_THE_MARGIN):
            raise ValueError(f"f_divergence_type {self.f_divergence_type!r} is only for these: {OF_THE_MARGIN}.")
        if self.use_weighting and not losses.isdisjoint(SORTING):
            raise ValueError(f"use_weighting weighs each pair, and {SORTING} sort them.")
