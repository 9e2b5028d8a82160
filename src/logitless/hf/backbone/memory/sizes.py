"""The bytes that a call takes, op by op, on a GPU with the fused layers and flash attention.

These formulas serve `logitless check`, which has no GPU, and a call's first layer. What a layer really saves depends on
its code, its adapters and its weights' format, so a `Sample` of that replaces the formula as soon as there is one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from logitless.hf.backbone.memory.planner import TILINGS, LayerBytes, Sizes
from logitless.ops.head.passes import FP8_SCRATCH, MAX_SCRATCH
from logitless.ops.head.plan import TOKEN_BYTES
from logitless.ops.layers.experts.mixture import bytes_per_token

SLACK = 1.1
"""By how much a layer may exceed a sample that was taken at another size."""
_FP32 = 4


class LayerShape(NamedTuple):
    """The widths of a decoder layer's activations, and counts of its weights."""

    hidden: int
    heads: int
    queries: int
    keys: int
    inner: int
    """Of its dense or shared MLP."""
    routed: int
    """How many experts a token goes to."""
    expert_inner: int
    normed: int
    """The inputs of any norms beyond the usual two, added up."""
    ranks: int
    """LoRA's ranks, added up."""
    is_eager: bool
    """Whether attention builds its scores."""
    gradients: int
    """In bytes."""
    trained_mlp: int
    fp32_weights: int
    """Autocast copies these in the layer's forward."""
    fp32_factors: int
    """LoRA's, whose copies last for the whole call."""
    decoded: int
    """The largest quantised matrix, which is decoded for its matmul."""
    variant: str = ""
    """What else tells this layer from others of the same widths."""


class HeadShape(NamedTuple):
    vocab: int
    fp32_weights: int
    gradients: int
    """In bytes, as is the next."""
    embedding_gradients: int
    is_tied: bool


class CallShape(NamedTuple):
    tokens: int
    """In the decoder."""
    positions: int
    """At the head, padding included."""
    width: int
    """The longest row."""
    stream: int
    """The bytes of an entry of the hidden states between the layers."""
    item: int
    """The same in the matmuls."""
    autocast: bool
    fp8_head: bool = False
    has_gradients: bool = False
    """Whether an earlier call has left them."""
    may_keep_attention: bool = True
    logits: int = 0
    """For how many positions they are built. With none, the head is fused."""
    gathered: int = 0
    """The keys that attention gathers if prompts are shared: a token's count once for each of its sequences."""

    @property
    def keys(self) -> int:
        return max(self.tokens, self.gathered)


class Sample(NamedTuple):
    """What one layer saved for its backward pass, in bytes. Its `repeated_keys` are left out."""

    tokens: int
    width: int
    kept: int
    fixed: int
    """The part that may not shrink with the tokens, such as a weight's copy."""
    largest: int
    """The largest activation, but for a joined MLP's."""
    mlp: int
    """A joined MLP's gate and up, which tiling does not keep."""


def predict(layer: LayerShape, call: CallShape) -> Sample:
    """Return what a standard layer of this shape saves."""
    copies = 1 if call.stream == call.item else 3  # Under autocast, q, k and v each cast their input.
    norms = 2 * layer.hidden * call.stream + layer.normed * call.item
    projections = ((copies + 1) * layer.hidden + layer.ranks) * call.item
    scores = layer.heads * call.width * _FP32 if layer.is_eager else 0
    attention = 2 * (layer.queries + layer.keys) * call.item + layer.heads * _FP32
    attention += scores + scores * call.item // _FP32
    mlp = 2 * layer.inner * call.item
    experts = bytes_per_token(layer.hidden, layer.expert_inner, layer.routed, call.item)[0]
    fixed = layer.fp32_weights * call.item if call.autocast else 0
    kept = call.tokens * (norms + projections + attention + mlp + experts) + fixed
    return Sample(call.tokens, call.width, kept, fixed, call.tokens * scores, call.tokens * mlp)


def scaled(sample: Sample, tokens: int) -> Sample:
    """Carry a sample over to another number of tokens. Its fixed part may be activations too, and so grows."""
    ratio = tokens / sample.tokens
    fixed = int(sample.fixed * max(ratio, 1))
    kept = fixed + int((sample.kept - sample.fixed) * ratio)
    return Sample(tokens, sample.width, kept, fixed, int(sample.largest * ratio), int(sample.mlp * ratio))


