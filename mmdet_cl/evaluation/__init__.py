from .accuracy import ImageAccuracy
from .average_precision import METRICS, compute_average_precision
from .confusion import compute_confusion
from .hierarchical_labels import propagate_labels
from .incremental_metric import IncrementalMetric
from .retention import compute_retention

__all__ = [
    'ImageAccuracy', 'IncrementalMetric', 'METRICS', 'compute_confusion',
    'compute_average_precision', 'compute_retention', 'propagate_labels',
]  # fmt: skip
