"""The per-class tensors of any detector, inferred from their shapes."""

import copy
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from mmcv.ops import MaskedConv2d
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...utils.config_dicts import get_type_name, iterate_dicts
from ...utils.errors import InputError
from ..detector_config import build_detector, set_num_classes
from .base import NEW_CLASS_BIAS, ClassRows

# Per-class layers that do not decide whether an object is detected.
_MASK_KEY = re.compile(r'(?!.*cls).*(mask|segm)')
# More extra rows than a background or an objectness pair hold a box, as in
# YOLO, and precede the classes.
_MAX_TRAILING_ROWS = 2
_PROBE_SIDE, _PROBE_PROPOSALS = 256, 32
_shape_cache: dict[str, dict[str, torch.Size]] = {}


def _get_shapes(model_cfg: dict, num_classes: int) -> dict[str, torch.Size]:
    model_cfg = copy.deepcopy(model_cfg)
    set_num_classes(model_cfg, num_classes)
    if (key := repr(model_cfg)) not in _shape_cache:
        weights = build_detector(model_cfg, num_classes).state_dict()
        _shape_cache[key] = {name: x.shape for name, x in weights.items()}
    return _shape_cache[key]


def infer_class_rows(
    model: nn.Module, model_cfg: dict
) -> dict[str, ClassRows]:
    """Return the layout of each tensor whose shape depends on the classes.

    It is inferred from ``model_cfg`` with two and three classes, and must also
    explain the shapes in ``model``, which has any number.
    """
    two, three = (_get_shapes(model_cfg, count) for count in (2, 3))
    weights, layouts = model.state_dict(), {}
    refusal = f'{get_type_name(model_cfg)} cannot get more classes:'
    for key in sorted(two.keys() ^ three.keys()):
        raise InputError(f'{refusal} {key!r} exists only for some counts.')
    for key in [key for key in two if two[key] != three[key]]:
        per_class = three[key][0] - two[key][0]
        extra = two[key][0] - 2 * per_class
        if (
            two[key][1:] != three[key][1:]
            or not per_class > 0 <= extra
            or extra % per_class
            or len(weights[key]) % per_class
        ):
            raise InputError(
                f'{refusal} {key!r} has no rows by class. Its shape is '
                f'{tuple(two[key])} for 2 classes and {tuple(three[key])} '
                'for 3. Use the method branch.'
            )
        layouts[key] = _choose_layout(
            model, key, per_class, extra // per_class
        )
    if not layouts:
        raise InputError(f'{refusal} no tensor depends on `num_classes`.')
    return layouts


def _choose_layout(
    model: nn.Module, key: str, per_class: int, extra: int
) -> ClassRows:
    """Lay out ``key``, of ``per_class * (classes + extra)`` rows."""
    path = key.split('.')
    parents = [
        model.get_submodule('.'.join(path[:i])) for i in range(len(path))
    ]
    # A convolution repeats the classes for each anchor. A linear layer has a
    # vector for each class, such as four box deltas.
    if isinstance(parents[-1], nn.Conv2d) or extra:
        rows = ClassRows(0, groups=per_class)
    else:
        rows = ClassRows(0, width=per_class)
    if extra > _MAX_TRAILING_ROWS:
        rows = rows._replace(leading=extra)
    else:
        rows = rows._replace(trailing=extra)
    if (
        not isinstance(parents[-1], nn.Conv2d | nn.Linear)
        or rows.width > 1
        or _MASK_KEY.match(key)
    ):
        return rows._replace(from_mean=True)

    rows = rows._replace(fill=NEW_CLASS_BIAS if path[-1] == 'bias' else 0)
    if rows.trailing > 1:  # Seesaw: a softmax of classes, then objectness
        return rows._replace(from_mean=True)
    losses = [x.loss_cls for x in parents if hasattr(x, 'loss_cls')]
    if rows.trailing and not (
        losses and getattr(losses[-1], 'use_sigmoid', False)
    ):
        return rows._replace(trailing=0, background=True)
    return rows


