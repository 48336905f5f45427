"""Comparison of an exported model with the PyTorch model."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mmcv
import onnx
import torch
from mmengine.dataset import pseudo_collate
from torch import Tensor

from ..engine.inference import Detector
from ..utils.errors import InputError, wrap_config_errors
from .evaluator import Evaluator
from .graph import INPUT_NAME, OUTPUT_NAMES, RAW_PREFIX, predict_tensors
from .preprocessing import Preprocessor

# OpenCV's rounding depends on its build, by up to one of 255 grey levels.
_PIXEL_TOLERANCE = 1.01
_RAW_TOLERANCE = 1e-3  # as a fraction of a map's largest magnitude
_BOX_TOLERANCE = 1e-4  # of the image's or the box's extent; 0.1 px at least
_SCORE_TOLERANCE = 1e-3
# Rounding can move a detection across a score or IoU threshold. Those without
# a match may hold this fraction of an image's summed scores.
_UNMATCHED_TOLERANCE = 0.02
_MIN_IMAGE_COUNT = 4


@dataclass
class CheckSummary:
    """Counts and largest errors over the compared images."""

    image_count: int = 0
    detection_count: int = 0
    unmatched_count: int = 0
    crop_count: int | None = None  # that the verifier embedded, if any
    max_box_error: float = 0.0  # in pixels of the image
    max_score_error: float = 0.0
    max_raw_error: float = 0.0  # as for _RAW_TOLERANCE
    max_pixel_error: float = 0.0  # in grey levels


class MismatchError(Exception):
    """The two models differ by more than a tolerance."""


def _measure_error(
    actual: Tensor, expected: Tensor, unit: Any, limit: float, subject: str
) -> float:
    """Return the largest difference in ``unit``, if it is within ``limit``."""
    if actual.shape != expected.shape:
        raise MismatchError(
            f'{subject} has the shape {tuple(actual.shape)} instead of '
            f'{tuple(expected.shape)}'
        )
    error = ((actual - expected) / unit).abs().max().item()
    if not error <= limit:  # also NaN
        raise MismatchError(
            f'{subject} differs by {error:.3g}, with a tolerance of {limit}'
        )
    return error


def compare_detections(
    actual: Iterable[Tensor],
    expected: Iterable[Tensor],
    image_side: int,
    summary: CheckSummary,
) -> None:
    """Match one image's detections one to one, and add them to ``summary``.

    Args:
        actual: (N, 4) boxes, (N,) scores and (N,) labels of the ONNX model.
        expected: The same of the PyTorch model.
        image_side: The image's longer side in pixels.
        summary: Updated in place.
    """
    boxes, scores, labels = actual
    is_unmatched = torch.ones(len(boxes), dtype=torch.bool)
    missing_scores, total_score = [], scores.sum().item()
    for box, score, label in zip(*expected):
        summary.detection_count += 1
        total_score += score.item()
        box_errors = (boxes - box).abs().amax(dim=1)
        score_errors = (scores - score).abs()
        is_match = is_unmatched & (labels == label)
        extent = max(1000, image_side, box.abs().max().item())
        is_match &= box_errors <= _BOX_TOLERANCE * extent
        is_match &= score_errors <= _SCORE_TOLERANCE
        if not is_match.any():
            missing_scores.append(score.item())
            continue
        index = box_errors.where(is_match, torch.inf).argmin()
        is_unmatched[index] = False
        summary.max_box_error = max(
            summary.max_box_error, box_errors[index].item()
        )
        summary.max_score_error = max(
            summary.max_score_error, score_errors[index].item()
        )
    extra_scores = scores[is_unmatched].tolist()
    unmatched = missing_scores + extra_scores
    summary.unmatched_count += len(unmatched)
    if not sum(unmatched) <= _UNMATCHED_TOLERANCE * total_score:
        raise MismatchError(
            f'{len(missing_scores)} detections are missing and '
            f'{len(extra_scores)} are extra, with scores up to '
            f'{max(unmatched):.3f}'
        )


@torch.no_grad()
def verify_export(
    proto: onnx.ModelProto,
    detector: Detector,
    preprocessor: Preprocessor,
    images: Iterable[Path],
) -> CheckSummary:
    """Raise an ``InputError`` unless ``proto`` predicts as ``detector`` does.

    ``preprocessor`` is compared with the test pipeline first. The PyTorch
    model then gets the pixels of the former and the metainfo of the latter, so
    that OpenCV's rounding does not widen the tolerances of the detections.

    Args:
        proto: The exported model.
        detector: The PyTorch model, on the CPU.
        preprocessor: The module that was traced into ``proto``.
        images: Image files. After four, they are read only until there has
            been a detection, and a crop for any verifier.
    """
    model = detector.model
    onnx.checker.check_model(proto)
    evaluator = Evaluator(proto)
    summary = CheckSummary()

    def count_crops(encoder: Any, args: tuple, embeddings: Tensor) -> None:
        summary.crop_count = (summary.crop_count or 0) + len(embeddings)

    def compare_image(path: Path) -> None:
        with wrap_config_errors(f'{path}: cannot load the image'):
            sample = detector.pipeline(dict(img_path=str(path), img_id=0))
        image = mmcv.imread(path, channel_order='rgb')
        batch = model.data_preprocessor(pseudo_collate([sample]))
        inputs, _ = preprocessor(torch.from_numpy(image))
        pixel_error = _measure_error(
            inputs,
            batch['inputs'],
            1 / getattr(model.data_preprocessor, 'std', 1),
            _PIXEL_TOLERANCE,
            'the preprocessed image',
        )
        summary.max_pixel_error = max(summary.max_pixel_error, pixel_error)
        outputs = predict_tensors(detector, inputs, batch['data_samples'][0])
        detections, maps = outputs[:3], outputs[3:]
        try:
            values = evaluator.compute_values({INPUT_NAME: image})
        except (ValueError, RuntimeError, IndexError) as error:
            raise MismatchError(f'it does not run: {error}') from error
        for index, expected in enumerate(maps):
            raw_error = _measure_error(
                torch.tensor(values[f'{RAW_PREFIX}{index}']),
                expected,
                expected.abs().max().clamp(min=1),
                _RAW_TOLERANCE,
                f'output {index} of the heads',
            )
            summary.max_raw_error = max(summary.max_raw_error, raw_error)
        compare_detections(
            [torch.tensor(values[name]) for name in OUTPUT_NAMES],
            detections,
            max(image.shape),
            summary,
        )

    with ExitStack() as stack:
        if (verifier := getattr(model, 'verifier', None)) is not None:
            summary.crop_count = 0
            stack.enter_context(
                verifier.encoder.register_forward_hook(count_crops)
            )
        for path in images:
            try:
                compare_image(path)
            except MismatchError as error:
                raise InputError(
                    f'The ONNX model differs from the PyTorch model on {path}'
                    f': {error}. No file was written.'
                ) from error
            summary.image_count += 1
            is_covered = summary.detection_count and summary.crop_count != 0
            if is_covered and summary.image_count >= _MIN_IMAGE_COUNT:
                break
    return summary
