from .continual_centernet import ContinualCenterNet
from .distillation import DistillationDetector
from .frozen_branch import FrozenBranchDetector
from .yolov2 import BackboneClassifier, YOLOv2

__all__ = [
    'BackboneClassifier', 'ContinualCenterNet', 'DistillationDetector',
    'FrozenBranchDetector', 'YOLOv2',
]  # fmt: skip
