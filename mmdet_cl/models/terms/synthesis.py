"""Synthesis of backbone features in which the teacher detects old objects."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmdet.structures import SampleList
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...optimization import use_prepared_weights
from ...structures.box_batch import BoxBatch
from ...utils.precision import autocast
from ..teacher import Teacher
from .student_teacher import forward_neck

_NUM_STEPS = 10
_LR = 0.15  # in standard deviations of a feature map
_DROPOUT = 0.3  # prevents convergence to an adversarial pattern
# Larger images are scaled down, to bound the time and memory of each.
_MAX_SIZE, _STRIDE = 512, 32


class FeatureBatch(NamedTuple):
    """A batch at the input of the neck.

    Attributes:
        features: The backbone's (B, C, H, W) output per level.
        metas: mmdet's meta information of each image.
        boxes: The target boxes, in input pixels.
        ignored: The difficult and crowd boxes.
    """

    features: list[Tensor]
    metas: list[dict]
    boxes: BoxBatch
    ignored: BoxBatch


@contextmanager
def freeze_batch_norm(model: nn.Module) -> Iterator[None]:
    """Put the batch norm layers of ``model`` in eval mode, until exit."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, _BatchNorm) and module.training:
                module.eval()
                stack.callback(module.train)
        yield


def _build_center_boxes(samples: SampleList, truth: BoxBatch) -> BoxBatch:
    """Return a centered box for each sample with only image-level labels."""
    indices = [i for i, x in enumerate(samples) if 'image_labels' in x]
    sizes = truth.bboxes.new_tensor([samples[i].img_shape for i in indices])
    sizes = sizes.view(-1, 2).flip(1)
    images = truth.images.new_tensor(indices)
    bboxes = torch.cat([0.15 * sizes, 0.85 * sizes], dim=1)
    return BoxBatch(images, bboxes, torch.zeros_like(images), images >= 0)


def encode_batch(
    teacher: Teacher, images: Tensor, samples: SampleList, precision: str
) -> FeatureBatch:
    """Run the teacher's backbone on a batch.

    Args:
        teacher: The previous model.
        images: Preprocessed (B, 3, H, W) images.
        samples: Their annotations.
        precision: The precision of the backbone.
    """
    truth, ignored = BoxBatch.from_samples(samples)
    truth = truth.join(_build_center_boxes(samples, truth))
    height, width = images.shape[2:]
    if (scale := _MAX_SIZE / max(height, width)) < 1:
        size = [
            max(1, round(side * scale / _STRIDE)) * _STRIDE
            for side in (height, width)
        ]
        images = F.interpolate(images, size, mode='area')
        factors = images.new_tensor([size[1] / width, size[0] / height])
        for boxes in (truth, ignored):
            boxes.bboxes.mul_(factors.repeat(2))
    shape = tuple(images.shape[2:])
    meta = dict(batch_input_shape=shape, img_shape=shape, pad_shape=shape)
    with autocast(precision, images.device), use_prepared_weights({}):
        features = teacher.model.backbone(
            images.contiguous(memory_format=torch.channels_last)
        )
    features = [x.float() for x in features]
    return FeatureBatch(features, [meta] * len(images), truth, ignored)


def synthesize_features(
    teacher: Teacher, batch: FeatureBatch, labels: Tensor, precision: str
) -> FeatureBatch:
    """Optimize features to minimize the teacher's detection loss.

    Starting from new-class objects yields the hardest old-class examples. No
    old data is needed, not even batch norm statistics.

    Args:
        teacher: The previous model.
        batch: The initial features, with N boxes.
        labels: The (N,) old class to synthesize in each box.
        precision: The precision of the neck and the head.
    """
    boxes = batch.boxes._replace(labels=labels)
    # Difficult objects are of the new classes, which the teacher lacks.
    ignored = BoxBatch(*(field[:0] for field in boxes))
    features = [x.clone().requires_grad_() for x in batch.features]
    minima = [x.min() for x in batch.features]  # 0 after a ReLU
    groups = [
        dict(params=[x], lr=_LR * float(x.detach().std())) for x in features
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95))
    adapter = teacher.adapter
    teacher.model.train()  # some heads compute their loss only in this mode
    with freeze_batch_norm(teacher.model), torch.enable_grad():
        for _ in range(_NUM_STEPS):
            noisy = [F.dropout(x, _DROPOUT) for x in features]
            with autocast(precision, labels.device):
                outputs = adapter.forward_train(
                    forward_neck(teacher.model, noisy), batch.metas, None
                )
            losses = adapter.loss(outputs, boxes, ignored)
            optimizer.zero_grad()
            teacher.model.parse_losses(losses)[0].backward()
            optimizer.step()
            for x, minimum in zip(features, minima):
                x.detach().clamp_(min=minimum)
    teacher.model.eval()
    features = [x.detach() for x in features]
    return FeatureBatch(features, batch.metas, boxes, ignored)
