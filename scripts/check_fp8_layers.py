"""What `precision="fp8-all"` costs in accuracy, on SmolLM2 and Python's own source. `prepare` needs no GPU.

python scripts/check_fp8_layers.py prepare FILE    save the model, or a part of it, with the text as its tokens
python scripts/check_fp8_layers.py errors FILE     the gradient's error against fp32, beside bf16's and NF4's
python scripts/check_fp8_layers.py training FILE   the held-out loss after 500 steps, evaluated without FP8
"""

import argparse
import functools
import itertools
import tempfile
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from check_fp8 import DEVICE, hopper_route, sources
from torch import Tensor

import logitless
from logitless.hf.layers import fp8
from logitless.ops.head import routes

LENGTH, ROWS = 256, 8
LEARNING_RATES = {"full": 3e-4, "lora": 2e-3}
PRECISIONS = "exact", "fp8-all"
SIMULATED = {"exact-forward": (0, -1), "blocks": (32, 32)}
"""Other ways, on the stock model: how many entries share a scale, forward and backward. 0 is bf16, and -1 a row."""


def prepare(path: Path, layers: int | None, vocab: int | None) -> None:
    """Keep the first `layers`, and the text's commonest tokens. All others become the last that is kept."""
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    files = transformers.AutoTokenizer.from_pretrained(name)(sources(), verbose=False).input_ids
    parts = [[ids for at, ids in enumerate(files) if (at % 10 == 0) == held] for held in (False, True)]
    trained, held_out = (torch.tensor([*itertools.chain(*each)]) for each in parts)
    kept = torch.bincount(trained, minlength=model.config.vocab_size).argsort(descending=True, stable=True)[:vocab]
    new_ids = torch.full((model.config.vocab_size,), len(kept) - 1).index_put_((kept,), torch.arange(len(kept)))
    model.model.layers = model.model.layers[:layers]
    weights = model.model.state_dict() | {"embed_tokens.weight": model.model.embed_tokens.weight.data[kept]}
    config = model.config.to_dict() | {"num_hidden_layers": len(model.model.layers), "vocab_size": len(kept)}
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    text = [new_ids[each].unfold(0, LENGTH, LENGTH).to(torch.uint16) for each in (trained, held_out)]
    torch.save((config, {name: each.clone() for name, each in weights.items()}, *text), path)


def load(path: Path) -> tuple[Any, Tensor, Tensor]:
    """Return the model in fp32, rows to train on, and rows from every tenth file."""
    config, weights, *text = torch.load(path)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | {"use_cache": False})).float()
    model.model.load_state_dict(weights)
    trained, held_out = (each.long().to(DEVICE) for each in text)
    return model.to(DEVICE).train(), trained, held_out


def rounded(x: Tensor, block: int) -> Tensor:
    blocks = x.bfloat16().float().unflatten(-1, (-1, block) if block > 0 else (1, -1))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2) if block else x


