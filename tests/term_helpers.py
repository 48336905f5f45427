"""Builders of ``DistillationDetector`` for tests of the loss terms."""

from helpers import build_model_config
from mmdet.registry import MODELS

from mmdet_cl.checkpoints import Checkpoint
from mmdet_cl.config import resolve_method
from mmdet_cl.models import get_adapter_class

PLAIN_TERMS = dict(det=dict(type='DetectionTerm'))


def build_wrapper(family, num_classes, terms=PLAIN_TERMS, **options):
    """Build a detector of ``family`` that has not started training."""
    cfg = build_model_config(family)
    get_adapter_class(cfg).set_num_classes(cfg, num_classes)
    cfg.update(options, detector_type=cfg.type, terms=terms)
    return MODELS.build(dict(cfg, type='DistillationDetector'))


def start_step(
    family, method, old_model, classes='abcd', precision='float32', **options
):
    """Return a detector that adds the last of ``classes`` to ``old_model``."""
    old_classes, new_classes = tuple(classes[:-1]), tuple(classes[-1:])
    weights = old_model.state_dict()
    previous = Checkpoint('previous.pth', '', weights, old_classes, {})
    terms = resolve_method(method).terms
    model = build_wrapper(family, len(classes), terms, **options)
    model.load_previous_weights(previous, classes)
    model.start_training(
        old_classes, new_classes, previous, precision=precision
    )
    return model.train()
