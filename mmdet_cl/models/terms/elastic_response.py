"""ERD: elastic response distillation (Feng et al., 2022)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor
from torchvision.ops import batched_nms

from ...utils.errors import InputError
from ..adapters import GFLHeadAdapter, flatten_levels
from .inputs import TermInputs
from .term import Term


@MODELS.register_module()
@dataclass(eq=False)
class ElasticResponseTerm(Term):
    """The squared error of old logits and a box loss, at selected locations.

    GFL's boxes are distilled as distributions. Other heads get an L1 loss at
    the locations selected for the logits. Both losses are means over images.

    Args:
        alpha: A location is selected if the teacher's response exceeds the
            image's mean by this many standard deviations.
        temperature: The softmax temperature of GFL's distributions.
        iou_thr: The NMS threshold for GFL's selected boxes.
    """

    alpha: float = 2.0
    temperature: float = 10.0
    iou_thr: float = 0.005

    def _select_high_responses(self, responses: Tensor) -> Tensor:
        std, mean = torch.std_mean(responses, dim=1, keepdim=True)
        return responses > mean + self.alpha * std

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        adapter, num_old = inputs.adapter, len(inputs.old_classes)
        if adapter.softmax:
            raise InputError('ERD needs a dense head. For an R-CNN, use mma.')
        logits = flatten_levels(
            [x[:, :num_old] for x in inputs.student.logits]
        )
        targets = flatten_levels(inputs.teacher.logits)
        scores = flatten_levels(adapter.get_scores(inputs.teacher)).amax(dim=1)
        mask = self._select_high_responses(scores)
        errors = (logits - targets).square().mean(dim=1)
        per_image = (errors * mask).sum(1) / mask.sum(1).clamp(min=1)
        if isinstance(adapter, GFLHeadAdapter):
            boxes = adapter.decode_all_boxes(inputs.teacher)
            box_loss = self._compute_kl_loss(inputs, boxes, logits, targets)
        else:
            box_loss = self._compute_l1_loss(inputs, scores * mask)
        return dict(loss_logits=per_image.mean(), loss_boxes=box_loss.mean())

    def _compute_kl_loss(
        self,
        inputs: TermInputs,
        boxes: Tensor,
        logits: Tensor,
        targets: Tensor,
    ) -> Tensor:
        """Distil GFL's bins; ``boxes`` and ``targets`` are the teacher's."""
        student = flatten_levels(inputs.student.regression['bbox'])
        teacher = flatten_levels(inputs.teacher.regression['bbox'])
        mask = self._select_high_responses(teacher.amax(dim=1))
        images, locations = mask.nonzero().T
        scores, labels = targets[images, :, locations].max(dim=1)
        keep = batched_nms(
            # It separates groups by offsets, so coordinates must be >= 0.
            boxes[images, locations] - boxes.min(),
            scores,
            images * targets.size(1) + labels,
            self.iou_thr,
        )
        index = (images[keep], slice(None), locations[keep])
        log_q, log_p = (
            (x[index].unflatten(1, (4, -1)) / self.temperature).log_softmax(2)
            for x in (student, teacher)
        )
        divergence = F.kl_div(log_q, log_p, reduction='none', log_target=True)
        weights = logits[index].detach().sigmoid().amax(dim=1)
        total = (weights * divergence.mean(dim=(1, 2))).sum()
        return 0.25 * self.temperature**2 * total / len(student)

    @staticmethod
    def _compute_l1_loss(inputs: TermInputs, weights: Tensor) -> Tensor:
        errors = []
        for level, logits in enumerate(inputs.teacher.logits):
            num_anchors = logits.size(2) if logits.dim() == 5 else 1
            differences = [  # each (B, channels per anchor, anchors, ...)
                (student[level] - inputs.teacher.regression[name][level])
                .unflatten(1, (num_anchors, -1))
                .transpose(1, 2)
                for name, student in inputs.student.regression.items()
            ]
            errors.append(torch.cat(differences, dim=1).abs())
        total = (flatten_levels(errors).mean(dim=1) * weights).sum(dim=1)
        return total / weights.sum(dim=1).clamp(min=1e-6)
