"""darknet's ``.weights`` files, which hold values but no names or shapes."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn

from ..utils.errors import InputError
from ..utils.files import wrap_read_errors
from .backbones import Darknet19
from .dense_heads import YOLOv2Head
from .necks import PassthroughNeck

_NORM_KEYS = ('bias', 'weight', 'running_mean', 'running_var')


def _collect_tensors(module: nn.Module | None) -> list[Tensor]:
    """Return each convolution's and batch norm's tensors, in file order."""
    tensors = []
    for layer in module.modules() if module else ():
        if isinstance(layer, ConvModule):
            tensors += [getattr(layer.norm, key) for key in _NORM_KEYS]
            tensors.append(layer.conv.weight)
    return tensors


def _load_head(head: YOLOv2Head, bias: Tensor, weight: Tensor) -> None:
    """Split darknet's output layer, whose rows are grouped by anchor."""
    order: Any = slice(None)
    if tree := head.class_tree:
        indices = {node: i for i, node in enumerate(tree.stated.parents)}
        order = [indices[node] for node in tree.tree.parents]
    for name, values in dict(bias=bias, weight=weight).items():
        by_anchor = values.unflatten(0, (head.num_anchors, -1))
        reg, obj, cls = by_anchor.tensor_split((4, 5), dim=1)
        convs = (head.conv_reg, head.conv_obj, head.conv_cls)
        for conv, rows in zip(convs, (reg, obj, cls[:, order])):
            getattr(conv, name).copy_(rows.flatten(0, 1))


@torch.no_grad()
def load_darknet_weights(model: Any, path: str | Path) -> bool:
    """Load the weights in ``path`` into ``model``, a YOLOv2 or YOLO9000.

    Returns:
        Whether the file held the full network, and not only the backbone.
    """
    head = getattr(model, 'bbox_head', None)
    neck = getattr(model, 'neck', None)
    if not (
        type(model.backbone) is Darknet19
        and type(head) is YOLOv2Head
        and (neck is None or type(neck) is PassthroughNeck)
    ):
        raise InputError(
            "darknet's weights require a Darknet19, a YOLOv2Head, and a "
            'PassthroughNeck or no neck.'
        )
    if (tree := head.class_tree) and len(tree.tree) < len(tree.stated):
        raise InputError(
            "darknet's weights have rows for every node. Set `prune=False` in "
            '`bbox_head.tree`.'
        )
    bias = torch.empty(head.conv_cls.out_channels + 5 * head.num_anchors)
    weight = torch.empty(len(bias), head.conv_cls.in_channels, 1, 1)
    backbone = _collect_tensors(model.backbone)
    network = [*backbone, *_collect_tensors(neck), bias, weight]
    counts = [sum(map(torch.numel, part)) for part in (network, backbone)]

    with wrap_read_errors(path, "darknet's weights"), open(path, 'rb') as file:
        size = Path(path).stat().st_size
        if size < 20:
            raise ValueError('the file is truncated within its header')
        major, minor, _ = np.fromfile(file, '<i4', 3).tolist()
        is_int64 = 10 * major + minor >= 2 and max(major, minor) < 1000
        (seen,) = np.fromfile(file, '<i8' if is_int64 else '<i4', 1)
        count = (size - file.tell()) / 4
        if count not in counts:
            raise InputError(
                f'{path} holds {count:,.0f} values, but this network has '
                f'{counts[0]:,}, and its backbone alone {counts[1]:,}. The '
                'file is truncated, or has other layers, anchors or classes.'
            )
        values = torch.from_numpy(np.fromfile(file, '<f4'))
    if not values.isfinite().all():
        raise InputError(f'{path} holds values that are not finite.')

    tensors = network if count == counts[0] else backbone
    for x, part in zip(tensors, values.split([x.numel() for x in tensors])):
        x.copy_(part.view(x.shape))
    if tensors is network:
        _load_head(head, bias, weight)
        head.seen.fill_(int(seen))
        if neck is not None:
            neck.load_state_dict(dict(darknet_order=torch.tensor(True)), False)
    return tensors is network
