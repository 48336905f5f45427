"""RNOL's box head, with output nodes reserved for future classes."""

from typing import Any

import torch
from mmdet.models.layers import multiclass_nms
from mmdet.models.roi_heads import Shared2FCBBoxHead
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from ...utils.errors import InputError

# Saved only while nodes are reserved; otherwise the state dict is mmdet's.
ACTIVE_KEY = 'active_rows'


@MODELS.register_module()
class ReservedShared2FCBBoxHead(Shared2FCBBoxHead):
    """mmdet's ``Shared2FCBBoxHead`` with more outputs than classes.

    The rows are the classes in use, the reserved nodes, then background.
    Reserved nodes take part in the softmax, so training suppresses them.
    They are removed before NMS.

    Args:
        num_classes: The classes in use, set from the scenario. If None, as
            when ``DetInferencer`` reads a config, the checkpoint decides.
        capacity: The classes in use plus the reserved nodes.
        **kwargs: As for ``Shared2FCBBoxHead``.

    Attributes:
        num_active: The classes in use.
        num_classes: The capacity, which mmdet takes for background's label.
    """

    num_classes: int

    def __init__(
        self,
        num_classes: int | None = None,
        capacity: int | None = None,
        **kwargs: Any,
    ) -> None:
        active = num_classes or 1
        capacity = self.check_capacity(capacity, active) or active
        super().__init__(num_classes=capacity, **kwargs)
        self._cfg_rows = (num_classes, capacity)
        self._set_rows(active, capacity)

    @staticmethod
    def check_capacity(capacity: Any, num_classes: int) -> int | None:
        """Return ``capacity`` if it is None or at least ``num_classes``."""
        if capacity is not None and not (
            type(capacity) is int and capacity >= num_classes
        ):
            raise InputError(
                f'The box head has a capacity of {capacity!r}, but '
                f'{num_classes} classes are in use. `capacity` must count '
                'these plus the reserved nodes.'
            )
        return capacity

    def _set_rows(self, active: int, capacity: int) -> None:
        if capacity != self.num_classes:
            sizes = {self.fc_cls: capacity + 1}
            if not self.reg_class_agnostic:
                sizes[self.fc_reg] = 4 * capacity
            for layer, size in sizes.items():
                layer.out_features = size
                for tensor in layer.parameters():
                    tensor.data = tensor.new_zeros(size, *tensor.shape[1:])
        self.num_active, self.num_classes = active, capacity
        self.register_buffer(
            ACTIVE_KEY,
            torch.tensor(active, device=self.fc_cls.weight.device),
            persistent=active < capacity,
        )

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        bias = state_dict.get(f'{prefix}fc_cls.bias')
        active = state_dict.get(prefix + ACTIVE_KEY)
        if bias is not None:
            capacity = len(bias) - 1
            if active is not None:
                self._set_rows(int(active), capacity)
            elif self._cfg_rows[0] is None or capacity in self._cfg_rows:
                self._set_rows(capacity, capacity)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def loss(self, *args: Any, **kwargs: Any) -> dict:
        if self._cfg_rows != (self.num_active, self.num_classes):
            raise InputError(
                f'The loaded checkpoint uses {self.num_active} of '
                f'{self.num_classes} nodes, but the config uses '
                f'{self._cfg_rows[0]} of {self._cfg_rows[1]}. To add '
                'classes, set `continual.previous` instead of `load_from`.'
            )
        return super().loss(*args, **kwargs)

    def _predict_by_feat_single(
        self,
        roi: Tensor,
        cls_score: Tensor,
        bbox_pred: Tensor,
        img_meta: dict,
        rescale: bool = False,
        rcnn_test_cfg: ConfigDict | None = None,
    ) -> InstanceData:
        args = (roi, cls_score, bbox_pred, img_meta, rescale)
        if rcnn_test_cfg is not None and not len(roi):
            return super()._predict_by_feat_single(*args, rcnn_test_cfg)
        raw = super()._predict_by_feat_single(*args)
        bboxes = raw.bboxes[:, : 4 * self.num_active]
        background = raw.scores[:, self.num_active :].sum(dim=1, keepdim=True)
        scores = torch.cat([raw.scores[:, : self.num_active], background], 1)
        if rcnn_test_cfg is None:
            return InstanceData(bboxes=bboxes, scores=scores)
        dets, labels = multiclass_nms(
            bboxes.contiguous(),
            scores,
            rcnn_test_cfg.score_thr,
            rcnn_test_cfg.nms,
            rcnn_test_cfg.max_per_img,
        )
        return InstanceData(
            bboxes=dets[:, :4], scores=dets[:, 4], labels=labels
        )
