"""What the autograd graph shows about the steps between the head and the loss, where their values show nothing."""

from typing import Any

import torch


def has_other_inputs(seen: torch.Tensor, head: Any) -> bool:
    """Whether `seen` owes a gradient to anything but the node `head`. The link passes on zeros, so that would be lost.

    A learned scale that is still 1 is such an input.
    """
    ahead, visited = [seen.grad_fn], {head}
    while ahead:
        node = ahead.pop()
        if node is not None and node not in visited:
            if not node.next_functions:
                return True
            visited.add(node)
            ahead += [earlier for earlier, _ in node.next_functions]
    return False
