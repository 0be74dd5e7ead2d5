"""vllm-ascend's LoRA products. Each token, or each sequence, has an adapter's index, which is negative for none."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_emu.api import declare
from npu_emu.ops.arithmetic.precision import widened
from npu_emu.ops.declared.fakes import no_results
from npu_emu.ops.declared.misuse import OutOfBounds

_BY_TOKEN = "Tensor x, Tensor weight, Tensor indices, Tensor(a!) y"
_BY_SEQUENCE = "Tensor x, Tensor weight, Tensor lora_indices, Tensor seq_len, Tensor(a!) y"
_SLICE = "int slice_offset, int slice_size"


def _products(x: Tensor, weight: Tensor, indices: Tensor, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each adapter's rows, and their product with its matrix. The kernels find that by `width`, not by the shape."""
    size = width * x.shape[1]
    for adapter in indices[indices >= 0].unique().tolist():
        if len(matrix := weight.flatten()[adapter * size : (adapter + 1) * size]) < size:
            raise OutOfBounds(f"The adapter {adapter} is outside a weight of {list(weight.shape)}.")
        rows = (indices == adapter).nonzero()[:, 0]
        yield rows, widened(x[rows]) @ widened(matrix).view(width, -1).T


def _by_token(indices: Tensor, lengths: Tensor, tokens: int) -> Tensor:
    """Tokens after the last sequence have no adapter."""
    sequences = torch.searchsorted(lengths.cumsum(0), torch.arange(tokens), right=True)
    return torch.cat([indices[: len(lengths)], indices.new_full((1,), -1)])[sequences]


@declare(f"_C_ascend::bgmv_shrink({_BY_TOKEN}, float scale) -> ()", fake=no_results)
def bgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, scale: float) -> None:
    """It overwrites the rows that have an adapter."""
    for rows, product in _products(x, weight, indices, y.shape[1]):
        y[rows] = product * scale


@declare(f"_C_ascend::bgmv_expand({_BY_TOKEN}, {_SLICE}) -> ()", fake=no_results)
def bgmv_expand(x: Tensor, weight: Tensor, indices: Tensor, y: Tensor, offset: int, size: int) -> None:
    """It adds to some columns of the rows that have an adapter."""
    columns = y.narrow(1, offset, size)
    for rows, product in _products(x, weight, indices, size):
        columns[rows] = (product + columns[rows]).to(y.dtype)


@declare(f"_C_ascend::sgmv_shrink({_BY_SEQUENCE}, float scale) -> ()", fake=no_results)
def sgmv_shrink(x: Tensor, weight: Tensor, indices: Tensor, lengths: Tensor, y: Tensor, scale: float) -> None:
    bgmv_shrink(x, weight, _by_token(indices, lengths, len(x)), y, scale)


@declare(f"_C_ascend::sgmv_expand({_BY_SEQUENCE}, {_SLICE}) -> ()", fake=no_results)
def sgmv_expand(x: Tensor, weight: Tensor, indices: Tensor, lengths: Tensor, y: Tensor, offset: int, size: int) -> None:
    bgmv_expand(x, weight, _by_token(indices, lengths, len(x)), y, offset, size)
