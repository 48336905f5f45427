"""The boxes of a whole batch."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from torch import Tensor


class BoxBatch(NamedTuple):
    """N boxes from any number of images, in flat tensors.

    Boxes are masked by ``valid`` and never removed, since a
    shape that depends on values would force a GPU synchronization.

    Attributes:
        images: (N,) index of each box's image in the batch.
        bboxes: (N, 4) as (x1, y1, x2, y2), in pixels of the network's input.
        labels: (N,) class index.
        valid: (N,) mask of the boxes in use.
    """

    images: Tensor
    bboxes: Tensor
    labels: Tensor
    valid: Tensor

    @classmethod
    def from_instances(cls, batch: Sequence[InstanceData]) -> Self:
        """Concatenate the per-image ``bboxes`` and ``labels`` of ``batch``."""
        labels = torch.cat([instances.labels for instances in batch])
        counts = torch.tensor([len(instances) for instances in batch])
        images = torch.repeat_interleave(counts)
        return cls(
            images.to(labels.device, non_blocking=True),
            torch.cat([instances.bboxes for instances in batch]).float(),
            labels,
            torch.ones_like(labels, dtype=torch.bool),
        )

    @classmethod
    def from_samples(cls, samples: SampleList) -> tuple[Self, Self]:
        """Return the ground-truth and ignored boxes of ``samples``."""
        return cls.from_gt_instances(
            [sample.gt_instances for sample in samples],
            [sample.get('ignored_instances') for sample in samples],
        )

    @classmethod
    def from_gt_instances(
        cls,
        gt_instances: Sequence[InstanceData],
        ignored: Sequence[InstanceData | None] | None,
    ) -> tuple[Self, Self]:
        """Batch ``gt_instances`` and ``ignored``, as in ``loss_by_feat``."""
        pairs = zip(gt_instances, ignored or [None] * len(gt_instances))
        others = [instances or gt[:0] for gt, instances in pairs]
        return cls.from_instances(gt_instances), cls.from_instances(others)

    def to_instances(self, num_images: int) -> list[InstanceData]:
        """Return the valid boxes of each of ``num_images`` images."""
        masks = (self.valid & (self.images == i) for i in range(num_images))
        return [
            InstanceData(bboxes=self.bboxes[mask], labels=self.labels[mask])
            for mask in masks
        ]

    def where(self, mask: Tensor) -> Self:
        """Invalidate the boxes for which the (N,) ``mask`` is false."""
        return self._replace(valid=self.valid & mask)

    def join(self, other: Self) -> 'BoxBatch':
        """Return these boxes concatenated with ``other``."""
        return BoxBatch(*(torch.cat(pair) for pair in zip(self, other)))

    def clip(self, shape: Sequence[int]) -> Self:
        """Clip to ``shape``, (height, width), and invalidate empty boxes."""
        xs = self.bboxes[:, 0::2].clamp(0, shape[1])
        ys = self.bboxes[:, 1::2].clamp(0, shape[0])
        bboxes = torch.stack([xs, ys], dim=2).flatten(1)
        has_area = (bboxes[:, 2:] > bboxes[:, :2]).all(dim=1)
        return self._replace(bboxes=bboxes).where(has_area)
