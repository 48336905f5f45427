"""A frozen detector with one branch for each later step."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample, SampleList
from mmdet.utils import OptConfigType
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...checkpoints import Checkpoint
from ...structures.label_maps import DROPPED, resolve_label_maps
from ...utils.errors import InputError
from ..detector_config import build_detector, load_weights_strictly
from ..instances import (
    concatenate_instances,
    standardize_instances,
    subtracts_border,
)
from ..verifiers.crops import restore_rgb, scale_to_input
from .branch import SHARED_PARTS, Branch
from .merging import find_duplicates, find_replaced
from .shared_module import record_output, reuse_shared_outputs

_LABEL_KEYS = ('labels', 'supersedes')


def has_composite_keys(keys: Iterable[str]) -> bool:
    """Return whether the state-dict ``keys`` are a composite's."""
    return any(key.startswith('detector.') for key in keys)


@MODELS.register_module()
class FrozenBranchDetector(BaseDetector):
    """A frozen detector, a branch for each later step, and one verifier.

    Output indices count the frozen detector's classes first, then each
    branch's. Each output has a label, by default its index. Only the last
    branch trains. The wrapped detectors are used through ``loss`` and
    ``predict`` alone, so they need no adapter. Detections keep their masks.

    Args:
        detector_type: The ``type`` of the frozen detector.
        num_base_classes: The number of its classes.
        branches: The arguments of each :class:`Branch`, oldest first. It may
            also have ``labels``, one for each output, and ``supersedes``:
            labels that it gives instead of earlier branches. A branch that is
            left with no label has no weights.
        base_labels: The label of each output of the frozen detector. Here and
            in ``labels``, -1 drops an output.
        verifier: The config of the verifier. Without one, the branches'
            detections are unfiltered and replace no old label.
        data_preprocessor: The frozen detector's.
        **detector_cfg: The rest of the frozen detector's config. It is not
            nested, since mmdet's ``init_detector`` needs ``model.backbone``.
    """

    def __init__(
        self,
        detector_type: str,
        num_base_classes: int,
        branches: Sequence[Mapping],
        base_labels: Sequence[int] | None = None,
        verifier: OptConfigType = None,
        data_preprocessor: OptConfigType = None,
        **detector_cfg: Any,
    ) -> None:
        super().__init__(data_preprocessor)
        self._cfg: dict[str, Any] = dict(
            detector_cfg,
            detector_type=detector_type,
            num_base_classes=num_base_classes,
            branches=branches,
            base_labels=base_labels,
            verifier=verifier,
        )
        self.label_maps = resolve_label_maps(self._cfg)
        detector_cfg = dict(detector_cfg, type=detector_type)
        self.detector = build_detector(detector_cfg, num_base_classes)
        self.detector.data_preprocessor = self.data_preprocessor
        for name in SHARED_PARTS['neck']:
            if part := getattr(self.detector, name, None):
                part.register_forward_hook(record_output)
        self.branches: Any = nn.ModuleList(
            Branch(
                detector_cfg,
                self.detector,
                **{k: x for k, x in cfg.items() if k not in _LABEL_KEYS},
            )
            if max(labels) != DROPPED
            else nn.Module()
            for cfg, labels in zip(branches, self.label_maps[1:])
        )
        # The index of each branch's first output.
        self.output_offsets = list(accumulate(map(len, self.label_maps)))[:-1]
        self.output_labels = sum(self.label_maps, [])
        self.verifier = verifier and MODELS.build(verifier)
        if self.verifier is not None:
            # A superseded output's objects still reject later classes.
            maps = resolve_label_maps(self._cfg, drop_superseded=False)
            self.verifier.output_labels = sum(maps, [])
        for module in self._get_frozen_modules():
            module.requires_grad_(False)

    def _get_frozen_modules(self) -> list[nn.Module]:
        modules = [self.detector, *self.branches[:-1], self.verifier]
        return [module for module in modules if module is not None]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._get_frozen_modules():
            module.eval()
        return self

    def init_weights(self) -> None:
        """Initialise the last branch. The rest is loaded later."""
        for branch in self.branches[-1:]:
            if isinstance(branch, Branch):
                branch.detector.init_weights()

    def load_previous_weights(
        self, previous: Checkpoint, classes: Sequence[str]
    ) -> None:
        """Load the previous step's model, and start the last branch from it.

        Args:
            previous: The frozen detector, or with several branches this model
                without the last one.
            classes: The names of this model's labels.
        """
        if previous.classes != tuple(classes[: len(previous.classes)]):
            raise InputError(
                f'{previous.path} has its classes in another order than the '
                'scenario, and a frozen model cannot be reordered. List the '
                'classes in the order of its outputs.'
            )
        names = {module: name for name, module in self.named_modules()}
        is_plain = not has_composite_keys(previous.weights)
        for module in self._get_frozen_modules():
            if type(module) is nn.Module:  # a branch with no label
                continue
            is_unwrapped = is_plain and module is self.detector
            prefix = '' if is_unwrapped else f'{names[module]}.'
            weights = {
                key.removeprefix(prefix): tensor
                for key, tensor in previous.weights.items()
                if key.startswith(prefix)
            }
            if weights or module is not self.verifier:
                load_weights_strictly(module, weights, previous.path)
        self.branches[-1].copy_frozen_weights()

    def _get_previous_cfg(self) -> dict:
        return dict(self._cfg, branches=self._cfg['branches'][:-1])

    def get_previous_labels(self) -> list[int]:
        """Return each output's label before the last branch was added."""
        return sum(resolve_label_maps(self._get_previous_cfg()), [])

    def build_previous_model(self, previous: Checkpoint) -> nn.Module:
        """Return this model without its last branch, sharing its modules.

        It is a composite even with no branch left, for detections in one form.

        Args:
            previous: The weights of any branch that the last one supersedes.
        """
        cfg = self._get_previous_cfg()
        if self._cfg['branches'][-1].get('supersedes'):
            model = type(self)(**cfg, data_preprocessor=self.data_preprocessor)
            load_weights_strictly(model, previous.weights, previous.path)
            return model
        model = copy.copy(self)
        model._modules = dict(self._modules, branches=self.branches[:-1])
        model.output_offsets = self.output_offsets[:-1]
        return model

    def extract_feat(self, batch_inputs: Tensor) -> Any:
        """Return the frozen detector's features."""
        return self.detector.extract_feat(batch_inputs)

    def _forward(
        self,
        batch_inputs: Tensor,
        batch_data_samples: SampleList | None = None,
    ) -> tuple:
        """Return the raw outputs of the frozen detector and of each branch."""
        with reuse_shared_outputs(self.get_detectors().values()):
            return tuple(
                detector(batch_inputs, batch_data_samples, mode='tensor')
                for detector in self.get_detectors().values()
            )

    def get_detectors(self) -> dict[int, Any]:
        """Return each detector, by the index of its first output."""
        return {0: self.detector} | {
            offset: branch.detector
            for offset, branch in zip(self.output_offsets, self.branches)
            if isinstance(branch, Branch)
        }

    def map_to_last_branch(self, labels: Tensor) -> Tensor:
        """Return the last branch's class for each of ``labels``, or -1."""
        matches = labels[:, None] == labels.new_tensor(self.label_maps[-1])
        return torch.where(matches.any(dim=1), matches.int().argmax(dim=1), -1)

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: SampleList
    ) -> dict[str, Tensor]:
        """Return the last branch's loss, with other classes as background."""
        samples = list(map(self._select_targets, batch_data_samples))
        return self.branches[-1].loss(batch_inputs, samples)

    def _select_targets(self, sample: DetDataSample) -> DetDataSample:
        selected = DetDataSample(metainfo=sample.metainfo)
        for key in ('gt_instances', 'ignored_instances'):
            if (instances := sample.get(key)) is not None:
                labels = self.map_to_last_branch(instances.labels)
                instances = instances[labels >= 0]
                instances.labels = labels[labels >= 0]
                setattr(selected, key, instances)
        return selected

    def predict(
        self,
        batch_inputs: Tensor,
        batch_data_samples: SampleList,
        rescale: bool = True,
    ) -> SampleList:
        """Merge the frozen detector's and the verified branches' results."""
        results = []
        for inputs, sample, steps in zip(
            batch_inputs,
            batch_data_samples,
            self.predict_separately(batch_inputs, batch_data_samples, rescale),
        ):
            instances = concatenate_instances(steps)
            confidence = torch.zeros_like(instances.scores)
            if self.verifier is not None:
                added = slice(len(steps[0]), None)
                instances.scores[added], confidence[added] = self.verifier(
                    *self.map_to_input(
                        inputs, sample, instances[added], rescale
                    )
                )
            indices, instances.labels = self.merge_outputs(
                instances.bboxes,
                instances.scores,
                instances.labels,
                confidence,
            )
            scores = instances.scores[indices]
            order = scores.argsort(descending=True, stable=True)
            results.append(instances[indices[order]])
        return self.add_pred_to_datasample(batch_data_samples, results)

    def merge_outputs(
        self,
        bboxes: Tensor,
        scores: Tensor,
        outputs: Tensor,
        confidence: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the indices of the detections to keep, and all N labels.

        Args:
            bboxes: (N, 4) of one image, from every detector.
            scores: (N,) after verification.
            outputs: (N,) output indices.
            confidence: (N,) the verifier's, or 0 without one.
        """
        labels = outputs.new_tensor(self.output_labels)[outputs]
        offsets = outputs.new_tensor(self.output_offsets)
        steps = (outputs[:, None] >= offsets).sum(dim=1)
        replaces_labels = outputs.new_tensor(
            [0]
            + [not getattr(x, 'keep_old_labels', True) for x in self.branches]
        )
        detections = bboxes, scores, labels, steps
        # Dropped last, so that the verifier's crops do not depend on them.
        is_dropped = labels == DROPPED
        confidence = confidence * replaces_labels[steps] * ~is_dropped
        remove = is_dropped | find_replaced(*detections, confidence)
        used = [x for x in self.output_labels if x != DROPPED]
        if len(set(used)) < len(used):
            # A replaced detection is no reason to remove its duplicate.
            remove |= find_duplicates(bboxes, scores * ~remove, labels, steps)
        return (~remove).nonzero()[:, 0], labels

    def map_to_input(
        self,
        inputs: Tensor,
        sample: DetDataSample,
        instances: InstanceData,
        rescale: bool = True,
    ) -> tuple[Tensor, InstanceData]:
        """Return an image and its boxes as the verifier takes them.

        Args:
            inputs: (3, H, W) as the data preprocessor returns it.
            sample: Its meta information.
            instances: With ``bboxes`` as ``predict`` returns them.
            rescale: The argument of the same name of ``predict``.
        """
        mapped = instances.clone()
        if rescale:
            mapped.bboxes = scale_to_input(instances.bboxes, sample.metainfo)
        elif subtracts_border(self.detector):
            meta = dict(sample.metainfo, scale_factor=(1, 1))
            mapped.bboxes = scale_to_input(instances.bboxes, meta)
        return restore_rgb(inputs, self.data_preprocessor), mapped

    def predict_separately(
        self,
        batch_inputs: Tensor,
        batch_data_samples: SampleList,
        rescale: bool = True,
    ) -> list[tuple[InstanceData, ...]]:
        """Return each image's unverified detections, for each detector.

        Their ``labels`` are output indices.
        """
        steps = []
        with reuse_shared_outputs(self.get_detectors().values()):
            for offset, detector in self.get_detectors().items():
                samples = detector.predict(
                    batch_inputs, batch_data_samples, rescale=rescale
                )
                results = [standardize_instances(x, rescale) for x in samples]
                for instances in results:
                    instances.labels = instances.labels + offset
                steps.append(results)
        return list(zip(*steps))
