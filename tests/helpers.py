"""Test inputs, and reference implementations of the paper's equations."""

import copy
import json
import math
import os
import subprocess
import sys
import zlib
from pathlib import Path

import mmdet
import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.structures import InstanceData
from PIL import Image

from mmdet_cl import config_path
from mmdet_cl.config import load_config
from mmdet_cl.models import BoxBatch, HeadOutputs, get_adapter_class

ROOT = Path(__file__).parent.parent
MMDET = Path(mmdet.__file__).parent / '.mim'
STEPS = [['capacitor', 'chip', 'led', 'resistor'], ['crystal', 'diode']]
SIDE = 64  # of test inputs, in pixels; CenterNet's maps are then 16x16
STOCK = {
    'retinanet': 'retinanet/retinanet_r50_fpn_1x_coco.py',
    'fcos': 'fcos/fcos_r50-caffe_fpn_gn-head-center-normbbox-centeronreg-giou_1x_coco.py',  # noqa: E501
    'atss': 'atss/atss_r50_fpn_1x_coco.py',
    'gfl': 'gfl/gfl_r50_fpn_1x_coco.py',
    'rtmdet': 'rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
    'yolox': 'yolox/yolox_tiny_8xb8-300e_coco.py',
    'faster-rcnn': 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
    'cascade-rcnn': 'cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py',
    'dino': 'dino/dino-4scale_r50_8xb2-12e_coco.py',
}


def run_python(*args, **kwargs):
    """Run Python in a new process, and return its standard output."""
    process = subprocess.run(
        [sys.executable, *map(str, args)],
        text=True,
        capture_output=True,
        timeout=400,
        **kwargs,
    )
    assert process.returncode == 0, (
        process.stdout[-2000:] + process.stderr[-4000:]
    )
    return process.stdout


def run_distributed(*args, **kwargs):
    """Run :func:`run_python` in two distributed CPU processes."""
    paths = [str(ROOT / 'tests'), *sys.path]
    env = dict(CUDA_VISIBLE_DEVICES='', PYTHONPATH=os.pathsep.join(paths))
    return run_python(
        '-m',
        'torch.distributed.run',
        '--nproc-per-node=2',
        '--nnodes=1',
        '--rdzv-backend=c10d',
        '--rdzv-endpoint=127.0.0.1:0',
        '--local-addr=127.0.0.1',
        *args,
        env=os.environ | env,
        **kwargs,
    )


def build_tiny_config(boards, work_dir, options=()):
    """Return the demo's config, with GT′ and one short epoch."""
    cfg = Config.fromfile(config_path('demo/boards.py'))
    cfg.merge_from_dict(
        {
            'work_dir': str(work_dir),
            'continual.method.name': 'gt-prime',
            'train_cfg.max_epochs': 1,
            'train_dataloader.batch_size': 4,
            'train_dataloader.dataset.data_root': str(boards),
            'test_dataloader.dataset.data_root': str(boards),
            'default_hooks.checkpoint.interval': 1,
        }
    )
    cfg.merge_from_dict(copy.deepcopy(dict(options)))
    return cfg


def build_rcnn_config(boards, options=()):
    """Return a narrow RNOL config on the boards, with three steps."""
    cfg = load_config('rnol/faster-rcnn_r18_1xb8-256_voc07-small-19+1.py')
    demo = load_config('demo/boards.py')
    cfg.model.backbone.update(base_channels=8, stem_channels=8, init_cfg=None)
    cfg.model.neck.in_channels = [32, 64]
    cfg.continual.update(
        scenario=dict(classes=STEPS[0] + STEPS[1], steps='4+1+1'),
        curve=[1, 1000],
    )
    cfg.train_cfg.max_epochs = 1
    cfg.val_dataloader = cfg.val_cfg = cfg.val_evaluator = None
    for split in ('train', 'test'):
        dataset = cfg[f'{split}_dataloader'].dataset
        dataset.data_root = str(boards)
        dataset.ann_file = demo[f'{split}_dataloader'].dataset.ann_file
        for step in dataset.pipeline:
            step.update(dict(scale=(96, 96)) if 'scale' in step else {})
    cfg.merge_from_dict(dict(options))
    return cfg


