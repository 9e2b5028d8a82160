"""Store what a release makes and what its manual shows, for the tests beside this file.

git worktree add ../release COMMIT
PYTHONPATH=../release/src python -m tests.releases.make ../release tests/releases/COMMIT
"""

import copy
import dataclasses
import inspect
import json
import os
import pkgutil
import re
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import peft
import torch
import transformers
import yaml
from tokenizers import ByteLevelBPETokenizer

import logitless
import logitless.liger
from logitless import cli
from logitless.finetune.config import config_from, parse_yaml
from tests.releases.interface import arguments_of, flags_of

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
LOSSES = "dpo cpo simpo orpo kto grpo dft sequence_log_probs kto_baseline group_advantages"
NAMES = [
    *(f"logitless:{name}" for name in logitless.__all__),
    *(f"logitless.losses:{name}" for name in LOSSES.split()),
    *(f"logitless.liger:{name}" for name in logitless.liger.__all__),
    *(f"logitless.finetune:{name}" for name in ("check_samples", "Guard", "GuardError")),
    "logitless.finetune:Finding",
    *("logitless.liger:apply_liger_kernel_to_llama", "logitless.hf:FallbackWarning", "logitless.cli:main"),
    *("logitless.finetune.config:Config", "logitless.finetune.config:read_config"),
    *("logitless.finetune.errors:InputError", "logitless.finetune.train:train"),
    *("logitless.integrations.trl:connect", "logitless.integrations.trainer:replace_liger"),
    *("logitless.integrations.llama_factory:install", "logitless.integrations.arctic:install"),
]
# Users get these from the library, and never call them.
RESULTS = ("Report", "Scores", "TokenScores", "Config", "Finding")


def store_pickles(folder):
    ids = torch.randint(48, (2, 9), generator=torch.Generator().manual_seed(0))
    lora = peft.LoraConfig(r=2, target_modules=r".*(_proj|lm_head)", init_lora_weights=False)
    for name, family, options in (
        ("plain", "llama", {}),
        ("lora", "llama", {}),
        ("liger", "qwen2", {}),
        ("options", "gemma2", {"layers": ["rms_norm", "geglu"], "strict": True, "precision": "fp8"}),
    ):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, vocab_size=48, num_hidden_layers=1, **SIZES)
        stock = transformers.AutoModelForCausalLM.from_config(config)
        stock = peft.get_peft_model(stock, lora) if name == "lora" else stock
        model = copy.deepcopy(stock).train()
        if name == "liger":
            report = logitless.liger.apply_liger_kernel_to_qwen2(model=model)
        else:
            report = logitless.patch(model, **options)
        model(input_ids=ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
        stock.load_state_dict(model.state_dict())
        expected = stock.train()(input_ids=ids, labels=ids)
        expected.loss.backward()
        gradients = {key: each.grad for key, each in stock.named_parameters() if each.requires_grad}
        stored = {"model": model, "report": report, "fields": dataclasses.asdict(report), "ids": ids}
        stored |= {"loss": expected.loss.detach(), "logits": expected.logits.detach(), "gradients": gradients}
        torch.save(stored, folder / f"{name}.pt")


def store_runs():
    """In the working directory: a model, its data, and for each config a finished run and an interrupted one."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([], special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>")
    tokenizer.save_pretrained("model")
    torch.manual_seed(0)
    ends = {"bos_token_id": None, "eos_token_id": 0, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **SIZES, **ends)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    rows = [{"prompt": f"{n} squared is", "completion": f" {n * n}."} for n in range(12)]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    step = transformers.Trainer.training_step

    def interrupted(trainer, *arguments):
        if trainer.state.global_step == 3:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    for name, extra in (("full", {}), ("lora", {"lora": {"r": 2}})):
        training = {"output_dir": name, "max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "use_cpu": True}
        training["per_device_train_batch_size"] = 2
        settings = {"model": "model", "data": "rows.jsonl", "eval_fraction": 0.2, "completions": 0, **extra}
        Path(f"{name}.yaml").write_text(yaml.safe_dump(settings | {"training": training}))
        assert cli.main(["train", f"{name}.yaml"]) == 0
        for path in Path(name).glob("checkpoint-*"):
            shutil.rmtree(path)
        Path(name, "curves.png").unlink()  # Larger than all the rest.
        Path(name).rename(f"{name}-finished")
        with mock.patch.object(transformers.Trainer, "training_step", interrupted):
            assert cli.main(["train", f"{name}.yaml"]) == 130
    # The one change to what the release wrote: an adapter names its base by a path of the machine.
    for path in (*Path().rglob("adapter_config.json"), *Path().rglob("README.md")):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


def store_examples(release, folder):
    settings = {}
    for path in sorted((release / "examples").rglob("*.yaml")):
        shutil.copyfile(path, folder / path.name)
        settings[path.name] = dataclasses.asdict(config_from(parse_yaml(path), path))
        del settings[path.name]["file"]
    return settings


def describe(name, words):
    """A result's fields, or a callable's arguments, each with its position if it has one and its default."""
    found = pkgutil.resolve_name(name)
    if name.endswith(RESULTS):
        return {"fields": [field for field in inspect.signature(found).parameters if field in words]}
    if not callable(found) or (inspect.isclass(found) and issubclass(found, Exception)):
        return {}
    return {"arguments": arguments_of(found)}


def main(release, folder):
    assert Path(logitless.__file__).is_relative_to(release), "PYTHONPATH must name the release's src"
    for part in ("pickles", "runs", "examples"):
        (folder / part).mkdir(parents=True)
    pages = [release / "README.md", *release.glob("docs/*.md"), *release.glob("examples/*.py")]
    words = set(re.findall(r"[`.](\w+)", " ".join(page.read_text() for page in pages)))
    manual = {
        "versions": {package: version(package) for package in ("torch", "transformers", "peft")},
        "names": {name: describe(name, words) for name in NAMES},
        "flags": flags_of(cli.build_parser()),
        "examples": store_examples(release, folder / "examples"),
    }
    lines = [
        f'"{part}": {{\n' + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"
        for part, entries in manual.items()
    ]
    (folder / "manual.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    store_pickles(folder / "pickles")
    os.chdir(folder / "runs")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        store_runs()


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
