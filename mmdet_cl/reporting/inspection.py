"""``report.html`` of ``add``, ``merge`` and ``evaluate``."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..annotations import Annotations, Detections
from ..evaluation import compute_confusion
from ..evaluation.thresholds import THRESHOLDS, ThresholdCurve
from ..utils.errors import format_names
from .addition import describe_test_images, iterate_notes, iterate_warnings
from .addition_rows import build_grid, get_stage_names, iterate_rows
from .evaluation import (
    build_class_grid,
    iterate_evaluation_notes,
    iterate_evaluation_warnings,
)
from .galleries import build_galleries
from .page import render_template

REPORT_FILE = 'report.html'
_MAX_ROWS = 120
_MAX_CHARTS = 24
_MAX_MATRIX_CLASSES = 12

Confusion = Mapping[str, Mapping[str, int]]


def _format_points(values: np.ndarray) -> str:
    """Return SVG points of (threshold, value), both in percent."""
    return ' '.join(
        f'{100 * x:.0f},{y:.1f}'
        for x, y in zip(THRESHOLDS, values)
        if not np.isnan(y)
    )


def _build_charts(
    annotations: Annotations,
    curves: Mapping[str, ThresholdCurve],
    thresholds: Mapping,
    trained_classes: Collection[str],
) -> list[dict]:
    """Return the charts of ``trained_classes``, then of the lowest F1."""
    names = sorted(
        curves,
        key=lambda x: (
            x not in trained_classes,
            (thresholds[x] or {}).get('f1', 0),
        ),
    )
    object_counts = Counter(
        box.name
        for image in annotations.images
        for box in image.boxes
        if not box.ignore
    )
    return [
        dict(
            name=name,
            object_count=object_counts[name],
            precision=_format_points(curves[name].precision),
            recall=_format_points(curves[name].recall),
            suggestion=thresholds[name],
        )
        for name in names[:_MAX_CHARTS]
    ]


def _count_by_group(
    confusion: Confusion, trained_classes: Collection[str]
) -> dict[bool, Counter]:
    """Count outcomes, by whether the true class is in ``trained_classes``."""
    counts: dict[bool, Counter] = {True: Counter(), False: Counter()}
    for name, row in confusion.items():
        for predicted, count in row.items():
            outcome = 'trained' if predicted in trained_classes else 'old'
            if predicted in (name, ''):
                outcome = 'correct' if predicted else 'missed'
            counts[name in trained_classes][outcome] += count
    return counts


def _build_matrices(
    confusions: Mapping[str, Confusion], trained_classes: Collection[str]
) -> dict:
    """Return the same rows and columns of each model's confusion matrix."""
    errors, wrong_labels = Counter[str](), Counter[str]()
    for confusion in confusions.values():
        for name, row in filter(lambda item: item[1], confusion.items()):
            errors[name] += sum(n for k, n in row.items() if k and k != name)
    rows = sorted(errors, key=lambda x: (x not in trained_classes, -errors[x]))
    rows = rows[:_MAX_MATRIX_CLASSES]
    for confusion in confusions.values():
        for name in rows:
            row = confusion[name]
            wrong_labels.update(
                {k: row[k] for k in row if k not in ('', *rows)}
            )
    columns = [*rows, *(x for x, _ in wrong_labels.most_common(6))]
    matrices: dict[str, dict] = {}
    for stage, confusion in confusions.items():
        matrices[stage] = {}
        for name in rows:
            counts = Counter(confusion[name])
            cells = [counts[column] for column in columns]
            others = counts.total() - sum(cells) - counts['']
            matrices[stage][name] = [*cells, others, counts['']]
    return dict(columns=columns, matrices=matrices, class_count=len(errors))


def _render_report(
    result: Mapping,
    annotations: Annotations,
    stages: Mapping[str, Detections],
    classes: Sequence[str],
    curves: Mapping[str, ThresholdCurve],
    grid: list[list[str]],
    **text: object,
) -> bytes:
    score_thr = result['score_thr']
    trained = {
        *result.get('new_classes', ()),
        *result.get('improved_classes', ()),
    }
    confusions = {
        stage: compute_confusion(annotations, detections, classes, score_thr)
        for stage, detections in stages.items()
    }
    page = render_template(
        'inspection.html',
        result=result,
        stages=list(stages),
        trained=trained,
        grid=grid[: _MAX_ROWS + 1],
        hidden_row_count=max(len(grid) - 1 - _MAX_ROWS, 0),
        charts=_build_charts(
            annotations, curves, result['thresholds'], trained
        ),
        groups={k: _count_by_group(x, trained) for k, x in confusions.items()},
        confusion=_build_matrices(confusions, trained),
        **build_galleries(
            annotations,
            stages,
            classes,
            trained | curves.keys() if len(stages) > 1 else curves,
            trained,
            len(result.get('old_classes', ())),
            score_thr,
        ),
        **text,
    )
    # A file name may hold bytes that are not UTF-8.
    return page.encode(errors='replace')


def render_addition(
    summary: Mapping,
    annotations: Annotations,
    before: Detections,
    after: Detections,
    curves: Mapping[str, ThresholdCurve],
) -> bytes:
    """Return the report of ``add`` or ``merge``, as a self-contained page.

    Args:
        summary: The content of ``summary.json``.
        annotations: The ground truth, whose image files are read.
        before: The detections of the previous model.
        after: Those of the new model.
        curves: The new model's, for each labelled class.
    """
    is_merge = summary['method'] == 'merge'
    actions = {
        'Added': summary['new_classes'],
        'Merged' if is_merge else 'Improved': summary['improved_classes'],
    }
    title = '. '.join(
        f'{verb} {format_names(names, 4)}'
        for verb, names in actions.items()
        if names
    )
    return _render_report(
        summary,
        annotations,
        dict(zip(get_stage_names(summary), (before, after))),
        [*summary['old_classes'], *summary['new_classes']],
        curves,
        build_grid(iterate_rows(summary)),
        title=title or 'Comparison of two models',
        subtitle=f'Method {summary["method"]}, from a model with '
        f'{len(summary["old_classes"])} classes. '
        f'{describe_test_images(summary)}',
        trained_label='improved'
        if not (summary['new_classes'] or is_merge)
        else 'new',
        is_damaged=summary['retention']['status'] == 'damaged',
        warnings=list(iterate_warnings(summary)),
        notes=list(iterate_notes(summary)),
    )


def render_evaluation(
    result: Mapping,
    annotations: Annotations,
    detections: Detections,
    classes: Sequence[str],
    curves: Mapping[str, ThresholdCurve],
) -> bytes:
    """Return the report of ``evaluate``, as a self-contained page.

    Args:
        result: The content of ``metrics.json``.
        annotations: The ground truth, whose image files are read.
        detections: The predictions on its images.
        classes: The class names in label order.
        curves: Those of each labelled class.
    """
    return _render_report(
        result,
        annotations,
        dict(model=detections),
        classes,
        curves,
        build_class_grid(result),
        title='Evaluation',
        subtitle=f'Tested on {result["images"]} images from {result["data"]}.',
        trained_label='new',
        is_damaged=False,
        warnings=list(iterate_evaluation_warnings(result)),
        notes=list(iterate_evaluation_notes(result)),
    )
