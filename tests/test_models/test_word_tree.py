"""Hierarchical softmax, and weight expansion of heads with a class tree."""

import pytest
import torch
from helpers import SIDE, build_box_batch, build_model_config, build_samples
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.models import (
    DetectionTerm,
    GTPrimeAssigner,
    StudentTeacherPair,
    TreeSoftmax,
    expand_class_weights,
)
from mmdet_cl.models.teacher import Teacher, build_adapted_model
from mmdet_cl.models.terms.synthesis import encode_batch
from mmdet_cl.utils.errors import InputWarning

TREE = dict(animal=['cat', 'dog'], vehicle=['bus'])
OLD_CLASSES = ['dog', 'bus', 'cat']


@st.composite
def draw_forest(draw):
    """Draw the parent indices of up to 14 nodes, in arbitrary order."""
    order = draw(st.permutations(range(draw(st.integers(1, 14)))))
    parents = {
        node: draw(st.sampled_from([-1, *order[:i], *order[:i][-1:]]))
        for i, node in enumerate(order)
    }
    return [parents[node] for node in range(len(order))]


def compute_probability(logits, parents, node):
    if node < 0:
        return 1
    siblings = [
        i for i, parent in enumerate(parents) if parent == parents[node]
    ]
    conditional = logits[siblings].softmax(0)[siblings.index(node)]
    return conditional * compute_probability(logits, parents, parents[node])


@given(draw_forest(), st.sampled_from([1, 100]))
def test_probabilities_and_gradients_match_the_recursion(parents, scale):
    logits = (scale * torch.randn(2, len(parents))).double().requires_grad_()
    actual = TreeSoftmax(parents)(logits)
    expected = torch.stack(
        [
            compute_probability(row, parents, node)
            for row in logits
            for node in range(len(parents))
        ]
    ).view(2, -1)
    assert_close(actual.exp(), expected)
    if scale == 1:
        assert_close(
            *(
                torch.autograd.grad(x[0, -1], logits)
                for x in (actual, expected.log())
            )
        )


@given(draw_forest(), st.floats(0.05, 0.95))
def test_descent_matches_a_reference_loop(parents, threshold):
    logits = torch.randn(3, len(parents))
    for row, actual in zip(
        logits, TreeSoftmax(parents).predict_nodes(logits, threshold)
    ):
        node = -1
        while children := [
            i for i, parent in enumerate(parents) if parent == node
        ]:
            best = max(children, key=row.__getitem__)
            if (
                node >= 0
                and compute_probability(row, parents, best) <= threshold
            ):
                break
            node = best
        assert actual == node


def test_gradient_is_limited_to_sibling_groups_on_the_path():
    # animal, vehicle; cat, dog; bus, car; terrier, poodle
    logits = torch.zeros(1, 8, requires_grad=True)
    TreeSoftmax([-1, -1, 0, 0, 1, 1, 3, 3])(logits)[0, 3].backward()
    assert logits.grad[0].tolist() == [0.5, -0.5, -0.5, 0.5, 0, 0, 0, 0]


def build_tree_adapter(classes, **tree):
    cfg = build_model_config('yolov2')
    cfg.bbox_head.tree = tree or None
    adapter = build_adapted_model(cfg, classes)
    adapter.model.eval()
    return adapter


@torch.no_grad()
def compute_scores(adapter, images):
    metas = [sample.metainfo for sample in build_samples([[]])]
    outputs = adapter.forward(adapter.model.extract_feat(images), metas)
    return adapter.get_scores(outputs)[0]


def test_new_leaves_keep_their_parents_detections():
    old = build_tree_adapter(OLD_CLASSES, children=TREE)
    old.head.conv_cls.bias.data.normal_()
    classes = [*OLD_CLASSES, 'terrier', 'poodle']
    new = build_tree_adapter(
        classes, children=dict(TREE, dog=['poodle', 'terrier'])
    )
    expand_class_weights(new, classes, old.model.state_dict(), OLD_CLASSES)
    images = torch.randn(1, 3, SIDE, SIDE)
    before, after = compute_scores(old, images), compute_scores(new, images)
    assert before.std() > 0.01
    assert_close(after[:, :3], before)
    assert_close(after[:, 3:].sum(dim=1), before[:, 0])


def test_a_new_branch_starts_low_and_an_inner_node_may_become_a_class():
    old = build_tree_adapter(OLD_CLASSES, children=TREE)
    classes = [*OLD_CLASSES, 'fern', 'animal']
    new = build_tree_adapter(classes, children=dict(plant=['fern'], **TREE))
    expand_class_weights(new, classes, old.model.state_dict(), OLD_CLASSES)
    images = torch.randn(1, 3, SIDE, SIDE)
    before, after = compute_scores(old, images), compute_scores(new, images)
    assert_close(after[:, :3], before, rtol=0.01, atol=0)
    assert after[:, 3].max() < 0.005
    assert_close(after[:, 4], after[:, 0] + after[:, 2])


