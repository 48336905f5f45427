"""Boxes to CenterNet's maps and back, for a whole batch at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...structures.box_batch import BoxBatch

# Cells of Gaussians drawn at a time, which bounds memory on crowded batches.
_DRAW_CELLS = 2**23


def _compute_official_radius(sizes: Tensor) -> Tensor:
    w, h = sizes.ceil().unbind(dim=1)
    return (0.49 * (w + h) ** 2 + 0.84 * w * h).sqrt() - 0.7 * (w + h)


def _compute_radius(sizes: Tensor) -> Tensor:
    w, h = sizes.unbind(dim=1)
    return (w + h - ((w + h) ** 2 - 2.8 * w * h).sqrt()) / 4


# The smallest of CornerNet's three roots, in closed form: the official code
# uses an overlap of 0.7 with uncorrected roots, mmdet 0.3 with corrected.
RADIUS_RULES = dict(official=_compute_official_radius, mmdet=_compute_radius)


def get_radius_rule(head: object) -> str:
    """Return ``head.radius_rule``, which mmdet's heads do not have."""
    return getattr(head, 'radius_rule', 'mmdet')


class CenterTargets(NamedTuple):
    """N boxes on a grid, in cells and in (x, y) order.

    Attributes:
        boxes: The boxes, clipped to the input.
        cells: (N, 2) integer cell that holds each centre.
        offsets: (N, 2) position of the centre within that cell.
        sizes: (N, 2) width and height.
    """

    boxes: BoxBatch
    cells: Tensor
    offsets: Tensor
    sizes: Tensor


def _rescale_points(xy: Tensor, old: Sequence, new: Sequence) -> Tensor:
    """Rescale ``xy`` from the ``old`` (height, width) to the ``new`` one."""
    # A tensor of the factors would need a blocking copy to the GPU.
    x, y = xy.unbind(dim=-1)
    return torch.stack([x * (new[1] / old[1]), y * (new[0] / old[0])], dim=-1)


def encode_centers(
    boxes: BoxBatch, input_shape: Sequence[int], map_shape: Sequence[int]
) -> CenterTargets:
    """Encode ``boxes`` from (height, width) ``input_shape`` to cells."""
    boxes = boxes.clip(input_shape)
    height, width = map_shape
    corners = boxes.bboxes.nan_to_num().view(-1, 2, 2)
    corners = _rescale_points(corners, input_shape, map_shape)
    centers = corners.mean(dim=1)
    x, y = centers.long().unbind(dim=1)
    cells = torch.stack([x.clamp(max=width - 1), y.clamp(max=height - 1)], 1)
    # An empty box is invalid, but its size must still give a radius.
    sizes = (corners[:, 1] - corners[:, 0]).clamp(min=0)
    return CenterTargets(boxes, cells, centers - cells, sizes)


def draw_heatmap(
    targets: CenterTargets, shape: Sequence[int], radius_rule: str
) -> Tensor:
    """Return the maximum of one Gaussian per valid box, with peaks of 1.

    Args:
        targets: The encoded boxes.
        shape: (B, C, H, W) of the heatmap.
        radius_rule: The key in :data:`RADIUS_RULES` of the cutoff radius.
    """
    batch, classes, height, width = shape
    boxes, cells = targets.boxes, targets.cells
    radius = RADIUS_RULES[radius_rule](targets.sizes).floor()[:, None]
    sigma = (2 * radius + 1) / 6

    def draw_axis(axis: int, length: int) -> Tensor:
        dist = torch.arange(length, device=cells.device) - cells[:, axis, None]
        inside = (dist.abs() <= radius) & boxes.valid[:, None]
        return torch.exp(-(dist**2) / (2 * sigma**2)) * inside

    heatmap = sigma.new_zeros(batch * classes, height * width)
    planes = boxes.images * classes + boxes.labels * boxes.valid
    tensors = (planes, draw_axis(0, width), draw_axis(1, height))
    chunk_size = max(1, _DRAW_CELLS // (height * width))
    for plane, row, column in zip(*(x.split(chunk_size) for x in tensors)):
        gaussians = (column[:, :, None] * row[:, None, :]).flatten(1)
        heatmap.scatter_reduce_(
            0, plane[:, None].expand_as(gaussians), gaussians, 'amax'
        )
    return heatmap.view(batch, classes, height, width)


def decode_centers(
    heatmap: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    input_shape: Sequence[int],
    topk: int,
    kernel: int = 3,
) -> tuple[Tensor, Tensor, Tensor]:
    """Decode the highest local maxima of each image to boxes.

    Args:
        heatmap: (B, C, H, W) scores in [0, 1], in float32.
        sizes: (B, 2, H, W) width and height in cells.
        offsets: (B, 2, H, W) position of the centre in its cell.
        input_shape: (height, width) of the network's input.
        topk: The number K of maxima per image.
        kernel: The side, in cells, of a maximum's neighbourhood.

    Returns:
        Unclipped (B, K, 4) boxes in input pixels, (B, K) labels and (B, K)
        scores, in descending order. Padding has the score 0.
    """
    height, width = heatmap.shape[2:]
    is_peak = heatmap == F.max_pool2d(heatmap, kernel, 1, kernel // 2)
    flat = (heatmap * is_peak).flatten(1)
    scores, index = flat.topk(min(topk, flat.size(1)))
    labels, cell = index // (height * width), index % (height * width)
    index = cell[:, None].expand(-1, 2, -1)
    half_wh = sizes.flatten(2).gather(2, index).mT / 2
    cell_xy = torch.stack([cell % width, cell // width], dim=-1)
    centers = offsets.flatten(2).gather(2, index).mT + cell_xy
    corners = torch.stack([centers - half_wh, centers + half_wh], dim=2)
    corners = _rescale_points(corners, (height, width), input_shape)
    return corners.flatten(2), labels, scores
