import os
import shutil

import pytest
import torch
from helpers import MMDET, build_model_config, build_tiny_config
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.checkpoints import read_checkpoint
from mmdet_cl.config import expand_config
from mmdet_cl.engine import ContinualRunner


def load_checkpoint(path):
    return torch.load(path, weights_only=True)


@pytest.fixture
def step_1(boards, base, tmp_path):
    def build_runner(options=()):
        return ContinualRunner.from_cfg(
            build_tiny_config(
                boards,
                tmp_path / 'run',
                {
                    'continual.step': 1,
                    'continual.previous': str(base),
                    **dict(options),
                },
            )
        )

    return build_runner


class Spy(Hook):
    """Records the weights and the teacher at the first iteration."""

    weights = None

    def before_train_iter(self, runner, *args, **kwargs):
        if self.weights is None:
            self.weights = {
                key: x.clone() for key, x in runner.model.state_dict().items()
            }
            self.teacher = runner.model.pair.teacher


def test_step_initializes_from_previous_weights(step_1, base, tmp_path):
    # --resume on an empty directory must not lose them, nor init_weights.
    runner, spy = step_1({'resume': True}), Spy()
    runner.register_hook(spy)
    runner.train()
    old = load_checkpoint(base)['state_dict']
    for key, tensor in old.items():
        start = (
            spy.weights[key][:4]
            if 'heatmap_head.2' in key
            else spy.weights[key]
        )
        assert torch.equal(start, tensor), key

    saved = load_checkpoint(tmp_path / 'run/epoch_1.pth')
    assert saved['state_dict'].keys() == old.keys()  # no teacher in it
    assert len(saved['meta']['dataset_meta']['classes']) == 6
    assert saved['meta']['iter'] == 2
    assert not spy.teacher.model.training
    assert (
        runner.message_hub.get_scalar('train/gt_prime.rejected').current() >= 0
    )
    assert runner.model.pair is None


def test_resume_restores_student_and_original_teacher(step_1, base, tmp_path):
    previous = shutil.copy(base, tmp_path / 'previous.pth')
    options = {
        'continual.previous': str(previous),
        'train_cfg.max_epochs': 2,
        'param_scheduler': dict(
            _delete_=True, type='OneCycleLR', eta_max=1e-3, by_epoch=False
        ),
    }
    first, first_spy = step_1(options), Spy()
    first.register_hook(first_spy)
    first.train()
    resume_path = tmp_path / 'run/epoch_1.pth'
    options.update(resume=True, load_from=str(resume_path))
    second, spy = step_1(options), Spy()
    second.register_hook(spy)
    second.train()
    assert_close(
        spy.weights,
        dict(load_checkpoint(resume_path)['state_dict']),
        atol=0,
        rtol=0,
    )
    assert_close(*(s.teacher.model.state_dict() for s in (spy, first_spy)))
    assert second.optim_wrapper.get_lr() == first.optim_wrapper.get_lr()

    torch.save(dict(load_checkpoint(base), note='replaced'), previous)
    with pytest.raises(InputError, match='not the checkpoint from which'):
        step_1(options).train()


class MkdirOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_invalid_previous_checkpoint_is_rejected(step_1, base, tmp_path):
    path = tmp_path / 'previous.pth'
    valid = load_checkpoint(base)
    renamed = dict(dataset_meta=dict(classes=['chip', 'led', 'resistor', 'x']))
    for content, message in [
        (None, 'No such file'),
        (base.read_bytes()[:5000], 'truncated'),
        (valid['state_dict'], 'does not name its classes'),
        (dict(valid, meta=renamed), "lacks: 'capacitor'.*not have: 'x'"),
        (
            dict(valid, state_dict=dict(a=torch.ones(1))),
            'a different architecture',
        ),
        (dict(valid, extra=MkdirOnLoad(tmp_path / 'ran')), 'could run code'),
    ]:
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif content is not None:
            torch.save(content, path)
        with pytest.raises(InputError, match=f'previous.pth.*{message}'):
            step_1({'continual.previous': str(path)}).train()
    assert not (tmp_path / 'ran').exists()


