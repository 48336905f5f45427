import pytest
from helpers import write_coco, write_voc

from mmdet_cl import InputError
from mmdet_cl.datasets import IncrementalDataset

BOX = (1, 1, 9, 9)


@pytest.fixture
def voc_files(tmp_path):
    """Return two datasets with no year in their paths."""
    return [
        str(
            write_voc(
                tmp_path / 'one',
                dict(
                    both=[('dog', *BOX), ('ant', *BOX)],
                    difficult=[('dog', *BOX, 1), ('ant', *BOX)],
                    none=[('dog', *BOX, 1)],
                ),
            )
        ),
        str(write_voc(tmp_path / 'two', dict(dog=[('dog', *BOX)]))),
    ]


def build_dataset(
    files, step, protocol='disjoint', steps=(['dog'], ['ant']), **kwargs
):
    return IncrementalDataset(
        files,
        scenario=dict(steps=steps, protocol=protocol),
        step=step,
        **kwargs,
    )


def get_labels(dataset):
    infos = map(dataset.get_data_info, range(len(dataset)))
    return {
        info['img_id']: [x['bbox_label'] for x in info['instances']]
        for info in infos
    }


@pytest.mark.parametrize(
    'protocol, step, expected',
    [
        ('disjoint', 0, dict(both=[0], dog=[0])),
        ('disjoint', 1, dict(difficult=[1])),
        ('disjoint-latest', 0, dict(dog=[0])),
        ('disjoint-latest', 1, dict(both=[1], difficult=[1])),
        ('sequential', 1, dict(both=[0, 1], difficult=[0, 1])),
        ('overlapped', 1, dict(both=[1], difficult=[1])),
        ('cumulative', 0, dict(both=[0], dog=[0])),
        ('cumulative', 1, dict(both=[0, 1], difficult=[0, 1], dog=[0])),
    ],
)
def test_images_and_labels_of_a_step(voc_files, protocol, step, expected):
    dataset = build_dataset(voc_files, step, protocol)
    assert get_labels(dataset) == expected
    # One dict with every class so far: checkpoints take their names from it.
    assert dataset.metainfo == dict(classes=('dog', 'ant')[: step + 1])


def test_test_mode_keeps_every_image(voc_files):
    assert get_labels(build_dataset(voc_files, 0, test_mode=True)) == dict(
        both=[0], difficult=[0], none=[0], dog=[0]
    )


def test_coco_labels_follow_the_scenario_not_the_file(tmp_path):
    path = write_coco(
        tmp_path / 'x.json', {1: 'ant', 2: 'dog'}, [(7, 1, BOX), (8, 2, BOX)]
    )
    assert get_labels(build_dataset(str(path), 1, 'cumulative')) == {
        7: [1],
        8: [0],
    }


def test_old_classes_may_be_absent(voc_files):
    assert get_labels(
        build_dataset(voc_files[1], 1, steps=[['absent'], ['dog']])
    ) == dict(dog=[1])


@pytest.mark.parametrize(
    'steps, step, message',
    [
        ([['dog'], ['antt']], 0, "'antt' is not in .* mean 'ant'"),
        ([['Dog'], ['ant']], 1, "'Dog' is not in .* mean 'dog'"),
    ],
)
def test_unknown_classes(voc_files, steps, step, message):
    with pytest.raises(InputError, match=message):
        build_dataset(voc_files, step, steps=steps)


def test_a_step_with_no_images(tmp_path):
    path = write_voc(tmp_path, dict(a=[('dog', *BOX), ('ant', *BOX)]))
    with pytest.raises(InputError, match="Step 1 has no images.*'ant'"):
        build_dataset(str(path), 1)


def test_a_missing_image(voc_files, tmp_path):
    (tmp_path / 'two/JPEGImages/dog.jpg').unlink()
    with pytest.raises(
        InputError, match=r'1 of 2 images are missing.*dog\.jpg'
    ):
        build_dataset(voc_files, 0)


def test_lazy_init_reads_nothing():
    dataset = build_dataset('missing.txt', 1, lazy_init=True)
    assert dataset.metainfo['classes'] == ('dog', 'ant')


def test_later_classes_may_be_absent(voc_files):
    assert get_labels(build_dataset(voc_files[1], 0)) == dict(dog=[0])
