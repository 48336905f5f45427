"""Record tests/fixtures from compiled mmcv and OpenCV 4.

Neither is in the project's environment, and OpenCV 5 cannot read darknet's
files. The committed fixtures come from conda-forge's Python 3.10, torch 2.1.2,
mmcv 2.1.0, OpenCV 4.10.0 and NumPy 1.26.4 on x86-64:

    micromamba create --name references --channel conda-forge python=3.10 \\
        'pytorch=2.1=cpu*' torchvision mmcv=2.1.0 mmengine 'numpy<2'
    micromamba run --name references python tools/record_references.py

Each file also stores those versions, under the key ``versions``.
"""

import platform
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np


def run_opencv(cases: ModuleType) -> np.ndarray:
    """Return OpenCV's flat output for the full-width YOLOv2."""
    with tempfile.TemporaryDirectory() as directory:
        weights = cases.write_darknet(Path(directory), 1)
        network = import_module('cv2').dnn.readNetFromDarknet(
            str(weights.with_suffix('.cfg')), str(weights)
        )
    network.setInput(cases.make_image())
    return network.forward().ravel()


def main() -> None:
    if str(import_module('mmcv._ext').__file__).endswith('.py'):
        sys.exit('mmcv is not compiled, so it cannot serve as the reference.')
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / 'tests'))
    cases = import_module('reference_cases')
    versions = f'Python {platform.python_version()}, ' + ', '.join(
        f'{name} {import_module(name).__version__}'
        for name in ('torch', 'mmcv', 'cv2', 'numpy')
    )
    operators = {}
    for case in cases.OPERATOR_CASES:
        operators.update(cases.run_operator_case(case))
    fixtures: dict[str, dict[str, Any]] = dict(
        mmcv=operators, opencv=dict(yolov2=run_opencv(cases))
    )
    cases.FIXTURES.mkdir(exist_ok=True)
    for library, arrays in fixtures.items():
        path = cases.FIXTURES / f'{library}.npz'
        np.savez_compressed(path, versions=versions, **arrays)
        print(f'Wrote {path} with {versions}')


if __name__ == '__main__':
    main()
