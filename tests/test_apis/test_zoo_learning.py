"""A query detector and a mask model learn a shape, against a control.

Both are trained from scratch on two shapes first. The control is the same
`add` with a learning rate of almost 0. Run with `-s` to see the figures.
"""

import numpy as np
import pytest
import torch
from helpers import MMDET
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import MODELS
from mmdet.structures.mask import encode_mask_results
from mmengine.dataset import pseudo_collate
from mmengine.optim import OptimWrapper
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from zoo_helpers import narrow_network, shrink_inputs, write_shapes

from mmdet_cl import Scenario, apis
from mmdet_cl.checkpoints import write_checkpoint
from mmdet_cl.config import load_config
from mmdet_cl.datasets import IncrementalDataset
from mmdet_cl.utils.config_dicts import iterate_dicts

pytestmark = pytest.mark.slow
OLD, NEW, SIZE = ['disc', 'square'], 'triangle', (64, 64)


def load_small_config(name):
    cfg = load_config(MMDET / 'configs' / name)
    cfg.model.backbone.update(init_cfg=None, frozen_stages=-1, norm_eval=False)
    cfg.model.backbone.norm_cfg.requires_grad = True
    for part in iterate_dicts(cfg.model):
        if 'num_classes' in part:
            part['num_classes'] = len(OLD)
    shrink_inputs(cfg)
    narrow_network(cfg)
    cfg.train_dataloader.batch_size = 8
    return cfg


def train_old_classes(cfg, directory, iters, lr):
    """Train the model of ``cfg`` on the old shapes, and return the file."""
    dataset = IncrementalDataset(
        str(write_shapes(directory / 'old', OLD, 200, size=SIZE)),
        scenario=Scenario([OLD], protocol='all'),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations', with_mask='roi_head' in cfg.model),
            dict(type='PackDetInputs'),
        ],
    )
    items = [dataset[index] for index in range(len(dataset))]
    model = MODELS.build(cfg.model.deepcopy())
    model.init_weights()
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    wrapper = OptimWrapper(optimizer, clip_grad=dict(max_norm=1))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, iters)
    for _ in range(iters):
        batch = [
            items[index] for index in np.random.choice(len(items), 8, False)
        ]
        model.train_step(pseudo_collate(batch), wrapper)
        schedule.step()
    write_checkpoint(directory / 'old.pth', model.state_dict(), OLD)
    return directory / 'old.pth'


def compute_ap(summary, labels, iou_types):
    """Return each class's COCO AP in percent, by pycocotools."""
    model = init_detector(
        summary['config'], summary['checkpoint'], 'none', 'cpu'
    )
    truth, results = COCO(labels), []
    for id_, image in truth.imgs.items():
        path = str(labels.parent / image['file_name'])
        for x in inference_detector(model, path).pred_instances:
            x1, y1, x2, y2 = x.bboxes[0].tolist()
            result = dict(image_id=id_, category_id=x.labels.item() + 1)
            result.update(
                bbox=[x1, y1, x2 - x1, y2 - y1], score=x.scores.item()
            )
            if 'masks' in x:
                (result['segmentation'],) = encode_mask_results(
                    x.masks.numpy()
                )
            results.append(result)
    ap = {}
    for iou_type in iou_types:
        evaluation = COCOeval(truth, truth.loadRes(results), iou_type)
        evaluation.evaluate()
        evaluation.accumulate()
        precision = evaluation.eval['precision'][:, :, :, 0, -1]
        ap[iou_type] = dict(
            zip([*OLD, NEW], 100 * precision.mean(axis=(0, 1)))
        )
    return ap


def compare_with_control(cfg, checkpoint, directory, iou_types):
    """Return the APs after `add` with its defaults, and the control's."""
    classes = [*OLD, NEW]
    train = write_shapes(directory / 'train', classes, 96, 1, SIZE)
    val = write_shapes(directory / 'val', classes, 48, 2, SIZE)
    results = []
    for name, options in dict(
        trained={}, control=dict(epochs=1, lr=1e-12)
    ).items():
        summary = apis.add(
            cfg,
            checkpoint,
            train,
            val,
            method='branch-no-verifier',
            work_dir=directory / name,
            **options,
        )
        results.append(compute_ap(summary, val, iou_types))
        print('\nAP', name, summary['shared'], summary['epochs'], results[-1])
    trained, control = results
    for iou_type in iou_types:
        assert [trained[iou_type][x] for x in OLD] == [
            control[iou_type][x] for x in OLD
        ]
    return trained, control


def test_deformable_detr_learns_boxes(tmp_path):
    cfg = load_small_config(
        'deformable_detr/deformable-detr-refine_r50_16xb2-50e_coco.py'
    )
    model = cfg.model
    model.update(
        num_queries=8, num_feature_levels=2, test_cfg=dict(max_per_img=8)
    )
    model.backbone.update(
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(1, 2),
    )
    model.neck.update(in_channels=[16, 32], out_channels=32, num_outs=2)
    model.neck.norm_cfg.num_groups = 4
    model.encoder.num_layers, model.positional_encoding.num_feats = 1, 16
    model.bbox_head.embed_dims = 32
    for part in iterate_dicts([model.encoder, model.decoder]):
        if 'embed_dims' in part:
            part.update(embed_dims=32)
            part.update({'ffn_drop' if 'ffn_drop' in part else 'dropout': 0.0})
    for part in (
        model.encoder.layer_cfg.self_attn_cfg,
        model.decoder.layer_cfg.cross_attn_cfg,
    ):
        part.update(num_levels=2, num_heads=4)
    checkpoint = train_old_classes(cfg, tmp_path, iters=400, lr=3e-3)
    trained, control = compare_with_control(
        cfg, checkpoint, tmp_path, ['bbox']
    )
    assert trained['bbox'][NEW] > max(50, control['bbox'][NEW] + 30)


def test_mask_rcnn_learns_boxes_and_masks(tmp_path):
    cfg = load_small_config('mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py')
    model = cfg.model
    for part in iterate_dicts([model.neck, model.rpn_head, model.roi_head]):
        for key in part.keys() & {
            'in_channels',
            'out_channels',
            'feat_channels',
            'conv_out_channels',
        }:
            part[key] = 16
    model.backbone.update(
        num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(0, 1)
    )
    model.neck.update(in_channels=[8, 16], num_outs=2)
    model.rpn_head.anchor_generator.update(
        scales=[3], ratios=[1], strides=[4, 8]
    )
    for key in ('bbox_roi_extractor', 'mask_roi_extractor'):
        model.roi_head[key].featmap_strides = [4]
        model.roi_head[key].roi_layer.sampling_ratio = 1
    model.roi_head.mask_head.num_convs = 2
    model.train_cfg.rcnn.sampler.num = 16
    checkpoint = train_old_classes(cfg, tmp_path, iters=200, lr=5e-3)
    iou_types = ['bbox', 'segm']
    trained, control = compare_with_control(
        cfg, checkpoint, tmp_path, iou_types
    )
    # A triangle's box as its mask has an IoU of 0.5, for an AP of at most 10.
    for key in iou_types:
        assert trained[key][NEW] > max(50, control[key][NEW] + 30)
