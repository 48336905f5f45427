"""The adapter of any detector that has no dedicated one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample, SampleList
from mmdet.structures.bbox import bbox_overlaps
from mmdet.structures.mask import BitmapMasks, mask2bbox
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import nms

from ...structures.box_batch import BoxBatch
from ...utils.config_dicts import get_type_name
from ...utils.errors import InputError
from ..detector_config import set_num_classes
from ..instances import add_semantic_target
from .base import (
    MIN_SCORE,
    ClassRows,
    HeadAdapter,
    HeadOutputs,
    stack_detections,
)
from .class_layout import infer_class_rows, predict_unscaled, verify_class_rows

# Boxes that overlap this much are one object.
_SAME_OBJECT_IOU = 0.95


class _Context(NamedTuple):
    images: Tensor
    samples: SampleList
    detections: list[InstanceData] | None


def _resize_canvas(mask: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Crop or pad the (H, W) ``mask`` to ``shape``, at its bottom right."""
    mask = mask[: shape[0], : shape[1]]
    return np.pad(mask, [(0, n - m) for n, m in zip(shape, mask.shape)])


def _find_masks(
    targets: InstanceData, sources: list[InstanceData], shape: Sequence[int]
) -> BitmapMasks:
    """Return a mask of ``shape`` for each of ``targets``.

    It is that of the same object in the first of ``sources`` that has one,
    and otherwise fills the box.
    """
    masks = np.zeros((len(targets), *shape), dtype=np.uint8)
    pending = set(range(len(targets)))
    for source in sources:
        if 'masks' not in source or not len(source):
            continue
        ious = bbox_overlaps(targets.bboxes, source.bboxes.float())
        ious *= targets.labels[:, None] == source.labels
        for index, (iou, match) in enumerate(zip(*ious.max(dim=1))):
            if index in pending and iou >= _SAME_OBJECT_IOU:
                mask = source.masks[int(match)]
                is_tensor = isinstance(mask, Tensor)
                mask = (
                    mask.cpu().numpy() if is_tensor else mask.to_ndarray()[0]
                )
                masks[index] = _resize_canvas(mask, shape)
                pending.remove(index)
    for index in pending:
        x1, y1, x2, y2 = (
            targets.bboxes[index].clamp(min=0).round().int().tolist()
        )
        masks[index, y1 : max(y2, y1 + 1), x1 : max(x2, x1 + 1)] = 1
    return BitmapMasks(masks, *shape)


class GenericAdapter(HeadAdapter):
    """Any box or instance detector, through its own ``loss`` and ``predict``.

    Its outputs hold no logits, so only terms on labels can use it.

    Args:
        model: The detector.
        model_cfg: Its config, which :meth:`class_rows` needs.
    """

    has_logits = False
    has_maps = False

    def __init__(self, model: Any, model_cfg: dict | None = None) -> None:
        self.model = model
        self.model_cfg = model_cfg
        self.has_masks = getattr(model, 'with_mask', False) or any(
            hasattr(x, 'loss_mask') for x in model.modules()
        )

    @staticmethod
    def set_num_classes(model_cfg: dict, num_classes: int) -> None:
        name = get_type_name(model_cfg)
        if model_cfg.get('roi_head') and not model_cfg.get('rpn_head'):
            raise InputError(
                f'{name} is not supported: it has no `rpn_head`, so it needs '
                'proposals from a file.'
            )
        if any(key.startswith('teacher_') for key in model_cfg):
            raise InputError(
                f'{name} is not supported: its loss needs a teacher that has '
                'the new classes. Use the config of its student alone.'
            )
        set_num_classes(model_cfg, num_classes)

    @cached_property
    def _class_rows(self) -> dict[str, ClassRows]:
        if self.model_cfg is None:
            raise RuntimeError('Call `build_adapter` with `model_cfg`.')
        return infer_class_rows(self.model, self.model_cfg)

    def class_rows(self) -> dict[str, ClassRows]:
        return self._class_rows

    def verify_class_rows(self) -> None:
        verify_class_rows(self.model, self.model_cfg or {}, self.class_rows())

    def forward(
        self, feats: Sequence[Tensor], metas: list[dict]
    ) -> HeadOutputs:
        raise InputError(
            f"This needs the logits of {type(self.model).__name__}'s head, "
            'which has no dedicated adapter.'
        )

    @torch.no_grad()
    def predict_batch(
        self, images: Tensor, samples: SampleList
    ) -> HeadOutputs:
        """Detect objects in preprocessed ``images``, for :meth:`decode`."""
        metas = [sample.metainfo for sample in samples]
        detections = []
        for result in predict_unscaled(self.model, images, metas):
            result = result[result.scores >= MIN_SCORE]
            if 'masks' in result and not result.bboxes.any():  # SOLO
                result.bboxes = mask2bbox(result.masks.bool())
            limits = result.bboxes.new_tensor(images.shape[:1:-1] * 2)
            result.bboxes = result.bboxes.clamp(min=0).minimum(limits).float()
            result.scores = result.scores.float()
            result.labels = result.labels.long()
            # One label for each box, or it would be a target more than once.
            keep = nms(result.bboxes, result.scores, _SAME_OBJECT_IOU)
            detections.append(result[keep])
        context = _Context(images, samples, detections)
        return HeadOutputs([], {}, {}, metas, context)

    def defer_batch(
        self, images: Tensor, samples: SampleList, teacher: HeadOutputs | None
    ) -> HeadOutputs:
        """Return the ``outputs`` of :meth:`loss`, which runs the network.

        Args:
            images: (B, 3, H, W) preprocessed inputs.
            samples: Their labels, with any masks.
            teacher: The result of :meth:`predict_batch`, for its masks.
        """
        detections = teacher.context.detections if teacher else None
        metas = [sample.metainfo for sample in samples]
        context = _Context(images, samples, detections)
        return HeadOutputs([], {}, {}, metas, context)

    def loss(
        self,
        outputs: HeadOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        first_class: int = 0,
    ) -> dict[str, Tensor]:
        if first_class:
            raise ValueError('GenericAdapter supports only first_class=0.')
        images, samples, detections = outputs.context
        targets = map(
            self._build_target,
            samples,
            boxes.to_instances(len(samples)),
            ignored.to_instances(len(samples)),
            detections or [InstanceData()] * len(samples),
        )
        # Reduced as mmengine's `parse_losses` does.
        return {
            key: value.mean()
            if isinstance(value, Tensor)
            else torch.stack([x.mean() for x in value]).sum()
            for key, value in self.model.loss(images, list(targets)).items()
        }

    def _build_target(
        self,
        sample: DetDataSample,
        instances: InstanceData,
        ignored: InstanceData,
        detections: InstanceData,
    ) -> DetDataSample:
        truth = sample.gt_instances
        if self.has_masks:
            shape = sample.pad_shape[:2]
            if 'masks' in truth:
                shape = truth.masks.height, truth.masks.width
            instances.masks = _find_masks(
                instances, [truth, detections], shape
            )
        for key in set(truth.keys()) - {'masks', *instances.keys()}:
            if len(truth):  # such as BoxInst's color similarities
                ious = bbox_overlaps(instances.bboxes, truth.bboxes)
                instances[key] = truth[key][ious.argmax(dim=1)]
        target = sample.new()
        target.gt_instances, target.ignored_instances = instances, ignored
        add_semantic_target(self.model, target)
        return target

    def decode(
        self, outputs: HeadOutputs, max_per_img: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        return stack_detections(outputs.context.detections, max_per_img)
