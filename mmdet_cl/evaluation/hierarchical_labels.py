"""Ground truth for evaluating hierarchical classes."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache

from ..annotations import Annotations, Box
from ..hierarchy.class_tree import build_class_tree


def propagate_labels(
    annotations: Annotations, tree: Mapping | None, classes: Sequence[str]
) -> Annotations:
    """Copy each box to its ancestor classes, and as ignored to descendants.

    A terrier is a dog. A dog may be a terrier, so that prediction is ignored.

    Args:
        annotations: The ground truth.
        tree: As for :func:`build_class_tree`. With None, nothing changes.
        classes: The classes of the model.
    """
    if not tree:
        return annotations
    class_tree = build_class_tree(tree, classes)

    @cache
    def find_relatives(name: str) -> list[tuple[str, bool]]:
        """Return ancestors and descendants, as (class, is_descendant)."""
        if name not in class_tree.name_to_node:
            return []
        lineage = class_tree.stated.path(class_tree.name_to_node[name])
        return [
            (other, len(path) > len(lineage))
            for other, path in zip(classes, class_tree.paths)
            if path[-1] in lineage or lineage[-1] in path
        ]

    def propagate(boxes: list[Box]) -> list[Box]:
        # Some datasets label an object at several levels already.
        implied = dict.fromkeys(
            Box(name, box.bbox, box.ignore or is_descendant)
            for box in boxes
            for name, is_descendant in find_relatives(box.name)
        )
        explicit = {box[:2] for box in boxes}
        return [*boxes, *(box for box in implied if box[:2] not in explicit)]

    images = [x._replace(boxes=propagate(x.boxes)) for x in annotations.images]
    return dataclasses.replace(annotations, images=images)
