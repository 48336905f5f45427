"""GT′: the ground truth merged with the teacher's confident detections."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor

from ...structures.box_batch import BoxBatch
from ...utils.errors import InputError
from ..adapters import HeadAdapter, HeadOutputs


class PseudoLabelStatus(IntEnum):
    """Whether a teacher's detection is kept, or why it is rejected."""

    KEPT = 0
    LOW_SCORE = 1
    EMPTY = 2
    OVERLAP = 3
    CONFLICT = 4


class GTPrimeResult(NamedTuple):
    """The result of :meth:`GTPrimeAssigner.assign`.

    Attributes:
        boxes: GT′, the ground truth followed by ``candidates``.
        candidates: The teacher's N detections, valid only where kept.
        scores: (N,) their scores.
        statuses: (N,) their :class:`PseudoLabelStatus`.
    """

    boxes: BoxBatch
    candidates: BoxBatch
    scores: Tensor
    statuses: Tensor


@TASK_UTILS.register_module()
@dataclass(eq=False)
class GTPrimeAssigner:
    """Builds GT′ as in section 3.2 of the paper.

    Args:
        score_thr: A pseudo-label's score must exceed this.
        iou_thr: A pseudo-label whose IoU with a ground-truth box exceeds this
            is rejected as a misclassified new object.
        max_per_img: The maximum number of pseudo-labels per image.
        drop_conflicts: Whether to reject those that the head cannot learn
            together with a ground-truth box, as in the same CenterNet cell.
    """

    score_thr: float = 0.2
    iou_thr: float = 0.8
    max_per_img: int = 50
    drop_conflicts: bool = True

    def __post_init__(self) -> None:
        thresholds = self.score_thr, self.iou_thr
        if not all(0 <= x <= 1 for x in thresholds) or self.max_per_img <= 0:
            raise InputError(
                'GTPrimeAssigner needs score_thr and iou_thr in [0, 1] and a '
                f'positive max_per_img, but got {self}.'
            )

    def assign(
        self, adapter: HeadAdapter, teacher: HeadOutputs, truth: BoxBatch
    ) -> GTPrimeResult:
        """Merge the ground truth with the teacher's detections.

        Args:
            adapter: The student's or the teacher's adapter.
            teacher: The teacher's outputs.
            truth: The ground-truth boxes, in input pixels.
        """
        bboxes, labels, scores = adapter.decode(teacher, self.max_per_img)
        batch_size, num_candidates = scores.shape
        images = torch.arange(batch_size, device=scores.device)
        candidates = BoxBatch(
            images[:, None].expand_as(labels).flatten(),
            bboxes.flatten(0, 1),
            labels.flatten(),
            torch.ones_like(labels.flatten(), dtype=torch.bool),
        ).clip(teacher.input_shape)

        def match_any_gt(pairs: Tensor) -> Tensor:
            """Reduce a (num_gt, K) mask to (B * K,), by each box's image."""
            matches = (pairs & truth.valid[:, None]).to(scores)
            counts = torch.zeros_like(scores).index_add_(
                0, truth.images, matches
            )
            return counts.flatten() > 0

        paired_bboxes = candidates.bboxes.view(batch_size, num_candidates, 4)[
            truth.images
        ]
        ious = bbox_overlaps(truth.bboxes[:, None], paired_bboxes)[:, 0]
        # A box of the same class is a duplicate already at a lower IoU.
        thresholds = torch.where(
            truth.labels[:, None] == labels[truth.images],
            min(self.iou_thr, 0.5),
            self.iou_thr,
        )
        reasons = {
            PseudoLabelStatus.CONFLICT: match_any_gt(
                adapter.find_conflicts(teacher, truth.bboxes, paired_bboxes)
            ),
            PseudoLabelStatus.OVERLAP: match_any_gt(ious > thresholds),
            PseudoLabelStatus.EMPTY: ~candidates.valid,
            PseudoLabelStatus.LOW_SCORE: ~(scores.flatten() > self.score_thr),
        }
        if not self.drop_conflicts:
            del reasons[PseudoLabelStatus.CONFLICT]
        statuses = torch.full_like(candidates.labels, PseudoLabelStatus.KEPT)
        for status, mask in reasons.items():  # the last match is kept
            statuses.masked_fill_(mask, status)
        candidates = candidates.where(statuses == PseudoLabelStatus.KEPT)
        return GTPrimeResult(
            truth.join(candidates), candidates, scores.flatten(), statuses
        )
