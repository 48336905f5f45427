"""Time the start-up of the commands, and those that train nothing.

Inputs are generated at two sizes, with COCO's 80 classes and 7.3 boxes an
image. Each measurement has a new process. All but the start-up count time and
peak memory from after the imports.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.data import generate_boxes, write_labels
from benchmarks.turns import measure_peak_mib
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO, COCOeval

from mmdet_cl import Scenario
from mmdet_cl.apis import report, score, split
from mmdet_cl.datasets import IncrementalDataset
from mmdet_cl.structures.results import summarize_ap, write_results

CLASSES = CocoDataset.METAINFO['classes']
SCENARIO = Scenario('40+40', CLASSES, 'overlapped')
SIZE = (640, 480)


def write_inputs(directory: Path, scale: float) -> None:
    """Write inputs; at scale 1, of COCO's size and with 200 results."""
    rng = np.random.default_rng(0)
    for name, count in dict(train=118000, val=5000).items():
        count = round(count * scale)
        images = rng.integers(count, size=count * 860 // 118)
        boxes = generate_boxes(images, SIZE, range(len(CLASSES)))
        path = directory / name / 'labels.json'
        path.parent.mkdir()
        write_labels(path, count, SIZE, CLASSES, boxes)
        if name == 'train':  # its dataset looks for them
            for i in range(count):
                path.with_name(f'{i}.jpg').touch()
    detections = boxes + generate_boxes(
        np.arange(count).repeat(92), SIZE, range(len(CLASSES))
    )
    (directory / 'detections.json').write_text(
        json.dumps([dict(box, score=rng.random()) for box in detections])
    )
    runs = product(range(round(20 * scale)), range(5), range(2))
    write_results(
        directory / 'results.json',
        [
            dict(
                summarize_ap(
                    {n: 100 * rng.random() for n in SCENARIO.seen_classes(i)},
                    SCENARIO,
                ),
                method=f'method-{method}',
                seed=seed,
                step=i,
                scenario=SCENARIO.to_dict(),
                confusion={n: {n: 1} for n in CLASSES},
                metric='coco',
                samples=[],
                versions={},
                hardware='',
                setting='',
                variant='',
                test_data='',
            )
            for method, seed, i in runs
        ],
    )


def load_stock_dataset() -> None:
    CocoDataset(
        ann_file='train/labels.json',
        data_prefix=dict(img=''),
        filter_cfg=dict(filter_empty_gt=True),
    )


def score_with_stock() -> None:
    """Do what ``CocoMetric`` does once it has written the detections."""
    ground_truth = COCO('val/labels.json')
    evaluation = COCOeval(
        ground_truth, ground_truth.loadRes('detections.json'), 'bbox'
    )
    evaluation.evaluate()
    evaluation.accumulate()


# Each group's first is the one that ratios are taken to.
GROUPS: list[dict[str, Callable]] = [
    {
        'stock dataset': load_stock_dataset,
        'dataset': partial(
            IncrementalDataset, 'train/labels.json', scenario=SCENARIO
        ),
        'split': partial(
            split, 'train/labels.json', '40+40', 'overlapped', CLASSES
        ),
    },
    {
        'stock score': score_with_stock,
        'score': partial(score, 'val/labels.json', 'detections.json', '40+40'),
    },
    {'report': partial(report, ['.'])},
]


def measure_work(work: Callable, directory: str) -> tuple[float, float]:
    """Return the seconds and the MiB that ``work`` takes in ``directory``."""
    os.chdir(directory)
    sys.stdout = open(os.devnull, 'w')
    memory, start = measure_peak_mib(), time.perf_counter()
    work()
    return time.perf_counter() - start, measure_peak_mib() - memory


def run_in_child(function: Callable, *args: object) -> Any:
    """Call ``function`` in a fork, which inherits our imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context('fork')) as pool:
        return pool.submit(function, *args).result()


def time_start_up(turns: int) -> None:
    """Time until the help is shown, or a file is found to be missing."""
    launcher = (str(Path(sys.executable).with_name('mmdet-cl')),)
    commands = {
        'import mmdet.apis': ('-c', 'import mmdet.apis'),
        '--help': (*launcher, '--help'),
        'split': (*launcher, 'split', 'x', '--steps=1', '--protocol=disjoint'),
        'score': (*launcher, 'score', 'x', 'x', '--steps=1'),
        **{
            name: (*launcher, name, 'x')
            for name in ('report', 'run', 'browse')
        },
        'add': (*launcher, 'add', 'x', 'x', 'x'),
    }
    with tempfile.TemporaryDirectory() as directory:
        for name, args in commands.items():
            start = partial(
                subprocess.run, [sys.executable, *args], capture_output=True
            )
            seconds = [
                run_in_child(measure_work, start, directory)[0]
                for _ in range(turns)
            ]
            print(f'start-up of {name:17} {np.median(seconds):5.2f} s')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--scales', nargs='+', type=float, default=[0.1, 1])
    parser.add_argument('--turns', type=int, default=3)
    args = parser.parse_args()
    time_start_up(args.turns)
    for scale in args.scales:
        with tempfile.TemporaryDirectory() as directory:
            run_in_child(write_inputs, Path(directory), scale)
            for group in GROUPS:
                turns = [
                    [
                        run_in_child(measure_work, w, directory)
                        for w in group.values()
                    ]
                    for _ in range(args.turns)
                ]
                medians = np.median(turns, axis=0)
                for name, (seconds, mib) in zip(group, medians):
                    print(
                        f'scale {scale}, {name:13} {seconds:5.1f} s '
                        f'({medians[0, 0] / seconds:.2f}x), {mib:5.0f} MiB'
                    )


if __name__ == '__main__':
    main()
