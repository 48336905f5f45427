"""CenterNet's input pipeline, on uint8 images with a single warp."""

from collections.abc import Sequence

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type

_LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299])  # BGR, as mmcv loads images


def select_boxes(results: dict, corners: np.ndarray, keep: np.ndarray) -> None:
    """Store the (N, 2, 2) ``corners`` in ``results``, masked by ``keep``."""
    results['gt_bboxes'] = HorizontalBoxes(corners[keep].reshape(-1, 4))
    for key in results.keys() & {'gt_bboxes_labels', 'gt_ignore_flags'}:
        results[key] = results[key][keep]


def _warp_to_square(
    results: dict,
    size: int,
    scale: np.ndarray,
    center: Sequence[float],
    pad_val: int,
    flip: bool = False,
) -> np.ndarray:
    """Scale the image by (x, y), moving ``center`` to the output's centre.

    Returns the translation (x, y) in output pixels, before any flip.
    """
    shift = size / 2 - scale * np.asarray(center)
    matrix = np.column_stack([np.diag(scale), shift])
    if flip:
        matrix[0] = [-scale[0], 0, size - shift[0]]
    # Boxes refer to pixels' corners, but OpenCV to their centres.
    matrix[:, 2] += matrix.diagonal() / 2 - 0.5
    results['img'] = cv2.warpAffine(
        results['img'], matrix, (size, size), borderValue=(pad_val,) * 3
    )
    results['img_shape'] = (size, size)
    if 'gt_bboxes' in results:
        # In NumPy, since torch's overhead would exceed the time of the warp.
        corners = results['gt_bboxes'].numpy().reshape(-1, 2, 2)
        corners = corners.clip(0, results['ori_shape'][::-1]) * scale + shift
        if flip:
            corners[..., 0] = size - corners[:, ::-1, 0]
        corners = corners.clip(0, size).astype(np.float32)
        select_boxes(results, corners, (corners[:, 1] > corners[:, 0]).all(1))
    return shift


@TRANSFORMS.register_module()
class CenterRandomWarp(BaseTransform):
    """Crop a random square, resize it and randomly flip it, in one warp.

    It takes the image as loaded. Boxes are clipped, and dropped if empty.

    Args:
        size: Side of the output in pixels.
        scales: The window's side is the image's longer side times one of them.
        margin: The window's centre keeps this many pixels from each edge. Per
            axis, it is halved until it fits.
        max_shift: If set, the centre also stays within this fraction of each
            side from the image's middle.
        flip_prob: Probability of a horizontal flip.
        stretch: The aspect ratio changes by up to this factor, either way.
        pad_val: The grey level around the image.
    """

    def __init__(
        self,
        size: int,
        scales: Sequence[float] = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.3),
        margin: int = 128,
        max_shift: float | None = None,
        flip_prob: float = 0.5,
        stretch: float = 1.0,
        pad_val: int = 0,
    ) -> None:
        self.size = size
        self.scales = scales
        self.margin = margin
        self.max_shift = max_shift
        self.flip_prob = flip_prob
        self.stretch = stretch
        self.pad_val = pad_val

    def _sample_center(self, side: int) -> float:
        margin = self.margin
        while side <= 2 * margin:
            margin //= 2
        max_offset = side / 2 - margin
        if self.max_shift is not None:
            max_offset = min(max_offset, self.max_shift * side)
        return side / 2 + np.random.uniform(-max_offset, max_offset)

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        height, width = results['img'].shape[:2]
        window = max(height, width) * np.random.choice(self.scales)
        flip = bool(np.random.rand() < self.flip_prob)
        scale = np.full(2, self.size / window)
        if self.stretch != 1:
            exponent = np.random.uniform(-0.5, 0.5)
            scale *= self.stretch ** np.array([exponent, -exponent])
        center = self._sample_center(width), self._sample_center(height)
        _warp_to_square(results, self.size, scale, center, self.pad_val, flip)
        results['flip'] = flip
        results['flip_direction'] = 'horizontal' if flip else None
        return results


@TRANSFORMS.register_module()
class CenterFit(BaseTransform):
    """Fit the longer side to ``size`` pixels, centred on ``pad_val``.

    Adds ``scale_factor`` and ``border`` (top, bottom, left, right, in output
    pixels). Pack both: the head needs them to map boxes back.
    """

    def __init__(self, size: int, pad_val: int = 0) -> None:
        self.size = size
        self.pad_val = pad_val

    @autocast_box_type()
    def transform(self, results: dict) -> dict:
        height, width = results['img'].shape[:2]
        scale = self.size / max(height, width)
        center = width / 2, height / 2
        left, top = _warp_to_square(
            results, self.size, np.full(2, scale), center, self.pad_val
        )
        results['scale_factor'] = (scale, scale)
        results['border'] = np.array(
            [top, self.size - top, left, self.size - left], dtype=np.float32
        )
        return results


@TRANSFORMS.register_module()
class RandomColorMatrix(BaseTransform):
    """CenterNet's colour changes, as one affine map of a BGR image.

    Brightness, contrast and saturation apply in random order. Each blends
    the image with black, its mean grey or its own grey, so together they are
    linear.

    Args:
        strength: Each blend's factor is uniform within 1 ± ``strength``.
        lighting: Standard deviation of the shift along the principal colour
            axes, in units of their eigenvalues.
    """

    def __init__(self, strength: float = 0.4, lighting: float = 0.1) -> None:
        self.strength = strength
        self.lighting = lighting
        # Grey, blue against red, and green against both.
        axes = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]], dtype=float)
        axes /= np.linalg.norm(axes, axis=1, keepdims=True)
        self._axes = 255 * np.array([[0.214], [0.018], [0.003]]) * axes

    def transform(self, results: dict) -> dict:
        # Each 3x4 matrix maps (b, g, r, 1) to a colour.
        black, mean_grey, grey = np.zeros((3, 3, 4))
        mean_grey[:, 3] = _LUMA_WEIGHTS @ cv2.mean(results['img'])[:3]
        grey[:, :3] = _LUMA_WEIGHTS
        matrix = np.eye(3, 4)
        for other in np.random.permutation([black, mean_grey, grey]):
            factor = 1 + np.random.uniform(-self.strength, self.strength)
            matrix = factor * matrix + (1 - factor) * other
        matrix[:, 3] += np.random.normal(0, self.lighting, 3) @ self._axes
        image = cv2.transform(results['img'], matrix)
        # Stored plane by plane, so that PackDetInputs need not copy it slowly.
        planes = np.empty((3, *image.shape[:2]), image.dtype)
        cv2.split(image, list(planes))
        results['img'] = planes.transpose(1, 2, 0)
        return results
