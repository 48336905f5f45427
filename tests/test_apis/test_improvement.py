"""More images of a known class, negatives, and `edit`."""

import json
import shutil

import pytest
import torch
from helpers import STEPS, build_tiny_config
from hypothesis import given
from hypothesis import strategies as st
from mmdet.apis import inference_detector, init_detector
from mmengine.config import Config
from torch.testing import assert_close

from mmdet_cl import InputError, Scenario, apis
from mmdet_cl.annotations import preparation, read_annotations, select_step
from mmdet_cl.checkpoints import read_checkpoint, write_checkpoint
from mmdet_cl.cli import main
from mmdet_cl.models.detectors.merging import find_duplicates
from mmdet_cl.structures.label_maps import count_labels, resolve_label_maps
from mmdet_cl.utils.errors import InputWarning

OLD, NEW = STEPS[:2]


def get_images(boards, step):
    annotations = read_annotations(boards / 'ImageSets/Main/train.txt')
    return select_step(
        annotations, Scenario(STEPS, protocol='disjoint-latest'), step
    )


def predict_by_class(result, boards):
    """Return the boxes and scores of each class, on one image."""
    model = init_detector(result['config'], result['checkpoint'], device='cpu')
    path = get_images(boards, 1)[0].path
    instances = inference_detector(model, path).pred_instances
    rows = torch.cat([instances.bboxes, instances.scores[:, None]], dim=1)
    return {
        name: rows[instances.labels == label]
        for label, name in enumerate(model.dataset_meta['classes'])
    }


def get_model(result):
    return result['config'], result['checkpoint']


@pytest.fixture(scope='module')
def added(boards, base, dinov2, tmp_path_factory):
    """The summary of adding both new classes, from half of their images."""
    directory = tmp_path_factory.mktemp('added')
    build_tiny_config(boards, directory).dump(directory / 'config.py')
    images = get_images(boards, 1)[:4]
    method = directory / 'method.py'
    verifier = dict(
        type='NearestNeighborVerifier',
        checkpoint=str(dinov2),
        min_score=0,
        max_crops=4,
    )
    method.write_text(f'method = dict(branch=dict(verifier={verifier}))')
    return apis.add(
        directory / 'config.py',
        base,
        preparation.write_coco(directory, 'labels', images, NEW),
        method=str(method),
        epochs=1,
        work_dir=directory / 'out',
    )


def add_more(added, boards, directory, names, step=1, **options):
    images = get_images(boards, step)[4:8]
    labels = preparation.write_coco(directory, 'labels', images, names)
    return apis.add(
        *get_model(added),
        labels,
        epochs=1,
        work_dir=directory / 'out',
        **options,
    )


def test_more_images_of_an_added_class(added, boards, tmp_path):
    summary = add_more(added, boards, tmp_path, NEW[:1])
    assert summary['new_classes'] == []
    assert summary['improved_classes'] == NEW[:1]
    assert summary['train_images'] == added['train_images'] + 3
    model_cfg = Config.fromfile(summary['config']).model
    assert resolve_label_maps(model_cfg)[1:] == [[-1, 5], [4]]
    before, after = (predict_by_class(x, boards) for x in (added, summary))
    assert list(after) == list(before)
    assert len(before[NEW[1]]) and sum(len(before[x]) for x in OLD)
    for name in (*OLD, NEW[1]):
        assert_close(after[name], before[name])


def test_a_superseded_branch_is_deleted(added, boards, tmp_path):
    summary = add_more(added, boards, tmp_path, NEW)
    keys = read_checkpoint(summary['checkpoint']).weights
    assert {x[:10] for x in keys if x.startswith('branches')} == {'branches.1'}
    assert len(predict_by_class(summary, boards)) == 6
    model = init_detector(*get_model(summary), device='cpu')
    assert model.verifier.output_labels[4:] == [4, 5, 4, 5]


