"""The detector that a config describes, without its training wrapper."""

import copy
from collections.abc import Mapping

from ...checkpoints import Checkpoint
from ...models.detector_config import set_num_classes
from ...utils.config_dicts import get_type_name, iterate_dicts
from ...utils.errors import InputError

# Heads whose loss takes a teacher's outputs, and their parents, which have the
# same weights and predictions.
_STUDENT_HEADS = {'LDHead': 'GFLHead', 'LADHead': 'PAAHead'}


def unwrap_detector(cfg: dict, previous: Checkpoint) -> Checkpoint:
    """Reduce ``cfg`` in place to the detector that it predicts with.

    The teacher of LD or LAD lacks the new classes. A semi-supervised wrapper
    needs unlabelled images.

    Returns:
        ``previous``, or a copy with only that detector's weights.
    """
    model = cfg['model']
    head = model.get('bbox_head')
    if isinstance(head, dict) and get_type_name(head) in _STUDENT_HEADS:
        head['type'] = _STUDENT_HEADS[get_type_name(head)]
        head.pop('loss_ld', None)
        cfg['model'] = {k: x for k, x in model.items() if 'teacher' not in k}
        cfg['model']['type'] = 'SingleStageDetector'
    if 'semi_train_cfg' not in model:
        return previous
    cfg['model'] = model['detector']
    cfg['custom_hooks'] = [
        hook
        for hook in cfg.get('custom_hooks') or ()
        if get_type_name(hook) != 'MeanTeacherHook'
    ]
    for part in iterate_dicts(cfg['train_dataloader']):
        if 'pipeline' in part:
            part['pipeline'] = [
                step.get('sup', step) for step in part['pipeline']
            ]
    role = (model.get('semi_test_cfg') or {}).get('predict_on', 'teacher')
    weights = {
        key.removeprefix(f'{role}.'): tensor
        for key, tensor in previous.weights.items()
        if key.startswith(f'{role}.')
    }
    return previous._replace(weights=weights) if weights else previous


def check_detector(model_cfg: Mapping) -> None:
    """Raise unless ``model_cfg`` maps an image to objects of fixed classes."""
    has_rpn, has_roi_head = map(model_cfg.get, ('rpn_head', 'roi_head'))
    if 'tracker' in model_cfg or 'track_head' in model_cfg:
        cause = 'it tracks objects in videos. Use the config of its detector'
    elif 'language_model' in model_cfg:
        cause = 'its classes come from a text prompt, not from its weights'
    elif 'backbone' not in model_cfg:
        cause = 'it has no `backbone`, and is not built from MMDetection parts'
    elif has_rpn and not has_roi_head:
        cause = 'it predicts proposals without classes'
    elif has_roi_head and not has_rpn:
        cause = 'it has no `rpn_head`, so it needs proposals from a file'
    else:
        set_num_classes(copy.deepcopy(dict(model_cfg)), 1)  # it may raise
        return
    raise InputError(f'{get_type_name(model_cfg)} is not supported: {cause}.')


def check_class_count(model_cfg: Mapping, count: int) -> None:
    """Raise if a head of ``model_cfg`` cannot learn ``count`` classes."""
    types = map(get_type_name, iterate_dicts(model_cfg.get('roi_head')))
    if count > 1 and 'MultiInstanceBBoxHead' in types:
        raise InputError(
            f'MultiInstanceBBoxHead predicts one class, but needs {count} '
            'here. Add one class at a time, with the method branch and '
            '--classes.'
        )
