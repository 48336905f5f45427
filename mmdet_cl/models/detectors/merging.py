"""Which detections remain when several detectors' results are merged.

Each function takes the N detections of one image: (N, 4) ``bboxes``, (N,)
``scores`` and ``labels``, and the (N,) ``steps`` that made them, 0 for the
frozen detector and from 1 for the branches.
"""

from torch import Tensor
from torchvision.ops import box_iou

# A new detection replaces older labels from this score.
_REPLACE_SCORE_THR = 0.3
_SAME_OBJECT_IOU = 0.5


def find_replaced(
    bboxes: Tensor,
    scores: Tensor,
    labels: Tensor,
    steps: Tensor,
    confidence: Tensor,
) -> Tensor:
    """Return whether a later step's verified detection covers each one.

    Args:
        confidence: (N,) the verifier's, or 0 for a detection that replaces no
            other.
    """
    is_verified = (scores >= _REPLACE_SCORE_THR) & (confidence > 0)
    confidence = confidence[is_verified]
    return (
        (box_iou(bboxes, bboxes[is_verified]) >= _SAME_OBJECT_IOU)
        & (steps[:, None] < steps[is_verified])
        & (labels[:, None] != labels[is_verified])
        # A low-confidence match does not suppress a higher score.
        & (scores[:, None] < confidence)
        # From 0.5, the object is nearer to the later class than to the others.
        & ((steps[:, None] == 0) | (confidence > 0.5))
    ).any(dim=1)


def find_duplicates(
    bboxes: Tensor, scores: Tensor, labels: Tensor, steps: Tensor
) -> Tensor:
    """Return whether another step gives each object its label more surely."""
    is_weaker = (scores[:, None] < scores) | (
        (scores[:, None] == scores) & (steps[:, None] > steps)
    )
    return (
        (box_iou(bboxes, bboxes) >= _SAME_OBJECT_IOU)
        & (labels[:, None] == labels)
        & (steps[:, None] != steps)
        & is_weaker
    ).any(dim=1)
