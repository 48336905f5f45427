import pytest
import torch
from helpers import SIDE, build_model, build_model_config, build_samples
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.models import Teacher, build_adapter, expand_class_weights

FAMILIES = ['centernet', 'stock-centernet', 'retinanet']


def compute_outputs(model, images):
    with torch.no_grad():
        return build_adapter(model).forward(
            model.extract_feat(images),
            [s.metainfo for s in build_samples([[]])],
        )


@pytest.mark.parametrize('family', FAMILIES)
def test_expansion_preserves_old_logits_by_class_name(family):
    old, new = (build_model(build_model_config(family), n) for n in (3, 5))
    expand_class_weights(build_adapter(new), 'cxaby', old.state_dict(), 'abc')
    images = torch.randn(1, 3, SIDE, SIDE)
    before, after = compute_outputs(old, images), compute_outputs(new, images)
    for expected, actual in zip(before.logits, after.logits, strict=True):
        assert_close(actual[:, [2, 3, 0]], expected, atol=1e-6, rtol=1e-6)
        assert_close(
            actual[:, [1, 4]].sigmoid(), torch.full_like(actual[:, :2], 0.01)
        )
    assert_close(after.regression, before.regression, atol=0, rtol=0)


@settings(max_examples=10)
@given(
    st.sampled_from(['centernet', 'retinanet', 'yolov2']),
    st.lists(st.permutations('abcdef'), min_size=3, max_size=3),
    st.sets(st.integers(1, 6), min_size=2, max_size=3),
)
def test_repeated_expansion_preserves_the_first_logits(family, orders, sizes):
    images, models = torch.randn(1, 3, SIDE, SIDE), []
    for order, size in zip(orders, sorted(sizes)):
        classes = [name for name in order if name in 'abcdef'[:size]]
        model = build_model(build_model_config(family), size)
        if models:
            old, old_classes = models[-1]
            expand_class_weights(
                build_adapter(model), classes, old.state_dict(), old_classes
            )
        models.append((model, classes))
    first_model, names = models[0]
    indices = [classes.index(name) for name in names]
    assert_close(
        [x[:, indices] for x in compute_outputs(model, images).logits],
        compute_outputs(first_model, images).logits,
        atol=1e-5,
        rtol=1e-5,
    )


def test_retinanet_channels_are_anchor_major():
    old, new = (
        build_model(build_model_config('retinanet'), n) for n in (2, 3)
    )
    expand_class_weights(build_adapter(new), 'abc', old.state_dict(), 'ab')
    bias = old.bbox_head.retina_cls.bias
    assert torch.equal(
        new.bbox_head.retina_cls.bias[[0, 1, 3, 4, 25]], bias[[0, 1, 2, 3, 17]]
    )


@pytest.mark.parametrize(
    'edit, classes, message',
    [
        (
            lambda w: w.pop('backbone.conv1.weight'),
            'ab',
            'missing keys .*conv1',
        ),
        (
            lambda w: w.update(extra=torch.ones(1)),
            'ab',
            "unexpected keys 'extra'",
        ),
        (
            lambda w: w.update({'backbone.bn1.bias': torch.ones(3)}),
            'ab',
            r'\(3,\)',
        ),
        (lambda w: None, 'a', 'heatmap_head.2.weight'),
        (lambda w: None, 'az', "not in this step: 'z'"),
    ],
)
def test_mismatch_raises_without_modifying_the_model(edit, classes, message):
    weights = build_model(build_model_config(), 2).state_dict()
    edit(weights)
    model = build_model(build_model_config(), 3)
    before = {key: x.clone() for key, x in model.state_dict().items()}
    with pytest.raises(InputError, match=message):
        expand_class_weights(build_adapter(model), 'abc', weights, classes)
    assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


@pytest.mark.parametrize('family', FAMILIES)
def test_the_teacher_is_the_previous_model_frozen(family):
    old = build_model(build_model_config(family), 3)
    teacher = Teacher(
        build_model_config(family), 'cab', old.state_dict(), 'abc'
    )
    images = torch.randn(1, 3, SIDE, SIDE)
    assert_close(
        compute_outputs(teacher.model, images).logits[0],
        compute_outputs(old, images).logits[0][:, [2, 0, 1]],
        atol=1e-4,
        rtol=1e-4,
    )
    assert not any(p.requires_grad for p in teacher.model.parameters())
    assert not any(m.training for m in teacher.model.modules())
