"""`merge`, and its sampler and terms."""

import json
import shutil
from collections import Counter

import pytest
import torch
from helpers import STEPS, build_tiny_config, run_distributed
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from torch.testing import assert_close

from mmdet_cl import InputError, Scenario, apis
from mmdet_cl.annotations import (
    Box,
    ImageRecord,
    preparation,
    read_annotations,
    select_step,
)
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.cli import main
from mmdet_cl.datasets import DisagreementSampler
from mmdet_cl.engine.hooks import MiningHook
from mmdet_cl.engine.merging.labelling import complete_labels
from mmdet_cl.models.adapters import ClassRows

OLD, NEW = STEPS[:2]
ROWS = 'bbox_head.heatmap_head.2.weight'


def get_images(boards, step):
    annotations = read_annotations(boards / 'ImageSets/Main/train.txt')
    return select_step(
        annotations, Scenario(STEPS, protocol='disjoint-latest'), step
    )


@pytest.fixture(scope='module')
def inputs(boards, base, tmp_path_factory):
    """A config, a checkpoint, new labels and a directory of old images."""
    directory = tmp_path_factory.mktemp('inputs')
    build_tiny_config(boards, directory).dump(directory / 'config.py')
    labels = preparation.write_coco(
        directory, 'new', get_images(boards, 1), NEW
    )
    (directory / 'photos').mkdir()
    for image in get_images(boards, 0)[:6]:
        shutil.copy(image.path, directory / 'photos')
    return directory / 'config.py', base, labels, directory / 'photos'


@pytest.fixture(scope='module')
def composite(inputs, dinov2, tmp_path_factory):
    summary = apis.add(
        *inputs[:3],
        verifier=dinov2,
        epochs=1,
        work_dir=tmp_path_factory.mktemp('added'),
    )
    return summary['config'], summary['checkpoint']


@pytest.fixture(autouse=True)
def _shorten_epochs(monkeypatch):
    monkeypatch.setattr('mmdet_cl.engine.merging.plan._MIN_EPOCH_SIZE', 8)


def test_merge_gives_the_original_network(inputs, composite, tmp_path, capsys):
    options = [
        '--unlabelled',
        inputs[3],
        '--epochs',
        2,
        '--work-dir',
        tmp_path,
    ]
    assert main([*map(str, ['merge', *composite, *options, '--json'])]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary['method'] == 'merge' and summary['improved_classes'] == NEW
    assert (summary['unlabelled_images'], summary['labelled_images']) == (5, 6)
    assert (tmp_path / 'report.html').exists()
    before, after = map(read_checkpoint, (inputs[1], summary['checkpoint']))
    assert after.classes == (*OLD, *NEW)
    assert after.weights.keys() == before.weights.keys()
    assert len(after.weights[ROWS]) == 6 and after.weights[ROWS][4:].any()
    assert_close(after.weights[ROWS][:4], before.weights[ROWS], atol=0, rtol=0)
    assert (
        Config.fromfile(summary['config']).model.type == 'ContinualCenterNet'
    )


def test_a_resumed_merge_gives_the_same_weights(
    inputs, composite, tmp_path, monkeypatch
):
    def run_merge(name):
        summary = apis.merge(
            *composite, inputs[3], epochs=2, work_dir=tmp_path / name
        )
        return read_checkpoint(summary['checkpoint']).weights

    def interrupt_second_epoch(self, runner):
        if runner.epoch:
            raise KeyboardInterrupt
        runner.train_dataloader.sampler.disagreement = self._disagreement

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MiningHook, 'before_train_epoch', interrupt_second_epoch)
        run_merge('resumed')
    assert_close(run_merge('resumed'), run_merge('whole'), atol=0, rtol=0)


