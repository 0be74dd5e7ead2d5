"""What each pair of factors asks of a call of `npu_grouped_matmul`, on a chip with the fact `checks_by_factors`."""

from __future__ import annotations

from math import ceil

from torch import Tensor

from npu_emu.api import Contract
from npu_emu_plugins._narrow import E8M0, HALVES, MX_BLOCK, PACKED_SCALES, extents, is_flipped, is_nz, kind, kind_of
from npu_emu_plugins.fused.matmuls._grouped_dtypes import BY_DEPTH, FLOAT_BLOCK, UNGROUPED, factor_kinds, head

_PAIR = 2 * MX_BLOCK  # the values that share a pair of MX scales
_NZ_BYTES = 32
_INT4_GROUPS = 32, 64, 128, 256
_PAIRS = 2  # the `group_list_type` that lists groups with their sizes


def _require(c: Contract, id: str, holds: object, text: str) -> bool:
    return c.require(id, holds, text, fact="checks_by_factors")


def _kind(c: Contract, name: str) -> str | None:
    return kind_of(head(c, name), c.first(f"{name}_dtype"))


def _is_flipped_scale(scale: Tensor) -> bool | None:
    """Whether MX scales are stored transposed. `None` if their shape cannot tell."""
    rows, columns, _ = scale.shape[-3:]
    return None if 1 in (rows, columns) else scale.stride()[-3:] == (2, 2 * rows, 1)


def _mx_scales(c: Contract, tokens: Tensor, scale: Tensor, m: int, k: int, n: int) -> None:
    by_depth, weight, groups = c["group_type"] == BY_DEPTH, c["weight"][0], len(c["group_list"])
    pairs = k // _PAIR + groups if by_depth else ceil(k / _PAIR)
    text = f"With MX scales, per_token_scale must be {[m, pairs, 2]}, but is {list(tokens.shape)}."
    if _require(c, "per_token_scale.mx_shape", tokens.shape == (m, pairs, 2), text):
        text = "With MX scales, per_token_scale must be transposed exactly if x is."
        _require(c, "per_token_scale.mx_transpose", _is_flipped_scale(tokens) in (None, by_depth), text)
    if by_depth or weight.dim() == 3:
        wanted = [*weight.shape[:-2], pairs, n, 2]
        text = f"With MX scales, scale must be {wanted}, but is {list(scale.shape)}."
        if _require(c, "scale.mx_shape", list(scale.shape) == wanted, text):
            text = "With MX scales, scale must be transposed exactly if weight is."
            _require(c, "scale.mx_transpose", _is_flipped_scale(scale) in (None, is_flipped(weight)), text)


def _float_factors(c: Contract, left: str, right: str) -> None:
    scale, tokens, kinds = (
        head(c, "scale"),
        head(c, "per_token_scale"),
        (_kind(c, "scale"), _kind(c, "per_token_scale")),
    )
    if scale is None:
        return
    narrowest, bias = left.startswith("FLOAT4"), kind_of(head(c, "bias"))
    text = "float8 factors take no bias, and float4 factors only one of float32."
    _require(c, "bias.for_floats", bias is None or (narrowest and bias == "FLOAT"), text)
    plain = kinds in (("FLOAT", "FLOAT"), ("FLOAT", None)) or (kinds[0] in PACKED_SCALES and tokens is None)
    mx = kinds == (E8M0, E8M0)
    holds = mx if narrowest or is_nz(c["weight"][0]) else plain or (mx and left != "HIFLOAT8")
    text = (
        "scale and per_token_scale must both be FLOAT8_E8M0, which hifloat8 lacks. 8-bit factors in ND may instead "
        f"have float32 ones, or an int64 scale alone. They are {kinds[0]} and {kinds[1]}."
    )
    if not _require(c, "scale.for_floats", holds, text):
        return
    (m, k), n = extents(c["x"][0], left), extents(c["weight"][0], right)[1]
    if mx and tokens is not None:
        _mx_scales(c, tokens, scale, m, k, n)
    elif scale.dim() == 3:
        blocks = ceil(k / FLOAT_BLOCK)
        holds = tokens is not None and (tokens.shape, scale.shape[1:]) == ((m, blocks), (blocks, ceil(n / FLOAT_BLOCK)))
        text = f"A scale by blocks needs blocks of {FLOAT_BLOCK} each way, and a per_token_scale of {[m, blocks]}."
        _require(c, "scale.by_blocks", holds, text)


def _int8_factors(c: Contract, out: str) -> None:
    bias, scale, tokens = kind_of(head(c, "bias")), head(c, "scale"), head(c, "per_token_scale")
    allowed = ("INT32", out, "FLOAT") if out in HALVES else ("INT32",)
    text = f"With int8 factors and an output of {out}, bias must be one of {', '.join(allowed)}."
    _require(c, "bias.for_output", bias in (None, *allowed), text)
    if out == "INT32" or scale is None:
        return
    if tokens is not None:
        text = "With int8 factors, a per_token_scale needs a scale of floats and an output of float16 or bfloat16."
        _require(c, "scale.with_tokens", kind(scale.dtype) not in PACKED_SCALES, text)
        text = "With int8 factors, per_token_scale must have one dimension."
        _require(c, "per_token_scale.vector", tokens.dim() == 1, text)
    if c["weight"][0].dim() == 3:
        by_channel = scale.shape == (len(c["weight"][0]), c["weight"][0].shape[-1])
        holds = by_channel or (scale.dim() <= 2 and out != "INT8" and not c["act_type"])
        text = "With int8 factors, scale must be [groups, n], or one for each group without an int8 output or act_type."
        _require(c, "scale.by_channel", holds, text)


