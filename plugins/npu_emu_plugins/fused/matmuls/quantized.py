"""What the chip refuses in `npu_quant_matmul`, whose factors are both quantised."""

from __future__ import annotations

from torch import Tensor

from npu_emu.api import Contract, constraints
from npu_emu_plugins._narrow import (
    E8M0,
    HALVES,
    MX_BLOCK,
    PACKED_SCALES,
    covers,
    extents,
    factor_kind,
    is_flipped,
    is_nz,
    kind,
    kind_of,
    mx_covers,
)

_BLOCK = 128  # values along an axis that share a float32 scale


def _same_orientation(matrix: Tensor, scale: Tensor, *, mx: bool) -> bool:
    """Whether a matrix and its scales are both transposed in memory, or neither is."""

    def is_turned(tensor: Tensor, dim: int) -> bool:
        return tensor.stride(dim + 1) == tensor.stride(dim) * tensor.shape[dim]

    dim = max(scale.dim() - (3 if mx else 2), 0)
    if (1, 1) in (matrix.shape[-2:], scale.shape[dim : dim + 2]):
        return True
    return is_turned(matrix, matrix.dim() - 2) == is_turned(scale, dim)


def _host_checks(c: Contract, *, mixed: bool) -> None:
    """op-plugin's own checks. `mixed` is for factors of eight bits by four."""
    x1, x2, scale, tokens = c["x1"], c["x2"], c["scale"], c["pertoken_scale"]
    if tokens is None or mixed or min(each.dim() for each in (x1, x2, tokens, scale)) < 2:
        return
    mx = kind_of(tokens, c["pertoken_scale_dtype"]) == E8M0
    if mx or (tokens.dim(), scale.dim()) == (x1.dim(), x2.dim()):
        for matrix, name in (("x1", "pertoken_scale"), ("x2", "scale")):
            c.check(
                f"{name}.transposed",
                _same_orientation(c[matrix], c[name], mx=mx),
                f"Input {matrix} tensor and {name} tensor's transpose are not same, please check input.",
            )


def _integer_dtypes(c: Contract, scale: str | None, out: str, *, int4: bool) -> None:
    """The combinations for two int8 factors, or two of int4."""
    bias, by_token = kind_of(c["bias"]), c["pertoken_scale"] is not None
    c.dtype_in("scale.dtype", scale, "scale", ("UINT64", "BFLOAT16", "INT64", "FLOAT"))
    c.dtype_in("bias.dtype", bias, "bias", ("INT32", "BFLOAT16", "FLOAT16", "FLOAT"))
    c.dtype_in("output_dtype.value", out, "out", HALVES if int4 else ("INT8", *HALVES, "INT32"))
    c.dtype_in("pertoken_scale.dtype", kind_of(c["pertoken_scale"]), "pertokenScaleOptional", ("FLOAT",))
    if not c.kept("output_dtype.value"):
        return
    if by_token:
        given = "When pertokenScaleOptional is not nullptr,"
        c.require(
            "output_dtype.by_token",
            out in HALVES,
            f"{given} out dtype should be FLOAT16 or BFLOAT16, actual dtype is DT_{out}.",
        )
        c.require(
            "bias.float16_by_token",
            bias != "FLOAT16" or out != "BFLOAT16",
            f"{given} bias dtype is FLOAT16, out dtype should be FLOAT16, actual dtype is DT_{out}.",
        )
    else:
        given = "When pertokenScaleOptional is nullptr"
        c.require("bias.float16", bias != "FLOAT16", f"{given}, bias dtype should not be FLOAT16.", quoted=True)
        c.require(
            "bias.float32",
            bias != "FLOAT" or out == "BFLOAT16",
            f"{given} and bias dtype is FLOAT, out dtype should be BFLOAT16, actual dtype is DT_{out}.",
        )
    if not c.kept("output_dtype.by_token"):
        return
    c.require(
        "scale.packed_to_bfloat16",
        out != "BFLOAT16" or scale not in PACKED_SCALES or c.has("packed_scale_to_bfloat16"),
        "When the dtype of out is BFLOAT16, scale dtype should be BFLOAT16/FLOAT in A4W4/A8W8 scenario, "
        f"actual dtype is DT_{scale}.",
    )
    if by_token and not int4 and c.kept("scale.packed_to_bfloat16"):
        text = f"With a pertoken_scale, scale cannot be packed into integers, but its dtype is DT_{scale}."
        c.require("scale.packed_by_token", scale not in PACKED_SCALES, text)
    c.require(
        "bias.bfloat16",
        bias != "BFLOAT16" or out == "BFLOAT16",
        f"When bias dtype is BFLOAT16, out dtype should be BFLOAT16, actual dtype is DT_{out}.",
    )
    c.require(
        "scale.bfloat16",
        scale != "BFLOAT16" or out in ("BFLOAT16", "INT32"),
        f"When scale dtype is BFLOAT16, out dtype should be BFLOAT16 or INT32, actual dtype is DT_{out}",
    )
    c.require(
        "scale.packed_to_int32",
        out != "INT32" or scale not in PACKED_SCALES,
        f"When the dtype of out is INT32, scale dtype should be FLOAT or BFLOAT16, actual dtype is DT_{scale}.",
    )
    c.require(
        "offset.output",
        c["offset"] is None or out == "INT8" or (int4 and c["scale"].dim() == 2),
        f"Offset only exists when out dtype is INT8, actual dtype is DT_{out}.",
    )