def build_stock_config(model_name):
    """Return one of mmdet's COCO configs, with a narrow network."""
    cfg = Config.fromfile(MMDET / 'configs' / STOCK[model_name])
    model = cfg.model
    model.backbone.init_cfg = None
    if model_name in ('rtmdet', 'yolox'):
        model.backbone.widen_factor = 0.125
        model.neck.update(in_channels=[32, 64, 128], out_channels=32)
    else:
        model.backbone.update(depth=18, base_channels=8, stem_channels=8)
        widths = [8, 16, 32, 64][-len(model.neck.in_channels) :]
        model.neck.in_channels = widths
    if model_name == 'dino':  # its positional encoding always has 256 channels
        model.num_queries = model.test_cfg.max_per_img = 20
        model.dn_cfg.group_cfg.num_dn_queries = 4
        for part in (model.encoder, model.decoder):
            part.num_layers = 2
            part.layer_cfg.ffn_cfg.feedforward_channels = 16
        return cfg
    model.neck.out_channels = 32
    if 'bbox_head' in model:
        model.bbox_head.update(
            in_channels=32,
            feat_channels=32 if model_name in ('rtmdet', 'yolox') else 64,
            stacked_convs=1,
        )
        return cfg
    model.rpn_head.update(in_channels=32, feat_channels=32)
    model.roi_head.bbox_roi_extractor.out_channels = 32
    heads = model.roi_head.bbox_head
    for head in heads if isinstance(heads, list) else [heads]:
        head.update(in_channels=32, fc_out_channels=16)
    model.train_cfg.rpn.allowed_border = -1  # images here are tiny
    model.train_cfg.rpn_proposal.max_per_img = 40
    model.test_cfg.rpn.max_per_img = 40
    return cfg


def build_yolo_config(boards='', options=()):
    """Return a narrow YOLOv2 config on the boards, with two short steps."""
    cfg = load_config('yolo/yolov2_darknet19_1xb8-ms-128-192_boards.py')
    cfg.continual.scenario.update(steps=STEPS, protocol='disjoint-latest')
    cfg.model.backbone.base_channels = 2
    cfg.model.neck.update(in_channels=(32, 64), out_channels=32)
    cfg.model.bbox_head.in_channels = 32
    cfg.train_cfg.max_epochs = 1
    for split in ('train', 'test'):
        cfg[f'{split}_dataloader'].dataset.data_root = str(boards)
    cfg.merge_from_dict(copy.deepcopy(dict(options)))
    return cfg


def build_model_config(model_name='centernet'):
    """Return a small model's config, stock except centernet and yolov2."""
    if model_name == 'yolov2':
        return build_yolo_config().model
    if model_name in STOCK:
        return build_stock_config(model_name).model
    cfg = Config.fromfile(config_path('demo/boards.py')).model
    cfg.precision = 'float32'
    if model_name == 'stock-centernet':
        cfg.type, cfg.bbox_head.type = 'CenterNet', 'CenterNetHead'
        del (
            cfg.precision,
            cfg.bbox_head.heatmap_prior,
            cfg.bbox_head.size_prior,
        )
    return cfg


def build_model(cfg, num_classes):
    """Build a model in eval mode, with random biases and statistics."""
    cfg = copy.deepcopy(cfg)
    get_adapter_class(cfg).set_num_classes(cfg, num_classes)
    model = MODELS.build(cfg)
    for key, tensor in model.state_dict().items():
        if (
            tensor.is_floating_point()
            and tensor.dim() == 1
            and 'integral' not in key
        ):
            tensor.uniform_(
                *(0.5, 1.5)
                if key.endswith(('running_var', 'weight'))
                else (-0.3, 0.3)
            )
    if hasattr(model, 'level_embed'):  # DINO leaves it to init_weights
        model.level_embed.data.normal_()
    model.eval()
    return model


def build_detector(model_name):
    """Build a model that has detections, with unsaturated scores."""
    model = build_model(build_model_config(model_name), 3)
    if 'centernet' in model_name:
        model.bbox_head.wh_head[-1].bias.data.fill_(4)
    if model_name == 'yolox':
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.running_var.fill_(4)
    return model


@torch.no_grad()
def predict_instances(model, images):
    """Return the detections of one image, on the CPU."""
    (sample,) = build_samples([[]])
    sample.set_metainfo(dict(border=(0, SIDE, 0, SIDE)))
    result = model(images, [sample], mode='predict')[0].pred_instances
    assert result.scores.dtype == result.bboxes.dtype == torch.float32
    return result.cpu()


