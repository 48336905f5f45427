"""YOLO9000's probabilities over a tree, for all groups at once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TreeSoftmax(nn.Module):
    """A softmax among each node's siblings, multiplied along its path.

    It takes (M, nodes) logits. For a flat tree it is the ordinary softmax.

    Args:
        parents: The index of each node's parent, or -1, in any order.
    """

    groups: Tensor  # each node's sibling group; the root group is 0
    inner_nodes: Tensor  # the parent of each other group
    jumps: Tensor  # from each group to those 1, 2, 4, ... levels above it

    def __init__(self, parents: Sequence[int]) -> None:
        super().__init__()
        self.parents = list(parents)
        unique, groups = torch.tensor(parents).unique(return_inverse=True)
        inner_nodes, self.num_groups = unique[1:], len(unique)
        # Pointer jumping. Past the root is a sentinel group, a fixed point.
        jumps = [F.pad(groups[inner_nodes], (1, 1), value=self.num_groups)]
        while (jumps[-1] < self.num_groups).any():
            jumps.append(jumps[-1][jumps[-1]])
        self.register_buffer('groups', groups, persistent=False)
        self.register_buffer('inner_nodes', inner_nodes, persistent=False)
        self.register_buffer('jumps', torch.stack(jumps)[:-1], False)

    def forward(self, logits: Tensor) -> Tensor:
        """Return the (M, nodes) log of each node's absolute probability."""
        if self.num_groups == 1:
            return logits.log_softmax(dim=1)
        shifted = self._subtract_max(logits)
        sums = shifted.new_zeros(self.num_groups, len(logits))
        sums.index_add_(0, self.groups, shifted.exp())
        return self._sum_paths(shifted, -sums.log()).T

    def predict_nodes(self, logits: Tensor, threshold: float) -> Tensor:
        """Return the (M,) nodes that a greedy descent of ``logits`` reaches.

        Below the first level, it stops at a probability up to ``threshold``.
        """
        on_path = self._sum_paths(self._subtract_max(logits)) == 0
        depths = self._sum_paths(logits.new_ones(len(self.groups), 1))
        confident = (self(logits).T.exp() > threshold) | (depths == 1)
        return (depths * (confident & on_path)).argmax(dim=0)

    def _subtract_max(self, logits: Tensor) -> Tensor:
        """Return (nodes, M) logits, minus the maximum of each one's group."""
        # Contiguous rows are fast to gather.
        rows = logits.T.clone(memory_format=torch.contiguous_format)
        index = self.groups[:, None].expand_as(rows)
        maxima = rows.new_empty(self.num_groups, len(logits)).scatter_reduce_(
            0, index, rows.detach(), 'amax', include_self=False
        )
        return rows.sub_(maxima.index_select(0, self.groups))

    def _sum_paths(self, rows: Tensor, bias: Tensor | int = 0) -> Tensor:
        """Sum (nodes, M) ``rows`` plus (groups, M) ``bias`` along paths."""
        zeros = torch.zeros_like(rows[:1])
        sums = (
            torch.cat([zeros, rows.index_select(0, self.inner_nodes)]) + bias
        )
        sums = torch.cat([sums, zeros])
        for jump in self.jumps:
            sums = sums + sums.index_select(0, jump)
        return sums.index_select(0, self.groups).add_(rows)
