"""RoIPool and deformable RoI pooling."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .gradients import upcast, write_gradients


def _get_bin_coordinates(height: int, width: int, like: Tensor) -> Tensor:
    """Return the (height * width, 2) x and y of each bin, in row order."""
    ys, xs = (torch.arange(n).to(like) for n in (height, width))
    return torch.cartesian_prod(ys, xs).flip(1)


def roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax: Tensor,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
) -> None:
    # torchvision rounds an RoI before dividing it and mmcv does not, so each
    # of mmcv's bins is passed as an RoI.
    input = upcast(input)
    rois = rois.to(input)[:, None]
    start = rois[..., 1:3] * spatial_scale
    size = (rois[..., 3:] + 1) * spatial_scale - start
    bin_size = size / size.new_tensor([pooled_width, pooled_height])
    bins = _get_bin_coordinates(pooled_height, pooled_width, rois)
    limit = rois.new_tensor(input.shape[:1:-1])
    low = (bins * bin_size + start).floor().clamp(min=0).minimum(limit)
    high = ((bins + 1) * bin_size + start).ceil().clamp(min=0).minimum(limit)
    boxes = torch.cat([rois[..., :1].expand(-1, len(bins), 1), low, high], 2)
    boxes[..., 3:] -= 1  # torchvision's corners are inclusive
    results = torch.ops.torchvision.roi_pool(
        input, boxes.flatten(0, 1), 1.0, 1, 1
    )
    is_empty = ((high <= low) | (size <= 0)).any(dim=2)[:, None]
    for buffer, result, fill in zip((output, argmax), results, (0, -1)):
        by_bin = result.view(len(rois), len(bins), input.size(1)).mT
        buffer.flatten(2).copy_(by_bin.masked_fill(is_empty, fill))


def roi_pool_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax: Tensor,
    grad_input: Tensor,
    **geometry: float,
) -> None:
    channels = torch.arange(argmax.size(1), device=argmax.device)
    indices = (
        rois[:, 0, None, None].long(),
        channels[:, None],
        argmax.flatten(2).long(),
    )
    values = (grad_output * (argmax >= 0)).flatten(2)
    grad_input.flatten(2).index_put_(indices, values, accumulate=True)


def _sum_bilinear_samples(
    input: Tensor, images: Tensor, points: Tensor, bin_starts: Tensor
) -> Tensor:
    """Return the (bins, C) sums of samples, interpolated as in RoIAlign.

    Args:
        input: (N, C, H, W) features.
        images: (P,) index of each sample's image.
        points: (P, 2) x and y of each sample, in cells.
        bin_starts: (bins,) index of each bin's first sample.
    """
    height, width = input.shape[2:]
    last = points.new_tensor([width - 1, height - 1])
    is_inside = ((points >= -1) & (points <= last + 1)).all(dim=1)
    points = points.clamp(torch.zeros_like(last), last)
    low = points.detach().floor()
    xs, ys = torch.stack([low, (low + 1).minimum(last)], 2).long().unbind(1)
    fractions = points - low
    x_weights, y_weights = torch.stack([1 - fractions, fractions], 2).unbind(1)
    rows = images[:, None] * height + ys
    weights = (y_weights * is_inside[:, None])[..., None] * x_weights[:, None]
    # Unlike `grid_sample`, this never stores a (P, C) tensor.
    return F.embedding_bag(
        (rows[..., None] * width + xs[:, None]).flatten(),
        input.movedim(1, -1).flatten(0, 2).contiguous(),
        4 * bin_starts,
        mode='sum',
        per_sample_weights=weights.flatten(),
    )


def _pool_deformable(
    rois: Tensor,
    input: Tensor,
    offset: Tensor | None = None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    """Return RoIAlign's (K, C, pooled_height, pooled_width), of moved bins.

    ``offset`` is (K, 2, pooled_height, pooled_width): each bin's x and y
    shift, in units of ``gamma`` times the RoI's size.
    """
    input = upcast(input)
    rois = rois.detach().to(input)
    start, end = (rois[:, None, 1:] * spatial_scale - 0.5).split(2, dim=2)
    bin_size = (end - start) / rois.new_tensor([pooled_width, pooled_height])
    bins = _get_bin_coordinates(pooled_height, pooled_width, rois)
    origins = start + bins * bin_size
    if offset is not None:
        origins = origins + gamma * (end - start) * offset.flatten(2).mT
    grids = bin_size[:, 0].ceil().long().clamp(min=0)
    if sampling_ratio > 0:
        grids.fill_(sampling_ratio)

    counts = grids.prod(dim=1).repeat_interleave(len(bins))
    bin_starts = counts.cumsum(0) - counts
    bin_indices = torch.repeat_interleave(counts)
    roi_indices = bin_indices // len(bins)
    ranks = torch.arange(len(bin_indices), device=rois.device)
    ranks -= bin_starts[bin_indices]
    grids = grids[roi_indices]
    cells = torch.stack([ranks % grids[:, 0], ranks // grids[:, 0]], dim=1)
    steps = (cells + 0.5) * bin_size[roi_indices, 0] / grids
    sums = _sum_bilinear_samples(
        input,
        rois[roi_indices, 0].long(),
        origins.flatten(0, 1)[bin_indices] + steps,
        bin_starts,
    )
    means = sums / counts.clamp(min=1)[:, None]
    shape = len(rois), pooled_height, pooled_width
    return means.unflatten(0, shape).movedim(-1, 1)


def deform_roi_pool_forward(
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    output: Tensor,
    **geometry: Any,
) -> None:
    inputs = [input, offset] if offset.numel() else [input]
    output.copy_(_pool_deformable(rois, *inputs, **geometry))


def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    **geometry: Any,
) -> None:
    write_gradients(
        partial(_pool_deformable, rois, **geometry),
        [input, offset] if offset.numel() else [input],
        grad_output,
        [grad_input, grad_offset],
    )
