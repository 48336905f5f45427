"""Checks of the class names in labels, which report every fault at once."""

import re
from collections.abc import Mapping, Sequence

from ..structures.scenario import normalize_name
from ..utils.errors import InputError, format_names, suggest_name, warn_input
from .records import Annotations


def check_renames(
    sources: Sequence[Annotations], rename: Mapping[str, str] | None
) -> None:
    """Raise if a key of ``rename`` is a class of none of ``sources``."""
    names = sorted({x for source in sources for x in source.original_classes})
    if messages := [
        f'There is no class {name!r} to rename. {suggest_name(name, names)}'
        for name in rename or ()
        if normalize_name(name) not in names
    ]:
        raise InputError(' '.join(messages))


def check_spelling(
    annotations: Annotations, known_classes: Sequence[str]
) -> None:
    """Raise if ``annotations`` misspells any of ``known_classes``."""
    _raise_clashes(_find_clashes(annotations, known_classes, 'the model'))


def check_class_names(
    train: Annotations, val: Annotations | None, old_classes: Sequence[str]
) -> None:
    """Raise for all misspelt classes, and warn of all that will be dropped.

    Args:
        train: The labels to train on.
        val: The labels to test on, if they are separate.
        old_classes: The classes of the model.
    """
    names = {box.name for image in train.images for box in image.boxes}
    trained = {b.name for x in train.images for b in x.boxes if not b.ignore}
    known = {*old_classes, *trained}
    if difficult := sorted(names - known):
        warn_input(
            f'{train.source} has only difficult or crowd objects of '
            f'{format_names(difficult, len(difficult))}, which cannot be '
            'trained on. These classes are not added.'
        )
    clashes = _find_clashes(train, old_classes, 'the model')
    if val:
        clashes += _find_clashes(val, old_classes, 'the model')
        new_classes = sorted(trained - {*old_classes})
        clashes += _find_clashes(val, new_classes, train.source, old_classes)
        names = {box.name for image in val.images for box in image.boxes}
        spellings = set(map(_fold_spelling, known))
        if unknown := [x for x in names if _fold_spelling(x) not in spellings]:
            warn_input(
                f'{val.source} labels '
                f'{format_names(sorted(unknown), len(unknown))}, which the '
                'model neither has nor learns. These classes are not scored; '
                'use --rename for any that are misspelt.'
            )
    _raise_clashes(clashes)


def _fold_spelling(name: str) -> str:
    return re.sub(r'[\s_-]', '', name.casefold())


def _find_clashes(
    annotations: Annotations,
    known_classes: Sequence[str],
    owner: str,
    exempt: Sequence[str] = (),
) -> list[str]:
    """Describe each class that misspells one of ``owner``'s."""
    spellings = {_fold_spelling(name): name for name in known_classes}
    return [
        f'{annotations.source} has the class {name!r}, and {owner} {other!r}.'
        for name in sorted({*annotations.classes} - {*known_classes, *exempt})
        if (other := spellings.get(_fold_spelling(name)))
    ]


def _raise_clashes(clashes: Sequence[str]) -> None:
    if clashes:
        raise InputError(
            f'{" ".join(dict.fromkeys(clashes))} If they are the same, rename '
            'the first to the second (--rename). If not, rename it to '
            'anything else.'
        )
