"""A real two-step training, through mmdet's unedited tools."""

import json

import pytest
import torch
from helpers import MMDET, STEPS, run_distributed, run_python
from mmdet.apis import DetInferencer
from mmdet.registry import DATASETS, MODELS
from mmengine.config import Config
from torch.utils.data import DataLoader

from mmdet_cl import Scenario, apis
from mmdet_cl.annotations import preparation, read_annotations, select_step
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.config import expand_config
from mmdet_cl.datasets.boards import write_boards
from mmdet_cl.engine.step_data import build_step_data
from mmdet_cl.models.terms.synthesis import encode_batch, synthesize_features

pytestmark = pytest.mark.slow


@pytest.fixture(scope='module')
def trained_dir(tmp_path_factory):
    root = tmp_path_factory.mktemp('two_steps')
    write_boards(root / 'boards', STEPS, train_sizes=(160, 96), test_size=30)
    (root / 'child.py').write_text(f"""
_base_ = [__import__('mmdet_cl').config_path('demo/boards.py')]
train_dataloader = dict(
    batch_size=8, dataset=dict(data_root={str(root / 'boards')!r}))
test_dataloader = dict(dataset=dict(data_root={str(root / 'boards')!r}))
train_cfg = dict(max_epochs=dict(per_step=[10, 12]))
default_hooks = dict(checkpoint=dict(interval=11))
custom_hooks = [dict(type='NumClassCheckHook')]
""")
    train = (MMDET / 'tools/train.py', 'child.py', '--work-dir')
    step_1 = (
        '1',
        '--resume',
        '--cfg-options',
        'continual.step=1',
        'continual.previous=0/epoch_10.pth',
    )
    run_python(*train, '0', cwd=root)
    run_python(*train, *step_1, cwd=root)
    # As if it had been killed in its last epoch.
    (root / '1/epoch_12.pth').unlink()
    (root / '1/last_checkpoint').write_text('1/epoch_11.pth')
    assert 'resumed epoch: 11' in run_python(*train, *step_1, cwd=root)
    # The teacher is for training only.
    (root / '0/epoch_10.pth').rename(root / '0/moved.pth')
    return root


def test_map_exceeds_threshold_and_matches_distributed(trained_dir):
    test = (MMDET / 'tools/test.py', 'child.py', '1/epoch_12.pth')
    options = ('--cfg-options', 'continual.step=1', '--work-dir')
    run_python(*test, *options, 'one', cwd=trained_dir)
    run_distributed(
        *test, *options, 'two', '--launcher=pytorch', cwd=trained_dir
    )
    single_metrics, distributed_metrics = (
        json.loads(next(trained_dir.glob(f'{name}/*/2*.json')).read_text())
        for name in ('one', 'two')
    )
    assert single_metrics['continual/old'] > 60
    assert single_metrics['continual/new'] > 60
    for key in ('continual/old', 'continual/new'):
        assert distributed_metrics[key] == pytest.approx(
            single_metrics[key], abs=0.5
        )


@pytest.mark.parametrize('method', ['auto', 'branch-no-verifier'])
def test_add_learns_new_and_retains_old_classes(method, trained_dir, tmp_path):
    image_sets_dir = trained_dir / 'boards/ImageSets/Main'
    scenario = Scenario(STEPS, protocol='disjoint-latest')
    images = select_step(
        read_annotations(image_sets_dir / 'train.txt'), scenario, 1
    )
    summary = apis.add(
        trained_dir / 'child.py',
        trained_dir / '0/moved.pth',
        preparation.write_coco(tmp_path, 'new', images, STEPS[1]),
        image_sets_dir / 'test.txt',
        method=method,
        work_dir=tmp_path / 'out',
    )
    # Diodes are thinner than any box that this teacher gives.
    assert min(x['ap'] for x in summary['new']['classes'].values()) > 60
    assert summary['old_after']['ap'] > 0.9 * summary['old_before']['ap'] > 50
    if method != 'auto':
        for name, before in summary['old_before']['classes'].items():
            assert summary['old_after']['classes'][name]['ap'] >= before['ap']


def test_synthesis_raises_teacher_score_of_target_labels(trained_dir):
    cfg = Config.fromfile(trained_dir / 'child.py')
    cfg.continual.step = 1
    cfg = expand_config(cfg)
    old = read_checkpoint(trained_dir / '0/moved.pth')
    teacher = MODELS.build(cfg.model).build_teacher(old, old.classes)
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    batch = next(
        build_step_data(DataLoader(dataset, 8), teacher.model, 1, {}).batches(
            8, None
        )
    )
    real = encode_batch(teacher, *batch, 'float32')
    target_labels = torch.arange(len(real.boxes.labels)) % 4

    def compute_score(batch):
        outputs = teacher.adapter.forward(
            teacher.model.neck(batch.features), batch.metas
        )
        boxes = real.boxes._replace(labels=target_labels)
        centres = teacher.adapter.heatmap(outputs, boxes, 4) == 1
        return outputs.logits[0].sigmoid()[centres].mean()

    assert compute_score(real) < 0.25
    assert (
        compute_score(
            synthesize_features(teacher, real, target_labels, 'float32')
        )
        > 0.5
    )


def test_checkpoint_loads_with_weights_only(trained_dir):
    meta = torch.load(trained_dir / '1/epoch_12.pth', weights_only=True)[
        'meta'
    ]
    assert list(meta['dataset_meta']['classes']) == STEPS[0] + STEPS[1]
    assert (meta['continual']['format'], meta['continual']['step']) == (1, 1)


@pytest.mark.parametrize('config', [None, 'child.py', '1/child.py'])
def test_det_inferencer_reports_class_names(trained_dir, config):
    inferencer = DetInferencer(
        config and str(trained_dir / config),
        str(trained_dir / '1/epoch_12.pth'),
        'cpu',
    )
    names = inferencer.model.dataset_meta['classes']
    image = read_annotations(
        trained_dir / 'boards/ImageSets/Main/test.txt'
    ).images[0]
    (predictions,) = inferencer(image.path)['predictions']
    x1, y1, x2, y2 = predictions['bboxes'][0]
    (gt_box,) = (
        box
        for box in image.boxes
        if box.bbox[0] < (x1 + x2) / 2 < box.bbox[2]
        and box.bbox[1] < (y1 + y2) / 2 < box.bbox[3]
    )
    assert names[predictions['labels'][0]] == gt_box.name
    assert max(predictions['labels']) == 5
