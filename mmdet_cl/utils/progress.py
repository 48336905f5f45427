"""Progress bars on standard error. Needs no torch."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from .ranks import is_rank_zero


def show_progress(
    iterable: Iterable | None, title: str, **kwargs: Any
) -> tqdm:
    """Return a bar with the remaining time, which only rank 0 shows.

    Args:
        iterable: The items to count, or None to call ``update`` instead.
        title: The text in front of the bar.
        **kwargs: As for ``tqdm``.
    """
    return tqdm(
        iterable,
        title,
        disable=not is_rank_zero(),
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 10,
        bar_format='{desc} {percentage:3.0f}%|{bar:20}| {elapsed} elapsed, '
        '{remaining} remaining',
        **kwargs,
    )
