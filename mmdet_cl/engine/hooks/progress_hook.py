"""A progress bar with the estimated remaining time."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from tqdm import tqdm

from ...utils.progress import show_progress


@HOOKS.register_module()
class ProgressHook(Hook):
    """Shows training and testing on standard error, under ``title``."""

    def __init__(self, title: str = '') -> None:
        self.title = title
        self.bar = tqdm(disable=True)

    def _open_bar(self, phase: str, initial: int, total: int) -> None:
        self.bar = show_progress(
            None, f'{self.title} {phase}', initial=initial, total=total
        )

    def before_train(self, runner: Runner) -> None:
        self._open_bar('train', runner.iter, runner.max_iters)

    def before_test(self, runner: Runner) -> None:
        self._open_bar('test ', 0, len(runner.test_dataloader))

    def after_train_iter(self, *args: Any, **kwargs: Any) -> None:
        self.bar.update()

    def after_train(self, runner: Runner) -> None:
        self.bar.close()

    after_test_iter = after_train_iter
    after_test = after_train
