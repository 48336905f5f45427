"""Training and testing one step, from its expanded config."""

import os
import platform
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mmcv
from mmengine.config import Config
from mmengine.dist import (
    barrier,
    get_world_size,
    init_dist,
    is_distributed,
    is_main_process,
)
from mmengine.registry import init_default_scope
from mmengine.runner import Runner, find_latest_checkpoint

from ..checkpoints import read_checkpoint
from ..config import StepSpec
from ..engine import ContinualRunner
from ..engine.addition.schedule import SCHEDULE_KEYS
from ..engine.hooks import ProgressHook
from ..engine.runner import start_cpu_process_group
from ..evaluation import IncrementalMetric, compute_confusion
from ..optimization.runtime_setup import describe_hardware
from ..structures.results import summarize_ap
from ..utils.errors import InputError, wrap_config_errors
from ..version import __version__
from .samples import save_samples

_RESERVED_KEYS = (
    *SCHEDULE_KEYS, 'continual.add', 'continual.method', 'randomness.seed',
)  # fmt: skip


def check_cfg_options(cfg_options: Mapping | None, command: str) -> None:
    """Reject those ``cfg_options`` that ``command`` would overwrite."""
    for key in cfg_options or ():
        if any(f'{key}.'.startswith(f'{x}.') for x in _RESERVED_KEYS):
            raise InputError(
                f'`{command}` sets {key} itself. Use its own options, such as '
                '--epochs, --lr, --batch-size and --seed.'
            )


def init_process_group(cfg: Config) -> None:
    """Initialise the scope of ``cfg`` and any ``torchrun`` process group."""
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    cfg.launcher = 'none'  # a dumped config retains its launcher
    if 'LOCAL_RANK' in os.environ:  # set by torchrun
        cfg.launcher = 'pytorch'
        start_cpu_process_group()
        if not is_distributed():
            init_dist('pytorch', **cfg.get('env_cfg', {}).get('dist_cfg', {}))


@contextmanager
def _open_runner(
    spec: StepSpec, cfg: dict, title: str, **overrides: Any
) -> Iterator[Runner]:
    """Yield a runner that shows a progress bar and logs only to its file."""
    hooks = [*cfg['custom_hooks'], dict(type='ProgressHook', title=title)]
    cfg = dict(cfg, custom_hooks=hooks, **overrides)
    # mmengine keeps loggers and logged values by this name, permanently.
    cfg['experiment_name'] = f'{Path(cfg["work_dir"]).name}_{time.time_ns()}'
    if cfg.get('visualizer'):
        cfg['visualizer'] = dict(
            cfg['visualizer'], name=cfg['experiment_name']
        )
    with (
        open(os.devnull, 'w', encoding='utf-8') as sink,
        redirect_stdout(sink),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings('ignore', module='mmengine')
        with wrap_config_errors():
            runner = ContinualRunner.from_spec(spec, Config(cfg))
        try:
            yield runner
        finally:
            for hook in runner.hooks:
                if isinstance(hook, ProgressHook):
                    hook.bar.close()  # or an error would share its line
            for handler in runner.logger.handlers:
                handler.close()
            runner.logger.handlers.clear()


def train_step(
    spec: StepSpec, cfg: dict, checkpoint: Path, title: str
) -> None:
    """Train, or resume training, in the directory of ``checkpoint``.

    Args:
        spec: The step.
        cfg: The config that ``spec`` generated.
        checkpoint: The file to write the final weights to.
        title: The title of the progress bar.
    """
    directory = checkpoint.parent
    overrides: dict[str, Any] = dict(work_dir=str(directory), resume=False)
    if (directory / 'last_checkpoint').exists():
        # By name, since the directory may have been moved.
        latest = Path(find_latest_checkpoint(str(directory)) or '').name
        overrides.update(resume=True, load_from=str(directory / latest))
    with _open_runner(spec, cfg, title, **overrides) as runner:
        with wrap_config_errors(
            'Cannot build the training loop or dataloader'
        ):
            _ = runner.train_loop
        with wrap_config_errors('Cannot build the optimiser'):
            runner.optim_wrapper = runner.build_optim_wrapper(
                runner.optim_wrapper
            )
        runner.train()
        runner.save_checkpoint(
            str(directory),
            checkpoint.name,
            save_optimizer=False,
            save_param_scheduler=False,
            meta=dict(epoch=runner.epoch),
        )
    barrier()


def evaluate_step(
    spec: StepSpec,
    cfg: dict,
    checkpoint: Path,
    directory: Path,
    work_dir: Path,
    title: str,
) -> dict[str, Any] | None:
    """Test a checkpoint, and return the result on rank 0.

    Args:
        spec: The step.
        cfg: The config that ``spec`` generated.
        checkpoint: The weights to test.
        directory: The directory of the logs.
        work_dir: The directory of the run, for sample images.
        title: The title of the progress bar.
    """
    paths = dict(work_dir=str(directory), load_from=str(checkpoint))
    with _open_runner(spec, cfg, title, resume=False, **paths) as runner:
        with wrap_config_errors('Cannot build the test loop or dataloader'):
            _ = runner.test_loop
        values = runner.test()
    if not is_main_process():
        return None
    metric = next(
        metric
        for metric in runner.test_evaluator.metrics
        if isinstance(metric, IncrementalMetric)
    )
    scenario = metric.scenario
    ap = {n: values.get(f'{metric.prefix}/ap.{n}') for n in metric.classes}
    packages = ('torch', 'torchvision', 'mmdet', 'mmengine')
    return dict(
        summarize_ap(ap, scenario),
        metric=metric.metric,
        iters=read_checkpoint(checkpoint, spec.classes).iters,
        confusion=compute_confusion(
            metric.evaluated_annotations, metric.detections, scenario.classes
        ),
        samples=save_samples(metric, runner.test_dataloader.dataset, work_dir),
        versions=dict(
            {name: version(name) for name in packages},
            mmcv=mmcv.__version__,
            mmdet_cl=__version__,
            python=platform.python_version(),
        ),
        hardware=describe_hardware(),
        processes=get_world_size(),
    )
