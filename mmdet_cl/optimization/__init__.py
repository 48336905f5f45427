"""The optional fast path: stock mmdet's outputs, in less time."""

from .conversion import convert_modules
from .folding import use_prepared_weights
from .prediction import set_precision, speed_up
from .trunk import FrozenStages

__all__ = [
    'FrozenStages', 'convert_modules', 'set_precision', 'speed_up',
    'use_prepared_weights',
]  # fmt: skip
