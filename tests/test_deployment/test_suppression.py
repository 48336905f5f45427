"""The traceable NMS, against mmcv's."""

import mmcv.ops
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine import ConfigDict

from mmdet_cl.deployment import suppression
from mmdet_cl.utils.errors import InputError


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(1, 30),
    st.sampled_from(['naive', 'linear', 'gaussian']),
    st.sampled_from([0, 1]),
)
def test_matches_mmcv(box_count, method, offset):
    generator = torch.Generator().manual_seed(box_count)
    values = torch.rand(box_count, 5, generator=generator)
    boxes = torch.cat([10 * values[:, :2], 11 + 10 * values[:, 2:4]], dim=1)
    scores = 0.1 + 0.9 * values[:, 4]
    options = dict(iou_threshold=0.4, offset=offset)
    torch.testing.assert_close(
        suppression.apply_nms(boxes, scores, max_num=5, **options),
        mmcv.ops.nms(boxes, scores, max_num=5, **options),
    )
    options.update(method=method, min_score=0.05)
    torch.testing.assert_close(
        suppression.apply_soft_nms(boxes, scores, 12, **options),
        [x[:12] for x in mmcv.ops.soft_nms(boxes, scores, **options)],
    )


@pytest.mark.parametrize(
    'nms, message',
    [
        (dict(type='nms_match'), 'nms_match'),
        (dict(iou_threshold=0.5, score_threshold=0.1), 'score_threshold'),
        (dict(type='soft_nms'), 'max_per_img must be in'),
    ],
)
def test_refuses_other_options(nms, message):
    with pytest.raises(InputError, match=message):
        suppression.convert_test_cfg(ConfigDict(nms=nms))
