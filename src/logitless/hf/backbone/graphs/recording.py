"""One bucket's forward and backward graphs, and the autograd node that replays them.

Nothing that leaves this file is a graph's buffer: hidden states and gradients are copied out after each replay. They
reach `.grad` through autograd as usual, so accumulation, hooks and DDP work as they do without graphs. The embedding
stays outside the graphs, with its hooks and its large gradient.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from logitless.compat.autograd import retains_graph
from logitless.hf.backbone.graphs.buckets import TooLarge
from logitless.hf.backbone.graphs.frozen import Weights
from logitless.hf.backbone.graphs.pool import Pool
from logitless.hf.backbone.graphs.rehearsal import Rehearsal, Unrecordable
from logitless.hf.report import LayerCounts, Report
from logitless.ops.backend import autocast_dtype

LEAST_GAIN = 0.03
"""The share of an eager pass's time that a replay must save."""
TOLERANCE = 0.05
"""Between a replay and an eager pass. They run the same kernels, but attention's backward adds up in any order."""
FP8_TOLERANCE = 0.3
"""For gradients in FP8, where that order tips roundings, until two eager passes too differ by their whole error."""
_OPTIMISER_BYTES = 12
"""For each trained number: Adam's two moments and its gradient, which a first step has yet to allocate."""
Decoder = Callable[[Tensor, Tensor], Tensor]
"""Maps a table on the device and embeddings, [tokens, size], to hidden states, [tokens, hidden size]."""


