"""mmdet's most common blocks, built on :func:`run_conv_norm`."""

from collections.abc import Callable
from typing import Any

from mmcv.cnn import ConvModule, Swish
from mmdet.models.backbones import ResNet, ResNetV1d, ResNeXt, resnext
from mmdet.models.backbones.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from .folding import run_conv_norm

_ACTIVATIONS = {nn.ReLU: 'relu', nn.SiLU: 'swish', Swish: 'swish'}


class FusedConvModule(ConvModule):
    """A ``ConvModule`` whose three layers run as one operation."""

    def forward(
        self, x: Tensor, activate: bool = True, norm: bool = True
    ) -> Tensor:
        if self.order != ('conv', 'norm', 'act') or self.with_explicit_padding:
            return super().forward(x, activate, norm)
        activate = activate and self.with_activation
        fused = _ACTIVATIONS.get(type(self.activate)) if activate else 'none'
        x = run_conv_norm(
            x, self.conv, self.norm if norm else None, fused or 'none'
        )
        return x if fused else self.activate(x)


class _FusedResidualMixin:
    def forward(self: Any, x: Tensor) -> Tensor:
        if self.with_cp or getattr(self, 'with_plugins', False):
            return super().forward(x)  # type: ignore[misc]
        y = run_conv_norm(x, self.conv1, self.norm1, 'relu')
        last_layers = (self.conv2, self.norm2)
        if isinstance(self, Bottleneck):
            y = run_conv_norm(y, *last_layers, 'relu')
            last_layers = (self.conv3, self.norm3)
        if self.downsample is not None:
            *pools, conv, norm = self.downsample
            for pool in pools:
                x = pool(x)
            x = run_conv_norm(x, conv, norm)
        return run_conv_norm(y, *last_layers, 'relu', residual=x)


class FusedBasicBlock(_FusedResidualMixin, BasicBlock):
    """A ``BasicBlock`` with the shortcut fused into its last convolution."""


class FusedBottleneck(_FusedResidualMixin, Bottleneck):
    """A ``Bottleneck`` with the shortcut fused into its last convolution."""


class FusedResNet(ResNet):
    """A ``ResNet`` whose stages can be run separately."""

    def get_stages(self) -> list[Callable[[Tensor], Tensor]]:
        """Return the stem, followed by each residual stage."""
        return [self._forward_stem, *map(self.get_submodule, self.res_layers)]

    def _forward_stem(self, x: Tensor) -> Tensor:
        if self.deep_stem:
            return self.maxpool(self.stem(x))
        # Max pooling commutes with ReLU, and leaves a quarter of its work.
        return self.maxpool(run_conv_norm(x, self.conv1, self.norm1)).relu_()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        outs = []
        for index, stage in enumerate(self.get_stages(), -1):
            x = stage(x)
            if index in self.out_indices:
                outs.append(x)
        return tuple(outs)


# By exact type: the subclasses here differ only in how they are constructed.
FUSED_TYPES: dict[type, type] = {
    ConvModule: FusedConvModule,
    BasicBlock: FusedBasicBlock,
    **dict.fromkeys((Bottleneck, resnext.Bottleneck), FusedBottleneck),
    **dict.fromkeys((ResNet, ResNetV1d, ResNeXt), FusedResNet),
}
