"""Passes the student's errors to a ``DisagreementSampler``."""

from pathlib import Path

import torch
from mmdet.registry import HOOKS
from mmengine.dist import all_gather_object
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...utils.files import read_json
from .step_hook import unwrap_model


@HOOKS.register_module()
class MiningHook(Hook):
    """Updates each drawn image's ``disagreement`` after every epoch.

    Args:
        ann_file: The COCO file of the training images, in the dataset's order.
        prior_file: A JSON list of each one's initial disagreement.
    """

    def __init__(self, ann_file: str, prior_file: str) -> None:
        images = read_json(Path(ann_file))['images']
        self._indices = {x['file_name']: i for i, x in enumerate(images)}
        self._disagreement = torch.tensor(read_json(Path(prior_file))).float()

    def before_train_epoch(self, runner: Runner) -> None:
        runner.train_dataloader.sampler.disagreement = self._disagreement

    def after_train_epoch(self, runner: Runner) -> None:
        for term in unwrap_model(runner.model).terms.values():
            errors = getattr(term, 'disagreement', {})
            shards = all_gather_object(
                {k: float(x) for k, x in errors.items()}
            )
            errors.clear()
            for path, error in (x for shard in shards for x in shard.items()):
                self._disagreement[self._indices[path]] = error

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint['disagreement'] = self._disagreement

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._disagreement = checkpoint['disagreement'].cpu()
