"""The data, the weights and both configs of a row."""

import warnings
from pathlib import Path

import numpy as np
from mmdet.datasets import VOCDataset
from mmdet.registry import MODELS
from mmengine.config import Config

from mmdet_cl import Scenario
from mmdet_cl.checkpoints.files import write_checkpoint
from mmdet_cl.config import expand_config
from mmdet_cl.engine import plan_addition
from mmdet_cl.utils.errors import InputWarning

from .data import generate_boxes, write_images, write_labels
from .rows import GPU, Row
from .stock import build_stock_config

_SCENARIO = dict(classes=VOCDataset.METAINFO['classes'], steps='15+5')


def _build_generated_config(directory: Path, row: Row) -> Config:
    """Return the row's config with random weights, not yet expanded."""
    path, side, batch_size = row.network
    cfg = Config.fromfile(path)
    cfg.update(
        work_dir=str(directory / 'work'),
        val_dataloader=None,
        val_cfg=None,
        val_evaluator=None,
        test_evaluator=None,
    )
    cfg.model.backbone.init_cfg = None
    cfg.setdefault('continual', dict(scenario=_SCENARIO, method='erd'))
    cfg.continual.precision = row.precision
    if cfg.model.type == 'ContinualCenterNet':
        # Stock's has neither, and both sides are to do the same work.
        cfg.model.test_cfg.update(flip_test=False, nms=None)
    if cfg.model.type == 'GFL':  # or random weights would detect nothing
        cfg.model.test_cfg.score_thr = 0
    for loader in (cfg.train_dataloader, cfg.test_dataloader):
        loader.update(
            batch_size=batch_size,
            num_workers=12 if GPU else 0,
            persistent_workers=GPU,
            pin_memory=GPU,
        )
        pipeline = loader.dataset.pipeline
        for transform in pipeline:
            for key, value in dict(size=side, scale=(side, side)).items():
                if key in transform:
                    transform[key] = value
        loader.dataset = dict(
            type='CocoDataset',
            ann_file=str(directory / 'labels.json'),
            data_prefix=dict(img=str(directory)),
            pipeline=pipeline,
        )
    return cfg


def _build_addition_config(cfg: Config, directory: Path, row: Row) -> Config:
    labels = str(directory / 'labels.json')
    cfg.continual = dict(
        add=dict(
            checkpoint=str(directory / 'previous.pth'),
            data=labels,
            batch_size=row.network.batch_size,
        ),
        method='auto',
        precision=row.precision,
    )
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', InputWarning)  # nothing is scored
        return Config(plan_addition(cfg).build_config())


def prepare_configs(directory: Path, row: Row) -> dict[str, Config]:
    """Write a row's inputs, and return the configs of both sides."""
    cfg = _build_generated_config(directory, row)
    scenario = Scenario.build(cfg.continual.scenario)
    old, seen = scenario.old_classes(row.step), scenario.seen_classes(row.step)
    count = row.network.batch_size * (48 if GPU else 4)
    # As in voc07-small, VOC and COCO: a little larger than the input or not.
    size = write_images(directory, count, min(max(row.network.side, 256), 640))
    images = np.arange(count).repeat(row.objects)
    boxes = generate_boxes(images, size, range(len(old), len(seen)))
    write_labels(directory / 'labels.json', count, size, seen, boxes)

    model = MODELS.build(expand_config(cfg).model)
    model.init_weights()
    write_checkpoint(
        directory / 'previous.pth', model.state_dict(), scenario.new_classes(0)
    )
    if row.step:
        cfg.continual.update(step=1, previous=str(directory / 'previous.pth'))
    plugin = expand_config(cfg)
    cfg.continual.method = row.against or 'finetune'
    other = expand_config(cfg)
    if row.work == 'add':
        plugin = _build_addition_config(cfg, directory, row)
        other.optim_wrapper = plugin.optim_wrapper
    if not row.against:
        amp = GPU and row.precision != 'float32'
        other = build_stock_config(
            other, row.network.side, seen, len(old), amp
        )
    plugin.runner_type = 'ContinualRunner'
    for side in (plugin, other):
        side.previous = str(directory / 'previous.pth')
    return dict(ours=plugin, stock=other)
