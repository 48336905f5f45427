"""Distillation weighted by the teacher's confidence."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor

from ..adapters import flatten_levels
from .gt_prime_assigner import GTPrimeAssigner, PseudoLabelStatus
from .inputs import TermInputs
from .missing_annotations import RPNDistillationTerm, UnbiasedDistillationTerm
from .rejection import find_overlaps
from .term import Term

# Tuned on the `tune` set of voc07-small 15+5.
_SCORE_WEIGHT, _LOGIT_WEIGHT = 8.0, 0.3
_SCORE_CAP = 0.1  # the maximum target inside a teacher's false positive


def _sum_cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    # F.binary_cross_entropy would abort a diverged run with an assertion.
    log_pos, log_neg = (x.clamp(min=1e-12).log() for x in (scores, 1 - scores))
    return -torch.lerp(log_neg, log_pos, targets).sum()


def _compute_regression_loss(
    inputs: TermInputs, name: str, scores: list[Tensor]
) -> Tensor:
    """Compute the score-weighted L1 error of ``name``, in teacher stds."""
    levels = inputs.teacher.regression[name]
    max_scores = [  # over classes and anchors
        level.reshape(len(x), -1, *x.shape[2:]).amax(dim=1).flatten(1)
        for level, x in zip(scores, levels)
    ]
    weights = torch.cat(max_scores, dim=1).square()
    targets = flatten_levels(levels)
    predictions = flatten_levels(inputs.student.regression[name])
    errors = (predictions - targets).abs().mean(dim=1)
    # The bound decays: new shapes are learned early, old ones restored late.
    remaining = 1 - inputs.iteration / inputs.max_iters
    min_std = inputs.adapter.get_min_std(name) * remaining
    scale = weights.sum() * targets.std().clamp(min=min_std)
    return (weights * errors).sum() / scale.clamp(min=1e-6)


def _cap_false_positives(
    inputs: TermInputs, scores: list[Tensor], always: bool = False
) -> list[Tensor]:
    """Cap an old class's ``scores`` inside new objects misclassified as it.

    Unless ``always``, a class without an object in the batch is not capped,
    since its false positives are then its only training signal.
    """
    adapter, teacher, truth = inputs.adapter, inputs.teacher, inputs.truth
    num_old, batch_size = len(inputs.old_classes), len(scores[0])
    is_new = truth.valid.new_zeros(num_old + len(inputs.new_classes))
    is_new[adapter.get_disjoint_class_indices(num_old)] = True
    assigner = GTPrimeAssigner(_SCORE_CAP, 0.6, drop_conflicts=False)
    _, candidates, box_scores, statuses = assigner.assign(
        adapter, teacher, truth.where(is_new[truth.labels])
    )
    one_hot = F.one_hot(candidates.labels, num_old).bool()
    present = one_hot & (candidates.valid & (box_scores > 0.5))[:, None]
    is_false = one_hot & (statuses == PseudoLabelStatus.OVERLAP)[:, None]
    capped = (is_false & (present.any(dim=0) | always)).view(
        batch_size, -1, num_old
    )
    bboxes = candidates.bboxes.view(batch_size, -1, 4)

    def cap_level(level: Tensor) -> Tensor:
        height, width = level.shape[-2:]
        rows, columns = find_overlaps(
            bboxes, teacher.input_shape, (height, width)
        )
        rows = capped[..., None] * rows[:, :, None]
        mask = torch.einsum('bkch,bkw->bchw', rows, columns) > 0
        level = level.reshape(batch_size, num_old, -1, height, width)
        return level.where(~mask[:, :, None], level.clamp(max=_SCORE_CAP))

    return [cap_level(level).view(level.shape) for level in scores]


@MODELS.register_module()
@dataclass(eq=False)
class SoftDistillationTerm(Term):
    """The teacher's scores as soft targets, with no threshold.

    The divergence is normalized by the sum of the scores, and each regression
    error by the output's std, so one weight suits heads of any size and unit.
    A softmax head is distilled as in MMA.

    Args:
        correct: Whether to cap old-class targets inside labelled new objects,
            which would otherwise be detected twice. Requires ``has_maps``.
            ``'always'`` suits data that has real objects of the old classes.
    """

    correct: bool | Literal['always'] = True

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        adapter, student, teacher = inputs[:3]
        if adapter.softmax:
            rpn = RPNDistillationTerm().compute(inputs)
            return dict(
                UnbiasedDistillationTerm().compute(inputs),
                loss_rpn=rpn['loss_objectness'] + rpn['loss_bbox'],
            )
        num_old, scores = len(inputs.old_classes), adapter.get_scores(teacher)
        if self.correct and adapter.has_maps:
            scores = _cap_false_positives(
                inputs, scores, self.correct == 'always'
            )
        targets = flatten_levels(scores)
        predictions = flatten_levels(adapter.get_scores(student))[:, :num_old]
        entropy = _sum_cross_entropy(targets, targets)
        divergence = _sum_cross_entropy(predictions, targets) - entropy
        # Preserves the ranking of low scores, which have little divergence.
        logit_error = F.l1_loss(
            flatten_levels(student.logits)[:, :num_old],
            flatten_levels(teacher.logits),
        )
        normalizer = targets.sum().clamp(min=1)
        losses = dict(
            loss_scores=_SCORE_WEIGHT * divergence / normalizer,
            loss_logits=_LOGIT_WEIGHT * logit_error,
        )
        return losses | {
            f'loss_{name}': _compute_regression_loss(inputs, name, scores)
            for name in student.regression
        }