def test_previous_checkpoint_in_load_from_is_rejected(step_1, base):
    for options, message in [
        ({'continual.previous': None}, 'needs the checkpoint of step 0'),
        ({'load_from': str(base)}, '`load_from` would have no effect'),
        (
            {
                'load_from': str(base),
                'resume': True,
                'optim_wrapper.optimizer.lr': 1,
            },
            'belongs to continual.step=0',
        ),
    ]:
        with pytest.raises(InputError, match=message):
            step_1(options).train()


def test_evaluation_rejects_checkpoint_of_other_step(step_1, base):
    with pytest.raises(InputError, match='belongs to continual.step=0'):
        step_1({'load_from': str(base)}).test()


def test_stock_retinanet_with_mmengine_runner(boards, tmp_path):
    cfg = Config.fromfile(
        MMDET / 'configs/retinanet/retinanet_r50_fpn_1x_coco.py'
    )
    demo_cfg = build_tiny_config(boards, tmp_path / '0')
    cfg.update(
        model=build_model_config('retinanet'),
        continual=demo_cfg.continual,
        work_dir=demo_cfg.work_dir,
        train_cfg=demo_cfg.train_cfg,
        val_cfg=None,
        val_dataloader=None,
        val_evaluator=None,
    )
    for loader, split in (
        (cfg.train_dataloader, 'train'),
        (cfg.test_dataloader, 'test'),
    ):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(
            type='VOCDataset',
            data_root=str(boards),
            data_prefix=dict(sub_data_root=''),
            ann_file=f'ImageSets/Main/{split}.txt',
        )
        (resize,) = (t for t in loader.dataset.pipeline if t.type == 'Resize')
        resize.scale = (128, 128)
    Runner.from_cfg(expand_config(cfg)).train()

    cfg.work_dir = str(tmp_path / '1')
    cfg.continual.update(step=1, previous=str(tmp_path / '0/epoch_1.pth'))
    runner = Runner.from_cfg(expand_config(cfg))
    assert type(runner.train().student).__name__ == 'RetinaNet'
    assert (
        0
        < runner.message_hub.get_scalar('train/distill.loss_bbox').current()
        < 1
    )
    assert 'continual/ap.diode' in runner.test()
    weights = load_checkpoint(tmp_path / '1/epoch_1.pth')['state_dict']
    assert weights['bbox_head.retina_cls.bias'].shape == (9 * 6,)


def test_step_cannot_overwrite_teacher_checkpoint(step_1, base, tmp_path):
    (tmp_path / 'run').mkdir()
    previous = shutil.copy(base, tmp_path / 'run')
    with pytest.raises(InputError, match='a separate --work-dir'):
        step_1({'continual.previous': previous}).train()


def test_drop_last_with_no_full_batch_is_rejected(step_1):
    with pytest.raises(InputError, match='drops all 8 of its images'):
        step_1(
            {'train_dataloader': dict(batch_size=9, drop_last=True)}
        ).train()


def test_ema_initializes_from_expanded_model(boards, base, tmp_path):
    options = {
        'continual.step': 1,
        'continual.previous': str(base),
        'custom_hooks': [dict(type='EMAHook', momentum=1e-6)],
        'optim_wrapper.optimizer.lr': 1e-7,
    }
    ContinualRunner.from_cfg(
        build_tiny_config(boards, tmp_path, options)
    ).train()
    old, new = (
        read_checkpoint(path).weights['bbox_head.heatmap_head.2.weight']
        for path in (base, tmp_path / 'epoch_1.pth')
    )
    torch.testing.assert_close(new[:4], old, atol=1e-4, rtol=0)
    assert new[4:].abs().max() < 1e-4


@pytest.mark.parametrize('fast_path', [True, False])
def test_fast_path_option_controls_module_conversion(step_1, fast_path):
    runner, spy = step_1({'continual.fast_path': fast_path}), Spy()
    runner.register_hook(spy)
    runner.train()
    assert 'continual/new' in runner.test()
    for model in (runner.model, spy.teacher.model):
        is_converted = any(
            type(module).__module__.startswith('mmdet_cl.optimization')
            for module in model.modules()
        )
        assert is_converted == fast_path
