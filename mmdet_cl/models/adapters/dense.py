"""Adapters of mmdet's one-stage heads with a sigmoid per class."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import distance2bbox
from torch import Tensor, nn

from ...structures.box_batch import BoxBatch
from ...utils.errors import InputError
from .base import (
    MASKED_LOGIT,
    MIN_SCORE,
    NEW_CLASS_BIAS,
    ClassRows,
    HeadAdapter,
    HeadOutputs,
    get_unlabelled_class_mask,
    stack_detections,
)


def flatten_levels(levels: Sequence[Tensor]) -> Tensor:
    """Concatenate (B, C, ...) ``levels`` into (B, C, locations)."""
    return torch.cat([x.flatten(2) for x in levels], dim=2)


class DenseHeadAdapter(HeadAdapter):
    """A head with mmdet's usual ``forward``, loss and prediction.

    Its logits are (B, classes, anchors, H, W).

    Attributes:
        classifier: The name of the head's classification layers.
        outputs: The names of ``forward``'s outputs after the class scores.
    """

    classifier: str
    outputs: tuple[str, ...] = ('bbox',)

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.num_anchors = getattr(self.head, 'num_base_priors', 1)
        if self.head.cls_out_channels != self.head.num_classes:
            raise InputError(
                f'{type(self.head).__name__} is supported only with '
                '`loss_cls.use_sigmoid=True`.'
            )

    @staticmethod
    def supports(model_cfg: Mapping) -> bool:
        loss = model_cfg['bbox_head'].get('loss_cls') or {}
        return loss.get('use_sigmoid', True)

    def class_rows(self) -> dict[str, ClassRows]:
        return self.get_layer_rows(
            self.head.get_submodule(self.classifier),
            ClassRows(NEW_CLASS_BIAS, self.num_anchors),
        )

    def get_bbox_units(self, training: bool) -> Sequence[float] | None:
        """Return each level's stride if ``bbox`` is in pixels, else None.

        Pixel values are too large to distil. ``training`` is the head's mode.
        """
        return None

    def forward(
        self, feats: Sequence[Tensor], metas: list[dict]
    ) -> HeadOutputs:
        scores, *maps = (
            [x.float() for x in levels] for levels in self.head(feats)
        )
        regression = dict(zip(self.outputs, maps, strict=True))
        if units := self.get_bbox_units(self.head.training):
            regression['bbox'] = [*map(torch.div, regression['bbox'], units)]
        logits = [
            x.unflatten(1, (self.num_anchors, -1)).transpose(1, 2)
            for x in scores
        ]
        return HeadOutputs(logits, regression, dict(neck=list(feats)), metas)

    def _to_head_format(self, outputs: HeadOutputs, training: bool) -> list:
        """Invert :meth:`forward`, and pad the logits to the head's classes."""
        scores = []
        for logits in outputs.logits:
            if num_missing := self.head.num_classes - logits.size(1):
                padding = (0, 0) * 3 + (0, num_missing)
                logits = nn.functional.pad(logits, padding, value=MASKED_LOGIT)
            scores.append(logits.transpose(1, 2).flatten(1, 2))
        regression = dict(outputs.regression)
        if units := self.get_bbox_units(training):
            regression['bbox'] = [*map(torch.mul, regression['bbox'], units)]
        return [scores, *(regression[name] for name in self.outputs)]

    def loss(
        self,
        outputs: HeadOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        first_class: int = 0,
    ) -> dict[str, Tensor]:
        batch_size = len(outputs.metas)
        if first_class:
            mask = get_unlabelled_class_mask(
                boxes, batch_size, self.head.num_classes, first_class
            )[..., None, None, None]
            logits = [
                x.masked_fill(mask, MASKED_LOGIT) for x in outputs.logits
            ]
            outputs = outputs._replace(logits=logits)
        losses = self.head.loss_by_feat(
            *self._to_head_format(outputs, training=True),
            boxes.to_instances(batch_size),
            outputs.metas,
            ignored.to_instances(batch_size),
        )
        return {
            key: loss if isinstance(loss, Tensor) else torch.stack(loss).sum()
            for key, loss in losses.items()
        }

    def decode(
        self, outputs: HeadOutputs, max_per_img: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        cfg = copy.deepcopy(self.head.test_cfg)
        cfg.update(max_per_img=max_per_img, score_thr=MIN_SCORE)
        results = self.head.predict_by_feat(
            *self._to_head_format(outputs, training=False),
            batch_img_metas=outputs.metas,
            cfg=cfg,
        )
        return stack_detections(results, max_per_img)


@TASK_UTILS.register_module()
class RetinaHeadAdapter(DenseHeadAdapter):
    """RetinaNet."""

    classifier = 'retina_cls'


@TASK_UTILS.register_module()
class ATSSHeadAdapter(DenseHeadAdapter):
    """ATSS."""

    classifier = 'atss_cls'
    outputs = ('bbox', 'centerness')


@TASK_UTILS.register_module()
class FCOSHeadAdapter(DenseHeadAdapter):
    """FCOS."""

    classifier = 'conv_cls'
    outputs = ('bbox', 'centerness')

    def get_bbox_units(self, training: bool) -> Sequence[float] | None:
        in_cells = self.head.norm_on_bbox and training
        return None if in_cells else self.head.strides


@TASK_UTILS.register_module(
    name=['RTMDetHeadAdapter', 'RTMDetSepBNHeadAdapter']
)
class RTMDetHeadAdapter(DenseHeadAdapter):
    """RTMDet."""

    classifier = 'rtm_cls'

    def get_bbox_units(self, training: bool) -> Sequence[float] | None:
        return [stride for stride, _ in self.head.prior_generator.strides]


@TASK_UTILS.register_module()
class GFLHeadAdapter(DenseHeadAdapter):
    """GFL. Its ``bbox`` holds logits over the bins of each of four sides."""

    classifier = 'gfl_cls'

    def decode_all_boxes(self, outputs: HeadOutputs) -> Tensor:
        """Decode ``outputs`` to (B, locations, 4) boxes in input pixels."""
        levels, priors = outputs.regression['bbox'], self.head.prior_generator
        anchors = priors.grid_priors(
            [x.shape[2:] for x in levels], device=levels[0].device
        )
        boxes = []
        for x, anchor, (stride, _) in zip(levels, anchors, priors.strides):
            centers = self.head.anchor_center(anchor)
            distances = stride * self.head.integral(x.permute(0, 2, 3, 1))
            boxes.append(distance2bbox(centers, distances.view(len(x), -1, 4)))
        return torch.cat(boxes, dim=1)


def _mask_negatives(mask: Tensor, module: nn.Module, args: tuple) -> tuple:
    logits, targets = args
    return logits.masked_fill(mask & (targets == 0), MASKED_LOGIT), targets


@TASK_UTILS.register_module()
class YOLOXHeadAdapter(DenseHeadAdapter):
    """YOLOX. Only ``objectness`` separates objects from background."""

    classifier = 'multi_level_conv_cls'
    outputs = ('bbox', 'objectness')
    classifies_objects_only = True

    def get_scores(self, outputs: HeadOutputs) -> list[Tensor]:
        return [
            logits.sigmoid() * objectness[:, None].sigmoid()
            for logits, objectness in zip(
                outputs.logits, outputs.regression['objectness']
            )
        ]

    def loss(
        self,
        outputs: HeadOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        first_class: int = 0,
    ) -> dict[str, Tensor]:
        if not first_class:
            return super().loss(outputs, boxes, ignored)
        # Objectness is shared, so old-class detections must not be negatives.
        with torch.no_grad():
            scores, labels = flatten_levels(self.get_scores(outputs)).max(
                dim=1
            )
        is_old = ((scores > MIN_SCORE) & (labels < first_class)).view(-1, 1)
        with self.head.loss_obj.register_forward_pre_hook(
            partial(_mask_negatives, is_old)
        ):
            return super().loss(outputs, boxes, ignored, first_class)
