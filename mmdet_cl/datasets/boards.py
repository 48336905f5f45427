"""Synthetic circuit boards, labelled in VOC's format."""

from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np

SIDE = 128
_METAL = (190, 190, 185)  # all colours are BGR
Color = Sequence[float] | np.ndarray
Generator = np.random.Generator


def _fill_rect(part: np.ndarray, box: Sequence[float], color: Color) -> None:
    """Fill ``box``, (x1, y1, x2, y2) in fractions of the size of ``part``."""
    h, w = part.shape[:2]
    x1, y1, x2, y2 = box
    part[round(y1 * h) : round(y2 * h), round(x1 * w) : round(x2 * w)] = color


def _fill_ellipse(
    part: np.ndarray, scale: float, color: Color, angles: tuple = (0, 360)
) -> None:
    h, w = part.shape[:2]
    center = w // 2, h // 2
    axes = round(w * scale / 2), round(h * scale / 2)
    start, end = angles
    cv2.ellipse(part, center, axes, 0, start, end, tuple(map(int, color)), -1)


def _draw_capacitor(part: np.ndarray, rng: Generator) -> None:
    color = [(140, 60, 20), (35, 30, 30), (110, 40, 80)][rng.integers(3)]
    _fill_ellipse(part, 1, color)
    _fill_ellipse(part, 1, (225, 215, 210), (-30, 30))
    _fill_ellipse(part, 0.62, _METAL)
    _fill_rect(part, (0.47, 0.25, 0.53, 0.75), (110, 110, 110))
    _fill_rect(part, (0.25, 0.47, 0.75, 0.53), (110, 110, 110))


def _draw_chip(part: np.ndarray, rng: Generator) -> None:
    pins = int(rng.integers(4, 8))
    for pin in range(pins):
        x1, x2 = (pin + 0.25) / pins, (pin + 0.75) / pins
        _fill_rect(part, (x1, 0, x2, 1), _METAL)
    _fill_rect(part, (0, 0.17, 1, 0.83), (38, 36, 36))
    _fill_rect(
        part, (0.25, 0.45, rng.uniform(0.5, 0.8), 0.53), (140, 140, 140)
    )


def _draw_led(part: np.ndarray, rng: Generator) -> None:
    colors = np.array([(40, 40, 225), (40, 200, 240), (80, 235, 110)])
    color = colors[rng.integers(3)]
    _fill_ellipse(part, 1, color * 0.7)
    _fill_ellipse(part, 0.78, color)
    _fill_ellipse(part, 0.3, (250, 250, 250))


def _draw_resistor(part: np.ndarray, rng: Generator) -> None:
    _fill_rect(part, (0, 0.4, 1, 0.6), _METAL)
    _fill_rect(part, (0.16, 0, 0.84, 1), (130, 185, 215))
    for x in (0.25, 0.39, 0.53, 0.7):
        _fill_rect(part, (x, 0, x + 0.07, 1), rng.integers(0, 190, 3).tolist())


def _draw_crystal(part: np.ndarray, rng: Generator) -> None:
    _fill_ellipse(part, 1.1, (130, 130, 125))
    _fill_ellipse(part, 0.88, (215, 215, 210))
    _fill_rect(part, (0.3, 0.44, rng.uniform(0.6, 0.75), 0.58), (90, 90, 90))


def _draw_diode(part: np.ndarray, rng: Generator) -> None:
    _fill_rect(part, (0, 0.4, 1, 0.6), _METAL)
    _fill_rect(part, (0.2, 0, 0.8, 1), (30, 28, 28))
    x = rng.uniform(0.6, 0.66)
    _fill_rect(part, (x, 0, x + 0.1, 1), (220, 220, 220))


# The drawing function and nominal (width, height), in pixels, of each part.
PARTS: dict[str, tuple[Callable[[np.ndarray, Generator], None], int, int]] = {
    'capacitor': (_draw_capacitor, 20, 20),
    'chip': (_draw_chip, 32, 22),
    'crystal': (_draw_crystal, 27, 14),
    'diode': (_draw_diode, 26, 10),
    'led': (_draw_led, 14, 14),
    'resistor': (_draw_resistor, 28, 10),
}


