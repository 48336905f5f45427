"""Whether a checkpoint's class names are in the order of its outputs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, zip_longest

import torch
from mmengine.structures import InstanceData
from torchvision.ops import box_iou

from ...annotations import ImageRecord
from ...utils.errors import InputError, warn_input

_MAX_PROBED_IMAGES = 48
_MIN_SCORE, _MIN_IOU = 0.4, 0.5
# A class has another's name if this many, and this fraction, of its detected
# objects get that name.
_MIN_MATCHES, _MIN_AGREEMENT = 3, 0.75


def select_labelled_images(
    images: Sequence[ImageRecord], classes: Sequence[str]
) -> list[ImageRecord]:
    """Return images with objects of ``classes``, each class's in turn.

    There are none unless two of ``classes`` have enough objects to compare.
    """
    indices, known = defaultdict(list), set(classes)
    for index, image in enumerate(images):
        for box in image.boxes if image.boxed else ():
            if box.name in known and not box.ignore:
                indices[box.name].append(index)
    groups = [x for x in indices.values() if len(x) >= _MIN_MATCHES]
    if len(groups) < 2:
        return []
    # The most frequent classes, so that each gets several images.
    groups = sorted(groups, key=len)[-_MAX_PROBED_IMAGES // 4 :]
    turns = chain.from_iterable(zip_longest(*map(dict.fromkeys, groups)))
    order = [x for x in dict.fromkeys(turns) if x is not None]
    return [images[index] for index in order[:_MAX_PROBED_IMAGES]]


def count_predicted_names(
    predict: Callable[[int], InstanceData],
    images: Sequence[ImageRecord],
    classes: Sequence[str],
) -> dict[str, Counter]:
    """Count the names that a model gives the objects of each class.

    Args:
        predict: Returns the model's detections in the image at an index.
        images: The result of :func:`select_labelled_images`.
        classes: The names of its labels.
    """
    counts: dict[str, Counter] = defaultdict(Counter)
    for index, image in enumerate(images):
        boxes = [x for x in image.boxes if x.name in classes and not x.ignore]
        if all(counts[x.name][x.name] >= _MIN_MATCHES for x in boxes):
            continue  # these names are confirmed
        detections = predict(index)
        detections = detections[detections.scores >= _MIN_SCORE]
        bboxes = torch.tensor([x.bbox for x in boxes], dtype=torch.float32)
        for box, ious in zip(boxes, box_iou(bboxes, detections.bboxes)):
            if len(matches := detections[ious >= _MIN_IOU]):
                label = matches.labels[matches.scores.argmax()]
                counts[box.name][classes[label]] += 1
    return counts


def check_class_order(
    counts: Mapping[str, Counter], source: str, is_explicit: bool
) -> None:
    """Raise if a model consistently gives several classes others' names.

    Args:
        counts: For each labelled class, how often it predicts each name.
        source: Its checkpoint's path.
        is_explicit: Whether the user gave the names. It then only warns.
    """
    misnamed = {}
    for name, predicted in sorted(counts.items()):
        for other, count in predicted.most_common(1):
            threshold = max(_MIN_MATCHES, _MIN_AGREEMENT * predicted.total())
            if other != name and count >= threshold:
                misnamed[name] = other
    # Two classes that get one name are confused, not permuted.
    if len(set(misnamed.values())) < 2:
        return
    pairs = [f'{name!r} as {x!r}' for name, x in list(misnamed.items())[:6]]
    message = (
        f'The class names of {source} seem to be in the wrong order: it '
        f'detects {", ".join(pairs)}.'
    )
    if is_explicit:
        return warn_input(f'{message} Check --old-classes, and the labels.')
    raise InputError(
        f'{message} List them in the order of its outputs with --old-classes, '
        'which also confirms an order that is right.'
    )
