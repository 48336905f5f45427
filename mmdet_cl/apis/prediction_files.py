"""The output directory of ``predict``, and its COCO entries."""

import filecmp
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import cv2
import numpy as np
from mmdet.structures.mask import encode_mask_results
from mmengine.structures import InstanceData

from ..annotations.class_directories import is_image, list_files
from ..utils.errors import InputError
from ..utils.files import read_json, wrap_parse_errors
from ..utils.storage import compute_short_hash, write_bytes_atomically

LABELS_FILE, RESULTS_FILE = 'labels.json', 'detections.json'
IMAGES_DIRECTORY, PICTURES_DIRECTORY = 'images', 'pictures'
# It marks an output directory, with the source and the hashes of its files.
_MANIFEST_FILE = '.predict.json'
_ADVICE = 'Choose another directory with --work-dir.'


def find_images(source: Path) -> dict[str, str]:
    """Return the path of each image in ``source``, by its relative path.

    The outputs of earlier runs below ``source`` are left out.
    """
    if source.is_file():
        return {source.name: str(source)}
    if not source.is_dir():
        raise InputError(f'{source}: no such image or directory.')
    paths = list_files(source)
    output_prefixes = tuple(
        os.path.join(directory, name, '')
        for directory in set(map(os.path.dirname, paths))
        if os.path.exists(os.path.join(directory, _MANIFEST_FILE))
        for name in (IMAGES_DIRECTORY, PICTURES_DIRECTORY)
    )
    images = {
        Path(path).relative_to(source).as_posix(): path
        for path in paths
        if is_image(path) and not path.startswith(output_prefixes)
    }
    if not images:
        raise InputError(f'{source} holds no images.')
    return images


class PredictionDirectory:
    """A directory in which only the unchanged outputs of a run are replaced.

    Args:
        path: The directory, which need not exist.
        source: The image or the directory that is predicted on.
        images: The result of :func:`find_images` for it.
    """

    def __init__(
        self, path: Path, source: Path, images: Mapping[str, str]
    ) -> None:
        self.path, self._source = path, str(source.resolve())
        self._hashes: dict[str, list[str]] = {}
        if path.is_file():
            raise InputError(f'{path} is a file. Give a directory.')
        directories = [path / IMAGES_DIRECTORY, path / PICTURES_DIRECTORY]
        if source.resolve() == path.resolve() or any(
            source.resolve().is_relative_to(x.resolve()) for x in directories
        ):
            raise InputError(f'{path} holds an input, {source}. {_ADVICE}')
        if (manifest_path := path / _MANIFEST_FILE).exists():
            with wrap_parse_errors(manifest_path, "predict's manifest"):
                manifest = read_json(manifest_path)
                self._hashes = dict(manifest['hashes'])
                is_same_source = manifest['source'] == self._source
            if not is_same_source:
                self._check_images(images)
        else:
            for directory in filter(Path.exists, directories):
                raise InputError(
                    f'{directory} was not written by `predict`. {_ADVICE}'
                )
        for name in (LABELS_FILE, RESULTS_FILE):
            self._check_unchanged(name)

    def _check_images(self, images: Mapping[str, str]) -> None:
        # A corrected copy of the labels may still refer to the earlier image.
        for name, path in images.items():
            copy = self.path / IMAGES_DIRECTORY / name
            if copy.exists() and not filecmp.cmp(copy, path):
                raise InputError(
                    f'{copy} is another image than {path}, and would be '
                    f'replaced. {_ADVICE}'
                )

    def _check_unchanged(self, name: str) -> None:
        path = self.path / name
        if path.exists() and (
            compute_short_hash(path.read_bytes())
            not in self._hashes.get(name, ())
        ):
            raise InputError(
                f'{path} was edited, or was not written by `predict`, so it '
                f'is not replaced. {_ADVICE}'
            )

    def write_manifest(self) -> None:
        """Mark the directory as an output of ``predict``."""
        manifest = dict(source=self._source, hashes=self._hashes)
        content = json.dumps(manifest).encode()
        write_bytes_atomically(self.path / _MANIFEST_FILE, content)

    def write_json(self, name: str, value: object) -> str:
        """Write ``value`` as the file ``name``, and return its path."""
        self._check_unchanged(name)
        content = json.dumps(value).encode()
        # Both hashes, since the process may die between the two writes.
        hashes = [*self._hashes.get(name, ()), compute_short_hash(content)]
        self._hashes[name] = hashes[-2:]
        self.write_manifest()
        write_bytes_atomically(self.path / name, content)
        return str(self.path / name)

    def write_picture(self, name: str, content: bytes) -> None:
        """Write ``content`` as the picture with the relative path ``name``."""
        path = self.path / PICTURES_DIRECTORY / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may be a link to an input
        path.write_bytes(content)

    def add_image(self, name: str, source: str) -> None:
        """Hard-link the image ``source`` as ``name``, or else copy it."""
        path = self.path / IMAGES_DIRECTORY / name
        if path.exists() and path.samefile(source):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        try:
            path.hardlink_to(os.path.realpath(source))
        except OSError:  # another file system, or another owner
            shutil.copyfile(source, path)


def _to_xywh(bbox: np.ndarray) -> list[float]:
    x1, y1, x2, y2 = bbox.ravel().tolist()
    return [round(x, 2) for x in (x1, y1, x2 - x1, y2 - y1)]


def _trace_polygons(mask: np.ndarray) -> list[list[float]]:
    """Return the outlines of the (H, W) ``mask``, along its pixels' edges."""
    # At twice the size, a contour's points round to pixel corners.
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    crop = mask[y : y + height, x : x + width].astype(np.uint8)
    contours, _ = cv2.findContours(
        np.pad(crop.repeat(2, 0).repeat(2, 1), 1),
        cv2.RETR_EXTERNAL,
        cv2.CHAIN_APPROX_SIMPLE,
    )
    outlines = (points[:, 0] // 2 + (x, y) for points in contours)
    return [
        points[(points != np.roll(points, 1, 0)).any(axis=1)].ravel().tolist()
        for points in outlines
    ]


def iterate_coco_entries(
    instances: InstanceData, image: Mapping
) -> Iterator[tuple[dict, dict | None]]:
    """Yield each detection as a COCO result, and as an annotation.

    A result has the model's box and an exact RLE mask. An annotation has the
    box clipped and the mask as polygons, and is None if the box has no area.

    Args:
        instances: NumPy ``bboxes`` (N, 4) in pixels, ``labels``, ``scores``,
            and optionally boolean ``masks`` (N, H, W).
        image: The COCO entry of their image.
    """
    size = image['width'], image['height']
    for index, bbox in enumerate(instances.bboxes):
        result = dict(
            image_id=image['id'],
            category_id=int(instances.labels[index]) + 1,
            bbox=_to_xywh(bbox),
            score=round(float(instances.scores[index]), 6),
        )
        *_, width, height = clipped = _to_xywh(
            bbox.reshape(2, 2).clip(0, size)
        )
        annotation = dict(
            result,
            bbox=clipped,
            area=round(width * height, 2),
            iscrowd=0,
            segmentation=[],
        )
        if 'masks' in instances:
            mask = instances.masks[index]
            (rle,) = encode_mask_results([mask])
            result['segmentation'] = dict(rle, counts=rle['counts'].decode())
            if area := int(mask.sum()):
                annotation.update(
                    segmentation=_trace_polygons(mask), area=area
                )
        yield result, annotation if width > 0 and height > 0 else None