def assert_detections_match(
    actual, expected, score_atol=1e-4, bbox_atol=1e-2, count=5, max_unmatched=0
):
    """Assert that each side's top ``count`` detections are in the other.

    A match has the same label, and a close box and score. Detections are
    matched instead of compared by rank, since tied scores have no order.
    """
    count = min(count, len(expected))
    assert count >= 2
    top_scores = (x.scores.topk(count).values for x in (actual, expected))
    torch.testing.assert_close(*top_scores, atol=score_atol, rtol=0)
    for source, target in ((expected, actual), (actual, expected)):
        top = source[source.scores.topk(count).indices]
        bbox_errors = (top.bboxes[:, None] - target.bboxes).abs().amax(dim=2)
        matches = (
            (top.labels[:, None] == target.labels)
            & ((top.scores[:, None] - target.scores).abs() <= score_atol)
            & (bbox_errors <= bbox_atol)
        )
        unmatched = top[~matches.any(dim=1)]
        assert len(unmatched) <= max_unmatched, unmatched


def build_instances(rows):
    """Build instances from rows of (x1, y1, x2, y2, label)."""
    table = torch.tensor(rows, dtype=torch.float32).reshape(-1, 5)
    return InstanceData(bboxes=table[:, :4], labels=table[:, 4].long())


def build_box_batch(images):
    return BoxBatch.from_instances([build_instances(rows) for rows in images])


def build_samples(images):
    shape = (SIDE, SIDE)
    meta = dict(
        batch_input_shape=shape,
        img_shape=shape,
        pad_shape=shape,
        ori_shape=shape,
        scale_factor=(1, 1),
    )
    return [
        DetDataSample(metainfo=meta, gt_instances=build_instances(rows))
        for rows in images
    ]


def build_random_outputs(batch, classes):
    maps = [torch.randn(batch, c, 16, 16) for c in (classes, 2, 2)]
    logits, wh, offset = (x.requires_grad_() for x in maps)
    features = {
        name: [torch.rand(batch, 3, 16, 16)]
        for name in ('neck', 'heatmap', 'wh', 'offset')
    }
    return HeadOutputs(
        [logits],
        dict(wh=[wh], offset=[offset]),
        features,
        [s.metainfo for s in build_samples([[]] * batch)],
    )


def build_teacher_outputs(images, classes):
    """Build maps that decode to rows of (x1, y1, x2, y2, label, score)."""
    outputs = build_random_outputs(len(images), classes)
    logits, wh, offset = (x.requires_grad_(False) for x in get_maps(outputs))
    logits -= 10
    for i, rows in enumerate(images):
        for x1, y1, x2, y2, label, score in rows:
            x, y = (x1 + x2) / 8, (y1 + y2) / 8
            logits[i, label, int(y), int(x)] = math.log(score / (1 - score))
            wh[i, :, int(y), int(x)] = torch.tensor([x2 - x1, y2 - y1]) / 4
            offset[i, :, int(y), int(x)] = torch.tensor([x % 1, y % 1])
    return outputs


def get_maps(outputs):
    return (
        outputs.logits[0],
        outputs.regression['wh'][0],
        outputs.regression['offset'][0],
    )


def compute_official_radius(w, h, overlap=0.7):
    """Return CornerNet's radius, with the official uncorrected roots."""
    w, h = math.ceil(w), math.ceil(h)
    cases = [
        (1, w + h, w * h * (1 - overlap) / (1 + overlap)),
        (4, 2 * (w + h), (1 - overlap) * w * h),
        (4 * overlap, -2 * overlap * (w + h), (overlap - 1) * w * h),
    ]
    return int(
        min((b + math.sqrt(b * b - 4 * a * c)) / 2 for a, b, c in cases)
    )


