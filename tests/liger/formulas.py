"""What each of Liger's classes computes, written out over whole logits. Each takes its options and gives its call."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


def _cross_entropy(logits, target, weight, lse_square_scale=0, reduction="mean", softcap=None, **options):
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    kept, weight = target != -100, None if weight is None else weight.double()
    scale = (
        (-F.cross_entropy(logits, target, reduction="none")).exp().detach() if options.get("use_token_scaling") else 1
    )
    losses = scale * F.cross_entropy(
        logits, target, weight, reduction="none", label_smoothing=options.get("label_smoothing", 0)
    )
    z_loss, hits = scale * kept * lse_square_scale * logits.logsumexp(-1) ** 2, (logits.argmax(-1) == target).double()
    if reduction == "mean":
        losses, z_loss = losses / (kept if weight is None else weight[target[kept]]).sum(), z_loss / kept.sum()
    if reduction != "none":
        losses, z_loss, hits = losses.sum(), z_loss.sum(), hits.sum() / kept.sum()
    extras = (z_loss, hits, logits.argmax(-1).masked_fill(~kept, -1))
    return (losses + z_loss, *extras) if options.get("return_z_loss") else losses + z_loss


def LigerCrossEntropyLoss(weight, **options):
    return lambda logits, target: _cross_entropy(logits, target, weight, **options)


def LigerFusedLinearCrossEntropyLoss(ce_weight, **options):
    return lambda weight, hidden, target, bias: _cross_entropy(
        F.linear(hidden, weight, bias), target, ce_weight, **options
    )


def _apply(hidden, weight, target, bias, ce_weight, ignore_index, z_scale, smoothing, reduction, softcap, *flags):
    logits = F.linear(hidden, weight, bias)
    return _cross_entropy(
        logits, target, ce_weight, z_scale, reduction, softcap, label_smoothing=smoothing, return_z_loss=flags[0]
    )


LigerFusedLinearCrossEntropyFunction = SimpleNamespace(apply=_apply)


def _rows(logits, target, average):
    sums = -F.cross_entropy(logits.mT, target, reduction="none").sum(-1)
    return sums / (target != -100).sum(-1) if average else sums


def _paired(objective, beta, alpha, with_nll, average):
    def call(weight, hidden, target, bias, *others):
        logits = F.linear(hidden, weight, bias)
        rows = ratios = _rows(logits, target, average)
        if len(others) == 3 and others[0] is not None:
            ratios = rows - _rows(F.linear(*others), target, average)
        nll_target = others[0] if len(others) == 1 else target
        nll = with_nll * F.cross_entropy(logits.chunk(2)[0].mT, nll_target.chunk(2)[0])
        losses, *extras = objective(*ratios.chunk(2))
        means = [half.mean() for half in logits.chunk(2)]
        return losses.mean() + alpha * nll, (*rows.chunk(2), *means, nll, *(beta * ratios).chunk(2), *extras)

    return call


def _smoothed(margin, flip):
    return (1 - flip) * F.softplus(-margin) + flip * F.softplus(margin)


def LigerFusedLinearDPOLoss(beta=0.1, alpha=1, loss_type="sigmoid", label_smoothing=0, **options):
    def objective(chosen, rejected):
        win, lose, flip = beta * chosen, beta * rejected, label_smoothing
        liked, gate = (win - lose).sigmoid(), ((win - lose) / 0.05).sigmoid()
        losses = {
            "sigmoid": -liked.log(),
            "hinge": (1 - win + lose).relu(),
            "exo_pair": liked * (liked / (1 - flip)).log() + (1 - liked) * ((1 - liked) / flip).log(),
            "nca_pair": F.softplus(-win) + (F.softplus(win) + F.softplus(lose)) / 2,
            "robust": (flip * (1 - liked).log() - (1 - flip) * liked.log()) / (1 - 2 * flip),
            "bco_pair": F.softplus(-win) + F.softplus(lose),
            "sppo_hard": (chosen - 0.5 / beta) ** 2 + (rejected + 0.5 / beta) ** 2,
            "apo_zero": 1 - win.sigmoid() + lose.sigmoid(),
            "apo_down": win.sigmoid() + 1 - liked,
            "discopop": gate * (lose - win).exp() - (1 - gate) * liked.log(),
        }
        return [losses[loss_type]]

    return _paired(objective, beta, alpha, options.get("compute_nll_loss", False), options.get("average_log_prob"))


def LigerFusedLinearCPOLoss(compiled, alpha=1, label_smoothing=0, average_log_prob=False):
    return _paired(
        lambda win, lose: [_smoothed(0.1 * (win - lose), label_smoothing)], 0.1, alpha, True, average_log_prob
    )


def LigerFusedLinearSimPOLoss(compiled, gamma=0.5, label_smoothing=0, compute_nll_loss=True):
    return _paired(
        lambda win, lose: [_smoothed(0.1 * (win - lose) - gamma, label_smoothing)], 0.1, 1, compute_nll_loss, True
    )


def LigerFusedLinearORPOLoss(compiled, beta=0.1):
    def objective(chosen, rejected):
        odds = chosen.exp().logit() - rejected.exp().logit()
        return beta * F.softplus(-odds), F.logsigmoid(odds).mean(), odds.mean()

    return _paired(objective, beta, 1, True, True)


def LigerFusedLinearKTOLoss(compiled, beta, use_ref_model=False, average_log_prob=False):
    def call(hidden, weight, target, bias, desirable, *others):
        logits, (*reference, kl) = F.linear(hidden, weight, bias), others
        rows = _rows(logits, target, average_log_prob)
        ratios = rows - _rows(F.linear(*reference), target, average_log_prob) if use_ref_model else rows
        losses = 1 - (beta * (ratios - (0 if kl is None else kl)) * (2 * desirable - 1)).sigmoid()
        sums = [each[side].sum() for each in (rows, logits, beta * ratios) for side in (desirable, ~desirable)]
        return losses.mean(), tuple(sums)

    return call


def LigerFusedLinearGRPOLoss(beta=0.04, loss_type="dapo", epsilon_high=0.2, temperature=1, delta=math.inf, **options):
    def call(hidden, weight, ids, mask, advantages, bias, reference, old, *others):
        *ref_head, sampler, count = others
        now = -F.cross_entropy(F.linear(hidden, weight, bias).mT / temperature, ids, reduction="none")
        if reference is None:
            reference, old = -F.cross_entropy(F.linear(*ref_head).mT / temperature, ids, reduction="none"), now.detach()
        gain, sampler = advantages.double()[:, None], torch.ones_like(now) if sampler is None else sampler
        whole = ((now - old) * mask).sum(-1, keepdim=True)
        ratio = (whole / mask.sum(-1, keepdim=True) if "importance_sampling_level" in options else now - old).exp()
        sharp, w = (
            torch.where(gain > 0, 1, options.get("sapo_temperature_neg", 1.05)),
            (whole.exp() * sampler.prod(-1, keepdim=True)).detach(),
        )
        losses = -{
            "cispo": ratio.detach().clamp(max=epsilon_high) * gain * now,
            "sapo": (sharp * (ratio - 1)).sigmoid() * 4 / sharp * gain,
            "vespo": torch.where(gain >= 0, w**2 * (3 - 3 * w).exp(), w**3 * (2 - 2 * w).exp()) * gain * now / sampler,
        }.get(loss_type, torch.minimum(ratio.clamp(max=delta) * gain, ratio.clamp(0.8, 1 + epsilon_high) * gain))
        kl = ((reference - now).exp() - (reference - now) - 1) * (ratio if options.get("use_bias_correction_kl") else 1)
        by_row = len(mask) * mask.sum(-1, keepdim=True)
        divisors = {
            "grpo": by_row,
            "sapo": by_row,
            "luspo": len(mask),
            "dr_grpo": len(mask) * options.get("max_completion_length", 0),
        }
        loss = ((losses * sampler + beta * kl) * mask / divisors.get(loss_type, count or mask.sum())).sum()
        clipped = torch.where(gain > 0, ratio > 1 + epsilon_high, ratio < 0.8)
        clipped = {"cispo": (gain > 0) & (ratio > epsilon_high), "sapo": 0, "vespo": 0}.get(loss_type, clipped)
        return loss, tuple((each * mask).sum() / mask.sum() for each in ((kl, clipped) if beta else (clipped,)))

    return call


def LigerFusedLinearJSDLoss(compiled, beta=0.5, temperature=1, weight_hard_loss=0.5, return_soft_hard_loss=False):
    def call(hidden, weight, teacher_hidden, teacher_weight, target, bias, teacher_bias):
        logits = F.linear(hidden, weight, bias)
        student, teacher = (
            (each / temperature).softmax(-1)
            for each in (logits, F.linear(teacher_hidden, teacher_weight, teacher_bias))
        )
        mixture = beta * teacher + (1 - beta) * student
        forward, reverse = (
            (each * (each / mixture).log()).sum(-1)[target != -100].mean() for each in (teacher, student)
        )
        soft, hard = (
            {0: forward, 1: reverse}.get(beta, beta * forward + (1 - beta) * reverse),
            F.cross_entropy(logits, target),
        )
        loss = 0.5 * soft + weight_hard_loss * hard
        return (loss, soft, hard) if return_soft_hard_loss else loss

    return call


class LigerRMSNorm(nn.RMSNorm):
    def __init__(self, size, eps=1e-6, offset=0, elementwise_affine=True, **rounding):
        super().__init__(size, eps, elementwise_affine)
        self.offset = offset

    def forward(self, x):
        return F.rms_norm(
            x, self.normalized_shape, None if self.weight is None else self.weight + self.offset, self.eps
        )


class LigerSwiGLUMLP(nn.Module):
    activation = nn.SiLU()

    def __init__(self, config, num_shards=None):
        super().__init__()
        sizes = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.Linear(*each, bias=False) for each in (sizes, sizes, sizes[::-1])
        )

    def forward(self, x):
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class LigerGEGLUMLP(LigerSwiGLUMLP):
    activation = nn.GELU("tanh")


def liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=None):
    half = (rotary_dim or cos.shape[-1]) // 2
    turn = torch.complex(cos, sin)[:, None, :, :half]

    def rotate(x):
        turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turn
        return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)

    return rotate(q), rotate(k)


LigerTiledSwiGLUMLP, LigerTiledGEGLUMLP = LigerSwiGLUMLP, LigerGEGLUMLP
LigerLayerNorm = nn.LayerNorm


def LigerGroupNorm(channels, groups, eps):
    return nn.GroupNorm(groups, channels, eps)


def LigerSoftmax():
    return nn.Softmax(-1)


class LigerReLUSquared(nn.Module):
    def forward(self, x):
        return x * x * (x > 0)


class LigerFusedAddRMSNorm(LigerRMSNorm):
    def forward(self, x, residual):
        return super().forward(x + residual), x + residual


def liger_rotary_pos_emb_vision(q, k, cos, sin):
    turned = liger_rotary_pos_emb(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos[None], sin[None])
    return tuple(each[0].transpose(0, 1) for each in turned)


def liger_multimodal_rotary_pos_emb(q, k, cos, sin, sections):
    axes = [axis for axis, size in enumerate(sections) for _ in range(size)] * 2
    tables = (torch.stack([each[axis, ..., at] for at, axis in enumerate(axes)], -1) for each in (cos, sin))
    return liger_rotary_pos_emb(q, k, *tables)


def liger_llama4_text_rotary_pos_emb(q, k, turns):
    turned = (torch.complex(each[..., ::2], each[..., 1::2]) * turns[:, :, None] for each in (q, k))
    return tuple(torch.view_as_real(each).flatten(3) for each in turned)


def _strided_rope(q, k, cos, sin):
    turned = liger_rotary_pos_emb(q.movedim(0, 2), k.movedim(0, 2), cos[None], sin[None], 2 * cos.shape[-1])
    return tuple(each.movedim(2, 0) for each in turned)


LigerStridedRopeFunction = SimpleNamespace(apply=_strided_rope)


def _reduced(terms, labels, reduction):
    kept = terms[labels != -100]
    each = terms * (labels != -100)[:, None]
    return {"none": each, "sum": kept.sum(), "mean": kept.mean(), "batchmean": kept.sum(1).mean()}[reduction]


def LigerKLDIVLoss(reduction, log_target=False):
    return lambda x, y: _reduced(F.kl_div(x, y, reduction="none", log_target=log_target), torch.ones(len(x)), reduction)


def LigerJSD(beta):
    def call(log_p, log_q, labels):
        p, q = log_p.exp(), log_q.exp()
        m = {0: p, 1: q}.get(beta, (1 - beta) * p + beta * q)
        shares = {0: (0, 1), 1: (1, 0)}.get(beta, (1 - beta, beta))
        return _reduced(shares[0] * p * (p / m).log() + shares[1] * q * (q / m).log(), labels, "batchmean")

    return call


def LigerTVDLoss(reduction):
    return lambda p, q, labels: _reduced((p - q).abs() / 2, labels, reduction)


def LigerFusedCETVDLoss():
    return lambda ours, theirs, labels: (
        F.cross_entropy(ours, labels, reduction="none"),
        LigerTVDLoss("none")(ours.softmax(-1), theirs.softmax(-1), labels).sum(1),
    )


def LigerFusedLinearJSD(jsd_beta, temperature, accum_dtype):
    def call(hidden, weight, their_hidden, their_weight, labels):
        logits = hidden @ weight.T, their_hidden @ their_weight.T
        return LigerJSD(jsd_beta)(*((each / temperature).log_softmax(-1) for each in logits), labels)

    return call


def LigerFusedLinearKLDivLoss(reduction="batchmean", temperature=1, accum_dtype=None):
    def call(hidden, weight, target, labels):
        return _reduced(target * (target / (hidden @ weight.T / temperature).softmax(-1)).log(), labels, reduction)

    return call


def LigerFusedLinearCosineSimilarityLoss(weight_hard_loss, **options):
    def call(hidden, weight, their_hidden, their_weight, labels, bias, their_bias):
        ours, theirs = hidden @ weight.T + bias, their_hidden @ their_weight.T + their_bias
        cosines = (ours * theirs).sum(1) / ours.norm(dim=1) / theirs.norm(dim=1)
        soft, hard = 0.5 * (1 - cosines[labels != -100]).mean(), F.cross_entropy(ours, labels)
        return 0.5 * soft + weight_hard_loss * hard, soft, hard

    return call


def _scaled_cross_entropy(hidden, weight, labels, temperature, ignored, tiles, with_entropy, ids):
    logits, kept = hidden @ weight.T / temperature, labels != ignored
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    losses = F.cross_entropy(logits, labels, reduction="none")
    return losses, entropy * kept, logits.log_softmax(-1)[:, ids] * kept[:, None]


LigerFusedLinearScaledCrossEntropyFunction = SimpleNamespace(apply=_scaled_cross_entropy)


def LigerVocabParallelCrossEntropy(label_smoothing=0.0, label_smoothing_formula="megatron"):
    def call(logits, labels):
        hot = F.one_hot(labels.clamp(min=0), logits.shape[-1]).double()
        wanted = (1 - label_smoothing) * hot + label_smoothing * (1 - hot) / (logits.shape[-1] - 1)
        return -(wanted * logits.log_softmax(-1)).sum(-1) * (labels != -100)

    return call