def test_a_branch_stays_if_its_images_are_lost(added, boards, tmp_path):
    config = Config.fromfile(added['config'])
    config.addition_history[0].train = str(tmp_path / 'lost.json')
    with pytest.warns(InputWarning, match='their branch stays'):
        summary = add_more(dict(added, config=config), boards, tmp_path, NEW)
    model_cfg = Config.fromfile(summary['config']).model
    assert resolve_label_maps(model_cfg)[1:] == [[4, 5], [4, 5]]
    # The second branch's images do not stand for the first one's.
    with pytest.warns(InputWarning, match='their branch stays'):
        summary = add_more(summary, boards, tmp_path / 'again', NEW)
    model_cfg = Config.fromfile(summary['config']).model
    assert resolve_label_maps(model_cfg)[1] == [4, 5]


def test_more_images_of_an_original_class(added, boards, tmp_path):
    summary = add_more(added, boards, tmp_path, OLD, 0, classes=OLD[:1])
    assert summary['improved_classes'] == OLD[:1]
    before, after = (predict_by_class(x, boards) for x in (added, summary))
    for name in (*OLD[1:], *NEW):
        assert_close(after[name], before[name])
    assert len(after[OLD[0]]) > len(before[OLD[0]])
    # Negatives of the added classes may show the original one.
    (tmp_path / 'negatives').mkdir()
    shutil.copy(get_images(boards, 0)[0].path, tmp_path / 'negatives')
    summary = apis.add(
        *get_model(summary),
        negatives=tmp_path / 'negatives',
        work_dir=tmp_path / '2',
    )
    weights = read_checkpoint(summary['checkpoint']).weights
    labels = weights['verifier.labels'][weights['verifier.is_negative']]
    assert len(labels) and labels.max() < 6
    labels = boards / 'ImageSets/Main/train.txt'
    options = dict(classes=[OLD[0], NEW[0]], work_dir=tmp_path / '3')
    with pytest.raises(InputError, match='one branch cannot learn both'):
        apis.add(*get_model(added), labels, **options)


def test_known_classes_need_a_branch(added, boards, base, tmp_path):
    original = dict(
        config=build_tiny_config(boards, tmp_path), checkpoint=base
    )
    with pytest.raises(InputError, match='need the method branch'):
        add_more(original, boards, tmp_path, OLD, 0, method='auto')
    with pytest.raises(InputError, match="labels no object of 'fuse'"):
        add_more(added, boards, tmp_path, NEW, classes=['fuse'])


@pytest.fixture
def negatives(boards, tmp_path):
    (tmp_path / 'negatives').mkdir()
    for image in get_images(boards, 0)[:3]:
        shutil.copy(image.path, tmp_path / 'negatives')
    return tmp_path / 'negatives'


def test_negatives_lower_only_the_added_classes(added, negatives, tmp_path):
    summary = apis.add(
        *get_model(added), negatives=negatives, work_dir=tmp_path / 'out'
    )
    assert summary['epochs'] == 0 and summary['improved_classes'] == NEW
    image = str(next(negatives.iterdir()))
    before, after = (
        inference_detector(
            init_detector(*get_model(x), device='cpu'), image
        ).pred_instances
        for x in (added, summary)
    )
    assert_close(
        after.scores[after.labels < 4], before.scores[before.labels < 4]
    )
    assert (
        after.scores[after.labels >= 4].max()
        < 0.6 * before.scores[before.labels >= 4].max()
    )


def test_more_images_keep_the_negatives(added, boards, negatives, tmp_path):
    first = apis.add(
        *get_model(added), negatives=negatives, work_dir=tmp_path / '1'
    )
    summary = add_more(first, boards, tmp_path, NEW)
    weights = read_checkpoint(summary['checkpoint']).weights
    labels = weights['verifier.labels'][weights['verifier.is_negative']]
    assert len(labels) and sorted(labels[labels >= 6] - 2) == sorted(
        labels[labels < 6]
    )


def test_labelled_images_are_no_negatives(added, boards, tmp_path):
    with pytest.raises(InputError, match='cannot be negatives'):
        apis.add(
            *get_model(added),
            negatives=boards / 'JPEGImages',
            work_dir=tmp_path / 'out',
        )