def test_merge_removes_the_rows_of_removed_classes(
    inputs, composite, tmp_path
):
    edited = apis.edit(
        *composite, keep=[OLD[0], OLD[2]], work_dir=tmp_path / '1'
    )
    summary = apis.merge(
        edited['config'],
        edited['checkpoint'],
        inputs[3],
        work_dir=tmp_path / '2',
    )
    assert summary['epochs'] == 0
    expected = read_checkpoint(inputs[1]).weights[ROWS][[0, 2]]
    assert_close(
        read_checkpoint(summary['checkpoint']).weights[ROWS], expected
    )


def test_lost_labels_can_be_given(inputs, composite, tmp_path):
    cfg = Config.fromfile(composite[0])
    cfg.addition_history = []
    options = dict(epochs=1, work_dir=tmp_path)
    with pytest.raises(InputError, match='are not found.*--data'):
        apis.merge(cfg, composite[1], inputs[3], **options)
    summary = apis.merge(
        cfg, composite[1], inputs[3], data=inputs[2], **options
    )
    assert summary['labelled_images'] == 6


def test_invalid_inputs(inputs, composite, tmp_path):
    with pytest.raises(InputError, match='nothing to merge'):
        apis.merge(*inputs[:2], inputs[3], work_dir=tmp_path / 'out')
    with pytest.raises(InputError, match='not a directory with images'):
        apis.merge(*composite, tmp_path, work_dir=tmp_path / 'out')
    with pytest.raises(InputError, match='needs --unlabelled'):
        apis.add(*inputs[:3], method='merge', work_dir=tmp_path / 'out')
    assert not (tmp_path / 'out').exists()


@pytest.mark.slow
def test_two_processes(inputs, composite, tmp_path):
    options = [
        '--unlabelled',
        inputs[3],
        '--epochs',
        2,
        '--work-dir',
        tmp_path,
    ]
    run_distributed('-m', 'mmdet_cl', 'merge', *composite, *options)
    assert read_checkpoint(tmp_path / 'model.pth').classes == (*OLD, *NEW)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_sampler_draws_in_proportion(num_labelled, num_others, seed):
    sampler = DisagreementSampler(
        range(num_labelled + num_others), num_labelled, 200, 0.25, seed
    )
    sampler.disagreement[-1] = 0.95
    indices = list(sampler)
    counts = Counter(indices)
    for index in range(num_labelled):
        assert abs(counts[index] - 50 / num_labelled) < 1
    expected = 150 / (1 + 0.05 * (num_others - 1))
    assert abs(counts[num_labelled + num_others - 1] - expected) < 1.001
    for start in range(0, 200, 8):
        assert min(indices[start : start + 8]) < num_labelled


def test_rows_of_classes_are_selected_in_each_group():
    rows = ClassRows(0, groups=2, leading=1, background=True)
    selected = rows.select_classes(torch.arange(10), [0, 2])
    assert selected.tolist() == [0, 1, 3, 4, 5, 6, 8, 9]


def test_add_merges_and_the_result_learns_more(
    inputs, boards, dinov2, tmp_path
):
    options = dict(verifier=dinov2, epochs=1)
    val = boards / 'ImageSets/Main/test.txt'
    merged = apis.add(
        *inputs[:3],
        val,
        method='merge',
        unlabelled=inputs[3],
        work_dir=tmp_path / '1',
        **options,
    )
    # Unlabelled test images would make true old detections false.
    assert merged['val_images'] == 6 and merged['old_after']
    summary = apis.add(
        merged['config'],
        merged['checkpoint'],
        inputs[2],
        work_dir=tmp_path / '2',
        **options,
    )
    assert summary['improved_classes'] == NEW


def test_other_branches_classes_are_completed():
    def build_image(*names):
        return ImageRecord(0, '', 9, 9, [Box(x, (0, 0, 1, 1)) for x in names])

    groups = [{'a', 'b'}, {'c'}]
    image = complete_labels(build_image('a'), build_image(*'abc'), groups)
    assert [box.name for box in image.boxes] == ['a', 'c']
