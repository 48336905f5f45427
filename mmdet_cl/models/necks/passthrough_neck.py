"""YOLOv2's layers between the backbone and the outputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from mmdet.utils import OptConfigType, OptMultiConfig
from mmengine.model import BaseModule
from torch import Tensor, nn

from ..backbones.darknet19 import build_darknet_conv


def apply_darknet_reorg(x: Tensor) -> Tensor:
    """Reorder ``x`` from (B, C, H, W) to (B, 4C, H/2, W/2) as darknet does.

    It is not space-to-depth: it moves values between distant cells.
    """
    batch, channels, height, width = x.shape
    x = x.reshape(batch, channels // 4, height, 2, width, 2)
    x = x.permute(0, 3, 5, 1, 2, 4)
    return x.reshape(batch, 4 * channels, height // 2, width // 2)


@MODELS.register_module()
class PassthroughNeck(BaseModule):
    """Concatenates a finer map, after space-to-depth, to the coarsest one.

    Args:
        in_channels: Channels of the two maps, the finer first.
        out_channels: Channels of the output and of the coarse map's layers.
        fine_channels: Channels of the finer map before space-to-depth.
        num_convs: The number of 3x3 layers on the coarse map.
        norm_cfg: The norm layer; batch norm by default.

    Attributes:
        darknet_order: Whether to use :func:`apply_darknet_reorg` instead. It
            is a buffer, since the weights depend on it.
    """

    darknet_order: Tensor

    def __init__(
        self,
        in_channels: Sequence[int] = (512, 1024),
        out_channels: int = 1024,
        fine_channels: int = 64,
        num_convs: int = 2,
        norm_cfg: OptConfigType = None,
        init_cfg: OptMultiConfig = None,
    ) -> None:
        super().__init__(init_cfg=init_cfg)
        fine, coarse = in_channels
        widths = [coarse] + [out_channels] * num_convs
        conv = partial(build_darknet_conv, norm_cfg=norm_cfg)
        self.convs = nn.Sequential(
            *(conv(width, out_channels, 3) for width in widths[:-1])
        )
        self.passthrough = conv(fine, fine_channels, 1)
        self.fuse = conv(4 * fine_channels + widths[-1], out_channels, 3)
        self.register_buffer('darknet_order', torch.tensor(False))
        self._use_reorg = False  # reading the buffer would stall a GPU

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._use_reorg = bool(self.darknet_order)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor]:
        fine, coarse = self.passthrough(inputs[0]), self.convs(inputs[1])
        if self._use_reorg:
            fine = apply_darknet_reorg(fine)
        else:
            fine = F.pixel_unshuffle(fine, 2)
        return (self.fuse(torch.cat([fine, coarse], dim=1)),)
