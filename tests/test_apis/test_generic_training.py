"""Whole runs of detectors that have no dedicated adapter."""

import pytest
import torch
from generic_helpers import build_generic_config, build_old_model
from helpers import STEPS, build_tiny_config, save_as_stock
from mmdet.apis import DetInferencer

from mmdet_cl import InputError
from mmdet_cl.apis import add, run
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.config import load_config
from mmdet_cl.datasets.boards import write_boards

PURE_PYTHON = """
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import CocoDataset
from mmdet.datasets.transforms import LoadAnnotations, PackDetInputs, Resize
from mmdet.models import MaskRCNN
from mmdet.visualization import DetLocalVisualizer
from mmengine.dataset import DefaultSampler

default_scope = None
visualizer = dict(type=DetLocalVisualizer, name='visualizer')
pipeline = [
    dict(type=LoadImageFromFile),
    dict(type=LoadAnnotations, with_mask=True),
    dict(type=Resize, scale=(64, 64), keep_ratio=True),
    dict(type=PackDetInputs),
]
train_dataloader = dict(
    batch_size=2,
    sampler=dict(type=DefaultSampler),
    dataset=dict(type=CocoDataset, ann_file='a.json', pipeline=pipeline),
)
test_dataloader = dict(
    batch_size=1,
    dataset=dict(
        type=CocoDataset,
        ann_file='a.json',
        pipeline=[
            dict(type=LoadImageFromFile),
            dict(type=Resize, scale=(64, 64), keep_ratio=True),
            dict(type=PackDetInputs),
        ],
    ),
)
"""


def build_mask_rcnn_config(data, work_dir, options=()):
    """Return the demo's scenario with a one-level Mask R-CNN."""
    cfg = build_tiny_config(data, work_dir, options)
    model = build_generic_config('mask-rcnn')
    model.backbone = cfg.model.backbone
    model.neck = dict(
        type='FPN',
        in_channels=[16, 32, 64],
        out_channels=32,
        num_outs=2,
        start_level=1,
    )
    model.rpn_head.update(in_channels=32, feat_channels=32)
    model.rpn_head.anchor_generator.update(scales=[2], strides=[8, 16])
    head = model.roi_head
    for extractor in (head.bbox_roi_extractor, head.mask_roi_extractor):
        extractor.update(out_channels=32, featmap_strides=[8])
        extractor.roi_layer.output_size = 4
    head.bbox_head.update(in_channels=32, roi_feat_size=4, fc_out_channels=128)
    head.mask_head.update(in_channels=32, conv_out_channels=8)
    model.train_cfg.rcnn.mask_size = 8
    for part in (model.train_cfg.rpn_proposal, model.test_cfg.rpn):
        part.update(nms_pre=150, max_per_img=50)
    cfg.model = model
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.dataset.pipeline = [
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=(128, 128)),
            dict(type='LoadAnnotations'),
            dict(type='PackDetInputs'),
        ]
    return cfg


def test_run_refuses_a_method_before_the_first_step(boards, tmp_path):
    with pytest.raises(InputError, match="'lwf' needs .* MaskRCNN"):
        run(build_mask_rcnn_config(boards, tmp_path), ['finetune', 'lwf'])
    assert not list(tmp_path.rglob('*.pth'))


def test_add_to_a_mask_model_with_a_pure_python_config(boards, tmp_path):
    model_cfg = build_mask_rcnn_config(boards, tmp_path).model
    config = tmp_path / 'config.py'
    text = repr(model_cfg.to_dict()).replace("'MaskRCNN'", 'MaskRCNN')
    config.write_text(f'{PURE_PYTHON}model = {text}')
    old = build_old_model(model_cfg, 4)
    checkpoint = save_as_stock(tmp_path / 'old.pth', old, STEPS[0])
    out = tmp_path / 'out'
    data = boards / 'ImageSets/Main/test.txt'
    add(config, checkpoint, data, method='gt-prime', epochs=1, work_dir=out)
    new = read_checkpoint(out / 'model.pth')
    assert new.classes == (*STEPS[0], *STEPS[1])
    assert len(new.weights['roi_head.mask_head.conv_logits.bias']) == 6
    assert load_config(out / 'config.py').model.type == 'MaskRCNN'
    inferencer = DetInferencer(str(out / 'config.py'), new.path)
    result = inferencer(
        str(boards / 'JPEGImages/test0000.jpg'), return_datasamples=True
    )
    assert result['predictions'][0].pred_instances.masks.dtype == torch.bool


@pytest.mark.slow
def test_gt_prime_retains_the_classes_of_a_mask_rcnn(tmp_path):
    write_boards(tmp_path / 'data', STEPS, (160, 80), test_size=60)
    options = {
        'train_dataloader.batch_size': 4,
        'train_cfg.max_epochs': 10,
        'optim_wrapper.optimizer.lr': dict(per_step=[2e-3, 1e-3]),
        'default_hooks.checkpoint.interval': -1,
    }
    cfg = build_mask_rcnn_config(tmp_path / 'data', tmp_path, options)
    base, distilled, _, finetuned = run(cfg, ['gt-prime', 'finetune'])
    # One run gave 95.9; 93.2 and 72.8; and 0.
    assert base['map'] > 80
    assert distilled['old'] > 75 and distilled['new'] > 45
    assert finetuned['old'] < 20
