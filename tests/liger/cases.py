"""Calls of Liger's classes. Each is made on our adapters, on plain formulas, and where it is installed on Liger."""

import functools
from types import SimpleNamespace

import torch

ROWS, LENGTH, HIDDEN, VOCAB = 6, 10, 64, 520
TRAINED = ("hidden", "weight", "bias", "logits", "q", "k")


@functools.cache
def _values():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, scale=1.0):
        return (scale * torch.randn(shape, generator=generator)).bfloat16().float()

    weight, bias = normal(VOCAB, HIDDEN, scale=0.15), normal(VOCAB, scale=0.3)
    # Only tokens with a clear favourite, and below only ratios far from a clip: rounding must not decide either.
    pool = normal(10 * ROWS * LENGTH, HIDDEN)
    first, second = (pool @ weight.T + bias).topk(2).values.T
    hidden = pool[first - second > 0.3][: ROWS * LENGTH].view(ROWS, LENGTH, HIDDEN)
    logits = hidden @ weight.T + bias
    ids = torch.randint(VOCAB, (ROWS, LENGTH), generator=generator)
    ids[:, ::3] = logits.argmax(-1)[:, ::3]
    mask = torch.arange(LENGTH) >= torch.tensor([0, 3, 1, 4, 2, 5])[:, None]
    log_probs = logits.log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    drift = torch.tensor([0.0, 0.5, -0.5, 0.0, -0.5, 0.5])[:, None] + 0.05 * normal(ROWS, LENGTH).sign()
    angles = normal(ROWS, LENGTH, 16).tile(2)
    operands = {
        **{"hidden": hidden, "weight": weight, "bias": bias, "logits": logits.bfloat16().float()},
        **{"ref_hidden": normal(ROWS, LENGTH, HIDDEN), "ref_weight": normal(VOCAB, HIDDEN, scale=0.15)},
        **{"ref_bias": normal(VOCAB, scale=0.3), "q": normal(ROWS, LENGTH, 4, 32), "k": normal(ROWS, LENGTH, 2, 32)},
        **{"cos": angles.cos().bfloat16().float(), "sin": angles.sin().bfloat16().float()},
    }
    constants = {
        **{"ids": ids, "mask": mask.long(), "target": ids.masked_fill(~mask, -100), "old": log_probs - drift},
        **{"class_weight": normal(VOCAB).abs() + 1, "ref_log_probs": log_probs + normal(ROWS, LENGTH, scale=0.5)},
        **{"advantages": torch.tensor([1.0, 0.7, -1.2, -0.4, 0.9, -0.6]), "kl": torch.tensor([0.4])},
        "desirable": torch.tensor([True, False, False, True, True, False]),
        "tilt": 2.0 * normal(ROWS * LENGTH, VOCAB).sign(),
        "sampler": torch.where(mask, normal(ROWS, LENGTH, scale=0.1).exp(), 1),
    }
    return operands, constants


def inputs(dtype=torch.float32, device="cpu"):
    """Fresh tensors, since Liger overwrites some. Their values are the same in every dtype."""
    operands, constants = _values()
    made = {name: each.to(device, dtype, copy=True).requires_grad_(name in TRAINED) for name, each in operands.items()}
    return SimpleNamespace(**made, **{name: each.to(device, copy=True) for name, each in constants.items()})


def results(case, library, dtype=torch.float32, device="cpu"):
    """Every output of a case and every gradient, by name. The upstream gradient is neither 1 nor uniform."""
    call, options = CASES[case]
    given = inputs(dtype, device)
    outputs = _flat(call(library, given, **options))
    found = {f"output {at}": each.detach().clone() for at, each in enumerate(outputs) if each is not None}
    sum((each * _upstream(each)).sum() for each in outputs[: DIFFERENTIABLE.get(call, 1)]).backward()
    leaves = {name: each for name, each in vars(given).items() if each.requires_grad and each.grad is not None}
    return found | {f"gradient of {name}": each.grad for name, each in leaves.items()}


def _upstream(output):
    return (0.5 + (torch.arange(output.numel(), device=output.device) % 7) / 8).view(output.shape)


def _flat(value):
    if hasattr(value, "z_loss"):
        value = (value.loss, value.z_loss, value.token_accuracy, value.predicted_tokens)
    return [leaf for each in value for leaf in _flat(each)] if isinstance(value, tuple) else [value]


def error(name, got, want):
    """The relative distance. Outputs are in nats or of that size, so there a small one is judged beside 1."""
    assert got.shape == want.shape, f"{name} is {tuple(got.shape)}, not {tuple(want.shape)}"
    if not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else float("inf")
    size = want.double().norm().item()
    distance = (got.double() - want.double()).norm().nan_to_num(float("inf")).item()
    assert want.isfinite().all(), f"the reference's {name} is not finite"
    return distance / (size if name.startswith("gradient") else max(size, 1))