def test_disjoint_classes_exclude_ancestors_and_descendants():
    classes = [*OLD_CLASSES, 'terrier', 'poodle', 'car', 'animal']
    tree = dict(TREE, dog=['poodle', 'terrier'], vehicle=['bus', 'car'])
    assert build_tree_adapter(
        classes, children=tree
    ).get_disjoint_class_indices(3) == [5]


def test_gt_prime_trains_the_deepest_label_of_a_predictor():
    classes = ['dog', 'terrier', 'poodle']
    adapter = build_tree_adapter(classes, children=dict(dog=classes[1:]))
    head = adapter.head
    for conv in (head.conv_cls, head.conv_reg, head.conv_obj):
        conv.weight.data.zero_()
    head.conv_cls.bias.data = torch.tensor([0.0, 0, 1]).repeat(3)
    head.conv_obj.bias.data = torch.tensor([9.0, -9, -9])
    feats = adapter.model.extract_feat(torch.zeros(1, 3, SIDE, SIDE))
    outputs = adapter.forward(feats, [x.metainfo for x in build_samples([[]])])
    empty = build_box_batch([[]])
    boxes = GTPrimeAssigner().assign(adapter, outputs, empty).boxes
    assert set(boxes.labels[boxes.valid].tolist()) == {0, 1, 2}
    # Each of the four cells learns "poodle", which has e / (1 + e).
    loss = adapter.loss(outputs, boxes, empty)['loss_cls']
    assert loss.item() == pytest.approx(4 * 0.313262, rel=1e-4)


def test_image_without_boxes_gets_a_center_box_for_synthesis():
    cfg = build_model_config('yolov2')
    weights = build_adapted_model(cfg, OLD_CLASSES).model.state_dict()
    batch = build_samples([[(8, 8, 40, 48, 0)], []])
    batch[1].set_metainfo(dict(image_labels=[1], img_shape=(40, 60)))
    teacher = Teacher(cfg, OLD_CLASSES, weights, OLD_CLASSES)
    images = torch.zeros(2, 3, SIDE, SIDE)
    boxes = encode_batch(teacher, images, batch, 'float32').boxes
    assert boxes.images.tolist() == [0, 1]
    assert boxes.bboxes[1].tolist() == pytest.approx([9, 6, 51, 34])


def test_weights_of_a_different_tree_are_rejected():
    weights = build_tree_adapter(OLD_CLASSES, children=TREE).model.state_dict()
    moved = build_tree_adapter(
        OLD_CLASSES, children=dict(animal=['cat'], vehicle=['bus', 'dog'])
    )
    with pytest.raises(InputError, match='1 nodes that are missing'):
        expand_class_weights(moved, OLD_CLASSES, weights, OLD_CLASSES)
    with pytest.raises(InputError, match='trained with another tree'):
        moved.model.load_state_dict(weights)
    with pytest.raises(InputError, match='only one has a tree'):
        expand_class_weights(
            build_tree_adapter(OLD_CLASSES), OLD_CLASSES, weights, OLD_CLASSES
        )


def test_single_child_of_a_class_warns():
    with pytest.warns(InputWarning, match="'terrier' is the only .* of 'dog'"):
        build_tree_adapter(
            [*OLD_CLASSES, 'terrier'], children=dict(TREE, dog=['terrier'])
        )


def test_loss_decreases_with_the_yolo9000_tree(real_data):
    adapter = build_tree_adapter(
        ['dog', 'Norfolk terrier', 'car'],
        file=str(real_data / 'darknet/9k.tree'),
        names=str(real_data / 'darknet/9k.names'),
        nodes=dict(dog='n02084071', car='n02958343'),
        prune=False,
    )
    head, model = adapter.head, adapter.model
    assert head.conv_cls.out_channels == 3 * 9418
    assert head.softmax.num_groups == 1846
    batch = build_samples([[(8, 8, 40, 48, 0), (30, 2, 60, 20, 2)], []])
    batch[1].set_metainfo(dict(image_labels=[1]))
    pair = StudentTeacherPair(model, '', 'abc', precision='float32')
    optimizer = torch.optim.SGD(head.conv_cls.parameters(), 0.3)
    images, losses = torch.randn(2, 3, SIDE, SIDE), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(
            DetectionTerm()(pair.build_term_inputs(images, batch))['loss_cls']
        )
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[1] < losses[0]
