"""The adapter of YOLOv2 and YOLO9000."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from ...structures.box_batch import BoxBatch
from ...utils.errors import InputError
from ..dense_heads.yolov2_head import NODES_KEY
from .base import (
    MIN_SCORE,
    NEW_CLASS_BIAS,
    ClassRows,
    HeadAdapter,
    HeadOutputs,
    stack_detections,
)

_TREE_KEY = f'bbox_head.{NODES_KEY}'


def _get_maps(outputs: HeadOutputs) -> tuple[Any, list[Tensor]]:
    """Return the head that produced ``outputs``, and its raw maps."""
    head, nodes = outputs.context
    regression = outputs.regression
    return head, [nodes, regression['bbox'][0], regression['objectness'][0]]


@TASK_UTILS.register_module()
class YOLOv2HeadAdapter(HeadAdapter):
    """YOLOv2. Logits are (B, classes, anchors, H, W), before the softmax."""

    learns_image_labels = True
    layout_keys = (_TREE_KEY,)

    @classmethod
    def set_classes(cls, model_cfg: dict, classes: Sequence[str]) -> None:
        super().set_classes(model_cfg, classes)
        if cls.get_tree(model_cfg):
            model_cfg['bbox_head']['classes'] = list(classes)

    @staticmethod
    def get_tree(model_cfg: Mapping) -> Mapping | None:
        return model_cfg['bbox_head'].get('tree')

    def class_rows(self) -> dict[str, ClassRows]:
        rows = ClassRows(NEW_CLASS_BIAS, self.head.num_anchors)
        return self.get_layer_rows(self.head.conv_cls, rows)

    def get_row_names(
        self, classes: Sequence[str], weights: Mapping[str, Tensor]
    ) -> Sequence[Hashable]:
        # With a tree, every node has rows and is identified by its path.
        self.check_layout(weights)
        return weights[_TREE_KEY].tolist() if _TREE_KEY in weights else classes

    def check_layout(self, keys: Collection[str]) -> None:
        if any(x.endswith(_TREE_KEY) for x in keys) != bool(
            self.head.class_tree
        ):
            raise InputError(
                'Of the checkpoint and the config, only one has a tree.'
            )

    def enable_all_class_scores(self) -> None:
        self.head.test_cfg.tree_thr = None

    def get_disjoint_class_indices(self, num_old: int) -> slice | list[int]:
        if not self.head.class_tree:
            return super().get_disjoint_class_indices(num_old)
        paths = self.head.class_tree.paths
        old_nodes = {path[-1] for path in paths[:num_old]}
        ancestors = {node for path in paths[:num_old] for node in path}
        return [
            label
            for label, path in enumerate(paths)
            if old_nodes.isdisjoint(path) and path[-1] not in ancestors
        ]

    def forward(
        self, feats: Sequence[Tensor], metas: list[dict]
    ) -> HeadOutputs:
        (nodes,), bbox, objectness = self.head(feats)
        logits = nodes.unflatten(1, (self.head.num_anchors, -1))
        return HeadOutputs(
            [logits.transpose(1, 2)[:, : self.head.num_classes]],
            dict(bbox=bbox, objectness=objectness),
            dict(neck=list(feats)),
            metas,
            (self.head, nodes),
        )

    def get_scores(self, outputs: HeadOutputs) -> list[Tensor]:
        head, (nodes, _, objectness) = _get_maps(outputs)
        logits = nodes.unflatten(1, (head.num_anchors, -1)).movedim(2, -1)
        probs = head.softmax(logits.flatten(0, -2))[:, : head.num_classes]
        probs = probs.exp().view(*objectness.shape, -1).movedim(-1, 1)
        return [probs * objectness[:, None].sigmoid()]

    def loss(
        self,
        outputs: HeadOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        first_class: int = 0,
    ) -> dict[str, Tensor]:
        head, maps = _get_maps(outputs)
        # Objectness is shared, so old-class detections must not be negatives.
        is_old = None
        if first_class:
            with torch.no_grad():
                scores, labels = self.get_scores(outputs)[0].max(dim=1)
            is_old = (scores > MIN_SCORE) & (labels < first_class)
            is_old = is_old.movedim(1, -1).flatten(1)
        return head.loss_region(
            head,
            head.decode_regions(*maps),
            boxes,
            ignored,
            outputs.metas,
            is_old,
        )

    def decode(
        self, outputs: HeadOutputs, max_per_img: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        head, maps = _get_maps(outputs)
        cfg = dict(max_per_img=max_per_img, score_thr=MIN_SCORE, tree_thr=None)
        results = head.predict_by_feat(
            *([x] for x in maps), outputs.metas, cfg
        )
        if head.class_tree:
            # Deepest first, since a predictor learns only its first box.
            paths = head.class_tree.paths
            keys = maps[0].new_tensor([-len(path) for path in paths])
            results = [x[keys[x.labels].argsort(stable=True)] for x in results]
        return stack_detections(results, max_per_img)
