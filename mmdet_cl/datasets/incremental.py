"""One step of a scenario, as an mmdet dataset."""

import copy
import os
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any, Self

import torch
from mmdet.datasets import BaseDetDataset
from mmdet.registry import DATASETS
from mmengine.dataset import Compose
from mmengine.runner import set_random_seed
from torch.utils.data import get_worker_info

from ..annotations import (
    Annotations,
    Box,
    ImageRecord,
    check_classes,
    check_images,
    clip_to_image,
    read_annotations,
    select_step,
)
from ..annotations.image_files import check_bit_depth
from ..annotations.images import get_box_extent
from ..annotations.reader import pause_gc
from ..structures.scenario import Scenario
from ..utils.errors import InputError, format_names
from .masks import compute_mean_shapes, fill_missing_masks

_MIXING_ERROR = (
    'Images without boxes need a pipeline that ends in PackDetInputs, and '
    'cannot be mixed with others, as by Mosaic or MixUp.'
)


def _oversample(images: list[ImageRecord], ratio: float) -> list[ImageRecord]:
    boxed = [image for image in images if image.boxed]
    unboxed = [image for image in images if not image.boxed]
    if not (boxed and unboxed):
        return images
    num_boxed = max(len(boxed), len(unboxed) / ratio)
    boxed = list(islice(cycle(boxed), round(num_boxed)))
    return boxed + list(islice(cycle(unboxed), round(num_boxed * ratio)))


def _loads_8_bits(transform: Any) -> bool:
    """Return whether ``transform`` is mmcv's loader with its defaults."""
    keys = 'color_type', 'imdecode_backend'
    return [getattr(transform, x, None) for x in keys] == ['color', 'cv2']


