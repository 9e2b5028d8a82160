"""Deciding for each fused call whether its decoder is replayed, recorded first, or run eagerly, and reporting why."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from logitless.hf import binding
from logitless.hf.backbone import flat
from logitless.hf.backbone.attention import ATTEND
from logitless.hf.backbone.batch import FOR_THE_LOSS, PER_POSITION, Batch, Form, tokens_of
from logitless.hf.backbone.graphs import buckets, frozen
from logitless.hf.backbone.graphs.buckets import Bucket, TooLarge
from logitless.hf.backbone.graphs.pool import Pool
from logitless.hf.backbone.graphs.recording import Recording
from logitless.hf.backbone.graphs.rehearsal import Unrecordable
from logitless.hf.backbone.memory.recorded import planned_recording
from logitless.hf.backbone.probe import Recipe
from logitless.hf.backbone.unpad import find_recipe, require_same_keys
from logitless.hf.backbone.watching import Layout
from logitless.hf.context import local
from logitless.hf.errors import Unsupported
from logitless.hf.head.call import Call
from logitless.hf.hooks import require_no_replica
from logitless.hf.report import Report
from logitless.hf.snapshot import Memo, Snapshot

MOST_TOKENS = 16384
MOST_RECORDINGS = 48
PAYBACK = 32
"""Replays that pay for a recording. Graphs that are dropped sooner are not made again at once."""
LONGEST_WAIT = 1024


class _Mode:
    """What is known about the model in one mode, such as training under autocast, for as long as `snapshot` holds."""

    def __init__(self, wait: int = 1, reason: str = "it is the first call of its kind") -> None:
        self.wait, self.waited, self.reason = wait, 0, reason
        """How many calls run eagerly first. They also let the model finish what it sets up lazily."""
        self.snapshot: Snapshot | None = None
        self.refusal: str | None = None
        self.recipes: dict[Form, Recipe | str] = {}
        """For each form of call, how to flatten it or why not."""
        self.weights: frozen.Weights | None = None
        self.ceiling, self.too_large = MOST_TOKENS + 1, f"it has more than {MOST_TOKENS} tokens"
        self.rehearsed: dict[Hashable, tuple[type, list[Tensor]]] = {}
        """For each set of the backbone's keywords, the class of its output and the tensors that its graphs keep."""
        self.replays = 0

    def successor(self) -> "_Mode":
        """A model that keeps changing is examined ever more rarely."""
        wait = 1 if self.replays >= PAYBACK else min(2 * self.wait, LONGEST_WAIT)
        return _Mode(wait, "the model's weights, adapters, hooks or settings were replaced, moved or switched")

    def recipe(self, model: Any, form: Form, memo: Memo, device: torch.device) -> Recipe:
        if form not in self.recipes:
            self.snapshot = snapshot = self.snapshot or Snapshot()
            try:
                self.recipes[form] = self._examine(model, form, memo, device, snapshot)
            except Unsupported as error:
                self.recipes[form] = str(error)
            finally:
                snapshot.seal()
        if isinstance(found := self.recipes[form], str):
            raise Unsupported(found)
        return found

    def _examine(self, model: Any, form: Form, memo: Memo, device: torch.device, snapshot: Snapshot) -> Recipe:
        if self.weights is None:
            # The probe finds the backbone, and binding that would at once outdate a snapshot taken before.
            with contextlib.suppress(Unsupported):
                frozen.require_replayable(model, Snapshot())
                binding.bind(find_recipe(model, form, memo).backbone, flat.forward)
            self._or_refuse(frozen.require_replayable, model, snapshot)
        recipe = find_recipe(model, form, memo, snapshot)
        if self.weights is None:
            self.weights = self._or_refuse(frozen.Weights, model, recipe.backbone, device, snapshot)
        return recipe

    def _or_refuse(self, examine: Any, *arguments: Any) -> Any:
        try:
            return examine(*arguments)
        except Unsupported as error:
            self.refusal = str(error)
            raise


class _Job(NamedTuple):
    """One call that may be replayed."""

    mode: _Mode
    recipe: Recipe
    bucket: Bucket
    table: Tensor
    flat_batch: flat.FlatBatch
    given: int


