import hashlib
import tarfile

import pytest
from helpers import write_voc
from torchvision.datasets import voc

from mmdet_cl import InputError
from mmdet_cl.apis import download_voc, split


def test_download_voc_extracts_configured_paths(tmp_path, monkeypatch):
    # Local archives replace the downloads.
    for key, year, name in (
        ('2007', 2007, 'trainval'),
        ('2007-test', 2007, 'test'),
        ('2012', 2012, 'trainval'),
    ):
        path = write_voc(tmp_path / key, {f'i{key}': [('cat', 1, 1, 9, 9)]})
        path.rename(path.with_stem(name))
        archive = tmp_path / 'data' / voc.DATASET_YEAR_DICT[key]['filename']
        archive.parent.mkdir(exist_ok=True)
        with tarfile.open(archive, 'w') as tar:
            tar.add(tmp_path / key, f'VOCdevkit/VOC{year}')
        monkeypatch.setitem(
            voc.DATASET_YEAR_DICT[key],
            'md5',
            hashlib.md5(archive.read_bytes()).hexdigest(),
        )
        monkeypatch.setitem(
            voc.DATASET_YEAR_DICT[key],
            'url',
            (tmp_path / 'absent.tar').as_uri(),
        )

    root = download_voc(tmp_path / 'data')
    sets = sorted(root.glob('VOC20*/ImageSets/Main/*.txt'))
    assert split(sets, 1)['steps'][0]['images'] == 3
    with pytest.raises(InputError, match='Cannot download VOC2007 trainval'):
        download_voc(tmp_path / 'empty')
