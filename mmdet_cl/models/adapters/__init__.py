from . import ssd  # noqa: F401
from .base import ClassRows, HeadAdapter, HeadOutputs
from .centernet import CenterNetHeadAdapter
from .dense import (
    DenseHeadAdapter,
    GFLHeadAdapter,
    RetinaHeadAdapter,
    flatten_levels,
)
from .dino import DINOHeadAdapter
from .generic import GenericAdapter
from .lookup import build_adapter, get_adapter_class, has_adapter
from .rcnn import RoIHeadAdapter
from .yolov2 import YOLOv2HeadAdapter

__all__ = [
    'CenterNetHeadAdapter', 'ClassRows', 'DINOHeadAdapter', 'DenseHeadAdapter',
    'GFLHeadAdapter', 'GenericAdapter', 'HeadAdapter', 'HeadOutputs',
    'RetinaHeadAdapter', 'RoIHeadAdapter', 'YOLOv2HeadAdapter',
    'build_adapter', 'flatten_levels', 'get_adapter_class', 'has_adapter',
]  # fmt: skip
