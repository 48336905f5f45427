"""Our configs, rewritten with mmdet's own parts."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.models import GFL, CenterNet
from mmdet.registry import MODELS
from mmengine.config import Config

from .rows import GPU


class TeacherMixin:
    """A minimal mixin that distils a previous model."""

    def __init__(self, teacher: dict, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        model = MODELS.build(teacher).requires_grad_(False)
        model.to('cuda' if GPU else 'cpu').eval()
        self.teacher = [model]  # in a list, so that it is no submodule

    def loss(self: Any, inputs: torch.Tensor, samples: list) -> dict:
        with torch.no_grad():
            old = self.teacher[0](inputs)
        new = self._forward(inputs)
        losses = self.bbox_head.loss_by_feat(
            *new,
            [sample.gt_instances for sample in samples],
            [sample.metainfo for sample in samples],
        )
        losses['loss_distill'] = 0.3 * sum(
            F.l1_loss(student[:, : teacher.size(1)], teacher)
            for levels in zip(new, old)
            for student, teacher in zip(*levels)
        )
        return losses


@MODELS.register_module()
class CenterNetWithTeacher(TeacherMixin, CenterNet):
    pass


@MODELS.register_module()
class GFLWithTeacher(TeacherMixin, GFL):
    pass


def _use_stock_centernet(cfg: Config, side: int) -> None:
    model = cfg.model
    model.type, model.bbox_head.type = 'CenterNet', 'CenterNetHead'
    del model['precision'], model['optimize']
    for key in ('heatmap_prior', 'size_prior'):
        model.bbox_head.pop(key, None)
    resize = dict(type='Resize', scale=(side, side), keep_ratio=True)
    crop = dict(
        type='RandomCenterCropPad', mean=[0, 0, 0], std=[1, 1, 1], to_rgb=True
    )
    cfg.train_dataloader.dataset.pipeline = [
        dict(type='LoadImageFromFile', to_float32=True),
        dict(type='LoadAnnotations', with_bbox=True),
        dict(type='PhotoMetricDistortion'),
        dict(
            crop,
            crop_size=(side, side),
            ratios=(0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.3),
            test_pad_mode=None,
        ),
        resize,
        dict(type='RandomFlip', prob=0.5),
        dict(type='PackDetInputs'),
    ]
    pipeline = cfg.test_dataloader.dataset.pipeline
    pipeline[0].to_float32 = True
    pipeline[1:2] = [  # in place of CenterFit
        resize,
        dict(
            crop,
            ratios=None,
            border=None,
            test_mode=True,
            test_pad_mode=['size_divisor', side],
        ),
    ]


def build_stock_config(
    plugin_cfg: Config,
    side: int,
    classes: tuple[str, ...],
    num_old: int,
    amp: bool,
) -> Config:
    """Return a stock config with the same network, data and optimiser.

    Args:
        plugin_cfg: A step's expanded config.
        side: That of the network's input, in pixels.
        classes: The classes of the step.
        num_old: The teacher's classes. With none, there is no teacher.
        amp: Whether to use what ``--amp`` sets, and its like for testing.
    """
    cfg = Config(copy.deepcopy(plugin_cfg.to_dict()))
    cfg.update(custom_hooks=None, runner_type='Runner')
    cfg.model.type = cfg.model.pop('detector_type')
    for key in ('terms', 'fresh', 'fast_path'):
        del cfg.model[key]
    if 'roi_head' in cfg.model:
        cfg.model.roi_head.bbox_head.type = 'Shared2FCBBoxHead'
    elif cfg.model.type == 'ContinualCenterNet':
        _use_stock_centernet(cfg, side)
    if num_old:
        teacher = copy.deepcopy(cfg.model)
        teacher.bbox_head.num_classes = num_old
        cfg.model.update(type=f'{cfg.model.type}WithTeacher', teacher=teacher)
    if amp:
        cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
        cfg.test_cfg.fp16 = True
    labels = cfg.test_evaluator.ann_file[0]
    cfg.test_evaluator = dict(type='CocoMetric', ann_file=labels)
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.dataset = dict(
            type='CocoDataset',
            ann_file=labels,
            data_prefix=dict(img=labels.removesuffix('labels.json')),
            metainfo=dict(classes=classes),
            pipeline=loader.dataset.pipeline,
            test_mode=loader is cfg.test_dataloader,
        )
    return cfg