def linear_ce(library, x, weighted=False, biased=True, **options):
    loss = library.LigerFusedLinearCrossEntropyLoss(weighted * x.class_weight if weighted else None, **options)
    return loss(x.weight, x.hidden.flatten(0, 1), x.target.flatten(), x.bias if biased else None)


def linear_ce_function(library, x):
    options = (x.class_weight, -100, 0.01, 0.1, "sum", None, True, None, False, True, True)
    return library.LigerFusedLinearCrossEntropyFunction.apply(
        x.hidden.flatten(0, 1), x.weight, x.target.flatten(), x.bias, *options
    )


def plain_ce(library, x, weighted=False, **options):
    loss = library.LigerCrossEntropyLoss(x.class_weight if weighted else None, **options)
    return loss(x.logits.flatten(0, 1).clone(), x.target.flatten())


def _reference(x, used):
    return (x.ref_hidden, x.ref_weight, x.ref_bias) if used else (None, None, None)


def dpo(library, x, **options):
    loss = library.LigerFusedLinearDPOLoss(compiled=False, **options)
    return loss(x.weight, x.hidden, x.target, x.bias, *_reference(x, options.get("use_ref_model", True)))


def paired(library, x, name, whole_nll=False, **options):
    loss = getattr(library, f"LigerFusedLinear{name}Loss")(compiled=False, **options)
    return loss(x.weight, x.hidden, x.target, x.bias, *([x.ids] if whole_nll else []))


def kto(library, x, **options):
    used = options.get("use_ref_model", False)
    loss = library.LigerFusedLinearKTOLoss(compiled=False, **options)
    return loss(x.hidden, x.weight, x.target, x.bias, x.desirable, *_reference(x, used), x.kl if used else None)


def grpo(library, x, on_policy=False, sampled=False, count=None, **options):
    loss = library.LigerFusedLinearGRPOLoss(compiled=False, **options)
    others = (None, None, *_reference(x, True)) if on_policy else (x.ref_log_probs, x.old, *_reference(x, False))
    return loss(x.hidden, x.weight, x.ids, x.mask, x.advantages, x.bias, *others, x.sampler if sampled else None, count)


def jsd(library, x, name="JSD", **options):
    loss = getattr(library, f"LigerFusedLinear{name}Loss")(compiled=False, **options)
    student, teacher = x.hidden.flatten(0, 1), x.ref_hidden.flatten(0, 1)
    return loss(student, x.weight, teacher, x.ref_weight, x.target.flatten(), x.bias, x.ref_bias)


def _distributions(x, logs=(True, True)):
    """The student's and the teacher's. The teacher is far from it in every entry, where a TVD's gradient turns."""
    student = x.logits.flatten(0, 1).log_softmax(-1)
    teacher = (student.detach() + x.tilt.to(student.dtype)).log_softmax(-1)
    return [each if is_log else each.exp() for each, is_log in zip((student, teacher), logs, strict=True)]


def kl(library, x, **options):
    return library.LigerKLDIVLoss(**options)(*_distributions(x, (True, options.get("log_target", False))))


def plain_jsd(library, x, **options):
    return library.LigerJSD(**options)(*_distributions(x), x.target.flatten())


def tvd(library, x, **options):
    return library.LigerTVDLoss(**options)(*_distributions(x, (False, False)), x.target.flatten())


def ce_tvd(library, x):
    return library.LigerFusedCETVDLoss()(x.logits.flatten(0, 1), _distributions(x)[1], x.target.flatten())


def linear_jsd(library, x, **options):
    heads = x.hidden.flatten(0, 1), x.weight, x.ref_hidden.flatten(0, 1), x.ref_weight
    return library.LigerFusedLinearJSD(**options)(*heads, x.target.flatten())


def linear_kl(library, x, mass=1.0, **options):
    target = mass * _distributions(x, (True, False))[1]
    return library.LigerFusedLinearKLDivLoss(**options)(x.hidden.flatten(0, 1), x.weight, target, x.target.flatten())


def scaled_ce(library, x):
    given = x.hidden.flatten(0, 1), x.weight, x.target.flatten(), 0.7, -100, 1, True, x.ids[0, :3]
    return library.LigerFusedLinearScaledCrossEntropyFunction.apply(*given)


def vocab_parallel(library, x, **options):
    return library.LigerVocabParallelCrossEntropy(**options)(x.logits, x.target)


