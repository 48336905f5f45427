import os
import shutil
import site
import zipfile

import pytest
from helpers import MMDET, ROOT, STOCK, run_python

from mmdet_cl import finder


def test_mmcv_ops_import_without_importing_mmdet_cl(tmp_path):
    # As in mmdet's tools/test.py, which does so before it reads a config.
    assert (
        run_python(
            '-c',
            'import sys, mmcv.ops; print("mmdet_cl" in sys.modules)',
            cwd=tmp_path,
        )
        == 'False\n'
    )


def test_det_inferencer_predicts_without_importing_mmdet_cl(tmp_path):
    script = """
import sys
import numpy as np
from mmdet.apis import DetInferencer
inferencer = DetInferencer(sys.argv[1], device='cpu', show_progress=False)
result = inferencer(np.zeros((64, 64, 3), np.uint8))
print(len(result['predictions']), 'mmdet_cl' in sys.modules)
"""
    config = MMDET / 'configs' / STOCK['yolox']
    assert run_python('-c', script, config, cwd=tmp_path).endswith('1 False\n')


def test_the_startup_hook_imports_no_further_module():
    script = """
import pkgutil, runpy, sys
modules = set(sys.modules)
runpy.run_path(sys.argv[1])['install']()
print(set(sys.modules) - modules)
"""
    assert run_python('-S', '-c', script, finder.__file__) == 'set()\n'


def test_importing_the_package_replaces_the_startup_hook():
    script = """
import sys
assert '_mmdet_cl_finder' not in sys.modules
import mmdet_cl
from mmcv.utils.ext_loader import check_ops_exist
from mmengine.utils.dl_utils import mmcv_full_available
print(check_ops_exist(), mmcv_full_available())
"""
    # -S skips site, which runs the hook.
    paths = os.pathsep.join([str(ROOT), *site.getsitepackages()])
    env = dict(os.environ, PYTHONPATH=paths)
    assert run_python('-S', '-c', script, env=env) == 'True True\n'


def test_find_loader_reports_missing_modules():
    assert finder.find_loader('json') is not None
    assert finder.find_loader('json.missing') is None
    with pytest.raises(ImportError, match="'.relative'"):
        finder.find_loader('.relative')


def test_compiled_mmcv_takes_precedence(tmp_path):
    (tmp_path / 'mmcv').mkdir()
    (tmp_path / 'mmcv/__init__.py').touch()
    (tmp_path / 'mmcv/_ext.py').write_text('print("compiled")')
    assert run_python('-c', 'import mmcv._ext', cwd=tmp_path) == 'compiled\n'


def test_without_mmcv_the_error_gives_the_command():
    script = """
import sys
sys.modules['mmcv'] = None
try:
    import mmdet_cl
except ImportError as error:
    print(error)
"""
    assert 'pip install "mmcv-lite==2.1.0"' in run_python('-c', script)


def test_the_wheel_has_configs_that_can_be_inherited(tmp_path):
    source, target = tmp_path / 'source', tmp_path / 'site'
    for name in ('mmdet_cl', 'configs'):
        shutil.copytree(ROOT / name, source / name)
    files = 'setup.py', 'pyproject.toml', 'README.md', 'MANIFEST.in'
    for name in (*files, 'mmdet_cl_launcher.py'):
        shutil.copy(ROOT / name, source)
    run_python(
        '-m',
        'pip',
        'wheel',
        '--no-deps',
        '--no-build-isolation',
        '--no-index',
        '-w',
        tmp_path,
        source,
    )
    with zipfile.ZipFile(next(tmp_path.glob('*.whl'))) as wheel:
        wheel.extractall(target)
    shutil.rmtree(source)

    assert (target / 'mmdet_cl.start').exists()
    assert (target / 'mmdet_cl_launcher.py').exists()
    assert not list(target.glob('*.pth'))
    assert (target / 'mmdet_cl/reporting/report.html').exists()
    assert not (target / 'mmcv').exists()
    metadata = next(target.glob('*.dist-info/METADATA')).read_text('utf-8')
    assert all(
        'extra == "lite"' in line
        for line in metadata.splitlines()
        if line.startswith('Requires-Dist: mmcv')
    )

    (tmp_path / 'child.py').write_text(
        "_base_ = [__import__('mmdet_cl').config_path('demo/boards.py')]\n"
        "continual = dict(scenario=dict(steps='3+3'))\n"
    )
    script = """
import mmengine
cfg = mmengine.Config.fromfile('child.py')
import mmdet_cl.config
print(mmdet_cl.config_path('demo/boards.py'))
print(mmdet_cl.config.expand_config(cfg).model.bbox_head.num_classes)
"""
    output = run_python(
        '-c',
        script,
        cwd=tmp_path,
        env=dict(os.environ, PYTHONPATH=str(target)),
    )
    assert output.splitlines() == [
        str(target.resolve() / 'mmdet_cl/configs/demo/boards.py'),
        '3',
    ]
