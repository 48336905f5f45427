"""`add` on narrow versions of mmdet's zoo configs."""

import pytest
import torch
from helpers import MMDET
from mmdet.apis import init_detector
from mmengine.config import Config
from mmengine.runner import Runner
from zoo_helpers import (
    assert_old_detections_equal,
    narrow_network,
    shrink_inputs,
    write_random_model,
    write_shapes,
)

from mmdet_cl import InputError, apis
from mmdet_cl.checkpoints import write_checkpoint
from mmdet_cl.config import load_config

MASK_RCNN = 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py'
NEW = ['triangle', 'wedge']


def add_shapes(name, directory, dinov2, shared, mask_interval=1):
    """Return the summary of `add`, and the detections of its model."""
    cfg = load_config(MMDET / 'configs' / name)
    shrink_inputs(cfg)
    narrow_network(cfg)
    frozen = write_random_model(cfg, directory / 'old.pth')
    verifier = dict(checkpoint=str(dinov2))
    # Three images in batches of two, so that the last batch has one.
    summary = apis.add(
        cfg,
        directory / 'old.pth',
        write_shapes(directory / 'train', NEW, 3, mask_interval=mask_interval),
        write_shapes(
            directory / 'val', NEW, 1, 1, mask_interval=mask_interval
        ),
        method=dict(
            name='branch', branch=dict(shared=shared, verifier=verifier)
        ),
        keep_old_labels=True,
        epochs=1,
        batch_size=2,
        work_dir=directory / 'out',
    )
    model = init_detector(
        summary['config'], summary['checkpoint'], 'none', 'cpu'
    )
    assert model.branches[0].shared == shared
    detections = assert_old_detections_equal(
        model, frozen, directory / 'val/0.png'
    )
    is_old = detections.labels < len(frozen.dataset_meta['classes'])
    assert is_old.any()
    return summary, detections[~is_old]


@pytest.mark.parametrize(
    'name, shared',
    [
        ('ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py', 'none'),
        ('yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py', 'backbone'),
        ('detr/detr_r18_8xb2-500e_coco.py', 'backbone'),
        ('deformable_detr/deformable-detr_r50_16xb2-50e_coco.py', 'none'),
        ('tood/tood_r50_fpn_1x_coco.py', 'neck'),
        ('vfnet/vfnet_r50_fpn_1x_coco.py', 'backbone'),
        ('rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py', 'backbone'),
        ('htc/htc_r50_fpn_1x_coco.py', 'backbone'),
        ('solov2/solov2-light_r18_fpn_ms-3x_coco.py', 'backbone'),
        ('ld/ld_r18-gflv1-r101_fpn_1x_coco.py', 'backbone'),
        pytest.param(
            'tridentnet/tridentnet_r50-caffe_1x_coco.py',
            'neck',  # it has none, so this shares the backbone
            marks=pytest.mark.slow,
        ),
    ],
)
def test_old_detections_are_unchanged(name, shared, dinov2, tmp_path):
    add_shapes(name, tmp_path, dinov2, shared)


@pytest.mark.parametrize('mask_interval', [0, 1, 2])
def test_mask_rcnn_accepts_labels_with_any_polygons(
    mask_interval, dinov2, tmp_path
):
    summary, added = add_shapes(
        MASK_RCNN, tmp_path, dinov2, 'backbone', mask_interval
    )
    assert len(added) and added.masks.shape == (len(added), 96, 128)
    cfg = Config.fromfile(summary['config'])
    cfg.update(
        work_dir=str(tmp_path / 'test'), load_from=summary['checkpoint']
    )
    metrics = Runner.from_cfg(cfg).test()
    assert 'coco/bbox_mAP' in metrics
    assert ('coco/segm_mAP' in metrics) == (mask_interval == 1)


@pytest.mark.parametrize(
    'name, message',
    [
        ('rpn/rpn_r50_fpn_1x_coco.py', 'RPN .* proposals without classes'),
        ('fast_rcnn/fast-rcnn_r50_fpn_1x_coco.py', 'proposals from a file'),
        ('panoptic_fpn/panoptic-fpn_r50_fpn_1x_coco.py', 'not stuff classes'),
        (
            'glip/glip_atss_swin-t_a_fpn_dyhead_pretrain_obj365.py',
            'text prompt',
        ),
        ('crowddet/crowddet-rcnn_r50_fpn_8xb2-30e_crowdhuman.py', 'one class'),
    ],
)
def test_unsupported_detectors_are_refused(name, message, tmp_path):
    write_checkpoint(tmp_path / 'old.pth', dict(weight=torch.ones(1)), ['a'])
    with pytest.raises(InputError, match=message):
        apis.add(
            MMDET / 'configs' / name,
            tmp_path / 'old.pth',
            write_shapes(tmp_path / 'data', NEW, 6),
            work_dir=tmp_path / 'out',
        )
    assert not (tmp_path / 'out').exists()
