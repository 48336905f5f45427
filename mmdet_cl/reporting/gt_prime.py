"""GT, the teacher's predictions and GT′ of one image, as in section 4.4."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

from ..models import BoxBatch
from ..models.terms.gt_prime_assigner import GTPrimeResult
from ..models.terms.gt_prime_assigner import PseudoLabelStatus as Status
from .overlays import (
    GT_COLOR,
    KEPT_COLOR,
    REJECTED_COLOR,
    draw_box,
    draw_heatmap,
    draw_image,
)

_REASONS = {
    Status.OVERLAP: 'overlaps a true box',
    Status.CONFLICT: "in a true box's cell",
    Status.EMPTY: 'empty box',
    Status.LOW_SCORE: 'score too low',
}
_MAX_LOW_SCORES = 2  # of the dozens that every image has


def draw_gt_prime(
    path: Path,
    title: str,
    image: Tensor,
    input_shape: Sequence[int],
    truth: BoxBatch,
    result: GTPrimeResult,
    heatmaps: Sequence[Tensor],
    classes: Sequence[str],
) -> None:
    """Write a figure with boxes above and heatmaps below.

    Args:
        path: The output file.
        title: The figure's title.
        image: (3, H, W) BGR values from 0 to 255.
        input_shape: (height, width) that the heatmaps cover.
        truth: The ground truth of ``image``.
        result: The assigner's output for ``image``.
        heatmaps: (h, w) maps of GT, the teacher and GT′.
        classes: The name of each label.
    """
    figure = Figure(figsize=(12, 8.6), layout='constrained')
    figure.suptitle(title, parse_math=False)
    top, bottom = figure.subplots(2, 3)
    for i, name in enumerate(('GT', 'Teacher', 'GT′')):
        draw_image(top[i], image, f'{name}: boxes')
        draw_image(bottom[i], image, f'{name}: heatmap')
        draw_heatmap(bottom[i], heatmaps[i], input_shape)

    num_low_scores = 0
    for i, status in enumerate(map(Status, result.statuses.tolist())):
        bbox, label = result.candidates.bboxes[i], result.candidates.labels[i]
        text = f'{classes[int(label)]} {result.scores[i]:.2f}'
        num_low_scores += status == Status.LOW_SCORE
        if status == Status.KEPT:
            draw_box(top[1], bbox, text, KEPT_COLOR)
            draw_box(top[2], bbox, text, KEPT_COLOR)
        elif status != Status.LOW_SCORE or num_low_scores <= _MAX_LOW_SCORES:
            draw_box(
                top[1], bbox, f'{text}: {_REASONS[status]}', REJECTED_COLOR
            )
    for bbox, label in zip(truth.bboxes, truth.labels):
        draw_box(top[0], bbox, classes[int(label)], GT_COLOR)
        draw_box(top[2], bbox, classes[int(label)], GT_COLOR)
    handles = [
        Patch(color=GT_COLOR, label='ground truth'),
        Patch(color=KEPT_COLOR, label='pseudo-label, kept'),
        Patch(color=REJECTED_COLOR, label='pseudo-label, rejected'),
    ]
    figure.legend(
        handles=handles, loc='outside lower center', ncols=3, frameon=False
    )
    figure.savefig(path, dpi=100)
