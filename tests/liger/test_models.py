"""Liger's ways of patching a model."""

import copy
import pickle

import pytest
import torch
import transformers

import logitless
from logitless import liger
from logitless.hf import FallbackWarning, UnsupportedModelError
from logitless.hf.state import state_of
from tests.hf import tiny

# Naming a family patches its live models too, so this is one that no other test keeps.
FAMILY = "smollm3"


def report_of(model):
    return state_of(model).report


def test_a_family_is_patched_however_its_models_are_made(tmp_path, capsys):
    earlier, config = tiny.model(FAMILY), tiny.config(FAMILY)
    earlier.save_pretrained(tmp_path)
    want, want_gradients = tiny.step(earlier, tiny.batch())
    assert liger.apply_liger_kernel_to_smollm3() is None

    class Subclass(transformers.SmolLM3ForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.extras = {}

        def forward(self, **inputs):
            return super().forward(**inputs, **self.extras)

    made = [
        earlier,
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        transformers.AutoModelForCausalLM.from_config(config),
        transformers.SmolLM3ForCausalLM(config),
        Subclass(config),
    ]
    assert capsys.readouterr().err.count("logitless: ") == len(made)
    for model in made:
        got, gradients = tiny.step(tiny.fill(model).train(), tiny.batch())
        assert tiny.is_fused(got) and got.loss.item() == pytest.approx(want.loss.item(), rel=1e-6)
        assert tiny.largest_error(gradients, want_gradients)[0] < 2e-5
        assert report_of(model).layer_calls.keys() == {"rope", "rms_norm", "swiglu"}
    assert not tiny.is_fused(tiny.model("llama")(**tiny.batch()))


def test_a_failed_constructor_does_not_stop_the_next_patch():
    liger._apply_liger_kernel(FAMILY)
    with pytest.raises(KeyError):
        tiny.model(FAMILY, hidden_act="none such")
    assert tiny.is_fused(tiny.model(FAMILY)(**tiny.batch()))


def test_a_later_call_for_the_family_undoes_nothing():
    liger.apply_liger_kernel_to_smollm3()
    liger.apply_liger_kernel_to_smollm3(fused_linear_cross_entropy=False)
    assert tiny.is_fused(tiny.model(FAMILY)(**tiny.batch()))


def test_a_given_model_is_patched_alone():
    model = tiny.model()
    report = liger.apply_liger_kernel_to_llama(model=model)
    tiny.assert_same_step(tiny.model(), model)
    assert report.fused_calls == 1


@pytest.mark.parametrize(
    ("family", "switches", "kinds"),
    [
        ("llama", {}, {"rope", "rms_norm", "swiglu"}),
        ("llama", {"rope": False}, {"rms_norm", "swiglu"}),
        ("llama", {"rms_norm": False, "swiglu": False, "fused_linear_cross_entropy": False}, {"rope"}),
        ("gemma2", {}, {"rope", "rms_norm", "geglu"}),
        ("gemma2", {"geglu": False}, {"rope", "rms_norm"}),
    ],
)
def test_exactly_the_layers_that_are_switched_on_run(family, switches, kinds):
    model, apply = tiny.model(family), getattr(liger, f"apply_liger_kernel_to_{family}")
    apply(model=model, **switches)
    # A later call with everything off undoes nothing.
    report = apply(False, False, False, False, False, model)
    tiny.assert_same_step(tiny.model(family), model, fused="fused_linear_cross_entropy" not in switches)
    assert report.layer_calls.keys() == kinds and not report.layer_fallbacks


def test_logits_come_back_in_evaluation_unless_skipped():
    stock, model, batch = tiny.model().eval(), tiny.model().eval(), tiny.batch()
    liger._apply_liger_kernel_to_instance(model)
    torch.testing.assert_close(model(**batch).logits, stock(**batch).logits)
    assert tiny.is_fused(model(**batch, skip_logits=True)) and tiny.is_fused(model.train()(**batch))


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": torch.tensor(50)}])
def test_cross_entropy_keeps_the_logits(monkeypatch, extra):
    calls, model = [], tiny.model()
    spy = lambda *args, **kwargs: calls.append(1) or logitless.cross_entropy(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr("logitless.hf.head.loss.cross_entropy", spy)
    liger.apply_liger_kernel_to_llama(True, True, False, model=model)
    tiny.assert_same_step(tiny.model(), model, tiny.batch() | extra, fused=False)
    liger.apply_liger_kernel_to_llama(model=model)
    tiny.assert_same_step(tiny.model(), model)
    assert calls == [1]


def test_granite_keeps_its_logits_by_default_as_in_liger():
    model = tiny.model("granite", logits_scaling=3.0)
    liger._apply_liger_kernel_to_instance(model)
    tiny.assert_same_step(tiny.model("granite", logits_scaling=3.0), model, fused=False)
    assert liger._apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=True).fused


def test_the_auto_class(tmp_path):
    stock, auto = tiny.model(), liger.AutoLigerKernelForCausalLM
    stock.save_pretrained(tmp_path)
    loaded, info = auto.from_pretrained(tmp_path, output_loading_info=True, rope=False)
    assert not info["missing_keys"]
    tiny.assert_same_step(stock, loaded.train())
    assert report_of(loaded).layer_calls.keys() == {"rms_norm", "swiglu"}
    tiny.assert_same_step(stock, tiny.fill(auto.from_config(tiny.config())))
    tiny.assert_same_step(
        stock, tiny.fill(auto.from_config(tiny.config(), fused_linear_cross_entropy=False)), fused=False
    )


def test_copies_work_and_a_switch_without_a_kernel_is_reported():
    model = tiny.model()
    assert "layer_norm stays stock" in str(liger.apply_liger_kernel_to_llama(model=model, layer_norm=True))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        tiny.assert_same_step(tiny.model(), other)
    assert report_of(model).fused_calls == 0


def test_it_still_compiles_as_one_graph():
    model = tiny.model()
    report = liger._apply_liger_kernel_to_instance(model)
    torch.compile(model, fullgraph=True, backend="eager")(**tiny.batch()).loss.backward()
    assert report.fused_calls == 1


@pytest.mark.parametrize(
    "loss",
    [lambda model, ids: model(ids).logits.sum(), lambda model, ids: model.model(ids).last_hidden_state.sum()],
)
def test_a_first_step_around_the_head_warns_once(loss):
    model, ids = tiny.model(), tiny.batch()["input_ids"]
    report = liger._apply_liger_kernel_to_instance(model)
    loss(model, ids)  # Inference that forgets `no_grad` is not a step.
    with pytest.warns(FallbackWarning, match="first training step bypassed the fused head"):
        loss(model, ids).backward()
    loss(model, ids).backward()
    assert sum(report.fallbacks.values()) == 1


def test_a_model_that_misnames_its_backbone_is_watched_all_the_same():
    good, bypassed = tiny.model(), tiny.model()
    for model in (good, bypassed):
        model.base_model_prefix = "language_model"
        liger._apply_liger_kernel_to_instance(model)
    good(**tiny.batch(), use_token_scaling=True).loss.backward()
    with pytest.warns(FallbackWarning, match="bypassed"):
        bypassed(tiny.batch()["input_ids"]).logits.sum().backward()
    assert not report_of(good).fallbacks


def test_a_keyword_that_only_ligers_loss_knows_is_refused():
    fused, unfused = tiny.model(), tiny.model()
    liger._apply_liger_kernel_to_instance(fused)
    liger._apply_liger_kernel_to_instance(unfused, fused_linear_cross_entropy=False)
    with pytest.raises(ValueError, match=r"would ignore label_smoothing=0\.1"):
        fused(**tiny.batch(), label_smoothing=0.1)
    with pytest.raises(ValueError, match="would ignore use_token_scaling=True"):
        unfused(**tiny.batch(), use_token_scaling=True)
    with pytest.raises(ValueError, match=r"would ignore final_logit_softcapping=2\.0"):
        fused(**tiny.batch(), final_logit_softcapping=2.0)
    with pytest.warns(FallbackWarning, match="return_token_accuracy=True has no effect"):
        unfused(**tiny.batch(), return_token_accuracy=True)
    assert unfused(**tiny.batch(), use_token_scaling=False).loss.isfinite()


@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_unpatch_leaves_nothing_of_a_liger_call(capsys, duplicate, head):
    model = tiny.model()
    for _ in range(2):
        liger._apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=head)
    assert capsys.readouterr().err.count("logitless: ") == 1
    for each in (duplicate(model), model):
        with pytest.raises(ValueError, match="would ignore label_smoothing"):
            each(**tiny.batch(), label_smoothing=0.1)
        logitless.unpatch(each)
        assert b"logitless" not in pickle.dumps(each)
        tiny.assert_same_step(tiny.model(), each, tiny.batch() | {"label_smoothing": 0.1}, fused=False)


