"""Backward passes, obtained by differentiating the forward pass."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def write_gradients(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    grad_output: Tensor,
    buffers: Sequence[Tensor],
) -> None:
    """Write the gradients of ``function(*inputs)`` into ``buffers``.

    Computed in at least float32: not every kernel has a half version.
    """
    with torch.enable_grad():
        leaves = [upcast(x.detach()).requires_grad_() for x in inputs]
        output = function(*leaves)
        grads = torch.autograd.grad(output, leaves, grad_output.to(output))
    for buffer, grad in zip(buffers, grads):
        buffer.copy_(grad)


def upcast(x: Tensor) -> Tensor:
    """Cast ``x`` to at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
