"""Detections drawn on their image."""

import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import matplotlib
import mmcv
from mmengine.structures import InstanceData
from PIL import Image, ImageDraw, ImageFont

_COLORS = (
    '#ff5c7a', '#4be08f', '#6cbcff', '#ffab4d', '#d59bff', '#f5e050',
    '#4de0e0', '#ff9ad5', '#b4e051', '#d9b38c', '#b0b8ff',
)  # fmt: skip
_MASK_OPACITY = 110  # of 255


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has only Latin letters.
    path = Path(matplotlib.get_data_path(), 'fonts/ttf/DejaVuSans.ttf')
    return ImageFont.truetype(path, size)


def draw_detections(
    path: str, instances: InstanceData, classes: Sequence[str]
) -> bytes:
    """Return a JPEG of the image at ``path``, with ``instances`` drawn on it.

    Args:
        path: The image, which is decoded upright, as in the test pipeline.
        instances: NumPy ``bboxes`` (N, 4) in pixels, ``labels``, ``scores``,
            and optionally boolean ``masks`` (N, H, W).
        classes: The name of each label.
    """
    image = Image.fromarray(mmcv.imread(path, channel_order='rgb'))
    canvas = ImageDraw.Draw(image)
    font = _load_font(max(11, max(image.size) // 45))
    line_width = max(2, max(image.size) // 300)
    colors = [_COLORS[label % len(_COLORS)] for label in instances.labels]
    for mask, color in zip(instances.get('masks', ()), colors):
        opacity = Image.fromarray(mask.astype('uint8') * _MASK_OPACITY)
        canvas.bitmap((0, 0), opacity, color)
    for index in instances.scores.argsort():  # the highest score on top
        bbox = instances.bboxes[index].reshape(2, 2).clip(0, image.size)
        (x1, y1), (x2, y2) = bbox.min(axis=0), bbox.max(axis=0)
        canvas.rectangle((x1, y1, x2, y2), None, colors[index], line_width)
        name = classes[instances.labels[index]]
        text = f' {name} {instances.scores[index]:.2f} '
        width, height = font.getlength(text), sum(font.getmetrics())
        x, y = max(min(x1, image.width - width), 0), max(y1 - height, 0)
        canvas.rectangle((x, y, x + width, y + height), colors[index])
        canvas.text((x, y), text, 'black', font)
    content = io.BytesIO()
    image.save(content, 'JPEG', quality=85)
    return content.getvalue()
