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
    sum((each * _upstream(each)).sum() for each in outputs[: 2 if call is rope else 1]).backward()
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
    loss = library.LigerFusedLinearCrossEntropyLoss(x.class_weight if weighted else None, **options)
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


def jsd(library, x, **options):
    loss = library.LigerFusedLinearJSDLoss(compiled=False, **options)
    student, teacher = x.hidden.flatten(0, 1), x.ref_hidden.flatten(0, 1)
    return loss(student, x.weight, teacher, x.ref_weight, x.target.flatten(), x.bias, x.ref_bias)


def _through(module, x):
    """Call the module with weights that are cut from `x.weight`, so that they get a gradient there."""
    weights, start = {}, 0
    for name, each in sorted(module.named_parameters()):
        weights[name] = x.weight.flatten()[start : start + each.numel()].view(each.shape).clone()
        start += each.numel()
    return torch.func.functional_call(module, weights, (x.hidden.clone(),))


def norm(library, x, **options):
    return _through(library.LigerRMSNorm(HIDDEN, **options), x)


def mlp(library, x, name):
    return _through(
        getattr(library, name)(SimpleNamespace(hidden_size=HIDDEN, intermediate_size=96, hidden_act="silu")), x
    )


def rope(library, x, width=32, copies=2, rows=ROWS, **options):
    cos, sin = (each[:rows, :, : width // copies].tile(copies) for each in (x.cos, x.sin))
    return library.liger_rotary_pos_emb(x.q.clone().transpose(1, 2), x.k.clone().transpose(1, 2), cos, sin, **options)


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
    "norm": (norm, {}),
    "norm_gemma": (norm, {"offset": 1.0, "casting_mode": "gemma", "init_fn": "zeros", "eps": 0.1}),
    "norm_bare": (norm, {"elementwise_affine": False, "offset": 1.0}),
    "swiglu": (mlp, {"name": "LigerSwiGLUMLP"}),
    "geglu": (mlp, {"name": "LigerGEGLUMLP"}),
    "rope": (rope, {}),
    "rope_partial": (rope, {"width": 16, "rows": 1}),
    "rope_half_table": (rope, {"width": 16, "copies": 1, "rotary_dim": 32}),
}
