"""Access to a step's data before training, without changing RNG state."""

import copy
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.datasets import MultiImageMixDataset
from mmengine.dataset import pseudo_collate
from mmengine.dist import get_world_size
from mmengine.runner import set_random_seed

from ..annotations import ImageRecord
from ..datasets import IncrementalDataset
from ..models import HeadAdapter, StepData
from ..utils.errors import InputError


@contextmanager
def fork_seeded_rng(seed: int) -> Iterator[None]:
    """Seed all RNGs with ``seed``, and restore their states on exit."""
    states = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(gpus):
        set_random_seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def unwrap_dataset(dataset: Any) -> Any:
    """Return the innermost dataset of the wrappers in ``dataset``."""
    while hasattr(dataset, 'dataset'):
        dataset = dataset.dataset
    return dataset


def _replace_images(dataset: Any, images: Sequence[ImageRecord]) -> Any:
    """Return a dataset of ``images``, with the pipeline of ``dataset``."""
    if isinstance(dataset, IncrementalDataset):
        return dataset.with_images(images)
    inner = _replace_images(dataset.dataset, images)
    if not isinstance(dataset, MultiImageMixDataset):
        return inner
    mixed = copy.copy(dataset)
    mixed.dataset, mixed.num_samples = inner, len(inner)
    return mixed


def _iterate_batches(
    dataset: Any,
    model: Any,
    batch_size: int,
    images: Sequence[ImageRecord] | None,
) -> Iterator[tuple]:
    if images is not None:
        dataset = _replace_images(dataset, images)
    indices: list[int] = []
    while True:
        while len(indices) < batch_size:
            indices += torch.randperm(len(dataset)).tolist()
        items = [dataset[indices.pop()] for _ in range(batch_size)]
        batch = model.data_preprocessor(pseudo_collate(items), training=False)
        yield batch['inputs'], batch['data_samples']


def build_step_data(
    loader: Any, model: Any, iters: int, replay_images: Mapping
) -> StepData:
    """Return the data that terms preview before training.

    Args:
        loader: The training dataloader.
        model: The detector whose data preprocessor is applied.
        iters: The number of training iterations.
        replay_images: The images of each replay source.
    """
    # A batch sampler may lack `batch_size`, but then has a length.
    batch_size = (
        loader.batch_size
        or getattr(loader.batch_sampler, 'batch_size', None)
        or math.ceil(len(loader.dataset) / get_world_size() / len(loader))
    )
    batches = partial(_iterate_batches, loader.dataset, model)
    num_images = len(unwrap_dataset(loader.dataset))
    return StepData(
        batches, batch_size, batch_size * iters, replay_images, num_images
    )


def check_image_labels(dataset: Any, adapter: HeadAdapter) -> None:
    """Reject unboxed images in ``dataset`` unless ``adapter`` uses them."""
    dataset = unwrap_dataset(dataset)
    if getattr(dataset, 'num_unboxed', 0) and not adapter.learns_image_labels:
        raise InputError(
            f'{dataset.num_unboxed} images have labels but no boxes, from '
            f'which {type(adapter.head).__name__} cannot learn. YOLOv2Head '
            'can.'
        )
