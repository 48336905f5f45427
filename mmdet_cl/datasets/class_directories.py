"""A classification dataset, for pretraining a backbone."""

import os
from typing import Any

from mmdet.registry import DATASETS

from ..annotations import Annotations, ImageRecord
from ..annotations.class_directories import read_class_directories
from ..structures.scenario import Scenario
from ..utils.errors import InputError, format_names
from .incremental import IncrementalDataset


@DATASETS.register_module()
class ClassFolderDataset(IncrementalDataset):
    """Images labelled by their subdirectory, in alphabetical class order.

    Args:
        folder: The directory of class subdirectories, under ``data_root``.
        classes_from: The directory that defines the classes, for a test set
            that may lack some. Defaults to ``folder``.
    """

    def __init__(
        self,
        folder: str,
        data_root: str = '',
        classes_from: str | None = None,
        **kwargs: Any,
    ) -> None:
        path = os.path.join(data_root, classes_from or folder)
        if (annotations := read_class_directories(path)) is None:
            raise InputError(
                f'{path} must have a directory of images for each class, and '
                'no other images or labels.'
            )
        scenario = Scenario([annotations.classes])
        super().__init__(folder, data_root, scenario=scenario, **kwargs)

    def _select_images(
        self, annotations: Annotations, scenario: Scenario
    ) -> list[ImageRecord]:
        if unknown := sorted({*annotations.classes} - {*scenario.classes}):
            raise InputError(
                f'{annotations.source} has classes that `classes_from` '
                f'lacks: {format_names(unknown)}.'
            )
        return super()._select_images(annotations, scenario)
