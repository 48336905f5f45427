"""What the teacher detects in a step's images."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from mmengine.dist import all_reduce
from torch import Tensor

from ...utils.precision import autocast
from .gt_prime_assigner import GTPrimeAssigner, PseudoLabelStatus
from .student_teacher import StudentTeacherPair, forward_neck
from .synthesis import FeatureBatch

NUM_COUNTED_IMAGES = 32
RARE_CLASS_THR = 0.25  # objects per image


class ClassCounts(NamedTuple):
    """Statistics of each of the K old classes, over all ranks.

    Attributes:
        frequency: (K,) its objects per image.
        confusion: (K,) its mean score on a new object.
    """

    frequency: Tensor
    confusion: Tensor


def count_old_classes(
    pair: StudentTeacherPair, batches: Iterable[FeatureBatch]
) -> ClassCounts:
    """Run the teacher of ``pair`` on ``batches`` of its backbone's outputs."""
    teacher, num_old = pair.teacher, len(pair.old_classes)
    # Strict thresholds, so that misclassified new objects do not count.
    assigner = GTPrimeAssigner(score_thr=0.5, iou_thr=0.3)
    counts = torch.zeros(num_old + 1, dtype=torch.long)  # last: images
    confusion = torch.zeros(num_old + 1)  # last: new objects
    for features, metas, boxes, _ in batches:
        with autocast(pair.precision, boxes.bboxes.device):
            feats = forward_neck(teacher.model, features)
            outputs = teacher.adapter.forward(feats, metas)
        merged = assigner.assign(pair.adapter, outputs, boxes).boxes
        labels = merged.labels[merged.valid]
        counts[:-1] += labels.bincount(minlength=num_old)[:num_old].cpu()
        counts[-1] += len(metas)
        new = boxes.where(boxes.labels >= num_old)
        _, candidates, scores, statuses = GTPrimeAssigner(0.1, 0.5).assign(
            pair.adapter, outputs, new
        )
        scores = scores * (statuses == PseudoLabelStatus.OVERLAP)
        confusion.index_add_(0, candidates.labels.cpu(), scores.cpu().float())
        confusion[-1] += new.valid.sum().cpu()
    all_reduce(counts)
    all_reduce(confusion)
    return ClassCounts(
        *(x[:-1] / x[-1].clamp(min=1) for x in (counts, confusion))
    )
