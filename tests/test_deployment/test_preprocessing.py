"""The traceable preprocessing, against OpenCV through the real transforms."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmdet.models import DetDataPreprocessor
from mmdet.registry import TRANSFORMS
from mmengine.dataset import Compose, pseudo_collate

from mmdet_cl.deployment.preprocessing import Preprocessor
from mmdet_cl.utils.errors import InputError

KEYS = ('ori_shape', 'img_shape', 'scale_factor', 'border')
FIT = dict(type='Resize', scale=(96, 64), keep_ratio=True)
CENTER_PAD = dict(
    type='RandomCenterCropPad',
    ratios=None,
    border=None,
    mean=[10, 20, 30],
    std=[1, 1, 1],
    to_rgb=False,
    test_mode=True,
    test_pad_mode=['logical_or', 31],
    test_pad_add_pix=1,
)
# Whether the image is loaded as float32, the transforms, and the tolerance in
# grey levels.
PIPELINES = {
    'keep-ratio': (False, [FIT], 1),
    'stretch': (False, [dict(type='Resize', scale=(70, 50))], 1),
    'float': (True, [FIT], 0.02),
    'square': (
        False,
        [FIT, dict(type='Pad', pad_to_square=True, pad_val=114)],
        1,
    ),
    'size': (
        False,
        [FIT, dict(type='Pad', size=(128, 96), pad_val=dict(img=(1, 2, 3)))],
        1,
    ),
    'divisor': (False, [dict(type='Pad', size_divisor=20)], 0),
    'center-pad': (True, [CENTER_PAD], 0),
    'center-fit': (False, [dict(type='CenterFit', size=64, pad_val=128)], 1),
}


def build_pipeline(steps, to_float32=False):
    load = dict(type='LoadImageFromNDArray', to_float32=to_float32)
    pack = dict(type='PackDetInputs', meta_keys=KEYS)
    return Compose([TRANSFORMS.build(x) for x in (load, *steps, pack)])


@pytest.mark.parametrize('name', PIPELINES)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(4, 200), st.integers(4, 200), st.booleans())
def test_matches_pipeline(name, height, width, to_rgb):
    to_float32, steps, tolerance = PIPELINES[name]
    pipeline = build_pipeline(steps, to_float32)
    data_preprocessor = DetDataPreprocessor(
        [1, 2, 3], [2, 2, 2], 32, pad_value=5, bgr_to_rgb=to_rgb
    )
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), 'u1')
    expected = data_preprocessor(
        pseudo_collate([pipeline(dict(img=image[..., ::-1].copy()))])
    )
    preprocessor = Preprocessor(pipeline.transforms, data_preprocessor)
    inputs, meta = preprocessor(torch.from_numpy(image))
    errors = 2 * (inputs - expected['inputs']).abs()
    assert errors.max() <= tolerance
    assert errors.mean() <= 0.02  # a float resize of uint8 would give 0.1
    for key, value in expected['data_samples'][0].metainfo.items():
        actual = [float(x) for x in meta[key]]
        assert actual == pytest.approx(list(value), abs=1e-5), key


@pytest.mark.parametrize(
    'step, message',
    [
        (dict(type='RandomFlip', prob=1.0), 'has RandomFlip'),
        (dict(FIT, backend='pillow'), "Resize has backend='pillow'"),
    ],
)
def test_refuses_other_transforms(step, message):
    with pytest.raises(InputError, match=message):
        Preprocessor(build_pipeline([step]).transforms, DetDataPreprocessor())
