"""Generated shapes with polygons, and small runs of mmdet's zoo configs."""

import copy
import json

import cv2
import numpy as np
import torch
from mmdet.apis import inference_detector
from mmdet.registry import MODELS
from mmdet.structures.mask import mask2bbox
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm

from mmdet_cl.checkpoints import Checkpoint, write_checkpoint
from mmdet_cl.engine.addition.plain_detector import unwrap_detector
from mmdet_cl.models.detector_config import remove_pretrained_init
from mmdet_cl.utils.config_dicts import get_type_name, iterate_dicts

_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
# Polygons in the unit square.
SHAPES = dict(
    disc=np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) / 2 + 0.5,
    square=np.array([[0, 0], [1, 0], [1, 1], [0, 1]]),
    triangle=np.array([[0.5, 0], [1, 1], [0, 1]]),
    wedge=np.array([[0, 0], [1, 0], [0, 1]]),
)
_COLORS = dict(
    disc=(60, 60, 220),
    square=(60, 200, 60),
    triangle=(220, 90, 60),
    wedge=(40, 200, 220),
)
_COUNT_LIMITS = dict(
    max_per_img=20, max_per_image=20, nms_pre=100, num=32, num_queries=50,
    num_dn_queries=10, num_points=256, max_num=20, nms_post=100,
    num_proposals=20,
)  # fmt: skip


def write_shapes(
    directory, names, count, seed=0, size=(128, 96), mask_interval=1
):
    """Write ``count`` images of two shapes each, and return their COCO file.

    Every ``mask_interval``-th object has a polygon; with 0, none has.
    """
    rng, (width, height) = np.random.default_rng(seed), size
    directory.mkdir(parents=True)
    images, annotations = [], []
    for index in range(count):
        pixels = rng.integers(90, 140, (height, width, 3), np.uint8)
        for column in range(2):
            name = names[(index + column * rng.integers(2)) % len(names)]
            extent = rng.uniform(0.55, 0.95, 2) * width / 2
            corner = rng.random(2) * ((width / 2, height) - extent)
            corner[0] += column * width / 2
            polygon = corner + SHAPES[name] * extent
            color = np.add(_COLORS[name], rng.integers(-30, 30, 3)).tolist()
            points = ((polygon - 0.5) * 16).round().astype(np.int32)
            cv2.fillPoly(pixels, [points], color, shift=4)
            annotation = dict(
                id=len(annotations) + 1,
                image_id=index,
                category_id=names.index(name) + 1,
                bbox=[*corner, *extent],
                area=extent.prod(),
                iscrowd=0,
            )
            if mask_interval and len(annotations) % mask_interval == 0:
                annotation['segmentation'] = [polygon.ravel().tolist()]
            annotations.append(annotation)
        cv2.imwrite(str(directory / f'{index}.png'), pixels)
        images.append(
            dict(
                id=index, file_name=f'{index}.png', width=width, height=height
            )
        )
    categories = [dict(id=i, name=x) for i, x in enumerate(names, 1)]
    path = directory / 'labels.json'
    dataset = dict(images=images, annotations=annotations)
    path.write_text(json.dumps(dict(dataset, info={}, categories=categories)))
    return path


def shrink_inputs(cfg, side=64):
    """Reduce the input size, and the counts of proposals and detections."""
    parts = list(iterate_dicts(cfg.model))
    for part in parts:
        for key in part.keys() & _COUNT_LIMITS.keys():
            if isinstance(part[key], int):
                part[key] = min(part[key], _COUNT_LIMITS[key])
    loaders = [cfg.get('train_dataloader'), cfg.get('test_dataloader')]
    for loader in filter(None, loaders):
        loader.update(num_workers=0, persistent_workers=False)
    for part in parts:
        if 'level_paddings' in part:  # SSD's last layers need 300 pixels
            part['level_paddings'] = (1,) * len(part['level_paddings'])
        if get_type_name(part) == 'HourglassNet':
            side = 128  # its stride
        # A softmax over many classes has low scores. SOLO's are not limited.
        if 'score_thr' in part and 'mask_head' not in cfg.model:
            part['score_thr'] = min(part['score_thr'], 1e-4)
    for part in iterate_dicts([loaders, cfg.model.get('data_preprocessor')]):
        for key in ('scale', 'img_scale', 'crop_size', 'size'):
            if isinstance(part.get(key), tuple | list):
                part[key] = side, side
        if 'random_size_range' in part:
            part['random_size_range'] = side, side
        if get_type_name(part) == 'RandomChoiceResize':
            part['scales'] = [(side, side)]
        if isinstance(part.get('border'), tuple):
            part['border'] = -side // 2, -side // 2


