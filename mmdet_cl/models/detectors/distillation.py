"""The detector that trains a step with the terms of a method."""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from mmengine.config import ConfigDict
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ...checkpoints import Checkpoint
from ...optimization import convert_modules
from ...optimization.trunk import FrozenBackbone
from ...utils.errors import InputError, InputWarning, format_names
from ..adapters import build_adapter
from ..teacher import Teacher
from ..terms import StudentTeacherPair, build_terms, compute_terms
from ..terms.detection import check_logits_available
from ..weight_expansion import expand_class_weights


@MODELS.register_module()
class DistillationDetector(BaseDetector):
    """A student that trains on a method's terms, with a frozen teacher.

    The state dict, parameter names, predictions and attributes such as
    ``bbox_head`` are the student's. The :class:`Teacher` exists only between
    :meth:`start_training` and :meth:`finish_training`.

    Args:
        detector_type: The ``type`` of the student.
        terms: The config of each term, by the prefix of its logged values.
        fresh: Whether the class layers are initialized instead of expanded.
        freeze_backbone: Whether the backbone stays the previous model's, in
            eval mode. It then runs once for both networks.
        fast_path: Whether both networks use the fast path.
        **detector_cfg: The rest of the student's config. It is not nested,
            since mmdet's ``init_detector`` needs ``model.backbone``.
    """

    def __init__(
        self,
        detector_type: str,
        terms: Mapping[str, dict],
        fresh: bool = False,
        fast_path: bool = True,
        freeze_backbone: bool = False,
        **detector_cfg: Any,
    ) -> None:
        detector_cfg = ConfigDict(detector_cfg, type=detector_type)
        # A copy, since detectors write into the configs of their heads.
        student = MODELS.build(copy.deepcopy(detector_cfg))
        super().__init__(student.data_preprocessor)
        self.student = convert_modules(student) if fast_path else student
        self.detector_cfg = detector_cfg
        self.terms = build_terms(terms)
        check_logits_available(self.terms, detector_cfg, 'The method')
        self.fresh = fresh
        self.freeze_backbone = freeze_backbone
        if freeze_backbone:
            self.student.backbone.requires_grad_(False)
        self.fast_path = fast_path
        self.pair: StudentTeacherPair | None = None
        self.progress: dict[str, Any] = dict(iteration=0, max_iters=1)

    def __getattr__(self, name: str) -> Any:
        modules = vars(self).get('_modules', {})
        if name in modules or 'student' not in modules or name[0] == '_':
            return super().__getattr__(name)
        return getattr(modules['student'], name)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.freeze_backbone:
            self.student.backbone.eval()
        if any(term.freezes_batch_norm for term in self.terms.values()):
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return self.student.state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name = key.removeprefix(prefix)
            state_dict[f'{prefix}student.{name}'] = state_dict.pop(key)

    def named_parameters(
        self, prefix: str = '', recurse: bool = True, **kwargs: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        # Layer-wise learning rate decay reads a layer's depth from its name.
        if recurse:
            yield from self.student.named_parameters(prefix, **kwargs)

    def load_previous_weights(
        self, previous: Checkpoint, classes: Sequence[str]
    ) -> None:
        """Expand the ``previous`` weights to the student's ``classes``."""
        adapter = build_adapter(self.student, self.detector_cfg)
        num_reserved = expand_class_weights(
            adapter,
            classes,
            previous.weights,
            previous.classes,
            previous.path,
            self.fresh,
        )
        unreserved = classes[len(previous.classes) + num_reserved :]
        if unreserved and adapter.get_capacity(self.detector_cfg):
            warnings.warn(
                f'{previous.path} has {num_reserved} reserved nodes, so the '
                f'head grows by name for {format_names(unreserved)}. Every '
                'weight is kept.',
                InputWarning,
                stacklevel=1,
            )

    def build_teacher(
        self, previous: Checkpoint, old_classes: Sequence[str]
    ) -> Teacher:
        """Build the ``previous`` model, with ``old_classes`` in that order."""
        teacher = Teacher(
            self.detector_cfg,
            old_classes,
            previous.weights,
            previous.classes,
            previous.path,
        )
        if self.fast_path:
            convert_modules(teacher.model)
        return teacher

    def build_previous_model(self, previous: Checkpoint) -> nn.Module:
        """Build the model of the ``previous`` checkpoint."""
        return self.build_teacher(previous, previous.classes).model

    def start_training(
        self,
        old_classes: Sequence[str],
        new_classes: Sequence[str],
        previous: Checkpoint | None = None,
        term_states: Mapping[str, dict] | None = None,
        precision: str = 'auto',
    ) -> StudentTeacherPair:
        """Build the teacher and start the terms, once the weights are loaded.

        Args:
            old_classes: The student's first classes.
            new_classes: The student's remaining classes.
            previous: The checkpoint of ``old_classes``, if there is one.
            term_states: The saved state dict of each term, by term name.
            precision: The precision of both networks; terms use float32.
        """
        teacher = None
        if names := [k for k, x in self.terms.items() if x.needs_teacher]:
            if previous is None:
                raise InputError(
                    f'The term {names[0]!r} needs a teacher, but this step '
                    'has no previous model.'
                )
            teacher = self.build_teacher(previous, old_classes)
        pair = self.pair = StudentTeacherPair(
            self.student,
            old_classes,
            new_classes,
            teacher,
            precision,
            self.detector_cfg,
        )
        if self.freeze_backbone and pair.adapter.has_logits:
            pair.trunk = FrozenBackbone(self.student.backbone)
        for name, term in self.terms.items():
            state = (term_states or {}).get(name)
            term.start(pair.adapter, pair.old_classes, pair.new_classes, state)
        return pair

    def finish_training(self) -> None:
        """Free the teacher."""
        self.pair = None

    def loss(
        self, batch_inputs: Tensor, batch_data_samples: SampleList
    ) -> dict[str, Tensor]:
        """Return each term's values, as ``'<term>.<key>'``."""
        if self.pair is None:
            raise RuntimeError('Call `start_training` before `loss`.')
        if self.fast_path:
            layout = torch.channels_last
            batch_inputs = batch_inputs.contiguous(memory_format=layout)
        inputs = self.pair.build_term_inputs(batch_inputs, batch_data_samples)
        return compute_terms(self.terms, inputs._replace(**self.progress))

    def predict(self, *args: Any, **kwargs: Any) -> SampleList:
        return self.student.predict(*args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.student._forward(*args, **kwargs)

    def extract_feat(self, batch_inputs: Tensor) -> Any:
        return self.student.extract_feat(batch_inputs)
