"""CenterNet's heatmap loss, from logits."""

import torch
import torch.nn.functional as F
from torch import Tensor


def gaussian_focal_loss_with_logits(
    logits: Tensor,
    heatmap: Tensor,
    peaks: Tensor,
    alpha: float = 2.0,
    beta: float = 4.0,
) -> Tensor:
    """Return the focal loss of Eq. 2, averaged over the peaks.

    mmdet's version takes probabilities, and is not finite once they round to
    0 or 1. This one is finite for any logit.

    Args:
        logits: The heatmap before its sigmoid, of any shape.
        heatmap: Its target in [0, 1].
        peaks: A mask of the centres. Other cells with target 1 have no loss.
        alpha: The exponent of the prediction's error.
        beta: The exponent of the penalty reduction around peaks.
    """
    # The loss is -(1 - q)^alpha log q, with q = p at a peak, else 1 - p.
    signed = torch.where(peaks, logits, -logits)
    weight = torch.where(peaks, 1, (1 - heatmap).pow(beta))
    loss = torch.sigmoid(-signed).pow(alpha) * F.logsigmoid(signed)
    return -(weight * loss).sum() / peaks.sum().clamp(min=1)