def _narrow_backbone(backbone):
    match get_type_name(backbone):
        case 'ResNet' if not backbone.get('dcn') and not backbone.get(
            'plugins'
        ):
            width = 32 if 'num_groups' in backbone.get('norm_cfg', {}) else 8
            backbone.update(depth=18, base_channels=width, stem_channels=width)
        case 'Res2Net':
            backbone.depth = 50
        case 'CSPDarknet' | 'CSPNeXt':
            backbone.update(widen_factor=0.125, deepen_factor=0.1)
        case 'SwinTransformer':
            backbone.update(embed_dims=24, depths=[2] * 4)
        case 'HourglassNet':
            backbone.update(stage_channels=[32] * 6, stage_blocks=[1] * 6)
            backbone.num_stacks = 1
        case 'HRNet':
            for stage in backbone.extra.values():
                stage.num_modules = 1
                stage.num_blocks = (1,) * stage.num_branches


def narrow_network(cfg):
    """Give the model of ``cfg`` fewer channels and layers, in place."""
    model = cfg.model.get('detector', cfg.model)
    parts = list(
        iterate_dicts([x for k, x in model.items() if k != 'backbone'])
    )
    # Transformers and corner heads have constants that suit 256 channels.
    is_fixed = model.type == 'CornerNet' or any(
        x.keys() & {'embed_dims', 'num_proposals'} for x in parts
    )
    for part in parts:
        for key, value in part.items():
            if key.endswith(('fc_out_channels', 'feedforward_channels')):
                part[key] = 64
            elif key.endswith('channels') and value == 256 and not is_fixed:
                part[key] = 64
            elif key in ('num_layers', 'stack_times', 'num_blocks'):
                part[key] = min(value, 2)
            elif key == 'dynamic_conv_cfg':
                value.feat_channels = 4
            elif key == 'num_feat_levels':  # one for each hourglass
                part[key] = 1
    consumer = model.get('neck') or model.get('panoptic_head')
    consumer = consumer[0] if isinstance(consumer, list) else consumer
    if not consumer and model.type != 'CornerNet':
        return
    original = copy.deepcopy(model.backbone)
    _narrow_backbone(model.backbone)
    if consumer and model.backbone != original:
        with torch.no_grad():
            backbone = revert_sync_batchnorm(MODELS.build(model.backbone))
            features = backbone(torch.zeros(2, 3, 64, 64))
        widths = [x.size(1) for x in features]
        is_single = isinstance(consumer.in_channels, int)
        consumer.in_channels = widths[-1] if is_single else widths


def write_random_model(cfg, path):
    """Save random weights for ``cfg``, and return the detector in eval mode.

    Without ``init_weights`` the scores are near 0.5, so there are detections.
    """
    plain = copy.deepcopy(cfg.to_dict())
    unwrap_detector(plain, Checkpoint('', '', {}, (), {}))
    remove_pretrained_init(plain['model'])
    model = revert_sync_batchnorm(MODELS.build(Config(plain).model))
    for name, parameter in model.named_parameters():
        if 'rtm_reg' in name and name.endswith('bias'):
            parameter.data.fill_(1)  # RTMDet's boxes would have no area
        if not parameter.abs().max() < 10:  # uninitialised memory
            parameter.data.normal_(std=0.02)
    for module in model.modules():
        if hasattr(module, 'init_proposal_bboxes'):  # or sizes are negative
            module.init_weights()
        if type(module).__name__ == 'DIIHead':  # or boxes leave the image
            module.fc_reg.weight.data *= 0.01
        if hasattr(module, 'weight_gamma'):  # ConvAWS has weights of this std
            module.weight_gamma.fill_(0.5 / module.weight[0].numel() ** 0.5)
    heads = [x for key, x in plain['model'].items() if key.endswith('_head')]
    class_count = next(
        count
        for part in iterate_dicts([x for x in heads if 'RPN' not in x['type']])
        if (count := part.get('num_classes', part.get('num_things_classes')))
        and 'Semantic' not in part['type']
    )
    classes = [f'class {index}' for index in range(class_count)]
    weights = model.state_dict()
    if 'semi_train_cfg' in cfg.model:
        weights = {
            f'{role}.{key}': tensor
            for role in ('student', 'teacher')
            for key, tensor in weights.items()
        }
    write_checkpoint(path, weights, classes)
    model.cfg, model.dataset_meta = cfg, dict(classes=classes)
    return model.eval()


def assert_old_detections_equal(model, frozen, image):
    """Compare the old classes' detections exactly, and return all of them."""
    frozen.cfg = model.cfg  # a test pipeline that needs no label file
    merged, expected = (
        inference_detector(x, str(image)).pred_instances
        for x in (model, frozen)
    )
    actual = merged[merged.labels < len(frozen.dataset_meta['classes'])]
    expected = expected[expected.scores.argsort(descending=True, stable=True)]
    assert torch.equal(actual.scores, expected.scores)
    assert actual.labels.tolist() == expected.labels.tolist()
    assert ('masks' in actual) == ('masks' in expected)
    if 'masks' in expected and len(expected):
        assert torch.equal(actual.masks, expected.masks)
        if not expected.bboxes.any():  # SOLO
            expected.bboxes = mask2bbox(expected.masks)
    assert torch.equal(actual.bboxes, expected.bboxes)
    return merged
