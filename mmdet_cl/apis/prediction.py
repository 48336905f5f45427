"""``predict``: pictures and COCO labels for unlabelled images."""

import os
from collections import Counter, deque
from collections.abc import Container, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.structures import InstanceData

from ..annotations.reader import PathLike
from ..engine.inference import Detector, iterate_predictions, load_detector
from ..reporting.pictures import draw_detections
from ..utils.errors import InputError, check_fraction, warn_input
from ..utils.progress import show_progress
from ..utils.storage import lock_directory
from .fingerprints import hash_value
from .prediction_files import (
    LABELS_FILE,
    PICTURES_DIRECTORY,
    RESULTS_FILE,
    PredictionDirectory,
    find_images,
    iterate_coco_entries,
)

_MAX_PENDING_IMAGES = 8
_WRITING_THREADS = min(os.cpu_count() or 1, 4)


def _get_picture_name(name: str, image_names: Container[str]) -> str:
    """Return a JPEG name that no other of ``image_names`` maps to."""
    if name.lower().endswith(('.jpg', '.jpeg')):
        return name
    name += '.jpg'
    while name in image_names:
        name += '.jpg'
    return name


def _predict_images(
    detector: Detector,
    images: Mapping[str, str],
    directory: PredictionDirectory,
    score_thr: float,
    pictures: bool,
) -> tuple[list[dict], list[tuple]]:
    """Write each image's files, in threads.

    Returns:
        The COCO entries of the readable images, and of their detections as
        :func:`iterate_coco_entries` yields them.
    """

    def write_files(entry: dict, instances: InstanceData) -> list[tuple]:
        name = entry['file_name']
        directory.add_image(name, images[name])
        if pictures:
            directory.write_picture(
                _get_picture_name(name, images),
                draw_detections(images[name], instances, detector.classes),
            )
        return list(iterate_coco_entries(instances, entry))

    names = list(images)
    image_entries, detections = [], []
    futures: deque[Future] = deque()
    samples = iterate_predictions(
        detector, images.values(), lambda x: warn_input(f'{x} It is skipped.')
    )
    with ThreadPoolExecutor(_WRITING_THREADS) as pool:
        for sample in show_progress(samples, 'predict', total=len(names)):
            height, width = sample.ori_shape[:2]
            entry = dict(id=sample.img_id + 1, file_name=names[sample.img_id])
            entry.update(width=width, height=height)
            image_entries.append(entry)
            instances = sample.pred_instances
            instances = instances[instances.scores >= score_thr].numpy()
            futures.append(pool.submit(write_files, entry, instances))
            if len(futures) > _MAX_PENDING_IMAGES:
                detections += futures.popleft().result()
        detections += [x for future in futures for x in future.result()]
    return image_entries, detections


def predict(
    config: PathLike | Config,
    checkpoint: PathLike,
    images: PathLike,
    *,
    out_dir: PathLike | None = None,
    score_thr: float = 0.3,
    pictures: bool = True,
    old_classes: Sequence[str] | None = None,
    cfg_options: Mapping | None = None,
) -> dict[str, Any]:
    """Detect objects, and write pictures, COCO labels and COCO results.

    An unreadable image is skipped with a warning.

    Args:
        config: The config that the model was trained with.
        checkpoint: The model's weights.
        images: An image, or a directory that is searched recursively.
        out_dir: By default a directory in ``work_dirs``, named by the inputs.
        score_thr: The lowest score of a detection that is written.
        pictures: Whether to draw the detections on a copy of each image.
        old_classes: The names of the model's outputs, overriding stored ones.
        cfg_options: Changes to the config, as for ``--cfg-options``.

    Returns:
        The paths ``labels``, ``results`` and ``pictures``, the numbers of
        ``images`` and ``detections``, the latter for each of ``classes``, the
        ``skipped`` paths, and ``score_thr``.
    """
    check_fraction(score_thr, 'score_thr')
    name = hash_value(list(map(os.path.abspath, (checkpoint, images))))
    out_dir = Path(out_dir or f'work_dirs/predict-{name[:6]}').absolute()
    source = Path(images).expanduser()
    paths = find_images(source)
    directory = PredictionDirectory(out_dir, source, paths)
    detector = load_detector(config, checkpoint, cfg_options, old_classes)
    with lock_directory(out_dir):
        directory.write_manifest()
        image_entries, detections = _predict_images(
            detector, paths, directory, score_thr, pictures
        )
        if not image_entries:
            raise InputError(f'{images}: no image can be read.')
        results = [result for result, _ in detections]
        annotations = (entry for _, entry in detections if entry)
        dataset = dict(
            info=dict(description='Predictions of mmdet-cl'),
            licenses=[],
            categories=[
                dict(id=id_, name=name, supercategory='')
                for id_, name in enumerate(detector.classes, 1)
            ],
            images=image_entries,
            annotations=[dict(x, id=i) for i, x in enumerate(annotations, 1)],
        )
        results_path = directory.write_json(RESULTS_FILE, results)
        labels_path = directory.write_json(LABELS_FILE, dataset)
    counts = Counter(detector.classes[x['category_id'] - 1] for x in results)
    written = {entry['file_name'] for entry in image_entries}
    return dict(
        labels=labels_path,
        results=results_path,
        pictures=str(out_dir / PICTURES_DIRECTORY) if pictures else None,
        score_thr=score_thr,
        images=len(image_entries),
        detections=len(results),
        classes=dict(counts.most_common()),
        skipped=[path for name, path in paths.items() if name not in written],
    )