def _float_dtypes(c: Contract, scale: str | None, out: str, left: str, right: str) -> None:
    """The combinations for factors of float8 or float4."""
    tokens = kind_of(c["pertoken_scale"], c["pertoken_scale_dtype"])
    half_scales = HALVES if right == "FLOAT4_E2M1" else ()
    c.require("x2.hifloat8", (left == "HIFLOAT8") == (right == "HIFLOAT8"), "If x1 or x2 is HIFLOAT8, both must be.")
    c.dtype_in("output_dtype.for_floats", out, "out", (*HALVES, "FLOAT"))
    c.dtype_in("scale.dtype_for_floats", scale, "x2Scale", (*PACKED_SCALES, "FLOAT", E8M0, *half_scales))
    c.dtype_in("pertoken_scale.dtype_for_floats", tokens, "x1Scale", ("FLOAT", E8M0))
    if c.kept("*scale.dtype_for_floats"):
        c.require(
            "pertoken_scale.e8m0",
            (scale == E8M0) == (tokens == E8M0),
            "If x1Scale or x2Scale is FLOAT8_E8M0, both must be.",
        )
    c.require(
        "offset.for_floats",
        c["offset"] is None,
        f"Offset only exists when out dtype is INT8, actual dtype is DT_{out}.",
    )
    if right == "FLOAT4_E2M1" and left != right:  # another kernel takes these
        return
    c.dtype_in("bias.dtype_for_floats", kind_of(c["bias"]), "bias", ("FLOAT",))
    if scale == tokens == "FLOAT" and min(c["scale"].dim(), c["pertoken_scale"].dim()) > 1:
        _blocks(c)


def _blocks(c: Contract) -> None:
    text = "when the quantization mode is G-B or B-B, bias must be null"
    c.require("bias.by_blocks", c["bias"] is None, text, quoted=True)
    if c.kept("group_sizes.*"):
        by_m, by_n, by_k = _group_sizes(c)
        text = f"With scales by blocks, groupSize must be [1, {_BLOCK}, {_BLOCK}] or [{_BLOCK}, {_BLOCK}, {_BLOCK}]."
        c.require("group_sizes.blocks", by_m in (0, 1, _BLOCK) and {by_n, by_k} <= {0, _BLOCK}, text)


