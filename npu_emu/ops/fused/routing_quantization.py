"""The ways in which `npu_moe_init_routing_v2` quantises the rows that it gathers, by `quant_mode`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from npu_emu.ops.fused import narrow
from npu_emu.ops.fused.quantization import block_maxima, divided, dynamic_mx_quant, dynamic_quant
from npu_emu.runtime.dtype_codes import CODES

_FLOAT8 = dict.fromkeys((2, 4, 11, 14, 16), "float8_e5m2") | dict.fromkeys((3, 5, 12, 15, 17), "float8_e4m3fn")
_WITH_GIVEN_SCALE = {0: "int8", 6: "hifloat8", 7: "hifloat8"}
_PER_ROW = {1: "int8", 8: "hifloat8", 13: "int4"}
_MICROSCALING, _PER_BLOCK, _FLOORED, _FLOAT4 = (2, 3, 16, 17), (11, 12), (14, 15, 16, 17), 9
_FLOOR, _BLOCK = 1e-4, 128


def _to_float8(rows: Tensor, mode: int) -> tuple[Tensor, Tensor]:
    name, floor = _FLOAT8[mode], _FLOOR * (mode in _FLOORED)
    if mode in _PER_BLOCK:
        scales = block_maxima(rows.abs(), _BLOCK) / narrow.limits(name)[1]
        quantized = narrow.encode(divided(rows, scales.repeat_interleave(_BLOCK, 1)[:, : rows.shape[1]]), name)
        return quantized, pad(scales, (0, scales.shape[1] % 2)).unflatten(1, (-1, 2))
    block = 32 if mode in _MICROSCALING else _BLOCK
    quantized, codes = dynamic_mx_quant(rows, dst_type=CODES[name], block_size=block, scale_alg=1, max_low_bound=floor)
    scales = codes.flatten(1).view(torch.float8_e8m0fnu)
    return quantized, scales if mode in _MICROSCALING else scales[:, : -(-rows.shape[1] // block)].float()


def quantize(rows: Tensor, mode: int, scale: Tensor | None, offset: Tensor | None) -> tuple[Tensor, Tensor]:
    """The quantised rows and their scales."""
    rows = rows.float()
    if mode in _FLOAT8:
        return _to_float8(rows, mode)
    if mode == _FLOAT4:
        return dynamic_mx_quant(rows, dst_type=CODES[narrow.E2M1])
    if scale is not None and rows.shape[0]:
        rows = rows * scale
    if mode in _WITH_GIVEN_SCALE:
        return narrow.encode(rows if offset is None else rows + offset, _WITH_GIVEN_SCALE[mode]), rows.new_zeros(
            rows.shape[0]
        )
    if _PER_ROW[mode] != "int4":
        return dynamic_quant(rows, dst_type=CODES[_PER_ROW[mode]])
    scales = rows.abs().amax(1) / narrow.limits("int4")[1]  # packed in bytes, so the width need only be even
    return narrow.pack_nibbles(divided(rows, scales.unsqueeze(1)).round().to(torch.int8), torch.uint8), scales
