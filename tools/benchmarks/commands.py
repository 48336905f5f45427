"""Whole commands on real data, beside what a user would run instead."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import mmdet
from mmdet.datasets import CocoDataset
from mmengine.config import Config

from mmdet_cl import apis
from mmdet_cl.annotations import preparation, read_annotations

from .turns import convert_maxrss

_MMDET = Path(mmdet.__file__).parent / '.mim'
_CONFIG = _MMDET / 'configs/yolox/yolox_nano_8xb8-300e_coco.py'
_PLUGIN = Path(sys.executable).with_name('mmdet-cl')
_NUM_TEST_IMAGES = 500
_STOCK_EPOCHS, _STOCK_LR = 16, 0.001
_INFER_SCRIPT = """
import sys
from mmdet.apis import DetInferencer
config, checkpoint, images, out_dir = sys.argv[1:]
DetInferencer(config, checkpoint, show_progress=False)(
    images, out_dir=out_dir, no_save_vis=False, no_save_pred=False)
"""
_NO_PICTURES = _INFER_SCRIPT.replace('no_save_vis=False', 'no_save_vis=True')


def run_command(arguments: Sequence, log_file: Path) -> tuple[float, float]:
    """Run Python, and return its seconds and its largest process's MiB."""
    # mmengine 0.10 does not load its own checkpoints otherwise.
    env = dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD='1')
    env.pop('MMDET_CL_REGISTER', None)
    command, start = (
        [sys.executable, *map(str, arguments)],
        time.perf_counter(),
    )
    with open(log_file, 'w', encoding='utf-8') as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(
            f'{command}:\n{log_file.read_text("utf-8")[-2000:]}'
        )
    return time.perf_counter() - start, convert_maxrss(usage.ru_maxrss)


def build_finetuning_config(data: Path, epochs: int, lr: float) -> Config:
    """Return YOLOX-Nano's own recipe on the raccoons, shortened to ``epochs``.

    Its last epoch has no Mosaic, and it keeps no moving average, which a short
    run could not move.
    """
    cfg = Config.fromfile(_CONFIG)
    cfg.model.bbox_head.num_classes = 1
    cfg.train_dataloader.dataset.dataset.update(
        data_root=str(data / 'raccoon'),
        ann_file='train.json',
        data_prefix=dict(img='images'),
        metainfo=dict(classes=('raccoon',)),
    )
    cfg.optim_wrapper.optimizer.lr = lr
    cfg.update(
        load_from=str(data / 'yolox-nano-coco/model.pth'),
        train_cfg=dict(type='EpochBasedTrainLoop', max_epochs=epochs),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=20),
            dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False),
        ],
        custom_hooks=[dict(type='YOLOXModeSwitchHook', num_last_epochs=1)],
        randomness=dict(seed=0),
        **dict.fromkeys(('val_dataloader', 'val_cfg', 'val_evaluator')),
    )
    cfg.default_hooks.checkpoint.interval = epochs
    return cfg