def draw_board(
    names: Sequence[str], rng: Generator
) -> tuple[np.ndarray, list[tuple]]:
    """Return a BGR image and (name, x1, y1, x2, y2) of the parts that fit."""
    color = np.array([45, 105, 30]) + rng.integers(-20, 21, 3)
    scale = 3  # supersampling, for anti-aliasing
    board = np.full((SIDE * scale, SIDE * scale, 3), color, np.uint8)
    for _ in range(14):  # copper tracks, each ending in a pad
        (x1, y1), (x2, y2) = rng.integers(0, len(board), (2, 2)).tolist()
        track = np.array([(x1, y1), (x2, y1), (x2, y2)])
        cv2.polylines(board, [track], False, (color + 30).tolist(), scale)
        cv2.circle(board, (x2, y2), 2 * scale, (90, 170, 200), scale)

    boxes = []
    occupied = np.zeros((SIDE, SIDE), dtype=bool)
    for name in names:
        draw, *size = PARTS[name]
        rotations = int(rng.integers(4))
        size = (np.array(size) * rng.uniform(0.85, 1.25)).astype(int).tolist()
        w, h = size[::-1] if rotations % 2 else size
        for x, y in rng.integers(2, (SIDE - w - 2, SIDE - h - 2), (20, 2)):
            if not occupied[y - 2 : y + h + 2, x - 2 : x + w + 2].any():
                occupied[y : y + h, x : x + w] = True
                x1, y1, x2, y2 = scale * np.array([x, y, x + w, y + h])
                region = np.rot90(board[y1:y2, x1:x2], rotations)
                part = region.copy()  # OpenCV needs contiguous memory
                draw(part, rng)
                region[:] = part
                boxes.append((name, x, y, x + w, y + h))
                break
    image = cv2.resize(board, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    image = image + rng.normal(0, 4, image.shape)
    return image.clip(0, 255).astype(np.uint8), boxes


def _write_labels(path: Path, boxes: list[tuple]) -> None:
    root = ElementTree.Element('annotation')
    size = ElementTree.SubElement(root, 'size')
    for tag in ('width', 'height'):
        ElementTree.SubElement(size, tag).text = str(SIDE)
    for name, *corners in boxes:
        node = ElementTree.SubElement(root, 'object')
        ElementTree.SubElement(node, 'name').text = name
        box = ElementTree.SubElement(node, 'bndbox')
        for tag, value in zip(('xmin', 'ymin', 'xmax', 'ymax'), corners):
            ElementTree.SubElement(box, tag).text = str(value + 1)
    ElementTree.ElementTree(root).write(path)


def write_boards(
    root: Path,
    steps: Sequence[Sequence[str]],
    train_sizes: Sequence[int],
    test_size: int,
    seed: int = 0,
) -> None:
    """Write a VOC dataset with the image sets ``train`` and ``test``.

    Args:
        root: The output directory.
        steps: The names from :data:`PARTS` that each step adds.
        train_sizes: Images per step, with parts of that and earlier steps.
        test_size: The number of test images, drawn like the last step's.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    for directory in ('Annotations', 'JPEGImages', 'ImageSets/Main'):
        (root / directory).mkdir(parents=True, exist_ok=True)
    splits = dict(
        train=np.repeat(range(len(steps)), train_sizes),
        test=np.full(test_size, len(steps) - 1),
    )
    for split, image_steps in splits.items():
        ids = [f'{split}{i:04}' for i in range(len(image_steps))]
        for id_, step in zip(ids, image_steps):
            seen = [name for names in steps[: step + 1] for name in names]
            new_part = rng.choice(steps[step])
            other_parts = rng.choice(seen, rng.integers(4, 8))
            image, boxes = draw_board([new_part, *other_parts], rng)
            _, encoded = cv2.imencode('.jpg', image)
            encoded.tofile(root / 'JPEGImages' / f'{id_}.jpg')
            _write_labels(root / 'Annotations' / f'{id_}.xml', boxes)
        (root / 'ImageSets/Main' / f'{split}.txt').write_text('\n'.join(ids))
