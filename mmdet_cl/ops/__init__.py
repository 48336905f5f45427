"""mmcv's compiled operators, served from torchvision and torch.

:mod:`mmdet_cl.finder` loads this package under the name ``mmcv._ext``, so it
imports nothing else of ``mmdet_cl``. Signatures are those that ``mmcv.ops``
calls: most write their results into tensors that the caller allocated.
"""

from collections.abc import Callable
from typing import NoReturn

from .attention import ms_deform_attn_backward, ms_deform_attn_forward
from .carafe import carafe_backward, carafe_forward
from .deform_conv import (
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from .focal_loss import sigmoid_focal_loss_backward, sigmoid_focal_loss_forward
from .masked_conv import masked_col2im_forward, masked_im2col_forward
from .roi_align import roi_align_backward, roi_align_forward
from .roi_pool import (
    deform_roi_pool_backward,
    deform_roi_pool_forward,
    roi_pool_backward,
    roi_pool_forward,
)
from .suppression import nms, nms_match, softnms

__all__ = [
    'carafe_backward', 'carafe_forward', 'deform_conv_backward_input',
    'deform_conv_backward_parameters', 'deform_conv_forward',
    'deform_roi_pool_backward', 'deform_roi_pool_forward',
    'get_compiler_version', 'get_compiling_cuda_version',
    'masked_col2im_forward', 'masked_im2col_forward',
    'modulated_deform_conv_backward', 'modulated_deform_conv_forward',
    'ms_deform_attn_backward', 'ms_deform_attn_forward', 'nms', 'nms_match',
    'roi_align_backward', 'roi_align_forward', 'roi_pool_backward',
    'roi_pool_forward', 'sigmoid_focal_loss_backward',
    'sigmoid_focal_loss_forward', 'softnms',
]  # fmt: skip


def get_compiler_version() -> str:
    """Return the text that ``mmcv.utils.collect_env`` reports."""
    return 'not compiled (operators from mmdet_cl)'


get_compiling_cuda_version = get_compiler_version


def __getattr__(name: str) -> Callable[..., NoReturn]:
    # mmcv.ops checks on import that all its operators exist, so a missing
    # one can only fail when it is called.
    if name.startswith('_'):
        raise AttributeError(name)

    def raise_unsupported(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f'The mmcv operator {name!r} needs compiled mmcv. Without it, '
            "mmdet_cl provides only the operators of mmdet's detectors."
        )

    return raise_unsupported
