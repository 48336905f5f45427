"""Sampling of the images on which a student disagrees with its teacher."""

import math
from collections.abc import Iterator, Sized

import torch
from mmdet.registry import DATA_SAMPLERS
from mmengine.dist import get_dist_info
from torch.utils.data import Sampler

# So that an image without disagreement is still drawn at times.
_MIN_WEIGHT = 0.05


@DATA_SAMPLERS.register_module()
class DisagreementSampler(Sampler):
    """Draws labelled images uniformly, and the others by ``disagreement``.

    Args:
        dataset: Its first ``num_labelled`` images are the labelled ones.
        num_labelled: The number of those.
        epoch_size: The number of draws in an epoch, over all processes.
        labelled_share: The fraction of them that are labelled.
        seed: The same in all processes.

    Attributes:
        disagreement: (N,) from 0 to 1 for each image. Keep it the same in all
            processes.
    """

    def __init__(
        self,
        dataset: Sized,
        num_labelled: int,
        epoch_size: int,
        labelled_share: float,
        seed: int | None = None,
    ) -> None:
        self.num_labelled = num_labelled
        self.epoch_size = epoch_size
        self.labelled_share = labelled_share if num_labelled else 0
        self.seed = seed or 0
        self.epoch = 0
        self.disagreement = torch.zeros(len(dataset))

    def set_epoch(self, epoch: int) -> None:
        """Make the next draws those of ``epoch``."""
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.epoch_size / get_dist_info()[1])

    def __iter__(self) -> Iterator[int]:
        rank, world_size = get_dist_info()
        generator = torch.Generator().manual_seed(self.seed + self.epoch)

        def draw(weights: torch.Tensor, count: int) -> torch.Tensor:
            """Repeat each index in proportion, and round at random."""
            ends = weights.double().cumsum(0) / weights.double().sum() * count
            points = torch.arange(count) + torch.rand((), generator=generator)
            return torch.searchsorted(ends, points).clamp(max=len(weights) - 1)

        total = len(self) * world_size
        count = round(self.labelled_share * total)
        weights = self.disagreement[self.num_labelled :] + _MIN_WEIGHT
        labelled = draw(torch.ones(self.num_labelled), count)
        others = draw(weights, total - count) + self.num_labelled
        # Evenly interleaved, so that every batch has objects to learn from.
        positions = torch.cat(
            [
                (torch.randperm(len(x), generator=generator) + 0.5) / len(x)
                for x in (labelled, others)
            ]
        )
        indices = torch.cat([labelled, others])[positions.argsort()]
        return iter(indices.view(world_size, -1)[rank].tolist())
