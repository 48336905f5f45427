"""The table of a summary, for the terminal and for the report."""

from collections.abc import Iterable, Iterator, Mapping

_COLUMNS = dict(
    objects=('Objects', 'd'),
    ap=('AP50', '.1f'),
    coco_ap=('AP50:95', '.1f'),
    precision=('Precision', '.1f'),
    recall=('Recall', '.1f'),
    rate=('FP rate', '.1f'),
    threshold=('Threshold', '.2f'),
)


def build_grid(rows: Iterable[tuple[str, Mapping]]) -> list[list[str]]:
    """Return a header, and the cells of each (label, metrics) in ``rows``."""
    rows = list(rows)
    columns = {
        key: column
        for key, column in _COLUMNS.items()
        if key not in ('coco_ap', 'threshold')
        or any(key in metrics for _, metrics in rows)
    }
    grid = [['', *(title for title, _ in columns.values())]]
    for label, metrics in rows:
        cells = (
            '–' if metrics.get(key) is None else format(metrics[key], spec)
            for key, (_, spec) in columns.items()
        )
        grid.append([label, *cells])
    return grid


def get_threshold_cell(summary: Mapping, name: str) -> dict:
    """Return the suggested ``threshold`` of the class ``name``, if any."""
    suggestion = summary.get('thresholds', {}).get(name)
    return dict(threshold=suggestion['score_thr']) if suggestion else {}


def get_stage_names(summary: Mapping) -> tuple[str, str]:
    """Return the names of the two models that ``summary`` compares."""
    is_merge = summary.get('method') == 'merge'
    return ('composite', 'merged') if is_merge else ('before', 'after')


def get_new_metrics(summary: Mapping) -> dict[str, Mapping]:
    class_metrics = summary['new']['classes'] if summary['new'] else {}
    return {
        name: class_metrics.get(name, dict(objects=0))
        for name in summary['new_classes']
    }


def _find_regressed_classes(
    before: Mapping | None, after: Mapping
) -> list[str]:
    """Return the class that lost most AP, and any that lost more recall."""

    def compute_change(name: str, key: str) -> float:
        return after[name][key] - (before[name][key] if before else 100)

    by_ap = min(after, key=lambda name: compute_change(name, 'ap'))
    # Scores can drift below the threshold while their order, and AP, hold.
    by_recall = min(
        (by_ap, *after), key=lambda name: compute_change(name, 'recall')
    )
    if compute_change(by_ap, 'ap') >= 0:
        return [by_recall]
    return list(dict.fromkeys((by_ap, by_recall)))


def _iterate_old_rows(summary: Mapping) -> Iterator[tuple[str, Mapping]]:
    for groups in (
        dict(
            zip(
                get_stage_names(summary),
                (summary['old_before'], summary['old_after']),
            )
        ),
        dict(agreement=summary['agreement']),
    ):
        if None in groups.values():
            continue
        *before, after = (group['classes'] for group in groups.values())
        regressed = _find_regressed_classes(
            before[0] if before else None, after
        )
        count = len(after)
        title = f'{count} old classes' if count > 1 else f'Old: {regressed[0]}'
        for stage, group in groups.items():
            yield f'{title}, {stage}', group
        # A mean would hide the loss of a whole class.
        for name in regressed if count > 1 else ():
            for stage, group in groups.items():
                yield f'Worst: {name}, {stage}', group['classes'][name]


def _iterate_improved_rows(summary: Mapping) -> Iterator[tuple[str, Mapping]]:
    prefix = 'Added' if summary.get('method') == 'merge' else 'Improved'
    for name in summary.get('improved_classes', ()):
        for key, stage in zip(('before', 'after'), get_stage_names(summary)):
            group = summary[f'improved_{key}'] or dict(classes={})
            yield (
                f'{prefix}: {name}, {stage}',
                group['classes'].get(name, dict(objects=0))
                | (summary['improved_false_positives'][key][name] or {})
                | (
                    get_threshold_cell(summary, name) if key == 'after' else {}
                ),
            )


def iterate_rows(summary: Mapping) -> Iterator[tuple[str, Mapping]]:
    """Yield the label and the metrics of each row of ``summary``."""
    for name, metrics in get_new_metrics(summary).items():
        rate = summary['class_false_positives'][name] or {}
        threshold = get_threshold_cell(summary, name)
        yield f'New: {name}', {**metrics, **rate, **threshold}
    yield from _iterate_improved_rows(summary)
    yield from _iterate_old_rows(summary)