class CommandRows:
    """The rows on YOLOX-Nano. Each side runs once, in a new process.

    Args:
        data: The directory that ``MMDET_CL_DATA`` names.
        directory: An empty directory for inputs and outputs.
    """

    def __init__(self, data: Path, directory: Path) -> None:
        self.data, self.directory = data.absolute(), directory
        self.original = _CONFIG, self.data / 'yolox-nano-coco/model.pth'

    def _run(self, *arguments: Any) -> tuple[float, float]:
        return run_command(arguments, self.directory / 'command.log')

    @cached_property
    def _addition(self) -> tuple[tuple[Path, Path], tuple[float, float]]:
        """Return the files of the raccoon model, and the cost of ``add``."""
        out_dir, labels = (
            self.directory / 'add',
            self.data / 'raccoon/train.json',
        )
        cost = self._run(
            _PLUGIN, 'add', *self.original, labels, '--work-dir', out_dir
        )
        return (out_dir / 'config.py', out_dir / 'model.pth'), cost

    @cached_property
    def _test_set(self) -> tuple[Path, Path]:
        """Return a directory of VOC images, and their labels as COCO's."""
        source = self.data / 'voc07-small/VOC2007/ImageSets/Main/val.txt'
        images = read_annotations(source).images[:_NUM_TEST_IMAGES]
        (directory := self.directory / 'images').mkdir()
        for image in images:
            (directory / Path(image.path).name).symlink_to(image.path)
        classes = CocoDataset.METAINFO['classes']
        labels = preparation.write_coco(self.directory, 'val', images, classes)
        return directory, labels

    def time_add(self) -> dict[str, Any]:
        """Time ``add`` beside fine-tuning, which forgets the old classes."""
        model, cost = self._addition
        out_dir = self.directory / 'finetune'
        config = self.directory / 'finetune.py'
        build_finetuning_config(self.data, _STOCK_EPOCHS, _STOCK_LR).dump(
            config
        )
        stock = self._run(
            _MMDET / 'tools/train.py', config, '--work-dir', out_dir
        )
        models = dict(
            ours=model, stock=(config, out_dir / f'epoch_{_STOCK_EPOCHS}.pth')
        )
        return _compare_costs(150, cost, stock) | {
            f'{side}_ap': apis.evaluate(
                *files,
                self.data / 'raccoon/test.json',
                out_dir=self.directory / f'{side}-test',
            )['mean']['ap']
            for side, files in models.items()
        }

    def _time_prediction(
        self, model: Sequence[Path], name: str, pictures: bool
    ) -> dict[str, Any]:
        images, out_dir = self._test_set[0], self.directory / name
        options = [
            '--work-dir',
            out_dir / 'ours',
            *['--no-pictures'] * (not pictures),
        ]
        ours = self._run(_PLUGIN, 'predict', *model, images, *options)
        script = _INFER_SCRIPT if pictures else _NO_PICTURES
        stock = self._run(
            '-c', script, *self.original, images, out_dir / 'stock'
        )
        return _compare_costs(_NUM_TEST_IMAGES, ours, stock)

    def time_predict(self) -> dict[str, Any]:
        """Time pictures and detections, beside ``DetInferencer``."""
        return self._time_prediction(self.original, 'predict', True)

    def time_branch(self) -> dict[str, Any]:
        """Time the raccoon model's detections, beside the original's."""
        return self._time_prediction(self._addition[0], 'branch', False)

    def time_evaluate(self) -> dict[str, Any]:
        """Time ``evaluate`` with its report, beside ``tools/test.py``."""
        labels, out_dir = self._test_set[1], self.directory / 'evaluate'
        ours = self._run(
            _PLUGIN,
            'evaluate',
            *self.original,
            labels,
            '--work-dir',
            out_dir / 'ours',
        )
        options = [
            f'test_dataloader.dataset.ann_file={labels}',
            f'test_evaluator.ann_file={labels}',
        ]
        stock = self._run(
            _MMDET / 'tools/test.py',
            *self.original,
            '--work-dir',
            out_dir / 'stock',
            '--cfg-options',
            *options,
        )
        return _compare_costs(_NUM_TEST_IMAGES, ours, stock)


def _compare_costs(
    num_images: int, ours: tuple[float, float], stock: tuple[float, float]
) -> dict[str, Any]:
    """Return a row, from the seconds and the MiB of ``ours`` and ``stock``."""
    row = dict(ratio=stock[0] / ours[0])
    for side, (seconds, mib) in dict(ours=ours, stock=stock).items():
        row |= {
            side: num_images / seconds,
            f'{side}_seconds': seconds,
            f'{side}_peak_mib': mib,
        }
    return row


COMMAND_ROWS: dict[str, Callable[[CommandRows], dict[str, Any]]] = {
    'yolox-nano-add': CommandRows.time_add,
    'yolox-nano-predict': CommandRows.time_predict,
    'yolox-nano-branch-predict': CommandRows.time_branch,
    'yolox-nano-evaluate': CommandRows.time_evaluate,
}
