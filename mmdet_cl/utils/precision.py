"""Mixed-precision contexts."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch

from .errors import InputError, suggest_name

PRECISIONS = ('auto', 'bfloat16', 'float32')


def check_precision(precision: str) -> str:
    """Return ``precision`` if it is one of :data:`PRECISIONS`."""
    if precision not in PRECISIONS:
        raise InputError(
            f'Unknown precision {precision!r}. '
            f'{suggest_name(str(precision), PRECISIONS)}'
        )
    return precision


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether ``device`` has native bfloat16; emulation is slow."""
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == 'cpu' and (
        torch.cpu._is_avx512_bf16_supported()
        or torch.cpu._is_amx_tile_supported()
    )


def autocast(precision: str, device: torch.device) -> AbstractContextManager:
    """Return a context that computes in ``precision`` on ``device``.

    Without native bfloat16, ``'auto'`` is a no-op, so mmdet's ``--amp`` still
    gives float16 on an older GPU.
    """
    if precision == 'float32':
        return disable_autocast(device)
    if precision == 'bfloat16' or has_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


def disable_autocast(device: torch.device) -> AbstractContextManager:
    """Return a context that disables autocast on ``device``."""
    if device.type not in ('cpu', 'cuda'):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def get_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the active autocast dtype of ``device``, or None."""
    backend = device.type
    enabled = backend in ('cpu', 'cuda') and torch.is_autocast_enabled(backend)
    return torch.get_autocast_dtype(backend) if enabled else None
