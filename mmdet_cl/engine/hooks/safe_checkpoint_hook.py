"""Saving that always leaves a complete checkpoint to resume from."""

import os
from pathlib import Path
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import CheckpointHook
from mmengine.runner import Runner

from ...utils.storage import write_bytes_atomically


class _DeferredRemoval:
    """A file backend that records ``paths`` instead of removing them."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.paths: set[str] = set()

    def remove(self, path: str) -> None:
        self.paths.add(path)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)


class SafeCheckpointHook(CheckpointHook):
    """Deletes a checkpoint only once ``last_checkpoint`` names a newer one."""

    file_backend: Any

    def _save_checkpoint_with_step(
        self, runner: Runner, step: int, meta: dict
    ) -> None:
        def get_path(step: int) -> str:
            name = self.filename_tmpl.format(step)
            return self.file_backend.join_path(self.out_dir, name)

        stale = set()
        if self.max_keep_ckpts > 0 and step not in self.keep_ckpt_ids:
            retained = self.keep_ckpt_ids
            stale = set(retained)
            retained.append(step)  # the bounded deque evicts the oldest
            stale -= set(retained)
            runner.message_hub.update_info('keep_ckpt_ids', list(retained))
        self.last_ckpt = get_path(step)
        runner.message_hub.update_info('last_ckpt', self.last_ckpt)
        runner.save_checkpoint(
            self.out_dir,
            self.filename_tmpl.format(step),
            self.file_client_args,
            save_optimizer=self.save_optimizer,
            save_param_scheduler=self.save_param_scheduler,
            meta=meta,
            by_epoch=self.by_epoch,
            backend_args=self.backend_args,
            **self.args,
        )
        if is_main_process():
            pointer_file = Path(runner.work_dir, 'last_checkpoint')
            write_bytes_atomically(pointer_file, os.fsencode(self.last_ckpt))
            for path in filter(self.file_backend.isfile, map(get_path, stale)):
                self.file_backend.remove(path)

    def _save_best_checkpoint(self, runner: Runner, metrics: dict) -> None:
        backend = self.file_backend
        deferred = self.file_backend = _DeferredRemoval(backend)
        try:
            super()._save_best_checkpoint(runner, metrics)
        finally:
            self.file_backend = backend
        # A resumed run may have saved under the same name again.
        best_paths = getattr(self, 'best_ckpt_path_dict', {}).values()
        retained = {*best_paths, getattr(self, 'best_ckpt_path', None)}
        for path in deferred.paths - retained:
            backend.remove(path)
