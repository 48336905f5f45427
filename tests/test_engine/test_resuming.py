"""Resuming, checkpoint integrity and restricted loading."""

import contextlib
import os
import shutil
from unittest.mock import Mock

import pytest
import torch
from helpers import build_rcnn_config, build_tiny_config, build_yolo_config
from mmengine.hooks import CheckpointHook, Hook
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.engine import ContinualRunner


def train(cfg, *hooks):
    runner = ContinualRunner.from_cfg(cfg)
    for hook in hooks:
        runner.register_hook(hook)
    runner.train()


@pytest.mark.parametrize(
    'method, workers',
    [('sdr', 0), ('sid', 0), ('rnol', 0), ('auto', 0), ('gt-prime', 2)],
)
def test_resume_reproduces_final_weights(method, workers, boards, tmp_path):
    def build_config(name, step, epochs, **overrides):
        previous = str(tmp_path / 'base/epoch_1.pth') if step else None
        options = {
            'work_dir': str(tmp_path / name),
            'continual': dict(method=method, step=step, previous=previous),
            'train_cfg.max_epochs': epochs,
            'train_dataloader': dict(
                batch_size=4,
                num_workers=workers,
                persistent_workers=workers > 0,
            ),
            **overrides,
        }
        if method == 'gt-prime':
            resize = dict(
                type='BatchSquareResize',
                random_size_range=(64, 160),
                interval=3,
            )
            options['model.data_preprocessor.batch_augments'] = [resize]
            return build_yolo_config(boards, options)
        if method == 'rnol':
            return build_rcnn_config(boards, options)
        return build_tiny_config(boards, tmp_path, options)

    train(build_config('base', 0, 1))
    train(build_config('reference', 1, 2))
    resume_path = str(tmp_path / 'reference/epoch_1.pth')
    train(build_config('resumed', 1, 2, resume=True, load_from=resume_path))
    intermediate, uninterrupted, resumed = (
        read_checkpoint(path)
        for path in (resume_path, *tmp_path.glob('*/epoch_2.pth'))
    )
    assert_close(resumed.weights, uninterrupted.weights, atol=0, rtol=0)
    with pytest.raises(AssertionError):
        assert_close(intermediate.weights, uninterrupted.weights)
    if method == 'sdr':
        (actual,), (expected,) = (
            x.term_states.values() for x in (resumed, uninterrupted)
        )
        assert actual['sums'].any() and actual['sums'].equal(expected['sums'])
    if method == 'rnol':
        assert any(key.endswith('active_rows') for key in resumed.weights)


@pytest.mark.parametrize(
    'corruption, message',
    [('cut', 'is truncated'), ('other', 'is not the check')],
)
def test_resume_rejects_modified_teacher(
    corruption, message, boards, base, tmp_path
):
    previous = shutil.copy(base, tmp_path / 'old.pth')
    options = {'continual.step': 1, 'continual.previous': str(previous)}
    train(build_tiny_config(boards, tmp_path / 'run', options))
    if corruption == 'cut':
        os.truncate(previous, 5000)
    else:
        checkpoint = torch.load(previous)
        checkpoint['state_dict']['backbone.conv1.weight'] *= 2
        torch.save(checkpoint, previous)
    options.update({'resume': True, 'train_cfg.max_epochs': 2})
    with pytest.raises(InputError, match=message):
        train(build_tiny_config(boards, tmp_path / 'run', options))


class NaNInjector(Hook):
    """Sets a weight to NaN after the given iteration."""

    def __init__(self, iteration):
        self.iteration = iteration

    def after_train_iter(self, runner, *args, **kwargs):
        if runner.iter + 1 == self.iteration:
            runner.model.bbox_head.heatmap_head[-1].bias.data[0] = torch.nan


@pytest.mark.parametrize(
    'iteration, message', [(5, 'iteration 6, the loss'), (8, 'heatmap_head')]
)
def test_divergence_preserves_last_finite_checkpoint(
    iteration, message, boards, tmp_path
):
    options = {
        'train_cfg.max_epochs': 2,
        'default_hooks.checkpoint.max_keep_ckpts': 1,
    }
    with pytest.raises(InputError, match=f'diverged.*{message}'):
        train(
            build_tiny_config(boards, tmp_path, options),
            NaNInjector(iteration),
        )
    (path,) = tmp_path.glob('*.pth*')
    assert str(path) == (tmp_path / 'last_checkpoint').read_text()
    weights = read_checkpoint(path).weights
    assert all(x.isfinite().all() for x in weights.values())


def test_best_checkpoint_is_removed_after_replacement(
    boards, tmp_path, monkeypatch
):
    options = {'default_hooks.checkpoint.save_best': 'mAP'}
    runner = ContinualRunner.from_cfg(
        build_tiny_config(boards, tmp_path, options)
    )
    runner.train()
    (hook,) = (x for x in runner.hooks if isinstance(x, CheckpointHook))

    def list_best_checkpoints(epoch, score):
        runner.train_loop._epoch = epoch
        with contextlib.suppress(OSError):
            hook.after_val_epoch(runner, dict(mAP=score))
        return [path.name for path in tmp_path.glob('best*')]

    assert (
        list_best_checkpoints(1, 10)
        == list_best_checkpoints(1, 20)
        == ['best_mAP_epoch_1.pth']
    )
    assert list_best_checkpoints(2, 30) == ['best_mAP_epoch_2.pth']
    monkeypatch.setattr(os, 'fsync', Mock(side_effect=OSError))
    assert list_best_checkpoints(3, 40) == ['best_mAP_epoch_2.pth']


def test_newer_checkpoint_format_is_rejected(base, tmp_path):
    checkpoint = torch.load(base)
    checkpoint['meta']['continual']['format'] += 1
    torch.save(checkpoint, tmp_path / 'a.pth')
    with pytest.raises(InputError, match='has format 2.*Upgrade'):
        read_checkpoint(tmp_path / 'a.pth')


def test_embedded_config_is_not_executed(boards, base, tmp_path):
    checkpoint = torch.load(base)
    program = f'open({str(tmp_path / "ran")!r}, "w")'
    checkpoint['meta'].update(cfg=program, config=program)
    torch.save(checkpoint, tmp_path / 'a.pth')
    options = dict(resume=True, load_from=str(tmp_path / 'a.pth'))
    options['train_cfg.max_epochs'] = 2
    train(build_tiny_config(boards, tmp_path / 'run', options))
    assert (tmp_path / 'run/epoch_2.pth').exists()
    assert not (tmp_path / 'ran').exists()


class MkdirOnLoad:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize('load_source', ['load_from', 'backbone', 'url'])
def test_loaders_do_not_execute_pickled_code(
    load_source, boards, tmp_path, monkeypatch
):
    # Populate torch's download cache, so that nothing is fetched.
    monkeypatch.setenv('TORCH_HOME', str(tmp_path))
    path = tmp_path / 'hub/checkpoints/a.pth'
    path.parent.mkdir(parents=True)
    torch.save(dict(state_dict={}, meta=MkdirOnLoad(tmp_path / 'ran')), path)
    pretrained = dict(type='Pretrained', checkpoint=str(path))
    options = dict(
        load_from={'load_from': str(path)},
        backbone={'model.backbone.init_cfg': pretrained},
        url={'load_from': 'https://example.invalid/a.pth'},
    )
    with pytest.raises(InputError, match='could run code'):
        train(
            build_tiny_config(boards, tmp_path / 'run', options[load_source])
        )
    assert not (tmp_path / 'ran').exists()
