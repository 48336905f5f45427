"""DINOv2 as a torchvision ``VisionTransformer``."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from mmdet.registry import MODELS
from torch import Tensor, nn
from torchvision.models import VisionTransformer

from ...utils.errors import InputError

_PATCH_SIZE = 14
_HEAD_DIM = 64
_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@MODELS.register_module()
class DINOv2Encoder(nn.Module):
    """Map square RGB crops to the L2-normalised class token of DINOv2.

    It is frozen, and empty until weights are loaded: they decide its width
    and depth.

    Args:
        crop_size: Side of the input in pixels, a multiple of 14.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, crop_size: int = 168) -> None:
        super().__init__()
        if crop_size < 1 or crop_size % _PATCH_SIZE:
            raise InputError(
                f'`crop_size` must be a positive multiple of {_PATCH_SIZE}, '
                f'got {crop_size}.'
            )
        self.crop_size = crop_size
        self.vit: Any = None
        for name, values in dict(mean=_MEAN, std=_STD).items():
            self.register_buffer(
                name, torch.tensor(values)[:, None, None], persistent=False
            )
        self.register_state_dict_post_hook(_store_as_float16)

    def forward(self, crops: Tensor) -> Tensor:
        """Embed (N, 3, crop_size, crop_size) RGB crops in [0, 255]."""
        tokens = self.vit((crops - self.mean) / self.std)
        return F.normalize(tokens.float(), dim=1)

    def load_pretrained(
        self, weights: Mapping[str, Tensor], source: str
    ) -> None:
        """Load the state dict of a Hugging Face ``Dinov2Model``.

        Args:
            weights: The content of its ``model.safetensors``.
            source: The name of the weights in error messages.
        """
        try:
            converted = _convert_weights(weights, self.crop_size)
        except KeyError as error:
            raise InputError(
                f'{source} is not a DINOv2 model in the format of '
                f'facebook/dinov2-small: it has no tensor {error}.'
            ) from None
        # Rounded now, so that saving a checkpoint changes no prediction.
        self.load_state_dict(
            {f'vit.{key}': value.half() for key, value in converted.items()}
        )

    def _load_from_state_dict(
        self, state_dict: dict, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (token := state_dict.get(f'{prefix}vit.class_token')) is not None:
            embed_dim = token.size(-1)
            num_layers = sum(
                key.startswith(prefix) and key.endswith('.ln_1.bias')
                for key in state_dict
            )
            with torch.device('meta'):  # skips the random initialisation
                self.vit = VisionTransformer(
                    self.crop_size,
                    _PATCH_SIZE,
                    num_layers,
                    embed_dim // _HEAD_DIM,
                    embed_dim,
                    4 * embed_dim,
                )
            self.vit.heads = nn.Identity()
            self.vit.to_empty(device=self.mean.device)
            self.vit.requires_grad_(False).eval()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _store_as_float16(
    encoder: nn.Module, state_dict: dict, prefix: str, metadata: dict
) -> None:
    for name, parameter in encoder.named_parameters():
        state_dict[prefix + name] = parameter.half()


def _convert_weights(
    weights: Mapping[str, Tensor], crop_size: int
) -> dict[str, Tensor]:
    """Convert a ``Dinov2Model`` state dict to a ``VisionTransformer``'s."""
    weights = {key: value.float() for key, value in weights.items()}
    converted = {
        'class_token': weights['embeddings.cls_token'],
        'encoder.pos_embedding': _resize_position_embedding(
            weights['embeddings.position_embeddings'], crop_size // _PATCH_SIZE
        ),
    }
    if 'embeddings.register_tokens' in weights:
        raise InputError('DINOv2 models with registers are not supported.')
    num_layers = sum(key.endswith('.norm1.bias') for key in weights)
    for kind in ('weight', 'bias'):
        converted[f'conv_proj.{kind}'] = weights[
            f'embeddings.patch_embeddings.projection.{kind}'
        ]
        converted[f'encoder.ln.{kind}'] = weights[f'layernorm.{kind}']
        for index in range(num_layers):
            block = _convert_block(weights, f'encoder.layer.{index}', kind)
            converted |= {
                f'encoder.layers.encoder_layer_{index}.{key}': value
                for key, value in block.items()
            }
    return converted


def _convert_block(
    weights: Mapping[str, Tensor], prefix: str, kind: str
) -> dict[str, Tensor]:
    """Return a block's ``'weight'`` or ``'bias'`` tensors for torchvision."""

    def get_tensor(name: str) -> Tensor:
        return weights[f'{prefix}.{name}.{kind}']

    def fold_layer_scale(name: str, index: int) -> Tensor:
        # torchvision has no LayerScale, which only scales output channels.
        scale = weights[f'{prefix}.layer_scale{index}.lambda1']
        return torch.einsum('o,o...->o...', scale, get_tensor(name))

    return {
        f'ln_1.{kind}': get_tensor('norm1'),
        f'self_attention.in_proj_{kind}': torch.cat(
            [
                get_tensor(f'attention.attention.{name}')
                for name in ('query', 'key', 'value')
            ]
        ),
        f'self_attention.out_proj.{kind}': fold_layer_scale(
            'attention.output.dense', 1
        ),
        f'ln_2.{kind}': get_tensor('norm2'),
        f'mlp.0.{kind}': get_tensor('mlp.fc1'),
        f'mlp.3.{kind}': fold_layer_scale('mlp.fc2', 2),
    }


def _resize_position_embedding(embedding: Tensor, grid_size: int) -> Tensor:
    """Resize a (1, 1 + H * H, C) embedding to a square of ``grid_size``."""
    side = round((embedding.size(1) - 1) ** 0.5)
    grid = embedding[:, 1:].mT.unflatten(2, (side, side))
    grid = F.interpolate(grid, grid_size, mode='bicubic')
    return torch.cat([embedding[:, :1], grid.flatten(2).mT], dim=1)
