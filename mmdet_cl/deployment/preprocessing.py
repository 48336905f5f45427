"""A test pipeline and a data preprocessor as traceable tensor operations.

Sizes are (2,) tensors of (height, width), so that a trace keeps them variable.
Images are (H, W, 3) BGR: int32 where the pipeline has uint8, else float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..utils.errors import InputError

# OpenCV resizes uint8 images with fixed-point weights of this denominator.
_WEIGHT_SCALE = 2048
_IGNORED_TRANSFORMS = ('LoadAnnotations', 'PackDetInputs')


def _get_size(image: Tensor) -> Tensor:
    return torch._shape_as_tensor(image)[:2]


def _round_up(size: Tensor, divisor: int) -> Tensor:
    return _divide(size + (divisor - 1), divisor) * divisor


def _divide(values: Tensor, divisor: int) -> Tensor:
    return values.div(divisor, rounding_mode='trunc')


def _pad_image(
    image: Tensor, before: Tensor, after: Tensor, value: Any
) -> Tensor:
    """Add (2,) rows and columns of ``value``, a number or one per channel."""
    fill = torch.tensor(value).to(image.dtype)
    widths: Any = (0, 0, before[1], after[1], before[0], after[0])
    return F.pad(image - fill, widths) + fill


def _sample_axis(image: Tensor, axis: int, positions: Tensor) -> tuple:
    """Return the slices before and after ``positions``, and the fractions."""
    last = _get_size(image)[axis] - 1
    floor = positions.float().floor()
    lower, upper = (
        image.index_select(axis, index.clamp(min=0).minimum(last))
        for index in (floor.long(), floor.long() + 1)
    )
    fractions = (positions.float() - floor)[:, None]
    return lower, upper, fractions if axis else fractions[:, None]


def _interpolate(image: Tensor, positions: Sequence[Tensor]) -> Tensor:
    """Sample bilinearly at the (row, column) ``positions``, in float32."""
    for axis in (1, 0):
        lower, upper, fractions = _sample_axis(image, axis, positions[axis])
        image = lower.float() * (1 - fractions) + upper.float() * fractions
    return image


def _interpolate_fixed_point(
    image: Tensor, positions: Sequence[Tensor]
) -> Tensor:
    """Sample as :func:`_interpolate`, with the rounding of ``cv2.resize``."""

    def weigh_neighbors(image: Tensor, axis: int) -> list[Tensor]:
        lower, upper, fractions = _sample_axis(image, axis, positions[axis])
        return [
            pixels * (weights * _WEIGHT_SCALE).round().int()
            for pixels, weights in ((lower, 1 - fractions), (upper, fractions))
        ]

    left, right = weigh_neighbors(image, 1)
    top, bottom = weigh_neighbors(_divide(left + right, 2**4), 0)
    return _divide(_divide(top, 2**16) + _divide(bottom, 2**16) + 2, 4)


def _get_pixel_centers(length: Any) -> Tensor:
    return torch.arange(length).double() + 0.5


def _apply_load(transform: Any, image: Tensor, meta: dict) -> Tensor:
    return image.float() if transform.to_float32 else image


def _apply_resize(transform: Any, image: Tensor, meta: dict) -> Tensor:
    # float64, as in mmcv, so that a side of n + 0.5 is rounded the same way.
    size = _get_size(image).double()
    target = torch.tensor(transform.scale[::-1], dtype=torch.float64)
    if transform.keep_ratio:
        sides = torch.stack([size.amin(0, True), size.amax(0, True)])
        limits = torch.tensor(sorted(transform.scale), dtype=torch.float64)
        scale = (limits[:, None] / sides).amin(0)
        target = (size * scale + 0.5).long().clamp(min=1).double()
    scales = target / size
    meta['scale_factor'] = (scales.float()[1], scales.float()[0])
    positions = [
        _get_pixel_centers(target.long()[axis]) / scales[axis : axis + 1] - 0.5
        for axis in (0, 1)
    ]
    if image.is_floating_point():
        return _interpolate(image, positions)
    return _interpolate_fixed_point(image, positions)


def _apply_pad(transform: Any, image: Tensor, meta: dict) -> Tensor:
    size = target = _get_size(image)
    if transform.pad_to_square:
        target = size.amax(0, True).repeat(2)
    if transform.size_divisor is not None:
        target = _round_up(target, transform.size_divisor)
    elif transform.size is not None:
        target = torch.tensor(transform.size[::-1]).maximum(size)
    value = transform.pad_val.get('img', 0)
    return _pad_image(image, size * 0, target - size, value)


def _apply_center_pad(transform: Any, image: Tensor, meta: dict) -> Tensor:
    size = _get_size(image)
    mode, value = transform.test_pad_mode
    if mode == 'logical_or':  # `value` is 2**n - 1
        target = _round_up(size + 1, value + 1) - 1
        target = target + transform.test_pad_add_pix
    else:
        target = _round_up(size, value)
    before = _divide(target, 2) - _divide(size, 2)
    meta['border'] = torch.stack([before, before + size], 1).flatten().float()
    mean = [float(x) for x in transform.mean]
    return _pad_image(image, before, target - size - before, mean)


def _apply_center_fit(transform: Any, image: Tensor, meta: dict) -> Tensor:
    size = _get_size(image)
    side = torch.tensor([transform.size], dtype=torch.float64)
    scale = side / size.double().amax(0, True)
    shift = (side - scale * size.double()) / 2
    meta['scale_factor'] = (scale.float()[0],) * 2
    meta['border'] = torch.stack([shift, side - shift], 1).flatten().float()
    margin = torch.tensor([1, 1])
    centers = _get_pixel_centers(transform.size)
    warped = _interpolate(
        _pad_image(image, margin, margin, transform.pad_val),
        [(centers - shift[i : i + 1]) / scale + 0.5 for i in (0, 1)],
    )
    return warped if image.is_floating_point() else warped.round().int()


# Each function, and the attribute values of the transform that it implements.
_TRANSFORMS: dict[str, tuple[Callable, dict]] = {
    'LoadImageFromFile': (_apply_load, dict(color_type='color')),
    'LoadImageFromNDArray': (_apply_load, {}),
    'Resize': (
        _apply_resize,
        dict(backend='cv2', interpolation='bilinear', scale_factor=None),
    ),
    'Pad': (_apply_pad, dict(padding_mode='constant')),
    'RandomCenterCropPad': (_apply_center_pad, dict(test_mode=True)),
    'CenterFit': (_apply_center_fit, {}),
}


class Preprocessor(nn.Module):
    """Turns an image into the network's input and the sample's metainfo.

    Args:
        transforms: The built transforms of the test pipeline.
        data_preprocessor: The detector's.

    Raises:
        InputError: If a transform has no equivalent here.
    """

    def __init__(
        self, transforms: Sequence[Any], data_preprocessor: Any
    ) -> None:
        super().__init__()
        self.data_preprocessor = data_preprocessor
        self.steps = []
        for transform in transforms:
            if (name := type(transform).__name__) in _IGNORED_TRANSFORMS:
                continue
            if name not in _TRANSFORMS:
                raise InputError(
                    f'Cannot export the test pipeline, which has {name}. '
                    f'Supported transforms: {", ".join(_TRANSFORMS)}.'
                )
            function, attributes = _TRANSFORMS[name]
            for key, expected in attributes.items():
                if (actual := getattr(transform, key)) != expected:
                    raise InputError(
                        f'Cannot export the test pipeline: {name} has '
                        f'{key}={actual!r}, and only {expected!r} is '
                        'supported.'
                    )
            self.steps.append((function, transform))

    def forward(self, image: Tensor) -> tuple[Tensor, dict]:
        """Map an (H, W, 3) uint8 RGB image to (1, 3, h, w) and metainfo."""
        meta = dict(ori_shape=_get_size(image).unbind())
        bgr = torch.tensor([2, 1, 0])
        image = image.int().index_select(2, bgr)
        for function, transform in self.steps:
            image = function(transform, image, meta)
        size = _get_size(image)
        options = self.data_preprocessor
        if options._channel_conversion:
            image = image.index_select(2, bgr)
        inputs = image.float().permute(2, 0, 1)
        if options._enable_normalize:
            inputs = (inputs - options.mean) / options.std
        padded = _round_up(size, options.pad_size_divisor)
        bottom, right = (padded - size).unbind()
        widths: Any = (0, right, 0, bottom)
        meta['img_shape'] = size.unbind()
        meta['pad_shape'] = meta['batch_input_shape'] = padded.unbind()
        return F.pad(inputs, widths, value=options.pad_value)[None], meta