def at_most(layer: LayerShape, call: CallShape, sample: Sample) -> Sample:
    """Bound what the layer saves, from a sample of another call. Any part of it may grow with the rows' length."""
    found, growth = scaled(sample, call.tokens), max(1, call.width / sample.width)
    square = call.tokens * call.width * (layer.heads * _FP32 if layer.is_eager else 1)  # Scores, or else a mask.
    return found._replace(kept=int(found.kept * growth * SLACK) + 3 * square, largest=max(found.largest, square))


def repeated_keys(layer: LayerShape, call: CallShape) -> int:
    """Return the bytes of the further copies of a shared prompt's keys and values, which do not follow the tokens."""
    return (call.keys - call.tokens) * 2 * layer.keys * call.item


def layer_bytes(layer: LayerShape, call: CallShape, saved: Sample) -> LayerBytes:
    """Add to what a layer saves the temporaries of its backward pass."""
    saved = saved._replace(kept=saved.kept + repeated_keys(layer, call))
    stream, hidden = (call.tokens * layer.hidden * item for item in (call.stream, call.item))
    weights = layer.decoded * call.item + (layer.gradients if call.has_gradients else 0)
    others = saved.kept - saved.mlp + stream + weights  # With the gradient that arrives.
    # Unknown code has a gradient coming into, and one going out of, the op with the largest activation.
    unknown, product = 2 * saved.largest, saved.mlp // 2
    routed = call.tokens * bytes_per_token(layer.hidden, layer.expert_inner, layer.routed, call.item)[1]
    mlp = others + saved.mlp + max(product + hidden, routed, unknown)
    # The MLP's input and its norm's are gone. Flash adds up dq in fp32, and has dk and dv for each query head.
    flash = call.tokens * layer.queries * (2 * call.item + _FP32)
    flash += call.keys * 2 * (layer.queries + layer.keys) * call.item
    attention = others - stream - hidden + max(flash, unknown)

    def work(tile: int | None) -> int:
        if tile is None or tile >= call.tokens or not saved.mlp:
            return max(mlp, attention)
        tiled = hidden + (saved.mlp + product + 2 * hidden) * tile // call.tokens + layer.trained_mlp * _FP32
        return max(others + max(tiled, routed + hidden, unknown), attention)

    gradients = 0 if call.has_gradients else layer.gradients
    # For each byte, attention's output saves the work of twice a row's length, and a projection's of twice its input's.
    is_worth_keeping = call.may_keep_attention and call.width >= layer.hidden
    output = call.tokens * (layer.queries * call.item + layer.heads * _FP32) * is_worth_keeping
    return LayerBytes(stream, saved.kept, tuple(work(each.mlp_tokens) for each in TILINGS), gradients, output)


def least_scratch(call: CallShape) -> int:
    return 2 * TOKEN_BYTES * call.positions


def call_bytes(shapes: Sequence[LayerShape], layers: Sequence[LayerBytes], head: HeadShape, call: CallShape) -> Sizes:
    """Put the final norm, the head and the embedding around the layers."""
    hidden, casts = shapes[-1].hidden, sum(each.fp32_factors for each in shapes) * call.item * call.autocast
    stream, table = call.tokens * hidden * call.stream, call.positions * call.item * head.vocab
    # The norm's input, and at each position the head's input, its gradient and any copy of either in the other dtype.
    states = stream + 2 * call.positions * hidden * (call.stream + (call.item if call.stream != call.item else 0))
    weights = casts + head.gradients + (head.fp32_weights * call.item if call.autocast else 0)
    stays = casts + (head.gradients if head.is_tied or not call.has_gradients else 0)
    if call.logits:  # They are returned, and a loss has three fp32 tensors of their shape.
        entries = call.logits * head.vocab
        peaks = [states + weights + entries * (call.item + 3 * _FP32)] * len(TILINGS)
        stays += entries * call.item
    else:
        limit, whole = (FP8_SCRATCH, 2 * table) if call.fp8_head else (MAX_SCRATCH, table)
        scratches = (min(each.head_scratch or limit, whole + call.positions * hidden * _FP32) for each in TILINGS)
        peaks = [states + weights + max(each, least_scratch(call)) for each in scratches]
    # Autograd adds the two gradients of a tied table into a third.
    return Sizes(tuple(layers), tuple(peaks), stays, stream + head.embedding_gradients * (1 + head.is_tied))
