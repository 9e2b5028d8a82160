"""One bucket's forward and backward graphs, and the autograd node that replays them.

Nothing that leaves this file is a graph's buffer: hidden states and gradients are copied out after each replay. They
reach `.grad` through autograd as usual, so accumulation, hooks and DDP work as they do without graphs.
"""

import contextlib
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
_OPTIMISER_BYTES = 12
"""For each trained number: Adam's two moments and its gradient, which a first step has yet to allocate."""
Decoder = Callable[[Tensor], Tensor]
"""Maps a table on the device to hidden states, [tokens, hidden size]."""


class Recording:
    def __init__(self, pool: Pool, weights: Weights, report: Report, table: Tensor) -> None:
        self.pool, self.weights, self.report = pool, weights, report
        with torch.inference_mode(False):
            self._table = table.to(pool.device, copy=True)
        self.parameters: list[nn.Parameter] = []
        """Those that get a gradient."""
        self.kept: list[Tensor] = []
        self._graphs: list[tuple[Any, LayerCounts]] = []
        self._gradients: list[tuple[Tensor, list[torch.Size]]] = []
        """A flat buffer for each dtype, and the shapes of the parameters that follow each other in it."""
        self._hidden: Tensor
        """The forward's output, and then its gradient."""
        self._draws = False

    def __call__(self, table: Tensor, count: int) -> Tensor:
        """Replay on a batch's table, and return the hidden states of its first `count` slots."""
        if self.parameters:
            return _Replay.apply(_Call(self, table, count), *self.parameters)
        return self.forward(table)[:count].clone()

    def forward(self, table: Tensor) -> Tensor:
        self.pool.owner = lambda: None
        self._table.copy_(table, non_blocking=True)
        self._replay(0)
        return self._hidden

    def backward(self, gradient: Tensor) -> list[Tensor]:
        self.pool.owner = lambda: None
        self._hidden[: len(gradient)] = gradient
        self._hidden[len(gradient) :] = 0
        self._replay(1)
        return [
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

    def record(self, decoder: Decoder, rehearses: bool) -> None:
        """Capture the graphs, and raise unless they are right, fit and pay. Gradients, counts and generator stay."""
        device, has_gradients = self.pool.device, torch.is_grad_enabled()
        dtype, state = autocast_dtype(device), self.pool.generator.get_state()
        with (
            self.report.uncounted(),
            self.drawing_from(state),
            torch.inference_mode(False),
            torch.set_grad_enabled(has_gradients),
            # A cached cast would be missing from the graph, which would then miss the optimizer's updates.
            torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False),
            self.weights.aliased() as aliases,
        ):
            if rehearses:
                rehearsal = Rehearsal(device, self.weights.tensors, aliases)
                with self.drawing_from(state), rehearsal.watching():
                    self._run_eagerly(decoder, aliases)
                self.kept = list(rehearsal.others.values())
            began = self.pool.clock()
            want, gradients, needed = self._run_eagerly(decoder, aliases)
            seconds = self.pool.clock() - began
            self._draws = not torch.equal(self.pool.generator.get_state(), state)
            order = sorted(gradients, key=lambda index: str(aliases[index].dtype))
            self.parameters = [self.weights.trainable[index] for index in order]
            self._require_room(needed + 2 * sum(each.nbytes for each in self.parameters))
            with contextlib.nullcontext() if self._draws else self.weights.without_saved_random_state():
                self._capture(decoder, want, [aliases[index] for index in order])
            self._require_room(self.pool.bytes)
            self._require_same(state, want, [gradients.pop(index) for index in order])
            self._require_faster(state, seconds)

    def _run_eagerly(self, decoder: Decoder, aliases: list[nn.Parameter]) -> tuple[Tensor, dict[int, Tensor], int]:
        """Return the hidden states, the gradient of each alias that gets one, and the bytes that the forward saved."""
        before = self.pool.allocated()
        hidden = decoder(self._table)
        saved = self.pool.allocated() - before
        if hidden.requires_grad:
            _backward(hidden, _upstream(hidden))
        return hidden.detach(), _take_gradients(aliases), saved

    def _capture(self, decoder: Decoder, like: Tensor, aliases: list[nn.Parameter]) -> None:
        self._hidden, outputs = self.pool.buffer("hidden", like.shape, like.dtype), []
        for dtype in dict.fromkeys(each.dtype for each in aliases):
            shapes = [each.shape for each in aliases if each.dtype == dtype]
            flat = self.pool.buffer("gradients", (sum(each.numel() for each in shapes),), dtype)
            self._gradients.append((flat, shapes))

        def forward() -> None:
            outputs.append(decoder(self._table))
            self._hidden.copy_(outputs[0].detach())

        def backward() -> None:
            _backward(outputs.pop(), self._hidden)
            gradients = _take_gradients(aliases).values()
            for flat, _ in self._gradients:
                torch.cat([each.flatten() for each in gradients if each.dtype == flat.dtype], out=flat)
            if self._draws:
                # Checkpointing puts the generator back, and torch gives no seed to a graph that has not moved it.
                torch.rand(1, device=self.pool.device)

        for work in (forward, backward) if aliases else (forward,):
            with self.report.uncounted() as counts:
                self._graphs.append((self.pool.capture(work), counts))

    def _require_room(self, needed: int) -> None:
        if needed > self.pool.limit(_OPTIMISER_BYTES * sum(each.numel() for each in self.weights.trainable)):
            raise TooLarge("the graphs would take too much of the GPU's memory")

    def _replay_both(self, state: Tensor) -> list[Tensor]:
        with self.drawing_from(state):
            hidden = self.forward(self._table).clone()
        with self.drawing_from(state):
            return [hidden, *(self.backward(_upstream(hidden)) if self.parameters else ())]

    def _require_same(self, state: Tensor, hidden: Tensor, gradients: list[Tensor]) -> None:
        got = self._replay_both(state)
        if not _agree(got[:1], [hidden]) or (gradients and not _agree(got[1:], gradients)):
            raise Unrecordable("a replay differs from the eager pass, or that is not finite")

    def _require_faster(self, state: Tensor, eager_seconds: float) -> None:
        if not torch.are_deterministic_algorithms_enabled():  # Or timing would decide how a run rounds.
            began = self.pool.clock()
            self._replay_both(state)
            if self.pool.clock() - began > (1 - LEAST_GAIN) * eager_seconds:
                raise TooLarge("the GPU is the bottleneck, and a replay is no faster")


