"""A head's ``tree`` setting, applied to its classes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..utils.errors import (
    InputError,
    check_keys,
    format_names,
    suggest_name,
    warn_input,
)
from .tree import WordTree
from .tree_files import read_names, read_tree

_KEYS = ('children', 'file', 'names', 'nodes', 'prune')


class ClassTree(NamedTuple):
    """The nodes that a head predicts.

    Attributes:
        tree: In the order of the outputs: the classes, then the other nodes.
        words: The display name of each output.
        stated: The unpruned tree, in its original order.
        paths: For each class, the nodes from the root to its node.
        name_to_node: The node in ``stated`` of every unambiguous name.
    """

    tree: WordTree
    words: list[str]
    stated: WordTree
    paths: list[tuple[str, ...]]
    name_to_node: dict[str, str]


def build_class_tree(cfg: Mapping, classes: Sequence[str]) -> ClassTree:
    """Map each of ``classes`` to a node of the tree that ``cfg`` defines.

    Args:
        cfg: Either ``children``, from each parent to its children, or a
            ``.tree`` as ``file``, with any ``.names`` file as ``names``.
            ``nodes`` maps class names to nodes with other names.
            ``prune=False`` keeps the nodes that lead to no class.
    """
    if not isinstance(cfg, Mapping) or ('file' in cfg) == ('children' in cfg):
        raise InputError(
            "A tree is dict(children=dict(animal=['cat', 'dog'])) or "
            f"dict(file='my.tree'), but got {cfg!r}."
        )
    check_keys(cfg, _KEYS, 'the tree')
    if 'file' in cfg:
        stated = read_tree(cfg['file'])
    else:
        stated = WordTree.from_children(cfg['children'])
    words = {node: node for node in stated.parents}
    if 'names' in cfg:
        words = read_names(cfg['names'], stated)
    senses = defaultdict(list)
    for node, word in words.items():
        senses[word].append(node)

    name_to_node = {word: x[0] for word, x in senses.items() if len(x) == 1}
    name_to_node |= {node: node for node in words}

    def find_node(name: str) -> str:
        if name in name_to_node:
            return name_to_node[name]
        if name not in senses:
            raise InputError(
                f'{stated.source} has no node for the class {name!r}. '
                f'{suggest_name(str(name), senses)}'
            )
        choices = (
            f'{x} (under {words.get(stated.parents[x] or "", "the root")})'
            for x in senses[name]
        )
        raise InputError(
            f'{name!r} is ambiguous in {stated.source}: '
            f"{', '.join(choices)}. Choose one in the tree's `nodes`."
        )

    name_to_node |= {
        name: find_node(node)
        for name, node in cfg.get('nodes', {}).items()
        # The node of a later step's class may be missing.
        if name in classes or node in name_to_node
    }
    nodes = list(map(find_node, classes))
    for node, count in Counter(nodes).items():
        if count > 1:
            names = (name for name, x in zip(classes, nodes) if x == node)
            raise InputError(f'{format_names(names)} share the node {node!r}.')
    tree = stated.reorder(nodes, cfg.get('prune', True))
    _warn_single_children(tree, dict(zip(nodes, classes)))
    others = [words[node] for node in tree.parents][len(classes) :]
    paths = list(map(tree.path, nodes))
    return ClassTree(tree, [*classes, *others], stated, paths, name_to_node)


def _warn_single_children(tree: WordTree, classes: dict[str, str]) -> None:
    sizes = Counter(tree.parents.values())
    for node, name in classes.items():
        parent = tree.parents[node]
        while parent and sizes[parent] == 1 and parent not in classes:
            parent = tree.parents[parent]
        if parent and sizes[parent] == 1:
            warn_input(
                f'{name!r} is the only subclass of {classes[parent]!r} that '
                'is a class, so the two will have equal scores. Add a sibling '
                'class, even if only a catch-all.'
            )