@DATASETS.register_module()
class IncrementalDataset(BaseDetDataset):
    """The images and labels of one step, from any label format.

    A label is the index of its class among all classes so far. With
    ``test_mode``, every image is kept, with the labels of those classes,
    and a ``data.yaml`` gives its val split.
    An image without boxes has its labels in its sample's ``image_labels``.
    If the pipeline loads masks, an object without one gets the mean shape of
    its class's masks, or else its box.

    Args:
        ann_file: One or several paths, as for :func:`read_annotations`.
        data_root: The directory that the paths are relative to.
        img_dir: The image directory, or one per path. Inferred by default.
        scenario: A :class:`Scenario` or its arguments. Optional for inference.
        step: The zero-based step index.
        image_label_ratio: Images without boxes per image with boxes, in a
            step that has both. The scarcer type is oversampled to reach it.
        **kwargs: As for mmdet's ``BaseDetDataset``, except ``data_prefix``
            and ``filter_cfg``: only the scenario selects images.
    """

    def __init__(
        self,
        ann_file: str | Sequence[str],
        data_root: str = '',
        img_dir: str | Sequence[str | None] | None = None,
        scenario: Scenario | Mapping | None = None,
        step: int = 0,
        metainfo: Mapping | None = None,
        image_label_ratio: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.image_label_ratio = ratio = image_label_ratio
        if ratio is not None and not 0.01 <= ratio <= 100:
            raise InputError(
                f'`image_label_ratio` must be in [0.01, 100], got {ratio}.'
            )
        if keys := sorted(kwargs.keys() & {'data_prefix', 'filter_cfg'}):
            raise InputError(
                f'IncrementalDataset takes no {format_names(keys)}: `img_dir` '
                'locates the images, and the scenario selects them.'
            )
        files = [ann_file] if isinstance(ann_file, str) else list(ann_file)
        if isinstance(img_dir, str | None):
            img_dir = [img_dir] * len(files)
        if len(img_dir) != len(files):
            raise InputError(
                f'`img_dir` has {len(img_dir)} directories, but `ann_file` '
                f'has {len(files)} files.'
            )
        self.ann_files = [os.path.join(data_root, file) for file in files]
        self.img_dirs = [
            None if x is None else os.path.join(data_root, x) for x in img_dir
        ]
        self.scenario = None if scenario is None else Scenario.build(scenario)
        self.step = step
        metainfo = dict(metainfo or {})
        if self.scenario is not None:
            # Checkpoints take their class names from here.
            metainfo['classes'] = self.scenario.seen_classes(step)
        classes = metainfo.get('classes', ())
        self._labels = {name: label for label, name in enumerate(classes)}
        self._verified: set[tuple] = set()  # images that need not be reopened
        self._mean_shapes: dict[int, Any] = {}
        # In shared memory, so that persistent workers see updates.
        self._seed, self._worker_seed = torch.tensor(-1).share_memory_(), -1
        super().__init__(data_root=data_root, metainfo=metainfo, **kwargs)

    @pause_gc()
    def load_data_list(self) -> list[dict]:
        if self.scenario is None:
            raise InputError(
                'IncrementalDataset has no scenario. Set `continual` and '
                "`runner_type = 'ContinualRunner'` in the config."
            )
        split = 'val' if self.test_mode else 'train'
        annotations = read_annotations(
            self.ann_files, self.img_dirs, split=split
        )
        images = self._select_images(annotations, self.scenario)
        check_images(annotations, images)
        self.annotations = annotations if self.test_mode else None
        # Other steps' boxes also disambiguate the EXIF orientation.
        unfiltered = {x.path: x for x in annotations.images if x.boxed}
        self.num_unboxed = sum(not image.boxed for image in images)
        transforms = self.pipeline.transforms
        has_mix_transform = any(
            hasattr(x, 'results_cache') for x in transforms
        )
        if self.num_unboxed and has_mix_transform:
            raise InputError(_MIXING_ERROR)
        self._update_mean_shapes(images)
        if self.image_label_ratio:
            images = _oversample(images, self.image_label_ratio)
        return [self._build_entry(x, unfiltered.get(x.path)) for x in images]

    def _loads_masks(self) -> bool:
        transforms = self.pipeline.transforms
        return any(getattr(x, 'with_mask', False) for x in transforms)

    def _update_mean_shapes(self, images: Sequence[ImageRecord]) -> None:
        shapes = compute_mean_shapes(images if self._loads_masks() else ())
        self._mean_shapes = {
            self._labels[name]: shapes[name]
            for name in shapes.keys() & self._labels.keys()
        }

    def seed_workers(self, seed: int) -> None:
        """Reseed each dataloader worker from ``seed`` at its next sample."""
        self._seed.fill_(seed)

    def prepare_data(self, idx: int) -> Any:
        if (worker := get_worker_info()) and self._seed != self._worker_seed:
            self._worker_seed = int(self._seed)
            set_random_seed((self._worker_seed + 1 + worker.id) % 2**32)
        info = self.get_data_info(idx)
        labels = info.get('image_labels')
        if self._loads_masks():
            fill_missing_masks(info, self._mean_shapes)
        data = self.pipeline(info)
        if labels is not None and data is not None:
            # Set last: a transform that dropped them would imply background.
            if 'data_samples' not in data:
                raise InputError(_MIXING_ERROR)
            data['data_samples'].set_metainfo(dict(image_labels=labels))
        return data

    def get_data_info(self, idx: int) -> dict:
        """Return the entry with the actual image size, and clipped boxes.

        This is lazy, since opening every image is slower than reading labels.
        """
        info = super().get_data_info(idx)
        extent = info.pop('box_extent')
        key = info['img_id'], info['img_path']
        if key in self._verified:
            return info
        classes = self._metainfo['classes']
        boxes = [
            Box(
                classes[x['bbox_label']],
                x['bbox'],
                bool(x['ignore_flag']),
                x.get('mask'),
            )
            for x in info['instances']
        ]
        image = ImageRecord(*key, info['width'], info['height'], boxes)
        image = clip_to_image(image, box_extent=extent)
        if any(map(_loads_8_bits, self.pipeline.transforms)):
            check_bit_depth(image.path)
        clipped = info | self._build_data_info(image)
        if clipped == info:
            self._verified.add(key)
        return clipped

    def with_images(self, images: Sequence[ImageRecord]) -> Self:
        """Return a copy of the dataset with ``images`` as its data."""
        dataset_copy = copy.copy(self)
        dataset_copy.pipeline = copy.deepcopy(
            self.pipeline
        )  # a Mosaic may cache
        dataset_copy.serialize_data, dataset_copy._verified = False, set()
        dataset_copy._fully_initialized = True
        dataset_copy.data_list = [self._build_entry(image) for image in images]
        return dataset_copy

    def with_pipeline(self, pipeline: Sequence[dict]) -> Self:
        """Return a copy of the dataset that uses ``pipeline``."""
        dataset_copy = copy.copy(self)
        dataset_copy.pipeline = Compose(pipeline)
        return dataset_copy

    def _select_images(
        self, annotations: Annotations, scenario: Scenario
    ) -> list[ImageRecord]:
        if self.test_mode:
            check_classes(annotations, (), optional=scenario.classes)
            return annotations.images
        # The data may lack both the old classes and those of later steps.
        # But in data that goes beyond this step, an absent class is a typo.
        old = scenario.old_classes(self.step)
        required = scenario.classes[len(old) :]
        if set(annotations.classes) <= set(scenario.seen_classes(self.step)):
            required = scenario.new_classes(self.step)
        check_classes(annotations, required, optional=old)
        images = select_step(annotations, scenario, self.step)
        if not images:
            raise InputError(
                f'Step {self.step} has no images: under the '
                f'{scenario.protocol!r} protocol, {annotations.source} leaves '
                f'none for {format_names(scenario.new_classes(self.step))}.'
            )
        return images

    def _build_entry(
        self, image: ImageRecord, unfiltered: ImageRecord | None = None
    ) -> dict:
        if image.boxed:
            extent = get_box_extent(unfiltered or image)
            return dict(self._build_data_info(image), box_extent=extent)
        names = self._labels.keys() & {box.name for box in image.boxes}
        labels = sorted(self._labels[name] for name in names)
        info = self._build_data_info(image._replace(boxes=[]))
        return dict(info, box_extent=(0, 0), image_labels=labels)

    def _build_data_info(self, image: ImageRecord) -> dict:
        instances = [
            dict(bbox=list(bbox), bbox_label=label, ignore_flag=int(ignore))
            | (dict(mask=mask) if mask else {})
            for name, bbox, ignore, mask in image.boxes
            if (label := self._labels.get(name)) is not None
        ]
        return dict(
            img_id=image.id,
            img_path=image.path,
            width=image.width,
            height=image.height,
            instances=instances,
        )
