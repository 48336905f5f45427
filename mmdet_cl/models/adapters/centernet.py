"""The adapter of CenterNet heads."""

from collections.abc import Sequence

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ...structures.box_batch import BoxBatch
from ..dense_heads import compute_centernet_loss, forward_centernet_head
from ..task_modules import decode_centers, encode_centers
from .base import NEW_CLASS_BIAS, ClassRows, HeadAdapter, HeadOutputs


def _get_maps(outputs: HeadOutputs) -> tuple[Tensor, Tensor, Tensor]:
    regression = outputs.regression
    return outputs.logits[0], regression['wh'][0], regression['offset'][0]


@TASK_UTILS.register_module(
    name=['CenterNetHeadAdapter', 'ContinualCenterNetHeadAdapter']
)
class CenterNetHeadAdapter(HeadAdapter):
    """CenterNet. The regression outputs ``wh`` and ``offset`` are in cells."""

    def class_rows(self) -> dict[str, ClassRows]:
        classifier = self.head.heatmap_head[-1]
        return self.get_layer_rows(classifier, ClassRows(NEW_CLASS_BIAS))

    def get_high_lr_keys(self) -> list[str]:
        # Sizes span tens of cells, which requires large weights.
        return [*super().get_high_lr_keys(), 'bbox_head.wh_head']

    def forward(
        self, feats: Sequence[Tensor], metas: list[dict]
    ) -> HeadOutputs:
        (feat,) = feats
        (logits, sizes, offsets), hidden = forward_centernet_head(
            self.head, feat
        )
        features = dict(
            neck=[feat], heatmap=hidden[:1], wh=hidden[1:2], offset=hidden[2:]
        )
        return HeadOutputs(
            [logits], dict(wh=[sizes], offset=[offsets]), features, metas
        )

    def loss(
        self,
        outputs: HeadOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        first_class: int = 0,
    ) -> dict[str, Tensor]:
        return compute_centernet_loss(
            self.head,
            _get_maps(outputs),
            outputs.input_shape,
            boxes,
            ignored,
            first_class,
        )

    def decode(
        self, outputs: HeadOutputs, max_per_img: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits, sizes, offsets = _get_maps(outputs)
        return decode_centers(
            logits.sigmoid(),
            sizes,
            offsets,
            outputs.input_shape,
            max_per_img,
            self.head.test_cfg['local_maximum_kernel'],
        )

    def get_min_std(self, name: str) -> float:
        weight = self.head.loss_wh.loss_weight
        return 1 / weight if name == 'wh' and weight else 0

    def find_conflicts(
        self, outputs: HeadOutputs, bboxes: Tensor, candidates: Tensor
    ) -> Tensor:
        # A cell predicts one size, so two centers in the same cell conflict.
        boxes = torch.cat([bboxes[:, None], candidates], dim=1)
        zeros = boxes.new_zeros(boxes.shape[:2], dtype=torch.long).flatten()
        cells = encode_centers(
            BoxBatch(zeros, boxes.flatten(0, 1), zeros, zeros == 0),
            outputs.input_shape,
            outputs.logits[0].shape[2:],
        ).cells.view(*boxes.shape[:2], 2)
        return (cells[:, :1] == cells[:, 1:]).all(dim=2)
