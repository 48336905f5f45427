"""Every shipped config trains its real network, on small inputs."""

import math

import pytest
from mmengine.hooks import Hook
from stub_data import shrink_config

from mmdet_cl import Scenario
from mmdet_cl.checkpoints.files import write_checkpoint
from mmdet_cl.config import StepSpec, load_config
from mmdet_cl.config.expansion import build_student_config, select_step_values
from mmdet_cl.engine import ContinualRunner
from mmdet_cl.models.teacher import build_adapted_model
from mmdet_cl.utils.paths import CONFIG_ROOT


class IterationCompleted(Exception):
    pass


class StopAfterIterationHook(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        assert 0 < outputs['loss'].item() < math.inf
        assert runner.optim_wrapper.optimizer.state  # so it has stepped
        assert all(x.isfinite().all() for x in runner.model.parameters())
        raise IterationCompleted


@pytest.mark.parametrize(
    'path',
    [
        pytest.param(
            path, marks=() if path.stem == 'boards' else pytest.mark.slow
        )
        for path in sorted(CONFIG_ROOT.glob('[!_]*/*.py'))
    ],
    ids=lambda path: path.stem,
)
def test_config_trains_one_iteration(path, stub_data_dir, tmp_path):
    """Train step 1 if it exists, so that the method's terms also run."""
    cfg = load_config(path, dict(work_dir=str(tmp_path / 'run')))
    shrink_config(cfg._cfg_dict)
    if 'continual' not in cfg:
        cfg.model.num_classes = 2
    elif len(scenario := Scenario.build(cfg.continual.scenario)) > 1:
        old = scenario.new_classes(0)
        if 'voc' in path.stem or 'coco' in path.stem:
            assert f'-{len(old)}+' in path.stem
        base = select_step_values(cfg.to_dict(), 0)
        spec = StepSpec.from_config(base['continual'])
        model_cfg = build_student_config(base['model'], spec)
        model = build_adapted_model(model_cfg, old).model
        model.init_weights()
        previous = tmp_path / 'old.pth'
        write_checkpoint(previous, model.state_dict(), old)
        cfg.continual.update(step=1, previous=str(previous))
    runner = ContinualRunner.from_cfg(cfg)
    runner.register_hook(StopAfterIterationHook())
    with pytest.raises(IterationCompleted):
        runner.train()
    (tmp_path / 'old.pth').unlink(missing_ok=True)
