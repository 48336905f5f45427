from .center_coder import (
    decode_centers,
    draw_heatmap,
    encode_centers,
    get_radius_rule,
)
from .letterbox import rescale_boxes
from .tree_softmax import TreeSoftmax

__all__ = [
    'TreeSoftmax', 'decode_centers', 'draw_heatmap', 'encode_centers',
    'get_radius_rule', 'rescale_boxes',
]  # fmt: skip
