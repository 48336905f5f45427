"""darknet's ``.tree`` and ``.names`` files."""

from pathlib import Path

from ..structures.scenario import normalize_name
from ..utils.files import check_size, read_lines, wrap_read_errors
from ..utils.storage import write_bytes_atomically
from .tree import WordTree

_MAX_MIB = 32


def _load_lines(path: str | Path) -> list[tuple[int, str]]:
    path = Path(path).expanduser()
    check_size(path, _MAX_MIB)
    return list(read_lines(path))


def read_tree(path: str | Path) -> WordTree:
    """Read ``path``, whose lines are a node and its parent's index, or -1.

    Unlike darknet, this accepts any order, and node names with spaces.
    """
    with wrap_read_errors(path, 'a tree'):
        lines = _load_lines(path)
        if not lines:
            raise ValueError('it is empty')
        rows = [line.rsplit(maxsplit=1) for _, line in lines]
        nodes = [normalize_name(row[0]) for row in rows]
        index_to_node = {str(i): node for i, node in enumerate(nodes)}
        parents: dict[str, str | None] = {}
        for (number, line), row, node in zip(lines, rows, nodes):
            if len(row) < 2 or row[1] != '-1' and row[1] not in index_to_node:
                raise ValueError(
                    f'line {number} is {line[:80]!r}, and not a node followed '
                    f'by its parent, from -1 to {len(nodes) - 1}'
                )
            if node in parents:
                raise ValueError(f'line {number} repeats {node!r}')
            parents[node] = index_to_node.get(row[1])
    return WordTree(parents, str(path))


def read_names(path: str | Path, tree: WordTree) -> dict[str, str]:
    """Read the name of each node of ``tree`` from the lines of ``path``."""
    with wrap_read_errors(path, 'the names of nodes'):
        lines = _load_lines(path)
        if len(lines) != len(tree):
            raise ValueError(
                f'it has {len(lines)} names, but {tree.source} has '
                f'{len(tree)} nodes'
            )
    return dict(zip(tree.parents, (normalize_name(x) for _, x in lines)))


def write_tree(path: Path, tree: WordTree) -> None:
    """Write ``tree`` to ``path`` breadth-first, as darknet requires."""
    paths = sorted(map(tree.path, tree.parents), key=lambda x: (len(x), x))
    tree = tree.reorder((x[-1] for x in paths), prune=False)
    rows = zip(tree.parents, tree.get_parent_indices())
    text = ''.join(f'{node} {parent}\n' for node, parent in rows)
    write_bytes_atomically(path, text.encode())
