"""Format-independent annotation records."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..structures.scenario import normalize_name
from ..utils.errors import InputError

_FLAGS = {'': False, '0': False, 'false': False, '1': True, 'true': True}


class Box(NamedTuple):
    """A labelled object.

    ``bbox`` is (x1, y1, x2, y2) in pixels from 0, as mmdet has it. ``ignore``
    marks a difficult VOC object or a COCO crowd. ``mask`` is as COCO's
    ``segmentation``: polygons of [x, y, x, y, ...] in pixels, or an RLE dict.
    """

    name: str
    bbox: tuple[float, float, float, float]
    ignore: bool = False
    mask: list[list[float]] | dict | None = None

    @classmethod
    def from_image_label(cls, name: str) -> 'Box':
        """Return a box of class ``name`` that covers any image."""
        return cls(name, (0, 0, 1e9, 1e9))

    @classmethod
    def from_corners(
        cls, name: str, corners: Sequence[float], ignore: bool = False
    ) -> 'Box':
        """Return the box of ``corners``, (x, y, x, y), in either order."""
        (x1, x2), (y1, y2) = sorted(corners[0::2]), sorted(corners[1::2])
        return cls(name, (x1, y1, x2, y2), ignore)

    @property
    def has_area(self) -> bool:
        """Return whether the area is positive; raise if it is not finite."""
        x1, y1, x2, y2 = self.bbox
        if not math.isfinite(x1 + y1 + x2 + y2):
            raise ValueError(f'the box {self.bbox} is not finite')
        return x2 > x1 and y2 > y1


def parse_dimension(value: Any) -> int:
    """Parse ``value`` as a width or height, or return 0 if it is invalid."""
    try:
        return int(float(value))
    except (TypeError, ValueError, OverflowError):
        return 0


def parse_flag(value: Any, field_name: str) -> bool:
    """Parse ``value``, of the field ``field_name``, as a boolean."""
    if value in (None, 0, 1):
        return bool(value)
    if (text := str(value).strip().lower()) not in _FLAGS:
        raise ValueError(f'{field_name} is {value!r}, not 0 or 1')
    return _FLAGS[text]


def parse_rotation(value: Any) -> float:
    """Parse CVAT's rotation in degrees. A user's own text attribute is 0."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return 0


def parse_class_name(value: Any) -> str:
    """Return ``value`` as a normalized class name, or raise if it is none."""
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f'{value!r} is not a class name')
    return normalize_name(str(value))


class ImageRecord(NamedTuple):
    """An image and its non-empty boxes. The file at ``path`` need not exist.

    ``width`` and ``height`` are 0 if the labels omit them. An image that is
    not ``boxed`` has a :meth:`Box.from_image_label` for each of its labels.
    """

    id: str | int
    path: str
    width: int
    height: int
    boxes: list[Box]
    boxed: bool = True


@dataclass
class Annotations:
    """The labels of a dataset.

    Attributes:
        source: The files read, for messages.
        format: ``'voc'``, ``'coco'``, ``'yolo'``, ``'labelme'``, ``'cvat'`` or
            ``'directories'``.
        classes: Every class, in alphabetical order.
        categories: COCO's category ids or YOLO's indices, and their names.
        num_empty: Boxes that were skipped for having no area.
        original_classes: The class names in the files, before renaming.
        files: The label files that were read.
        id_aliases: For an image with several ids, its record's id by each
            of the others.
        skipped_shapes: The type of each shape that has no box, such as a line.
    """

    source: str
    format: str
    images: list[ImageRecord]
    classes: list[str]
    categories: dict[str, str]
    num_empty: int = 0
    original_classes: frozenset[str] = frozenset()
    files: list[str] = field(default_factory=list)
    id_aliases: dict[str, str] = field(default_factory=dict)
    skipped_shapes: list[str] = field(default_factory=list)

    @classmethod
    def from_images(
        cls,
        source: str,
        format: str,
        images: list[ImageRecord],
        files: list[str],
        classes: Iterable[str] = (),
    ) -> 'Annotations':
        """Drop the empty boxes of ``images``, and collect their classes.

        ``classes`` are those that ``files`` declare, even without any box.
        """
        names, num_empty = set(classes), 0
        for image in images:
            names.update([box.name for box in image.boxes])
            try:
                boxes = [box for box in image.boxes if box.has_area]
            except ValueError as error:
                message = f'{source}: in the labels of {image.path}, {error}.'
                raise InputError(message) from None
            num_empty += len(image.boxes) - len(boxes)
            image.boxes[:] = boxes
        return cls(
            source, format, images, sorted(names), {}, num_empty, files=files
        )

    def require_boxes(self) -> 'Annotations':
        """Return ``self``, or raise if an image has only image labels."""
        if count := sum(not image.boxed for image in self.images):
            raise InputError(
                f'{self.source}: {count} images have labels but no boxes, '
                'which are needed here.'
            )
        return self

    def index_images(self) -> dict[str, int]:
        """Return the index of each image by its id."""
        indices: dict[str, int] = {}
        for index, image in enumerate(self.images):
            if indices.setdefault(str(image.id), index) != index:
                raise InputError(
                    f'{self.source}: two images have the id {image.id!r}, so '
                    'detections cannot be matched to them.'
                )
        aliases = self.id_aliases.items()
        return {a: indices[b] for a, b in aliases if b in indices} | indices
