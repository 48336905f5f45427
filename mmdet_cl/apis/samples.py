"""A few test images with their detections, kept for the report."""

from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import cv2
import mmcv

from ..annotations import ImageRecord
from ..evaluation import IncrementalMetric
from ..structures.results import DISPLAY_SCORE_THR
from ..structures.scenario import Scenario
from ..utils.storage import compute_short_hash, write_bytes_atomically

_LIMIT = 4
_MAX_SIDE = 480


def _select_images(images: list[ImageRecord], scenario: Scenario) -> list[int]:
    """Select by labels alone, so that every method shows the same images.

    New classes alternate round-robin; images with old classes sort first.
    """
    old = set(scenario.new_classes(0))
    names = [{b.name for b in image.boxes if not b.ignore} for image in images]
    order = sorted(range(len(images)), key=lambda i: not names[i] & old)
    queues = [
        [i for i in order if name in names[i]]
        for name in scenario.classes[len(old) :]
    ]
    interleaved = chain(chain.from_iterable(zip_longest(*queues)), order)
    return [i for i in dict.fromkeys(interleaved) if i is not None][:_LIMIT]


def save_samples(
    metric: IncrementalMetric, dataset: Any, work_dir: Path
) -> list[dict]:
    """Save ``dataset`` samples in ``work_dir``; return ``metric``'s boxes."""
    infos = map(dataset.get_data_info, range(len(dataset)))
    paths = {str(info['img_id']): info['img_path'] for info in infos}
    predictions, samples = metric.detections, []
    for index in _select_images(
        metric.evaluated_annotations.images, metric.scenario
    ):
        image = mmcv.imread(
            paths[str(metric.evaluated_annotations.images[index].id)]
        )
        height, width = image.shape[:2]
        if max(height, width) > _MAX_SIDE:
            image = mmcv.imrescale(
                image, (_MAX_SIDE, _MAX_SIDE), interpolation='area'
            )
        content = cv2.imencode('.jpg', image)[1].tobytes()
        name = f'samples/{compute_short_hash(content)}.jpg'
        write_bytes_atomically(work_dir / name, content)
        mask = (predictions.images == index) & (
            predictions.scores >= DISPLAY_SCORE_THR
        )
        detections = [
            dict(name=metric.classes[label], score=score, bbox=bbox)
            for label, bbox, score in zip(
                *(x[mask].tolist() for x in predictions[1:])
            )
        ]
        samples.append(
            dict(image=name, width=width, height=height, detections=detections)
        )
    return samples
