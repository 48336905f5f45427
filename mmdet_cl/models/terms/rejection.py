"""Old objects as negatives of the new classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor

from ...structures.box_batch import BoxBatch
from ..adapters import flatten_levels
from .inputs import TermInputs
from .term import Term

_PEAK_WEIGHT = 0.5


def find_overlaps(
    bboxes: Tensor, input_shape: Sequence[int], grid_shape: Sequence[int]
) -> list[Tensor]:
    """Return whether each box overlaps each row, and each column, as floats.

    Args:
        bboxes: (..., 4) in input pixels.
        input_shape: (height, width) of the network's input.
        grid_shape: (H, W) of a map. The results are (..., H) and (..., W).
    """
    overlaps = []
    for axis, size, count in zip((1, 0), input_shape, grid_shape):
        stride = size / count
        starts = stride * torch.arange(count, device=bboxes.device)
        low, high = bboxes[..., axis, None], bboxes[..., axis + 2, None]
        overlaps.append(((low < starts + stride) & (starts < high)).float())
    return overlaps


def find_covered_cells(
    boxes: BoxBatch, levels: list[Tensor], input_shape: tuple[int, int]
) -> Tensor:
    """Return the (B, locations) mask of the cells that ``boxes`` overlap.

    Args:
        boxes: In input pixels.
        levels: (B, C, ..., H, W) maps, as :func:`flatten_levels` takes them.
        input_shape: (height, width) of the network's input.
    """
    in_image = F.one_hot(boxes.images, len(levels[0])) * boxes.valid[:, None]
    masks = []
    for level in levels:
        rows, columns = find_overlaps(
            boxes.bboxes, input_shape, level.shape[-2:]
        )
        counts = torch.einsum('nb,nh,nw->bhw', in_image.float(), rows, columns)
        num_anchors = level[0, 0].numel() // counts[0].numel()
        masks.append((counts > 0).flatten(1).repeat(1, num_anchors))
    return torch.cat(masks, dim=1)


def compute_rejection_loss(inputs: TermInputs, weights: Tensor) -> Tensor:
    """Return the new classes' cross-entropy as negatives, by ``weights``.

    Args:
        inputs: The batch.
        weights: (B, locations) the teacher's confidence in an old object.
    """
    indices = inputs.adapter.get_disjoint_class_indices(
        len(inputs.old_classes)
    )
    logits = flatten_levels([x[:, indices] for x in inputs.student.logits])
    losses = F.softplus(logits).sum(dim=1) * weights
    return losses.sum() / weights.sum().clamp(min=1)


def _get_new_boxes(inputs: TermInputs) -> BoxBatch:
    boxes = inputs.truth.join(inputs.ignored)
    return boxes.where(boxes.labels >= len(inputs.old_classes))


@MODELS.register_module()
@dataclass(eq=False)
class RejectionTerm(Term):
    """The teacher's objects, outside labelled boxes, are not of a new class.

    A detection loss says too little of that: most of its negatives are easy,
    and YOLOX's classifies labelled objects only. ``loss_peak`` is on each
    image's highest false score, which is what lowers AP.

    Attributes:
        disagreement: By image path, the latest largest error of a score.
    """

    disagreement: dict[str, Tensor] = field(default_factory=dict, init=False)

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        adapter, student, teacher = inputs[:3]
        num_old = len(inputs.old_classes)
        is_outside = ~find_covered_cells(
            _get_new_boxes(inputs), student.logits, student.input_shape
        )
        targets = flatten_levels(adapter.get_scores(teacher))
        weights = targets.amax(dim=1) * is_outside
        scores = (
            flatten_levels(adapter.get_scores(student)) * is_outside[:, None]
        )
        indices = adapter.get_disjoint_class_indices(num_old)
        peaks = scores[:, indices].flatten(1)
        # With no new class, an image's peak is 0.
        peaks = F.pad(peaks, (0, 1)).amax(dim=1)
        with torch.no_grad():
            errors = scores[:, :num_old] - targets * is_outside[:, None]
            errors = errors.abs().flatten(1).amax(dim=1).maximum(peaks)
        paths = (meta.get('img_path') for meta in student.metas)
        self.disagreement.update({k: x for k, x in zip(paths, errors) if k})
        return dict(
            loss_classes=compute_rejection_loss(inputs, weights),
            loss_peak=-_PEAK_WEIGHT * (1 - peaks).clamp(min=1e-4).log().mean(),
        )


@MODELS.register_module()
class BackgroundFeatureTerm(Term):
    """Distils the neck's output outside the new objects.

    Scores hold only the classes in an image. Features hold the others too.
    """

    def compute(self, inputs: TermInputs) -> dict[str, Tensor]:
        boxes = _get_new_boxes(inputs)
        losses = []
        for student, teacher in zip(
            inputs.student.features['neck'], inputs.teacher.features['neck']
        ):
            student, teacher = student.float(), teacher.float()
            is_outside = ~find_covered_cells(
                boxes, [student], inputs.student.input_shape
            )
            errors = (student - teacher).square().mean(dim=1).flatten(1)
            scale = is_outside.sum() * teacher.var()
            losses.append((errors * is_outside).sum() / scale.clamp(min=1e-6))
        return dict(loss_neck=torch.stack(losses).mean())
