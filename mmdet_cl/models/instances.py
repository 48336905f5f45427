"""Any detector's targets and predictions, in one form."""

from collections.abc import Sequence

import torch
from mmdet.models.dense_heads import CenterNetHead, CornerHead
from mmdet.structures import DetDataSample
from mmdet.structures.mask import mask2bbox
from mmengine.structures import InstanceData, PixelData
from torch import nn

from .dense_heads import ContinualCenterNetHead
from .verifiers.crops import scale_to_input

_IGNORED_PIXEL = 255


def add_semantic_target(detector: nn.Module, sample: DetDataSample) -> None:
    """Give ``sample`` an ignored ``gt_sem_seg``, if ``detector`` needs one.

    The semantic head of HTC and SCNet then learns only through the features
    that it passes to the box and mask heads.
    """
    roi_head = getattr(detector, 'roi_head', None)
    if (
        getattr(roi_head, 'with_semantic', False)
        and 'gt_sem_seg' not in sample
    ):
        shape = 1, *sample.batch_input_shape
        pixels = sample.gt_instances.labels.new_full(shape, _IGNORED_PIXEL)
        sample.gt_sem_seg = PixelData(sem_seg=pixels)


def standardize_instances(
    sample: DetDataSample, rescale: bool = True
) -> InstanceData:
    """Return the boxes, scores, integer labels and any masks of ``sample``.

    Args:
        sample: A result of ``predict``.
        rescale: The argument of the same name of ``predict``.
    """
    predicted = sample.pred_instances
    instances = InstanceData(
        bboxes=predicted.bboxes,
        scores=predicted.scores,
        labels=predicted.labels.long(),
    )
    if 'masks' in predicted:
        instances.masks = predicted.masks
        # SOLO has no boxes, and its masks are always at the original size.
        if not instances.bboxes.any():
            bboxes = mask2bbox(instances.masks.bool()).to(instances.bboxes)
            instances.bboxes = (
                bboxes if rescale else scale_to_input(bboxes, sample.metainfo)
            )
    return instances


def concatenate_instances(parts: Sequence[InstanceData]) -> InstanceData:
    """Concatenate results of :func:`standardize_instances` for one image."""
    if 'masks' in parts[0]:
        # An empty result's masks may have another size and type.
        parts = [x for x in parts if len(x)] or parts[:1]
    # Not InstanceData.cat, which returns a single part without copying it.
    return InstanceData(
        **{key: torch.cat([x[key] for x in parts]) for key in parts[0].keys()}
    )


def subtracts_border(detector: nn.Module) -> bool:
    """Return whether ``detector`` subtracts ``border`` without ``rescale``."""
    head = getattr(detector, 'bbox_head', None)
    return isinstance(head, CenterNetHead | CornerHead) and not isinstance(
        head, ContinualCenterNetHead
    )
