import copy

import pytest
import torch
from helpers import SIDE, build_model, build_model_config, build_samples
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.models import (
    ReservedShared2FCBBoxHead,
    build_adapter,
    expand_class_weights,
)

CONFIG = build_model_config('faster-rcnn')
ROI_FEATURES = torch.randn(6, 32, 7, 7)


def build_config(capacity):
    cfg = copy.deepcopy(CONFIG)
    cfg.roi_head.bbox_head.update(
        type='ReservedShared2FCBBoxHead', capacity=capacity
    )
    return cfg


def expand_model(old, old_classes, classes, capacity, **kwargs):
    new = build_model(build_config(capacity), len(classes))
    num_reserved = expand_class_weights(
        build_adapter(new), classes, old.state_dict(), old_classes, **kwargs
    )
    return new, num_reserved


def forward_head(model):
    logits, deltas = model.roi_head.bbox_head(ROI_FEATURES)
    return logits, deltas.unflatten(1, (-1, 4))


def test_activating_reserved_nodes_changes_no_weight():
    first = model = build_model(build_config(6), 2)
    for old, classes in (('ab', 'abc'), ('abc', 'abcde'), ('abcde', 'abcdef')):
        model, num_reserved = expand_model(model, old, classes, 6)
        assert num_reserved == 6 - len(old)
        assert model.roi_head.bbox_head.num_active == len(classes)
        assert_close(
            dict(model.named_parameters()),
            dict(first.named_parameters()),
            atol=0,
            rtol=0,
        )
        assert_close(forward_head(model), forward_head(first), atol=0, rtol=0)
    # With no reserved nodes left, it is a stock checkpoint.
    build_model(CONFIG, 6).load_state_dict(model.state_dict())


@settings(max_examples=10)
@given(st.permutations('abcde'), st.integers(2, 6), st.integers(5, 7))
def test_old_classes_and_background_keep_their_rows(
    classes, old_capacity, capacity
):
    old = build_model(build_config(old_capacity), 2)
    new, num_reserved = expand_model(old, 'ab', classes, capacity)
    assert num_reserved == old_capacity - 2
    free_rows = [
        i for i in range(capacity) if classes[i : i + 1] not in (['a'], ['b'])
    ]
    copied_rows = [
        classes.index('a'),
        classes.index('b'),
        *free_rows[:num_reserved],
    ]
    (logits, deltas), (old_logits, old_deltas) = (
        forward_head(new),
        forward_head(old),
    )
    assert_close(logits[:, copied_rows], old_logits[:, : len(copied_rows)])
    assert_close(logits[:, -1], old_logits[:, -1])
    assert_close(deltas[:, copied_rows], old_deltas[:, : len(copied_rows)])
    odds = (logits[:, free_rows[num_reserved:]] - logits[:, -1:]).exp()
    assert_close(odds, torch.full_like(odds, 1 / 99))


def test_expansion_from_stock_checkpoint():
    old = build_model(CONFIG, 2)
    new, num_reserved = expand_model(old, 'ab', 'abc', 5)
    assert num_reserved == 0
    assert_close(forward_head(new)[0][:, [0, 1, 5]], forward_head(old)[0])


def test_unnamed_rows_of_stock_checkpoint_are_rejected():
    with pytest.raises(InputError, match='for 2 class names'):
        expand_model(build_model(CONFIG, 4), 'ab', 'abc', 4)


def test_fresh_reinitialises_only_output_layers():
    old = build_model(CONFIG, 2)
    new, _ = expand_model(old, 'ab', 'abc', None, fresh=True)
    is_equal = {
        key: torch.equal(new.state_dict()[key][:2], tensor[:2])
        for key, tensor in old.named_parameters()
    }
    assert {key.split('.')[2] for key in is_equal if not is_equal[key]} == {
        'fc_cls',
        'fc_reg',
    }


@pytest.mark.parametrize('capacity', [2, 0, 3.5, '20'])
def test_invalid_capacity_is_rejected(capacity):
    with pytest.raises(InputError, match='but 3 classes are in use'):
        ReservedShared2FCBBoxHead(3, capacity)


def test_reserved_nodes_are_in_softmax_but_not_in_detections():
    head = ReservedShared2FCBBoxHead(2, 4, in_channels=1, fc_out_channels=1)
    rois = torch.tensor([[0.0, 0, 0, 10, 10], [0, 20, 20, 30, 30]])
    odds = torch.tensor([[1.0, 2, 10, 5, 2], [3, 1, 5, 10, 1]])
    cfg = ConfigDict(
        score_thr=0, nms=dict(type='nms', iou_threshold=0.5), max_per_img=2
    )
    result, empty_result = head.predict_by_feat(
        [rois, rois[:0]],
        [odds.log(), odds[:0]],
        [torch.zeros(2, 16), torch.zeros(0, 16)],
        [dict(img_shape=(40, 40))] * 2,
        cfg,
    )
    assert result.labels.tolist() == [0, 1]
    assert result.scores.tolist() == pytest.approx([3 / 20, 2 / 20])
    assert_close(result.bboxes, rois[[1, 0], 1:])
    assert len(empty_result) == 0


def test_training_suppresses_reserved_nodes():
    model = build_model(build_config(4), 2)
    model.train()
    losses = model.loss(
        torch.randn(1, 3, SIDE, SIDE), build_samples([[(8, 8, 40, 48, 1)]])
    )
    losses['loss_cls'].backward()
    gradient = model.roi_head.bbox_head.fc_cls.bias.grad
    assert (gradient[2:4] > 0).all() and gradient[4] < 0


@pytest.mark.parametrize('classes, capacity', [(None, None), (3, 3), (4, 5)])
def test_active_rows_are_loaded_from_checkpoint(classes, capacity):
    source = build_model(build_config(5), 3)
    cfg = build_config(capacity)
    cfg.roi_head.bbox_head.num_classes = classes
    model = MODELS.build(cfg)
    model.load_state_dict(source.state_dict())
    assert model.roi_head.bbox_head.num_active == 3
    assert_close(forward_head(model), forward_head(source))
    with pytest.raises(InputError, match='uses 3 of 5 nodes'):
        model.loss(torch.randn(1, 3, SIDE, SIDE), build_samples([[]]))
