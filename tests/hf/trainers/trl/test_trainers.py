"""Each of TRL's trainers, run for real with and without the patch."""

import copy
from unittest import mock

import peft
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import logitless
from logitless.hf import FallbackWarning, UnsupportedModelError, scores
from logitless.hf.errors import Unsupported
from tests.hf import tiny
from tests.hf.trainers.trl import trl_runs as runs
from tests.hf.trainers.trl.trl_runs import MIXTURE, lora

SCORING = ["SFT", "DPO", "KTO", "GRPO", "RLOO"]


def compare(kind, settings=None, *, patch="before", make=runs.saved_model, extras=dict, **tolerances):
    want = runs.run(kind, make(), settings, **extras())
    got = runs.run(kind, make(), settings, patch=patch, **extras())
    assert not want.fused_calls
    runs.assert_took_over(got, want)
    runs.assert_same(got, want, **tolerances)
    return got


@pytest.mark.parametrize("patch", ["before", "after"])
@pytest.mark.parametrize("kind", [*SCORING, "Distillation"])
def test_trains_as_stock(kind, patch):
    got = compare(kind, patch=patch)
    assert ("reference" in got.fused_calls) == (kind not in ("SFT", "Distillation"))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SFT", {"loss_type": "dft", "learning_rate": 2.0}),
        ("SFT", {"loss_type": "dft", "learning_rate": 2.0, "label_smoothing_factor": 0.1}),  # DFT does not smooth.
        ("SFT", {"packing": True, "max_length": 32}),
        ("SFT", {"gradient_checkpointing": True}),
        ("DPO", {"use_weighting": True, "learning_rate": 300.0}),
        ("KTO", {"precompute_ref_log_probs": True}),
        ("GRPO", {"entropy_coef": 0.3, "num_iterations": 2}),
        ("Distillation", {"beta": 0.0}),
        ("Distillation", {"beta": 0.3}),
    ],
    ids=str,
)
def test_options(kind, settings):
    compare(kind, settings)


def test_dpo_with_precomputed_reference_scores(monkeypatch):
    """They are shifted, or the first step's rewards would all tie and rounding would decide its accuracy."""
    compute = runs.trl.DPOTrainer.compute_ref_log_probs

    def shifted(*args):
        chosen, rejected = compute(*args)
        return chosen - 0.5, rejected

    monkeypatch.setattr(runs.trl.DPOTrainer, "compute_ref_log_probs", shifted)
    assert compare("DPO", {"precompute_ref_log_probs": True}).logs[0]["rewards/accuracies"] == 1


@pytest.mark.parametrize("kind", ["DPO", "Distillation"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("phi", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 3.0}),
    ],
    ids=["tied", "bias", "soft-cap", "scale"],
)
def test_heads(kind, family, changes):
    def teacher():
        return {"teacher_model": tiny.model(family, **changes, hidden_size=64)} if kind == "Distillation" else {}

    compare(kind, make=lambda: runs.saved_model(family, **changes), extras=teacher)


@pytest.mark.parametrize("width", [tiny.VOCAB - 20, tiny.VOCAB])
def test_distilling_scores_a_padded_head_s_rows_as_trl_does(width):
    compare("Distillation", make=lambda: runs.saved_model(unpadded_vocab_size=width))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", MIXTURE),
        ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
        (
            "granitemoehybrid",
            {"num_local_experts": 0, "num_experts_per_tok": 0, "layer_types": ["attention"] * 2, "mamba_n_heads": 4},
        ),
    ],
    ids=["own balancing loss", "none of its own", "no experts"],
)
def test_mixtures_of_experts(family, changes):
    if family == "glm4_moe" and not hasattr(tiny.config(family, **changes), "output_router_logits"):
        pytest.skip("on this transformers the model gives no router logits, and TRL refuses the setting")
    got = compare("SFT", {"router_aux_loss_coef": 0.1}, make=lambda: runs.saved_model(family, **changes))
    assert (got.logs[0]["aux_loss"] > 0) == (family != "granitemoehybrid")


@pytest.mark.parametrize("patch", ["before", "after"])
def test_autocast_reaches_the_head(monkeypatch, patch):
    """Both runs round to bf16, at different places. A head left in fp32 would pass that, so autocast is watched."""
    autocast, score = [], scores.score

    def watched(*args, **options):
        autocast.append(torch.is_autocast_enabled("cpu"))
        return score(*args, **options)

    monkeypatch.setattr(scores, "score", watched)
    got = compare("DPO", {"bf16": True}, patch=patch, metrics=3e-2, update=5e-2)
    assert autocast == [True] * sum(got.fused_calls.values())


def test_the_hooks_of_activation_offloading_do_not_stop_the_fusion(monkeypatch):
    """The offloading itself needs a GPU, and is left out."""
    monkeypatch.setattr("trl.models.activation_offloading.OffloadActivations", mock.MagicMock())
    model = runs.saved_model()
    got = runs.run("SFT", model, {"activation_offloading": True}, patch="before")
    assert model.lm_head._forward_hooks and got.trl_calls == 0 and got.fused_calls["policy"] > 0


