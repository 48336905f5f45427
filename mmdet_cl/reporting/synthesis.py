"""An image's real features, and those synthesised from them."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from ..models import BoxBatch
from .overlays import GT_COLOR, KEPT_COLOR, draw_box, draw_heatmap, draw_image


def draw_synthesis(
    path: Path,
    title: str,
    image: Tensor,
    input_shape: Sequence[int],
    boxes: Sequence[BoxBatch],
    heatmaps: Sequence[Tensor],
    classes: Sequence[str],
) -> None:
    """Write a figure of the labels and scores before and after synthesis.

    Args:
        boxes: The ground truth, then the synthesis targets.
        heatmaps: The teacher's (h, w) maximum scores, before and after.
        path, title, image, input_shape, classes: As for ``draw_gt_prime``.
    """
    figure = Figure(figsize=(8.6, 8.6), layout='constrained')
    figure.suptitle(title, parse_math=False)
    top, bottom = figure.subplots(2, 2)
    for i, name in enumerate(('Real features', 'Synthesised features')):
        draw_image(top[i], image, f'{name}: labels')
        draw_image(bottom[i], image, f"{name}: the teacher's scores")
        draw_heatmap(bottom[i], heatmaps[i], input_shape)
        for bbox, label in zip(boxes[i].bboxes, boxes[i].labels):
            draw_box(top[i], bbox, classes[label], (GT_COLOR, KEPT_COLOR)[i])
    figure.savefig(path, dpi=100)
