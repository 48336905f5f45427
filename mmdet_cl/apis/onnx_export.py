"""The ``export`` command."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from mmengine.config import Config

from ..deployment import sample_images
from ..deployment.graph import OPSET, convert_detector, use_standard_layers
from ..deployment.preprocessing import Preprocessor
from ..deployment.support import check_exportable
from ..deployment.verification import verify_export
from ..engine.inference import load_detector
from ..utils.errors import InputError, warn_input
from ..utils.storage import write_bytes_atomically
from .prediction_files import find_images


def _resolve_output(checkpoint: str | Path, output: str | Path | None) -> Path:
    if output is None:
        is_url = '://' in str(checkpoint)
        output = Path('' if is_url else checkpoint).parent / 'model.onnx'
    path = Path(output).absolute()
    if path.suffix.lower() != '.onnx' or path.is_dir():
        raise InputError(f'The output must be an .onnx file, got {output}.')
    if path.resolve() == Path(checkpoint).resolve():
        raise InputError(f'The output {output} is the checkpoint.')
    return path


def export(
    config: str | Path | Config,
    checkpoint: str | Path,
    output: str | Path | None = None,
    *,
    images: str | Path | None = None,
    old_classes: Sequence[str] | None = None,
    cfg_options: Mapping | None = None,
) -> dict:
    """Write a dense detector as ONNX, from an RGB image to final boxes.

    The file is written only if it predicts as the PyTorch model does.

    Args:
        config: The model's config.
        checkpoint: Its weights.
        output: The ``.onnx`` file. By default ``model.onnx`` beside the
            checkpoint, or in the working directory for a URL.
        images: An image or a directory for the comparison. By default, the
            config's test set if it is on this disk, else generated images.
        old_classes: The class names, if the checkpoint has none.
        cfg_options: Changes to the config, as for ``--cfg-options``.

    Returns:
        ``file``, its ``size`` in bytes, ``opset``, ``classes``, and ``check``:
        the ``source`` of the images and the fields of a ``CheckSummary``.
    """
    path = _resolve_output(checkpoint, output)
    source, paths = 'images', []
    if images is not None:
        files = list(find_images(Path(images)).values())
        paths = sample_images.sample_files(files)
    detector = load_detector(
        config, checkpoint, cfg_options, old_classes, fast=False
    )
    check_exportable(detector.model)
    use_standard_layers(detector.model.cpu())
    preprocessor = Preprocessor(
        detector.pipeline.transforms, detector.model.data_preprocessor
    )
    proto = convert_detector(detector, preprocessor)
    with TemporaryDirectory() as directory:
        if not paths:
            source = 'test set'
            paths = sample_images.sample_test_images(detector.cfg)
        if not paths:
            source = 'generated'
            paths = sample_images.write_generated_images(Path(directory))
        summary = verify_export(proto, detector, preprocessor, paths)
    if not summary.detection_count:
        warn_input(
            'The model detects nothing in the compared images, so only its '
            'raw outputs were checked. Pass images of its classes as --images.'
        )
    elif summary.crop_count == 0:
        warn_input(
            'The compared images have no object of an added class, so the '
            'verifier was not checked. Pass images of one as --images.'
        )
    write_bytes_atomically(path, proto.SerializeToString())
    return dict(
        file=str(path),
        size=path.stat().st_size,
        opset=OPSET,
        classes=list(detector.classes),
        check=dict(source=source, **asdict(summary)),
    )
