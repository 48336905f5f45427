"""Cropping detections out of a detector's preprocessed input."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import roi_align


def restore_rgb(inputs: Tensor, data_preprocessor: Any) -> Tensor:
    """Undo ``data_preprocessor``: return (..., 3, H, W) RGB in [0, 255]."""
    if getattr(data_preprocessor, '_enable_normalize', False):
        inputs = inputs * data_preprocessor.std + data_preprocessor.mean
    # mmcv loads images as BGR.
    is_rgb = getattr(data_preprocessor, '_channel_conversion', False)
    return inputs if is_rgb else inputs.flip(-3)


def scale_to_input(bboxes: Tensor, meta: dict) -> Tensor:
    """Map (N, 4) boxes from the original image to the network's input."""
    scale = bboxes.new_tensor(meta.get('scale_factor', (1, 1))).repeat(2)
    top, _, left, _ = meta.get('border', (0, 0, 0, 0))
    return bboxes * scale + bboxes.new_tensor([left, top] * 2)


def crop_boxes(image: Tensor, bboxes: Tensor, crop_size: int) -> Tensor:
    """Resize each of (N, 4) boxes of a (3, H, W) image to a square."""
    rois = torch.cat([torch.zeros_like(bboxes[:, :1]), bboxes], dim=1)
    return roi_align(
        image[None].float(), rois.float(), crop_size, aligned=True
    )
