"""The metric of a backbone's pretraining."""

from collections.abc import Sequence
from statistics import fmean

from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric


@METRICS.register_module()
class ImageAccuracy(BaseMetric):
    """``top1``: the percentage of images that are classified correctly."""

    default_prefix = 'accuracy'

    def process(self, data_batch: dict, data_samples: Sequence[dict]) -> None:
        self.results += [
            sample['pred_label'] in sample['image_labels']
            for sample in data_samples
        ]

    def compute_metrics(self, results: list) -> dict[str, float]:
        return dict(top1=100 * fmean(results))