def _quantised_factors(c: Contract, left: str, right: str, out: str) -> None:
    weight = c["weight"][0]
    single = len(c["x"]) == 1 and (len(c["weight"]) == 1 or is_nz(weight)) and (c["split_item"] or 0) >= 2
    text = "Quantised factors need a group_list, one x, one output, and one weight unless it is in FRACTAL_NZ."
    if not _require(c, "x.single_quantised", single and c["group_list"] is not None, text):
        return
    if is_nz(weight):
        holds = out != "INT8" and "E5M2" not in left + right and left != "HIFLOAT8" and 1 not in extents(weight, right)
        text = "A FRACTAL_NZ weight excludes float8_e5m2, hifloat8, an int8 output, and a k or n of 1."
        _require(c, "weight.quantised_nz", holds, text)
    if left == "INT8":
        _int8_factors(c, out)
    elif left == "INT4":
        _require(c, "bias.with_int4", head(c, "bias") is None, "int4 factors take no bias.")
    else:
        _float_factors(c, left, right)


def _float4_weight(c: Contract, left: str, right: str, out: str) -> None:
    weight, (m, k) = c["weight"][0], extents(c["x"][0], left)
    by_float8 = left not in HALVES
    text = "A float4 weight for a wider x must be transposed exactly if x is float8."
    _require(c, "weight.float4_transpose", is_flipped(weight) == by_float8, text)
    holds = not any(each % _PAIR for each in extents(weight, right))
    _require(c, "weight.float4_aligned", holds, f"For a wider x, k and n of float4 must be multiples of {_PAIR}.")
    if by_float8:
        tokens, wanted = head(c, "per_token_scale"), (m, k // _PAIR, 2)
        holds = tokens is not None and tokens.shape == wanted and _kind(c, "per_token_scale") == E8M0
        text = f"float8 by float4 needs a per_token_scale of FLOAT8_E8M0 and {list(wanted)}."
        _require(c, "per_token_scale.for_float4", holds, text)
        holds = out in HALVES and kind_of(head(c, "bias")) in (None, out)
        text = "float8 by float4 needs an output of float16 or bfloat16, and any bias in that dtype."
        _require(c, "output_dtype.for_float4", holds, text)
    _require(c, "weight.float4_nz", is_nz(weight), "A float4 weight for a wider x must be in FRACTAL_NZ.")


def _wider_weight(c: Contract, right: str) -> None:
    """Of 8 bits, or int4."""
    weight, scale = c["weight"][0], c["antiquant_scale"][0]
    _require(c, "weight.antiquant_nd", not is_nz(weight), f"With x of 16 bits, a weight of {right} must be in ND.")
    by_groups = scale.dim() == weight.dim()
    size = extents(weight, right)[0] // scale.shape[-2] if by_groups else None
    text = f"antiquant_scale must be by channel, or for int4 by groups of one of {list(_INT4_GROUPS)}."
    _require(c, "antiquant_scale.group_size", not by_groups or (right == "INT4" and size in _INT4_GROUPS), text)
    if not right.startswith("INT"):
        _require(c, "weight.float8_transpose", is_flipped(weight), "With x of 16 bits, float8 must be transposed.")


def _quantised_weight(c: Contract, left: str, right: str, out: str) -> None:
    integers = right.startswith("INT")
    single = len(c["x"]) == 1 and (len(c["weight"]) == 1 or left not in HALVES)
    text = "A quantised weight needs one x and one weight under group_type 0, or for integers group_type -1."
    if not _require(c, "weight.single_quantised", integers if c["group_type"] == UNGROUPED else single, text):
        return
    text = "With a quantised weight and a float16 x, bias must be float16."
    _require(c, "bias.like_x", left != "FLOAT16" or kind_of(head(c, "bias")) in (None, left), text)
    text = "Only a weight of integers can have an antiquant_offset."
    _require(c, "antiquant_offset.for_integers", integers or head(c, "antiquant_offset") is None, text)
    if right.startswith("FLOAT4"):
        _float4_weight(c, left, right, out)
    else:
        _wider_weight(c, right)


def check_forms(c: Contract) -> None:
    """For a call that keeps every other condition. CANN's versions differ in int8 by int4."""
    (left, right), weight = factor_kinds(c), c["weight"][0]
    if (left, right) == ("INT8", "INT4") or not (c["x"][0].numel() and weight.numel()):
        return
    out = kind(c["x"][0].dtype if c["output_dtype"] is None else c["output_dtype"])
    if left not in (*HALVES, "FLOAT") and left.startswith("FLOAT4") == right.startswith("FLOAT4"):
        _quantised_factors(c, left, right, out)
        return
    text = "group_list_type 2 needs both factors to be quantised alike."
    c.tiling("group_list_type.quantised", c["group_list"] is None or c["group_list_type"] != _PAIRS, text)
    if left != right:
        _quantised_weight(c, left, right, out)
    elif is_nz(weight):
        holds = not any(size * each.itemsize % _NZ_BYTES for each in c["weight"] for size in each.shape[-2:])
        c.tiling("weight.nz_aligned", holds, f"k and n of a FRACTAL_NZ weight must each fill {_NZ_BYTES} bytes evenly.")
