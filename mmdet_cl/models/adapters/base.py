"""The interface through which expansion and loss terms access a head."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.model import bias_init_with_prob
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...structures.box_batch import BoxBatch
from ...utils.errors import InputError
from ..task_modules import draw_heatmap, encode_centers, get_radius_rule

# Low enough that a new class detects nothing before it is trained.
NEW_CLASS_BIAS = bias_init_with_prob(0.01)
# Its score, background loss and gradient are all zero.
MASKED_LOGIT = -1e4
# Sorting every class at every anchor would take longer than the network.
MIN_SCORE = 0.01


class HeadOutputs(NamedTuple):
    """A head's outputs for one batch. Each list has one tensor per level.

    Attributes:
        logits: (B, classes, ...) class scores before their sigmoid, float32.
        regression: The other outputs by name, float32.
        features: Inner activations by name; ``'neck'`` is the head's input.
        metas: mmdet's meta information of each image.
        context: Adapter-specific state for ``loss`` and ``decode``.
    """

    logits: list[Tensor]
    regression: dict[str, list[Tensor]]
    features: dict[str, list[Tensor]]
    metas: list[dict]
    context: Any = None

    @property
    def input_shape(self) -> tuple[int, int]:
        """Return the (height, width) of the network's input, in pixels."""
        return self.metas[0]['batch_input_shape']


class ClassRows(NamedTuple):
    """The layout of a tensor's first axis: (groups, classes, width).

    Attributes:
        fill: The initial value of a new class's rows.
        groups: The number of repetitions of the classes, such as anchors.
        width: The number of adjacent rows per class, such as 4 box deltas.
        background: Whether each group's last row is a softmax's background. A
            new class is then initialized to that row plus ``fill``.
        leading: The number of other rows before each group's classes.
        trailing: The number of other rows after them.
        from_mean: Whether a new class is initialized to the mean of the old
            ones plus ``fill``.
    """

    fill: float
    groups: int = 1
    width: int = 1
    background: bool = False
    leading: int = 0
    trailing: int = 0
    from_mean: bool = False

    def count_classes(self, tensor: Tensor) -> int:
        """Return the number of classes that ``tensor`` has rows for."""
        return (len(tensor) - self.count_rows(0)) // (self.groups * self.width)

    def count_rows(self, num_classes: int) -> int:
        """Return the size of the first axis for ``num_classes`` classes."""
        extra = self.leading + self.trailing + self.background
        return self.groups * (num_classes * self.width + extra)

    def split_groups(self, tensor: Tensor) -> Sequence[Tensor]:
        """Return (groups, rows, ...) views: before, of and after classes."""
        groups = tensor.unflatten(0, (self.groups, -1))
        end = groups.size(1) - self.trailing - self.background
        return groups.tensor_split([self.leading, end], dim=1)

    def view_by_class(self, tensor: Tensor) -> Tensor:
        """Return a (groups, classes, width, ...) view of ``tensor``."""
        return self.split_groups(tensor)[1].unflatten(1, (-1, self.width))

    def select_classes(self, tensor: Tensor, indices: list[int]) -> Tensor:
        """Return ``tensor`` with only the classes at ``indices``."""
        before, _, after = self.split_groups(tensor)
        selected = self.view_by_class(tensor)[:, indices].flatten(1, 2)
        return torch.cat([before, selected, after], dim=1).flatten(0, 1)


