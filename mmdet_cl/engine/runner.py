"""The runner that ``runner_type`` names."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import is_distributed, master_only
from mmengine.model import MMDistributedDataParallel, revert_sync_batchnorm
from mmengine.registry import RUNNERS
from mmengine.runner import BaseLoop, Runner
from torch import nn

from ..checkpoints.files import use_restricted_loaders
from ..config import StepSpec, build_step_config, load_config
from ..utils.config_dicts import escape_config, get_type_name
from ..utils.errors import InputError
from ..utils.files import wrap_read_errors
from ..utils.storage import lock_directory, replace_atomically
from .addition.plan import plan_addition
from .hooks import DivergenceHook, EpochSeedHook, SafeCheckpointHook
from .hooks.step_hook import StepHook


class _CachedConfig(Config):
    """Caches ``pretty_text``, which can take a second and which mmengine
    reads for each log, dump and checkpoint. Class names in it stay text."""

    _last = ('', '')

    @property
    def pretty_text(self) -> str:
        content = repr(self._cfg_dict)
        if _CachedConfig._last[0] != content:
            _CachedConfig._last = content, escape_config(super().pretty_text)
        return _CachedConfig._last[1]


# In mmengine's registry, the only one that mmdet's tools/train.py searches.
@RUNNERS.register_module()
class ContinualRunner(Runner):
    """mmengine's runner, once ``continual`` is expanded.

    It also keeps its work_dir and checkpoints consistent, and lets
    ``torchrun`` work without a GPU, which mmengine assumes.
    """

    @classmethod
    def from_cfg(cls, cfg: Config | dict) -> Runner:
        cfg = load_config(cfg if isinstance(cfg, Config) else Config(cfg))
        spec, step_cfg = None, cfg.to_dict()
        if 'add' in (cfg.get('continual') or {}):
            plan = plan_addition(cfg)
            spec, step_cfg = plan.spec, plan.build_config()
        elif 'continual' in cfg:
            spec = StepSpec.from_config(step_cfg['continual'])
            step_cfg = build_step_config(step_cfg, spec)
        return cls.from_spec(spec, Config(step_cfg, cfg.text, cfg.filename))

    @classmethod
    def from_spec(cls, spec: StepSpec | None, cfg: Config) -> Runner:
        """Build the runner of ``spec``, from the ``cfg`` that it generated."""
        runner = super().from_cfg(
            _CachedConfig(cfg._cfg_dict, cfg.text, cfg.filename)
        )
        for hook in runner.hooks:
            if spec and isinstance(hook, StepHook):
                hook.context = spec
        return runner

    def setup_env(self, env_cfg: dict) -> None:
        if self.launcher == 'pytorch':
            start_cpu_process_group()
        super().setup_env(env_cfg)

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        hooks = dict(
            checkpoint=dict(type='CheckpointHook', interval=1),
            divergence=DivergenceHook(),
            epoch_seed=EpochSeedHook(),
        ) | dict(hooks or {})
        checkpoint_hook = hooks['checkpoint']
        if (
            isinstance(checkpoint_hook, dict)
            and get_type_name(checkpoint_hook) == 'CheckpointHook'
        ):
            hooks['checkpoint'] = dict(
                checkpoint_hook, type=SafeCheckpointHook
            )
        super().register_default_hooks(hooks)

    @master_only
    def dump_config(self) -> None:
        """Dump the config, unless another run has locked ``work_dir``."""
        with suppress(InputError), lock_directory(self.work_dir):
            super().dump_config()

    def _init_model_weights(self) -> None:
        with use_restricted_loaders():
            super()._init_model_weights()

    def load_checkpoint(
        self, filename: str, *args: Any, **kwargs: Any
    ) -> dict:
        """Load ``filename`` without executing code from it.

        So stock checkpoints also open on a torch that would refuse them.
        """
        with (
            wrap_read_errors(filename, 'the checkpoint'),
            use_restricted_loaders(),
        ):
            checkpoint = super().load_checkpoint(filename, *args, **kwargs)
        # Resuming would run it as Python.
        checkpoint.get('meta', {}).pop('config', None)
        return checkpoint

    @master_only
    def save_checkpoint(
        self, out_dir: str, filename: str, *args: Any, **kwargs: Any
    ) -> None:
        """Save ``filename`` in ``out_dir``, atomically if that is local."""
        if '://' in str(out_dir):
            return super().save_checkpoint(out_dir, filename, *args, **kwargs)
        with replace_atomically(Path(out_dir, filename)) as partial:
            super().save_checkpoint(
                str(partial.parent), partial.name, *args, **kwargs
            )

    def train(self) -> nn.Module:
        with lock_directory(self.work_dir), self._stop_workers_on_exit():
            return super().train()

    def test(self) -> dict:
        with self._stop_workers_on_exit():
            return super().test()

    @contextmanager
    def _stop_workers_on_exit(self) -> Iterator[None]:
        """Stop dataloader workers, whose exit timeout takes seconds."""
        try:
            yield
        finally:
            loops: tuple = self._train_loop, self._val_loop, self._test_loop
            for loop in loops:
                if isinstance(loop, BaseLoop):
                    vars(loop).pop('dataloader_iterator', None)
                    loop.dataloader._iterator = None

    def build_train_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        train_loop = super().build_train_loop(loop)
        if train_loop.max_iters == 0:
            raise InputError(
                'This step has no training iterations: it has 0 epochs, or '
                f'`drop_last` drops all {len(train_loop.dataloader.dataset)} '
                'of its images for being less than a batch.'
            )
        return train_loop

    def wrap_model(
        self, model_wrapper_cfg: dict | None, model: nn.Module
    ) -> nn.Module:
        is_cpu_ddp = self.distributed and get_device() == 'cpu'
        if is_cpu_ddp and not model_wrapper_cfg:
            find_unused = self.cfg.get('find_unused_parameters', False)
            return MMDistributedDataParallel(
                module=revert_sync_batchnorm(model),  # it needs a GPU
                broadcast_buffers=False,
                find_unused_parameters=find_unused,
            )
        return super().wrap_model(model_wrapper_cfg, model)


def start_cpu_process_group() -> None:
    """Initialise a gloo process group under ``torchrun`` without a GPU."""
    if get_device() == 'cpu' and not is_distributed():
        torch.distributed.init_process_group('gloo')
