"""How each contender looks in a plot."""

from logitless.bench.results import OURS

# Label, marker and colour. The colours stay distinct for colour-blind readers.
STYLES = {
    OURS: ("logitless", "*", "#D55E00"),
    "logitless-fp8": ('logitless, precision="fp8"', "P", "#D55E00"),
    "eager": ("PyTorch eager", "s", "#555555"),
    "stock": ("Stock", "s", "#555555"),
    "compile": ("torch.compile", "D", "#009E73"),
    "compile-fp8": ("torch.compile, torchao's FP8", "d", "#009E73"),
    "liger": ("Liger, default", "o", "#0072B2"),
    "liger-best": ("Liger, larger chunks", "o", "#56B4E9"),
    "torch-chunked": ("PyTorch chunked", "^", "#E69F00"),
    "cce": ("Cut Cross-Entropy", "v", "#CC79A7"),
}