class Recording:
    def __init__(self, pool: Pool, weights: Weights, report: Report) -> None:
        self.pool, self.weights, self.report = pool, weights, report
        self.parameters: list[nn.Parameter] = []
        """Those that get a gradient."""
        self.kept: list[Tensor] = []
        self._graphs: list[tuple[Any, LayerCounts]] = []
        self._gradients: list[tuple[Tensor, list[torch.Size]]] = []
        """A flat buffer for each dtype, and the shapes of the parameters that follow each other in it."""
        self._table: Tensor
        self._embeds: Tensor
        """The forward's input, and then its gradient."""
        self._hidden: Tensor
        """The forward's output, and then its gradient."""
        self._draws = self._embeds_get_gradient = False

    def __call__(self, table: Tensor, embeds: Tensor) -> Tensor:
        """Replay on a batch's table and embeddings. Those and the hidden states have a row for each real slot."""
        if len(self._graphs) == 1:
            return self.forward(table, embeds.detach())
        return _Replay.apply(_Call(self, table), embeds, *self.parameters)

    def _load(self, table: Tensor, embeds: Tensor) -> None:
        self._table.copy_(table, non_blocking=True)
        self._embeds[: len(embeds)] = embeds
        self._embeds[len(embeds) :] = embeds[0]

    def forward(self, table: Tensor, embeds: Tensor) -> Tensor:
        self._load(table, embeds)
        self._replay(0)
        return self._hidden[: len(embeds)].clone()

    def backward(self, gradient: Tensor) -> list[Any]:
        """Return the gradient of the embeddings, or None, and those of `parameters`."""
        self._hidden[: len(gradient)] = gradient
        self._hidden[len(gradient) :] = 0
        self._replay(1)
        return [self._embeds[: len(gradient)].clone() if self._embeds_get_gradient else None] + [
            part.view(shape)
            for flat, shapes in self._gradients
            for part, shape in zip(flat.clone().split([each.numel() for each in shapes]), shapes, strict=True)
        ]

    def _replay(self, direction: int) -> None:
        graph, counts = self._graphs[direction]
        graph.replay()
        self.report.add_layer_counts(counts)

    def random_state(self) -> Tensor | None:
        return self.pool.generator.get_state() if self._draws else None

    @contextlib.contextmanager
    def drawing_from(self, state: Tensor | None) -> Iterator[None]:
        """A graph draws at fixed offsets from the generator's state. A recomputation's are those of its forward."""
        generator = self.pool.generator
        before = None if state is None else generator.get_state()
        try:
            if state is not None:
                generator.set_state(state)
            yield
        finally:
            if before is not None:
                generator.set_state(before)

    def record(
        self, decoder: Decoder, find_rival: Callable[[], Decoder | None], table: Tensor, embeds: Tensor, rehearses: bool
    ) -> None:
        """Capture the graphs, and raise unless they are right, fit and pay. Gradients, counts and generator stay.

        `embeds` has a row for each of the bucket's slots. `find_rival` returns any faster way to run eagerly.
        """
        self._require_room(2 * torch.is_grad_enabled() * sum(each.nbytes for each in self.weights.trainable))
        with self._trial() as state:
            self._table = table.to(self.pool.device, copy=True)
            self._embeds = self.pool.buffer("embeds", embeds.shape, embeds.dtype)
            self._load(table, embeds.detach())
            new_leaves = functools.partial(self._new_leaves, embeds.requires_grad)
            if rehearses:
                with new_leaves() as leaves, self.drawing_from(state):
                    self._rehearse(decoder, leaves)
            with new_leaves() as leaves:
                began = self.pool.clock()
                want, gradients, needed = self._run_eagerly(decoder, leaves)
                seconds = self.pool.clock() - began
            self._draws = not torch.equal(self.pool.generator.get_state(), state)
            self._embeds_get_gradient = 0 in gradients
            order = sorted(gradients.keys() - {0}, key=lambda index: (str(leaves[index].dtype), index))
            self.parameters = [self.weights.trainable[index - 1] for index in order]
            self._require_room(needed + 2 * sum(each.nbytes for each in self.parameters))
            if (rival := find_rival()) is not None:
                with self.drawing_from(state):  # Twice, since the first pass also waits for more memory.
                    seconds = min(seconds, *(self._time(rival, new_leaves) for _ in range(2)))
            checkpoints = contextlib.nullcontext() if self._draws else self.weights.without_saved_random_state()
            with new_leaves() as leaves, checkpoints:
                self._capture(decoder, want, leaves[0], [leaves[index] for index in order])
            self._require_room(self.pool.bytes)
            replay = functools.partial(self._replay_both, state, table, embeds.detach())
            tolerance = FP8_TOLERANCE if "fp8" in self.report.layer_precisions else TOLERANCE
            _require_same(replay(), want, gradients.pop(0, None), [gradients.pop(index) for index in order], tolerance)
            self._require_faster(replay, seconds)

    @contextlib.contextmanager
    def _trial(self) -> Iterator[Tensor]:
        """Yield the generator's state, for passes in the call's mode that leave it and the report as they are."""
        device, has_gradients = self.pool.device, torch.is_grad_enabled()
        dtype, state = autocast_dtype(device), self.pool.generator.get_state()
        with (
            self.report.uncounted(),
            self.drawing_from(state),
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            # A cached cast would be missing from the graph, which would then miss the optimizer's updates.
            torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False),
        ):
            yield state

    @contextlib.contextmanager
    def _new_leaves(self, embeds_require_grad: bool) -> Iterator[list[Tensor]]:
        """Yield the embeddings and the aliases. An earlier pass's could still have autograd nodes on another stream."""
        with self.weights.aliased() as aliases:
            yield [self._embeds.detach().requires_grad_(embeds_require_grad), *aliases]

    def _rehearse(self, decoder: Decoder, leaves: list[Tensor]) -> None:
        rehearsal = Rehearsal(self.pool.device, [self._table, self._embeds, *self.weights.tensors], leaves)
        with rehearsal.watching():
            self._run_eagerly(decoder, leaves)
        self.kept = list(rehearsal.others.values())

    def _run_eagerly(self, decoder: Decoder, leaves: list[Tensor]) -> tuple[Tensor, dict[int, Tensor], int]:
        """Return the hidden states, the gradient of each leaf that gets one, and the bytes that the forward saved."""
        before = self.pool.allocated()
        hidden = decoder(self._table, leaves[0])
        saved = self.pool.allocated() - before
        if hidden.requires_grad:
            _backward(hidden, _upstream(hidden))
        return hidden.detach(), _take_gradients(leaves), saved

    def _time(self, decoder: Decoder, new_leaves: Callable[[], Any]) -> float:
        with new_leaves() as leaves:
            began = self.pool.clock()
            self._run_eagerly(decoder, leaves)
            return self.pool.clock() - began

    def _capture(self, decoder: Decoder, like: Tensor, embeds: Tensor, aliases: list[Tensor]) -> None:
        self._hidden, outputs = self.pool.buffer("hidden", like.shape, like.dtype), []
        for dtype in dict.fromkeys(each.dtype for each in aliases):
            shapes = [each.shape for each in aliases if each.dtype == dtype]
            flat = self.pool.buffer("gradients", (sum(each.numel() for each in shapes),), dtype)
            self._gradients.append((flat, shapes))

        def forward() -> None:
            outputs.append(decoder(self._table, embeds))
            self._hidden.copy_(outputs[0].detach())

        def backward() -> None:
            _backward(outputs.pop(), self._hidden)
            gradients = _take_gradients(aliases).values()
            for each in _take_gradients([embeds]).values():
                self._embeds.copy_(each)
            for flat, _ in self._gradients:
                torch.cat([each.flatten() for each in gradients if each.dtype == flat.dtype], out=flat)
            if self._draws:
                # Checkpointing puts the generator back, and torch gives no seed to a graph that has not moved it.
                torch.rand(1, device=self.pool.device)

        for work in (forward, backward) if aliases or self._embeds_get_gradient else (forward,):
            with self.report.uncounted() as counts:
                self._graphs.append((self.pool.capture(work), counts))

    def _require_room(self, needed: int) -> None:
        if needed > self.pool.limit(_OPTIMISER_BYTES * sum(each.numel() for each in self.weights.trainable)):
            raise TooLarge("the graphs would take too much of the GPU's memory")

    def _replay_both(self, state: Tensor, table: Tensor, embeds: Tensor) -> list[Any]:
        with self.drawing_from(state):
            hidden = self.forward(table, embeds)
        with self.drawing_from(state):
            return [hidden, *(self.backward(_upstream(hidden)) if len(self._graphs) > 1 else [None])]

    def _require_faster(self, replay: Callable[[], Any], eager_seconds: float) -> None:
        if torch.are_deterministic_algorithms_enabled():  # Or timing would decide how a run rounds.
            return
        for _ in range(2):  # The verdict is for good, so one pause of the host must not decide it.
            began = self.pool.clock()
            replay()
            if self.pool.clock() - began <= (1 - LEAST_GAIN) * eager_seconds:
                return
        raise TooLarge("the GPU is the bottleneck, and a replay is no faster")


