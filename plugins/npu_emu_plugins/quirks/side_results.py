"""The shapes of the results that only autograd reads."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Kernel, Operator, Profile, Settings
from npu_emu_plugins import _float32
from npu_emu_plugins._stock import overload

_SUM, _MAX = 0, 2


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _fitted(tensor: Tensor, length: int) -> Tensor:
    """Cut, or padded with zeros, along its last dimension."""
    return tensor if tensor.size(-1) == length else torch.nn.functional.pad(tensor, (0, length - tensor.size(-1)))


@cache
def _embedding_bag(one_per_bag: bool) -> Kernel:
    def kernel(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> tuple[Tensor, ...]:
        _, mode, _, _, _, padding_index = options
        bags, bag_of_index, sizes, max_indices = torch.ops.aten._embedding_bag(weight, indices, offsets, *options)
        if mode == _SUM and padding_index < 0:
            bag_of_index = sizes.new_empty(0)
        elif not bag_of_index.numel():
            places = torch.arange(indices.numel(), device=indices.device)
            bag_of_index = (torch.bucketize(places, offsets[: len(bags)], right=True) - 1).to(sizes.dtype)
        if mode != _MAX:
            max_indices = sizes.new_zeros(len(bags) if one_per_bag else 0)
        return bags, bag_of_index, _fitted(sizes, len(bags if one_per_bag else offsets)), max_indices

    return kernel


@cache
def _ctc_loss(alignment: int) -> Kernel:
    def kernel(log_probs: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
        loss, log_alpha = torch.ops.aten._ctc_loss.default(_widened(log_probs), *arguments)
        width = log_alpha.size(-1)
        return loss.to(log_probs.dtype), _fitted(log_alpha, width + -width % alignment).to(log_probs.dtype)

    return kernel


@cache
def _unmasked(op: Operator, widens: bool) -> Kernel:
    """A kernel takes the place of its rule's arithmetic, so this one has to widen half types itself."""
    stock, widened = overload(op), _float32.widened(op)

    def kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
        backward = widened if widens and _float32.is_narrow(*arguments) else stock
        return backward(*arguments[:-1], [True, True])

    return kernel


def kernel(op: Operator, profile: Profile, settings: Settings) -> Kernel | None:
    if op.name in ("aten::_embedding_bag", "aten::_embedding_bag_forward_only"):
        return _embedding_bag(profile.bag_max_indices)
    if op.name == "aten::_ctc_loss" and profile.ctc_alignment > 1:
        return _ctc_loss(profile.ctc_alignment)
    if op.name in ("aten::grid_sampler_2d_backward", "aten::grid_sampler_3d_backward"):
        return _unmasked(op, settings.chip_numerics)
    return None
