"""Two real processes on the CPU. `torchrun` runs this file in each."""

import json
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    STEPS,
    build_rcnn_config,
    build_tiny_config,
    run_distributed,
)
from mmengine.dist import get_rank
from mmengine.hooks import Hook
from torch.testing import assert_close

from mmdet_cl.engine import ContinualRunner

pytestmark = pytest.mark.slow
METHODS = ['gt-prime', 'sid', 'sdr', 'rnol', 'auto']


def build_config(boards, output_dir, method, step):
    previous = f'{output_dir}/{method}-0/epoch_1.pth' if step else None
    options = {
        'work_dir': f'{output_dir}/{method}-{step}',
        'continual': dict(method=method, step=step, previous=previous),
        'train_dataloader.batch_size': 2,
        'test_dataloader.batch_size': 1,
        'test_dataloader.dataset.indices': 5,  # so one rank's shard is padded
    }
    if method != 'rnol':
        return build_tiny_config(boards, output_dir, options)
    return build_rcnn_config(
        boards, options | {'continual.scenario.steps': '4+2'}
    )


class GradientRecorder(Hook):
    """Clears rank 1's targets, and records parameters without a gradient."""

    def before_train_iter(self, runner, batch_idx, data_batch):
        if get_rank() == 1:
            for sample in data_batch['data_samples']:
                sample.gt_instances = sample.gt_instances[:0]

    def before_train(self, runner):
        self.unused, self.updates = set(), 0
        self.named = dict(runner.model.named_parameters())
        runner.optim_wrapper.optimizer.register_step_pre_hook(
            self.record_gradients
        )

    def record_gradients(self, *args):
        self.updates += 1
        self.unused |= {
            name
            for name, x in self.named.items()
            if x.requires_grad and x.grad is None
        }


def get_detections(runner):
    (metric,) = runner.test_evaluator.metrics
    return [torch.from_numpy(x) for x in getattr(metric, 'detections', ())]


def run_rank(boards, output_dir):
    for method in METHODS:
        for step in range(2):
            cfg = build_config(boards, output_dir, method, step)
            cfg.update(launcher='pytorch', experiment_name=f'{method}{step}')
            runner, recorder = (
                ContinualRunner.from_cfg(cfg),
                GradientRecorder(),
            )
            runner.register_hook(recorder)
            runner.train()
        terms = runner.model.module.terms
        torch.save(
            dict(
                weights=runner.model.module.state_dict(),
                terms=[x.state_dict().get('sums') for x in terms.values()],
                unused=sorted(recorder.unused),
                updates=recorder.updates,
                metrics=json.dumps(runner.test()),
                detections=get_detections(runner),
            ),
            f'{output_dir}/{method}-rank{get_rank()}.pth',
        )


@pytest.fixture(scope='module')
def output_dir(boards, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp('ranks')
    run_distributed(__file__, boards, output_dir)
    return output_dir


def load_rank_results(output_dir, method):
    return [torch.load(output_dir / f'{method}-rank{i}.pth') for i in range(2)]


@pytest.mark.parametrize('method', METHODS)
def test_ranks_stay_synchronized_with_empty_targets(output_dir, method):
    first, second = load_rank_results(output_dir, method)
    assert first['updates'] == second['updates'] >= 2
    assert first['unused'] == second['unused'] == []
    for key in ('weights', 'terms'):
        assert_close(first[key], second[key], atol=0, rtol=0)
    start = torch.load(output_dir / f'{method}-0/epoch_1.pth')['state_dict']
    key = next(key for key in start if key.startswith('neck'))
    assert not torch.equal(first['weights'][key], start[key])


@pytest.mark.skipif(torch.cuda.is_available(), reason='ranks were on the CPU')
@pytest.mark.parametrize('method', METHODS)
def test_distributed_metric_matches_single_process(boards, output_dir, method):
    cfg = build_config(boards, output_dir, method, 1)
    cfg.load_from = f'{cfg.work_dir}/epoch_1.pth'
    runner = ContinualRunner.from_cfg(cfg)
    first, second = load_rank_results(output_dir, method)
    assert first['metrics'] == second['metrics']
    assert json.loads(first['metrics']) == pytest.approx(runner.test())
    # The AP may be 0 after short training, so also compare the detections.
    images, labels, _, scores = first['detections']
    assert set(images.tolist()) == set(range(5))
    assert labels.max() < sum(map(len, STEPS))
    assert_close(scores, get_detections(runner)[3], atol=1e-4, rtol=0)


if __name__ == '__main__':
    run_rank(*map(Path, sys.argv[1:]))
