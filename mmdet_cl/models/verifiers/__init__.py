from .dinov2 import DINOv2Encoder
from .nearest_neighbor import NearestNeighborVerifier

__all__ = ['DINOv2Encoder', 'NearestNeighborVerifier']
