"""The text that ``predict`` and ``evaluate`` print. Needs no torch."""

from collections.abc import Iterator, Mapping

from ..utils.errors import format_names
from .addition import MIN_OBJECTS, describe_columns, format_notes
from .addition_rows import build_grid, get_threshold_cell
from .tables import format_table

_MAX_PRINTED_CLASSES = 100


def build_class_grid(result: Mapping) -> list[list[str]]:
    """Return the table of an evaluation: the mean, then each class.

    Of more than 100 classes, it has those with the lowest AP.
    """
    classes = result['classes']
    names = list(classes)
    if len(names) > _MAX_PRINTED_CLASSES:
        names.sort(key=lambda name: classes[name]['ap'])
    rows = [
        (
            name,
            classes[name]
            | (result['class_false_positives'][name] or {})
            | get_threshold_cell(result, name),
        )
        for name in names[:_MAX_PRINTED_CLASSES]
    ]
    if len(names) > 1:
        rows.insert(0, (f'Mean of {len(names)} classes', result['mean']))
    return build_grid(rows)


def iterate_evaluation_notes(result: Mapping) -> Iterator[str]:
    """Yield the explanations of the table of an evaluation."""
    yield describe_columns(result)
    if len(result['classes']) > _MAX_PRINTED_CLASSES:
        yield (
            f'The table has the {_MAX_PRINTED_CLASSES} classes with the '
            'lowest AP. The metrics file has all.'
        )


def iterate_evaluation_warnings(result: Mapping) -> Iterator[str]:
    """Yield what the evaluation ``result`` does not measure."""
    if unknown := result['unknown_classes']:
        yield (
            f'Labels of {format_names(unknown)} are NOT MEASURED: the model '
            'has no such class. If it has another name for one, use --rename.'
        )
    if unlabelled := result['unlabelled_classes']:
        total = len(unlabelled) + len(result['classes'])
        yield (
            f"{len(unlabelled)} of the model's {total} classes are NOT "
            f'MEASURED ({format_names(unlabelled, 3)}): the images have no '
            'labels of them, so their detections count as neither right nor '
            'wrong.'
        )
    rates = result['class_false_positives']
    if names := [name for name, rate in rates.items() if not rate]:
        yield (
            'False positives on other images are NOT MEASURED for '
            f'{format_names(names, 4)}: every image holds one, so precision '
            'is too optimistic and the suggested threshold may be too low.'
        )
    if result['has_masks']:
        yield 'Masks are NOT MEASURED: every figure is for boxes.'
    if any(x['objects'] < MIN_OBJECTS for x in result['classes'].values()):
        yield f'Figures from under {MIN_OBJECTS} objects are only rough.'


def format_evaluation(result: Mapping) -> str:
    """Format the return value of ``evaluate``."""
    parts = (
        f'Tested on {result["images"]} images from {result["data"]}.',
        format_table(build_class_grid(result)),
        format_notes(iterate_evaluation_notes(result)),
        format_notes(iterate_evaluation_warnings(result)),
        f'Report:  {result["report"]}\nMetrics: {result["metrics"]}',
    )
    return '\n\n'.join(filter(None, parts))


def format_prediction(result: Mapping) -> str:
    """Format the return value of ``predict``."""
    parts = [
        f'{result["detections"]} detections in {result["images"]} images, at '
        f'a score of {result["score_thr"]} or more.'
    ]
    if rows := list(result['classes'].items())[:_MAX_PRINTED_CLASSES]:
        parts.append(format_table([['', 'Detections'], *rows]))
    if skipped := result['skipped']:
        parts.append(
            f'Skipped {len(skipped)} unreadable images: '
            f'{format_names(skipped, 5)}.'
        )
    paths = (
        f'{key.title() + ":":10}{result[key]}'
        for key in ('pictures', 'labels', 'results')
        if result[key]
    )
    return '\n\n'.join([*parts, '\n'.join(paths)])
