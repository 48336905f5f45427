"""The label that each output of a composite's detectors stands for."""

from collections.abc import Mapping

DROPPED = -1


def resolve_label_maps(
    model_cfg: Mapping, drop_superseded: bool = True
) -> list[list[int]]:
    """Return the labels of the frozen detector's outputs, and each branch's.

    By default, each output is the next label. :data:`DROPPED` marks an output
    that was removed, or that a later branch supersedes.

    Args:
        model_cfg: The arguments of a ``FrozenBranchDetector``.
        drop_superseded: If false, a superseded output keeps its label.

    Example:
        >>> first = dict(num_classes=2)
        >>> second = dict(num_classes=1, labels=[2], supersedes=[2])
        >>> cfg = dict(num_base_classes=2, branches=[first, second])
        >>> resolve_label_maps(cfg)
        [[0, 1], [-1, 3], [2]]
    """
    base = model_cfg.get('base_labels') or range(model_cfg['num_base_classes'])
    maps: list[list[int]] = []
    count = max(base) + 1
    for branch in model_cfg['branches']:
        superseded = branch.get('supersedes', ()) if drop_superseded else ()
        maps = [[DROPPED if x in superseded else x for x in m] for m in maps]
        default = range(count, count + branch['num_classes'])
        maps.append(list(branch.get('labels') or default))
        count = max(count, max(maps[-1]) + 1)
    return [list(base), *maps]


def count_labels(model_cfg: Mapping) -> int:
    """Return the number of classes of the composite ``model_cfg``."""
    return max(map(max, resolve_label_maps(model_cfg))) + 1