def _backward(hidden: Tensor, gradient: Tensor) -> None:
    # In this thread, whose cuBLAS and cuDNN handles exist by now. Reentrant checkpoints refuse `autograd.grad`.
    with torch.autograd.set_multithreading_enabled(False), torch.autocast(hidden.device.type, enabled=False):
        hidden.backward(gradient)


def _upstream(hidden: Tensor) -> Tensor:
    """Make up a gradient without the generator, and small enough for fp16."""
    return (torch.arange(hidden.numel(), device=hidden.device).float().sin() / 256).to(hidden.dtype).view(hidden.shape)


def _take_gradients(leaves: list[Tensor]) -> dict[int, Tensor]:
    gradients = {index: each.grad for index, each in enumerate(leaves) if each.grad is not None}
    for each in leaves:
        each.grad = None
    if any(each.layout != torch.strided for each in gradients.values()):
        raise Unrecordable("a weight's gradient is sparse")
    return gradients


def _require_same(
    got: list[Any], hidden: Tensor, dembeds: Tensor | None, gradients: list[Tensor], tolerance: float
) -> None:
    pairs = (got[1:2], [] if dembeds is None else [dembeds]), (got[2:], gradients)
    if not _agree(got[:1], [hidden], TOLERANCE) or not all(
        _agree(mine, want, tolerance) for mine, want in pairs if want
    ):
        raise Unrecordable("a replay differs from the eager pass, or that is not finite")


def _agree(got: Sequence[Tensor], want: Sequence[Tensor], tolerance: float) -> bool:
    """A tensor that is little more than rounding, as a key bias's gradient is, is judged beside the largest."""
    errors, sizes = (
        torch.stack([torch.linalg.vector_norm(each.float()) for each in tensors])
        for tensors in (map(torch.sub, got, want), want)
    )
    return bool((errors <= tolerance * sizes.clamp(min=sizes.max() / 100)).all())


class _Call:
    """One replayed forward, with all that it takes to replay it again."""

    def __init__(self, recording: Recording, table: Tensor) -> None:
        self.recording, self.table, self.state = recording, table, recording.random_state()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, embeds: Tensor, *parameters: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(embeds, *parameters)  # So that autograd notices an update before the backward pass.
        hidden = call.recording.forward(call.table, embeds)
        call.recording.pool.owner = weakref.ref(call)
        return hidden

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        embeds, call = ctx.saved_tensors[0], ctx.call
        recording = call.recording
        if torch.is_grad_enabled():
            raise RuntimeError("logitless: create_graph=True cannot pass through a CUDA graph: patch with graphs=False")
        if not recording.weights.are_in_place:
            raise RuntimeError("logitless: the model's weights were moved between a forward and its backward pass")
        if not retains_graph():
            del ctx.call  # A loss that is kept must not keep the pool.
        # Another thread's forward is eager until the gradients are copied out.
        owner, recording.pool.owner = recording.pool.owner(), weakref.ref(call)
        try:
            if owner is not call:  # A retained graph's first backward has used up the activations.
                with recording.drawing_from(call.state), recording.report.uncounted():
                    recording.forward(call.table, embeds)
            with recording.drawing_from(call.state):
                return None, *recording.backward(gradient)
        finally:
            recording.pool.owner = lambda: None
