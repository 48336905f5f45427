"""The metric of a step, for mmengine's evaluator."""

import dataclasses
from collections.abc import Mapping, Sequence

from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from ..annotations import Detections, clip_to_images, read_annotations
from ..structures.results import summarize_ap
from ..structures.scenario import Scenario
from .average_precision import (
    check_metric,
    compute_average_precision,
    get_default_metric,
)
from .hierarchical_labels import propagate_labels

_PRED_KEYS = ('labels', 'bboxes', 'scores')


@METRICS.register_module()
class IncrementalMetric(BaseMetric):
    """``map``, ``old``, ``new``, ``f1`` and ``ap.<class>``, in percent.

    It reads the labels from their files, so no transform in the test
    pipeline can distort them. Undefined metrics are omitted.

    Args:
        ann_file: The label files of the dataset.
        scenario: A :class:`Scenario` or its arguments.
        step: The zero-based step index.
        metric: As for :func:`compute_average_precision`.
        tree: The class tree of the head, for :func:`propagate_labels`.
        img_dir: The image directory of each label file, or None to infer it.

    Attributes:
        evaluated_annotations: The labels of the last evaluation, on rank 0.
        detections: Likewise, the predictions on those images.
    """

    default_prefix = 'continual'

    def __init__(
        self,
        ann_file: str | Sequence[str],
        scenario: Scenario | Mapping,
        step: int,
        metric: str | None = None,
        collect_device: str = 'cpu',
        prefix: str | None = None,
        tree: Mapping | None = None,
        img_dir: Sequence[str | None] | None = None,
    ) -> None:
        super().__init__(collect_device, prefix)
        self.scenario = Scenario.build(scenario)
        self.classes = self.scenario.seen_classes(step)
        annotations = read_annotations(ann_file, img_dir, split='val')
        self.annotations = annotations.require_boxes()
        default_metric = get_default_metric(self.annotations)
        self.metric = check_metric(metric) or default_metric
        self.tree = tree
        self.image_indices = self.annotations.index_images()

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            index = self.image_indices[str(sample['img_id'])]
            preds = sample['pred_instances']
            arrays = [preds[key].cpu().numpy() for key in _PRED_KEYS]
            self.results.append((index, sample.get('img_path'), *arrays))

    def compute_metrics(self, results: list) -> dict[str, float]:
        # Only the images that were tested, each once, in the files' order.
        rows = sorted({row[0]: row for row in results}.values())
        images = clip_to_images(
            image._replace(path=path or image.path)
            for index, path, *_ in rows
            for image in [self.annotations.images[index]]
        )
        self.evaluated_annotations = dataclasses.replace(
            self.annotations, images=images
        )
        self.detections = Detections.from_images([row[2:] for row in rows])
        gts = propagate_labels(
            self.evaluated_annotations, self.tree, self.classes
        )
        ap = compute_average_precision(
            gts, self.detections, self.classes, self.metric
        )
        summary = summarize_ap(ap, self.scenario)
        summary.update({f'ap.{k}': v for k, v in summary.pop('ap').items()})
        return {k: v for k, v in summary.items() if v is not None}
