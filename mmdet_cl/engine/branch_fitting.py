"""Gradient-free fitting of a composite detector to a step's images."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.dataset import pseudo_collate
from mmengine.dist import all_gather_object, get_dist_info
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_iou

from ..annotations import ImageRecord
from ..checkpoints.pretrained import load_weights
from ..config.composite import VERIFIER_OPTION
from ..datasets import IncrementalDataset
from ..models import FrozenBranchDetector
from ..models.instances import concatenate_instances, standardize_instances
from ..structures.scenario import Scenario
from ..utils.errors import InputError
from ..utils.progress import show_progress

DEFAULT_ENCODER = 'hf-hub:facebook/dinov2-small'
_MAX_PROBED_IMAGES = 32
_MIN_RECALL = 0.7
_PROBE_SCORE_THR = 0.2
_MAX_EMBEDDINGS_PER_CLASS = 500
_MAX_EMBEDDINGS_PER_IMAGE = 10
_MAX_MINED_IMAGES = 1000


class _Image(NamedTuple):
    """A preprocessed image, and its objects of the last branch's classes.

    Boxes are in the original's pixels, and labels are output indices.
    """

    data_index: int
    inputs: Tensor
    sample: DetDataSample
    gt_instances: InstanceData


def build_image_dataset(
    images: Sequence[ImageRecord],
    classes: Sequence[str],
    pipeline: Sequence[dict],
) -> IncrementalDataset:
    """Return a dataset of ``images`` through ``pipeline``, for ``classes``."""
    scenario = Scenario([classes], protocol='all')
    return IncrementalDataset(
        [], scenario=scenario, pipeline=pipeline, lazy_init=True
    ).with_images(images)


def _get_objects(
    model: FrozenBranchDetector, dataset: IncrementalDataset, index: int
) -> list[dict]:
    """Return an image's objects of the last branch, with output indices."""
    labels = model.label_maps[-1]
    offset = model.output_offsets[-1]
    return [
        dict(x, bbox_label=offset + labels.index(x['bbox_label']))
        for x in dataset.get_data_info(index)['instances']
        if x['bbox_label'] in labels
    ]


def _iterate_images(
    model: FrozenBranchDetector,
    dataset: IncrementalDataset,
    indices: Sequence[int],
    title: str,
) -> Iterator[_Image]:
    """Yield this rank's shard of ``indices``, with ``model`` in eval mode."""
    rank, world_size = get_dist_info()
    was_training = model.training
    model.eval()
    for index in show_progress(indices[rank::world_size], title):
        batch = model.data_preprocessor(
            pseudo_collate([dataset.prepare_data(index)])
        )
        inputs, (sample,) = batch['inputs'], batch['data_samples']
        objects = _get_objects(model, dataset, index)
        gt_instances = InstanceData(
            bboxes=torch.tensor([x['bbox'] for x in objects])
            .view(-1, 4)
            .float(),
            labels=torch.tensor([x['bbox_label'] for x in objects]).long(),
            ignore=torch.tensor([x['ignore_flag'] for x in objects]).bool(),
        )
        yield _Image(index, inputs, sample, gt_instances.to(inputs.device))
    model.train(was_training)


