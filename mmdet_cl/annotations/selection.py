"""Validation and selection of a step's images and labels."""

import os
from collections.abc import Iterable, Sequence

from ..structures.scenario import Scenario
from ..utils.errors import InputError, format_names, suggest_name
from .records import Annotations, ImageRecord


def check_classes(
    annotations: Annotations,
    required: Iterable[str],
    optional: Iterable[str] = (),
) -> None:
    """Raise if ``annotations`` lacks a ``required`` class.

    An ``optional`` class may be absent, but must not differ in case.
    """
    spelling = {name.casefold(): name for name in annotations.classes}
    present = [name for name in optional if name.casefold() in spelling]
    for name in (*required, *present):
        if spelling.get(name.casefold()) != name:
            raise InputError(
                f'The class {name!r} is not in {annotations.source}. '
                f'{suggest_name(name, annotations.classes)}'
            )


def check_images(
    annotations: Annotations, images: Sequence[ImageRecord]
) -> None:
    """Raise if a file of ``images``, from ``annotations``, is missing."""
    if missing := [i.path for i in images if not os.path.isfile(i.path)]:
        raise InputError(
            f'{annotations.source}: {len(missing)} of {len(images)} '
            f'images are missing: {format_names(missing, 3)}.'
        )


def select_step(
    annotations: Annotations, scenario: Scenario, step: int
) -> list[ImageRecord]:
    """Filter ``annotations`` to the training data of a scenario ``step``."""
    labelled = set(scenario.get_labelled_classes(step))
    return [
        image._replace(boxes=[b for b in image.boxes if b.name in labelled])
        for image in annotations.images
        if scenario.selects_image(
            step, (box.name for box in image.boxes if not box.ignore)
        )
    ]
