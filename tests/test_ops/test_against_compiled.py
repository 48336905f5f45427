"""Comparison with outputs recorded from compiled mmcv.

Compiled focal loss and deformable attention exist only for GPUs, so
``test_operators.py`` compares them with mmcv's and mmdet's Python versions.
"""

import pytest
from reference_cases import OPERATOR_CASES, load_reference, run_operator_case
from torch.testing import assert_close


@pytest.mark.parametrize('case', OPERATOR_CASES)
def test_outputs_and_gradients_equal_compiled_mmcv(case):
    expected = {
        key: array
        for key, array in load_reference('mmcv').items()
        if key.startswith(f'{case}.')
    }
    assert_close(run_operator_case(case), expected, atol=1e-4, rtol=1e-4)
