"""``tree``: a hierarchy for some classes, from WordNet."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..hierarchy import write_tree
from ..hierarchy.wordnet import DEBIAN_DIRECTORY, build_wordnet_tree
from ..structures.scenario import Scenario
from ..utils.errors import InputError


def tree(
    out: str | Path,
    senses: Mapping[str, str],
    wordnet: str | Path | None = None,
) -> dict[str, Any]:
    """Write a ``.tree`` file, in which each class's node has its name.

    Args:
        out: The file to write.
        senses: For each class, a word, a sense such as ``'cat.n.01'`` or an
            ImageNet id.
        wordnet: The directory of WordNet's database; Debian's by default.

    Returns:
        The counts of ``nodes`` and ``groups``, and each class's ``paths``.
    """
    if Path(out).suffix != '.tree':
        raise InputError(f'The file to write, {out}, must end in .tree.')
    classes = Scenario([list(senses)]).classes
    class_tree = build_wordnet_tree(
        dict(zip(classes, senses.values())), wordnet or DEBIAN_DIRECTORY
    )
    write_tree(Path(out), class_tree)
    return dict(
        nodes=len(class_tree),
        groups=class_tree.num_groups,
        paths={name: list(class_tree.path(name)) for name in classes},
    )
