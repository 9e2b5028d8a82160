"""Run the commands as a user does, and make the runs and adapters that they take."""

import os
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model

from logitless.cli import main
from tests.finetune.tiny import write_config, write_rows

IDS = torch.arange(20, 44)[None]
# It writes the start token, has a variable, and ends a turn with a token that is not the model's end token.
TEMPLATE = (
    "<s>{{ mood }}{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def chat(*texts, **fields):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": turns, **fields}


def command(capsys, *arguments, status=0):
    capsys.readouterr()
    returned = main([str(each) for each in arguments])
    printed = capsys.readouterr()
    assert returned == status, printed
    return printed


def refusal(capsys, *arguments):
    return command(capsys, *arguments, status=1).err.splitlines()[-1]


def trained(folder, model, rows, steps=1, **settings):
    training = {"max_steps": steps, "learning_rate": 0.02, "use_cpu": True, "save_strategy": "no"}
    settings = {"eval_fraction": 0, "completions": 0, "patch": False, "guard": False} | settings
    data = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    config = write_config(folder, model=model, data=data, training=training, **settings)
    with (
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder / "cache")),
        mock.patch("logitless.finetune.train.plot_curves", return_value=False),
    ):
        assert main(["train", str(config)]) == 0
    return folder / "out"


def random_adapter(base, folder, size=0.05, **lora):
    """Return `base` under a saved adapter, every tensor of which has moved."""
    torch.manual_seed(1)
    model = get_peft_model(base, LoraConfig(**{"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 12} | lora))
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += size * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids).logits.float()
