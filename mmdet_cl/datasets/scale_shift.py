"""Scale and position jitter that keeps the image's size."""

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import autocast_box_type
from mmdet.structures.mask import BitmapMasks

from .transforms import select_boxes


@TRANSFORMS.register_module()
class RandomScaleShift(BaseTransform):
    """Zoom about the image's centre and translate, on a canvas of its size.

    mmdet's ``RandomAffine`` scales about the top left corner, and keeps a box
    that is almost entirely outside the image. Masks become bitmaps.

    Args:
        scale_range: The zoom factor is log-uniform in this range.
        max_shift: The largest translation, as a fraction of each side, beyond
            the one that aligns an edge of the image with that of the canvas.
        min_visibility: A box with less of its area on the canvas is dropped.
        pad_val: The grey level around the image.
    """

    def __init__(
        self,
        scale_range: tuple[float, float] = (0.6, 1.5),
        max_shift: float = 0.1,
        min_visibility: float = 0.3,
        pad_val: int = 114,
    ) -> None:
        self.scale_range = scale_range
        self.max_shift = max_shift
        self.min_visibility = min_visibility
        self.pad_val = pad_val

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        size = np.array(results['img'].shape[1::-1])
        scale = np.exp(np.random.uniform(*np.log(self.scale_range)))
        max_shift = abs(1 - scale) / 2 + self.max_shift
        jitter = np.random.uniform(-max_shift, max_shift, 2)
        shift = size * ((1 - scale) / 2 + jitter)
        # Boxes refer to pixels' corners, but OpenCV to their centres.
        matrix = np.column_stack([scale * np.eye(2), shift + (scale - 1) / 2])
        results['img'] = cv2.warpAffine(
            results['img'],
            matrix,
            size.tolist(),
            borderValue=(self.pad_val,) * 3,
        )
        corners = results['gt_bboxes'].numpy().reshape(-1, 2, 2)
        corners = corners * scale + shift
        clipped = corners.clip(0, size).astype(np.float32)
        full_area, visible_area = (
            (x[:, 1] - x[:, 0]).prod(axis=1) for x in (corners, clipped)
        )
        keep = visible_area > self.min_visibility * full_area
        select_boxes(results, clipped, keep)
        if 'gt_masks' in results:
            masks = [
                cv2.warpAffine(mask, matrix, size.tolist())
                for mask in results['gt_masks'].to_ndarray()[keep].astype('u1')
            ]
            results['gt_masks'] = BitmapMasks(masks, *size.tolist()[::-1])
        return results
