"""Generated images and labels."""

import json
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np


def write_images(directory: Path, count: int, side: int) -> tuple[int, int]:
    """Write photo-like JPEG files, and return their width and height."""
    rng = np.random.default_rng(0)
    width, height = side, side * 3 // 4
    for i in range(count):
        noise = rng.integers(0, 256, (height // 4, width // 4, 3), np.uint8)
        cv2.imwrite(
            str(directory / f'{i}.jpg'), cv2.resize(noise, (width, height))
        )
    return width, height


def generate_boxes(
    images: np.ndarray, size: tuple[int, int], labels: Sequence[int]
) -> list[dict]:
    """Return a box in COCO's format for each of the image ids."""
    rng = np.random.default_rng(0)
    boxes = (rng.uniform(0.1, 0.5, (len(images), 4)) * (size * 2)).round(2)
    return [
        dict(image_id=image, category_id=label, bbox=box)
        for image, label, box in zip(
            images.tolist(),
            rng.choice(labels, len(images)).tolist(),
            boxes.tolist(),
        )
    ]


def write_labels(
    path: Path,
    count: int,
    size: tuple[int, int],
    classes: Sequence[str],
    boxes: list[dict],
) -> None:
    """Write a COCO file for the images that :func:`write_images` names."""
    width, height = size
    images = [
        dict(id=i, file_name=f'{i}.jpg', width=width, height=height)
        for i in range(count)
    ]
    annotations = [
        dict(box, id=i, area=box['bbox'][2] * box['bbox'][3], iscrowd=0)
        for i, box in enumerate(boxes, 1)
    ]
    categories = [dict(id=i, name=name) for i, name in enumerate(classes)]
    path.write_text(
        json.dumps(
            dict(
                info={},
                images=images,
                annotations=annotations,
                categories=categories,
            )
        )
    )
