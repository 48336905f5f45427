"""Labelling images with a composite, which knows the added classes."""

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, get_dist_info, is_main_process

from ...annotations import Box, ImageRecord
from ...structures.label_maps import DROPPED
from ...utils.files import read_json
from ...utils.progress import show_progress
from ...utils.storage import write_bytes_atomically
from ..inference import Detector, iterate_predictions
from .data import MergeData

# A detection is an object from the first score, and uncertain from the second.
_OBJECT_SCORE, _UNCERTAIN_SCORE = 0.25, 0.08
# Weaker candidates could not become objects, and each costs a crop.
_MIN_VERIFIED_SCORE = 0.2


def _predict_rows(
    detector: Detector, paths: Sequence[str], labels: Collection[int]
) -> list[dict]:
    """Return each image's detections of ``labels``, and its rejected score."""
    rejected: list[float] = []

    def record_rejection(module: Any, args: tuple, output: tuple) -> None:
        rejected.append(max((args[1].scores - output[0]).tolist(), default=0))

    with ExitStack() as stack:
        if (verifier := detector.model.verifier) is not None:
            stack.callback(setattr, verifier, 'min_score', verifier.min_score)
            verifier.min_score = max(verifier.min_score, _MIN_VERIFIED_SCORE)
            stack.enter_context(
                verifier.register_forward_hook(record_rejection)
            )
        samples = iterate_predictions(detector, paths)
        rows = []
        for sample in show_progress(samples, 'label', total=len(paths)):
            instances = sample.pred_instances
            columns = instances.labels, instances.bboxes, instances.scores
            rows.append(
                [
                    [label, bbox, score]
                    for label, bbox, score in zip(
                        *(x.tolist() for x in columns)
                    )
                    if label in labels and score >= _UNCERTAIN_SCORE
                ]
            )
    return [
        dict(detections=row, rejected=score)
        for row, score in zip(rows, rejected or [0] * len(rows), strict=True)
    ]


def label_images(
    detector: Detector,
    images: Sequence[ImageRecord],
    classes: Collection[str],
    cache_file: Path,
) -> tuple[list[ImageRecord], list[float]]:
    """Give ``images`` the composite's detections as boxes.

    Args:
        detector: The composite.
        images: Checked images, whose own boxes are replaced.
        classes: The classes to label.
        cache_file: Where the detections are stored, and read if it exists.

    Returns:
        The images, with uncertain detections as ignored boxes. And for each,
        the most score that the verifier took from a detection: a network that
        has no verifier is likely to fail there.
    """
    if not images:
        return [], []
    if all(all_gather_object(cache_file.exists())):
        rows = read_json(cache_file)
    else:
        rank, world_size = get_dist_info()
        paths = [image.path for image in images[rank::world_size]]
        labels = set(map(detector.classes.index, classes))
        shards = all_gather_object(_predict_rows(detector, paths, labels))
        rows = [
            shards[i % world_size][i // world_size] for i in range(len(images))
        ]
        if is_main_process():
            write_bytes_atomically(cache_file, json.dumps(rows).encode())
    labelled = []
    for image, row in zip(images, rows, strict=True):
        boxes = (
            Box(detector.classes[label], tuple(bbox), score < _OBJECT_SCORE)
            for label, bbox, score in row['detections']
        )
        labelled.append(image._replace(boxes=[x for x in boxes if x.has_area]))
    return labelled, [row['rejected'] for row in rows]


def complete_labels(
    image: ImageRecord, predicted: ImageRecord, groups: Sequence[set[str]]
) -> ImageRecord:
    """Add the ``predicted`` boxes of the classes that ``image`` may omit.

    Args:
        image: An image that was labelled for one branch.
        predicted: Its result of :func:`label_images`.
        groups: The classes of each branch, which were labelled together.
    """
    names = {box.name for box in image.boxes}
    labelled = set[str]().union(*(x for x in groups if x & names))
    boxes = [box for box in predicted.boxes if box.name not in labelled]
    return image._replace(boxes=image.boxes + boxes)


def label_data(
    detector: Detector,
    data: MergeData,
    get_cache_file: Callable[[Sequence[ImageRecord]], Path],
) -> tuple[MergeData, list[float]]:
    """Label every added class in all of ``data``.

    Args:
        detector: The composite.
        data: The images.
        get_cache_file: Maps images to the file of their detections.

    Returns:
        The labelled data, and :func:`label_images`' scores of ``unlabelled``.
    """
    maps = detector.model.label_maps[1:]
    groups = [{detector.classes[x] for x in m if x != DROPPED} for m in maps]
    classes = set[str]().union(*groups)

    def label(images: list[ImageRecord]) -> tuple[list, list[float]]:
        return label_images(detector, images, classes, get_cache_file(images))

    unlabelled, scores = label(data.unlabelled)
    parts = [data.train, data.val]
    if sum(map(bool, groups)) > 1:
        parts = [
            [complete_labels(*pair, groups) for pair in zip(x, label(x)[0])]
            for x in parts
        ]
    train, val = parts
    return MergeData(train, val, unlabelled, label(data.held_out)[0]), scores
