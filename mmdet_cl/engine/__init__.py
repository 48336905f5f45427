"""The runner and the hooks that train one step."""

from .addition.plan import plan_addition
from .hooks import (
    ContinualHook,
    PlainCheckpointHook,
    ProgressHook,
    SnapshotHook,
)
from .runner import ContinualRunner

__all__ = [
    'ContinualHook', 'ContinualRunner', 'PlainCheckpointHook', 'ProgressHook',
    'SnapshotHook', 'plan_addition',
]  # fmt: skip
