"""Sigmoid focal loss."""

from functools import partial

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from .gradients import upcast, write_gradients


def _compute_loss(
    target: Tensor, weight: Tensor, gamma: float, alpha: float, logits: Tensor
) -> Tensor:
    """Return the elementwise loss; background is label ``num_classes``."""
    classes = torch.arange(logits.size(1), device=logits.device)
    loss = torchvision.ops.sigmoid_focal_loss(
        logits, (target[:, None] == classes).to(logits), alpha, gamma
    )
    if weight.numel():
        loss = loss * F.pad(weight, (0, 1), value=1)[target, None]
    return loss


def sigmoid_focal_loss_forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    output: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    output.copy_(_compute_loss(target, weight, gamma, alpha, upcast(input)))


def sigmoid_focal_loss_backward(
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    grad_input: Tensor,
    gamma: float,
    alpha: float,
) -> None:
    loss = partial(_compute_loss, target, weight, gamma, alpha)
    write_gradients(loss, [input], torch.ones_like(input), [grad_input])
