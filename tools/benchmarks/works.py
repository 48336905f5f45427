"""The workloads, as endless generators of the number of images done."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import cv2
import torch
from mmdet.apis import DetInferencer
from mmdet.registry import DATASETS
from mmengine.config import Config
from mmengine.registry import RUNNERS, init_default_scope
from mmengine.runner import autocast

from mmdet_cl.models import speed_up


def train(cfg: Config) -> Iterator[int]:
    """Set a runner up as ``train()`` does, but leave the loop to us."""
    runner = RUNNERS.build(cfg)
    loop = runner.train_loop
    loop.run = lambda: runner.call_hook('before_train')
    runner.train()
    runner.call_hook('before_train_epoch')
    runner.model.train()
    while True:
        for index, batch in enumerate(loop.dataloader):
            loop.run_iter(index, batch)
            yield len(batch['inputs'])


def test(cfg: Config) -> Iterator[int]:
    """Do what ``tools/test.py`` does, metric included."""
    cfg.load_from = cfg.previous
    runner = RUNNERS.build(cfg)
    while True:
        runner.test()
        yield len(runner.test_dataloader.dataset)


def infer(cfg: Config, many: bool) -> Iterator[int]:
    """Predict from files, one image per call or all of them in batches."""
    paths = sorted(map(str, Path(cfg.previous).parent.glob('*.jpg')))
    batch_size = cfg.test_dataloader.batch_size if many else 1
    inferencer = DetInferencer(
        cfg, cfg.previous, palette='random', show_progress=False
    )
    if cfg.runner_type == 'ContinualRunner':
        speed_up(inferencer.model)  # which our CenterNet does not need
    for images in itertools.cycle([paths] if many else ([p] for p in paths)):
        with autocast(enabled=cfg.test_cfg.get('fp16', False)):  # as TestLoop
            detections = inferencer(images, batch_size)
        yield len(detections['predictions'])


def pipeline(cfg: Config) -> Iterator[int]:
    """Load samples as one worker of the training dataloader does."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    init_default_scope('mmdet')
    dataset = DATASETS.build(cfg.train_dataloader.dataset)
    for index in itertools.cycle(range(len(dataset))):
        dataset[index]
        yield 1


WORKS: dict[str, Callable[[Config], Iterator[int]]] = {
    'train': train,
    'add': train,
    'test': test,
    'infer-one': partial(infer, many=False),
    'infer-many': partial(infer, many=True),
    'pipeline': pipeline,
}
