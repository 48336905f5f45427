"""A hierarchy of names."""

from collections.abc import Iterable, Mapping, Sequence

from ..structures.scenario import normalize_name
from ..utils.errors import InputError, format_names, suggest_name

MAX_NODES, MAX_DEPTH = 200_000, 100


class WordTree:
    """Nodes and their parents. The root is not one of them.

    Args:
        parents: Each node's parent, or None directly under the root.
        source: The name of the tree in error messages.

    Example:
        >>> tree = WordTree.from_children(dict(animal=['cat', 'dog']))
        >>> tree.path('dog')
        ('animal', 'dog')
    """

    def __init__(
        self, parents: Mapping[str, str | None], source: str = 'The tree'
    ) -> None:
        self.parents = dict(parents)
        self.source = source
        if len(parents) > MAX_NODES:
            raise InputError(f'{source} has more than {MAX_NODES} nodes.')
        for node in parents:
            self.path(node)

    @classmethod
    def from_children(
        cls, children: Mapping[str, Sequence[str]]
    ) -> 'WordTree':
        """Build a tree from the ``children`` of each parent."""
        parents: dict[str, str | None] = {}
        for parent, names in children.items():
            if not isinstance(names, list | tuple) or not all(
                isinstance(name, str) for name in (parent, *names)
            ):
                raise InputError(
                    f'The children of {parent!r} must be a list of names, but '
                    f'got {names!r}.'
                )
            parent = normalize_name(parent)
            parents.setdefault(parent, None)
            for name in map(normalize_name, names):
                if parents.get(name) not in (None, parent):
                    raise InputError(
                        f'{name!r} is under both {parents[name]!r} and '
                        f'{parent!r}. In a tree it can have one parent.'
                    )
                parents[name] = parent
        return cls(parents)

    def __len__(self) -> int:
        return len(self.parents)

    @property
    def num_groups(self) -> int:
        """Return the number of sibling groups, one per softmax."""
        return len(set(self.parents.values()))

    def path(self, node: str) -> tuple[str, ...]:
        """Return the nodes from the root to ``node``."""
        if node not in self.parents:
            raise InputError(
                f'{self.source} has no node {node!r}. '
                f'{suggest_name(node, self.parents)}'
            )
        path = [node]
        while (parent := self.parents[path[-1]]) is not None:
            if parent in path:
                raise InputError(
                    f'{self.source} has a cycle, through '
                    f'{format_names(path[path.index(parent) :])}.'
                )
            if len(path) == MAX_DEPTH:
                raise InputError(
                    f'{self.source} is over {MAX_DEPTH} nodes deep at '
                    f'{node!r}.'
                )
            path.append(parent)
        return tuple(reversed(path))

    def reorder(self, first: Iterable[str], prune: bool) -> 'WordTree':
        """Return a tree whose node order starts with the nodes ``first``.

        With ``prune``, it has only those nodes and their ancestors.
        """
        first = list(first)
        ancestors = [node for name in first for node in self.path(name)]
        nodes = (*first, *(ancestors if prune else self.parents))
        return WordTree({x: self.parents[x] for x in nodes}, self.source)

    def get_parent_indices(self) -> list[int]:
        """Return the index of each node's parent, or -1 under the root."""
        indices = {node: i for i, node in enumerate([None, *self.parents], -1)}
        return [indices[parent] for parent in self.parents.values()]