class Simulated(torch.autograd.Function):
    """A linear layer whose three matmuls have their operands rounded along the axis that is summed."""

    @staticmethod
    def forward(ctx: Any, blocks: tuple[int, int], weight: Tensor, x: Tensor) -> Tensor:
        ctx.block = blocks[1]
        ctx.save_for_backward(x, weight)
        return rounded(x, blocks[0]).bfloat16() @ rounded(weight, blocks[0]).bfloat16().T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        def matmul(left: Tensor, right: Tensor) -> Tensor:
            return rounded(left, ctx.block).bfloat16() @ rounded(right, ctx.block).bfloat16().T

        x, weight = ctx.saved_tensors
        dweight = matmul(dy.flatten(0, -2).T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None
        return None, dweight, matmul(dy, weight.T)


def patch(model: Any, precision: str) -> Any:
    if precision not in SIMULATED:
        return logitless.patch(model, precision=precision, unpad=False)
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and ".layers." in name and "lora_" not in name:
            module.forward = functools.partial(Simulated.apply, SIMULATED[precision], module.weight)
    return logitless.patch(model, layers=False)


def with_lora(model: Any, seed: int) -> Any:
    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()


def loss_of(model: Any, rows: Tensor, autocast: bool = True) -> Tensor:
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        return model(input_ids=rows, labels=rows).loss


def require_precision(report: Any, precision: str) -> None:
    if set(report.layer_precisions) != ({"fp8"} if precision == "fp8-all" else set()) or report.unjoined_calls:
        raise SystemExit(f"{report}\nThis needs a Hopper GPU, or TRITON_INTERPRET=1.")


def train(model: Any, rows: Tensor, method: str, precision: str, seed: int, steps: int) -> None:
    """The seed orders the rows, of which none is seen twice, and starts the adapters."""
    report = patch(model, precision)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(trained, LEARNING_RATES[method], fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, steps // 10, steps)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    for chosen in order[: steps * ROWS].view(steps, ROWS):
        loss_of(model, rows[chosen]).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    require_precision(report, precision)
    logitless.unpatch(model)
    for module in model.modules() if precision in SIMULATED else ():
        if isinstance(module, torch.nn.Linear):
            vars(module).pop("forward", None)


def print_training(path: Path, methods: list[str], precisions: list[str], seeds: list[int], steps: int) -> None:
    for method, precision, seed in itertools.product(methods, precisions, seeds):
        model, trained, held_out = load(path)
        model = with_lora(model, seed) if method == "lora" else model
        train(model, trained, method, precision, seed, steps)
        with torch.no_grad():
            loss = sum(loss_of(model.eval(), rows) * len(rows) for rows in held_out.split(32)) / len(held_out)
        print(f"{method:5} {precision:13} seed {seed}: held-out loss {loss:.4f}", flush=True)


def gradient(folder: str, method: str, rows: Tensor, precision: str | None, nf4: bool) -> tuple[float, Tensor]:
    """Return the loss and the whole gradient. Without a `precision`, they are the stock model's in fp32."""
    dtype = torch.float32 if precision is None else torch.bfloat16
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)} if nf4 else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=DEVICE, **options).train()
    model = with_lora(model, 0) if method == "lora" else model
    report = precision and patch(model, precision)
    loss = loss_of(model, rows, autocast=precision is not None and method == "lora")
    loss.backward()
    if precision:
        require_precision(report, precision)
    return loss.item(), torch.cat([each.grad.float().flatten() for each in model.parameters() if each.requires_grad])


def print_errors(path: Path, methods: list[str], steps: int, rows: int) -> None:
    """Train for `steps` first: a part of a model predicts badly, and its large gradient would hide the error."""
    model, trained, held_out = load(path)
    if steps:
        train(model, trained, "full", "exact", 0, steps)
    batch = held_out[:: len(held_out) // rows][:rows]
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(folder)
        for method in methods:
            loss, want = gradient(folder, method, batch, None, False)
            print(f"{method:5} fp32: loss {loss:.4f}")
            cases = [(False, each) for each in (*PRECISIONS, *SIMULATED)]
            for nf4, precision in cases + [(True, each) for each in PRECISIONS if method == "lora"]:
                loss, got = gradient(folder, method, batch, precision, nf4)
                name, error = f"{'NF4' if nf4 else 'bf16'}, {precision}", (got - want).norm() / want.norm()
                print(f"{method:5} {name}: loss {loss:.4f}, gradient error {error:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    preparing, errors, training = map(commands.add_parser, ("prepare", "errors", "training"))
    for command, run in ((preparing, prepare), (errors, print_errors), (training, print_training)):
        command.add_argument("path", type=Path, metavar="FILE")
        command.set_defaults(run=run)
    preparing.add_argument("--layers", type=int, help="default: all 30")
    preparing.add_argument("--vocab", type=int, help="default: all 49,152")
    for command, steps in ((errors, 0), (training, 500)):
        command.add_argument("--methods", nargs="+", choices=LEARNING_RATES, default=list(LEARNING_RATES))
        command.add_argument("--steps", type=int, default=steps)
    errors.add_argument("--rows", type=int, default=ROWS)
    training.add_argument("--precisions", nargs="+", choices=(*PRECISIONS, *SIMULATED), default=PRECISIONS)
    training.add_argument("--seeds", nargs="+", type=int, default=range(3))
    options = vars(parser.parse_args())
    # This model is too small to gain, and would stay exact.
    routes.FP8_LEAST, fp8.LEAST = (0, 0, 0), fp8.Least(0, 0, 0)
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("error", "logitless: precision")
    with hopper_route():
        options.pop("run")(**options)


if __name__ == "__main__":
    main()
