"""``browse``: visualisation of GT′ or synthesis on training images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from mmdet.registry import DATASETS, MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.registry import init_default_scope
from mmengine.runner import set_random_seed
from torch import Tensor

from ..config import StepSpec, build_step_config, load_config
from ..models import (
    BoxBatch,
    GTPrimeAssigner,
    GTPrimeTerm,
    HeadOutputs,
    ReplayTerm,
    Teacher,
)
from ..models.terms import build_terms, forward_neck
from ..models.terms.gt_prime_assigner import GTPrimeResult
from ..models.terms.synthesis import encode_batch, synthesize_features
from ..reporting.gt_prime import draw_gt_prime
from ..reporting.synthesis import draw_synthesis
from ..utils.errors import InputError, check_seed, wrap_config_errors


def browse(
    config: str | Path | Config,
    previous: str | Path | None = None,
    count: int = 8,
    out_dir: str | Path = 'work_dirs/browse',
    seed: int = 0,
    cfg_options: Mapping | None = None,
) -> list[Path]:
    """Draw GT, teacher predictions and GT′ of augmented training images.

    For a method that synthesises old objects, draw those instead.

    Args:
        config: A config with ``continual``.
        previous: The teacher's checkpoint, if the config names none.
        count: The number of images.
        out_dir: The directory of the PNG files.
        seed: The seed that selects and augments the images.
        cfg_options: Changes to the config, as for ``--cfg-options``.

    Returns:
        The PNG files written. The step is the config's, or else step 1.
    """
    cfg = load_config(config, cfg_options)
    if 'continual' not in cfg:
        raise InputError(f'{config} has no `continual` dict.')
    if count < 1:
        raise InputError(f'The count must be at least 1, not {count}.')
    cfg.continual.step = cfg.continual.get('step') or 1
    if previous is not None:
        cfg.continual.previous = str(previous)
    spec = StepSpec.from_config(cfg.to_dict()['continual'])
    cfg = Config(build_step_config(cfg.to_dict(), spec))
    init_default_scope(cfg.get('default_scope', 'mmdet'))
    terms = [
        term
        for term in build_terms(spec.method.terms).values()
        if isinstance(term, GTPrimeTerm | ReplayTerm)
    ]
    if not terms:
        raise InputError(
            f'The method in {config} builds no GT′ to draw, and synthesises '
            'nothing.'
        )
    with wrap_config_errors():
        model = MODELS.build(cfg.model)
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
    teacher = model.build_teacher(spec.previous_checkpoint, spec.old_classes)

    set_random_seed(check_seed(seed))
    Path(out_dir).mkdir(parents=True, exist_ok=True)
    paths = []
    for index in np.random.permutation(len(dataset))[:count].tolist():
        item = dataset[index]
        batch = teacher.model.data_preprocessor(pseudo_collate([item]))
        images, (sample,) = batch['inputs'], batch['data_samples']
        name = Path(sample.img_path)
        paths.append(Path(out_dir, f'{index:06}_{name.stem}.png'))
        draw_args = (paths[-1], name.name, item['inputs'], images.shape[2:])
        if isinstance(terms[0], GTPrimeTerm):
            parts = _compute_gt_prime(
                terms[0], teacher, images, sample, spec.classes
            )
            draw_gt_prime(*draw_args, *parts, spec.classes)
        else:
            boxes, heatmaps = _compute_synthesis(teacher, images, sample)
            draw_synthesis(*draw_args, boxes, heatmaps, spec.classes)
    return paths


def _compute_teacher_heatmap(
    teacher: Teacher, outputs: HeadOutputs, detections: BoxBatch
) -> Tensor:
    """Return the finest score map, or else a heatmap of ``detections``."""
    adapter = teacher.adapter
    if adapter.has_maps:
        return _reduce_channels(adapter.get_scores(outputs)[0])
    return _reduce_channels(
        adapter.heatmap(outputs, detections, teacher.num_classes)
    )


def _reduce_channels(maps: Tensor) -> Tensor:
    return maps.flatten(0, -3).amax(dim=0)


def _compute_gt_prime(
    term: GTPrimeTerm,
    teacher: Teacher,
    images: Tensor,
    sample: DetDataSample,
    classes: Sequence[str],
) -> tuple[BoxBatch, GTPrimeResult, list[Tensor]]:
    outputs = teacher.adapter.forward(
        teacher.model.extract_feat(images), [sample.metainfo]
    )
    gt_boxes = BoxBatch.from_instances([sample.gt_instances])
    result = term.assigner.assign(teacher.adapter, outputs, gt_boxes)
    gt_heatmap, merged = (
        _reduce_channels(teacher.adapter.heatmap(outputs, boxes, len(classes)))
        for boxes in (gt_boxes, result.boxes)
    )
    teacher_heatmap = _compute_teacher_heatmap(
        teacher, outputs, result.candidates
    )
    return gt_boxes, result, [gt_heatmap, teacher_heatmap, merged]


def _compute_synthesis(
    teacher: Teacher, images: Tensor, sample: DetDataSample
) -> tuple[list[BoxBatch], list[Tensor]]:
    gt_boxes = BoxBatch.from_instances([sample.gt_instances])
    labels = torch.randint_like(gt_boxes.labels, teacher.num_classes)
    real = encode_batch(teacher, images, [sample], 'float32')
    heatmaps = []
    for batch in (real, synthesize_features(teacher, real, labels, 'float32')):
        outputs = teacher.adapter.forward(
            forward_neck(teacher.model, batch.features), batch.metas
        )
        detections = GTPrimeAssigner().assign(
            teacher.adapter, outputs, batch.ignored
        )
        heatmaps.append(
            _compute_teacher_heatmap(teacher, outputs, detections.candidates)
        )
    return [gt_boxes, gt_boxes._replace(labels=labels)], heatmaps
