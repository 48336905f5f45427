"""``anchors``: k-means clustering of a dataset's box shapes."""

from pathlib import Path
from typing import Any

import numpy as np

from ..annotations import clip_to_image, read_annotations
from ..reporting.plots import plot_iou_by_k
from ..utils.errors import InputError
from ..utils.storage import write_bytes_atomically
from .labels import Data

_MAX_PLOTTED_K, _MAX_K = 15, 64
_MAX_SAMPLE_SIZE = 10_000  # boxes; more would barely move a mean
_RESTARTS, _MAX_ITERS = 3, 100


def _compute_ious(shapes: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return (N, k) IoUs of (width, height) pairs that share a centre."""
    (w, h), (cw, ch) = shapes.T[:, :, None], centers.T
    intersection = np.minimum(w, cw) * np.minimum(h, ch)
    return intersection / (w * h + cw * ch - intersection)


def compute_mean_iou(shapes: np.ndarray, centers: np.ndarray) -> float:
    """Return the mean IoU of ``shapes`` with their nearest ``centers``."""
    return float(_compute_ious(shapes, centers).max(axis=1).mean())


def _run_k_means(
    shapes: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    centers = shapes[[rng.integers(len(shapes))]]
    while len(centers) < k:  # k-means++
        weights = (1 - _compute_ious(shapes, centers).max(axis=1)) ** 2 + 1e-12
        centers = np.vstack(
            [centers, rng.choice(shapes, p=weights / weights.sum())]
        )
    for _ in range(_MAX_ITERS):
        labels = _compute_ious(shapes, centers).argmax(axis=1)
        counts = np.bincount(labels, minlength=k)[:, None]
        sums = np.stack([np.bincount(labels, x, k) for x in shapes.T], axis=1)
        means = np.where(counts, sums / counts.clip(1), centers)
        if np.allclose(means, centers, rtol=1e-3):
            break
        centers = means
    return centers


def cluster_shapes(shapes: np.ndarray, k: int) -> np.ndarray:
    """Return ``k`` centres of (N, 2) ``shapes`` under 1 − IoU, by area."""
    rng = np.random.default_rng(0)
    # Sorted, so that the order of the labels changes nothing.
    sample = rng.permutation(shapes[np.lexsort(shapes.T)])[:_MAX_SAMPLE_SIZE]
    centers = max(
        (_run_k_means(sample, k, rng) for _ in range(_RESTARTS)),
        key=lambda centers: compute_mean_iou(sample, centers),
    )
    return centers[centers.prod(axis=1).argsort()]


def anchors(
    data: Data, k: int = 5, size: int = 416, plot: str | Path | None = None
) -> dict[str, Any]:
    """Compute ``YOLOv2Head`` anchors from the boxes that are not difficult.

    Args:
        data: The labels, in any supported format.
        k: The number of anchors.
        size: Each image's longer side is scaled to this many pixels.
        plot: An SVG file to write, of mean IoU against k.

    Returns:
        ``anchors`` as (width, height) in pixels, their ``mean_iou`` and the
        number of ``boxes``. With a plot, also ``mean_iou_by_k``.
    """
    if not 1 <= k <= _MAX_K or size < 1:
        raise InputError(
            f'k is from 1 to {_MAX_K} and the size is positive, but got {k} '
            f'and {size}.'
        )
    if plot and Path(plot).suffix.lower() != '.svg':
        raise InputError(f'The plot is an .svg file, but {plot} is not.')
    annotations = read_annotations(data)
    images = (
        x if min(x.width, x.height) > 0 else clip_to_image(x)
        for x in annotations.images
        if x.boxed
    )
    corners = np.array(
        [
            (*box.bbox, max(image.width, image.height))
            for image in images
            for box in image.boxes
            if not box.ignore
        ]
    ).reshape(-1, 5)
    shapes = size * (corners[:, 2:4] - corners[:, :2]) / corners[:, 4:]
    if (distinct := len(np.unique(shapes, axis=0))) < k:
        raise InputError(
            f'{annotations.source} has boxes of {distinct} shapes, too few '
            f'for {k} anchors.'
        )
    centers = cluster_shapes(shapes, k)
    result: dict[str, Any] = dict(
        anchors=centers.tolist(),
        mean_iou=compute_mean_iou(shapes, centers),
        boxes=len(shapes),
    )
    if plot:
        curve = {
            n: compute_mean_iou(shapes, cluster_shapes(shapes, n))
            for n in sorted({*range(1, min(_MAX_PLOTTED_K, distinct) + 1), k})
        }
        write_bytes_atomically(Path(plot), plot_iou_by_k(curve, k))
        result['mean_iou_by_k'] = curve
    return result
