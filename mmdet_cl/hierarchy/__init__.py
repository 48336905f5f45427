"""Class hierarchies. Needs no torch."""

from .tree import WordTree
from .tree_files import read_tree, write_tree

__all__ = ['WordTree', 'read_tree', 'write_tree']
