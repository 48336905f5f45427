"""A neck with skip connections and a single output."""

from collections.abc import Sequence
from functools import partial

import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.registry import MODELS
from mmdet.utils import OptConfigType, OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn


@MODELS.register_module()
class TopDownNeck(BaseModule):
    """Merges the backbone's maps, coarse to fine, into the finest one.

    It converges faster than CenterNet's stack of transposed convolutions.
    mmdet's ``FPN`` would also compute the coarser outputs, which a CenterNet
    head does not take.

    Args:
        in_channels: Channels of each input map, finest first.
        feat_channels: Channels of the merged maps.
        out_channels: Channels of the output.
        norm_cfg: The norm layer; batch norm by default.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        feat_channels: int,
        out_channels: int,
        norm_cfg: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(init_cfg=init_cfg)
        conv = partial(ConvModule, norm_cfg=norm_cfg or dict(type='BN'))
        self.lateral_convs = nn.ModuleList(
            conv(channels, feat_channels, 1) for channels in in_channels
        )
        widths = [out_channels, *[feat_channels] * len(in_channels)]
        self.merge_convs = nn.ModuleList(
            conv(feat_channels, width, 3, padding=1) for width in widths[:-2]
        )

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor]:
        *skips, x = (
            conv(x) for conv, x in zip(self.lateral_convs, inputs, strict=True)
        )
        for skip, conv in zip(reversed(skips), reversed(self.merge_convs)):
            x = conv(skip + F.interpolate(x, size=skip.shape[2:]))
        return (x,)