def _gather_rows(rows: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Concatenate each column of every rank's ``rows``, on the CPU."""
    rows = [tuple(x.cpu() for x in row) for row in rows]
    gathered = [row for part in all_gather_object(rows) for row in part]
    return [torch.cat(column) for column in zip(*gathered)]


def check_boxes(num_unboxed: int) -> None:
    """Raise if ``num_unboxed``, the count of unboxed images, is nonzero."""
    if num_unboxed:
        raise InputError(
            f'{num_unboxed} images have labels but no boxes, from which a '
            'branch cannot learn. Use the method auto, on a model without '
            'branches.'
        )


def load_encoder(model: FrozenBranchDetector, source: str) -> None:
    """Load the encoder of ``model`` from ``source``, unless it has weights.

    Then any ``source`` but the default must hold the same ones, which the
    stored embeddings were computed with.
    """
    encoder = model.verifier.encoder
    if encoder.vit is not None and source == DEFAULT_ENCODER:
        return
    stored = {key: x.cpu() for key, x in encoder.state_dict().items()}
    encoder.load_pretrained(load_weights(source, VERIFIER_OPTION), source)
    loaded = encoder.state_dict()
    if stored and not all(
        key in stored and stored[key].shape == x.shape
        and torch.allclose(stored[key], x.cpu(), 0.01, 1e-4)
        for key, x in loaded.items()
    ):  # fmt: skip
        raise InputError(
            f'{source} is not the encoder that the model already has. Leave '
            'out --verifier to keep that one.'
        )


def _find_new_objects(
    model: FrozenBranchDetector, dataset: IncrementalDataset
) -> Iterator[tuple[int, int, int]]:
    """Yield the image index, object index and label of each new object."""
    # A fixed seed, on which every rank agrees.
    for index in np.random.default_rng(0).permutation(len(dataset)).tolist():
        for object_index, x in enumerate(_get_objects(model, dataset, index)):
            if not x['ignore_flag']:
                yield index, object_index, x['bbox_label']


def check_objects(
    model: FrozenBranchDetector, dataset: IncrementalDataset
) -> None:
    """Refuse a ``dataset`` without an object for ``model``'s last branch."""
    if next(_find_new_objects(model, dataset), None) is None:
        raise InputError('No training image has an object of the new classes.')


@torch.no_grad()
def select_shared_parts(
    model: FrozenBranchDetector, dataset: IncrementalDataset
) -> str:
    """Return the last part of the frozen detector that the branch shares.

    If the frozen detector already detects, as any class, most new
    objects, its backbone represents them and is shared.

    Args:
        model: The composite, with its frozen weights loaded.
        dataset: The step's training images, with the test pipeline.
    """
    backbone = model.branches[-1].detector.backbone
    if not any(parameter.requires_grad for parameter in backbone.parameters()):
        return 'backbone'  # the config freezes it
    groups = groupby(_find_new_objects(model, dataset), key=itemgetter(0))
    indices = [index for index, _ in islice(groups, _MAX_PROBED_IMAGES)]
    rows = []
    for image in _iterate_images(model, dataset, indices, 'probe'):
        (sample,) = model.detector.predict(image.inputs, [image.sample])
        detections = standardize_instances(sample)
        objects = image.gt_instances
        ious = box_iou(
            objects.bboxes[~objects.ignore],
            detections.bboxes[detections.scores >= _PROBE_SCORE_THR],
        )
        rows.append(((ious >= 0.5).any(dim=1),))
    (is_matched,) = _gather_rows(rows)
    return 'backbone' if is_matched.float().mean() >= _MIN_RECALL else 'none'


@torch.no_grad()
def fit_verifier(
    model: FrozenBranchDetector, dataset: IncrementalDataset
) -> None:
    """Add embeddings of the last branch's training objects to the verifier.

    Args:
        model: The composite, with its encoder's weights loaded.
        dataset: The step's training images, with the test pipeline.
    """
    counts: Counter[int] = Counter()
    selected: dict[int, list[int]] = defaultdict(list)
    # So that one crowded image cannot fill a class's quota.
    image_counts: Counter[tuple[int, int]] = Counter()
    for index, object_index, label in _find_new_objects(model, dataset):
        if (
            counts[label] < _MAX_EMBEDDINGS_PER_CLASS
            and image_counts[index, label] < _MAX_EMBEDDINGS_PER_IMAGE
        ):
            counts[label] += 1
            image_counts[index, label] += 1
            selected[index].append(object_index)
        if counts.total() == _MAX_EMBEDDINGS_PER_CLASS * len(
            model.label_maps[-1]
        ):
            break
    rows = []
    for image in _iterate_images(model, dataset, list(selected), 'embed'):
        rgb, objects = model.map_to_input(
            image.inputs[0],
            image.sample,
            image.gt_instances[selected[image.data_index]],
        )
        embeddings = model.verifier.embed_boxes(rgb, objects.bboxes)
        indices = torch.full_like(objects.labels, image.data_index)
        rows.append((embeddings, objects.labels, indices))
    model.verifier.add_classes(
        *_gather_rows(rows), exclusive=not model.branches[-1].keep_old_labels
    )
    _inherit_negatives(model)


def _inherit_negatives(model: FrozenBranchDetector) -> None:
    """Give the last branch the negatives of its classes' earlier outputs."""
    verifier = model.verifier
    labels = verifier.labels.new_tensor(model.get_previous_labels())
    is_stored = verifier.is_negative
    classes = model.map_to_last_branch(labels[verifier.labels[is_stored]])
    verifier.add_negatives(
        verifier.embeddings[is_stored][classes >= 0],
        classes[classes >= 0] + model.output_offsets[-1],
    )


@torch.no_grad()
def mine_negatives(
    model: FrozenBranchDetector,
    dataset: IncrementalDataset,
    sources: Mapping[str, Sequence[ImageRecord]],
    exempt_labels: Collection[int] = (),
) -> None:
    """Add the branches' hardest false positives to the verifier.

    Args:
        model: The trained composite.
        dataset: Any dataset with the test pipeline.
        sources: Images under ``'old_sample'``, in which every object has its
            label, or ``'unlabelled'``, in which verified objects are real.
            Both serve the last branch. Under ``'negatives'``, every branch's
            detections are false.
        exempt_labels: Classes whose objects may be in any of the images.
    """
    rows = []
    for name, records in sources.items():
        source = dataset.with_images(records)
        order = np.random.default_rng(0).permutation(len(source))
        limit = None if name == 'negatives' else _MAX_MINED_IMAGES
        indices = order[:limit].tolist()
        for image in _iterate_images(model, source, indices, f'mine {name}'):
            (steps,) = model.predict_separately(image.inputs, [image.sample])
            detections = concatenate_instances(
                steps[1 if name == 'negatives' else -1 :]
            )
            embedded, embeddings = model.verifier.embed_candidates(
                *model.map_to_input(image.inputs[0], image.sample, detections)
            )
            detections = detections[embedded]
            confidence = model.verifier.compute_confidence(
                embeddings, detections.labels
            )
            if name == 'unlabelled':
                gts = detections[confidence >= 0.5]
            else:
                gts = image.gt_instances
            # A box that overlaps a true object is not a valid negative.
            keep = (box_iou(detections.bboxes, gts.bboxes) == 0).all(dim=1)
            row = embeddings, detections.labels, confidence
            rows.append(tuple(column[keep] for column in row))
    if not (columns := _gather_rows(rows)):
        return
    embeddings, labels, confidence = columns
    ranks = confidence.argsort(descending=True, stable=True)
    for label in labels.unique():
        if model.output_labels[label] in exempt_labels:
            continue
        top_k = ranks[labels[ranks] == label][:_MAX_EMBEDDINGS_PER_CLASS]
        model.verifier.add_negatives(embeddings[top_k], labels[top_k])
