"""The gather and scatter of masked convolution, which has no gradient."""

import torch.nn.functional as F
from torch import Tensor


def masked_im2col_forward(
    features: Tensor,
    ys: Tensor,
    xs: Tensor,
    columns: Tensor,
    kernel_h: int,
    kernel_w: int,
    pad_h: int,
    pad_w: int,
) -> None:
    """Write the patch at each of ``ys`` and ``xs`` as one of ``columns``."""
    # Without full padding, the last patches extend past the input.
    padded = F.pad(features[0], (pad_w, kernel_w, pad_h, kernel_h))
    patches = padded.unfold(1, kernel_h, 1).unfold(2, kernel_w, 1)[:, ys, xs]
    columns.copy_(patches.movedim(1, -1).flatten(0, 2))


def masked_col2im_forward(
    columns: Tensor, ys: Tensor, xs: Tensor, output: Tensor, **shape: int
) -> None:
    """Write each of ``columns`` to its pixel of (1, C, H, W) ``output``."""
    output[0, :, ys, xs] = columns.to(output)