class Graphs:
    """All the graphs of one model."""

    def __init__(self, report: Report) -> None:
        self.report, self.lock = report, threading.RLock()
        self.pool: Pool | None = None
        self.modes: dict[Hashable, _Mode] = {}
        self.recordings: dict[tuple[_Mode, Bucket, Hashable], Recording] = {}
        """The one that was used longest ago comes first."""
        self._replays_at_eviction = 0
        self._has_leftovers = False
        self._most_targets = 0
        """In a replayed call since the allocator's cache was last emptied."""

    def plan(self, model: Any, memo: Memo, call: Call, inputs: dict[str, Any], read: Callable[[], Batch]) -> Any:
        """Return the value of `flat.RUN`."""
        self._free_leftovers()
        require_no_replica(model)
        if not torch.is_tensor(inputs.get("input_ids")):
            raise Unsupported("the call passes no input_ids")
        if inputs.get("output_attentions", model.config.output_attentions):
            raise Unsupported("the call asks for attention weights")
        Pool.require_device(device := tokens_of(inputs).device)
        # Before reading the batch, which waits for the GPU: the comparisons then overlap with the last step.
        mode = self._mode(frozen.mode_of(model, device))
        embedding = model.get_input_embeddings()
        memo.get(("embedding", id(embedding)), functools.partial(frozen.require_flat_embedding, embedding))
        batch = read()
        plan = buckets.plan_for(batch)
        if buckets.round_up(len(plan.sources)) >= mode.ceiling:
            raise Unsupported(mode.too_large)
        recipe = mode.recipe(model, batch.form, memo, device)
        require_same_keys(batch, recipe)
        assert batch.ids is not None
        positions = batch.counted_positions() if recipe.counts_positions else batch.positions
        bucket = buckets.bucket_of(plan, recipe.formulas)
        table = buckets.table_of(bucket, plan, batch.ids, positions)
        flat_batch = flat.FlatBatch(plan, positions, recipe.formulas, device)
        call.layout = Layout(inputs["input_ids"], flat_batch.slots)
        if call.targets is not None:
            self._free_outgrown_scratch(call.targets.count())
        return functools.partial(self._run, _Job(mode, recipe, bucket, table, flat_batch, batch.real.size))

    def _free_leftovers(self) -> None:
        """Return what a recording's trial passes and any dropped pool have left reserved, now that nothing holds it."""
        if self._has_leftovers:
            self._has_leftovers, self._most_targets = False, 0
            Pool.free_cache()

    def _free_outgrown_scratch(self, targets: int) -> None:
        """Return the head's scratch before it takes a larger one. An eager decoder would have reused the old block."""
        if 0 < self._most_targets < targets:
            Pool.free_cache()
        self._most_targets = max(self._most_targets, targets)

    def _mode(self, key: Hashable) -> _Mode:
        mode = self.modes.setdefault(key, _Mode())
        if mode.snapshot is not None and not mode.snapshot.holds():
            self._drop([each for each in self.recordings if each[0] is mode])
            mode = self.modes[key] = mode.successor()
        if mode.waited < mode.wait:
            mode.waited += 1
            raise Unsupported(mode.reason)
        if mode.refusal is not None:
            raise Unsupported(mode.refusal)
        return mode

    def _run(self, job: _Job, backbone: nn.Module, inputs: dict[str, Any]) -> Any:
        count = len(job.flat_batch.sources)
        self.report.count_tokens(job.given, count)
        try:
            with self.lock:
                keywords = _keywords(inputs)
                self._require_free_pool(inputs["input_ids"].device)
                embeds = _embed(job, inputs)
                hidden = self._recording(job, keywords, embeds)(job.table, embeds)
                job.mode.replays += 1
                self.report.replayed_calls += 1
                if local.call is not None:  # A checkpoint may repeat the backbone outside the model's call.
                    local.call.was_replayed = True
        except Unsupported as error:
            self.step_aside(str(error), count)
        else:
            return job.flat_batch.expand(job.mode.rehearsed[keywords][0](last_hidden_state=hidden[None]), {})
        return job.flat_batch(backbone, inputs)

    def _require_free_pool(self, device: torch.device) -> None:
        if self.pool is not None and self.pool.device != device:
            self._drop(list(self.recordings))
        if self.pool is not None and self.pool.owner() is not None:
            raise Unsupported("an earlier forward still waits for its backward pass")
        if self.pool is not None and self.pool.stream != self.pool.current_stream():
            raise Unsupported("the call is on another stream than the earlier ones")

    def _recording(self, job: _Job, keywords: Hashable, embeds: Tensor) -> Recording:
        key = job.mode, job.bucket, (keywords, embeds.requires_grad)
        if key not in self.recordings:
            self._make_way()
            began = time.perf_counter()
            try:
                self.recordings[key] = self._record(job, keywords, embeds)
            finally:
                self.report.recording_seconds += time.perf_counter() - began
                self._has_leftovers = True
                self._update_report()
        recording = self.recordings[key] = self.recordings.pop(key)
        return recording

    def _make_way(self) -> None:
        if len(self.recordings) >= MOST_RECORDINGS:
            if self.report.replayed_calls < self._replays_at_eviction + PAYBACK:
                raise Unsupported(f"{MOST_RECORDINGS} other sizes are recorded")
            self._replays_at_eviction = self.report.replayed_calls
            self._drop([next(iter(self.recordings))])

    def _record(self, job: _Job, keywords: Any, embeds: Tensor) -> Recording:
        """Return the job's recording, or note in its mode why there will be none and raise `Unsupported`."""
        mode, outputs = job.mode, set[type]()
        assert mode.weights is not None and mode.snapshot is not None
        reserved = self.pool.bytes if self.pool else 0
        try:
            pool = self.pool = self.pool or Pool(mode.weights.device)
            recording = Recording(pool, mode.weights, self.report)
            filled = torch.cat([embeds, embeds[:1].expand(job.bucket.tokens - len(embeds), -1)])
            decoder = functools.partial(_decode, job, dict(keywords), outputs)
            with planned_recording(decoder, pool) as (planned, find_rival):
                recording.record(planned, find_rival, job.table, filled, keywords not in mode.rehearsed)
                if not mode.snapshot.holds():
                    raise Unrecordable("its forward changes the model's own attributes")
        except (TooLarge, torch.OutOfMemoryError) as error:
            # Not the error itself: its traceback holds this frame, and so the pool, until a garbage collection.
            why = str(error) if isinstance(error, TooLarge) else "recording ran out of memory"
            mode.ceiling, mode.too_large = job.bucket.tokens, f"from {job.bucket.tokens} tokens on, {why}"
            reason, is_sound = mode.too_large, isinstance(error, TooLarge) and pool.bytes == reserved
        except Unrecordable as error:
            reason, is_sound = str(error), pool.bytes == reserved
            mode.refusal = reason
        except Exception as error:  # If the model is at fault, the eager call that follows raises this again.
            reason, is_sound = f"recording failed: {_first_line(error)}", False
            mode.refusal = reason
        except BaseException:
            self._drop(list(self.recordings))
            raise
        else:
            mode.rehearsed.setdefault(keywords, (outputs.pop(), recording.kept))
            return recording
        # A pool gives memory back only as a whole.
        self._drop([] if is_sound else list(self.recordings))
        raise Unsupported(reason)

    def step_aside(self, reason: str, tokens: int) -> None:
        """Count an eager call. It cannot use the pool's memory, so the graphs go if it might need that."""
        self.report.count(self.report.eager_calls, reason)
        with self.lock:
            if self.pool is not None and self.recordings:
                largest = max(bucket.tokens for _, bucket, _ in self.recordings)
                if 2 * self.pool.bytes * tokens / largest > self.pool.spare():
                    self.give_way()

    def give_way(self) -> None:
        """Drop all the graphs for good."""
        with self.lock:
            self._drop(list(self.recordings))
            for mode in self.modes.values():
                mode.ceiling, mode.too_large = 0, "larger calls need the memory of the graphs"

    def _drop(self, keys: list[Any]) -> None:
        """A forward that waits for its backward keeps its own recording."""
        for key in keys:
            del self.recordings[key]
        if not self.recordings:
            self.pool = None
        self._update_report()

    def _update_report(self) -> None:
        self.report.recorded_sizes = sorted(bucket.tokens for _, bucket, _ in self.recordings)
        self.report.graph_bytes = self.pool.bytes if self.pool else 0


