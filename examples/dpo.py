"""DPO with TRL's trainer: teach SmolLM2-135M to answer a sum in words. The one new line is `logitless.patch`."""

import sys

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import logitless

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight"]


def main(name: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    pairs = [
        {"prompt": f"{a} + {b} =", "chosen": f" {WORDS[a + b]}", "rejected": f" {a + b}"}
        for a in range(5)
        for b in range(5)
    ]
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    report = logitless.patch(model)
    arguments = DPOConfig(
        "out/dpo",
        max_steps=6,
        per_device_train_batch_size=4,
        learning_rate=1e-5,
        bf16=False,  # So that it also runs on a CPU.
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    DPOTrainer(model, args=arguments, train_dataset=Dataset.from_list(pairs), processing_class=tokenizer).train()
    print(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
