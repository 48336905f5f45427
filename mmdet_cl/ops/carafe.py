"""CARAFE: upsampling with a predicted kernel for each output pixel."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .gradients import upcast, write_gradients


def _reassemble_features(
    features: Tensor,
    masks: Tensor,
    kernel_size: int,
    group_size: int,
    scale_factor: int,
) -> Tensor:
    """Return the (N, C, H * scale_factor, W * scale_factor) weighted sums.

    Args:
        features: (N, C, H, W) input, zero outside its bounds.
        masks: (N, group_size * kernel_size ** 2, ...) weights, at the output's
            resolution.
        kernel_size: The side of the neighborhood, in input pixels.
        group_size: The number of channel groups, each with its own kernel.
        scale_factor: The ratio of the output's size to the input's.
    """
    height, width = features.shape[2:]
    padded = F.pad(upcast(features), [kernel_size // 2] * 4)
    padded = padded.unflatten(1, (group_size, -1, 1))
    # (N, groups, taps, 1, subpixels, H, W): all at the input's resolution.
    kernels = F.pixel_unshuffle(upcast(masks), scale_factor).unflatten(
        1, (group_size, kernel_size**2, 1, -1)
    )
    # A loop, since `unfold` would store kernel_size ** 2 copies of the input.
    output = padded.new_zeros(())
    for tap, weights in enumerate(kernels.unbind(2)):
        y, x = divmod(tap, kernel_size)
        neighbors = padded[..., y : y + height, x : x + width]
        output = output.addcmul(neighbors, weights)
    return F.pixel_shuffle(output.flatten(1, 3), scale_factor)


def carafe_forward(
    features: Tensor,
    masks: Tensor,
    rfeatures: Tensor,
    routput: Tensor,
    rmasks: Tensor,
    output: Tensor,
    **geometry: int,
) -> None:
    rfeatures.copy_(features)  # the backward pass receives only this copy
    output.copy_(_reassemble_features(features, masks, **geometry))


def carafe_backward(
    grad_output: Tensor,
    rfeatures: Tensor,
    masks: Tensor,
    *buffers: Tensor,
    **geometry: Any,
) -> None:
    """Write the last two ``buffers``; the others are mmcv's workspace."""
    function = partial(_reassemble_features, **geometry)
    write_gradients(function, [rfeatures, masks], grad_output, buffers[-2:])
