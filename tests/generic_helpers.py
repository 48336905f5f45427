"""Narrow versions of zoo detectors that have no dedicated adapter."""

import copy
from functools import cache

import numpy as np
import torch
from helpers import build_instances
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks

from mmdet_cl.checkpoints import Checkpoint
from mmdet_cl.config import load_config, resolve_method
from mmdet_cl.config.expansion import select_terms
from mmdet_cl.models import build_adapter, get_adapter_class
from mmdet_cl.models.detector_config import (
    build_detector,
    remove_pretrained_init,
)
from mmdet_cl.utils.config_dicts import iterate_dicts

GENERIC = {
    'ssd': 'ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco',
    'yolov3': 'yolo/yolov3_mobilenetv2_8xb24-320-300e_coco',
    'detr': 'detr/detr_r50_8xb2-150e_coco',
    'deformable-detr': 'deformable_detr/deformable-detr_r50_16xb2-50e_coco',
    'tood': 'tood/tood_r50_fpn_1x_coco',
    'vfnet': 'vfnet/vfnet_r50_fpn_1x_coco',
    'mask-rcnn': 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco',
    'rtmdet-ins': 'rtmdet/rtmdet-ins_tiny_8xb32-300e_coco',
}
_LIMITS = dict(
    num_layers=2,
    feedforward_channels=32,
    fc_out_channels=32,
    stacked_convs=2,
    num_convs=1,
    num=32,
    max_per_img=20,
    max_per_image=20,
    num_queries=20,
)


@cache
def _load_narrow_config(name):
    model = load_config(f'mmdet::{GENERIC.get(name, name)}').model
    remove_pretrained_init(model)
    for part in iterate_dicts(model):
        for key in part.keys() & _LIMITS.keys():
            if isinstance(part[key], int):
                part[key] = min(part[key], _LIMITS[key])
    neck = model.get('neck') or {}
    if model.backbone.type == 'ResNet' and isinstance(
        neck.get('in_channels'), list
    ):
        model.backbone.update(depth=18, base_channels=8, stem_channels=8)
        neck.in_channels = [8, 16, 32, 64][-len(neck.in_channels) :]
    return model


def build_generic_config(name):
    """Return the model config of ``name``, a key of GENERIC or a zoo path."""
    return copy.deepcopy(_load_narrow_config(name))


def build_old_model(cfg, num_classes=3):
    """Build a model whose classes differ, with scores that are not all low."""
    model = build_detector(cfg, num_classes)
    model.init_weights()
    weights = model.state_dict()
    for key in build_adapter(model, cfg).class_rows():
        if key.endswith('bias'):
            weights[key].normal_()
    model.eval()
    return model


def start_generic_step(cfg, old_model, method, classes='abcd', **options):
    """Return a detector that adds 'd' to ``old_model``, of 'abc'."""
    cfg = copy.deepcopy(cfg)
    get_adapter_class(cfg).set_num_classes(cfg, len(classes))
    terms = select_terms(cfg, resolve_method(method))
    model = MODELS.build(
        dict(
            cfg,
            type='DistillationDetector',
            detector_type=cfg.type,
            terms=terms,
        )
    )
    previous = Checkpoint(
        'old.pth', '', old_model.state_dict(), tuple('abc'), {}
    )
    model.load_previous_weights(previous, classes)
    model.start_training(
        classes[:3],
        classes[3:],
        previous,
        **dict(precision='float32') | options,
    )
    return model.train()


def build_batch(images, side=96, with_masks=False):
    """Build noise, with rows of (x1, y1, x2, y2, label) and triangles."""
    shapes = 'batch_input_shape', 'img_shape', 'pad_shape', 'ori_shape'
    meta = dict(dict.fromkeys(shapes, (side, side)), scale_factor=(1, 1))
    samples = []
    for rows in images:
        instances = build_instances(rows)
        if with_masks:
            masks = np.zeros((len(rows), side, side), np.uint8)
            for mask, (x1, y1, x2, y2, _) in zip(masks, rows):
                mask[y1:y2, x1:x2] = np.tri(y2 - y1, x2 - x1)
            instances.masks = BitmapMasks(masks, side, side)
        samples.append(DetDataSample(metainfo=meta, gt_instances=instances))
    return torch.randn(len(images), 3, side, side), samples
