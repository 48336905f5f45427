"""Allocator and optimizer settings for the current hardware.

torch has no caching allocator on CPUs, and glibc reads its ``MALLOC_*``
variables only at process start, so ``mallopt`` is called directly.
"""

import ctypes
import platform
from typing import Any

import torch
from mmengine.optim import OptimWrapper

from ..utils.precision import has_bfloat16

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def retain_freed_memory() -> None:
    """Make glibc reuse freed blocks, for the rest of the process.

    By default each large CPU tensor gets a new mapping, whose page faults can
    take longer than the computation.
    """
    if platform.libc_ver()[0] == 'glibc' and not torch.cuda.is_available():
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def fuse_optimizer(wrapper: OptimWrapper) -> None:
    """Use Adam's fused kernel, unless ``wrapper`` sets an implementation."""
    optimizer: Any = getattr(wrapper, 'optimizer', None)
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or any(
        optimizer.defaults[key] is not None for key in ('fused', 'foreach')
    ):
        return
    for group in optimizer.param_groups:
        if not all(p.device.type in ('cuda', 'cpu') for p in group['params']):
            group['fused'] = None  # a resumed state may have set it
        elif not optimizer.state:
            group['fused'] = True


def describe_hardware() -> str:
    """Return the training device's name and its bfloat16 support."""
    if torch.cuda.is_available():
        device, name = 'cuda', torch.cuda.get_device_name()
    else:
        isa = torch.backends.cpu.get_cpu_capability()
        device, name = 'cpu', f'{platform.machine()} CPU with {isa}'
        name += f', {torch.get_num_threads()} threads'
    is_native = has_bfloat16(torch.device(device))
    return f'{name}, {"" if is_native else "no "}bfloat16'