def test_patch_fuses_evaluation_before_or_after_a_liger_call():
    apply, patch = liger._apply_liger_kernel_to_instance, logitless.patch
    for calls in ((apply, apply), (patch, apply), (apply, patch), (apply, patch, apply)):
        model = tiny.model().eval()
        for call in calls:
            call(model)
        assert tiny.is_fused(model(**tiny.batch())) == (patch in calls)


def test_bad_switches_and_names():
    apply = liger.apply_liger_kernel_to_llama
    with pytest.raises(TypeError, match="'rms'"):
        apply(rms=True)
    with pytest.raises(TypeError, match="rope must be True or False, not 'no'"):
        apply(rope="no")
    with pytest.raises(TypeError, match="mrope=True is not supported"):
        liger._apply_liger_kernel_to_instance(tiny.model(), mrope=True)
    with pytest.raises(ValueError, match="pick one"):
        apply(cross_entropy=True, fused_linear_cross_entropy=True)
    with pytest.raises(ImportError, match="apply_liger_kernel_to_lama"):
        from logitless.liger import apply_liger_kernel_to_lama  # noqa: F401


def test_a_strict_patch_stays_strict():
    model = tiny.model()
    logitless.patch(model, strict=True)
    liger._apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
    with pytest.raises(UnsupportedModelError, match="bypassed"):
        model(tiny.batch()["input_ids"]).logits.sum().backward()


@pytest.mark.parametrize(
    ("switches", "fused"), [({}, True), ({"swiglu": False}, False), ({"swiglu": False, "experts": True}, True)]
)
def test_the_experts_follow_the_switch_for_mlps(switches, fused):
    model = tiny.model("mixtral", num_local_experts=4, num_experts_per_tok=2)
    if not hasattr(model.model.layers[0], "mlp"):
        pytest.skip("this transformers does not stack experts")
    report = liger.apply_liger_kernel_to_mixtral(model=model, **switches)
    assert ("experts" in report.fused_layers) == fused
