"""The floor: the library's matmuls that a head cannot avoid, and nothing else.

One matmul gives the logits; a teacher and each wanted gradient take one more. They run over every token, ignored or
not, into buffers made beforehand. A GPU's clock depends on the bits it multiplies, so the gradient matmuls read
real probabilities, as they do in training.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from logitless.bench.head.inputs import Inputs, row_chunks
from logitless.bench.head.reference import Outputs

# Every named shape is one matmul. Longer inputs repeat it, since their logits would not fit.
MAX_ROWS = 16384


def matmul_floor(inputs: Inputs, gradients: Sequence[str]) -> Callable[[], Outputs]:
    hidden, weight = inputs.hidden, inputs.weight
    logits = hidden.new_empty(min(len(hidden), MAX_ROWS), len(weight))
    d_logits = probabilities(hidden[:MAX_ROWS], weight) if gradients else logits
    like = {"dX": hidden, "dW": weight}
    outputs = {name: torch.zeros_like(like[name]) for name in gradients}

    def step() -> Outputs:
        for start in range(0, len(hidden), MAX_ROWS):
            rows = hidden[start : start + MAX_ROWS]
            count = len(rows)
            torch.mm(rows, weight.T, out=logits[:count])
            if inputs.teacher:
                torch.mm(inputs.teacher[0][start : start + count], inputs.teacher[1].T, out=logits[:count])
            if "dX" in outputs:
                torch.mm(d_logits[:count], weight, out=outputs["dX"][start : start + count])
            if "dW" in outputs:
                outputs["dW"].addmm_(d_logits[:count].T, rows, beta=int(start > 0))
        return outputs

    return step


def probabilities(hidden: Tensor, weight: Tensor) -> Tensor:
    # Most of the true softmax is zero in fp16, and zeros multiply faster. Flattening and scaling keep it in range.
    temperature, scale = (3.0, 2.0**12) if hidden.dtype == torch.float16 else (1.0, 1.0)
    result = hidden.new_empty(len(hidden), len(weight))
    for rows in row_chunks(len(hidden), len(weight)):
        result[rows] = torch.softmax(hidden[rows] @ weight.T / temperature, dim=1, dtype=torch.float32).mul_(scale)
    return result