class HeadAdapter(ABC):
    """A uniform interface to the head of the detector ``model``.

    Register a subclass in ``TASK_UTILS`` as ``<head's class name>Adapter``.

    Attributes:
        has_logits: Whether its outputs have logits, regression and features.
        has_maps: Whether logits are spatial maps, not per RoI or query.
        softmax: Whether the classifier is a softmax with a background class.
        classifies_objects_only: Whether ``loss`` trains the class logits only
            at labelled objects.
        learns_image_labels: Whether ``loss`` reads ``image_labels`` in the
            metas of images that have no boxes.
        layout_keys: Keys of tensors that identify rows and are not expanded.
        precision: The precision of layers that ``loss`` and ``decode`` run.
    """

    has_logits = True
    has_maps = True
    softmax = False
    classifies_objects_only = False
    learns_image_labels = False
    layout_keys: tuple[str, ...] = ()
    precision = 'float32'

    def __init__(self, model: Any) -> None:
        self.model = model
        self.head = model.bbox_head

    @staticmethod
    def supports(model_cfg: Mapping) -> bool:
        """Return whether it fits ``model_cfg``; the generic adapter does."""
        return True

    @staticmethod
    def set_num_classes(model_cfg: dict, num_classes: int) -> None:
        """Set ``num_classes`` in ``model_cfg``, in place."""
        model_cfg['bbox_head']['num_classes'] = num_classes

    @classmethod
    def set_classes(cls, model_cfg: dict, classes: Sequence[str]) -> None:
        """Configure ``model_cfg`` for the class names ``classes``."""
        cls.set_num_classes(model_cfg, len(classes))

    @staticmethod
    def get_capacity(model_cfg: Mapping) -> int | None:
        """Return the classes plus reserved nodes of ``model_cfg``, if set."""
        return None

    @staticmethod
    def set_capacity(model_cfg: dict, capacity: int | None) -> None:
        """Set ``capacity`` in ``model_cfg``; None reserves no nodes."""
        if capacity is not None:
            raise InputError(
                'Nodes can be reserved only in a Faster R-CNN with a '
                'Shared2FCBBoxHead.'
            )

    @staticmethod
    def get_tree(model_cfg: Mapping) -> Mapping | None:
        """Return the class tree config in ``model_cfg``, if there is one."""
        return None

    @abstractmethod
    def class_rows(self) -> dict[str, ClassRows]:
        """Return the layout of each per-class tensor, by state-dict key."""

    def verify_class_rows(self) -> None:
        """Raise if an inferred :meth:`class_rows` does not fit the model."""
        return None

    def get_high_lr_keys(self) -> list[str]:
        """Return parameter-name substrings that get a higher learning rate."""
        return list(self.class_rows())  # new rows are untrained

    def get_row_names(
        self, classes: Sequence[str], weights: Mapping[str, Tensor]
    ) -> Sequence[Hashable]:
        """Return the row identifiers of ``weights``, which has ``classes``."""
        return classes

    def check_layout(self, keys: Collection[str]) -> None:
        """Raise if state-dict ``keys`` imply a different row layout."""
        return None

    def enable_all_class_scores(self) -> None:
        """Make prediction score every class, as metrics require."""
        return None

    def get_disjoint_class_indices(self, num_old: int) -> slice | list[int]:
        """Return the classes that exclude each of the first ``num_old``."""
        return slice(num_old, None)

    def get_layer_rows(
        self, layer: nn.Module, rows: ClassRows
    ) -> dict[str, ClassRows]:
        """Return ``rows`` for each key of ``layer``; weights get fill 0."""
        parameters = set(layer.parameters())
        return {
            key: rows if key.endswith('bias') else rows._replace(fill=0)
            for key, x in self.model.named_parameters(remove_duplicate=False)
            if x in parameters
        }

    @abstractmethod
    def forward(
        self, feats: Sequence[Tensor], metas: list[dict]
    ) -> HeadOutputs:
        """Run the head on the neck's ``feats``, with per-image ``metas``."""

    def forward_train(
        self,
        feats: Sequence[Tensor],
        metas: list[dict],
        teacher: HeadOutputs | None,
    ) -> HeadOutputs:
        """Run a student's head on the teacher's RoIs or queries, if any.

        Args:
            feats: The neck's (B, C, H, W) output per level.
            metas: The meta information of each image.
            teacher: The teacher's outputs for the same batch.
        """
        return self.forward(feats, metas)

    @abstractmethod
    def loss(
        self,
        outputs: HeadOutputs,
        boxes: BoxBatch,
        ignored: BoxBatch,
        first_class: int = 0,
    ) -> dict[str, Tensor]:
        """Compute the head's detection loss.

        Args:
            outputs: The result of :meth:`forward_train`.
            boxes: The target boxes, in input pixels.
            ignored: The difficult and crowd boxes.
            first_class: Unlabelled objects of classes below this index must
                not count as background.
        """

    @abstractmethod
    def decode(
        self, outputs: HeadOutputs, max_per_img: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return (B, K, 4) boxes in input pixels, (B, K) labels and scores.

        Args:
            outputs: This head's outputs, or a teacher's with fewer classes.
            max_per_img: The upper bound of K. Padding has the score 0, and
                scores below :data:`MIN_SCORE` may be omitted.
        """

    def get_scores(self, outputs: HeadOutputs) -> list[Tensor]:
        """Return the logits of ``outputs`` as scores in [0, 1]."""
        return [x.sigmoid() for x in outputs.logits]

    def get_min_std(self, name: str) -> float:
        """Return the initial lower bound of regression output ``name``'s std.

        Distillation divides by the std. Below this bound, it would outweigh
        the detection loss and prevent learning new box shapes.
        """
        return 0

    def heatmap(
        self, outputs: HeadOutputs, boxes: BoxBatch, num_classes: int
    ) -> Tensor:
        """Draw (B, num_classes, H, W) Gaussians on the finest level.

        Args:
            outputs: Defines the batch size and the resolution.
            boxes: The boxes to draw, in input pixels.
            num_classes: The number of channels.
        """
        grid = outputs.features['neck'][0].shape[-2:]
        return draw_heatmap(
            encode_centers(boxes, outputs.input_shape, grid),
            (len(outputs.metas), num_classes, *grid),
            get_radius_rule(self.head),
        )

    def find_conflicts(
        self, outputs: HeadOutputs, bboxes: Tensor, candidates: Tensor
    ) -> Tensor:
        """Return an (N, K) mask of candidates that cannot also be targets.

        Args:
            outputs: Defines the resolution.
            bboxes: (N, 4) ground-truth boxes, in input pixels.
            candidates: (N, K, 4) pseudo-labels in the image of each box.
        """
        return candidates.new_zeros(candidates.shape[:2], dtype=torch.bool)


def build_data_samples(
    metas: list[dict], boxes: BoxBatch, ignored: BoxBatch
) -> list[DetDataSample]:
    """Convert ``boxes`` and ``ignored`` to a sample per item of ``metas``."""
    instances = (x.to_instances(len(metas)) for x in (boxes, ignored))
    return [
        DetDataSample(metainfo=meta, gt_instances=gt, ignored_instances=ignore)
        for meta, gt, ignore in zip(metas, *instances)
    ]


def get_unlabelled_class_mask(
    boxes: BoxBatch, batch_size: int, num_classes: int, first_class: int
) -> Tensor:
    """Return a (B, num_classes) mask of old classes without a box.

    Args:
        boxes: The batch's target boxes.
        batch_size: The number of images, B.
        num_classes: The number of old and new classes.
        first_class: The index of the first new class.
    """
    counts = boxes.labels.new_zeros(batch_size, num_classes).index_put_(
        (boxes.images, boxes.labels), boxes.valid.long(), accumulate=True
    )
    counts[:, first_class:] = 1
    return counts == 0


def stack_detections(
    results: Sequence[InstanceData], max_per_img: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Pad and stack the first ``max_per_img`` of each of ``results``."""
    bboxes, labels, scores = (
        pad_sequence(
            [result[key][:max_per_img] for result in results], batch_first=True
        )
        for key in ('bboxes', 'labels', 'scores')
    )
    return bboxes, labels, scores
