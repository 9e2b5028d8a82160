"""ms-swift from its command line, with the plugin and without Liger installed."""

import importlib.util
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.hf import tiny
from tests.trainers import runs

SETTINGS = {
    "model": "model",
    "model_type": "qwen2",
    "template": "chatml",
    "check_model": False,
    "use_hf": True,
    "dataset": "chat.jsonl",
    "dataset_num_proc": 1,
    "dataloader_num_workers": 0,
    "tuner_type": "full",
    "torch_dtype": "float32",
    "bf16": False,
    "fp16": False,
    "use_cpu": True,
    "attn_impl": "sdpa",
    "output_dir": "out",
    "save_strategy": "no",
    "report_to": "none",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 1,
    "max_steps": 3,
    "optim": "sgd",
    "learning_rate": 0.02,
}
REWARD = """
from swift.rewards import ORM, orms

class Length(ORM):
    def __call__(self, completions, **_):
        return [float(len(each)) for each in completions]

orms["characters"] = Length
"""


@pytest.fixture
def folder(tmp_path):
    assert importlib.util.find_spec("liger_kernel") is None
    runs.print_versions("ms-swift", "trl", "peft")
    (tmp_path / "reward.py").write_text(REWARD)
    return runs.prepare(tmp_path, "qwen2")


def both(folder, command, **settings):
    plugin = subprocess.check_output([sys.executable, "-m", "logitless.integrations.ms_swift"], text=True).strip()
    given = [each for name, value in (SETTINGS | settings).items() for each in (f"--{name}", str(value))]
    stock = ["swift", command, *given, "--external_plugins", "reward.py"]
    return runs.run(folder, "patched", [*stock, plugin, "--use_liger_kernel", "true"]), runs.run(folder, "stock", stock)


def assert_same_steps(patched, stock):
    """Return the reports, having compared the three steps. A GRPO loss starts at 0, so it is judged beside 1."""
    (got,), (want,) = patched.ranks, stock.ranks
    assert len(got["losses"]) == 3 and got["losses"] == pytest.approx(want["losses"], abs=runs.FP32[0])
    pairs = zip(got["gradients"], want["gradients"], strict=True)
    assert max(tiny.largest_error(*pair)[0] for pair in pairs) < runs.FP32[1]
    assert not want["reports"] and "is not fused" not in patched.output
    print(*(each[-1] for each in got["reports"]), sep="\n")
    return got["reports"]


def test_sft_with_lora_and_evaluation(folder):
    evaluation = {
        "split_dataset_ratio": 0.1,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "per_device_eval_batch_size": 2,
    }
    patched, stock = both(folder, "sft", tuner_type="lora", lora_dropout=0, **evaluation)
    runs.assert_same_training(patched, stock, evaluations=3, engines=("LoraModel",))
    assert "not unpadded" not in patched.ranks[0]["reports"][0][-1]


def test_grpo_with_options_that_ligers_loss_refuses(folder):
    sampling = {"num_generations": 2, "max_completion_length": 8, "temperature": 0.8, "reward_funcs": "characters"}
    options = {"beta": 0.1, "num_iterations": 2, "top_entropy_quantile": 0.5, "delta": 2.0}
    policy, reference = assert_same_steps(*both(folder, "rlhf", rlhf_type="grpo", **sampling, **options))
    assert policy[0] >= 3 and reference[0] >= 2 and not policy[1] and not reference[1]
    assert "not unpadded" not in policy[-1]


def test_gkd(folder):
    size = json.loads((folder / "model" / "config.json").read_text())["vocab_size"]
    subprocess.run(["cp", "-r", "model", "teacher"], cwd=folder, check=True)
    tiny.model("qwen2", vocab_size=size, hidden_size=48, pad_token_id=0).save_pretrained(folder / "teacher")
    options = {"teacher_model": "teacher", "teacher_model_type": "qwen2", "lmbda": 0, "beta": 0.3, "temperature": 0.8}
    ((_, _, layers, _),) = assert_same_steps(*both(folder, "rlhf", rlhf_type="gkd", **options))
    assert "swiglu" in layers  # Without Liger the run gets this far only on our divergence.


def test_a_multimodal_template_passes_the_request_for_scores_on():
    from swift.template import Template

    import logitless
    from logitless.integrations.ms_swift import install

    install()
    model, batch = tiny.model(), tiny.batch()
    report, labels = logitless.patch(model), tiny.shifted(batch["labels"])
    want = logitless.token_scores(model, input_ids=batch["input_ids"], shift_labels=labels).log_probs
    template = SimpleNamespace(
        _post_encode=lambda model, inputs: {"inputs_embeds": model.get_input_embeddings()(inputs["input_ids"])},
        get_base_model=lambda model: model,
    )
    model.register_forward_pre_hook(lambda *call: Template.pre_forward_hook(template, *call), with_kwargs=True)
    got = logitless.token_scores(model, input_ids=batch["input_ids"], shift_labels=labels).log_probs
    torch.testing.assert_close(got, want)
    assert report.fused_calls == 2
