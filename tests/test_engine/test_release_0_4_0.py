"""Backward compatibility with the files that release 0.4.0 wrote."""

import json

import pytest
from helpers import STEPS, build_tiny_config, write_voc_directory
from mmdet.apis import DetInferencer

from mmdet_cl import apis, config_path
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.engine import ContinualRunner


@pytest.fixture(scope='module')
def release_dir(real_data):
    return real_data / 'release-0.4.0'


def test_checkpoint_predicts_the_recorded_detections(release_dir):
    expected = json.loads((release_dir / 'expected.json').read_text())
    inferencer = DetInferencer(None, str(release_dir / 'step1.pth'), 'cpu')
    (result,) = inferencer(str(release_dir / 'board.jpg'))['predictions']
    count = sum(score > 0.3 for score in result['scores'])
    assert count == expected['board_detections']


def test_report_reads_the_results(release_dir, tmp_path):
    html = apis.report([release_dir / 'run'], tmp_path)[0].read_text('utf-8')
    assert 'gt-prime' in html and 'data:image/jpeg' in html


@pytest.mark.parametrize(
    'config, checkpoint',
    [
        ('add/config.py', 'add/model.pth'),
        (config_path('demo/boards.py'), 'step1.pth'),
    ],
    ids=['add', 'run'],
)
def test_add_accepts_the_model(
    config, checkpoint, release_dir, dinov2, tmp_path
):
    objects = dict.fromkeys(range(5), [('fuse', 20, 20, 60, 50)])
    summary = apis.add(
        release_dir / config,
        release_dir / checkpoint,
        write_voc_directory(tmp_path / 'data', objects),
        verifier=dinov2,
        epochs=1,
        work_dir=tmp_path / 'out',
    )
    old, new = map(
        read_checkpoint, (release_dir / checkpoint, summary['checkpoint'])
    )
    assert new.classes == (*old.classes, 'fuse')
    for key, tensor in old.weights.items():
        if key.startswith(('backbone.', 'bbox_head.')):
            assert new.weights[f'detector.{key}'].equal(tensor), key


def test_checkpoint_serves_as_previous(release_dir, boards, tmp_path):
    previous = str(release_dir / 'step0.pth')
    options = {'continual.step': 1, 'continual.previous': previous}
    ContinualRunner.from_cfg(
        build_tiny_config(boards, tmp_path, options)
    ).train()
    classes = read_checkpoint(tmp_path / 'epoch_1.pth').classes
    assert classes == (*STEPS[0], *STEPS[1])
