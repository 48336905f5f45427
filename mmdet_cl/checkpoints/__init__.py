"""Reading and writing checkpoints without running code from them."""

from .downloads import is_url
from .files import (
    Checkpoint,
    read_checkpoint,
    resolve_checkpoint,
    write_checkpoint,
)
from .pretrained import load_from_hub

__all__ = [
    'Checkpoint', 'is_url', 'load_from_hub', 'read_checkpoint',
    'resolve_checkpoint', 'write_checkpoint',
]  # fmt: skip
