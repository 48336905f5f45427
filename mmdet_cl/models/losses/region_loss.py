"""darknet's region loss, for a whole batch at once."""

from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps, bbox_xyxy_to_cxcywh
from torch import Tensor, nn

from ...structures.box_batch import BoxBatch
from ...utils.errors import InputError, check_fraction


class RegionOutputs(NamedTuple):
    """Outputs of P predictors for B images, by row, column and anchor.

    Attributes:
        logits: (B, P, nodes).
        deltas: (B, P, 4) as (σ(tx), σ(ty), tw, th).
        objectness: (B, P), from 0 to 1.
        bboxes: (B, P, 4) the decoded boxes, in input pixels.
        anchors: (H, W, A, 4), in input pixels.
    """

    logits: Tensor
    deltas: Tensor
    objectness: Tensor
    bboxes: Tensor
    anchors: Tensor


@MODELS.register_module()
class RegionLoss(nn.Module):
    """YOLOv2's loss, summed over each image and averaged over the batch.

    Args:
        object_weight: The weight of assigned predictors' objectness loss.
        ignore_iou: Above this IoU with any box, a predictor is not background.
        rescore: Whether the objectness target is the IoU, instead of 1.
        warmup_images: For this many images, unassigned predictors regress to
            their anchors.
        image_label_background: In an image that has labels but no boxes, train
            all predictors but the best as background, as darknet does.
        trust_parent: Choose an image label's predictor by the probability of
            the label plus that of its parent. By the label's alone, as in
            darknet, a class stays with its first anchor, however poor.
    """

    def __init__(
        self,
        object_weight: float = 5.0,
        ignore_iou: float = 0.6,
        rescore: bool = True,
        warmup_images: int = 12800,
        image_label_background: bool = False,
        trust_parent: bool = True,
    ) -> None:
        super().__init__()
        self.object_weight = object_weight
        self.ignore_iou = check_fraction(ignore_iou, 'ignore_iou')
        self.rescore = rescore
        self.warmup_images = warmup_images
        self.image_label_background = image_label_background
        self.trust_parent = trust_parent

    def forward(
        self,
        head: Any,
        regions: RegionOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        metas: list[dict],
        ignore_mask: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the box, objectness, class and anchor prior losses.

        Args:
            head: The ``YOLOv2Head`` that produced ``regions``.
            regions: Its decoded outputs.
            boxes: The ground truth.
            ignored: Objects that are neither targets nor background.
            metas: An image with ``image_labels`` here has no boxes.
            ignore_mask: (B, P) predictors that are not trained as background.
        """
        height, width = metas[0]['batch_input_shape']
        if abs(len(regions.anchors) * head.stride - height) >= head.stride:
            raise InputError(
                f"The head's `stride` is {head.stride}, but its map has "
                f'{len(regions.anchors)} rows for {height} input rows.'
            )
        # Pseudo-labels must not make the rest of such an image background.
        has_boxes = torch.tensor([['image_labels' not in x] for x in metas])
        has_boxes = has_boxes.to(boxes.valid, non_blocking=True)
        boxes = boxes.clip((height, width))
        predictors, mask = _assign_boxes(regions.anchors, boxes, head.stride)
        index = (boxes.images, predictors)

        targets = head.bbox_coder.encode(
            regions.anchors.view(-1, 4)[predictors], boxes.bboxes, head.stride
        )
        areas = (boxes.bboxes[:, 2:] - boxes.bboxes[:, :2]).prod(dim=1)
        errors = (regions.deltas[index] - targets).square().sum(dim=1)
        loss_bbox = (mask * (2 - areas / (height * width)) * errors).sum()
        targets = 1
        if self.rescore:
            bboxes = regions.bboxes[index]
            targets = bbox_overlaps(bboxes, boxes.bboxes, is_aligned=True)
        errors = regions.objectness[index] - targets
        loss_obj = (mask * errors.square()).sum()
        log_probs = head.softmax(regions.logits[index])
        loss_cls = -(mask * log_probs.gather(1, boxes.labels[:, None])[:, 0])

        unassigned = ~_scatter_any(regions, index, mask)
        errors = regions.deltas - regions.deltas.new_tensor([0.5, 0.5, 0, 0])
        loss_prior = (errors.square().sum(2) * unassigned * has_boxes).sum()
        boxes = boxes.join(ignored)
        ious = bbox_overlaps(
            boxes.bboxes[:, None], regions.bboxes[boxes.images]
        )[:, 0]
        overlaps = (ious > self.ignore_iou) & boxes.valid[:, None]
        negative = unassigned & ~_scatter_any(
            regions, (boxes.images,), overlaps
        )
        if ignore_mask is not None:
            negative &= ~ignore_mask
        if not self.image_label_background:
            negative &= has_boxes

        index, loss_labels = self._compute_label_loss(head, regions, metas)
        negative[index] = False
        losses = dict(
            loss_bbox=loss_bbox / 2,
            loss_obj=self.object_weight * loss_obj / 2,
            loss_noobj=(negative * regions.objectness.square()).sum() / 2,
            loss_cls=loss_cls.sum() + loss_labels,
            loss_prior=0.005 * (head.seen < self.warmup_images) * loss_prior,
        )
        return {key: value / len(metas) for key, value in losses.items()}

    def _compute_label_loss(
        self, head: Any, regions: RegionOutputs, metas: list[dict]
    ) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Return each image label's best predictor, and their class loss."""
        pairs = [
            (i, label)
            for i, meta in enumerate(metas)
            for label in meta.get('image_labels', ())
        ]
        table = torch.tensor(pairs, dtype=torch.long).view(-1, 2)
        images, labels = table.to(regions.logits.device, non_blocking=True).T
        predictors = torch.empty_like(images)
        with torch.no_grad():  # one at a time, since a tree may be large
            for row, (i, label) in enumerate(pairs):
                log_probs = head.softmax(regions.logits[i])
                probs = log_probs[:, label].exp()
                if self.trust_parent:
                    parent = head.softmax.parents[label]
                    probs += log_probs[:, parent].exp() if parent >= 0 else 1
                predictors[row] = (regions.objectness[i] * probs).argmax()
        index = (images, predictors)
        log_probs = head.softmax(regions.logits[index])
        return index, -log_probs.gather(1, labels[:, None]).sum()


def _scatter_any(
    regions: RegionOutputs, index: tuple, flags: Tensor
) -> Tensor:
    """Return the (B, P) logical OR of ``flags``, scattered to ``index``."""
    counts = torch.zeros_like(regions.objectness)
    return counts.index_put_(index, flags.to(counts), accumulate=True) > 0


def _assign_boxes(
    anchors: Tensor, boxes: BoxBatch, stride: int
) -> tuple[Tensor, Tensor]:
    """Return each box's predictor, and whether it is that one's first box.

    The predictor is the anchor of highest shape IoU, in the centre's cell.
    """
    height, width, num_anchors = anchors.shape[:3]
    centers, sizes = bbox_xyxy_to_cxcywh(boxes.bboxes).split(2, dim=1)
    shapes = anchors[0, 0, :, 2:] - anchors[0, 0, :, :2]
    overlap = sizes[:, None].minimum(shapes).prod(dim=2)
    union = sizes.prod(dim=1, keepdim=True) + shapes.prod(dim=1) - overlap
    x, y = (centers / stride).long().unbind(dim=1)
    cells = y.clamp(0, height - 1) * width + x.clamp(0, width - 1)
    predictors = cells * num_anchors + (overlap / union).argmax(dim=1)

    keys = boxes.images * (height * width * num_anchors) + predictors
    keys, order = keys.where(boxes.valid, -1).sort(stable=True)
    is_first = torch.empty_like(boxes.valid)
    is_first[order] = keys.diff(prepend=keys.new_full((1,), -1)) != 0
    return predictors, is_first
