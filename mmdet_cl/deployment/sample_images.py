"""The images on which an exported model is checked."""

from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
from mmdet.registry import DATASETS
from mmengine.config import Config
from PIL import Image

from ..utils.errors import InputError, wrap_config_errors

_MAX_IMAGE_COUNT = 16
_GENERATED_SIZES = ((300, 420), (450, 330))


def generate_image(height: int, width: int) -> np.ndarray:
    """Return a reproducible (height, width, 3) uint8 image of colour blobs."""
    cells = np.random.default_rng(height).integers(0, 256, (12, 12, 3), 'u1')
    return np.array(Image.fromarray(cells).resize((width, height)))


def write_generated_images(directory: Path) -> list[Path]:
    """Write a landscape and a portrait image, and return their paths."""
    paths = []
    for height, width in _GENERATED_SIZES:
        paths.append(directory / f'generated-{width}x{height}.png')
        Image.fromarray(generate_image(height, width)).save(paths[-1])
    return paths


def _select_indices(items: Sequence) -> list[int]:
    """Return a seeded sample, since neighbouring files are often alike."""
    order = np.random.default_rng(0).permutation(len(items))
    return order[:_MAX_IMAGE_COUNT].tolist()


def sample_files(paths: Sequence[str]) -> list[Path]:
    """Return a sample of ``paths``."""
    return [Path(paths[index]) for index in _select_indices(paths)]


def sample_test_images(cfg: Config) -> list[Path]:
    """Return a sample of the test set's images, if they are on this disk."""
    loader = cfg.get('test_dataloader') or cfg.val_dataloader
    paths = []
    with suppress(InputError), wrap_config_errors(), redirect_stdout(None):
        dataset = DATASETS.build(loader['dataset'])
        for index in _select_indices(dataset):
            paths.append(Path(dataset.get_data_info(index)['img_path']))
    return [path for path in paths if path.is_file()]
