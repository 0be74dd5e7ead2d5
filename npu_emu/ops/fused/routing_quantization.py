"""The ways in which `npu_moe_init_routing_v2` quantises the rows that it gathers, by `quant_mode`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

_E5M2, _E4M3 = torch.float8_e5m2, torch.float8_e4m3fn
_FLOAT8 = dict.fromkeys((2, 4, 11, 14, 16), _E5M2) | dict.fromkeys((3, 5, 12, 15, 17), _E4M3)
_MICROSCALING, _PER_BLOCK, _FLOORED = (2, 3, 16, 17), (11, 12), (14, 15, 16, 17)
_FLOOR = 1e-4


def _divided(rows: Tensor, scales: Tensor) -> Tensor:
    return torch.where(scales == 0, 0, rows / scales)


def _to_float8(rows: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    dtype, block, width = _FLOAT8[mode], 32 if mode in _MICROSCALING else 128, rows.shape[1]
    blocks = pad(rows, (0, -width % block)).unflatten(1, (-1, block))
    scales = blocks.abs().amax(-1).clamp(min=_FLOOR * (mode in _FLOORED)) / torch.finfo(dtype).max
    if mode not in _PER_BLOCK:  # up to a power of two
        fraction, exponent = torch.frexp(scales)
        scales = torch.where(scales == 0, 0, (exponent - (fraction == 0.5).int()).clamp(min=-126).float().exp2())
    quantized = _divided(blocks, scales.unsqueeze(-1)).flatten(1)[:, :width].to(dtype).contiguous()
    if mode in _MICROSCALING + _PER_BLOCK:
        scales = pad(scales, (0, scales.shape[1] % 2))
    if mode in _MICROSCALING:
        return quantized, scales.to(torch.float8_e8m0fnu)
    return quantized, scales.unflatten(1, (-1, 2)) if mode in _PER_BLOCK else scales


def quantize(rows: Tensor, mode: int, scale: Tensor | None, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """The quantised rows and their scales."""
    rows = rows.float()
    if mode in _FLOAT8:
        return _to_float8(rows, mode)
    if scale is not None and rows.shape[0]:
        rows = rows * scale
    if mode == 0:
        shifted = rows if offset is None else rows + offset
        return shifted.round().clamp(-128, 127).to(torch.int8), rows.new_zeros(rows.shape[0])
    scales = rows.abs().amax(1) / (127 if mode == 1 else 7)
    whole = _divided(rows, scales.unsqueeze(1)).round().to(torch.int8)
    if mode == 1:
        return whole, scales
    nibbles = whole.view(torch.uint8) & 15
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales
