"""CenterNet's head, with logits and with targets built for a whole batch.

The two functions also accept mmdet's ``CenterNetHead``.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models.dense_heads import CenterNetHead
from mmdet.models.losses import GaussianFocalLoss
from mmdet.registry import MODELS
from mmdet.utils import InstanceList, OptInstanceList
from mmengine.model import bias_init_with_prob
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...structures.box_batch import BoxBatch
from ...utils.errors import InputError, suggest_name
from ...utils.precision import disable_autocast
from ..losses import gaussian_focal_loss_with_logits
from ..task_modules import center_coder, rescale_boxes


def forward_centernet_head(
    head: CenterNetHead, x: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Run the heatmap, size and offset branches of ``head`` on ``x``.

    Returns:
        Their outputs, with the heatmap as logits, and their hidden
        activations. All are (B, channels, H, W) in float32.
    """
    branches = (head.heatmap_head, head.wh_head, head.offset_head)
    # One wide convolution reads the input once instead of three times.
    hidden = branches[0][0]._conv_forward(
        x,
        torch.cat([branch[0].weight for branch in branches]),
        torch.cat([branch[0].bias for branch in branches]),
    )
    # Logits rounded to bfloat16 tie, and tied peaks give duplicate boxes.
    with disable_autocast(x.device):
        parts = list(F.relu(hidden).float().chunk(3, dim=1))
        return [b[2](part) for b, part in zip(branches, parts)], parts


def compute_centernet_loss(
    head: CenterNetHead,
    maps: Sequence[Tensor],
    input_shape: Sequence[int],
    boxes: BoxBatch,
    ignored: BoxBatch | None = None,
    first_class: int = 0,
) -> dict[str, Tensor]:
    """Return the three terms of Eq. 1, or of Eq. 5 with ``first_class``.

    Args:
        head: Provides the loss modules and the radius rule.
        maps: (B, C, H, W) heatmap logits, and (B, 2, H, W) sizes and offsets.
        input_shape: (height, width) of the network's input.
        boxes: The ground truth.
        ignored: Objects that are neither targets nor background.
        first_class: Channels and objects of earlier classes are excluded.
    """
    focal = head.loss_center_heatmap
    if type(focal) is not GaussianFocalLoss or not (
        focal.pos_weight == focal.neg_weight == 1 and focal.reduction == 'mean'
    ):
        raise InputError(
            'loss_center_heatmap must be a GaussianFocalLoss that sets only '
            'alpha, gamma and loss_weight.'
        )
    logits, sizes, offsets = maps
    logits = logits[:, first_class:]
    count = len(boxes.labels)
    boxes = boxes if ignored is None else boxes.join(ignored)
    boxes = boxes._replace(labels=boxes.labels - first_class)
    targets = center_coder.encode_centers(
        boxes.where(boxes.labels >= 0), input_shape, logits.shape[2:]
    )
    radius_rule = center_coder.get_radius_rule(head)
    heatmap = center_coder.draw_heatmap(targets, logits.shape, radius_rule)

    images, _, labels, valid = (field[:count] for field in targets.boxes)
    x, y = targets.cells[:count].unbind(dim=1)
    center_counts = torch.zeros_like(heatmap).index_put_(
        (images, labels * valid, y, x), valid.float(), accumulate=True
    )
    heatmap_loss = gaussian_focal_loss_with_logits(
        logits, heatmap, center_counts > 0, focal.alpha, focal.gamma
    )
    losses = dict(loss_center_heatmap=focal.loss_weight * heatmap_loss)
    # Per object, so that two centres in one cell both count. Masked here,
    # because mmdet's losses read a `weight` back to the host.
    for name, pred, target in (
        ('loss_wh', sizes, targets.sizes),
        ('loss_offset', offsets, targets.offsets),
    ):
        losses[name] = getattr(head, name)(
            pred[images, :, y, x] * valid[:, None],
            target[:count] * valid[:, None],
            avg_factor=2 * valid.sum().clamp(min=1),
        )
    return losses


@MODELS.register_module()
class ContinualCenterNetHead(CenterNetHead):
    """mmdet's ``CenterNetHead`` with the changes of the GT′ paper.

    The parameters are the same, but ``forward`` gives the heatmap as logits,
    ignored boxes are not background, and ``test_cfg`` takes ``nms``,
    ``score_thr`` and ``max_per_img``.

    Args:
        in_channels: Channels of the input map.
        feat_channels: Channels of each branch's hidden layer.
        num_classes: Set from the scenario. If None, as when ``DetInferencer``
            reads a config, the head takes its width from the checkpoint.
        radius_rule: The Gaussians' radius: ``'official'`` or ``'mmdet'``.
        heatmap_prior: The initial score of every cell.
        size_prior: The initial width and height of every box, in cells.
            If no object of step 0 is smaller, the ReLUs that could reduce
            it die, and smaller classes cannot be added later.
        **kwargs: As for ``CenterNetHead``.
    """

    def __init__(
        self,
        in_channels: int,
        feat_channels: int,
        num_classes: int | None = None,
        radius_rule: str = 'official',
        heatmap_prior: float = 0.1,
        size_prior: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if radius_rule not in center_coder.RADIUS_RULES:
            hint = suggest_name(radius_rule, center_coder.RADIUS_RULES)
            raise InputError(f'Unknown radius_rule {radius_rule!r}. {hint}')
        super().__init__(
            in_channels, feat_channels, num_classes or 1, **kwargs
        )
        self.radius_rule = radius_rule
        self.heatmap_prior = heatmap_prior
        self.size_prior = size_prior
        self._width_from_checkpoint = num_classes is None

    def init_weights(self) -> None:
        super().init_weights()
        prior_logit = bias_init_with_prob(self.heatmap_prior)
        nn.init.constant_(self.heatmap_head[-1].bias, prior_logit)
        nn.init.constant_(self.wh_head[-1].bias, self.size_prior)

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        bias = state_dict.get(f'{prefix}heatmap_head.2.bias')
        if self._width_from_checkpoint and bias is not None:
            last = self.heatmap_head[-1]
            self.num_classes = len(bias)
            self.heatmap_head[-1] = nn.Conv2d(
                last.in_channels, len(bias), 1, device=last.weight.device
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward_single(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(forward_centernet_head(self, x)[0])

    def loss_by_feat(
        self,
        heatmap_logits: list[Tensor],
        wh_preds: list[Tensor],
        offset_preds: list[Tensor],
        batch_gt_instances: InstanceList,
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: OptInstanceList = None,
    ) -> dict:
        maps = (heatmap_logits[0], wh_preds[0], offset_preds[0])
        input_shape = batch_img_metas[0]['batch_input_shape']
        boxes, ignored = BoxBatch.from_gt_instances(
            batch_gt_instances, batch_gt_instances_ignore
        )
        return compute_centernet_loss(self, maps, input_shape, boxes, ignored)

    def predict_by_feat(
        self,
        heatmap_logits: list[Tensor],
        wh_preds: list[Tensor],
        offset_preds: list[Tensor],
        batch_img_metas: list[dict],
        rescale: bool = True,
        with_nms: bool = True,
    ) -> InstanceList:
        cfg = self.test_cfg
        decoded = center_coder.decode_centers(
            heatmap_logits[0].sigmoid(),
            wh_preds[0],
            offset_preds[0],
            batch_img_metas[0]['batch_input_shape'],
            cfg['topk'],
            cfg['local_maximum_kernel'],
        )
        results = []
        for bboxes, labels, scores, meta in zip(*decoded, batch_img_metas):
            bboxes = rescale_boxes(bboxes, meta, rescale)
            keep = (bboxes[:, 2:] > bboxes[:, :2]).all(dim=1)
            keep &= scores > cfg.get('score_thr', 0)
            dets = torch.cat([bboxes, scores[:, None]], dim=1)[keep]
            labels = labels[keep]
            if with_nms and cfg.get('nms'):
                dets, labels = self._bboxes_nms(dets, labels, cfg)
            instances = InstanceData(
                bboxes=dets[:, :4], scores=dets[:, 4], labels=labels
            )
            results.append(instances[: cfg['max_per_img']])
        return results
