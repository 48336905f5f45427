from .addition_hook import AdditionHook, FreezeBatchNormHook
from .branch_hook import BranchHook
from .continual_hook import ContinualHook
from .divergence_hook import DivergenceHook
from .epoch_seed_hook import EpochSeedHook
from .mining_hook import MiningHook
from .plain_checkpoint_hook import PlainCheckpointHook
from .progress_hook import ProgressHook
from .safe_checkpoint_hook import SafeCheckpointHook
from .snapshot_hook import SnapshotHook

__all__ = [
    'AdditionHook', 'BranchHook', 'ContinualHook', 'DivergenceHook',
    'EpochSeedHook', 'FreezeBatchNormHook', 'MiningHook',
    'PlainCheckpointHook', 'ProgressHook', 'SafeCheckpointHook',
    'SnapshotHook',
]  # fmt: skip
