"""MMA's distillation for two-stage detectors (Cermelli et al., 2022)."""

import numpy as np
import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor

from ...utils.errors import InputError
from ..adapters import HeadOutputs
from .inputs import TermInputs
from .term import Term


def _get_teacher_outputs(inputs: TermInputs) -> HeadOutputs:
    if not inputs.adapter.softmax:
        raise InputError('MMA needs an R-CNN. For a dense head, use erd.')
    return inputs.teacher


def _average(values: Tensor) -> Tensor:
    """Return the mean of ``values``, or 0 if there are no proposals."""
    return values.sum() / max(values.numel(), 1)


@MODELS.register_module()
class UnbiasedDistillationTerm(Term):
    """Cross-entropy with the teacher's softmax, and its deltas' squared error.

    The teacher's background corresponds to the student's background plus new
    classes. Both losses are means over the stages. As in the authors' code,
    their weight is 1 for up to two new classes, 0.5 for five and 0.1 for ten.
    """

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        student, teacher = inputs.student, _get_teacher_outputs(inputs)
        num_old, entropies = len(inputs.old_classes), []
        for logits, teacher_logits in zip(student.logits, teacher.logits):
            # Logits are relative to the background logit, which is thus 0.
            old, other = F.pad(logits, (0, 1)).tensor_split([num_old], dim=1)
            merged = torch.cat([old, other.logsumexp(1, keepdim=True)], dim=1)
            targets = F.pad(teacher_logits, (0, 1)).softmax(dim=1)
            entropies.append(_average(-targets * merged.log_softmax(dim=1)))
        deltas = zip(student.regression['bbox'], teacher.regression['bbox'])
        errors = [4 * _average((x - y).square()) for x, y in deltas]
        scale = np.interp(len(inputs.new_classes), (2, 5, 10), (1, 0.5, 0.1))
        return dict(
            loss_scores=scale * torch.stack(entropies).mean(),
            loss_bbox=scale * torch.stack(errors).mean(),
        )


@MODELS.register_module()
class RPNDistillationTerm(Term):
    """RPN distillation at anchors where the teacher's objectness is higher.

    Both losses are means over anchors, then over levels.
    """

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        student = inputs.student.regression
        teacher = _get_teacher_outputs(inputs).regression
        objectness, deltas = [], []
        for level, logits in enumerate(teacher['rpn_cls']):
            margin = logits - student['rpn_cls'][level]
            errors = teacher['rpn_bbox'][level] - student['rpn_bbox'][level]
            errors = errors.unflatten(1, (-1, 4)).square().sum(dim=2)
            objectness.append(margin.relu().square().mean())
            deltas.append((errors * (margin > 0.1)).mean())
        return dict(
            loss_objectness=torch.stack(objectness).mean(),
            loss_bbox=torch.stack(deltas).mean(),
        )
