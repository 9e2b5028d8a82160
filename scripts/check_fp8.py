"""What the FP8 backward products gain and cost. All but `states` need a Hopper GPU, or TRITON_INTERPRET=1.

python scripts/check_fp8.py speed         both routes as in `logitless bench head`, and the FP8 route's kernels
python scripts/check_fp8.py states FILE   save a trained model's head, and its hidden states on Python's own source
python scripts/check_fp8.py errors FILE   both routes' gradient errors on those
python scripts/check_fp8.py training      a small model's held-out loss after 500 steps, for three seeds of each route
"""

import argparse
import os
import sys
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

from logitless.bench import head, table
from logitless.bench.cases import CASES
from logitless.bench.inputs import Inputs, make_inputs
from logitless.bench.measure import make_step
from logitless.bench.reference import head_reference, relative_error
from logitless.bench.shapes import Shape, parse_shape
from logitless.ops.head import Head
from logitless.ops.objective import LossOptions
from logitless.ops.projection import project
from logitless.ops.targets import Targets

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ROUTES = {"exact": False, "fp8": True}
LENGTH, ROWS, VOCAB = 256, 16, 16384


def sources() -> list[str]:
    return [path.read_text("utf-8", "replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def loss_of(hidden: Tensor, weight: Tensor, target: Tensor, fp8: bool) -> Tensor:
    result = project(Head(hidden, weight), Targets(target), LossOptions(), fp8=fp8)
    if result.route.fp8 != fp8:
        raise RuntimeError(f"FP8 did not run: {result.route.reason}")
    return result.value


def skewed_inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    """As in source code. One program adds up all the heavy entries of such a token."""
    inputs = make_inputs(shape, dtype, device)
    inputs.target[::6] = 0
    return inputs


def print_speed(names: list[str]) -> None:
    device, shapes = torch.device(DEVICE), list(map(parse_shape, names))
    losses = {name: partial(loss_of, fp8=fp8) for name, fp8 in ROUTES.items()}
    case = replace(CASES["train"], contenders={name: lambda _, f=loss: {"": f} for name, loss in losses.items()})
    skewed = replace(case, name="skewed", title="With one token as every sixth target", inputs=skewed_inputs)
    jobs = [head.Job(each, shape, torch.bfloat16, (*ROUTES,), 3) for shape in shapes for each in (case, skewed)]
    report = head.empty_report(device, ())
    report.results += head.run_jobs(jobs, device)
    print(table.markdown(report))
    for shape in shapes:
        step = make_step(losses["fp8"], make_inputs(shape, torch.bfloat16, device), case)
        with torch.profiler.profile() as profile:
            step()["loss"].item()
        kernels = [each for each in profile.key_averages() if each.device_type.name == DEVICE.upper()]
        print(f"\n{shape.name}: ms, launches, kernel")
        for each in sorted(kernels, key=lambda each: -each.device_time_total)[:12]:
            print(f"{each.device_time_total / 1e3:7.2f} {each.count:4} {each.key[:90]}")


@torch.no_grad()
def save_states(path: Path, name: str, tokens: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # From the middle of each file, since the beginnings are alike.
    encoded = (tokenizer(text[len(text) // 2 :][: 16 * LENGTH]).input_ids for text in sources())
    ids = torch.tensor([row[: LENGTH + 1] for row in encoded if len(row) > LENGTH][: -(-tokens // LENGTH)])
    hidden = torch.cat([model.base_model(row[None, :-1]).last_hidden_state[0] for row in ids])
    weight = model.get_output_embeddings().weight
    torch.save((hidden.bfloat16(), weight.bfloat16(), ids[:, 1:].flatten()), path)


def print_errors(path: Path) -> None:
    hidden, weight, target = torch.load(path, map_location=DEVICE)
    want = head_reference(Inputs(hidden, weight, target))
    # Rare tokens are those that are no target here. The rarest have the smallest tenth of the gradient's rows.
    sizes, rare = want["dW"].norm(dim=1), torch.bincount(target, minlength=len(weight)) == 0
    groups = {"dW": torch.ones_like(rare), "rare rows": rare, "rarest rows": sizes <= sizes.quantile(0.1)}
    print(f"{len(target)} tokens, a head of {list(weight.shape)}, a loss of {want['loss']:.6f}")
    for name, fp8 in ROUTES.items():
        leaves = [each.detach().requires_grad_() for each in (hidden, weight)]
        loss = loss_of(*leaves, target, fp8)
        dx, dw = torch.autograd.grad(loss, leaves)
        errors = {"dX": relative_error(dx, want["dX"])}
        errors |= {group: relative_error(dw[rows], want["dW"][rows]) for group, rows in groups.items()}
        print(f"{name:6} loss {loss:.6f}", *(f"{group} {error:.1e}" for group, error in errors.items()), sep=", ")


def token_rows() -> tuple[Tensor, Tensor]:
    """Rows to train on, and rows from every tenth file to hold out."""
    texts, tokenizer = sources(), ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCAB, show_progress=False)
    files = [torch.tensor(each.ids, dtype=torch.long) for each in tokenizer.encode_batch(texts)]
    parts = [torch.cat([ids for at, ids in enumerate(files) if (at % 10 == 0) == held]) for held in (False, True)]
    trained, held_out = (ids.unfold(0, LENGTH + 1, LENGTH).to(DEVICE) for ids in parts)
    return trained, held_out


def held_out_loss(trained: Tensor, held_out: Tensor, seed: int, steps: int, fp8: bool) -> float:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB, **sizes)).to(DEVICE)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, steps // 10, steps)

    def loss(rows: Tensor, fp8: bool) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return loss_of(model.model(rows[:, :-1]).last_hidden_state, model.lm_head.weight, rows[:, 1:], fp8)

    for chosen in torch.randint(len(trained), (steps, ROWS)).to(DEVICE):
        loss(trained[chosen], fp8).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    with torch.no_grad():
        return loss(held_out, fp8=False).item()


def print_training(steps: int) -> None:
    rows = token_rows()
    for name, fp8 in ROUTES.items():
        print(f"{name:6}", *(f"{held_out_loss(*rows, seed, steps, fp8):.4f}" for seed in range(3)), flush=True)


def hopper_route() -> AbstractContextManager[object]:
    if not os.environ.get("TRITON_INTERPRET"):
        return nullcontext()
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.ops.setups import HOPPER  # It makes the interpreter round as a GPU does.

    return HOPPER.active()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    speed, states, errors, training = map(commands.add_parser, ("speed", "states", "errors", "training"))
    speed.add_argument("--shapes", nargs="+", default=list("ABCD"))
    for command in (states, errors):
        command.add_argument("file", type=Path)
    states.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    states.add_argument("--tokens", type=int, default=4096)
    training.add_argument("--steps", type=int, default=500)
    speed.set_defaults(run=lambda args: print_speed(args.shapes))
    states.set_defaults(run=lambda args: save_states(args.file, args.model, args.tokens))
    errors.set_defaults(run=lambda args: print_errors(args.file))
    training.set_defaults(run=lambda args: print_training(args.steps))
    args = parser.parse_args()
    with hopper_route():
        args.run(args)


if __name__ == "__main__":
    main()
