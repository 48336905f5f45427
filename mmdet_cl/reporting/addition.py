"""The text that ``add`` and ``merge`` print before and after training."""

from collections.abc import Iterable, Iterator, Mapping
from textwrap import fill

from ..utils.errors import format_names
from .addition_rows import (
    build_grid,
    get_new_metrics,
    get_stage_names,
    iterate_rows,
)
from .tables import format_table

MIN_OBJECTS = 20  # per class, for reliable metrics


def format_plan(plan: Mapping) -> str:
    """Format ``plan``: the summary's keys that are known before training."""
    new = format_names(plan['new_classes'], 20)
    improved = format_names(plan.get('improved_classes', ()), 20)
    action = f'Adding {new} to {len(plan["old_classes"])} classes'
    if improved:
        action = f'{action} and improving' if new else 'Improving'
        action += f' {improved}'
    action += f' with {plan["method"]}'
    if plan['method'] == 'merge':
        action = f'Merging {improved or "the branches"} into one network'
    if not plan['epochs']:
        return f'{action}, without training.'
    return (
        f'{action}: {plan["epochs"]} epochs of {plan["train_images"]} images, '
        f'in batches of {plan["batch_size"]}.'
    )


def format_notes(notes: Iterable[str]) -> str:
    """Wrap each of ``notes`` as a paragraph with a hanging indent."""
    return '\n'.join(
        fill(note, 79, subsequent_indent='  ', break_on_hyphens=False)
        for note in notes
    )


def describe_columns(summary: Mapping) -> str:
    """Return the legend of the table of ``summary``."""
    text = (
        f'All but AP is at a score of {summary["score_thr"]}. FP rate is the '
        'percentage of the images without a class in which it is detected.'
    )
    if any(summary.get('thresholds', {}).values()):
        text += (
            ' Threshold is the suggested score: the best F1 on these images.'
        )
    return text


def _iterate_retention_warnings(summary: Mapping) -> Iterator[str]:
    retention = summary.get('retention') or {}
    is_merge = summary.get('method') == 'merge'
    if damaged := retention.get('damaged_classes'):
        advice = 'Keep the previous model'
        if is_merge:
            advice = 'Keep the composite, or merge with more images'
        elif summary['method'] != 'branch':
            advice = '--method branch leaves the old weights unchanged'
        yield (
            f'The model is DAMAGED: it lost AP or recall on '
            f'{format_names(damaged, 5)}. {advice}.'
        )
    if unverified := retention.get('unverified_classes'):
        yield (
            f'Forgetting is NOT MEASURED for {len(unverified)} of '
            f'{len(summary["old_classes"])} old classes '
            f'({format_names(unverified, 3)}). {summary["method"]} changed '
            'their weights, so they may be damaged, and the test images hold '
            'too few of their objects to tell. To measure it, give labelled '
            'images of them as --val, or run `mmdet-cl evaluate` on those '
            'with each model.'
        )
    elif unmeasured := summary['unmeasured_classes']:
        text = (
            f'{len(unmeasured)} of {len(summary["old_classes"])} old classes '
            'are unmeasured: the test images hold no object of them, labelled '
            'or detected. Add some to --val.'
        )
        yield f'{text} Their weights are unchanged.' if retention else text


def iterate_warnings(summary: Mapping) -> Iterator[str]:
    """Yield what ``summary`` shows to be damaged, or does not measure."""
    yield from _iterate_retention_warnings(summary)
    if summary.get('tested_on_negatives'):
        yield (
            'False positives on other images are NOT MEASURED: the test '
            'images are the negatives that were just learned, so the rate is '
            'too optimistic. Give others as --val.'
        )
    if count := summary.get('model_labelled_test_images'):
        yield (
            f'{count} of the test images have no labels but those of the '
            'composite. On them, figures measure agreement, not accuracy.'
        )
    if summary['new_classes'] and not summary['false_positives']:
        yield (
            'False positives on other images are NOT MEASURED: every test '
            'image holds a new class, so precision is too optimistic. Add '
            'images without the new classes to --val.'
        )
    counts = {k: x['objects'] for k, x in get_new_metrics(summary).items()}
    if improved := summary.get('improved_classes'):
        rates = summary['improved_false_positives']['after']
        if names := [name for name in improved if not rates[name]]:
            yield (
                'False positives on other images are NOT MEASURED for '
                f'{format_names(names, 4)}: every test image holds one, so '
                'precision is too optimistic. Test on images without them too.'
            )
        measured = (summary['improved_after'] or {}).get('classes', {})
        for name in improved:
            counts[name] = measured[name]['objects'] if name in measured else 0
    if names := [name for name, count in counts.items() if not count]:
        yield (
            f'AP and recall are NOT MEASURED for {format_names(names, 4)}: '
            'the test images have no labels of them. Run `mmdet-cl evaluate` '
            'on images that do.'
        )
    if any(0 < count < MIN_OBJECTS for count in counts.values()):
        yield f'Figures from under {MIN_OBJECTS} objects are only rough.'


def iterate_notes(summary: Mapping) -> Iterator[str]:
    """Yield the explanations of the table of ``summary``."""
    yield describe_columns(summary)
    if 'stored_negatives' in summary:
        yield (
            f'The verifier stored {summary["stored_negatives"]} false '
            f'detections from {summary["train_images"]} images.'
        )
    if false_positives := summary['false_positives']:
        yield (
            f'False positives: a new class is detected in '
            f'{false_positives["rate"]:.1f}% of the '
            f'{false_positives["images"]} images that hold none.'
        )
    before, after = (summary['wrong_labels'][x] for x in ('before', 'after'))
    first, second = get_stage_names(summary)
    if before['objects'] or after['objects']:
        names = dict.fromkeys((*before['classes'], *after['classes']))
        subject = 'New objects'
        if summary.get('improved_classes'):
            subject = 'Objects of the trained classes'
        yield (
            f'{subject} with an old label ({format_names(names, 4)}): '
            f'{before["objects"]} {first}, {after["objects"]} {second}. These '
            "labels are left out of the old classes' rows."
        )
    if summary['agreement'] and summary.get('method') == 'merge':
        yield (
            'Agreement compares old classes that have no labels here with '
            'what the composite detects: merging lost '
            f'{100 - summary["agreement"]["recall"]:.1f}% of those '
            'detections, as a mean over classes.'
        )
    elif summary['agreement']:
        yield (
            'Agreement compares old classes that have no labels here with '
            'what the previous model detects.'
        )


def describe_test_images(summary: Mapping) -> str:
    """Return the number and the source of the test images of ``summary``."""
    source = ' held back' if summary['held_back'] else ' from --val'
    if summary.get('method') == 'merge' or summary.get('tested_on_negatives'):
        source = ''
    return f'Tested on {summary["val_images"]} images{source}.'


def format_summary(summary: Mapping) -> str:
    """Format the metrics of ``summary``, and the paths of the new model."""
    paths = (
        f'{key.title() + ":":12}{summary[key]}'
        for key in ('report', 'config', 'checkpoint')
        if key in summary
    )
    parts = (
        describe_test_images(summary),
        format_table(build_grid(iterate_rows(summary))),
        format_notes(iterate_notes(summary)),
        format_notes(iterate_warnings(summary)),
        '\n'.join(paths),
    )
    return '\n\n'.join(filter(None, parts))
