"""The files that ``add`` writes after training."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.dist import collect_results, is_main_process
from torch.utils.data import DataLoader

from ...annotations import Annotations, Detections, ImageRecord
from ...checkpoints import write_checkpoint
from ...evaluation import compute_retention, propagate_labels
from ...evaluation.damage import assess_retention
from ...evaluation.thresholds import compute_threshold_curves
from ...reporting.inspection import REPORT_FILE, render_addition
from ...structures.results import SUMMARY_FORMAT
from ...utils.config_dicts import escape_config
from ...utils.progress import show_progress
from ...utils.storage import write_bytes_atomically
from ..inference import Detector, detect_objects, get_detection_arrays

CONFIG_FILE = 'config.py'
CHECKPOINT_FILE = 'model.pth'
SUMMARY_FILE = 'summary.json'
INPUTS_DIRECTORY = 'add_inputs'


def write_model(
    out_dir: Path, model: Any, classes: Sequence[str], config: str
) -> None:
    """Write ``model``, its ``classes`` and its ``config`` to ``out_dir``."""
    weights = model.state_dict()
    weights.update({k: x.cpu().contiguous() for k, x in weights.items()})
    for name in (SUMMARY_FILE, REPORT_FILE):
        (out_dir / name).unlink(missing_ok=True)
    write_checkpoint(out_dir / CHECKPOINT_FILE, weights, classes, config)
    write_bytes_atomically(
        out_dir / CONFIG_FILE, escape_config(config).encode()
    )


@torch.no_grad()
def _detect_in_loader(
    model: Any, loader: Any, title: str
) -> Detections | None:
    rows = [
        get_detection_arrays(sample)
        for batch in show_progress(loader, title)
        for sample in model.test_step(batch)
    ]
    gathered = collect_results(rows, len(loader.dataset))
    return gathered and Detections.from_images(gathered)


def write_summary(
    out_dir: Path,
    header: Mapping,
    models: Sequence[Any],
    test_data: Sequence[ImageRecord] | DataLoader,
    tree: Mapping | None = None,
    pipeline: Compose | None = None,
) -> dict | None:
    """Test both models, and write the summary and the report on rank 0.

    Args:
        out_dir: The directory of the new model.
        header: The keys of the summary that are known before training: at
            least ``method``, ``old_classes``, ``new_classes``, ``score_thr``
            and ``held_back``, and optionally ``improved_classes``.
        models: The previous model, whose labels are ``old_classes``, and the
            new one, whose labels continue with ``new_classes``.
        test_data: Checked images, which may have no boxes, or the test
            dataloader of an ``IncrementalDataset``.
        tree: The class hierarchy of the head, if it has one.
        pipeline: For images, the result of :func:`build_test_pipeline`.

    Returns:
        The summary on rank 0, and None on other ranks.
    """
    old, new = header['old_classes'], header['new_classes']
    classes = (*old, *new)
    runs = list(zip((x.eval() for x in models), ('test previous', 'test new')))
    if isinstance(test_data, DataLoader):
        annotations = test_data.dataset.annotations  # type: ignore
        before, after = (_detect_in_loader(x, test_data, y) for x, y in runs)
    elif is_main_process():
        annotations = Annotations('', 'coco', list(test_data), [], {})
        paths = [image.path for image in test_data]
        before, after = (
            detect_objects(Detector(x, classes, Config(), pipeline), paths, y)
            for x, y in runs
        )
    else:
        return None
    if before is None or after is None:
        return None
    annotations = propagate_labels(annotations, tree, classes)
    improved = list(header.get('improved_classes', ()))
    curves = compute_threshold_curves(annotations, after, classes)
    summary: dict = {
        'format': SUMMARY_FORMAT,
        'config': str(out_dir / CONFIG_FILE),
        'checkpoint': str(out_dir / CHECKPOINT_FILE),
        'report': str(out_dir / REPORT_FILE),
        **header,
        'val_images': len(annotations.images),
        'improved_classes': improved,
        **compute_retention(
            annotations, before, after, old, new, header['score_thr'], improved
        ),
        'thresholds': {k: x.suggest_threshold() for k, x in curves.items()},
    }
    summary['retention'] = assess_retention(summary)
    report = render_addition(summary, annotations, before, after, curves)
    write_bytes_atomically(out_dir / REPORT_FILE, report)
    content = json.dumps(summary, indent=1).encode()
    write_bytes_atomically(out_dir / SUMMARY_FILE, content)
    return summary