def _backward(hidden: Tensor, gradient: Tensor) -> None:
    # In this thread, whose cuBLAS and cuDNN handles exist by now. Reentrant checkpoints refuse `autograd.grad`.
    with torch.autograd.set_multithreading_enabled(False), torch.autocast(hidden.device.type, enabled=False):
        hidden.backward(gradient)


def _upstream(hidden: Tensor) -> Tensor:
    """Make up a gradient without the generator, and small enough for fp16."""
    return (torch.arange(hidden.numel(), device=hidden.device).float().sin() / 256).to(hidden.dtype).view(hidden.shape)


def _take_gradients(aliases: list[nn.Parameter]) -> dict[int, Tensor]:
    gradients = {index: each.grad for index, each in enumerate(aliases) if each.grad is not None}
    for each in aliases:
        each.grad = None
    if any(each.layout != torch.strided for each in gradients.values()):
        raise Unrecordable("a weight's gradient is sparse")
    return gradients


def _agree(got: Sequence[Tensor], want: Sequence[Tensor]) -> bool:
    """A tensor that is little more than rounding, as a key bias's gradient is, is judged beside the largest."""
    errors, sizes = (
        torch.stack([torch.linalg.vector_norm(each, dtype=torch.float32) for each in tensors])
        for tensors in ((each.float() for each in map(torch.sub, got, want)), (each.float() for each in want))
    )
    return bool((errors <= TOLERANCE * sizes.clamp(min=sizes.max() / 100)).all())


class _Call:
    """One replayed forward, with all that it takes to replay it again."""

    def __init__(self, recording: Recording, table: Tensor, count: int) -> None:
        self.recording, self.table, self.count, self.state = recording, table, count, recording.random_state()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *parameters: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*parameters)  # So that autograd notices an update before the backward pass.
        hidden = call.recording.forward(call.table)[: call.count].clone()
        call.recording.pool.owner = weakref.ref(call)
        return hidden

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _, call = ctx.saved_tensors, ctx.call
        recording = call.recording
        if torch.is_grad_enabled():
            raise RuntimeError("logitless: create_graph=True cannot pass through a CUDA graph: patch with graphs=False")
        if not recording.weights.are_in_place:
            raise RuntimeError("logitless: the model's weights were moved between a forward and its backward pass")
        if recording.pool.owner() is not call:  # A retained graph's first backward has used up the activations.
            with recording.drawing_from(call.state), recording.report.uncounted():
                recording.forward(call.table)
        if not retains_graph():
            del ctx.call  # A loss that is kept must not keep the pool.
        with recording.drawing_from(call.state):
            return None, *recording.backward(gradient)