def _dtypes(c: Contract, left: str, right: str) -> None:
    scale = kind_of(c["scale"], c["scale_dtype"])
    out = "INT8" if c["output_dtype"] is None else kind(c["output_dtype"])
    c.dtype_in("x1.dtype", left, "x1", "factors")
    c.dtype_in("x2.dtype", right, "x2", "factors")
    float8_by_float4 = right == "FLOAT4_E2M1" and left != right
    c.require(
        "y_scale.given", c["y_scale"] is None or float8_by_float4, "Current version do not support yScale.", quoted=True
    )
    if not c.kept("x1.dtype", "x2.dtype"):
        return
    if (left, right) == ("INT8", "INT4"):
        c.dtype_in("output_dtype.for_int8_by_int4", out, "out", HALVES)
        c.doubt(
            "offset.for_int8_by_int4",
            c["offset"] is not None,
            "int8 by int4 needs an offset of 8 * x2 * scale, summed over k.",
        )
        c.emulated("bias.for_int8_by_int4", c["bias"] is None, "A bias with int8 by int4")
    elif left.startswith("INT") or right.startswith("INT"):
        c.require(
            "x2.same_dtype",
            left == right,
            "In non-A8W4 case, x1 and x2 dtype should be same, "
            f"actual x1 dtype is DT_{left} and x2 dtype is DT_{right}.",
        )
        if left == right:
            _integer_dtypes(c, scale, out, int4=left == "INT4")
    else:
        _float_dtypes(c, scale, out, left, right)


def _group_sizes(c: Contract) -> list[int]:
    """How many values along m, n and k share a scale. A size of 0 is worked out from the shapes."""
    return list(c["group_sizes"] or (0, 0, 0))


def _mx_scales(c: Contract, m: int, k: int, n: int) -> None:
    by_m, by_n, by_k = _group_sizes(c)
    c.require(
        "scale.mx_shape",
        mx_covers(c["pertoken_scale"], k, m, left=True) and mx_covers(c["scale"], k, n, left=False),
        "x1Scale must be (m, ceil(k / 64), 2) and x2Scale (ceil(k / 64), n, 2), "
        f"for m={m}, k={k}, n={n} and group_sizes={_group_sizes(c)}.",
    )
    c.require(
        "group_sizes.mx",
        by_m <= 1 and by_n <= 1 and by_k in (0, MX_BLOCK),
        "With MX scales, groupSize must be [1, 1, 32].",
    )


def _scales(c: Contract, m: int, k: int, n: int) -> None:
    scale, tokens, offset = c["scale"], c["pertoken_scale"], c["offset"]
    by_m, by_n, by_k = _group_sizes(c)
    shapes = f"for m={m}, k={k}, n={n} and group_sizes={_group_sizes(c)}"
    c.emulated("scale.mx_alone", scale.dim() <= 2 or scale.element_size() > 1, "An MX scale without a pertoken_scale")
    if scale.dim() == 1:
        c.require(
            "scale.length",
            len(scale) in (1, n),
            f"Scale last dim should equal to x2 n dim {n} or 1, but actual is {len(scale)}.",
            quoted=True,
        )
    elif scale.dim():
        fit = covers(scale.shape[-2], k, by_k) and covers(scale.shape[-1], n, by_n)
        c.require(
            "scale.groups", fit, f"The shape {list(scale.shape)} of x2Scale does not give a group size, {shapes}."
        )
    if tokens is not None and tokens.dim() == 1:
        c.require(
            "pertoken_scale.length",
            len(tokens) in (1, m),
            f"PertokenScaleOptional 1st dim should be equal to x1 m dim {m} or 1, but actually is {len(tokens)}.",
            quoted=True,
        )
    elif tokens is not None and c.kept("scale.rank"):
        text = f"The dim num of x1Scale should be 1, but is {tokens.dim()}."
        if c.require("pertoken_scale.rank", min(scale.dim(), tokens.dim()) > 1, text):
            fit = covers(tokens.shape[-2], m, by_m) and covers(tokens.shape[-1], k, by_k)
            text = f"The shape {list(tokens.shape)} of x1Scale does not give a group size, {shapes}."
            c.require("pertoken_scale.groups", fit, text)
    if offset is not None and offset.shape != scale.shape:
        size = offset.numel()
        c.require(
            "offset.length",
            size in (1, n),
            f"Offset 1st dim should equal to x2 n dim {n} or 1, but actual is {size}.",
            quoted=True,
        )


