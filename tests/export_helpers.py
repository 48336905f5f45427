"""Narrow detectors with varied scores, saved as `export` takes them."""

import numpy as np
import onnx
import torch
from helpers import MMDET, build_model_config, save_as_stock
from mmdet.registry import MODELS
from mmengine.config import Config
from PIL import Image

from mmdet_cl.deployment.evaluator import Evaluator
from mmdet_cl.deployment.graph import use_standard_layers
from mmdet_cl.deployment.sample_images import generate_image
from mmdet_cl.deployment.verification import CheckSummary, compare_detections
from mmdet_cl.engine.inference import iterate_predictions, load_detector
from mmdet_cl.utils.config_dicts import iterate_dicts

CLASSES = ('cat', 'crème "brûlée"', 'dog')
ZOO = {
    'ATSSHead': 'atss/atss_r50_fpn_1x_coco.py',
    'AutoAssignHead': 'autoassign/autoassign_r50-caffe_fpn_1x_coco.py',
    'CenterNetHead': 'centernet/centernet_r18-dcnv2_8xb16-crop512-140e_coco.py',  # noqa: E501
    'DDODHead': 'ddod/ddod_r50_fpn_1x_coco.py',
    'FCOSHead': 'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py',
    'FoveaHead': 'foveabox/fovea_r50_fpn_4xb4-1x_coco.py',
    'FreeAnchorRetinaHead': 'free_anchor/freeanchor_r50_fpn_1x_coco.py',
    'FSAFHead': 'fsaf/fsaf_r50_fpn_1x_coco.py',
    'GFLHead': 'gfl/gfl_r50_fpn_1x_coco.py',
    'NASFCOSHead': 'nas_fcos/nas-fcos_r50-caffe_fpn_nashead-gn-head_4xb4-1x_coco.py',  # noqa: E501
    'RepPointsHead': 'reppoints/reppoints-moment_r50_fpn_1x_coco.py',
    'RetinaHead': 'retinanet/retinanet_r50_fpn_1x_coco.py',
    'RetinaSepBNHead': 'nas_fpn/retinanet_r50_fpn_crop640-50e_coco.py',
    'RTMDetSepBNHead': 'rtmdet/rtmdet_tiny_8xb32-300e_coco.py',
    'SSDHead': 'ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py',
    'TOODHead': 'tood/tood_r50_fpn_1x_coco.py',
    'VFNetHead': 'vfnet/vfnet_r50_fpn_1x_coco.py',
    'YOLOFHead': 'yolof/yolof_r50-c5_8xb8-1x_coco.py',
    'YOLOV3Head': 'yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py',
    'YOLOXHead': 'yolox/yolox_tiny_8xb8-300e_coco.py',
}
OWN = {'ContinualCenterNetHead': 'centernet', 'YOLOv2Head': 'yolov2'}


def build_config(head_name):
    """Return a narrow model with `head_name`, and a small test pipeline."""
    if head_name in OWN:
        model = build_model_config(OWN[head_name])
        pipeline = [
            dict(type='LoadImageFromFile'),
            dict(type='CenterFit', size=96, pad_val=128),
            dict(
                type='PackDetInputs',
                meta_keys=('ori_shape', 'img_shape', 'scale_factor', 'border'),
            ),
        ]
    else:
        cfg = Config.fromfile(MMDET / 'configs' / ZOO[head_name])
        model, pipeline = cfg.model, cfg.test_dataloader.dataset.pipeline
        narrow_network(model)
        for step in pipeline:
            for key in step.keys() & {'scale', 'size'}:
                step[key] = (192, 128 if len(set(step[key])) == 2 else 192)
    model.bbox_head.num_classes = len(CLASSES)
    dataset = dict(type='CocoDataset', ann_file='absent', pipeline=pipeline)
    return Config(dict(model=model, test_dataloader=dict(dataset=dataset)))


def narrow_network(model):
    widths = [8, 16, 32, 64]
    if model.backbone.type == 'ResNet':
        model.backbone.update(depth=18, base_channels=8, stem_channels=8)
        inputs = model.neck.in_channels
        is_pyramid = isinstance(inputs, list)
        model.neck.in_channels = widths[-len(inputs) :] if is_pyramid else 64
    elif model.backbone.type in ('CSPDarknet', 'CSPNeXt'):
        model.backbone.widen_factor = 0.125
        model.neck.in_channels = [32, 64, 128]
    else:
        return
    if 'out_channels' in model.neck:
        model.neck.out_channels = 64
        model.bbox_head.update(in_channels=64, feat_channels=64)
    if 'stacked_convs' in model.bbox_head:
        model.bbox_head.stacked_convs = 1
    for part in iterate_dicts(model):
        part.pop('init_cfg', None)


@torch.no_grad()
def randomize_weights(model):
    """Give `model` outputs that vary with the position, so that none tie."""
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
            layer.momentum, layer.eps = 1.0, 0.05
            layer.weight.uniform_(0.5, 1.5)
            layer.training = True
        elif name.endswith('conv_offset'):
            layer.weight.normal_(std=0.02)
        elif name.endswith('wh_head'):
            layer[-1].bias.fill_(4)
    images = [torch.tensor(generate_image(x, x)) for x in (96, 160, 192)]
    batch = dict(inputs=[x.permute(2, 0, 1) for x in images])
    model._forward(model.data_preprocessor(batch)['inputs'])
    for key, tensor in model.state_dict().items():
        if key.endswith('running_var'):
            tensor += 0.05  # the checkpoint does not store `eps`
    return model.eval()


def save_detector(directory, cfg, model=None, classes=CLASSES):
    """Write a checkpoint for `cfg`; return the arguments of `export`."""
    if model is None:
        torch.manual_seed(0)
        model = randomize_weights(MODELS.build(cfg.model).eval())
    return cfg, save_as_stock(directory / 'model.pth', model, classes)


def write_images(directory):
    """Write a small and a narrow image, of sizes that `export` never uses."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / '0.png', directory / '1.png']
    for path, size in zip(paths, [(61, 83), (257, 101)]):
        Image.fromarray(generate_image(*size)).save(path)
    return paths


def run_file(proto, image):
    """Return the boxes, scores and labels of an RGB `image`, as tensors."""
    values = Evaluator(proto).compute_values(dict(image=image))
    return [torch.tensor(values[x]) for x in ('boxes', 'scores', 'labels')]


def assert_file_matches(file, cfg, checkpoint, paths):
    """Compare `file` with ordinary inference, and return the labels found."""
    detector = load_detector(cfg, checkpoint, fast=False)
    use_standard_layers(detector.model)
    proto, summary, labels = onnx.load(file), CheckSummary(), set()
    for path, sample in zip(paths, iterate_predictions(detector, paths)):
        found = sample.pred_instances.cpu()
        actual = run_file(proto, np.array(Image.open(path)))
        expected = found.bboxes, found.scores, found.labels
        compare_detections(actual, expected, 1000, summary)
        labels.update(found.labels.tolist())
    assert summary.detection_count >= 10
    return labels
