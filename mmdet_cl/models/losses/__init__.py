from .gaussian_focal_loss import gaussian_focal_loss_with_logits
from .region_loss import RegionLoss, RegionOutputs

__all__ = ['RegionLoss', 'RegionOutputs', 'gaussian_focal_loss_with_logits']