def compute_reference_loss(outputs, images, first_class=0):
    """Return the heatmap, size and offset terms of Eq. 2, cell by cell."""
    logits, wh, offset = (
        x.detach().double().numpy() for x in get_maps(outputs)
    )
    target = np.zeros_like(logits)
    size_error = offset_error = count = 0
    for i, rows in enumerate(images):
        for x1, y1, x2, y2, label in rows:
            if label < first_class:
                continue
            w, h = (x2 - x1) / 4, (y2 - y1) / 4
            (x, dx), (y, dy) = (
                divmod((x1 + x2) / 8, 1),
                divmod((y1 + y2) / 8, 1),
            )
            x, y, r = int(x), int(y), compute_official_radius(w, h)
            for row, col in np.ndindex(16, 16):
                if abs(row - y) <= r and abs(col - x) <= r:
                    value = math.exp(
                        -((row - y) ** 2 + (col - x) ** 2)
                        / (2 * ((2 * r + 1) / 6) ** 2)
                    )
                    index = (i, label, row, col)
                    target[index] = max(target[index], value)
            size_error += abs(wh[i, :, y, x] - (w, h)).sum()
            offset_error += abs(offset[i, :, y, x] - (dx, dy)).sum()
            count += 1
    focal = 0
    for logit, y in zip(
        logits[:, first_class:].flat, target[:, first_class:].flat
    ):
        p = 1 / (1 + math.exp(-logit))
        focal -= (
            (1 - p) ** 2 * math.log(p)
            if y == 1
            else (1 - y) ** 4 * p**2 * math.log(1 - p)
        )
    pairs = 2 * max(count, 1)
    return (
        focal / max((target == 1).sum(), 1),
        size_error / pairs,
        offset_error / pairs,
    )


def build_voc_xml(objects, size=(100, 80)):
    """Build XML from rows of (name, xmin, ymin, xmax, ymax[, difficult])."""
    text = '<annotation>'
    if size:
        text += (
            f'<size><width>{size[0]}</width><height>{size[1]}</height></size>'
        )
    for name, x1, y1, x2, y2, *difficult in objects:
        text += (
            f'<object><name>{name}</name>'
            f'{"".join(f"<difficult>{d}</difficult>" for d in difficult)}'
            f'<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax>'
            f'<ymax>{y2}</ymax></bndbox></object>'
        )
    return text + '</annotation>'


def write_image(path, size=(100, 80), mode='RGB', seed=0, **options):
    """Write deterministic noise of ``size`` (width, height)."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 256, (*size[::-1], 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).convert(mode).save(path, **options)
    return path


def write_voc_directory(directory, images, size=(100, 80)):
    """Write images and their XML files to one directory, as labelImg does."""
    for id_, objects in images.items():
        # Distinct pixels, since copies of training images are not tested on.
        seed = zlib.crc32(os.fsencode(f'{directory.name}/{id_}'))
        write_image(directory / f'{id_}.jpg', size, seed=seed)
        (directory / f'{id_}.xml').write_text(
            build_voc_xml(objects, size), 'utf-8'
        )
    return directory


def save_as_stock(path, model, classes):
    """Save a checkpoint with the objects that mmengine's runner pickles."""
    hub = MessageHub('stock')
    hub.update_scalar('train/loss', 0.5)
    meta = dict(dataset_meta=dict(classes=tuple(classes)), seed=np.int64(1))
    torch.save(
        dict(
            meta=meta,
            state_dict=model.state_dict(),
            message_hub=hub.state_dict(),
        ),
        path,
    )
    return path


def write_voc(root, images):
    """Write labels by image id, and return the image-set file."""
    for directory in ('Annotations', 'ImageSets/Main', 'JPEGImages'):
        (root / directory).mkdir(parents=True)
    for id_, objects in images.items():
        (root / f'Annotations/{id_}.xml').write_text(
            build_voc_xml(objects), 'utf-8'
        )
        write_image(root / f'JPEGImages/{id_}.jpg')
    (root / 'ImageSets/Main/all.txt').write_text('\n'.join(images))
    return root / 'ImageSets/Main/all.txt'


def write_coco(path, categories, boxes):
    """Write JSON from rows of (image id, category id, xywh[, crowd])."""
    ids = list(dict.fromkeys(row[0] for row in boxes))
    for id_ in ids:
        write_image(path.parent / f'{id_}.jpg', (200, 200))
    path.write_text(
        json.dumps(
            dict(
                info={},
                categories=[
                    dict(id=i, name=name) for i, name in categories.items()
                ],
                images=[
                    dict(id=i, file_name=f'{i}.jpg', width=200, height=200)
                    for i in ids
                ],
                annotations=[
                    dict(
                        id=i,
                        image_id=image,
                        category_id=category,
                        bbox=bbox,
                        area=bbox[2] * bbox[3],
                        iscrowd=sum(crowd),
                    )
                    for i, (image, category, bbox, *crowd) in enumerate(
                        boxes, 1
                    )
                ],
            )
        )
    )
    return path
