"""``predict``, ``evaluate``, and the inference that they share."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    MMDET,
    STEPS,
    build_stock_config,
    build_tiny_config,
    save_as_stock,
)
from hypothesis import given
from hypothesis.extra.numpy import arrays
from mmdet.apis import inference_detector
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from PIL import Image
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from scipy.ndimage import binary_fill_holes

from mmdet_cl import apis
from mmdet_cl.annotations import read_annotations
from mmdet_cl.apis.prediction_files import iterate_coco_entries
from mmdet_cl.cli import main
from mmdet_cl.engine.inference import iterate_predictions, load_detector
from mmdet_cl.utils.errors import InputError, InputWarning

CLASSES = ('cat', 'dog', 'ox')
PIPELINE = [
    dict(type='LoadImageFromFile'),
    dict(type='Resize', scale=(64, 64), keep_ratio=True),
    dict(type='LoadAnnotations'),
    dict(type='PackDetInputs'),
]


def write_model(directory, model_cfg):
    """Write a config and a checkpoint with random weights."""
    init_default_scope('mmdet')
    torch.manual_seed(0)
    loader = dict(dataset=dict(type='CocoDataset', pipeline=PIPELINE))
    cfg = Config(dict(model=model_cfg, test_dataloader=loader))
    cfg.dump(directory / 'config.py')
    save_as_stock(directory / 'model.pth', MODELS.build(cfg.model), CLASSES)
    return directory / 'config.py', directory / 'model.pth'


def write_noise(path, size=(80, 60), seed=0, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 3))
    Image.fromarray(pixels.astype('uint8')).resize(size).save(path, **options)
    return path


def read_json(path):
    return json.loads(Path(path).read_text())


@pytest.fixture(scope='module')
def model(tmp_path_factory):
    model_cfg = build_stock_config('retinanet').model
    model_cfg.bbox_head.num_classes = len(CLASSES)
    model_cfg.test_cfg.update(max_per_img=4, nms_pre=20)
    return write_model(tmp_path_factory.mktemp('model'), model_cfg)


@pytest.fixture
def images(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    write_noise(tmp_path / 'in/a/x.jpg', seed=1)
    write_noise(tmp_path / 'in/b/x.jpg', seed=2, exif=exif)
    write_noise(tmp_path / 'in/b/x.png', seed=3)
    return tmp_path / 'in'


def test_batches_equal_stock_inference_on_single_images(model, tmp_path):
    sizes = [(80, 60)] * 4 + [(50, 90), (80, 60)]
    paths = [
        str(write_noise(tmp_path / f'{index}.png', size, index))
        for index, size in enumerate(sizes)
    ]
    detector = load_detector(*model, fast=False)
    batch_sizes = []
    detector.model.backbone.register_forward_pre_hook(
        lambda _, args: batch_sizes.append(len(args[0]))
    )
    samples = list(iterate_predictions(detector, paths))
    assert batch_sizes == [1, 3, 1, 1] and detector.classes == CLASSES
    detector.model.cfg = detector.cfg
    for path, sample in zip(paths, samples, strict=True):
        expected = inference_detector(detector.model, path).pred_instances
        assert sample.img_path == path and len(expected) == 4
        for key, value in expected.items():
            actual = sample.pred_instances[key]
            torch.testing.assert_close(actual, value, atol=1e-3, rtol=1e-4)


def test_loading_is_strict(model):
    options = {'model.bbox_head.num_classes': 80}
    assert load_detector(*model, options).model.bbox_head.num_classes == 3
    with pytest.raises(InputError, match='has 3 classes, but 2 class names'):
        load_detector(*model, old_classes=['a', 'b'])
    with pytest.raises(InputError, match='different architecture'):
        load_detector(*model, {'model.bbox_head.stacked_convs': 7})


def test_a_scenario_is_loaded_at_the_step_of_its_checkpoint(boards, base):
    cfg = build_tiny_config(boards, '', {'continual.step': 1})
    detector = load_detector(cfg, base)
    assert list(detector.classes) == STEPS[0]
    assert detector.model.bbox_head.num_classes == len(STEPS[0])


def test_predictions_are_read_back(model, images, tmp_path, capsys):
    (images / 'broken.jpg').write_bytes(
        (images / 'a/x.jpg').read_bytes()[:-200]
    )
    out_dir = tmp_path / 'out'
    with pytest.warns(InputWarning, match='broken.jpg.*skipped'):
        result = apis.predict(*model, images, out_dir=out_dir)
    assert result['skipped'] == [str(images / 'broken.jpg')]
    assert (result['images'], result['detections']) == (3, 12)
    pictures = sorted((out_dir / 'pictures').rglob('*.jpg'))
    assert [Image.open(x).size for x in pictures] == [
        (80, 60), (60, 80), (80, 60),
    ]  # fmt: skip
    coco = COCO(result['labels'])
    assert len(coco.loadRes(result['results']).anns) == 12
    assert all(x['score'] >= 0.3 for x in coco.anns.values())

    originals = [images / x for x in ('a/x.jpg', 'b/x.jpg', 'b/x.png')]
    moved = shutil.move(out_dir, tmp_path / 'moved') / 'labels.json'
    for image, path in zip(read_annotations(moved).images, originals):
        assert Path(image.path).read_bytes() == path.read_bytes()
    capsys.readouterr()
    arguments = *model, moved, '--work-dir', tmp_path / 'evaluation'
    main(['evaluate', *map(str, arguments)])
    assert 'Tested on 3 images' in capsys.readouterr().out
    assert read_json(tmp_path / 'evaluation/metrics.json')['mean']['ap'] == 100


def test_predict_replaces_only_its_unchanged_outputs(model, images):
    out_dir = images / 'out'
    for _ in range(2):  # the second run does not read the first's pictures
        result = apis.predict(*model, images, out_dir=out_dir)
        assert result['images'] == 3
    other = write_noise(images.parent / 'other/a/x.jpg').parents[1]
    for source, directory, message in (
        (images, images, 'holds an input'),
        (out_dir / 'pictures', out_dir, 'holds an input'),
        (other, out_dir, 'is another image'),
        (images / 'absent', out_dir, 'no such image'),
    ):
        with pytest.raises(InputError, match=message):
            apis.predict(*model, source, out_dir=directory)
    corrected = json.dumps(read_json(result['labels']) | dict(annotations=[]))
    Path(result['labels']).write_text(corrected)
    with pytest.raises(InputError, match='labels.json was edited'):
        apis.predict(*model, images, out_dir=out_dir)
    assert Path(result['labels']).read_text() == corrected


def test_evaluate_matches_classes_by_name(model, images, tmp_path):
    out_dir = tmp_path / 'out'
    result = apis.predict(*model, images, out_dir=out_dir, pictures=False)
    assert not (out_dir / 'pictures').exists()
    dataset = read_json(result['labels'])
    first, *_ = dataset['annotations']
    name = CLASSES[first['category_id'] - 1]
    dataset['categories'] = [dict(id=7, name='x'), dict(id=8, name='yak')]
    dataset['annotations'] = [
        dict(first, id=id_, category_id=id_) for id_ in (7, 8)
    ]
    (data := out_dir / 'renamed.json').write_text(json.dumps(dataset))
    with pytest.raises(InputError, match='labels no class of the model'):
        apis.evaluate(*model, data, out_dir=out_dir)
    result = apis.evaluate(*model, data, out_dir=out_dir, rename=dict(x=name))
    assert result == read_json(out_dir / 'metrics.json')
    assert list(result['classes']) == [name]
    assert result['classes'][name]['recall'] == 100
    assert result['unknown_classes'] == ['yak']
    assert result['unlabelled_classes'] == [x for x in CLASSES if x != name]
    assert 'NOT MEASURED' in (out_dir / 'report.html').read_text()
    data = data.replace(out_dir / 'metrics.json')
    with pytest.raises(InputError, match='was not written by `evaluate`'):
        apis.evaluate(*model, data, out_dir=out_dir)


def test_masks_are_written(images, tmp_path):
    path = MMDET / 'configs/_base_/models/mask-rcnn_r50_fpn.py'
    model_cfg = Config.fromfile(path).model
    model_cfg.backbone.update(depth=18, base_channels=8, stem_channels=8)
    model_cfg.neck.in_channels = [8, 16, 32, 64]
    model_cfg.roi_head.bbox_head.update(num_classes=3, fc_out_channels=8)
    model_cfg.roi_head.mask_head.update(num_classes=3, conv_out_channels=8)
    model_cfg.test_cfg.rpn.max_per_img = 5
    model_cfg.test_cfg.rcnn.update(max_per_img=2, mask_thr_binary=0.01)
    model = write_model(tmp_path, model_cfg)
    result = apis.predict(
        *model, images, out_dir=tmp_path / 'out', score_thr=0
    )
    coco = COCO(result['labels'])
    assert len(coco.anns) == 6
    for entry, row in zip(coco.anns.values(), read_json(result['results'])):
        mask = mask_utils.decode(row['segmentation'])
        assert mask.sum() == entry['area'] > 0
        assert (coco.annToMask(entry) == mask).all()
    for image in read_annotations(result['labels']).images:
        assert all(box.mask for box in image.boxes)


@given(arrays(bool, (5, 6)).filter(np.any))
def test_polygons_cover_exactly_the_mask_without_its_holes(mask):
    mask = mask.repeat(2, 0).repeat(2, 1)
    instances = InstanceData(
        bboxes=np.array([[-3.0, 1, 20, 8]]),
        labels=np.array([0]),
        scores=np.array([0.5]),
        masks=mask[None],
    )
    image = dict(id=1, width=12, height=10)
    ((result, annotation),) = iterate_coco_entries(instances, image)
    assert result['bbox'] == [-3, 1, 23, 7]
    assert annotation['bbox'] == [0, 1, 12, 7]
    rles = mask_utils.frPyObjects(annotation['segmentation'], 10, 12)
    actual = mask_utils.decode(mask_utils.merge(rles))
    assert (actual == binary_fill_holes(mask)).all()