@pytest.mark.parametrize(
    "extras",
    [
        lora,
        lambda: lora(modules_to_save=["lm_head"]),
        lambda: {"peft_config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)},
    ],
    ids=["LoRA", "modules_to_save", "prompt tuning"],
)
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_adapters_that_trl_supports(kind, extras):
    compare(kind, extras=extras)


def compare_with_logits(kind, settings, **changes):
    with runs.on_plain_logits(kind):
        want = runs.run(kind, runs.saved_model(**changes), **lora(**settings))
    got = runs.run(kind, runs.saved_model(**changes), patch="before", **lora(**settings))
    assert got.trl_calls == 0
    runs.assert_same(got, want)
    return got


@pytest.mark.parametrize("kind", SCORING)
def test_lora_on_the_head(kind):
    got = compare_with_logits(kind, {"target_modules": ["q_proj", "lm_head"]})
    assert got.fused_calls["policy"] >= 2 * runs.STEPS
    assert [each.any() for name, each in got.update.items() if "lm_head.lora" in name] == [True, True]


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trainable_tokens(kind):
    got = compare_with_logits(kind, {"trainable_token_indices": [5, 200]}, tie_word_embeddings=True)
    assert got.fused_calls["policy"] >= 2 * runs.STEPS
    assert [each.any() for name, each in got.update.items() if "tokens_delta" in name] == [True]


def test_an_adapter_that_cannot_be_fused_trains_through_logits():
    with pytest.warns(FallbackWarning, match="a variant of LoRA"):
        got = compare_with_logits("SFT", {"target_modules": ["lm_head"], "use_dora": True})
    assert got.fused_calls == {"policy": 0}


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"trainable_token_indices": [5, 200]},
    ],
    ids=["LoRA", "trainable tokens"],
)
def test_distilling_into_an_adapter_on_the_head(settings):
    student, teacher = (
        runs.saved_model(tie_word_embeddings="target_modules" not in settings),
        tiny.model(hidden_size=48),
    )
    report = logitless.patch(student)
    trainer = runs.trainer("Distillation", student, {"beta": 0.0}, teacher_model=teacher, **lora(**settings))
    ids, ones = tiny.batch()["input_ids"], torch.ones(tiny.BATCH, 6, dtype=torch.long)
    inputs = {"prompt_ids": ids[:, :6], "completion_ids": ids[:, 6:], "prompt_mask": ones, "completion_mask": ones}
    got = trainer.compute_loss(trainer.model, inputs)
    assert report.fused_calls == 1
    mine, theirs = ((model(ids).logits[:, 5:-1] / 0.8).log_softmax(-1) for model in (trainer.model, teacher))
    want = (theirs.exp() * (theirs - mine)).sum(-1).mean()
    trained = [each for each in trainer.model.parameters() if each.requires_grad]
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(torch.autograd.grad(got, trained), torch.autograd.grad(want, trained))


@pytest.mark.parametrize("kind", ["SFT", "Distillation"])
def test_unpatched_models_keep_trls_head_and_its_refusal(kind):
    patched = runs.saved_model()
    report = logitless.patch(patched)
    runs.trainer(kind, patched, **lora(target_modules=["lm_head"])).train()
    calls = report.fused_calls
    assert runs.run(kind, runs.saved_model()).trl_calls > 0
    assert report.fused_calls == calls > 0
    with pytest.raises(ValueError, match="adapter to `lm_head` is not supported"):
        runs.trainer(kind, runs.saved_model(), **lora(target_modules=["lm_head"]))


@pytest.mark.parametrize("kind", ["SFT", "Distillation"])
def test_unpatching_hands_back_to_trl_unless_it_would_ignore_an_adapter(kind):
    def unpatched(**extras):
        model = runs.saved_model()
        logitless.patch(model)
        trainer = runs.trainer(kind, model, **extras)
        logitless.unpatch(model)
        return trainer

    with runs.counting_trl() as counts:
        unpatched().train()
    assert counts["calls"] == 2 * runs.STEPS
    with pytest.raises(UnsupportedModelError, match=r"would ignore the adapter.*not patched"):
        unpatched(**lora(target_modules=["lm_head"])).train()


def test_the_fp32_head_is_left_to_trl():
    settings = {"cast_lm_head_to_fp32": True, "beta": 0.0}
    want = runs.run("GRPO", runs.saved_model(), settings)
    with pytest.warns(FallbackWarning, match="cast_lm_head_to_fp32.*TRL's own head runs"):
        got = runs.run("GRPO", runs.saved_model(), settings, patch="before")
    assert got.trl_calls == want.trl_calls
    runs.assert_same(got, want)
    with pytest.raises(ValueError, match="adapter to `lm_head` is not supported"):
        runs.run("GRPO", runs.saved_model(), settings, patch="before", **lora(target_modules=["lm_head"]))


def test_distilling_into_an_adapter_that_cannot_be_fused_is_refused():
    with pytest.raises(UnsupportedModelError, match=r"would ignore the adapter.*a variant of LoRA"):
        runs.run("Distillation", runs.saved_model(), patch="before", **lora(target_modules=["lm_head"], use_dora=True))


