"""The head of YOLOv2, and with a tree that of YOLO9000."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.task_modules import YOLOAnchorGenerator, YOLOBBoxCoder
from mmdet.models.utils import filter_scores_and_topk
from mmdet.registry import MODELS
from mmdet.utils import InstanceList, OptConfigType, OptInstanceList
from mmengine.config import ConfigDict
from mmengine.dist import get_world_size
from mmengine.model import bias_init_with_prob, normal_init
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...hierarchy import WordTree
from ...hierarchy.class_tree import build_class_tree
from ...structures.box_batch import BoxBatch
from ...utils.errors import InputError, check_fraction, check_keys
from ...utils.precision import disable_autocast
from ..losses import RegionOutputs
from ..task_modules import TreeSoftmax, rescale_boxes

NODES_KEY = 'node_ids'
_TEST_CFG = dict(
    score_thr=0.005,
    nms_pre=1000,
    nms=dict(type='nms', iou_threshold=0.45),
    max_per_img=100,
    min_bbox_size=0,
    tree_thr=None,
)


def _hash_nodes(tree: WordTree) -> Tensor:
    """Return a hash of each node's path from the root."""
    paths = ('\n'.join(tree.path(node)).encode() for node in tree.parents)
    return torch.tensor(
        [int(hashlib.sha256(path).hexdigest()[:15], 16) for path in paths]
    )


