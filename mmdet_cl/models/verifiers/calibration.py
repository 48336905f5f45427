"""Calibration of a verifier, from its training objects alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

NUM_NEIGHBORS = 3
# Video frames and augmented copies would make a class look tighter than it is.
_DUPLICATE_SIMILARITY = 0.95
# Above this, DINOv2 separates scenes and instances instead of classes.
_MAX_THRESHOLD = 0.6
_DEFAULT_THRESHOLD = 0.45
_MIN_TEMPERATURE = 0.04
_MIN_OBJECTS = 5
_NUM_DEVIATIONS = 2.5
_IQR_PER_DEVIATION = 1.349  # of a normal distribution
_MIN_REJECTED = 0.02
_RIDGE = 0.3
_SCALES = (0, 1, 2, 3, 4, 6, 8, 12)


def compute_neighbor_similarity(cosines: Tensor) -> Tensor:
    """Return the mean of the largest values in each row of (N, M) cosines.

    NaN marks a pair to skip. A row with no other value gives -1.
    """
    count = min(NUM_NEIGHBORS, cosines.size(1))
    largest = cosines.nan_to_num(-2).topk(count, dim=1).values
    is_valid = (largest > -2).to(largest)
    counts = is_valid.sum(dim=1)
    means = (largest * is_valid).sum(dim=1) / counts
    return means.where(counts > 0, -1.0)


def compute_held_out_similarity(
    embeddings: Tensor, image_indices: Tensor
) -> Tensor:
    """Return each object's similarity to the objects of the other images.

    Args:
        embeddings: (N, C) unit vectors of one class.
        image_indices: (N,) the image of each.
    """
    cosines = embeddings @ embeddings.T
    skipped = image_indices[:, None] == image_indices
    skipped |= cosines > _DUPLICATE_SIMILARITY
    return compute_neighbor_similarity(cosines.masked_fill(skipped, torch.nan))


def fit_threshold(
    embeddings: Tensor, image_indices: Tensor
) -> tuple[float, float]:
    """Return the threshold and the temperature of one class.

    The threshold is 2.5 deviations below the median held-out similarity, and
    at least its 2nd percentile. The deviation comes from the quartiles, which
    wrong labels do not move. The arguments are those of
    :func:`compute_held_out_similarity`.
    """
    similarity = compute_held_out_similarity(embeddings, image_indices)
    similarity = similarity[similarity > -1]
    if len(similarity) < _MIN_OBJECTS:
        return _DEFAULT_THRESHOLD, _MIN_TEMPERATURE
    levels = similarity.new_tensor([_MIN_REJECTED, 0.25, 0.5, 0.75])
    tail, lower, median, upper = similarity.quantile(levels).tolist()
    deviation = (upper - lower) / _IQR_PER_DEVIATION
    threshold = max(median - _NUM_DEVIATIONS * deviation, tail)
    return min(threshold, _MAX_THRESHOLD), max(deviation / 2, _MIN_TEMPERATURE)


def fit_classifier(embeddings: Tensor, targets: Tensor) -> Tensor:
    """Fit a linear classifier with calibrated logits.

    It is a ridge regression, scaled to the lowest leave-one-out cross-entropy.
    So it has no effect on classes that the embeddings cannot tell apart.

    Args:
        embeddings: (N, C) unit vectors.
        targets: (N,) class indices from 0 to K - 1.

    Returns:
        (K, C + 1) weights, with the biases last.
    """
    mean = embeddings.mean(dim=0)
    inputs = embeddings - mean
    one_hot = F.one_hot(targets).to(inputs)
    one_hot -= one_hot.mean(dim=0)
    identity = torch.eye(inputs.size(1), device=inputs.device)
    projection = torch.linalg.solve(
        inputs.T @ inputs + _RIDGE * identity, inputs.T
    )
    weights = projection @ one_hot
    leverage = (inputs * projection.T).sum(dim=1, keepdim=True) + 1 / len(
        inputs
    )
    held_out = one_hot - (one_hot - inputs @ weights) / (1 - leverage)
    scale = min(
        _SCALES, key=lambda x: F.cross_entropy(x * held_out, targets).item()
    )
    return scale * torch.cat([weights, -mean[None] @ weights]).T
