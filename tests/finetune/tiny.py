"""Models, tokenizers and runs for tests, made from Python's own source so that nothing is downloaded."""

import json
import sysconfig
from pathlib import Path

import torch
import yaml
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

import logitless
from logitless.cli import main

LIBRARY = Path(sysconfig.get_path("stdlib"))
CHAT_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


QWEN_MARKERS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
PRE, SUF, MID = QWEN_MARKERS[:3]


class Built:
    """Built data, as text."""

    def __init__(self, data, tokenizer):
        self.data, self.tokenizer, self.findings = data, tokenizer, data.findings
        self.samples = [each.sample for each in data.first_samples("train", 10**6)]
        self.ids = [sample.input_ids.tolist() for sample in self.samples]
        self.texts = [tokenizer.decode(ids) for ids in self.ids]
        self.trained = [tokenizer.decode(each.labels[each.labels != -100].tolist()) for each in self.samples]
        self.codes = [finding.code for finding in data.findings]
        self.notes = "\n".join(data.notes)


def infill_rows(count):
    return [
        {"prefix": f"def f{n}(x):\n    ", "middle": f"return x + {n}", "suffix": "\n" * (n % 3)} for n in range(count)
    ]


def train_tokenizer(folder, vocab_size):
    bpe = ByteLevelBPETokenizer()
    files = sorted(str(path) for path in folder.glob("*.py"))
    bpe.train(files, vocab_size=vocab_size, special_tokens=["<end>", "<turn>", "</turn>", "<s>"], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>", chat_template=CHAT_TEMPLATE)


def tiny_llama(**changes):
    shape = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    return LlamaConfig(**shape | changes, num_attention_heads=2, bos_token_id=None, eos_token_id=0)


def save_random_model(folder, architecture, tokenizer):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(architecture).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def with_rows_changed(source, folder, change):
    """A copy of a saved model, after `change` has had its embedding."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    with torch.no_grad():
        change(model.get_input_embeddings().weight)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_config(folder, **settings):
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(json.loads(json.dumps(settings, default=str))))
    return path


def run_train(config, capsys, *flags):
    """The exit status and what was printed, as a user of the command would see them."""
    capsys.readouterr()
    status = main(["train", str(config), *flags])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def succeed(config, capsys, *flags):
    status, printed = run_train(config, capsys, *flags)
    assert status == 0, printed
    return printed


def run_check(config, capsys, *flags):
    """The exit status and the findings, as a program would get them."""
    capsys.readouterr()
    status = main(["check", str(config), "--json", *flags])
    return status, json.loads(capsys.readouterr().out)["findings"]


def curve(output_dir, key="loss"):
    history = json.loads((output_dir / "trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def record_reports(monkeypatch):
    """The reports of every `logitless.patch` from now on, which count the calls of the fused head."""
    reports, patch = [], logitless.patch
    monkeypatch.setattr(
        logitless, "patch", lambda model, **options: reports.append(patch(model, **options)) or reports[-1]
    )
    return reports
