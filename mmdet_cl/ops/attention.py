"""Multi-scale deformable attention."""

from torch import Tensor

from .gradients import upcast, write_gradients


def _compute_attention(
    value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    # mmcv.ops is still being imported when this module is.
    from mmcv.ops import multi_scale_deform_attn

    return multi_scale_deform_attn.multi_scale_deformable_attn_pytorch(
        upcast(value), shapes, upcast(locations), upcast(weights)
    )


def ms_deform_attn_forward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return _compute_attention(value, shapes, locations, weights).to(value)


def ms_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    level_starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_locations: Tensor,
    grad_weights: Tensor,
    im2col_step: int,
) -> None:
    write_gradients(
        lambda v, loc, w: _compute_attention(v, shapes, loc, w),
        [value, locations, weights],
        grad_output,
        [grad_value, grad_locations, grad_weights],
    )
