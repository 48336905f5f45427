import pytest
from helpers import build_tiny_config
from matplotlib.figure import Figure
from PIL import Image

from mmdet_cl import InputError
from mmdet_cl.apis import browse


@pytest.fixture
def config(boards, tmp_path):
    build_tiny_config(boards, tmp_path).dump(tmp_path / 'config.py')
    return tmp_path / 'config.py'


def test_rejected_boxes_are_marked_and_excluded_from_gt_prime(
    config, base, tmp_path, monkeypatch
):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure,
        'savefig',
        lambda self, *a, **k: figures.append(self) or save(self, *a, **k),
    )
    paths = browse(
        config,
        base,
        2,
        tmp_path,
        cfg_options={
            'continual.method.terms.gt_prime.assigner': dict(
                score_thr=0, iou_thr=0
            )
        },
    )
    assert [Image.open(path).format for path in paths] == ['PNG'] * 2
    gt_texts, teacher_texts, gt_prime_texts = (
        [text.get_text() for text in axes.texts]
        for axes in figures[0].axes[:3]
    )
    assert gt_texts and set(gt_texts) <= {'crystal', 'diode'}
    assert any(text.endswith('overlaps a true box') for text in teacher_texts)
    assert (
        gt_prime_texts
        == [text for text in teacher_texts if ':' not in text] + gt_texts
    )


def test_browse_requires_teacher_and_gt_prime(config, base):
    with pytest.raises(InputError, match='needs the checkpoint'):
        browse(config)
    with pytest.raises(InputError, match='builds no GT′'):
        browse(config, base, cfg_options={'continual.method': 'lwf'})
