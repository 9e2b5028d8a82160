"""`use_liger_kernel=True` after `replace_liger()`, and the guard on every trainer's wrapping."""

import pytest
import transformers

import logitless
from logitless.compat import wrapping
from logitless.hf import FallbackWarning
from logitless.hf.state import is_patched, state_of
from logitless.integrations.trainer import replace_liger
from tests.hf import tiny
from tests.hf.models import with_lora

DATA = [{name: each[0] for name, each in tiny.batch(seed).items()} for seed in range(4)]


def trainer(folder, model_init=None, metrics=None, **settings):
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "max_steps": 2, "learning_rate": 0.1}
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(str(folder), optim="sgd", **sizes, **quiet, **settings)
    model = None if model_init else tiny.model()
    return transformers.Trainer(
        model, args, train_dataset=DATA, eval_dataset=DATA, model_init=model_init, compute_metrics=metrics
    )


def losses(trainer):
    return [trainer.evaluate()["eval_loss"], trainer.train().training_loss, trainer.evaluate()["eval_loss"]]


def test_training_and_evaluation_are_fused(tmp_path, capsys):
    replace_liger()
    replace_liger()
    stock, patched = trainer(tmp_path), trainer(tmp_path, use_liger_kernel=True)
    assert losses(patched) == pytest.approx(losses(stock), rel=1e-5)
    assert state_of(patched.model).report.fused_calls == 4 and not is_patched(stock.model)
    assert patched.args.use_liger_kernel and capsys.readouterr().err.count("logitless: ") == 1


def test_a_model_that_train_makes_anew_is_patched(tmp_path):
    replace_liger()
    patched = trainer(tmp_path, model_init=lambda: tiny.model(), use_liger_kernel=True)
    patched.train()
    assert state_of(patched.model).report.fused_calls == 2


def test_metrics_get_logits(tmp_path):
    replace_liger()
    patched = trainer(tmp_path, metrics=lambda found: {"width": found.predictions.shape[-1]}, use_liger_kernel=True)
    assert patched.evaluate()["eval_width"] == tiny.VOCAB


def test_the_config_is_honoured(tmp_path):
    replace_liger()
    config = {"fused_linear_cross_entropy": False, "rope": False}
    patched = trainer(tmp_path, use_liger_kernel=True, liger_kernel_config=config)
    assert losses(patched) == pytest.approx(losses(trainer(tmp_path)), rel=1e-5)
    assert not tiny.is_fused(patched.model.train()(**tiny.batch()))
    assert state_of(patched.model).report.layer_calls.keys() == {"rms_norm", "swiglu"}
    with pytest.raises(TypeError, match="rmsnorm=True is not supported"):
        trainer(tmp_path, use_liger_kernel=True, liger_kernel_config={"rmsnorm": True})


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_trl_keeps_the_fused_head(tmp_path):
    trl, datasets = pytest.importorskip("trl", "1.20"), pytest.importorskip("datasets")
    from tests.hf.trainers.trl import trl_runs

    replace_liger()
    args = trl.SFTConfig(str(tmp_path), use_liger_kernel=True, max_steps=2, use_cpu=True, bf16=False, report_to="none")
    rows = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in DATA])
    patched = trl.SFTTrainer(tiny.model(), args, train_dataset=rows, processing_class=trl_runs.tokenizer())
    patched.train()
    assert state_of(patched.model).report.fused_calls == 2


def test_a_private_name_that_has_moved_is_an_error(monkeypatch):
    for name in ("apply_liger_kernel", "is_liger_kernel_available"):
        monkeypatch.delattr(f"transformers.trainer.{name}", raising=False)
    with pytest.raises(RuntimeError, match=f"cannot enter transformers {transformers.__version__}"):
        replace_liger()
    with pytest.raises(RuntimeError, match=r"transformers\.trainer has no Coach"):
        wrapping.require("transformers.trainer", "Coach")
    with pytest.raises(RuntimeError, match=r"no module transformers\.coach"):
        wrapping.require("transformers.coach")


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(**inputs, skip_logits=False)
        loss = output.loss + output.logits.square().mean()
        return (loss, output) if return_outputs else loss


def test_evaluation_with_a_loss_that_reads_the_logits(tmp_path):
    replace_liger()
    args = trainer(tmp_path, use_liger_kernel=True).args
    output = tiny.model()(**transformers.default_data_collator(DATA))
    square = output.logits.square().mean().item()
    own = OwnLoss(tiny.model(), args, eval_dataset=DATA)
    assert own.evaluate()["eval_loss"] == pytest.approx(output.loss.item() + square, rel=1e-5)
    function = transformers.Trainer(
        tiny.model(), args, eval_dataset=DATA, compute_loss_func=lambda output, *_, **__: output.logits.square().mean()
    )
    with pytest.warns(FallbackWarning, match="compute_loss_func.*token_scores"):
        assert function.evaluate()["eval_loss"] == pytest.approx(square, rel=1e-5)


@pytest.mark.parametrize("config", [None, {"lora": True}, {"lora": False}])
def test_lora_is_swapped_as_by_patch(tmp_path, config):
    replace_liger()
    patched = trainer(tmp_path, lambda: with_lora(tiny.model()), use_liger_kernel=True, liger_kernel_config=config)
    patched.train()
    report = state_of(patched.model.get_base_model()).report
    if config == {"lora": False}:
        assert "lora" not in report.fused_layers and sum(report.stock_layers.values()) == 14
    else:
        assert report.fused_layers == logitless.patch(with_lora(tiny.model())).fused_layers
        assert report.joined_calls == {"lora": 16, "swiglu": 4}