def predict_unscaled(
    model: Any, images: Tensor, metas: list[dict]
) -> list[InstanceData]:
    """Return the detections in (B, 3, H, W) ``images``, in input pixels."""
    # Not `rescale=False`, which several mask heads ignore.
    samples = [
        DetDataSample(
            metainfo=dict(
                meta,
                ori_shape=meta['img_shape'][:2],
                scale_factor=(1.0, 1.0),
                border=(0, 0, 0, 0),
            )
        )
        for meta in metas
    ]
    if any(isinstance(x, MaskedConv2d) for x in model.modules()):
        pairs = zip(images.split(1), samples)  # it takes one image at a time
        return [model.predict(x, [y])[0].pred_instances for x, y in pairs]
    return [x.pred_instances for x in model.predict(images, samples)]


@torch.no_grad()
def verify_class_rows(
    model: nn.Module, model_cfg: dict, layouts: Mapping[str, ClassRows]
) -> None:
    """Raise unless rotating the rows of ``layouts`` only rotates the labels.

    A copy of ``model`` predicts on noise, with random biases so that no two
    rows are alike.
    """
    if all(rows.count_rows(1) == 1 for rows in layouts.values()):
        return  # one row for each class has no other layout
    probe = copy.deepcopy(model).eval()
    rpn_cfg = getattr(getattr(probe, 'rpn_head', None), 'test_cfg', None)
    if rpn_cfg:
        rpn_cfg['max_per_img'] = _PROBE_PROPOSALS
    sides = [part.get('input_size') for part in iterate_dicts(model_cfg)]
    side = max([_PROBE_SIDE, *(x for x in sides if isinstance(x, int))])
    weights = model.state_dict()
    # A wrong layout can pass once by chance, and a right one can fail once
    # where rounding reorders two scores.
    attempts = (
        _probe_rotation(probe, weights, layouts, side, x) for x in range(3)
    )
    if not any(count == 2 for count in accumulate(attempts)):
        raise InputError(
            f'{get_type_name(model_cfg)} cannot get more classes: the rows of '
            'its class layers are in an unknown order. Use the method branch, '
            'or register a HeadAdapter.'
        )


def _probe_rotation(
    probe: nn.Module,
    weights: Mapping[str, Tensor],
    layouts: Mapping[str, ClassRows],
    side: int,
    seed: int,
) -> bool:
    generator = torch.Generator().manual_seed(seed)
    original, rotated = {}, {}
    for key, rows in layouts.items():
        tensor = 0.1 * weights[key]
        if key.endswith('bias'):
            tensor = torch.randn(tensor.shape, generator=generator).to(tensor)
            if not rows.from_mean:  # above the score threshold in a softmax
                tensor *= 2
        original[key], rotated[key] = tensor, tensor.clone()
        by_class = rows.view_by_class(tensor)
        rows.view_by_class(rotated[key]).copy_(by_class.roll(1, dims=1))
    image = torch.randn(1, 3, side, side, generator=generator).to(tensor)
    meta = dict.fromkeys(
        ('img_shape', 'pad_shape', 'batch_input_shape'), (side, side)
    )
    results = []
    for class_weights in (original, rotated):
        probe.load_state_dict({**weights, **class_weights})
        results += predict_unscaled(probe, image, [meta])
    before, after = results
    if not len(before):
        return not len(after)
    labels = (before.labels + 1) % by_class.size(1)
    # Tied detections have no defined order, so any of the best may match.
    is_best = before.scores.isclose(before.scores.max(), rtol=1e-5)
    best, labels = before[is_best], labels[is_best]
    errors = (best.bboxes[:, None] - after.bboxes).abs().amax(dim=2)
    matches = best.scores[:, None].isclose(after.scores, rtol=1e-3)
    matches &= (labels[:, None] == after.labels) & (errors < 0.5)
    return bool(matches.any())
