"""Real runs of TRL's trainers on a tiny model, and the comparison of two such runs."""

import collections
import contextlib
import random
import sys
import types
from dataclasses import dataclass
from unittest import mock

import huggingface_hub
import peft
import pytest
import tokenizers
import torch
import transformers

import logitless
from tests.hf import tiny

datasets, trl, utils, distillation_trainer = (
    pytest.importorskip(name, exc_type=ImportError)
    for name in ("datasets", "trl", "trl.trainer.utils", "trl.trainer.distillation_trainer")
)

# TRL's trainers report their use to the hub. Offline mode would also stop other tests' downloads.
huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
datasets.disable_progress_bars()

STEPS = 2
_CLOCKS = ("time", "per_second", "flos", "mfu")


def tokenizer():
    words = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, tiny.VOCAB))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", model_input_names=["input_ids", "attention_mask"]
    )


def rows(kind, count=16):
    chance = random.Random(0)

    def text():
        return "".join(f" w{each}" for each in [5, *chance.choices(range(3, tiny.VOCAB), k=chance.randint(2, 7)), 200])

    columns = {"SFT": ["completion"], "KTO": ["completion"]}.get(kind, [])
    columns = ["chosen", "rejected"] if kind in ("DPO", "ORPO", "CPO") else columns
    made = [{name: text() for name in ("prompt", *columns)} for _ in range(count)]
    return [{**row, "label": at % 2 == 0} if kind == "KTO" else row for at, row in enumerate(made)]


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def arguments(kind, **changes):
    sampling = {"max_completion_length": 5, "temperature": 0.8}
    groups = {**sampling, "num_generations": 2, "beta": 0.1}
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "bf16": False,
        "use_cpu": True,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        **{"GRPO": groups, "RLOO": groups, "Distillation": sampling}.get(kind, {}),
    }
    return getattr(trl, f"{kind}Config")("out", **{**settings, **changes})


def saved_model(family="llama", folder="model", **changes):
    """A model that came from a folder, which is where TRL looks for the reference."""
    tiny.model(family, **changes).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def trainer(kind, model, settings=None, **extras):
    if kind in ("GRPO", "RLOO"):
        extras["reward_funcs"] = reward
    if kind == "Distillation" and "teacher_model" not in extras:
        extras["teacher_model"] = tiny.model(hidden_size=48)
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model,
        args=settings if isinstance(settings, transformers.TrainingArguments) else arguments(kind, **settings or {}),
        train_dataset=datasets.Dataset.from_list(rows(kind)),
        eval_dataset=datasets.Dataset.from_list(rows(kind, 4)),
        processing_class=tokenizer(),
        **extras,
    )


@contextlib.contextmanager
def counting_trl():
    """Counts the calls of TRL's own two kernels."""
    counts = collections.Counter()

    def counted(function):
        def apply(*args):
            counts["calls"] += 1
            return function.apply(*args)

        return types.SimpleNamespace(apply=apply)

    with contextlib.ExitStack() as stack:
        for module, name in ((utils, "_ChunkedLogProbFunction"), (distillation_trainer, "ChunkedDivergenceFunction")):
            stack.enter_context(mock.patch.object(module, name, counted(getattr(module, name))))
        yield counts


@dataclass
class Run:
    logs: list
    update: dict
    trl_calls: int
    fused_calls: dict
    """For the policy and the reference, where they are patched."""


def weights(model):
    return {name: each.detach().clone() for name, each in model.named_parameters()}


def logs(trainer):
    history = trainer.state.log_history
    return [{name: each for name, each in entry.items() if not any(x in name for x in _CLOCKS)} for entry in history]


def fused_calls(trainer):
    models = {"policy": trainer.model, "reference": getattr(trainer, "ref_model", None)}
    return {
        role: vars(module)["_logitless"].report.fused_calls
        for role, model in models.items()
        if model is not None
        for module in model.modules()
        if "_logitless" in vars(module)
    }


def run(kind, model, settings=None, *, patch=None, **extras):
    """Train and evaluate. `patch` is "before" the trainer is made, "after", or None."""
    with counting_trl() as counts:
        if patch == "before":
            logitless.patch(model)
        made = trainer(kind, model, settings, **extras)
        if patch == "after":
            logitless.patch(made.model)
        before = weights(made.model)
        made.train()
        made.evaluate()
    update = {name: after - before[name] for name, after in weights(made.model).items()}
    return Run(logs(made), update, counts["calls"], fused_calls(made))


def assert_same(got, want, *, metrics=2e-5, update=1e-4):
    assert len(got.logs) == len(want.logs) > STEPS
    for mine, stock in zip(got.logs, want.logs, strict=True):
        # Rewards and KLs are differences of sums of log-probs, of size 30 here, and start at 0.
        assert mine == pytest.approx(stock, rel=metrics, abs=metrics / 4)
    error, name = tiny.largest_error(got.update, want.update)
    assert error < update, f"the update of {name} is off by {error:.1e}"


def assert_took_over(got, want):
    """Every call that went to TRL's kernel in the stock run went to ours."""
    assert got.trl_calls == 0
    assert sum(got.fused_calls.values()) == want.trl_calls
    assert all(got.fused_calls.values())


def plain_head(model, temperature=1.0, cast_lm_head_to_fp32=False, outputs=()):
    """What TRL's head computes, from the logits of the model's own forward: the reference where TRL's cannot go."""
    stock = model.forward

    def forward(self, *args, fused_lm_head=False, labels=None, **inputs):
        if not fused_lm_head:
            return stock(*args, labels=labels, **inputs)
        logits, labels = stock(*args, **inputs).logits[:, :-1].float() / temperature, labels[:, 1:]
        every, mask = logits.log_softmax(-1), labels != -100
        return utils.FusedCausalLMOutput(
            log_probs=every.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * mask,
            entropy=-(every.exp() * every).sum(-1) * mask,
            mean_logits=logits.detach().mean(-1) * mask,
            is_top1=(logits.argmax(-1) == labels) & mask,
            label_mask=mask,
        )

    forward.__wrapped__ = type(model).forward
    model.forward = types.MethodType(forward, model)


@contextlib.contextmanager
def on_plain_logits(kind):
    module = sys.modules[getattr(trl, f"{kind}Trainer").__module__]
    with mock.patch.object(module, "add_fused_lm_head", plain_head), mock.patch.object(module, "BaseTunerLayer", ()):
        yield


MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}


def lora(**settings):
    settings = {"target_modules": ["q_proj"], "init_lora_weights": False, **settings}
    return {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM", r=4, **settings)}
