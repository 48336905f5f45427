"""YOLOv2's backbone."""

from collections.abc import Sequence

from mmcv.cnn import ConvModule
from mmdet.registry import MODELS
from mmdet.utils import OptConfigType, OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

_DEPTHS = (1, 1, 3, 3, 5, 5)


def build_darknet_conv(
    in_channels: int, out_channels: int, size: int, norm_cfg: OptConfigType
) -> ConvModule:
    """Build a padded ``size`` x ``size`` convolution, norm and leaky ReLU."""
    return ConvModule(
        in_channels,
        out_channels,
        size,
        padding=size // 2,
        norm_cfg=norm_cfg or dict(type='BN'),
        act_cfg=dict(type='LeakyReLU', negative_slope=0.1),
    )


@MODELS.register_module()
class Darknet19(BaseModule):
    """Darknet-19 without its classifier. Stage ``i`` has stride ``2**i``.

    Args:
        base_channels: Channels of stage 0. Each later stage doubles them.
        out_indices: The stages whose outputs are returned.
        norm_cfg: The norm layer; batch norm by default.
    """

    def __init__(
        self,
        base_channels: int = 32,
        out_indices: Sequence[int] = (4, 5),
        norm_cfg: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(init_cfg=init_cfg)
        self.out_indices = out_indices
        self.stages = nn.ModuleList()
        channels = 3
        for i, depth in enumerate(_DEPTHS):
            stage = nn.Sequential(nn.MaxPool2d(2)) if i else nn.Sequential()
            for j in range(depth):
                size = 1 if j % 2 else 3  # 1x1 layers halve the channels
                width = base_channels * 2**i // (2 if j % 2 else 1)
                conv = build_darknet_conv(channels, width, size, norm_cfg)
                stage.append(conv)
                channels = width
            self.stages.append(stage)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        outs = []
        for i, stage in enumerate(self.stages):
            x = stage(x)
            if i in self.out_indices:
                outs.append(x)
        return tuple(outs)
