"""The checks that `add` runs before it downloads or writes anything."""

import json
import random
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import MMDET, build_instances
from mmdet.models import GFL
from zoo_helpers import (
    narrow_network,
    shrink_inputs,
    write_random_model,
    write_shapes,
)

from mmdet_cl import InputError
from mmdet_cl.checkpoints import read_checkpoint, write_checkpoint
from mmdet_cl.config import load_config
from mmdet_cl.engine import plan_addition
from mmdet_cl.engine.addition import branch_plan
from mmdet_cl.engine.addition.class_order import check_class_order
from mmdet_cl.utils.errors import InputWarning

OLD = ['disc', 'square']


def build_add_config(directory, method, name='gfl/gfl_r50_fpn_1x_coco.py'):
    cfg = load_config(MMDET / 'configs' / name)
    cfg.model.bbox_head.num_classes = len(OLD)
    shrink_inputs(cfg)
    narrow_network(cfg)
    checkpoint = directory / 'old.pth'
    write_checkpoint(
        checkpoint, write_random_model(cfg, checkpoint).state_dict(), OLD
    )
    data = write_shapes(directory / 'data', [*OLD, 'triangle'], 15)
    cfg.work_dir = str(directory / 'out')
    cfg.continual = dict(
        add=dict(checkpoint=str(checkpoint), data=str(data)), method=method
    )
    return cfg


def assert_refused(cfg, message, directory, monkeypatch):
    monkeypatch.setattr(branch_plan, 'load_encoder', load_encoder := Mock())
    with pytest.raises(InputError, match=message):
        plan_addition(cfg)
    load_encoder.assert_not_called()
    assert not (directory / 'out').exists()


@pytest.mark.parametrize('method', ['branch', 'finetune'])
def test_missing_border_is_named(method, tmp_path, monkeypatch):
    name = 'centernet/centernet_r18_8xb16-crop512-140e_coco.py'
    cfg = build_add_config(tmp_path, method, name)
    cfg.test_dataloader.dataset.pipeline[-1] = dict(type='PackDetInputs')
    assert_refused(cfg, "needs 'border' .*meta_keys", tmp_path, monkeypatch)


@pytest.mark.parametrize('method', ['branch', 'finetune'])
def test_failing_loss_is_named(method, tmp_path, monkeypatch):
    cfg = build_add_config(tmp_path, method)
    # It does not take the pair of labels and scores that GFL gives it.
    cfg.model.bbox_head.loss_cls = dict(type='FocalLoss', use_sigmoid=True)
    assert_refused(
        cfg, r'cannot train on .*\.png: \w+Error', tmp_path, monkeypatch
    )


def test_failing_training_pipeline_is_named(tmp_path, monkeypatch):
    cfg = build_add_config(tmp_path, 'finetune')
    cfg.train_dataloader.dataset.pipeline.insert(1, dict(type='LoadProposals'))
    assert_refused(
        cfg, 'training pipeline fails .*proposals', tmp_path, monkeypatch
    )


@pytest.mark.parametrize('method', ['branch-no-verifier', 'finetune'])
def test_planning_changes_no_rng_and_no_weights(method, tmp_path):
    def get_states():
        numpy_state = np.random.get_state()
        return (
            random.getstate(),
            (numpy_state[1].tolist(), numpy_state[2]),
            torch.get_rng_state().tolist(),
        )

    cfg = build_add_config(tmp_path, method)
    cfg.model.backbone.norm_eval = False
    expected = get_states()
    plan = plan_addition(cfg)
    assert get_states() == expected
    torch.testing.assert_close(
        plan.spec.previous_checkpoint.weights,
        read_checkpoint(tmp_path / 'old.pth').weights,
        atol=0,
        rtol=0,
    )


def use_perfect_detector(labels_file, monkeypatch):
    """Make GFL detect the discs as label 0 and the squares as label 1."""
    annotations = json.loads(labels_file.read_text())['annotations']

    def predict(self, inputs, samples, rescale=True):
        (sample,) = samples
        index = int(sample.img_path.rpartition('/')[2].removesuffix('.png'))
        rows = [
            (x, y, x + width, y + height, entry['category_id'] - 1)
            for entry in annotations
            for x, y, width, height in [entry['bbox']]
            if entry['image_id'] == index
            and entry['category_id'] <= self.bbox_head.num_classes == len(OLD)
        ]
        sample.pred_instances = build_instances(rows)
        sample.pred_instances.scores = torch.full((len(rows),), 0.9)
        return samples

    monkeypatch.setattr(GFL, 'predict', predict)


@pytest.mark.parametrize('method', ['branch-no-verifier', 'finetune'])
def test_permuted_class_names_are_detected(
    method, tmp_path, monkeypatch, recwarn
):
    cfg = build_add_config(tmp_path, method)
    use_perfect_detector(tmp_path / 'data/labels.json', monkeypatch)
    weights = read_checkpoint(tmp_path / 'old.pth').weights
    write_checkpoint(tmp_path / 'old.pth', weights, OLD[::-1])
    message = "wrong order: .*'disc' as 'square', 'square' as 'disc'.*--old-cl"
    assert_refused(cfg, message, tmp_path, monkeypatch)
    cfg.continual.add.old_classes = OLD
    plan_addition(cfg)
    assert not [x for x in recwarn if x.category is InputWarning]
    cfg.continual.add.old_classes = OLD[::-1]
    with pytest.warns(InputWarning, match=message):
        plan_addition(cfg)


@pytest.mark.parametrize(
    'predicted, is_permuted',
    [
        (dict(a='bbb', b='aaab', c='ccc'), True),
        (dict(a='bbb', b='bbb'), False),  # one class is confused
        (dict(a='ccc', b='ccc'), False),  # both get one name
        (dict(a='bb', b='aa'), False),  # too few objects
        (dict(a='bbbaa', b='aaabb'), False),  # not consistently
    ],
)
def test_only_a_consistent_permutation_is_refused(predicted, is_permuted):
    counts = {name: Counter(names) for name, names in predicted.items()}
    if is_permuted:
        with pytest.raises(InputError, match='wrong order'):
            check_class_order(counts, 'old.pth', False)
    else:
        assert check_class_order(counts, 'old.pth', False) is None
