"""Small composites, and a small encoder for their verifier."""

import torch
from helpers import build_model, build_model_config
from mmdet.registry import MODELS
from safetensors.torch import save_file

from mmdet_cl.config.composite import BranchOptions, build_composite_config

EMBED_DIM = 64


def make_dinov2_weights():
    """Return a random one-layer `Dinov2Model` state dict."""
    generator = torch.Generator().manual_seed(0)
    dim, layer = EMBED_DIM, 'encoder.layer.0'
    shapes = {
        'embeddings.cls_token': (1, 1, dim),
        'embeddings.position_embeddings': (1, 17, dim),
        f'{layer}.layer_scale1.lambda1': (dim,),
        f'{layer}.layer_scale2.lambda1': (dim,),
    }
    layers = {
        'embeddings.patch_embeddings.projection': (dim, 3, 14, 14),
        'layernorm': (dim,),
        f'{layer}.norm1': (dim,),
        f'{layer}.norm2': (dim,),
        f'{layer}.attention.attention.query': (dim, dim),
        f'{layer}.attention.attention.key': (dim, dim),
        f'{layer}.attention.attention.value': (dim, dim),
        f'{layer}.attention.output.dense': (dim, dim),
        f'{layer}.mlp.fc1': (4 * dim, dim),
        f'{layer}.mlp.fc2': (dim, 4 * dim),
    }
    for name, shape in layers.items():
        shapes |= {f'{name}.weight': shape, f'{name}.bias': shape[:1]}
    weights = {
        key: 0.1 * torch.randn(shape, generator=generator)
        for key, shape in shapes.items()
    }
    for key, tensor in weights.items():
        if 'lambda' in key or 'norm' in key and key.endswith('weight'):
            tensor += 1
    return weights


def write_dinov2(directory):
    save_file(make_dinov2_weights(), directory / 'model.safetensors')
    return directory


def build_composite(kind='gfl', steps=('abc', 'de'), frozen=None, **options):
    """Return a composite in eval mode, and its frozen detector on its own."""
    cfg = build_model_config(kind)
    frozen = frozen or build_model(cfg, len(steps[0]))
    options.setdefault('verifier', dict(type='NearestNeighborVerifier'))
    model = MODELS.build(
        build_composite_config(cfg, steps, BranchOptions(**options))
    )
    model.init_weights()
    model.detector.load_state_dict(frozen.state_dict())
    for branch in model.branches:
        branch.copy_frozen_weights()
    if model.verifier is not None:
        model.verifier.precision = 'float32'
        model.verifier.encoder.load_pretrained(make_dinov2_weights(), '')
    return model.eval(), frozen