def _keywords(inputs: dict[str, Any]) -> Hashable:
    """Return the backbone's inputs that are the same for all of a graph's calls."""
    if inputs.get("input_ids") is None:
        raise Unsupported("the model embeds the batch before it calls its decoder")
    keywords = {name: each for name, each in inputs.items() if name not in (*PER_POSITION, *FOR_THE_LOSS)}
    for name, each in keywords.items():
        if not isinstance(each, bool | int | str | None):
            raise Unsupported(f"the decoder is passed {name}")
        if each and name.startswith("output_"):
            raise Unsupported(f"the call asks for {name}")
    return frozenset(keywords.items())


def _embed(job: _Job, inputs: dict[str, Any]) -> Tensor:
    """Call the embedding as the backbone would, and return [slots, size]."""
    assert job.mode.weights is not None
    embeds = job.mode.weights.embedding(job.flat_batch.flatten(inputs)["input_ids"])
    if type(embeds) is not Tensor or embeds.shape[:-1] != (1, len(job.flat_batch.sources)):
        raise Unsupported("the embedding does not return one plain row for each token")
    return embeds.squeeze(0)


def _decode(job: _Job, keywords: dict[str, Any], outputs: set[type], table: Tensor, embeds: Tensor) -> Tensor:
    def look_up(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != 1 or not _is_same_view(args[0], ids):
            raise Unrecordable("the decoder embeds other ids than it is given")
        return embeds[None].clone()

    assert job.mode.weights is not None
    local.call.casts.restart()
    ids, positions, attend = buckets.read_table(job.bucket, table, job.recipe.formulas)
    mask = torch.empty(flat.NO_MASK, dtype=torch.bool, device=table.device)
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "use_cache": False, ATTEND: attend}
    with job.mode.weights.embedding_with(look_up):
        output = binding.call_inner(job.recipe.backbone, **keywords | inputs)
    if not isinstance(output, dict) or list(output) != ["last_hidden_state"]:
        raise Unrecordable("the decoder returns more than its last hidden states")
    outputs.add(type(output))
    return output["last_hidden_state"].squeeze(0)


def _is_same_view(one: Tensor, other: Tensor) -> bool:
    return one.data_ptr() == other.data_ptr() and one.shape == other.shape and one.is_contiguous()


def _first_line(error: BaseException) -> str:
    """Describe the error that broke a capture, and not the one with which it then ended."""
    while error.__context__ is not None and not error.__suppress_context__:
        error = error.__context__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
