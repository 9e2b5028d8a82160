"""The ways in which a model's rotation takes its arguments and reads its tables, and the probe that tells which."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitless.hf import probing
from logitless.hf.errors import Unsupported
from logitless.hf.layers.swap import is_plain
from logitless.kernels.layers.types import Rotation
from logitless.ops.layers.rope import formula, shape_error

_COMPLEX, _AXES = "freqs_cis", 3


class Call(NamedTuple):
    tensors: Sequence[Any]
    """q, k or None, cos and sin."""
    sections: tuple[int, ...] = ()
    """For tables with a first axis of time, height and width: how many pairs take their angles from each in turn."""
    keywords: tuple[tuple[str, int], ...] = ()


class Signature(NamedTuple):
    """What a rotation takes by position."""

    has_key: bool
    is_complex: bool
    """Whether one complex table stands for cos and sin."""
    has_sections: bool

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        tensors, sections = (list(args[:-1]), args[-1]) if self.has_sections and args else (list(args), ())
        if self.is_complex and tensors and type(table := tensors[-1]) is Tensor and table.is_complex():
            tensors[-1:] = table.real, table.imag
        are_numbers = isinstance(sections, list | tuple) and {*map(type, (*sections, *kwargs.values()))} <= {int}
        if len(tensors) != 3 + self.has_key or not all(map(is_plain, tensors)) or not are_numbers:
            raise Unsupported("it is called with more than plain q, k, cos and sin")
        if self.has_sections and tensors[-1].shape[:-3] != (_AXES,):
            raise Unsupported("its tables do not have three axes")
        return Call(tensors if self.has_key else [tensors[0], None, *tensors[1:]], (*sections,), (*kwargs.items(),))

    def invoke(self, function: Any, call: Call) -> tuple[Tensor, ...]:
        q, k, cos, sin = call.tensors
        tables = [torch.complex(cos, sin)] if self.is_complex else [cos, sin]
        sections = [list(call.sections)] if self.has_sections else []
        results = function(*([q, k] if self.has_key else [q]), *tables, *sections, **dict(call.keywords))
        return tuple(results) if self.has_key else (results,)


class Form(NamedTuple):
    rotation: Rotation
    first_half: bool
    """Whether only the first half of each table is read."""

    def tables(self, cos: Tensor, sin: Tensor, sections: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Reduce a call's tables to those that the op takes."""
        if sections:
            splits = (enumerate(each.split(sections * 2, -1)) for each in (cos, sin))
            cos, sin = (torch.cat([part[index % _AXES] for index, part in each], -1) for each in splits)
        return (cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]) if self.first_half else (cos, sin)

    def compute(self, call: Call) -> list[Tensor]:
        q, k, cos, sin = call.tensors
        tables = self.tables(cos, sin, call.sections)
        if shape_error(q, q, *tables, self.rotation):
            return []
        return [each for each in formula(q, k, *tables, self.rotation) if each is not None]


def takes_angles(parameters: list[str]) -> bool:
    return {"cos", "sin"} <= set(parameters) or _COMPLEX in parameters


def signature_of(parameters: list[str]) -> Signature | None:
    for has_key in (True, False):
        rest = parameters[1 + has_key :]
        if rest[:2] == ["cos", "sin"] or rest[:1] == [_COMPLEX]:
            return Signature(has_key, rest[0] == _COMPLEX, rest[2:3] == ["mrope_section"])
    return None


def fit_any_width(function: Any, signature: Signature) -> Form:
    """Before any call, try tables that cover all channels, and then all pairs. Every rotation takes one of the two."""
    sections = (2, 3, 3) if signature.has_sections else ()
    try:
        return _fit(function, signature, _synthetic(signature, 16, 16, sections))
    except RuntimeError:
        return _fit(function, signature, _synthetic(signature, 16, 8, sections))


def fit_call(function: Any, signature: Signature, like: Call) -> Form:
    """Find the form for calls with these widths and options, and where it rounds in their dtypes."""
    widths = like.tensors[0].shape[-1], like.tensors[2].shape[-1]
    call = _synthetic(signature, *widths, like.sections)._replace(keywords=like.keywords)
    form, pairs = _fit(function, signature, call), zip(call.tensors, like.tensors, strict=True)
    call = call._replace(tensors=[None if each is None else each.detach().to(other) for each, other in pairs])
    got = signature.invoke(function, call)
    rotations = (form.rotation._replace(dtypes=(got[0].dtype, got[-1].dtype), stepwise=each) for each in (False, True))
    forms = [form._replace(rotation=each) for each in rotations]
    return min(forms, key=lambda each: probing.count_differences(got[0], each.compute(call)[0]))


def _synthetic(signature: Signature, width: int, angles: int, sections: tuple[int, ...]) -> Call:
    # As many heads as tokens, so that the values and not the shapes tell which axis the function takes for which.
    q, k = (probing.synthetic((2, 3, 3, width), seed, spread=10) for seed in (0, 1))
    tables = (probing.synthetic((*[_AXES] * signature.has_sections, 2, 3, angles), seed) for seed in (2, 3))
    return Call([q, k if signature.has_key else None, *tables], sections)


def _fit(function: Any, signature: Signature, call: Call) -> Form:
    got, leaves = signature.invoke(function, call), [each for each in call.tensors if each is not None]
    pairs = (False, False), (True, False), (True, True)  # The second of each two needs the first.
    for (per_pair, first_half), heads_first, (interleaved, regroups) in itertools.product(pairs, (True, False), pairs):
        form = Form(Rotation(heads_first, interleaved, (torch.float32,) * 2, False, regroups, per_pair), first_half)
        want = form.compute(call)
        if len(want) == len(got) and all(map(probing.is_same_function, got, want, itertools.repeat(leaves))):
            return form
    raise Unsupported("its rotation is of another form")
