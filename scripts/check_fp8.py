"""What `precision="fp8"` costs in accuracy. All but `states` need a Hopper GPU, or TRITON_INTERPRET=1.

python scripts/check_fp8.py states FILE   save a trained model's head, and its hidden states on Python's own source
python scripts/check_fp8.py errors FILE   both routes' gradient errors on those
python scripts/check_fp8.py training      a small model's held-out loss after 500 steps, for three seeds of each route
"""

import argparse
import os
import sys
import sysconfig
import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor

from logitless import linear_cross_entropy
from logitless.bench.head.inputs import Inputs
from logitless.bench.head.reference import head_reference, relative_error
from logitless.ops.head import routes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISIONS = "exact", "fp8"
LENGTH, ROWS, VOCAB = 256, 16, 16384


def sources() -> list[str]:
    return [path.read_text("utf-8", "replace") for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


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
    for name in PRECISIONS:
        leaves = [each.detach().requires_grad_() for each in (hidden, weight)]
        loss = linear_cross_entropy(*leaves, target, precision=name)
        dx, dw = torch.autograd.grad(loss, leaves)
        errors = {"dX": relative_error(dx, want["dX"])}
        errors |= {group: relative_error(dw[rows], want["dW"][rows]) for group, rows in groups.items()}
        print(f"{name:6} loss {loss:.6f}", *(f"{group} {error:.1e}" for group, error in errors.items()), sep=", ")


def token_rows() -> tuple[Tensor, Tensor]:
    """Return rows to train on, and rows from every tenth file to hold out."""
    texts, tokenizer = sources(), ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCAB, show_progress=False)
    files = [torch.tensor(each.ids, dtype=torch.long) for each in tokenizer.encode_batch(texts)]
    parts = [torch.cat([ids for at, ids in enumerate(files) if (at % 10 == 0) == held]) for held in (False, True)]
    trained, held_out = (ids.unfold(0, LENGTH + 1, LENGTH).to(DEVICE) for ids in parts)
    return trained, held_out


def held_out_loss(trained: Tensor, held_out: Tensor, seed: int, steps: int, precision: str) -> float:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCAB, **sizes)).to(DEVICE)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = transformers.get_cosine_schedule_with_warmup(optimiser, steps // 10, steps)

    def loss(rows: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            hidden = model.model(rows[:, :-1]).last_hidden_state
            return linear_cross_entropy(hidden, model.lm_head.weight, rows[:, 1:], precision=precision)

    for chosen in torch.randint(len(trained), (steps, ROWS)).to(DEVICE):
        loss(trained[chosen]).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    with torch.no_grad():
        return loss(held_out).item()


def print_training(steps: int) -> None:
    rows = token_rows()
    for name in PRECISIONS:
        print(f"{name:6}", *(f"{held_out_loss(*rows, seed, steps, name):.4f}" for seed in range(3)), flush=True)


def hopper_route() -> AbstractContextManager[object]:
    if not os.environ.get("TRITON_INTERPRET"):
        return nullcontext()
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.ops.setups import HOPPER  # It makes the interpreter round as a GPU does.

    return HOPPER.active()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    states, errors, training = map(commands.add_parser, ("states", "errors", "training"))
    for command in (states, errors):
        command.add_argument("file", type=Path)
    states.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    states.add_argument("--tokens", type=int, default=4096)
    training.add_argument("--steps", type=int, default=500)
    states.set_defaults(run=lambda args: save_states(args.file, args.model, args.tokens))
    errors.set_defaults(run=lambda args: print_errors(args.file))
    training.set_defaults(run=lambda args: print_training(args.steps))
    args = parser.parse_args()
    routes.FP8_LEAST = 0, 0, 0  # These heads are too small to gain, and would be given the exact route.
    warnings.filterwarnings("error", "logitless: precision")
    try:
        with hopper_route():
            args.run(args)
    except UserWarning as warning:
        sys.exit(f"{warning}\nThis needs a Hopper GPU, or TRITON_INTERPRET=1.")


if __name__ == "__main__":
    main()
