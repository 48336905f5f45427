"""Conversion of boxes from input to image coordinates."""

from torch import Tensor


def rescale_boxes(bboxes: Tensor, meta: dict, rescale: bool) -> Tensor:
    """Clip boxes to the input, or map and clip them to the original image.

    Args:
        bboxes: (N, 4) as (x1, y1, x2, y2), in input pixels.
        meta: The image's metainfo, after ``CenterFit`` or mmdet's ``Resize``.
        rescale: Whether to map them to the original image.
    """
    height, width = meta['ori_shape' if rescale else 'img_shape'][:2]
    if rescale:
        top, _, left, _ = meta.get('border', (0, 0, 0, 0))
        bboxes = bboxes - bboxes.new_tensor([left, top] * 2)
        bboxes /= bboxes.new_tensor(meta.get('scale_factor', (1, 1))).repeat(2)
    return bboxes.clamp(min=0).minimum(bboxes.new_tensor([width, height] * 2))
