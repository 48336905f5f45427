"""Whether the metrics of a summary show that old classes were retained."""

from collections.abc import Mapping
from typing import Any

MIN_OBJECTS = 5  # of an old class, to count as measured
# The loss of a class, in points. That of a mean over classes is half.
_MAX_LOSSES = dict(ap=10, recall=20)
_MIN_LOST_OBJECTS = 3  # a smaller loss is noise, whatever its percentage
_PERFECT_AGREEMENT = dict(ap=100, recall=100)


def _is_damaged(before: Mapping, after: Mapping, scale: float = 1) -> bool:
    return any(
        (loss := round(before[key] - after[key], 3)) >= scale * max_loss
        and round(loss * after['objects']) >= 100 * _MIN_LOST_OBJECTS
        for key, max_loss in _MAX_LOSSES.items()
    )


def _find_damaged_classes(
    before: Mapping | None, after: Mapping | None
) -> list[str]:
    """Compare two groups of metrics; ``before`` is None for agreement."""
    if after is None:
        return []
    pairs = {
        name: (before['classes'][name] if before else _PERFECT_AGREEMENT, x)
        for name, x in after['classes'].items()
    }
    losses = {
        name: max(first[key] - second[key] for key in _MAX_LOSSES)
        for name, (first, second) in pairs.items()
    }
    names = [name for name, pair in pairs.items() if _is_damaged(*pair)]
    # By objects, since a class with one or two would dominate a plain mean.
    total = sum(x['objects'] for _, x in pairs.values())
    first, second = (
        {
            key: sum(x[side][key] * x[1]['objects'] for x in pairs.values())
            / total
            for key in _MAX_LOSSES
        }
        | dict(objects=total)
        for side in (0, 1)
    )
    if len(pairs) > 1 and _is_damaged(first, second, 0.5):
        names = [name for name in pairs if losses[name] > 0]
    return sorted(names, key=lambda name: -losses[name])


def assess_retention(summary: Mapping) -> dict[str, Any]:
    """Return the ``retention`` key of ``summary``, from its other keys.

    Returns:
        ``status``, ``damaged_classes``, and ``unverified_classes``, which have
        too few objects to tell. ``status`` is the first that applies of
        ``'damaged'``, ``'frozen'`` (a branch leaves the old weights
        unchanged), ``'unmeasured'`` and ``'retained'``.
    """
    is_frozen = summary['method'] == 'branch' or bool(summary.get('shared'))
    damaged = _find_damaged_classes(
        summary['improved_before'], summary['improved_after']
    )
    unverified = []
    if not is_frozen:
        groups = summary['old_after'], summary['agreement']
        damaged += _find_damaged_classes(summary['old_before'], groups[0])
        damaged += _find_damaged_classes(None, groups[1])
        verified = {
            name
            for group in filter(None, groups)
            for name, metrics in group['classes'].items()
            if metrics['objects'] >= MIN_OBJECTS
        }.union(summary.get('improved_classes', ()), damaged)
        unverified = [x for x in summary['old_classes'] if x not in verified]
    if damaged or is_frozen:
        status = 'damaged' if damaged else 'frozen'
    else:
        status = 'unmeasured' if unverified else 'retained'
    return dict(
        status=status, damaged_classes=damaged, unverified_classes=unverified
    )
