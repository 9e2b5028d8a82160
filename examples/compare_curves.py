"""Train one config twice, patched and stock, and print the two loss curves with their largest difference.

python examples/compare_curves.py CONFIG.yaml
"""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

from logitless.finetune.config import Config, read_config
from logitless.finetune.errors import InputError
from logitless.finetune.train import train


def loss_curve(config: Config, patch: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        training = config.training | {"output_dir": folder, "logging_steps": 1}
        train(dataclasses.replace(config, patch=patch, training=training))
        history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def compare(config: Config) -> None:
    pairs = list(zip(loss_curve(config, patch=True), loss_curve(config, patch=False), strict=True))
    print("step   patched     stock")
    for step, (patched, stock) in enumerate(pairs, start=1):
        print(f"{step:>4}{patched:>10.6f}{stock:>10.6f}")
    print(f"Largest difference: {max(abs(patched - stock) for patched, stock in pairs):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    try:
        compare(read_config(parser.parse_args().config))
    except InputError as error:
        parser.exit(1, f"error: {error}\n")
