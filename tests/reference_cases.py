"""The cases whose outputs ``tools/record_references.py`` records.

That script runs on Python 3.10 with compiled mmcv, so this module imports
neither ``mmdet_cl`` nor pytest. Inputs come from ``RandomState``, whose
stream is the same in every NumPy release.
"""

import struct
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from mmcv import ops

FIXTURES = Path(__file__).parent / 'fixtures'
HEADER = struct.pack('<3iq', 0, 2, 0, 32013312)


def load_reference(library):
    with np.load(FIXTURES / f'{library}.npz') as arrays:
        return dict(arrays)


def _make_normal(rng, *shape):
    return torch.tensor(rng.randn(*shape), dtype=torch.float32)


def _make_boxes(rng, count, side):
    corners = side * rng.rand(count, 2) - 2
    boxes = np.hstack([corners, corners + side * rng.rand(count, 2) / 2])
    return torch.tensor(boxes, dtype=torch.float32)


def _differentiate(function, **inputs):
    """Return the output and each input's gradient, by name."""
    leaves = [x.requires_grad_() for x in inputs.values()]
    output = function(*leaves)
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    gradients = torch.autograd.grad(output, leaves, weights)
    names = [f'grad_{name}' for name in inputs]
    return dict(zip(names, gradients), output=output.detach())


def _run_suppression(method, offset, rng):
    boxes = _make_boxes(rng, 200, 50)
    scores = torch.tensor(rng.rand(200), dtype=torch.float32)
    if method == 'hard':
        kept, indices = ops.nms(boxes, scores, 0.3, offset)
    else:
        kept, indices = ops.soft_nms(
            boxes, scores, 0.3, 0.5, 0.05, method, offset
        )
    assert torch.equal(kept[:, :4], boxes[indices])
    return dict(indices=indices, scores=kept[:, 4])


def _run_roi_align(aligned, samples, rng):
    images = torch.tensor(rng.randint(2, size=(20, 1)), dtype=torch.float32)
    rois = torch.cat([images, _make_boxes(rng, 20, 24)], dim=1)
    return _differentiate(
        lambda x: ops.roi_align(x, rois, (3, 2), 0.5, samples, 'avg', aligned),
        x=_make_normal(rng, 2, 3, 10, 13),
    )


def _run_deform_conv(modulated, groups, rng):
    inputs = dict(
        x=_make_normal(rng, 2, 4, 9, 8),
        offset=_make_normal(rng, 2, 18 * groups, 5, 4),
        mask=_make_normal(rng, 2, 9 * groups, 5, 4),
        weight=_make_normal(rng, 6, 4 // groups, 3, 3),
        bias=_make_normal(rng, 6),
    )
    function = ops.modulated_deform_conv2d
    if not modulated:
        function = ops.deform_conv2d
        del inputs['mask'], inputs['bias']
    return _differentiate(
        lambda *args: function(*args, 2, 2, 2, groups, groups), **inputs
    )


def _run_dyhead_conv(groups, rng):
    """Convolve with an offset and mask from a finer level, as DyHead does."""

    def convolve(x, maps, weight):
        offset, mask = maps[:, : 18 * groups], maps[:, 18 * groups :]
        return ops.modulated_deform_conv2d(
            x, offset, mask.sigmoid(), weight, None, 1, 1, 1, 1, groups
        )

    return _differentiate(
        convolve,
        x=_make_normal(rng, 2, 4, 3, 4),
        maps=_make_normal(rng, 2, 27 * groups, 5, 8),
        weight=_make_normal(rng, 3, 4, 3, 3),
    )


OPERATOR_CASES = {
    '-'.join(map(str, (name, *args))): partial(function, *args)
    for name, function, *axes in [
        (
            'nms',
            _run_suppression,
            ['hard', 'naive', 'linear', 'gaussian'],
            [0, 1],
        ),
        ('roi_align', _run_roi_align, [False, True], [0, 2]),
        ('deform_conv', _run_deform_conv, [False, True], [1, 2]),
        ('dyhead', _run_dyhead_conv, [1, 2]),
    ]
    for args in product(*axes)
}


def run_operator_case(case):
    """Return the results of ``mmcv.ops`` under the keys ``case.result``."""
    results = OPERATOR_CASES[case](np.random.RandomState(0))
    return {f'{case}.{name}': x.numpy() for name, x in results.items()}


def write_darknet(directory, divisor, header=HEADER):
    """Write YOLOv2 with random weights and widths divided by ``divisor``."""
    rng = np.random.RandomState(0)
    text, parameters = ['[net]\nwidth=96\nheight=64\nchannels=3'], []

    def add_conv(inputs, outputs, size, last=False):
        text.append(
            f'[convolutional]\nbatch_normalize={int(not last)}\n'
            f'filters={outputs}\nsize={size}\nstride=1\npad=1\n'
            f'activation={"linear" if last else "leaky"}'
        )
        ranges = [(-0.2, 0.2), (0.8, 1.2)] * 2
        for low, high in ranges[: 1 if last else 4]:
            parameters.append(rng.uniform(low, high, outputs))
        fan_in = inputs * size**2
        parameters.append(rng.normal(0, (2 / fan_in) ** 0.5, outputs * fan_in))
        return outputs

    channels = 3
    for layer in (
        '32 M 64 M 128 -64 128 M 256 -128 256 M 512 -256 512 -256 512 M '
        '1024 -512 1024 -512 1024 1024 1024'
    ).split():
        if layer == 'M':
            text.append('[maxpool]\nsize=2\nstride=2')
        else:
            size = 1 if int(layer) < 0 else 3
            channels = add_conv(channels, abs(int(layer)) // divisor, size)
    text.append('[route]\nlayers=-9')
    add_conv(512 // divisor, 64 // divisor, 1)
    text += ['[reorg]\nstride=2', '[route]\nlayers=-1,-4']
    add_conv(add_conv(1280 // divisor, 1024 // divisor, 3), 125, 1, last=True)
    (directory / 'net.cfg').write_text('\n'.join(text) + '\n')
    content = np.concatenate(parameters).astype('<f4').tobytes()
    (directory / 'net.weights').write_bytes(header + content)
    return directory / 'net.weights'


def make_image():
    return np.random.RandomState(1).rand(1, 3, 64, 96).astype(np.float32)
