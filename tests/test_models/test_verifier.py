import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from branch_helpers import make_dinov2_weights
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models import DetDataPreprocessor
from mmengine.structures import InstanceData
from torch.testing import assert_close

from mmdet_cl import InputError
from mmdet_cl.checkpoints.pretrained import load_weights
from mmdet_cl.datasets import CenterFit
from mmdet_cl.models import DINOv2Encoder, NearestNeighborVerifier
from mmdet_cl.models.verifiers.calibration import (
    compute_held_out_similarity,
    compute_neighbor_similarity,
    fit_classifier,
    fit_threshold,
)
from mmdet_cl.models.verifiers.crops import (
    crop_boxes,
    restore_rgb,
    scale_to_input,
)

# Every 64th value of the normalised `pooler_output` of transformers 5.27.1.
DINOV2_SMALL = [0.03894, 0.0, 0.0043, 0.03293, 0.07474, 0.03872]


def make_cluster(axis, similarities, first_noise_axis):
    """Return unit vectors whose cosines are products of `similarities`."""
    vectors = torch.zeros(len(similarities), 64)
    for row, similarity in enumerate(similarities):
        vectors[row, axis] = similarity
        vectors[row, first_noise_axis + row] = math.sqrt(1 - similarity**2)
    return vectors


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def add_class(verifier, label, embeddings, **options):
    labels = torch.full((len(embeddings),), label)
    verifier.add_classes(
        embeddings, labels, torch.arange(len(labels)), **options
    )


def compute_confidence(verifier, label, coordinates):
    query = torch.zeros(1, 64)
    for axis, value in coordinates.items():
        query[0, axis] = value
    return float(verifier.compute_confidence(query, torch.tensor([label])))


def test_encoder_matches_transformers():
    encoder = DINOv2Encoder(126)
    encoder.load_pretrained(
        load_weights('hf-hub:facebook/dinov2-small', ''), ''
    )
    patches = torch.tensor(255 * np.random.RandomState(0).rand(1, 3, 9, 9))
    crops = F.interpolate(patches.float(), scale_factor=14)
    assert encoder(crops)[0, ::64].tolist() == pytest.approx(
        DINOV2_SMALL, abs=5e-4
    )


def test_encoder_is_stored_in_float16_without_loss():
    encoder, loaded = DINOv2Encoder(28), DINOv2Encoder(28)
    encoder.load_pretrained(make_dinov2_weights(), '')
    state = encoder.state_dict()
    assert {tensor.dtype for tensor in state.values()} == {torch.float16}
    loaded.load_state_dict(state)
    crops = 255 * torch.rand(2, 3, 28, 28)
    assert torch.equal(loaded(crops), encoder(crops))


def test_encoder_rejects_another_network():
    with pytest.raises(InputError, match='resnet.safetensors is not a DINOv2'):
        DINOv2Encoder().load_pretrained(
            {'conv1.weight': torch.ones(1)}, 'resnet.safetensors'
        )


@pytest.mark.parametrize(
    'options',
    [{}, dict(mean=[120, 110, 100], std=[50, 60, 70], bgr_to_rgb=True)],
)
def test_crop_is_the_rgb_content_of_a_letterboxed_box(options):
    image = np.zeros((40, 100, 3), np.uint8)
    image[8:32, 58:92] = (10, 20, 200)  # BGR
    results = CenterFit(64)(dict(img=image, ori_shape=image.shape[:2]))
    preprocessor = DetDataPreprocessor(**options)
    inputs = preprocessor(
        dict(inputs=[torch.tensor(results['img']).permute(2, 0, 1)])
    )['inputs'][0]
    bboxes = scale_to_input(torch.tensor([[62.0, 12, 88, 28]]), results)
    crop = crop_boxes(restore_rgb(inputs, preprocessor), bboxes, 4)
    expected = torch.tensor([200.0, 20, 10])[:, None, None].expand(1, 3, 4, 4)
    assert_close(crop, expected, atol=1e-3, rtol=0)


def test_neighbor_similarity_skips_nan():
    nan = math.nan
    cosines = torch.tensor(
        [[0.1, 0.9, 0.5, 0.7], [nan, 0.2, nan, 0.4], [nan, nan, nan, nan]]
    )
    assert compute_neighbor_similarity(cosines).tolist() == pytest.approx(
        [0.7, 0.3, -1]
    )
    assert compute_neighbor_similarity(cosines[:, :0]).tolist() == [-1] * 3


def test_held_out_similarity_skips_the_same_image_and_duplicates():
    embeddings = make_cluster(0, [0.9, 0.8, 0.5], 1)[[0, 1, 2, 0]]
    similarity = compute_held_out_similarity(
        embeddings, torch.tensor([0, 0, 1, 2])
    )
    assert similarity[0] == pytest.approx(0.9 * 0.5)


def test_threshold_of_a_diverse_class():
    # The three nearest neighbours of every object have 0.9.
    values = [*np.linspace(0.4, 0.9, 21)[:-1], 0.9, 0.9, 0.9, 0.9]
    similarity = 0.9 * np.array(values)
    tail, lower, median, upper = np.quantile(
        similarity, [0.02, 0.25, 0.5, 0.75]
    )
    deviation = (upper - lower) / 1.349
    assert median - 2.5 * deviation < tail
    assert fit_threshold(
        make_cluster(0, values, 1), torch.arange(24)
    ) == pytest.approx((tail, deviation / 2))


