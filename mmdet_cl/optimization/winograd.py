"""3x3 convolutions with a quarter of the multiplications, for CPUs.

Without bfloat16, torch's direct convolution already runs at a CPU's peak
rate, and torch has no trainable Winograd kernel for float32 on x86. Winograd's
F(4x4, 3x3) turns each 6x6 tile of the input into a 4x4 tile of the output:

    Y = A^T [(G g G^T) * (B^T d B)] A

Summed over channels, the product in the middle is 36 matrix products. The
result differs from the direct one by about 1e-5 of its scale.
"""

import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ..utils.precision import get_autocast_dtype


def _expand_to_2d(*rows: list[float]) -> Tensor:
    """Return the matrix that applies ``rows`` to both axes of a flat tile."""
    matrix = torch.tensor(rows, dtype=torch.float64)
    return torch.kron(matrix, matrix).float()


# Toom-Cook with the points 0, 1, -1, 2, -2 and infinity.
_INPUT = _expand_to_2d(
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
)
_KERNEL = _expand_to_2d(
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
)
_OUTPUT = _expand_to_2d(
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
)

# Below these, the transforms cost more than the multiplications they save.
_MIN_CHANNELS = 96
_MIN_TILES = 32
_MIN_SIDE = 6
_CHUNK_VALUES = 2**21
_thread_state = threading.local()


def _get_buffer(name: str, *shape: int) -> Tensor:
    """Return reused memory: page faults would outweigh the arithmetic."""
    buffers, size = vars(_thread_state), math.prod(shape)
    if name not in buffers or len(buffers[name]) < size:
        with torch.inference_mode(False):
            buffers[name] = _INPUT.new_empty(size)
    return buffers[name][:size].view(shape)


def _matmul_into(name: str, a: Tensor, b: Tensor) -> Tensor:
    """Compute the batched ``a @ b`` into the buffer ``name``."""
    out = _get_buffer(name, len(b), a.size(-2), b.size(-1))
    return torch.bmm(a.expand(len(b), -1, -1), b, out=out)


def _map_tiles(name: str, matrix: Tensor, x: Tensor, halo: int) -> Tensor:
    """Transform the 4x4 tiles of (N, H, W, C), to (36, tiles, C)."""
    batch, height, width, channels = x.shape
    side = 4 + 2 * halo
    bottom, right = halo + height, halo + width
    shape = (bottom + -height % 4 + halo, right + -width % 4 + halo)
    if shape != (height, width):
        # Unlike F.pad, this zeroes only the border.
        padded = _get_buffer('padded', batch, *shape, channels)
        padded[:, :halo] = padded[:, bottom:] = 0
        padded[:, :, :halo] = padded[:, :, right:] = 0
        padded[:, halo:bottom, halo:right] = x
        x = padded
    tiles = x.unfold(1, side, 4).unfold(2, side, 4).permute(0, 1, 2, 4, 5, 3)
    tiles = _get_buffer('pixels', *tiles.shape).copy_(tiles)
    tiles = tiles.view(-1, side * side, channels)
    return _matmul_into(name, matrix, tiles).transpose(0, 1)


def _convolve_tiles(tiles: Tensor, kernels: Tensor, out: Tensor) -> None:
    """Fill (N, H, W, O) from (36, tiles, C) and (36, C, O)."""
    batch, height, width, channels = out.shape
    rows, cols = -(-height // 4), -(-width // 4)
    products = _matmul_into('products', tiles, kernels).transpose(0, 1)
    y = _matmul_into('pixels', _OUTPUT, products)
    y = y.view(batch, rows, cols, 4, 4, channels).transpose(2, 3)
    if height % 4 or width % 4:
        y = y.reshape(batch, rows * 4, cols * 4, channels)[:, :height, :width]
    out.view(y.shape).copy_(y)


def _split_chunks(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split ``batches`` at the same indices, into cache-sized chunks."""
    values = max(x[0].numel() for x in batches)
    count = math.ceil(len(batches[0]) * values / _CHUNK_VALUES)
    return zip(*(x.chunk(count) for x in batches))


class _WinogradFunction(torch.autograd.Function):
    """Convolution of (N, H, W, C) with (O, 9, C), keeping the size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = x.new_empty(*x.shape[:3], len(weight))
        kernels = _matmul_into('kernels', _KERNEL, weight).permute(1, 2, 0)
        for chunk, out in _split_chunks(x, y):
            _convolve_tiles(
                _map_tiles('tiles', _INPUT, chunk, 1), kernels, out
            )
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        # The input's gradient is `grad` convolved with the mirrored kernel,
        # and the mirrored kernel's is `grad` correlated with the input. So
        # both use one transform of `grad`.
        x, weight = ctx.saved_tensors
        mirrored = _KERNEL.flip(1)
        kernels = _matmul_into('kernels', mirrored, weight).transpose(0, 1)
        grad_x = x.new_empty(x.shape)
        grad_kernels = _get_buffer('grad_kernels', *kernels.shape)
        for i, (chunk, dy, out) in enumerate(_split_chunks(x, grad, grad_x)):
            tiles = _map_tiles('tiles', _INPUT, dy, 1)
            _convolve_tiles(tiles, kernels, out)
            if ctx.needs_input_grad[1]:
                inputs = _map_tiles('products', _OUTPUT.T, chunk, 0)
                grad_kernels.baddbmm_(tiles.mT, inputs, beta=min(i, 1))
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        return grad_x, torch.bmm(
            mirrored.T.expand(len(weight), -1, -1),
            grad_kernels.transpose(0, 1),
        )


def is_winograd_faster(x: Tensor, weight: Tensor) -> bool:
    """Return whether Winograd's algorithm suits ``x`` and ``weight``."""
    if x.device.type != 'cpu' or x.dim() != 4:
        return False
    batch, _, height, width = x.shape
    return (
        x.dtype == weight.dtype == torch.float32
        and min(weight.shape[:2]) >= _MIN_CHANNELS
        and min(height, width) >= _MIN_SIDE
        and batch * math.ceil(height / 4) * math.ceil(width / 4) >= _MIN_TILES
        and get_autocast_dtype(x.device) is None
        and not torch.jit.is_tracing()
    )


def supports_winograd(module: nn.Module) -> bool:
    """Return whether ``module`` is a dense 3x3 convolution of stride 1."""
    return (
        type(module) is nn.Conv2d
        and module.kernel_size == (3, 3)
        and module.stride == module.padding == module.dilation == (1, 1)
        and (module.groups, module.padding_mode) == (1, 'zeros')
    )


class WinogradConv2d(nn.Conv2d):
    """A 3x3 ``nn.Conv2d`` that uses Winograd's algorithm where faster."""

    def _conv_forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        if not is_winograd_faster(x, weight):
            return super()._conv_forward(x, weight, bias)
        y = _WinogradFunction.apply(
            x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1).flatten(1, 2)
        )
        return (y if bias is None else y.add_(bias)).permute(0, 3, 1, 2)