def _bias(c: Contract, bias: Tensor, n: int) -> None:
    c.require(
        "bias.rank",
        bias.dim() in (1, 3) or (bias.shape[:-1] == (1,) and c.has("bias_as_a_row")),
        f"Bias dim-num should equal 3 or 1, but it is {bias.dim()}.",
        quoted=True,
    )
    if not c.kept("bias.rank"):
        return
    c.require(
        "bias.length",
        bias.shape[-1] == n,
        f"Bias last dim should be equal to x2 n dim {n}, but actually is {bias.shape[-1]}.",
        quoted=True,
    )


@constraints(
    "npu_quant_matmul",
    kernel="aclnnQuantMatmulV5",
    wrapper="Ascend/op-plugin: op_plugin/ops/opapi/QuantMatmulKernelNpuOpApi.cpp",
    source="hicann/ops-nn: matmul/quant_batch_matmul_v3/op_api",
    advice="Keep the scale in float32, or in bfloat16 for a bfloat16 result.",
)
def quant_matmul(c: Contract) -> None:
    """the chip's combinations of factor, scale, bias and result dtypes, and scales that fit the factors"""
    x1, x2 = c["x1"], c["x2"]
    left, right = factor_kind(x1, c["x1_dtype"]), factor_kind(x2, c["x2_dtype"])
    if is_nz(x2):
        c.kernel = "aclnnQuantMatmulWeightNz"
    _host_checks(c, mixed=x1.element_size() == 1 and x2.element_size() == 4)
    _dtypes(c, left, right)
    for name in ("scale", "pertoken_scale"):
        stated = kind_of(c[name], c[f"{name}_dtype"])
        plain = stated == kind_of(c[name]) or stated in PACKED_SCALES
        c.emulated(
            f"{name}_dtype.width",
            plain or (stated == E8M0 and c[name].element_size() == 1),
            f"A {name}_dtype of another width",
        )
    if not c.kept("factors.rank", "x?.*dtype"):  # the dtypes say how many values an element holds
        return
    m, k = extents(x1, left)
    depth, n = extents(x2, right)
    c.require(
        "x2.depth", k == depth, f"x1 k dim and x2 k dim should be same, but x1 is {k}, x2 is {depth}.", quoted=True
    )
    if right == "INT4":
        c.require(
            "x1.transposed_int4",
            not is_flipped(x1),
            "TransposeX1 should be false in a4w4/a8w4 scenario, but now is true.",
            quoted=True,
        )
        c.require("x2.matrix_int4", x2.dim() == 2, f"x2 should be 2-d in a4w4/a8w4, but is {x2.dim()}.", quoted=True)
    if (left, right) == ("INT8", "INT4") and (limit := c.number("max_depth_int8_by_int4")):
        c.require(
            "max_depth_int8_by_int4", 0 < k <= limit, f"the k-dim must in [1, {limit}], which is {k}", quoted=True
        )
    inner = m if is_flipped(x1) else k, k if is_flipped(x2) else n
    c.require(
        "max_inner_axis",
        c.within("max_inner_axis", *inner),
        f"x1 last dim or x2 last dim is larger than {c.fact('max_inner_axis')}, x1 is {inner[0]}, x2 is {inner[1]}.",
        quoted=True,
    )
    by_column = c["scale"].dim() == 1  # then k does not matter
    if (by_column or c.kept("x2.depth")) and c.kept("group_sizes.*", "pertoken_scale.e8m0", "*scale.transposed"):
        if c["scale"].element_size() == 1 and c["pertoken_scale"] is not None:
            _mx_scales(c, m, k, n)
        else:
            _scales(c, m, k, n)
    tokens = c["pertoken_scale"]
    if left == right == "INT8" and tokens is not None and tokens.shape == (1,):
        text = f"With int8 factors, pertoken_scale needs a value for each of the {m} rows of x1, but has 1."
        c.require("pertoken_scale.each_row", m <= 1, text)
    if c["bias"] is not None:
        _bias(c, c["bias"], n)
