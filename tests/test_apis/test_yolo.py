"""YOLO through the commands: anchors, pretraining and image labels."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import (
    STEPS,
    build_tiny_config,
    build_yolo_config,
    write_image,
    write_voc_directory,
)
from mmdet.apis import DetInferencer
from mmdet.registry import DATASETS, METRICS
from PIL import Image

from mmdet_cl import InputError, apis
from mmdet_cl.annotations import read_annotations
from mmdet_cl.apis.fingerprints import normalize_config
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.cli import main
from mmdet_cl.config import expand_config, load_config
from mmdet_cl.engine import ContinualRunner

TREE = dict(
    children=dict(round=['capacitor', 'led'], long=['chip', 'resistor'])
)


def test_anchors_equal_means_of_separated_clusters(tmp_path, capsys):
    # VOC boxes are 1-based and inclusive. The images are 100 pixels wide.
    sizes = [(10, 20), (12, 22), (60, 30), (64, 34)]
    objects = [('a', 1, 1, w + 1, h + 1) for w, h in sizes]
    data = write_voc_directory(
        tmp_path, dict(x=[*objects, ('a', 1, 1, 3, 70, 1)])
    )
    plot = tmp_path / 'plots/k.svg'
    options = ['--k', '2', '--size', '200', '--plot', str(plot), '--json']
    assert main(['anchors', str(data), *options]) == 0
    result = json.loads(capsys.readouterr().out)
    assert np.ravel(result['anchors']) == pytest.approx([22, 42, 124, 64])
    ious = [200 / 231, 231 / 264, 1800 / 1984, 1984 / 2176]
    assert result['mean_iou'] == pytest.approx(np.mean(ious))
    assert result['mean_iou_by_k']['4'] == pytest.approx(1)
    assert 'Mean IoU' in plot.read_text()
    with pytest.raises(InputError, match='4 shapes, too few for 5'):
        apis.anchors(data)


def test_voc_anchors_match_published_iou(voc_labels):
    files = sorted(voc_labels.glob('**/VOC2007/ImageSets/Main/trainval.txt'))
    assert apis.anchors(files)['mean_iou'] == pytest.approx(0.61, abs=0.01)


def test_pretraining_at_224_then_448_initializes_detector(boards, tmp_path):
    for split, count in dict(train=4, val=1).items():
        for colour in ('red', 'blue'):
            (tmp_path / split / colour).mkdir(parents=True)
            for i in range(count):
                image = Image.new('RGB', (40 + i, 40), colour)
                image.save(tmp_path / split / colour / f'{i}.png')
    cfg = load_config(
        'yolo/darknet19_1xb128-224-448-170e_imagenet.py',
        {
            'work_dir': str(tmp_path / 'classifier'),
            'model': dict(in_channels=64, num_classes=2),
            'model.backbone.base_channels': 2,
            'model.backbone.norm_cfg': dict(type='BN', momentum=0.9),
            'train_cfg.max_epochs': 6,
            'optim_wrapper.optimizer.lr': 0.02,
            'default_hooks.checkpoint.interval': 6,
        },
    )
    cfg.custom_hooks[0].switch_epoch = 5
    for split in ('train', 'val'):
        cfg[f'{split}_dataloader'].update(num_workers=0, batch_size=8)
        cfg[f'{split}_dataloader'].dataset.data_root = str(tmp_path)
    runner, input_sizes = ContinualRunner.from_cfg(cfg), []
    runner.model.backbone.register_forward_pre_hook(
        lambda layer, args: input_sizes.append(
            layer.training and args[0].size(2)
        )
    )
    pretrained_weights = runner.train().backbone.state_dict()
    assert list(filter(None, input_sizes)) == [224] * 5 + [448]
    assert runner.message_hub.get_scalar('val/accuracy/top1').current() == 100

    start = dict(
        type='Pretrained',
        checkpoint=str(tmp_path / 'classifier/epoch_6.pth'),
        prefix='backbone.',
    )
    options = {
        'work_dir': str(tmp_path / 'detector'),
        'model.backbone.init_cfg': start,
        'optim_wrapper.optimizer.lr': 0,
    }
    model = ContinualRunner.from_cfg(
        build_yolo_config(boards, options)
    ).train()
    for key, weight in model.backbone.named_parameters():
        assert torch.equal(weight, pretrained_weights[key])


@pytest.fixture
def class_dirs(boards, tmp_path):
    """Copy the images of each new class into a class directory."""
    labels = read_annotations(boards / 'ImageSets/Main/train.txt')
    for name in STEPS[1]:
        (tmp_path / 'class_dirs' / name).mkdir(parents=True)
        for image in labels.images:
            if any(box.name == name for box in image.boxes):
                shutil.copy(image.path, tmp_path / 'class_dirs' / name)
    return tmp_path / 'class_dirs'


def test_class_directories_accept_irregular_layout(tmp_path):
    for name in ('train/a.JPG', 'train/more/b.png', 'sea  lion/a.jpg'):
        write_image(tmp_path / name, format='png')
    write_image(tmp_path / '.thumbnails/a.jpg')
    for name in ('README.txt', 'train/._a.JPG', 'train/Thumbs.db'):
        (tmp_path / name).write_text('')
    (tmp_path / 'train/loop').symlink_to(tmp_path)
    steps = apis.split(tmp_path, '1+1')['steps']
    assert steps == [
        dict(classes=['sea lion'], images=1, boxes=0),
        dict(classes=['train'], images=2, boxes=0),
    ]
    with pytest.raises(InputError, match='3 images have labels but no boxes'):
        apis.score(tmp_path, tmp_path, '1+1')


@pytest.mark.parametrize('ratio', [0.25, 4])
def test_boxed_and_unboxed_images_follow_sampling_ratio(
    ratio, boards, class_dirs
):
    dataset = {
        'ann_file': ['ImageSets/Main/train.txt', str(class_dirs)],
        'image_label_ratio': ratio,
    }
    cfg = build_yolo_config(
        boards, {'train_dataloader.dataset': dataset, 'continual.step': 1}
    )
    dataset = DATASETS.build(expand_config(cfg).train_dataloader.dataset)
    batch = [item['data_samples'] for item in dataset]
    counts = Counter('image_labels' in sample for sample in batch)
    assert counts[True] / counts[False] == pytest.approx(ratio, rel=0.02)
    assert len({x.img_path for x in batch}) == 8 + len(
        [*class_dirs.glob('*/*')]
    )
    for sample in batch:
        assert len(sample.gt_instances) or sample.image_labels in ([4], [5])


def test_other_detectors_reject_unboxed_images(boards, class_dirs, tmp_path):
    options = {
        'continual.scenario': dict(steps=[STEPS[1]], classes=None),
        'train_dataloader.dataset.ann_file': str(class_dirs),
    }
    cfg = build_tiny_config(boards, tmp_path / 'out', options)
    with pytest.raises(
        InputError, match='ContinualCenterNetHead cannot learn'
    ):
        ContinualRunner.from_cfg(cfg).train()


def test_run_and_add_accept_image_labels(boards, class_dirs, tmp_path):
    tree = dict(children=dict(TREE['children'], long=['chip', 'resistor']))
    tree['children'].update(resistor=['diode', 'crystal'])
    cfg = build_yolo_config(
        boards,
        {'model.bbox_head.tree': tree, 'model.test_cfg': dict(tree_thr=0.9)},
    )
    base, *runs = apis.run(
        cfg, ['gt-prime', 'auto'], work_dir=tmp_path / 'run'
    )
    assert [len(run['ap']) for run in runs] == [6, 4, 6]

    arguments = (cfg, tmp_path / 'run' / base['checkpoint'], class_dirs)
    with pytest.raises(InputError, match='Give others, with boxes, as --val'):
        apis.add(*arguments, work_dir=tmp_path / 'add')
    summary = apis.add(
        *arguments,
        boards / 'ImageSets/Main/test.txt',
        epochs=1,
        work_dir=tmp_path / 'add',
    )
    assert summary['new_classes'] == STEPS[1]
    rows = read_checkpoint(summary['checkpoint']).weights[
        'bbox_head.conv_cls.weight'
    ]
    assert rows.unflatten(0, (3, 8))[:, 4:6].any()
    inferencer = DetInferencer(summary['config'], summary['checkpoint'], 'cpu')
    image = str(next(class_dirs.glob('*/*')))
    predictions = inferencer(image, return_datasamples=True, return_vis=True)
    names = predictions['predictions'][0].pred_instances.label_names
    assert set(names) <= {'round', 'long'} and names


def test_metric_matches_ancestor_and_descendant_classes(tmp_path):
    classes = ['dog', 'cat', 'terrier', 'poodle']
    labels = {name: [(name, 11, 11, 51, 51)] for name in classes}
    tree = dict(children=dict(animal=classes[:2], dog=classes[2:]))
    cfg = build_yolo_config(
        '',
        {
            'model.bbox_head.tree': tree,
            'continual.scenario.steps': [classes[:2], classes[2:]],
            'continual.step': 1,
            'test_dataloader.dataset.ann_file': str(
                write_voc_directory(tmp_path, labels)
            ),
        },
    )
    metric = METRICS.build(expand_config(cfg).test_evaluator)
    # The only error: the cat is a poodle that outscores the true poodle.
    predictions = dict(
        dog=([0, 2], [0.5, 0.9]),
        cat=([1, 3], [0.5, 0.9]),
        terrier=([0, 2], [0.9, 0.5]),
        poodle=([0, 3], [0.9, 0.5]),
    )
    for name, (labels, scores) in predictions.items():
        instances = dict(
            labels=torch.tensor(labels),
            scores=torch.tensor(scores),
            bboxes=torch.tensor([[10.0, 10, 50, 50]] * 2),
        )
        metric.process({}, [dict(img_id=name, pred_instances=instances)])
    result = metric.evaluate(4)
    ap = [result[f'continual/ap.{name}'] for name in classes]
    assert ap == pytest.approx([100, 100, 100, 50])


def test_tree_file_is_hashed_by_content(tmp_path):
    def normalize_tree(name, text):
        (tmp_path / name).write_text(text)
        return normalize_config(dict(tree=dict(file=str(tmp_path / name))))

    assert (
        normalize_tree('a', 'x -1')
        == normalize_tree('b', 'x -1')
        != normalize_tree('a', 'y -1')
    )


@pytest.mark.parametrize(
    'options, message',
    [
        (
            {'model.bbox_head.stride': 16},
            '`stride` is 16, but its map has 5 rows',
        ),
        (
            {'model.test_cfg': dict(tree_thr=50)},
            r'tree_thr must be in \[0, 1\]',
        ),
        (
            {'model.bbox_head.loss_region.ignore_iou': '0.6'},
            r"ignore_iou must be in \[0, 1\], got '0.6'",
        ),
    ],
)
def test_invalid_settings_are_rejected(options, message, boards, tmp_path):
    cfg = build_yolo_config(boards, dict(options, work_dir=str(tmp_path)))
    with pytest.raises(InputError, match=message):
        ContinualRunner.from_cfg(cfg).train()


def test_tree_config_rejects_flat_checkpoint(boards, tmp_path):
    options = {'model.neck': None, 'model.bbox_head.in_channels': 64}
    cfg = build_yolo_config(boards, dict(options, work_dir=str(tmp_path)))
    ContinualRunner.from_cfg(cfg).train()
    cfg.load_from = str(tmp_path / 'epoch_1.pth')
    cfg.model.bbox_head.tree = TREE
    with pytest.raises(InputError, match='only one has a tree'):
        ContinualRunner.from_cfg(cfg).test()


def test_mosaic_excludes_unboxed_images(boards, class_dirs):
    cfg = build_yolo_config(boards, {'continual.step': 1})
    dataset = cfg.train_dataloader.dataset
    dataset.update(ann_file=str(class_dirs), img_dir='JPEGImages')
    dataset.pipeline.insert(2, dict(type='CachedMosaic'))
    with pytest.raises(InputError, match='cannot be mixed'):
        DATASETS.build(expand_config(cfg).train_dataloader.dataset)


def test_split_and_misspelt_directories_are_rejected(tmp_path):
    for name in ('Train/cat/a.jpg', 'Test/cats/a.jpg'):
        write_image(tmp_path / name)
    with pytest.raises(InputError, match='no labels in a known format'):
        read_annotations(tmp_path)
    cfg = dict(data_root=str(tmp_path), folder='Test', classes_from='Train')
    with pytest.raises(InputError, match="`classes_from` lacks: 'cats'"):
        DATASETS.build(dict(cfg, type='ClassFolderDataset', test_mode=True))