def test_distilling_into_a_head_that_declines_is_left_to_trl(monkeypatch):
    want = runs.run("Distillation", runs.saved_model())
    refusal = mock.Mock(side_effect=Unsupported("its weight is unusual"))
    monkeypatch.setattr("logitless.hf.head.fused._require_plain_weight", refusal)
    with pytest.warns(FallbackWarning, match="its weight is unusual"):
        got = runs.run("Distillation", runs.saved_model(), patch="before")
    assert got.trl_calls == want.trl_calls
    runs.assert_same(got, want)


def test_a_tensor_parallel_student_is_left_to_trl(monkeypatch):
    model = runs.saved_model()
    logitless.patch(model)
    trainer = runs.trainer("Distillation", model)
    monkeypatch.setattr(type(model), "tp_size", 2)
    with runs.counting_trl() as counts, pytest.warns(FallbackWarning, match="the student is tensor parallel"):
        trainer.evaluate()
    assert counts["calls"] == 2


def test_a_watched_head_is_left_to_trl():
    model = runs.saved_model()
    logitless.patch(model)
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(FallbackWarning, match="a hook.*TRL's own head runs"):
        got = runs.run("SFT", model)
    want = runs.run("SFT", runs.saved_model())
    assert (got.trl_calls, got.fused_calls) == (want.trl_calls, {"policy": 0})
    runs.assert_same(got, want)


def test_sft_label_smoothing_is_reported():
    settings = {"label_smoothing_factor": 0.1}
    with pytest.warns(FallbackWarning, match="SFTTrainer's label smoothing"):
        compare("SFT", settings)


@pytest.mark.parametrize("bf16", [False, True])
def test_one_trainer_after_another(bf16):
    model = runs.saved_model()
    report = logitless.patch(model)
    runs.trainer("SFT", model, {"bf16": bf16}).train()
    with runs.counting_trl() as counts:
        trainer = runs.trainer("DPO", model, {"bf16": bf16})
        trainer.train()
    assert (counts["calls"], report.fused_calls) == (0, 4 * runs.STEPS)
    assert "logits/chosen" in trainer.state.log_history[0]


@pytest.mark.parametrize("patched_first", [True, False])
def test_a_copy_of_a_trained_model_scores_with_its_own_weights(patched_first):
    """Such a copy's plain forward runs the original, because TRL's wrapper has closed over it."""

    def tuned_then_aligned(patch):
        model = runs.saved_model()
        if patch and patched_first:
            logitless.patch(model)
        runs.trainer("SFT", model).train()
        reference = copy.deepcopy(model)
        reference.model.norm.weight.data *= 0.9  # With equal weights every reward is a tie, which rounding decides.
        return runs.run("DPO", model, patch=patch, ref_model=reference)

    want = tuned_then_aligned(None)
    with pytest.warns(FallbackWarning, match="copied from a model that had TRL's head"):
        got = tuned_then_aligned("before")
    assert got.trl_calls == want.trl_calls / 2
    runs.assert_same(got, want)


class HeadProducts(TorchDispatchMode):
    """Counts the flops of the matrix products that have the vocabulary as one of their three sizes."""

    def __init__(self):
        super().__init__()
        self.flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.rstrip("_") in ("mm", "addmm"):
            left, right = [each for each in args if torch.is_tensor(each)][-2:]
            if tiny.VOCAB in (*left.shape, *right.shape):
                self.flops += 2 * left.numel() * right.shape[1]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("patch", "loss_type", "count"), [(False, "nll", 4), (True, "nll", 3), (True, "dft", 4)])
def test_products_in_an_sft_step(patch, loss_type, count):
    model = runs.saved_model()
    if patch:
        logitless.patch(model)
    trainer = runs.trainer("SFT", model, {"loss_type": loss_type})
    ids = tiny.batch()["input_ids"]
    inputs = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    with HeadProducts() as products:
        (trainer.compute_loss(model.train(), inputs, num_items_in_batch=torch.tensor(50)) / 3).backward()
    assert products.flops / (2 * ids[:, 1:].numel() * model.config.hidden_size * tiny.VOCAB) == count


def test_products_in_a_dpo_step():
    """Four for the policy, whose tokens get different gradients, and one for the reference."""
    model = runs.saved_model()
    logitless.patch(model)
    trainer = runs.trainer("DPO", model)
    ids = tiny.batch()["input_ids"]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "completion_mask": torch.ones_like(ids)}
    with HeadProducts() as products:
        trainer.compute_loss(model.train(), inputs).backward()
    assert products.flops / (2 * ids[:, 1:].numel() * model.config.hidden_size * tiny.VOCAB) == 5


@pytest.mark.filterwarnings("ignore:logitless. precision")
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_fp8_in_the_decoder_is_advised_against_beside_a_reference(kind):
    report = logitless.patch(model := runs.saved_model(), precision="fp8-all")
    runs.trainer(kind, model)
    assert any("log-ratios are noisy" in note for note in report.notes) == (kind == "DPO")