@pytest.mark.parametrize('count, expected', [(1, 0.45), (10, 0.6)])
def test_threshold_of_one_object_and_of_a_tight_class(count, expected):
    embeddings = make_cluster(0, [0.95] * count, 1)
    assert fit_threshold(embeddings, torch.arange(count)) == (expected, 0.04)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 999))
def test_confidence_is_a_fraction(object_count, image_count, seed):
    generator = torch.Generator().manual_seed(seed)
    embeddings = F.normalize(torch.randn(object_count, 4, generator=generator))
    indices = torch.arange(object_count)
    verifier = NearestNeighborVerifier()
    verifier.add_classes(embeddings, indices % 2, indices % image_count)
    confidence = verifier.compute_confidence(embeddings, indices % 2)
    assert ((confidence >= 0) & (confidence <= 1)).all()


def test_confidence_with_and_without_negatives():
    verifier = NearestNeighborVerifier()
    add_class(verifier, 5, make_cluster(0, [0.9] * 8, 10))
    look_alike = {0: 0.7, 1: 0.7}
    assert compute_confidence(verifier, 5, look_alike) == pytest.approx(
        sigmoid((0.63 - 0.6) / 0.04), abs=1e-5
    )
    verifier.add_negatives(torch.eye(64)[1:2], torch.tensor([5]))
    assert compute_confidence(verifier, 5, look_alike) == pytest.approx(
        sigmoid((0.63 - 0.7) / 0.04), abs=1e-5
    )
    assert compute_confidence(verifier, 4, look_alike) == 1


@pytest.mark.parametrize('exclusive', [True, False])
def test_a_later_class_competes_with_earlier_ones(exclusive):
    verifier = NearestNeighborVerifier()
    add_class(verifier, 0, make_cluster(0, [0.95] * 8, 10))
    query = {0: 0.75, 1: 0.65}
    before = compute_confidence(verifier, 0, query)
    add_class(
        verifier, 1, make_cluster(1, [0.95] * 8, 20), exclusive=exclusive
    )
    assert compute_confidence(verifier, 0, query) == before
    assert (compute_confidence(verifier, 1, query) < 0.5) == exclusive


@pytest.mark.parametrize(
    'output_labels, competes',
    [([0, 1], True), ([0, 0], False), ([-1, 0], False)],
)
def test_an_earlier_output_competes_only_as_another_class(
    output_labels, competes
):
    verifier = NearestNeighborVerifier()
    verifier.output_labels = output_labels
    add_class(verifier, 0, make_cluster(0, [0.95] * 8, 10))
    add_class(verifier, 1, make_cluster(1, [0.95] * 8, 20))
    bound = 0.95 * 0.75 if competes else 0.6
    assert compute_confidence(
        verifier, 1, {0: 0.75, 1: 0.65}
    ) == pytest.approx(sigmoid((0.95 * 0.65 - bound) / 0.04), abs=1e-5)


def test_classes_of_one_step_compete_only_if_separable():
    verifier = NearestNeighborVerifier()
    add_class(verifier, 0, make_cluster(2, [0.9] * 8, 50))
    clusters = [(0, 10), (0, 20), (1, 30)]
    embeddings = torch.cat(
        [make_cluster(x, [0.9] * 8, y) for x, y in clusters]
    )
    labels = torch.arange(1, 4).repeat_interleave(8)
    verifier.add_classes(embeddings, labels, torch.arange(24))
    queries = torch.eye(64)[[0, 0, 0, 0]]
    factors = verifier.compare_classes(queries, torch.arange(4))
    assert factors[:3].tolist() == pytest.approx([1, 1, 1], abs=1e-3)
    assert factors[3] < 0.5


def test_classifier_of_uninformative_embeddings_is_zero():
    assert not fit_classifier(torch.eye(64)[:20], torch.arange(20) % 2).any()


def test_only_confident_distinct_boxes_are_embedded():
    verifier = NearestNeighborVerifier()
    verifier.encoder.load_pretrained(make_dinov2_weights(), '')
    add_class(verifier, 1, make_cluster(0, [0.9] * 8, 10))
    crop_counts = []
    verifier.encoder.register_forward_hook(
        lambda module, args, output: crop_counts.append(len(output))
    )
    rows = torch.tensor(
        [
            [0, 0, 20, 20, 0.9, 1],
            [1, 0, 20, 20, 0.5, 1],  # shares the first crop
            [30, 30, 50, 50, 0.2, 1],
            [0, 30, 20, 50, 0.05, 1],  # too weak
            [30, 0, 50, 20, 0.9, 0],  # of a class that is not stored
        ]
    )
    instances = InstanceData(
        bboxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].long()
    )
    scores, confidence = verifier(255 * torch.rand(3, 64, 64), instances)
    assert crop_counts == [2]
    assert confidence[0] == confidence[1] != confidence[2]
    assert confidence[3:].tolist() == pytest.approx([0.1, 1])
    assert len(verifier(torch.zeros(3, 64, 64), instances[:0])[0]) == 0
    assert_close(scores, rows[:, 4] * confidence)
