"""Per-epoch seeding, which makes resumed runs reproducible."""

import numpy as np
from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, Runner, set_random_seed

from ...datasets import IncrementalDataset
from ..step_data import unwrap_dataset


class EpochSeedHook(Hook):
    """Seeds each epoch from the run's seed, the epoch and the rank.

    That includes the dataloader's workers, which mmengine would give the same
    seed at each start.
    """

    priority = 'HIGHEST'

    def before_train_epoch(self, runner: Runner) -> None:
        # Another loop has one epoch, and its workers have already started.
        if not isinstance(runner.train_loop, EpochBasedTrainLoop):
            return
        entropy = runner.seed, runner.epoch, runner.rank
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        set_random_seed(seed)
        dataset = unwrap_dataset(runner.train_dataloader.dataset)
        if isinstance(dataset, IncrementalDataset):
            dataset.seed_workers(seed)
