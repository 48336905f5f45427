"""Invalid input raises ``InputError``, and a bug keeps its type."""

import errno

import pytest
from mmdet.registry import MODELS, TRANSFORMS

from mmdet_cl import InputError
from mmdet_cl.config import load_config
from mmdet_cl.structures.results import read_results
from mmdet_cl.utils.errors import wrap_config_errors
from mmdet_cl.utils.files import wrap_parse_errors, wrap_read_errors

STRUCTURE_ERRORS = [TypeError, AttributeError, KeyError, IndexError]


@pytest.mark.parametrize('error', STRUCTURE_ERRORS)
def test_wrap_read_errors_propagates_bugs(error):
    with pytest.raises(error), wrap_read_errors('a.json', 'labels'):
        raise error('x')


@pytest.mark.parametrize('error', [*STRUCTURE_ERRORS, OSError, ValueError])
def test_wrap_parse_errors_names_the_file(error):
    with pytest.raises(InputError, match=r'^a\.json: cannot read labels: .?x'):
        with wrap_parse_errors('a.json', 'labels'):
            raise error('x')


@pytest.mark.parametrize(
    'text', ['{', '[]', '{}', '{"format": "1"}', '{"format": 1, "runs": 7}']
)
def test_malformed_results_raise_input_error(tmp_path, text):
    (tmp_path / 'a.json').write_text(text)
    with pytest.raises(InputError, match=r'a\.json: cannot read results'):
        read_results(tmp_path / 'a.json')


@pytest.mark.parametrize(
    'registry, cfg, message',
    [
        (MODELS, dict(type='Missing'), 'KeyError: .*Missing'),
        (MODELS, dict(type='ResNet', depth=7), 'invalid depth 7'),
        (TRANSFORMS, dict(type='CenterFit'), 'missing 1 required'),
        (TRANSFORMS, dict(type='CenterFit', size=8, pad=0), "argument 'pad'"),
    ],
)
def test_invalid_config_raises_input_error(registry, cfg, message):
    with pytest.raises(InputError, match=f'^Cannot build: .*{message}'):
        with wrap_config_errors('Cannot build'):
            registry.build(cfg)


def test_exception_in_a_config_file_raises_input_error(tmp_path):
    (tmp_path / 'a.py').write_text('x = undefined')
    with pytest.raises(InputError, match=r'a\.py: .*NameError'):
        load_config(tmp_path / 'a.py')


def test_wrap_config_errors_propagates_bugs(monkeypatch):
    monkeypatch.setattr('mmdet_cl.datasets.transforms.np', None)
    with pytest.raises(AttributeError), wrap_config_errors():
        TRANSFORMS.build(dict(type='RandomColorMatrix'))


def test_wrap_config_errors_propagates_a_full_disk():
    with pytest.raises(OSError, match='full'), wrap_config_errors():
        raise OSError(errno.ENOSPC, 'full')
