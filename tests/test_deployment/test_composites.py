"""`export` of a frozen detector with branches and a verifier."""

import onnx
import pytest
import torch
from branch_helpers import make_dinov2_weights
from export_helpers import (
    assert_file_matches,
    build_config,
    randomize_weights,
    run_file,
    save_detector,
    write_images,
)
from mmdet.registry import MODELS

from mmdet_cl.apis.onnx_export import export
from mmdet_cl.deployment.sample_images import generate_image
from mmdet_cl.utils.errors import InputWarning

# The last branch repeats the frozen detector's label 0, and an output of that
# detector is dropped.
LABEL_MAPS = dict(
    base_labels=[0, -1, 1],
    branches=[
        dict(num_classes=2, labels=[2, 3]),
        dict(num_classes=2, labels=[4, 0]),
    ],
)


def save_composite(directory, head_name, has_verifier=True):
    torch.manual_seed(0)
    cfg = build_config(head_name)
    cfg.model.update(
        LABEL_MAPS,
        type='FrozenBranchDetector',
        detector_type=cfg.model.type,
        num_base_classes=3,
    )
    if has_verifier:
        cfg.model.verifier = dict(
            type='NearestNeighborVerifier',
            encoder=dict(crop_size=28),
            max_crops=40,  # more than one batch
        )
    model = MODELS.build(cfg.model).eval()
    model.branches[0].share('neck')
    randomize_weights(model)
    if has_verifier:
        verifier = model.verifier
        verifier.precision = 'float32'
        verifier.encoder.load_pretrained(make_dinov2_weights(), '')
        image = torch.tensor(generate_image(99, 99)).permute(2, 0, 1)
        corners = 60 * torch.rand(26, 2)
        embeddings = verifier.embed_boxes(
            image, torch.cat([corners, corners + 30], dim=1)
        )
        indices = torch.arange(12)
        verifier.add_classes(embeddings[:12], 3 + indices % 2, indices)
        verifier.add_classes(embeddings[12:24], 5 + indices % 2, indices)
        verifier.add_negatives(embeddings[24:], torch.tensor([3, 6]))
    return save_detector(directory, cfg, model, 'abcde')


@pytest.mark.parametrize(
    'head_name, has_verifier',
    [
        ('GFLHead', True),
        pytest.param('GFLHead', False, marks=pytest.mark.slow),
        pytest.param('RetinaHead', True, marks=pytest.mark.slow),
    ],
)
def test_file_matches_ordinary_inference(head_name, has_verifier, tmp_path):
    arguments = save_composite(tmp_path, head_name, has_verifier)
    result = export(*arguments)
    assert bool(result['check']['crop_count']) == has_verifier
    labels = assert_file_matches(
        result['file'], *arguments, write_images(tmp_path)
    )
    assert labels >= {0, 2, 3, 4}  # every detector contributes


@pytest.mark.slow
def test_letterboxed_crops(tmp_path):
    result = export(*save_composite(tmp_path, 'ContinualCenterNetHead'))
    assert result['check']['crop_count'] > 0


def test_without_detections(tmp_path):
    arguments = save_composite(tmp_path, 'YOLOv2Head')
    with pytest.warns(InputWarning, match='detects nothing'):
        result = export(
            *arguments, cfg_options={'model.test_cfg.score_thr': 1.0}
        )
    outputs = run_file(onnx.load(result['file']), generate_image(50, 60))
    assert [x.shape for x in outputs] == [(0, 4), (0,), (0,)]


def test_warns_of_an_unchecked_verifier(tmp_path):
    arguments = save_composite(tmp_path, 'YOLOv2Head')
    with pytest.warns(InputWarning, match='verifier was not checked'):
        export(*arguments, cfg_options={'model.verifier.min_score': 1.0})