@MODELS.register_module()
class YOLOv2Head(BaseDenseHead):
    """For each anchor of each cell, a box, an objectness and a softmax.

    A class's score is its probability times the objectness. With
    ``test_cfg.tree_thr``, a box instead scores its objectness, and its label
    is the deepest node with a probability above that threshold. That node need
    not be a class, so results also have ``label_names``.

    Args:
        num_classes: The number of classes.
        in_channels: Channels of the last input map.
        anchors: (width, height) in input pixels, for any input size.
        stride: Input pixels per cell of that map.
        tree: As for :func:`build_class_tree`. Without it, classes are flat.
        classes: The class names, which a tree needs. The scenario sets them.
        loss_region: Arguments of the :class:`RegionLoss`.

    Attributes:
        seen: The number of training images so far.
        node_ids: With a tree, the path hash of each of an anchor's logits.
    """

    seen: Tensor
    node_ids: Tensor

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        anchors: Sequence[Sequence[float]],
        stride: int = 32,
        tree: Mapping | None = None,
        classes: Sequence[str] = (),
        loss_region: OptConfigType = None,
        train_cfg: OptConfigType = None,
        test_cfg: OptConfigType = None,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg=init_cfg)
        if not anchors or any(len(x) != 2 or min(x) <= 0 for x in anchors):
            raise InputError(
                f'`anchors` must be positive (width, height), got {anchors}.'
            )
        check_keys(train_cfg or {}, (), "YOLOv2's train_cfg")
        check_keys(test_cfg or {}, tuple(_TEST_CFG), "YOLOv2's test_cfg")
        self.test_cfg = ConfigDict(_TEST_CFG | dict(test_cfg or {}))
        if self.test_cfg.tree_thr is not None:
            check_fraction(self.test_cfg.tree_thr, 'tree_thr')
        self.num_classes, self.num_anchors = num_classes, len(anchors)
        self.stride = stride
        self.class_tree, parents = None, [-1] * num_classes
        if tree is not None:
            if len(classes) != num_classes:
                raise InputError(
                    f'With a `tree`, `classes` must have {num_classes} names, '
                    f'got {len(classes)}.'
                )
            self.class_tree = build_class_tree(tree, classes)
            parents = self.class_tree.tree.get_parent_indices()
            self.register_buffer(NODES_KEY, _hash_nodes(self.class_tree.tree))
        self.softmax = TreeSoftmax(parents)
        self.prior_generator = YOLOAnchorGenerator([stride], [anchors])
        self.bbox_coder = YOLOBBoxCoder()
        self.loss_region = MODELS.build(
            {'type': 'RegionLoss', **(loss_region or {})}
        )
        self.conv_cls, self.conv_reg, self.conv_obj = (
            nn.Conv2d(in_channels, self.num_anchors * width, 1)
            for width in (len(parents), 4, 1)
        )
        self.register_buffer('seen', torch.tensor(0))

    def init_weights(self) -> None:
        for conv in (self.conv_cls, self.conv_reg):
            normal_init(conv, std=0.01)
        normal_init(self.conv_obj, std=0.01, bias=bias_init_with_prob(0.05))
        super().init_weights()

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # mmengine would at most warn, and the outputs would be misread.
        loaded = state_dict.get(prefix + NODES_KEY, torch.tensor([])).tolist()
        expected = self.node_ids.tolist() if self.class_tree else []
        if loaded and loaded != expected:
            raise InputError(
                'The checkpoint was trained with another tree, or other '
                'classes, than the config specifies.'
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, feats: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """Return (B, A x n, H, W) logits of nodes, boxes and objectness."""
        feat = feats[-1]
        if self.training:
            self.seen += len(feat) * get_world_size()
        convs = (self.conv_cls, self.conv_reg, self.conv_obj)
        with disable_autocast(feat.device):
            return tuple([conv(feat.float())] for conv in convs)

    def decode_regions(
        self, cls: Tensor, reg: Tensor, obj: Tensor
    ) -> RegionOutputs:
        """Decode the three maps of :meth:`forward`, by predictor."""
        count = obj[0].numel()
        logits, deltas, objectness = (
            x.permute(0, 2, 3, 1).reshape(len(x), count, -1)
            for x in (cls, reg, obj)
        )
        deltas = torch.cat([deltas[..., :2].sigmoid(), deltas[..., 2:]], 2)
        (anchors,) = self.prior_generator.grid_priors(
            [obj.shape[2:]], device=obj.device
        )
        # A size that overflows would make every IoU with it NaN.
        clamped = deltas.detach().clamp(max=10)
        return RegionOutputs(
            logits,
            deltas,
            objectness[..., 0].sigmoid(),
            self.bbox_coder.decode(anchors, clamped, self.stride),
            anchors.view(*obj.shape[2:], -1, 4),
        )

    def loss_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        objectnesses: list[Tensor],
        batch_gt_instances: InstanceList,
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: OptInstanceList = None,
    ) -> dict[str, Tensor]:
        regions = self.decode_regions(
            cls_scores[0], bbox_preds[0], objectnesses[0]
        )
        boxes = BoxBatch.from_gt_instances(
            batch_gt_instances, batch_gt_instances_ignore
        )
        with disable_autocast(regions.logits.device):
            return self.loss_region(self, regions, *boxes, batch_img_metas)

    def predict_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        objectnesses: list[Tensor],
        batch_img_metas: list[dict],
        cfg: OptConfigType = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> InstanceList:
        cfg = ConfigDict(self.test_cfg, **(cfg or {}))
        regions = self.decode_regions(
            cls_scores[0], bbox_preds[0], objectnesses[0]
        )
        results = []
        for logits, objectness, bboxes, meta in zip(
            regions.logits, regions.objectness, regions.bboxes, batch_img_metas
        ):
            keep = objectness > cfg.score_thr  # an upper bound of the scores
            logits, objectness = logits[keep], objectness[keep]
            if cfg.tree_thr is None:
                probs = self.softmax(logits)[:, : self.num_classes].exp()
                scores, labels, rows, _ = filter_scores_and_topk(
                    probs * objectness[:, None], cfg.score_thr, cfg.nms_pre
                )
            else:
                scores, rows = objectness.topk(min(cfg.nms_pre, len(logits)))
                labels = self.softmax.predict_nodes(logits[rows], cfg.tree_thr)
            bboxes = rescale_boxes(bboxes[keep][rows], meta, rescale)
            result = InstanceData(bboxes=bboxes, scores=scores, labels=labels)
            result = self._bbox_post_process(result, cfg, with_nms=with_nms)
            if self.class_tree and cfg.tree_thr is not None:
                names = self.class_tree.words
                result.label_names = [names[i] for i in result.labels.tolist()]
            results.append(result)
        return results