def test_edit_leaves_the_other_classes(added, boards, tmp_path, capsys):
    name = '{{ fileDirname }}'
    options = ['--remove', OLD[1], NEW[0], '--rename', f'{NEW[1]}={name}']
    command = ['edit', *get_model(added), *options, '--json']
    assert main([*command, '--work-dir', str(tmp_path / '1')]) == 0
    edited = json.loads(capsys.readouterr().out)
    before, after = (predict_by_class(x, boards) for x in (added, edited))
    assert list(after) == [OLD[0], *OLD[2:], name]
    for rows, old_name in zip(after.values(), [OLD[0], *OLD[2:], NEW[1]]):
        assert_close(rows, before[old_name])
    # Its earlier labels are found under the new name.
    summary = add_more(
        edited, boards, tmp_path, NEW[1:], rename={NEW[1]: name}
    )
    assert Config.fromfile(summary['config']).model.branches[1].supersedes == [
        3
    ]


def test_removing_the_added_classes_restores_the_model(added, base, tmp_path):
    edited = apis.edit(*get_model(added), keep=OLD, work_dir=tmp_path)
    assert 'branches' not in Config.fromfile(edited['config']).model
    assert_close(
        *(read_checkpoint(x).weights for x in (edited['checkpoint'], base))
    )


def test_edit_of_a_plain_model_feeds_add(boards, base, dinov2, tmp_path):
    config = build_tiny_config(boards, tmp_path)
    renamed = apis.edit(
        config, base, rename={OLD[0]: 'r'}, work_dir=tmp_path / '1'
    )
    edited = apis.edit(
        *get_model(renamed), keep=['r', OLD[2]], work_dir=tmp_path / '2'
    )
    before, after = (predict_by_class(x, boards) for x in (renamed, edited))
    assert_close(after, {name: before[name] for name in ('r', OLD[2])})
    summary = add_more(edited, boards, tmp_path, NEW, verifier=dinov2)
    assert list(predict_by_class(summary, boards)) == ['r', OLD[2], *NEW]


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({}, 'Give --remove, --keep or --rename'),
        (dict(remove=['fuse']), "no class 'fuse'"),
        (dict(remove=OLD + NEW), 'No class would remain'),
        (dict(remove=OLD, keep=NEW), 'not both'),
        (dict(rename={OLD[0]: OLD[1]}), 'Two classes would be named'),
        (dict(rename={OLD[0]: ' '}), 'must not be empty'),
        (dict(remove=OLD, rename={OLD[0]: 'x'}), 'renamed and removed'),
    ],
)
def test_invalid_edits(added, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        apis.edit(*get_model(added), work_dir=tmp_path / 'out', **options)
    assert not (tmp_path / 'out').exists()


def test_duplicates_are_of_one_label_and_two_steps():
    bboxes = torch.tensor([[0.0, 0, 10, 10]] * 4 + [[20, 0, 30, 10]])
    scores = torch.tensor([0.5, 0.9, 0.8, 0.1, 0.2])
    labels, steps = torch.tensor([[0, 0, 0, 1, 0], [0, 1, 1, 0, 0]])
    duplicates = find_duplicates(bboxes, scores, labels, steps)
    assert duplicates.tolist() == [True, False, False, False, False]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_default_labels_are_the_output_indices(counts):
    branches = [dict(num_classes=count) for count in counts[1:]]
    cfg = dict(num_base_classes=counts[0], branches=branches)
    assert sum(resolve_label_maps(cfg), []) == list(range(sum(counts)))
    assert count_labels(cfg) == sum(counts)


@pytest.mark.parametrize('names', [OLD, OLD[:3]])
def test_edit_follows_the_width_of_the_checkpoint(
    boards, base, tmp_path, names
):
    write_checkpoint(
        tmp_path / 'model.pth', read_checkpoint(base).weights, names
    )
    config = build_tiny_config(boards, tmp_path)
    config.pop('continual')
    config.model.bbox_head.num_classes = 80 if names == OLD else 4
    inputs = config, tmp_path / 'model.pth'
    renamed = apis.edit(*inputs, rename={OLD[0]: 'r'}, work_dir=tmp_path / '1')
    assert Config.fromfile(renamed['config']).model.bbox_head.num_classes == 4
    edited = apis.edit(*inputs, remove=OLD[:1], work_dir=tmp_path / '2')
    before, after = (predict_by_class(x, boards) for x in (renamed, edited))
    assert_close(after, {name: before[name] for name in names[1:]})
