"""The adapter of Faster R-CNN and Cascade R-CNN."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...structures.box_batch import BoxBatch
from ...utils.config_dicts import get_type_name
from ...utils.precision import autocast
from ..roi_heads import ReservedShared2FCBBoxHead
from .base import (
    MASKED_LOGIT,
    MIN_SCORE,
    NEW_CLASS_BIAS,
    ClassRows,
    HeadAdapter,
    HeadOutputs,
    build_data_samples,
    stack_detections,
)

_RESERVED_HEAD = ReservedShared2FCBBoxHead.__name__
_RESERVABLE_HEADS = ('Shared2FCBBoxHead', _RESERVED_HEAD)
_OTHER_HEADS = ('Shared4Conv1FCBBoxHead', 'ConvFCBBoxHead', 'BBoxHead')
# As in ILOD and MMA: distil on 64 RoIs of the teacher's top 128 proposals.
_NUM_ROIS, _NUM_CANDIDATES = 64, 128
_MAX_PROPOSALS = 300  # per image, when decoding a teacher's detections


class _Context(NamedTuple):
    adapter: 'RoIHeadAdapter'
    proposals: list[Tensor]
    rois: Tensor | None


def _get_box_head_cfgs(model_cfg: Mapping) -> list[dict]:
    heads = model_cfg['roi_head']['bbox_head']
    return list(heads) if isinstance(heads, list | tuple) else [heads]


def _cast_to_float32(module: nn.Module, args: tuple, output: tuple) -> tuple:
    return tuple(x.float() for x in output)


def _merge_old_into_background(
    first_class: int, module: nn.Module, args: tuple
) -> tuple:
    """Add old classes to unlabelled RoIs' background: MMA's unbiased loss."""
    scores, labels, *extra_args = args
    old, new, background = scores.tensor_split([first_class, -1], dim=1)
    merged = torch.cat([old, background], dim=1).logsumexp(1, keepdim=True)
    unbiased = torch.cat(
        [torch.full_like(old, MASKED_LOGIT), new, merged], dim=1
    )
    unlabelled = labels[:, None] == scores.size(1) - 1
    return torch.where(unlabelled, unbiased, scores), labels, *extra_args


@TASK_UTILS.register_module(
    name=['StandardRoIHeadAdapter', 'CascadeRoIHeadAdapter']
)
class RoIHeadAdapter(HeadAdapter):
    """An RPN followed by one or several softmax box heads.

    Each stage has (RoIs, classes) logits, relative to the background logit,
    and ``bbox`` deltas. RoIs are sampled from the teacher's proposals, so a
    student without a teacher has none. The RPN's maps are ``rpn_cls`` and
    ``rpn_bbox``.
    """

    has_maps = False
    softmax = True

    def __init__(self, model: Any) -> None:
        self.model = model
        self.head = model.roi_head
        heads = self.head.bbox_head
        self.cascade = isinstance(heads, nn.ModuleList)
        self.box_heads: list[Any] = list(heads) if self.cascade else [heads]

    @staticmethod
    def supports(model_cfg: Mapping) -> bool:
        rpn = model_cfg.get('rpn_head') or {}
        if model_cfg['roi_head'].get('mask_head') or (
            get_type_name(rpn) != 'RPNHead'
        ):
            return False
        return all(
            get_type_name(head) in _RESERVABLE_HEADS + _OTHER_HEADS
            and get_type_name(loss) == 'CrossEntropyLoss'
            and not (loss.get('use_sigmoid') or loss.get('class_weight'))
            for head in _get_box_head_cfgs(model_cfg)
            for loss in [head.get('loss_cls', dict(type='CrossEntropyLoss'))]
        )

    @staticmethod
    def set_num_classes(model_cfg: dict, num_classes: int) -> None:
        for head in _get_box_head_cfgs(model_cfg):
            head['num_classes'] = num_classes

    @staticmethod
    def get_capacity(model_cfg: Mapping) -> int | None:
        return _get_box_head_cfgs(model_cfg)[-1].get('capacity')

    @staticmethod
    def set_capacity(model_cfg: dict, capacity: int | None) -> None:
        head, *later_stages = _get_box_head_cfgs(model_cfg)
        if later_stages or get_type_name(head) not in _RESERVABLE_HEADS:
            HeadAdapter.set_capacity(model_cfg, capacity)
        elif capacity is None:
            head.pop('capacity', None)
        else:
            head.update(type=_RESERVED_HEAD, capacity=capacity)

    def class_rows(self) -> dict[str, ClassRows]:
        rows: dict[str, ClassRows] = {}
        for head in self.box_heads:
            rows |= self.get_layer_rows(
                head.fc_cls, ClassRows(NEW_CLASS_BIAS, background=True)
            )
            if not head.reg_class_agnostic:
                rows |= self.get_layer_rows(head.fc_reg, ClassRows(0, width=4))
        return rows

    @property
    def num_classes(self) -> int:
        """Return the number of active classes, without reserved nodes."""
        head = self.box_heads[0]
        return getattr(head, 'num_active', head.num_classes)

    def forward(
        self, feats: Sequence[Tensor], metas: list[dict]
    ) -> HeadOutputs:
        outputs = self._run_rpn(feats, metas, self.model.test_cfg['rpn'])
        top = [x[:_NUM_CANDIDATES] for x in outputs.context.proposals]
        rois = bbox2roi([x[torch.randperm(len(x))[:_NUM_ROIS]] for x in top])
        return self._run_box_heads(outputs, rois, self.num_classes)

    def forward_train(
        self,
        feats: Sequence[Tensor],
        metas: list[dict],
        teacher: HeadOutputs | None,
    ) -> HeadOutputs:
        cfg = self.model.train_cfg.get('rpn_proposal')
        outputs = self._run_rpn(feats, metas, cfg)
        if teacher is None:
            return outputs
        adapter, _, rois = teacher.context
        return self._run_box_heads(outputs, rois, adapter.num_classes)

    def _run_rpn(
        self, feats: Sequence[Tensor], metas: list[dict], cfg: Any
    ) -> HeadOutputs:
        rpn = self.model.rpn_head
        scores, deltas = ([x.float() for x in maps] for maps in rpn(feats))
        proposals = rpn.predict_by_feat(
            scores, deltas, batch_img_metas=metas, cfg=cfg
        )
        return HeadOutputs(
            [],
            dict(rpn_cls=scores, rpn_bbox=deltas),
            # mmdet casts RoIs to the features' dtype; bfloat16 would round.
            dict(neck=[x.float().contiguous() for x in feats]),
            metas,
            _Context(self, [result.bboxes for result in proposals], None),
        )

    def _run_box_heads(
        self, outputs: HeadOutputs, rois: Tensor, num_regressed: int
    ) -> HeadOutputs:
        feats, logits, deltas = outputs.features['neck'], [], []
        for stage in range(len(self.box_heads)):
            args = (stage, feats, rois) if self.cascade else (feats, rois)
            result = self.head._bbox_forward(*args)
            scores = result['cls_score'].float()
            logits.append(scores[:, : self.num_classes] - scores[:, -1:])
            deltas.append(result['bbox_pred'][:, : 4 * num_regressed].float())
        return outputs._replace(
            logits=logits,
            regression=dict(outputs.regression, bbox=deltas),
            context=outputs.context._replace(rois=rois),
        )

    def _autocast_box_heads(self, outputs: HeadOutputs) -> ExitStack:
        """Run the box heads in ``self.precision``, with float32 outputs."""
        stack = ExitStack()
        device = outputs.features['neck'][0].device
        stack.enter_context(autocast(self.precision, device))
        for head in self.box_heads:
            stack.enter_context(head.register_forward_hook(_cast_to_float32))
        return stack

    def loss(
        self,
        outputs: HeadOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        first_class: int = 0,
    ) -> dict[str, Tensor]:
        batch_size = len(outputs.metas)
        rpn_targets = boxes._replace(labels=torch.zeros_like(boxes.labels))
        rpn_losses = self.model.rpn_head.loss_by_feat(
            outputs.regression['rpn_cls'],
            outputs.regression['rpn_bbox'],
            rpn_targets.to_instances(batch_size),
            outputs.metas,
            ignored.to_instances(batch_size),
        )
        with self._autocast_box_heads(outputs) as stack:
            # A softmax cannot omit old classes, so they join the background.
            hook = partial(_merge_old_into_background, first_class)
            for head in self.box_heads if first_class else ():
                handle = head.loss_cls.register_forward_pre_hook(hook)
                stack.enter_context(handle)
            losses = self.head.loss(
                outputs.features['neck'],
                [InstanceData(bboxes=x) for x in outputs.context.proposals],
                build_data_samples(outputs.metas, boxes, ignored),
            )
        return {key: sum(x) for key, x in rpn_losses.items()} | losses

    def decode(
        self, outputs: HeadOutputs, max_per_img: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        adapter, proposals, _ = outputs.context
        cfg = copy.deepcopy(adapter.head.test_cfg)
        cfg.update(max_per_img=max_per_img, score_thr=MIN_SCORE)
        with adapter._autocast_box_heads(outputs):
            results = adapter.head.predict_bbox(
                outputs.features['neck'],
                outputs.metas,
                [InstanceData(bboxes=x[:_MAX_PROPOSALS]) for x in proposals],
                cfg,
            )
        return stack_detections(results, max_per_img)
