"""Two processes that take turns, and their time and memory."""

import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from mmengine.config import Config

from .rows import GPU
from .works import WORKS

# Long enough to use up what workers loaded during the other side's turn.
_TURN_SECONDS = 3.0 if GPU else 0.6

_work: Iterator[int]  # of this worker process
_idle_mib: float


def convert_maxrss(maxrss: int) -> float:
    """Convert the platform's ``ru_maxrss`` to MiB."""
    return maxrss / (2**20 if sys.platform == 'darwin' else 2**10)


def measure_peak_mib() -> float:
    """Return the peak resident memory of this process."""
    return convert_maxrss(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def _start_worker(work: str, cfg: dict) -> None:
    global _work, _idle_mib
    sys.stdout = open(os.devnull, 'w')
    warnings.simplefilter('ignore')
    multiprocessing.set_start_method(None, force=True)  # the config sets it
    _idle_mib = measure_peak_mib()
    _work = WORKS[work](Config(cfg))


def _take_turn() -> tuple[float, float]:
    """Return images per second, and the peak memory so far in MiB."""
    start, images = time.perf_counter(), 0
    while time.perf_counter() - start < _TURN_SECONDS:
        images += next(_work)
    if GPU:
        torch.cuda.synchronize()
    rate = images / (time.perf_counter() - start)
    if GPU:
        return rate, torch.cuda.max_memory_allocated() / 2**20
    return rate, measure_peak_mib() - _idle_mib


def compare_sides(
    work: str, sides: dict[str, Config], turns: int
) -> dict[str, Any]:
    """Return medians, ranges and peak memory, after a warm-up turn."""
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload(['mmdet_cl', 'mmdet.apis'])
    workers = {
        side: ProcessPoolExecutor(
            1, context, _start_worker, (work, cfg.to_dict())
        )
        for side, cfg in sides.items()
    }
    rates: dict[str, list[float]] = {side: [] for side in sides}
    result: dict[str, Any] = {}
    for _, side in itertools.product(range(turns + 1), sides):
        turn = workers[side].submit(_take_turn)
        rate, result[f'{side}_peak_mib'] = turn.result()
        rates[side].append(rate)
    for side, worker in workers.items():
        worker.shutdown()
        result[side] = statistics.median(rates[side][1:])
        result[f'{side}_range'] = min(rates[side][1:]), max(rates[side][1:])
    return dict(result, ratio=result['ours'] / result['stock'])
