"""Checks of the model and its pipelines, before ``add`` writes anything."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import DATASETS
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.logging import MessageHub
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import InstanceData

from ...annotations import ImageRecord
from ...checkpoints import Checkpoint
from ...config.composite import get_class_tree
from ...models import FrozenBranchDetector
from ...models.instances import add_semantic_target, standardize_instances
from ...optimization import convert_modules, set_precision
from ...utils.config_dicts import get_type_name
from ...utils.errors import InputError, wrap_config_errors
from ..branch_fitting import build_image_dataset
from ..step_data import fork_seeded_rng
from .class_order import (
    check_class_order,
    count_predicted_names,
    select_labelled_images,
)
from .data import AdditionData
from .export import build_loader_config, find_test_pipeline
from .options import AddClassesOptions


def run_preflight(
    model: Any,
    cfg: dict,
    previous: Checkpoint,
    data: AdditionData,
    options: AddClassesOptions,
    continual: Mapping,
) -> bool:
    """Predict and train on one image, and check the order of the old names.

    Args:
        model: A composite or the previous model, which training does not use.
            It is moved to the device, and its buffers may change.
        cfg: The training config.
        previous: The checkpoint to add to.
        data: The labels.
        options: The options of ``add``.
        continual: Any ``precision`` and ``fast_path`` of the run.

    Returns:
        Whether ``model`` predicts masks.
    """
    device, old = get_planning_device(), previous.classes
    classes = [*old, *data.new_classes]
    image = _select_example(
        data.train, data.new_classes + data.improved_classes
    )
    if continual.get('fast_path', True):
        convert_modules(model)
    set_precision(model, continual.get('precision', 'auto'), in_training=True)
    dataset = _build_test_dataset(cfg, [image], classes)
    has_masks = 'masks' in _predict_image(model.to(device), dataset, 0, image)
    images = select_labelled_images(data.train + data.val, old)
    # A hierarchy's detections may rightly name a class's ancestor.
    if images and not get_class_tree(cfg['model']):
        previous_model = model
        if isinstance(model, FrozenBranchDetector):
            previous_model = model.build_previous_model(previous)
            previous_model = revert_sync_batchnorm(previous_model).to(device)
        dataset = _build_test_dataset(cfg, images, old)
        counts = count_predicted_names(
            lambda i: _predict_image(previous_model, dataset, i, images[i]),
            images,
            old,
        )
        check_class_order(counts, previous.path, bool(options.old_classes))
    _check_training(model, cfg, image, classes)
    set_precision(model, 'float32')  # so that planning suits any hardware
    return has_masks


def get_planning_device() -> str:
    """Return this rank's device, which no process group has set yet."""
    device = get_device()
    return f'cuda:{os.getenv("LOCAL_RANK", 0)}' if device == 'cuda' else device


def _select_example(
    images: Sequence[ImageRecord], classes: Sequence[str]
) -> ImageRecord:
    """Return the first of ``images`` with an object of one of ``classes``."""
    return min(
        images,
        key=lambda image: (
            all(x.ignore or x.name not in classes for x in image.boxes),
            not image.boxed,
        ),
    )


@contextmanager
def _check_stage(stage: str, image: ImageRecord) -> Iterator[None]:
    """Report a failure of ``stage``, and leave every RNG as it was."""
    with fork_seeded_rng(0), wrap_config_errors(f'{stage} on {image.path}'):
        yield


def _predict_image(
    model: Any, dataset: Any, index: int, image: ImageRecord
) -> InstanceData:
    with _check_stage('The test pipeline fails', image):
        batch = pseudo_collate([dataset.prepare_data(index)])
    with _check_stage('The model cannot predict', image), torch.no_grad():
        try:
            (sample,) = model.eval().test_step(batch)
        except KeyError as error:
            if error.args != ('border',):
                raise
            raise InputError(
                "The model needs 'border' from the test pipeline. List it in "
                'the `meta_keys` of PackDetInputs, after a transform that '
                'sets it, such as RandomCenterCropPad.'
            ) from None
        if 'pred_instances' not in sample:
            raise InputError(f'{type(model).__name__} predicts no instances.')
        return standardize_instances(sample).cpu()


def _build_test_dataset(
    cfg: dict, images: Sequence[ImageRecord], classes: Sequence[str]
) -> Any:
    with wrap_config_errors('Cannot build the test pipeline'):
        return build_image_dataset(images, classes, find_test_pipeline(cfg))


def _build_train_dataset(
    cfg: Mapping, image: ImageRecord, classes: Sequence[str]
) -> Any:
    if get_type_name(cfg) != 'MultiImageMixDataset':
        return build_image_dataset([image], classes, cfg['pipeline'])
    inner = _build_train_dataset(cfg['dataset'], image, classes)
    return DATASETS.build(dict(cfg, dataset=inner))


def _check_training(
    model: Any, cfg: dict, image: ImageRecord, classes: Sequence[str]
) -> None:
    """Run the training pipeline of ``cfg``, the loss and its gradients."""
    loader = build_loader_config(cfg['train_dataloader'], Path(), classes)
    with _check_stage('The training pipeline fails', image):
        dataset = _build_train_dataset(loader['dataset'], image, classes)
        batch = pseudo_collate([dataset[0]])
    # The runner would set them, and some heads and augmentations read them.
    for key in ('iter', 'epoch'):
        MessageHub.get_current_instance().runtime_info.setdefault(key, 0)
    with _check_stage('The model cannot train', image), torch.enable_grad():
        batch = model.train().data_preprocessor(batch, training=True)
        if not isinstance(model, FrozenBranchDetector):
            _prepare_previous_model(model, *batch['data_samples'])
        loss, _ = model.parse_losses(model(**batch, mode='loss'))
        loss.backward()
    model.zero_grad()


def _prepare_previous_model(model: Any, sample: Any) -> None:
    """Make ``model`` train on ``sample``, though it lacks the new classes."""
    for key in ('gt_instances', 'ignored_instances'):
        sample.get(key).labels.zero_()
    if 'image_labels' in sample:
        sample.set_metainfo(dict(image_labels=[0]))
    add_semantic_target(model, sample)
    for module in model.modules():  # as FreezeBatchNormHook does
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.eval()