def _through(module, x, *more):
    """Call the module with weights that are cut from `x.weight`, so that they get a gradient there."""
    start = 0
    for path, each in sorted(module.named_parameters()):
        parent, _, name = path.rpartition(".")
        delattr(module.get_submodule(parent), name)
        setattr(module.get_submodule(parent), name, x.weight.flatten()[start:][: each.numel()].view_as(each).clone())
        start += each.numel()
    return module(x.hidden.clone(), *more)


def norm(library, x, **options):
    return _through(library.LigerRMSNorm(HIDDEN, **options), x)


def add_norm(library, x):
    return _through(library.LigerFusedAddRMSNorm(HIDDEN, offset=1.0), x, x.q.flatten(2)[..., :HIDDEN].clone())


def layer(library, x, name, sizes=()):
    return _through(getattr(library, name)(*sizes), x)


def mlp(library, x, name, activation="silu", **options):
    config = SimpleNamespace(hidden_size=HIDDEN, intermediate_size=96, hidden_act=activation)
    return _through(getattr(library, name)(config, **options), x)


def rope(library, x, width=32, copies=2, rows=ROWS, **options):
    cos, sin = (each[:rows, :, : width // copies].tile(copies) for each in (x.cos, x.sin))
    return library.liger_rotary_pos_emb(x.q.clone().transpose(1, 2), x.k.clone().transpose(1, 2), cos, sin, **options)


def vision_rope(library, x):
    return library.liger_rotary_pos_emb_vision(x.q[0].clone(), x.k[0].clone(), x.cos[0], x.sin[0])


def multimodal_rope(library, x):
    cos, sin = (torch.stack([each, each.flip(0), each.flip(1)]) for each in (x.cos, x.sin))
    q, k = (each.clone().transpose(1, 2) for each in (x.q, x.k))
    return library.liger_multimodal_rotary_pos_emb(q, k, cos, sin, [3, 8, 5])


def llama4_rope(library, x):
    turns = torch.complex(
        *(each[:1, :, :16].to(torch.promote_types(each.dtype, torch.float32)) for each in (x.cos, x.sin))
    )
    return library.liger_llama4_text_rotary_pos_emb(x.q.clone(), x.k.clone(), turns)


def strided_rope(library, x):
    return library.LigerStridedRopeFunction.apply(
        x.q.transpose(0, 1), x.k.transpose(0, 1), x.cos[0, :, :8], x.sin[0, :, :8]
    )


# How many outputs have a gradient, where that is not only the first.
DIFFERENTIABLE = {scaled_ce: 3} | dict.fromkeys(
    (rope, vision_rope, multimodal_rope, llama4_rope, strided_rope, ce_tvd, add_norm), 2
)
EXTRAS = {
    "return_z_loss": True,
    "return_token_accuracy": True,
    "return_predicted_tokens": True,
    "lse_square_scale": 0.01,
}
DPO_TYPES = ("hinge", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "discopop")
SEQUENCE = {"importance_sampling_level": "sequence"}
CASES = {
    "linear_ce": (linear_ce, {}),
    "linear_ce_without_bias": (linear_ce, {"biased": False}),
    "linear_ce_weighted": (linear_ce, {**EXTRAS, "weighted": True, "label_smoothing": 0.1}),
    "linear_ce_negative_weights": (linear_ce, {**EXTRAS, "weighted": -1, "label_smoothing": 0.1}),
    "linear_ce_each": (linear_ce, {**EXTRAS, "reduction": "none"}),
    "linear_ce_capped": (linear_ce, {"softcap": 5.0, "accum_dtype": torch.float32}),
    "linear_ce_scaled": (linear_ce, {**EXTRAS, "use_token_scaling": True, "label_smoothing": 0.1}),
    "linear_ce_function": (linear_ce_function, {}),
    "ce": (plain_ce, {}),
    "ce_weighted": (plain_ce, {**EXTRAS, "weighted": True, "label_smoothing": 0.1, "loss_dtype": torch.float32}),
    "ce_each_capped": (plain_ce, {**EXTRAS, "reduction": "none", "softcap": 5.0}),
    "dpo": (dpo, {}),
    "dpo_averaged": (dpo, {"average_log_prob": True, "compute_nll_loss": True, "alpha": 0.3, "beta": 2.0}),
    "dpo_alone": (dpo, {"use_ref_model": False}),
    **{f"dpo_{name}": (dpo, {"loss_type": name, "beta": 0.02}) for name in DPO_TYPES},
    **{f"dpo_{name}": (dpo, {"loss_type": name, "label_smoothing": 0.1}) for name in ("robust", "exo_pair")},
    "cpo": (paired, {"name": "CPO"}),
    "cpo_averaged": (paired, {"name": "CPO", "average_log_prob": True, "label_smoothing": 0.1, "alpha": 0.1}),
    "simpo": (paired, {"name": "SimPO"}),
    "simpo_alone": (paired, {"name": "SimPO", "compute_nll_loss": False, "gamma": 0.2, "label_smoothing": 0.1}),
    "orpo": (paired, {"name": "ORPO"}),
    "orpo_whole_nll": (paired, {"name": "ORPO", "whole_nll": True, "beta": 0.5}),
    "kto": (kto, {"beta": 0.02}),
    "kto_reference": (kto, {"use_ref_model": True, "average_log_prob": True, "beta": 0.5}),
    "grpo_default": (grpo, {}),
    "grpo_counted": (grpo, {"count": 70, "sampled": True, "delta": 1.4, "epsilon_high": 0.28}),
    "grpo_on_policy": (grpo, {"loss_type": "grpo", "on_policy": True, "temperature": 1.5, "beta": 0.001}),
    "grpo_bnpo": (grpo, {**SEQUENCE, "loss_type": "bnpo", "use_bias_correction_kl": True}),
    "grpo_dr": (grpo, {"loss_type": "dr_grpo", "max_completion_length": 16, "beta": 0.0}),
    "grpo_luspo": (grpo, {**SEQUENCE, "loss_type": "luspo", "beta": 0.0}),
    "grpo_cispo": (grpo, {"loss_type": "cispo", "epsilon_high": 1.3}),
    "grpo_sapo": (grpo, {"loss_type": "sapo", "sapo_temperature_neg": 2.0}),
    "grpo_vespo": (grpo, {"loss_type": "vespo", "sampled": True}),
    "jsd": (jsd, {}),
    "jsd_terms": (jsd, {"beta": 0.2, "temperature": 2.0, "weight_hard_loss": 0.01, "return_soft_hard_loss": True}),
    "jsd_forward": (jsd, {"beta": 0.0, "weight_hard_loss": 0.0}),
    "jsd_reverse": (jsd, {"beta": 1.0, "weight_hard_loss": 0.0, "return_soft_hard_loss": True}),
    "cosine": (jsd, {"name": "CosineSimilarity", "weight_hard_loss": 0.01, "return_soft_hard_loss": True}),
    "linear_jsd": (linear_jsd, {"jsd_beta": 0.3, "temperature": 2.0, "accum_dtype": torch.float32}),
    "linear_kl": (linear_kl, {"temperature": 2.0, "accum_dtype": torch.float32}),
    "linear_kl_unnormalised": (linear_kl, {"mass": 0.5, "reduction": "sum"}),
    **{f"kl_{name}": (kl, {"reduction": name}) for name in ("batchmean", "mean", "none")},
    "kl_of_logs": (kl, {"reduction": "sum", "log_target": True}),
    **{f"plain_jsd_{beta}": (plain_jsd, {"beta": beta}) for beta in (0.0, 0.3, 1.0)},
    **{f"tvd_{name}": (tvd, {"reduction": name}) for name in ("batchmean", "mean", "none")},
    "ce_tvd": (ce_tvd, {}),
    "scaled_ce": (scaled_ce, {}),
    "vocab_parallel": (vocab_parallel, {}),
    "vocab_parallel_megatron": (vocab_parallel, {"label_smoothing": 0.3, "label_smoothing_formula": "megatron"}),
    "add_norm": (add_norm, {}),
    "layer_norm": (layer, {"name": "LigerLayerNorm", "sizes": (HIDDEN, 0.1)}),
    "group_norm": (layer, {"name": "LigerGroupNorm", "sizes": (LENGTH, 2, 0.1)}),
    "softmax": (layer, {"name": "LigerSoftmax"}),
    "relu_squared": (layer, {"name": "LigerReLUSquared"}),
    "tiled_swiglu": (mlp, {"name": "LigerTiledSwiGLUMLP", "num_shards": 3}),
    "tiled_geglu": (mlp, {"name": "LigerTiledGEGLUMLP", "activation": "gelu_new", "num_shards": 3}),
    **{each.__name__: (each, {}) for each in (vision_rope, multimodal_rope, llama4_rope, strided_rope)},
    "norm": (norm, {}),
    "norm_gemma": (norm, {"offset": 1.0, "casting_mode": "gemma", "init_fn": "zeros", "eps": 0.1}),
    "norm_bare": (norm, {"elementwise_affine": False, "offset": 1.0}),
    "swiglu": (mlp, {"name": "LigerSwiGLUMLP"}),
    "geglu": (mlp, {"name": "LigerGEGLUMLP"}),
    "rope": (rope, {}),
    "rope_partial": (rope, {"width": 16, "rows": 1}),
    "rope_half_table": (rope, {"width": 16, "copies": 1, "rotary_dim": 32}),
}
