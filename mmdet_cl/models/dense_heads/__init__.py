from .continual_centernet_head import (
    ContinualCenterNetHead,
    compute_centernet_loss,
    forward_centernet_head,
)
from .yolov2_head import YOLOv2Head

__all__ = [
    'ContinualCenterNetHead', 'YOLOv2Head', 'compute_centernet_loss',
    'forward_centernet_head',
]  # fmt: skip
