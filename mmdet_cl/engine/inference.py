"""Loading a trained detector, and running it on image files."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.utils import get_test_pipeline_cfg
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.device import get_device
from mmengine.registry import init_default_scope

from ..annotations import Detections
from ..checkpoints import read_checkpoint
from ..config import load_config
from ..models.instances import standardize_instances
from ..optimization import speed_up
from ..optimization.runtime_setup import retain_freed_memory
from ..utils.config_dicts import get_type_name
from ..utils.errors import InputError, wrap_config_errors
from ..utils.progress import show_progress
from .trained_model import build_trained_model

_DECODING_THREADS = min(os.cpu_count() or 1, 4)
_PREFETCH_COUNT = 16
_MAX_BATCH_SIZE = 16
# Input pixels in a batch. Larger batches do not fit a CPU's cache.
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 800_000, 8_000_000


class Detector(NamedTuple):
    """A trained model, with what is needed to run it.

    Attributes:
        model: In eval mode.
        classes: The name of each label.
        cfg: Its config.
        pipeline: The test pipeline, without annotation loading. It takes
            ``dict(img_path=..., img_id=...)``.
    """

    model: Any
    classes: tuple[str, ...]
    cfg: Config
    pipeline: Compose


def build_test_pipeline(cfg: Config) -> Compose:
    """Build the test pipeline of ``cfg``, without annotation loading."""
    source = cfg.filename or 'The config'
    if not (loader := cfg.get('test_dataloader') or cfg.get('val_dataloader')):
        raise InputError(f'{source} has no test_dataloader.')
    with wrap_config_errors(f'{source}: cannot build the test pipeline'):
        steps = get_test_pipeline_cfg(Config(dict(test_dataloader=loader)))
        return Compose(
            [
                copy.deepcopy(step)
                for step in steps
                if not get_type_name(step).endswith('Annotations')
            ]
        )


def load_detector(
    config: str | Path | Config,
    checkpoint: str | Path,
    cfg_options: Mapping | None = None,
    old_classes: Sequence[str] | None = None,
    fast: bool = True,
) -> Detector:
    """Load any mmdet detector or composite strictly, on the best device.

    Args:
        config: The config that the model was trained with.
        checkpoint: Its weights. No pretrained backbone is downloaded.
        cfg_options: Changes to the config, as for ``--cfg-options``.
        old_classes: The names of its outputs, overriding the stored ones.
        fast: Whether to apply :func:`speed_up`, unless the config sets
            ``continual.fast_path=False``.
    """
    cfg = load_config(config, cfg_options)
    if not cfg.get('model'):
        raise InputError(f'{cfg.filename or "The config"} has no model.')
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    pipeline = build_test_pipeline(cfg)
    stored = read_checkpoint(checkpoint, old_classes)
    _, model = build_trained_model(cfg, stored, names_given=bool(old_classes))
    model.to(get_device()).eval()
    continual = cfg.get('continual') or {}
    if fast and continual.get('fast_path', True):
        retain_freed_memory()
        default = getattr(model, 'precision', 'auto')
        speed_up(model, continual.get('precision', default))
    return Detector(model, stored.classes, cfg, pipeline)


class UnreadableImageError(InputError):
    """An image file is missing, or cannot be decoded."""


def _load_input(pipeline: Compose, index: int, path: str) -> dict:
    decode, *transforms = pipeline.transforms
    try:
        data = decode(dict(img_path=path, img_id=index))
    except Exception as error:  # OpenCV's and mmcv's share no base class
        reason = getattr(error, 'strerror', None) or 'it cannot be decoded'
        raise UnreadableImageError(
            f'{path}: cannot read an image: {reason}.'
        ) from None
    with wrap_config_errors(f'{path}: the test pipeline failed'):
        for transform in transforms:
            data = transform(data)
        data['data_samples'].set_metainfo(dict(img_path=path, img_id=index))
    return data


def _iterate_inputs(
    pipeline: Compose, paths: Iterable[str | Path], on_error: Callable | None
) -> Iterator[dict]:
    """Yield the output of ``pipeline`` for each path, computed in threads."""
    futures: deque[Future] = deque()

    def drain_futures(remaining_count: int) -> Iterator[dict]:
        while len(futures) > remaining_count:
            try:
                yield futures.popleft().result()
            except UnreadableImageError as error:
                if on_error is None:
                    raise
                on_error(error)

    with ThreadPoolExecutor(_DECODING_THREADS) as pool:
        for index, path in enumerate(paths):
            futures.append(
                pool.submit(_load_input, pipeline, index, str(path))
            )
            yield from drain_futures(_PREFETCH_COUNT)
        yield from drain_futures(0)


@torch.no_grad()
def _predict_batch(detector: Detector, batch: list[dict]) -> list:
    samples = detector.model.test_step(pseudo_collate(batch))
    for sample in samples:
        instances = sample.get('pred_instances')
        if instances is None:
            raise InputError(
                f'{type(detector.model).__name__} predicts no instances.'
            )
        # A head may have more outputs than the checkpoint has class names.
        if not (is_named := instances.labels < len(detector.classes)).all():
            instances = sample.pred_instances = instances[is_named]
        instances.update(standardize_instances(sample))
    return samples


def iterate_predictions(
    detector: Detector,
    paths: Iterable[str | Path],
    on_error: Callable[[UnreadableImageError], None] | None = None,
) -> Iterator[DetDataSample]:
    """Yield the prediction for each image, in order and in bounded memory.

    Only inputs of the same shape share a batch, since padding changes results.

    Args:
        detector: As :func:`load_detector` returns it.
        paths: The image files.
        on_error: Called for an unreadable image, which is then skipped. By
            default the error is raised.

    Yields:
        Samples with ``pred_instances`` in the pixels of the upright image, on
        the model's device. ``img_id`` is the index in ``paths``.
    """
    on_cpu = next(detector.model.parameters()).device.type == 'cpu'
    max_pixels = _CPU_BATCH_PIXELS if on_cpu else _GPU_BATCH_PIXELS
    batch: list[dict] = []
    max_size = 1  # until the model is known to return no full-size masks
    for data in _iterate_inputs(detector.pipeline, paths, on_error):
        shape = data['inputs'].shape
        if batch and shape != batch[0]['inputs'].shape:
            yield from _predict_batch(detector, batch)
            batch = []
        batch.append(data)
        if len(batch) >= min(max_size, max_pixels // shape[-2:].numel()):
            samples, batch = _predict_batch(detector, batch), []
            if 'masks' not in samples[0].pred_instances:
                max_size = _MAX_BATCH_SIZE
            yield from samples
    if batch:
        yield from _predict_batch(detector, batch)


def get_detection_arrays(sample: DetDataSample) -> list[np.ndarray]:
    """Return the predicted labels, bboxes and scores of ``sample``."""
    keys = 'labels', 'bboxes', 'scores'
    instances = standardize_instances(sample)
    return [instances[key].cpu().numpy() for key in keys]


def detect_objects(
    detector: Detector, paths: Sequence[str | Path], title: str
) -> Detections:
    """Return the boxes in all of ``paths``, with a progress bar ``title``."""
    samples = iterate_predictions(detector, paths)
    progress = show_progress(samples, title, total=len(paths))
    return Detections.from_images(list(map(get_detection_arrays, progress)))
