"""The launcher's rank, before a process group exists. Needs no torch."""

import os


def is_rank_zero() -> bool:
    """Return whether torchrun or Slurm, if any, made this process rank 0."""
    return os.getenv('RANK', os.getenv('SLURM_PROCID', '0')) == '0'
