"""Labels and detections, read by class name and without torch."""

from .detections import Detections, read_detections
from .formats import find_val_source
from .images import clip_to_image, clip_to_images
from .reader import read_annotations
from .records import Annotations, Box, ImageRecord
from .selection import check_classes, check_images, select_step

__all__ = [
    'Annotations', 'Box', 'Detections', 'ImageRecord', 'check_classes',
    'check_images', 'clip_to_image', 'clip_to_images', 'find_val_source',
    'read_annotations', 'read_detections', 'select_step',
]  # fmt: skip
