"""Hashes of everything that a result depends on."""

import json
import os
import zlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from mmdet.registry import DATASETS
from mmengine.dist import get_world_size

from ..annotations import ImageRecord
from ..config import StepSpec
from ..config.datasets import get_inner_dataset
from ..utils.errors import wrap_config_errors
from ..utils.files import wrap_read_errors
from ..utils.storage import compute_short_hash

# Keys, at any depth, that change neither weights nor scores, or that name
# files which are hashed by their content.
_IGNORED_KEYS = {
    'work_dir', 'launcher', 'resume', 'experiment_name', 'log_level',
    'log_processor', 'visualizer', 'vis_backends', 'data_root', 'ann_file',
    'img_dir', 'previous', 'replay_sources',
}  # fmt: skip
_PASSIVE_HOOKS = ('checkpoint', 'logger', 'timer', 'visualization')
_EVALUATION_PREFIXES = ('val_', 'test_', 'tta_')


def hash_value(value: Any) -> str:
    """Return a short hash of ``value``, which holds plain values."""
    text = json.dumps(value, sort_keys=True, default=repr)
    return compute_short_hash(text.encode())


def hash_file(path: str | Path, description: str = 'the checkpoint') -> str:
    """Hash the file at ``path``; ``description`` names it in errors."""
    with wrap_read_errors(path, description):
        return compute_short_hash(Path(path).expanduser().read_bytes())


def normalize_config(value: Any, key: str = '') -> Any:
    """Drop irrelevant keys from ``key``'s ``value``, and hash its files."""
    if isinstance(value, dict):
        if key == 'tree':
            files = value.keys() & {'file', 'names'}
            return value | {k: hash_file(value[k], 'a tree') for k in files}
        ignored = _PASSIVE_HOOKS if key == 'default_hooks' else _IGNORED_KEYS
        return {
            k: normalize_config(x, k)
            for k, x in value.items()
            if k not in ignored
        }
    if isinstance(value, list | tuple):
        return list(map(normalize_config, value))
    if key in ('checkpoint', 'load_from') and isinstance(value, str):
        if os.path.isfile(os.path.expanduser(value)):
            return hash_file(value)
    return value


class Fingerprints:
    """Hashes the configs of steps and their data, reading each image once."""

    def __init__(self) -> None:
        self._dataset_hashes: dict[str, str] = {}
        self._hash_image = cache(lambda x: zlib.crc32(Path(x).read_bytes()))

    def hash_images(self, images: Sequence[ImageRecord]) -> str:
        """Hash the pixels and the labels of ``images``."""
        return hash_value(
            [(x.boxes, self._hash_image(x.path)) for x in images]
        )

    def hash_dataset(self, cfg: dict, split: str) -> str:
        """Check and hash the images and labels of ``split`` in ``cfg``."""
        dataset_cfg = get_inner_dataset(cfg[f'{split}_dataloader']['dataset'])
        key = hash_value(dataset_cfg)
        if key not in self._dataset_hashes:
            with wrap_config_errors():
                dataset = DATASETS.build(
                    dict(dataset_cfg, serialize_data=False)
                )
            for index in range(len(dataset)):
                dataset.get_data_info(index)  # opens the image
            rows = []
            for info in dataset.data_list:
                labels = info.get('image_labels', info['instances'])
                image_hash = self._hash_image(info['img_path'])
                rows.append((info['img_id'], labels, image_hash))
            self._dataset_hashes[key] = hash_value(rows)
        return self._dataset_hashes[key]

    def hash_replay_images(self, spec: StepSpec) -> dict[str, str]:
        """Hash each source of replay images in ``spec``."""
        return {k: self.hash_images(x) for k, x in spec.replay_images.items()}

    def hash_training(self, spec: StepSpec, cfg: dict, data_hash: str) -> str:
        """Hash the inputs that determine the weights of a step.

        Args:
            spec: The step.
            cfg: The config that ``spec`` generated.
            data_hash: The hash of its training data.
        """
        model = cfg['model']
        cfg = {
            k: x
            for k, x in cfg.items()
            if not k.startswith(_EVALUATION_PREFIXES)
        }
        if model['detector_type'] == 'ContinualCenterNet' and 'terms' in model:
            # A teacher reads only this key of `test_cfg`.
            kernel = model['test_cfg']['local_maximum_kernel']
            cfg['model'] = dict(model, test_cfg=kernel)
        previous = spec.from_previous and spec.previous_checkpoint.sha256
        inputs = data_hash, previous, self.hash_replay_images(spec)
        return hash_value([normalize_config(cfg), inputs, get_world_size()])

    def hash_testing(self, spec: StepSpec, cfg: dict, checkpoint: Path) -> str:
        """Hash the test inputs of ``checkpoint``, ``spec`` and ``cfg``."""
        keys = ('test_dataloader', 'test_evaluator', 'test_cfg')
        model = dict(cfg['model'], terms=None)  # methods share a base's test
        parts = normalize_config([model, *(cfg[key] for key in keys)])
        inputs = self.hash_dataset(cfg, 'test'), hash_file(checkpoint)
        return hash_value([parts, inputs, spec.precision])
