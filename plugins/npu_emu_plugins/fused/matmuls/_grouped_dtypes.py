"""The combinations of dtypes that `npu_grouped_matmul` takes, and the optional arguments that go with each."""

from __future__ import annotations

from torch import Tensor

from npu_emu.api import Contract
from npu_emu_plugins._narrow import E8M0, HALVES, PACKED_SCALES, factor_kind, kind, kind_of

UNGROUPED, BY_ROWS, BY_DEPTH = -1, 0, 2  # values of `group_type`
FLOAT_BLOCK = 128  # float8 values along each axis that share a float32 scale
_FLOATS = (*HALVES, "FLOAT")
_INT8_SCALES = {"INT8": PACKED_SCALES, "BFLOAT16": ("BFLOAT16",), "FLOAT16": ("FLOAT",)}  # by the result's dtype


def head(c: Contract, name: str) -> Tensor | None:
    """The first tensor of an optional list. An empty one counts as absent."""
    return c[name][0] if c[name] and c[name][0].numel() else None


def factor_kinds(c: Contract) -> tuple[str, str]:
    x, weight = c["x"][0], c["weight"][0]
    left = factor_kind(x, c.first("x_dtype"), quantised=False)
    return left, factor_kind(weight, c.first("weight_dtype"), quantised=weight.dtype != x.dtype)


def absent(c: Contract, case: str, *names: str) -> None:
    for name in names:
        detail = f"GMM: {name} must be nullptr in {case} case, but now is not nullptr."
        c.unsupported(f"{name}.given", head(c, name) is None, detail, f"{name} in {case} case")


def _float_activations(c: Contract, case: str, left: str, out: str) -> None:
    c.require("output_dtype.like_x", out == left, f"GMM: y dtype does not match with required dtype[DT_{left}].")
    c.dtype_in("bias.dtype", kind_of(head(c, "bias")), "bias", f"bias:{left}")
    absent(c, case, "scale", "offset", "per_token_scale")


def _quantised_weight(c: Contract, left: str, right: str) -> None:
    scale = kind_of(head(c, "antiquant_scale"))
    c.require(
        "antiquant_scale.required", scale, "GMM: antiquantScale must not be nullptr in antiquant, but now is nullptr."
    )
    c.dtype_in(
        "antiquant_scale.dtype",
        scale,
        "antiquantScale",
        ("UINT8", E8M0, left) if right == "FLOAT4_E2M1" else (left,),
    )
    c.dtype_in("antiquant_offset.dtype", kind_of(head(c, "antiquant_offset")), "antiquantOffset", (left,))


def _int8_factors(c: Contract, out: str) -> None:
    absent(c, "quant", "offset")
    known = c.dtype_in("output_dtype.for_int8", out, "y", ("INT8", *HALVES, "INT32"))
    c.dtype_in("bias.dtype_for_int8", kind_of(head(c, "bias")), "bias", "bias:INT8")
    c.require(
        "act_type.output",
        not (known and c["act_type"] and c.kept("act_type.*")) or out in HALVES,
        "quant case with output dtype int8 or int32 dose not support activation.",
        quoted=True,
    )
    if out == "INT32":
        return
    scale = kind_of(head(c, "scale"))
    c.require(
        "scale.required_for_int8", scale, "GMM: scale must not be nullptr in quant, but now is nullptr.", quoted=True
    )
    if not (known and scale) or not c.kept("scale.*"):
        return
    usual = scale in _INT8_SCALES.get(out, ())
    newer = out in HALVES and scale in (*PACKED_SCALES, "FLOAT")
    detail = (
        "per-channel quant case only supports scale with data type int64/uint64 when output is int8, or data type "
        "bfloat16 when output is bfloat16, or data type float32 when output is float16, but scale[0] has data type "
        f"DT_{scale} and output has data type DT_{out}!"
    )
    c.require("scale.dtype", usual or newer, detail)
    c.doubt("scale.newer_dtype", usual or not newer or c.has("more_scales"), detail)


def _quantised_factors(c: Contract, left: str, right: str, out: str) -> None:
    if right != "FLOAT4_E2M1" or left == right:  # float8 by float4 has its weight's scales in antiquant_scale
        absent(c, "quant", "antiquant_scale", "antiquant_offset")
    for name in ("scale", "per_token_scale"):
        if (scale := head(c, name)) is not None:
            mx = kind_of(scale, c.first(f"{name}_dtype")) == E8M0
            c.require(
                f"{name}.e8m0",
                mx == (scale.element_size() == 1),
                f"GMM: a {name} of one byte, and no other, is FLOAT8_E8M0.",
            )
    integers = left.startswith("INT")
    tokens = kind_of(head(c, "per_token_scale"), c.first("per_token_scale_dtype"))
    if c.kept("per_token_scale.e8m0"):
        c.dtype_in("per_token_scale.dtype", tokens, "perTokenScale", ("FLOAT",) if integers else ("FLOAT", E8M0))
    if left == right == "INT8":
        _int8_factors(c, out)
        return
    c.dtype_in("output_dtype.quantised", out, "y", HALVES if integers else _FLOATS)
    c.require(
        "scale.required",
        head(c, "scale") is not None or head(c, "antiquant_scale") is not None,
        "GMM: scale must not be null.",
        quoted=True,
    )
    if (left, right) == ("INT8", "INT4"):
        c.doubt(
            "bias.for_int4",
            head(c, "bias") is not None,
            "int8 by int4 needs a bias of 8 * weight * scale, summed over k.",
        )
        c.doubt(
            "group_list_type.for_int4",
            c["group_list_type"] == 1 or c["offset"],
            "int8 by int4 reads group_list as sizes, whatever its type.",
        )
    else:
        absent(c, "quant", "offset")


def _case(left: str, right: str) -> str:
    """CANN's word for a product in which both factors are quantised, neither, or only the weight."""
    if left not in _FLOATS:
        return "quant"
    return "non quant" if left == right else "antiquant"


def check_dtypes(c: Contract, *, by_depth: bool) -> None:
    for name in ("x", "weight"):
        uniform = all(each.dtype == c[name][0].dtype for each in c[name])
        c.require(
            f"{name}.uniform_dtype",
            uniform,
            f"GMM: {name} dtype does not match with required dtype[DT_{kind(c[name][0].dtype)}].",
        )
    left, right = factor_kinds(c)
    c.require(
        "factors",
        c.among("factors", f"{left}:{right}", "CANN dtypes"),
        "GMM: there is no matching xDtype and weightDtype pattern. "
        f"case with x dtype DT_{left} and weight dtype DT_{right} is not supported.",
    )

    if not c.kept("factors", "*.uniform_dtype"):
        return
    case = _case(left, right)
    if c["act_type"] and c.kept("act_type.*"):
        c.require("act_type.factors", left == right == "INT8", f"{case} case dose not support activation.", quoted=True)
        c.emulated("act_type.factors", case == "quant", "act_type without quantisation")
    if by_depth:
        allowed = case == "non quant" or left.startswith(("FLOAT8", "HIFLOAT8"))
        c.require("group_type.factors", allowed, f"GMM: {case} cases do not support splited axis is K.", quoted=True)

    out = kind(c["x"][0].dtype if c["output_dtype"] is None else c["output_dtype"])
    if case == "quant":
        _quantised_factors(c, left, right, out)
    elif case == "antiquant":
        _float_activations(c, case, left, out)
        _quantised_weight(c, left, right)
    else:
        _float_activations(c, case, left, out)
        absent(c, case, "antiquant_scale", "antiquant_offset")
