"""Convolutions whose weight gradient oneDNN, torch's CPU library, gets wrong.

Stock mmdet triggers neither bug, since it uses contiguous float32 tensors.
Both are in oneDNN 3.12, which torch 2.14 has.
"""

import torch
from torch import Tensor, nn

from ..utils.precision import get_autocast_dtype

_VECTOR_CHANNELS = 16  # per AVX-512 register, the widest


def fails_in_channels_last(layer: nn.Module) -> bool:
    """Return whether ``layer`` is 1x1 and strided, with under 16 channels.

    oneDNN then overruns a buffer, and crashes, hangs or gives wrong values:
    https://github.com/uxlfoundation/oneDNN/issues/6035
    """
    return (
        isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)
        and (layer.kernel_size, layer.groups) == ((1, 1), 1)
        and max(layer.stride) > 1
        and layer.weight.size(1) < _VECTOR_CHANNELS
    )


def fails_in_bfloat16(layer: nn.Module, x: Tensor) -> bool:
    """Return whether ``layer`` trains in bfloat16 on too narrow an ``x``.

    If ``x`` is narrower than the stride, oneDNN reads uninitialised memory.
    That occurs in an FPN's last level, for images up to 64 pixels wide.
    """
    return (
        x.device.type == 'cpu'
        and torch.is_grad_enabled()
        and get_autocast_dtype(x.device) == torch.bfloat16
        and isinstance(layer, nn.Conv2d)
        and x.size(-1) < layer.stride[1]
    )
