"""Matrix products with quantised factors, and with transposes folded in."""

from __future__ import annotations

from itertools import zip_longest

from torch import Tensor

from npu_emu.api import ErrorCode

from ._contract import Contract, constraints
from ._narrow import (
    HALVES,
    MAX_INNER,
    PACKED_SCALES,
    covers,
    extents,
    factor_kind,
    is_flipped,
    is_nz,
    kind,
    kind_of,
    mx_covers,
    require_kind,
)

_OPAPI = "Ascend/op-plugin: op_plugin/ops/opapi/"
_E8M0 = "FLOAT8_E8M0"


def _same_orientation(matrix: Tensor, scale: Tensor, *, mx: bool) -> bool:
    def is_turned(tensor: Tensor, dim: int) -> bool:
        return tensor.stride(dim + 1) == tensor.stride(dim) * tensor.shape[dim]

    dim = max(scale.dim() - (3 if mx else 2), 0)
    if (1, 1) in (matrix.shape[-2:], scale.shape[dim : dim + 2]):
        return True
    return is_turned(matrix, matrix.dim() - 2) == is_turned(scale, dim)


def _upstream_checks(c: Contract, *, mixed: bool) -> None:
    x1, x2, scale, tokens, groups = c["x1"], c["x2"], c["scale"], c["pertoken_scale"], c["group_sizes"] or (0, 0, 0)
    c.check(len(groups) == 3, f"group_sizes only support input with three elements, but got {len(groups)}")
    in_range = all(0 <= size <= MAX_INNER for size in groups)
    c.check(in_range, "group param value must conform to range [0, 65535]", ErrorCode.VALUE)
    longer, shorter = (x1, x2) if x1.dim() > x2.dim() else (x2, x1)
    for long, short in zip_longest(reversed(longer.shape[:-2]), reversed(shorter.shape[:-2]), fillvalue=1):
        c.check(
            min(long, short) <= 1 or long == short,
            f"the x1 shape and x2 shape not supported for broadcast, the short_dim is {short} and  "
            f"the long_dim is {long}",
        )
    if tokens is None or mixed or min(tokens.dim(), scale.dim()) < 2:
        return
    mx = kind_of(tokens, c["pertoken_scale_dtype"]) == _E8M0
    if mx or (tokens.dim(), scale.dim()) == (x1.dim(), x2.dim()):
        for matrix, name in (("x1", "pertoken_scale"), ("x2", "scale")):
            c.check(
                _same_orientation(c[matrix], c[name], mx=mx),
                f"Input {matrix} tensor and {name} tensor's transpose are not same, please check input.",
            )


def _integer_dtypes(c: Contract, scale: str | None, out: str, *, int4: bool) -> None:
    """The combinations for two int8 factors, or two of int4."""
    bias, by_token = kind_of(c["bias"]), c["pertoken_scale"] is not None
    require_kind(c, scale, "scale", ("UINT64", "BFLOAT16", "INT64", "FLOAT"))
    require_kind(c, bias, "bias", ("INT32", "BFLOAT16", "FLOAT16", "FLOAT"))
    require_kind(c, out, "out", HALVES if int4 else ("INT8", *HALVES, "INT32"))
    require_kind(c, kind_of(c["pertoken_scale"]), "pertokenScaleOptional", ("FLOAT",))
    if by_token:
        given = "When pertokenScaleOptional is not nullptr,"
        c.require(out in HALVES, f"{given} out dtype should be FLOAT16 or BFLOAT16, actual dtype is DT_{out}.")
        c.require(
            bias != "FLOAT16" or out == "FLOAT16",
            f"{given} bias dtype is FLOAT16, out dtype should be FLOAT16, actual dtype is DT_{out}.",
        )
    else:
        given = "When pertokenScaleOptional is nullptr"
        c.require(bias != "FLOAT16", f"{given}, bias dtype should not be FLOAT16.")
        c.require(
            bias != "FLOAT" or out == "BFLOAT16",
            f"{given} and bias dtype is FLOAT, out dtype should be BFLOAT16, actual dtype is DT_{out}.",
        )
    c.require(
        out != "BFLOAT16" or scale not in PACKED_SCALES or c.fact("packed scale to bfloat16"),
        "When the dtype of out is BFLOAT16, scale dtype should be BFLOAT16/FLOAT in A4W4/A8W8 scenario, "
        f"actual dtype is DT_{scale}.",
    )
    c.require(
        bias != "BFLOAT16" or out == "BFLOAT16",
        f"When bias dtype is BFLOAT16, out dtype should be BFLOAT16, actual dtype is DT_{out}.",
    )
    c.require(
        scale != "BFLOAT16" or out in ("BFLOAT16", "INT32"),
        f"When scale dtype is BFLOAT16, out dtype should be BFLOAT16 or INT32, actual dtype is DT_{out}",
    )
    c.require(
        out != "INT32" or scale not in PACKED_SCALES,
        f"When the dtype of out is INT32, scale dtype should be FLOAT or BFLOAT16, actual dtype is DT_{scale}.",
    )
    c.require(
        c["offset"] is None or out == "INT8" or (int4 and c["scale"].dim() == 2),
        f"Offset only exists when out dtype is INT8, actual dtype is DT_{out}.",
    )


def _quant_matmul_dtypes(c: Contract, left: str, right: str) -> None:
    scale = kind_of(c["scale"], c["scale_dtype"])
    out = "INT8" if c["output_dtype"] is None else kind(c["output_dtype"])
    require_kind(c, left, "x1", "factors")
    require_kind(c, right, "x2", "factors")
    c.require(c["y_scale"] is None or (right == "FLOAT4_E2M1" != left), "Current version do not support yScale.")
    if (left, right) == ("INT8", "INT4"):
        require_kind(c, out, "out", HALVES)
        c.doubt(c["offset"] is not None, "int8 by int4 needs an offset of 8 * x2 * scale, summed over k.")
        c.emulated(c["bias"] is None, "A bias with int8 by int4")
    elif left.startswith("INT") or right.startswith("INT"):
        c.require(
            left == right,
            f"In non-A8W4 case, x1 and x2 dtype should be same, actual x1 dtype is DT_{left} and x2 "
            f"dtype is DT_{right}.",
        )
        _integer_dtypes(c, scale, out, int4=left == "INT4")
    else:
        c.require((left == "HIFLOAT8") == (right == "HIFLOAT8"), "If x1 or x2 is HIFLOAT8, both must be.")
        require_kind(c, out, "out", (*HALVES, "FLOAT"))
        require_kind(c, scale, "x2Scale", (*PACKED_SCALES, "FLOAT", _E8M0, *(HALVES if right == "FLOAT4_E2M1" else ())))
        tokens = kind_of(c["pertoken_scale"], c["pertoken_scale_dtype"])
        require_kind(c, tokens, "x1Scale", ("FLOAT", _E8M0))
        c.require((scale == _E8M0) == (tokens == _E8M0), "If x1Scale or x2Scale is FLOAT8_E8M0, both must be.")
        c.require(c["offset"] is None, f"Offset only exists when out dtype is INT8, actual dtype is DT_{out}.")
    for name in ("scale", "pertoken_scale"):
        stated = kind_of(c[name], c[f"{name}_dtype"])
        plain = stated == kind_of(c[name]) or stated in PACKED_SCALES
        c.emulated(plain or (stated == _E8M0 and c[name].element_size() == 1), f"A {name}_dtype of another width")


def _quant_matmul_scales(c: Contract, m: int, k: int, n: int) -> None:
    scale, tokens, offset = c["scale"], c["pertoken_scale"], c["offset"]
    by_m, by_n, by_k = c["group_sizes"] or (0, 0, 0)
    shapes = f"for m={m}, k={k}, n={n} and group_sizes={[by_m, by_n, by_k]}"
    if scale.element_size() == 1 and tokens is not None:
        fit = mx_covers(tokens, k, m, left=True) and mx_covers(scale, k, n, left=False)
        c.require(fit, f"x1Scale must be (m, ceil(k / 64), 2) and x2Scale (ceil(k / 64), n, 2), {shapes}.")
        return c.require(by_m <= 1 and by_n <= 1 and by_k in (0, 32), "With MX scales, groupSize must be [1, 1, 32].")
    c.require(scale.dim() > 0, "The dim num of scale should be 1, but is 0.")
    c.emulated(scale.dim() <= 2 or scale.element_size() > 1, "An MX scale without a pertoken_scale")
    if scale.dim() == 1:
        c.require(
            len(scale) in (1, n), f"Scale last dim should equal to x2 n dim {n} or 1, but actual is {len(scale)}."
        )
    else:
        fit = covers(scale.shape[-2], k, by_k) and covers(scale.shape[-1], n, by_n)
        c.require(fit, f"The shape {list(scale.shape)} of x2Scale does not give a group size, {shapes}.")
    if tokens is not None and tokens.dim() == 1:
        c.require(
            len(tokens) in (1, m),
            f"PertokenScaleOptional 1st dim should be equal to x1 m dim {m} or 1, but actually is {len(tokens)}.",
        )
    elif tokens is not None:
        c.require(min(scale.dim(), tokens.dim()) > 1, f"The dim num of x1Scale should be 1, but is {tokens.dim()}.")
        fit = covers(tokens.shape[-2], m, by_m) and covers(tokens.shape[-1], k, by_k)
        c.require(fit, f"The shape {list(tokens.shape)} of x1Scale does not give a group size, {shapes}.")
    if offset is not None and offset.shape != scale.shape:
        size = offset.numel()
        c.require(size in (1, n), f"Offset 1st dim should equal to x2 n dim {n} or 1, but actual is {size}.")
    return None


def _quant_matmul_bias(c: Contract, bias: Tensor, n: int) -> None:
    rank = max(c["x1"].dim(), c["x2"].dim())
    c.require(
        bias.dim() in (1, 3) or (bias.shape[:-1] == (1,) and c.fact("bias as a row")),
        f"Bias dim-num should equal 3 or 1, but it is {bias.dim()}.",
    )
    c.require(bias.shape[-1] == n, f"Bias last dim should be equal to x2 n dim {n}, but actually is {bias.shape[-1]}.")
    if bias.dim() == 3:
        c.require(
            rank == 3,
            "When bias dim-num is 3, infered out batch dim-num should be 1, "
            f"but infered out batch dim-num is {rank - 2}.",
        )
        c.require(bias.shape[1] == 1, f"Bias 2nd dim should be equal to 1, but it is {bias.shape[1]}.")


@constraints(
    "npu_quant_matmul",
    kernel="aclnnQuantMatmulV5",
    source=f"{_OPAPI}QuantMatmulKernelNpuOpApi.cpp; hicann/ops-nn: matmul/quant_batch_matmul_v3/op_api",
    advice="Keep the scale in float32, or in bfloat16 for a bfloat16 result.",
)
def quant_matmul(c: Contract) -> None:
    """the chip's combinations of factor, scale, bias and result dtypes, and scales that fit the factors"""
    x1, x2 = c["x1"], c["x2"]
    left, right = factor_kind(x1, c["x1_dtype"]), factor_kind(x2, c["x2_dtype"])
    if is_nz(x2):
        c.kernel = "aclnnQuantMatmulWeightNz"
    c.require(2 <= x1.dim() <= 6 and 2 <= x2.dim() <= 6, "The dim num of x1 and x2 should be 2 to 6.")
    _upstream_checks(c, mixed=x1.element_size() == 1 and x2.element_size() == 4)
    _quant_matmul_dtypes(c, left, right)
    (m, k), (depth, n) = extents(x1, left), extents(x2, right)
    c.require(k == depth, f"x1 k dim and x2 k dim should be same, but x1 is {k}, x2 is {depth}.")
    if right == "INT4":
        c.require(not is_flipped(x1), "TransposeX1 should be false in a4w4/a8w4 scenario, but now is true.")
        c.require(x2.dim() == 2, f"x2 should be 2-d in a4w4/a8w4, but is {x2.dim()}.")
    inner = m if is_flipped(x1) else k, k if is_flipped(x2) else n
    c.require(
        max(inner) <= MAX_INNER or not c.fact("limits the inner axis"),
        f"x1 last dim or x2 last dim is larger than 65535, x1 is {inner[0]}, x2 is {inner[1]}.",
    )
    _quant_matmul_scales(c, m, k, n)
    if c["bias"] is not None:
        _quant_matmul_bias(c, c["bias"], n)


def _weight_quant_upstream_checks(c: Contract) -> None:
    x, weight, group = c["x"], c["weight"], c["antiquant_group_size"]
    for name in ("x", "weight"):
        c.check(c[name].dim() >= 2, f"{name} shape do not support dim num less than 2, but it is {c[name].dim()}")
    c.check(min(x.dim(), weight.dim()) == 2 or x.dim() == weight.dim(), "x dim is not the same as weight dim")
    k = weight.shape[-2] * (8 if weight.element_size() == 4 and is_flipped(weight) else 1)
    c.check(
        x.shape[-1] == k, f"The k of x and weight should be equal. but x_k_dim is {x.shape[-1]}, weight_k_dim is {k}"
    )
    c.check(x.dim() != weight.dim() or x.shape[:-2] == weight.shape[:-2], "batch of x is diff from batch of weight")
    c.check(
        group == 0 or (32 <= group < k and group % 32 == 0),
        "antiquant_group_size can be either 0 or a multiple of 32 within the range 32 to weight_k_dim - 1.",
    )
    c.check(
        c["quant_scale"] is not None or c["quant_offset"] is None,
        "Quantization parameters are incorrectly set, quant_offset cannot exist in isolation from quant_scale",
    )
    c.check(c["inner_precise"] in (0, 1), f"inner_precise only support 0 or 1. but is:{c['inner_precise']}")


@constraints(
    "npu_weight_quant_batchmatmul",
    kernel="aclnnWeightQuantBatchMatmulV2",
    source=f"{_OPAPI}WeightQuantBatchMatmulV2KernelNpuOpApi.cpp; hicann/ops-nn: "
    "matmul/weight_quant_batch_matmul_v2/docs",
)
def weight_quant_batchmatmul(c: Contract) -> None:
    """16-bit activations, scales of the same dtype by tensor, channel or group, and a float32 bias for bfloat16"""
    _weight_quant_upstream_checks(c)
    x, weight, scale, group = c["x"], c["weight"], c["antiquant_scale"], c["antiquant_group_size"]
    stored, own = factor_kind(weight, c["weight_dtype"]), kind(x.dtype)
    c.listed_dtypes()
    require_kind(c, stored, "weight", "weights")
    c.require(x.dim() == weight.dim() == 2, "x and weight must have two dimensions.")
    k, n = extents(weight, stored)
    c.require(x.numel() and n, "Empty tensors are not supported.")
    c.require(max(k, n) <= MAX_INNER or not c.fact("limits the inner axis"), "k and n must be in the range [1, 65535].")
    require_kind(c, kind_of(scale), "antiquantScale", (own, *c.fact("other scales", "UINT8 INT64").split()))
    shapes = [(-(-k // group), n)] if group else [(1,), (1, 1), (n,), (1, n), (n, 1)]
    c.require(scale.shape in shapes, f"antiquantScale's shape should be one of {shapes}, but is {tuple(scale.shape)}.")
    if (offset := c["antiquant_offset"]) is not None:
        require_kind(c, kind_of(offset), "antiquantOffset", ("INT32" if kind_of(scale) in PACKED_SCALES else own,))
        c.require(offset.shape == scale.shape, "antiquantOffset's shape must be that of antiquantScale.")
    if (bias := c["bias"]) is not None:
        require_kind(c, kind_of(bias), "bias", f"bias for {own}")
        c.require(
            bias.shape in ((n,), (1, n)), f"bias's shape should be ({n},) or (1, {n}), but is {tuple(bias.shape)}."
        )
    if (output := c["quant_scale"]) is not None:
        c.require(c.fact("quantises its result"), "quantScale is not supported on this chip.")
        c.require(output.numel() in (1, n), f"quantScale must have 1 or {n} elements.")
        c.require(c["quant_offset"] is None or c["quant_offset"].shape == output.shape, "quantOffset's shape differs.")


@constraints(
    "npu_transpose_batchmatmul",
    kernel="aclnnTransposeBatchMatMul",
    source=f"{_OPAPI}TransposeBatchMatMulKernelNpuOpApi.cpp; hicann/ops-nn: matmul/transpose_batch_mat_mul",
)
def transpose_batchmatmul(c: Contract) -> None:
    """two 3-D factors of one dtype, the few permutations that the kernel has, and no bias"""
    x, weight, split = c["input"], c["weight"], 1 if c["batch_split_factor"] is None else c["batch_split_factor"]
    first, second = list(c["perm_x1"] or (0, 1, 2)), list(c["perm_x2"] or (0, 1, 2))
    if is_nz(weight) and not is_nz(x):
        c.kernel += "WeightNz"
        require_kind(c, kind(x.dtype), "x1", HALVES)
    c.require(x.dim() == weight.dim() == 3, "The dims of the two inputs should be 3.")
    c.require(
        x.dtype == weight.dtype,
        f"x1's dtype [DT_{kind(x.dtype)}] and x2's dtype [DT_{kind(weight.dtype)}] are not equal.",
    )
    c.require(first in ([0, 1, 2], [1, 0, 2]), "the perm of x1 should be [0, 1, 2] or [1, 0, 2].")
    c.require(second in ([0, 1, 2], [0, 2, 1]), "the perm of x2 should be [0, 1, 2] or [0, 2, 1].")
    c.require(list(c["perm_y"] or (1, 0, 2)) == [1, 0, 2], "the perm of y should be [1, 0, 2].")
    c.require(c["bias"] is None, "The bias is not supported in TransposeBatchMatMul.")
    c.emulated(c["bias"] is None, "bias")
    batch, k, n = (weight.shape[dim] for dim in second)
    shapes = f"{list(x.shape)}, {list(weight.shape)}"
    c.require(x.shape[2] == k, f"The k-axis of the two inputs are different {shapes}")
    c.require(x.shape[first[0]] == batch, f"The batch-axis of the two inputs are different {shapes}")
    c.require(split > 0 and batch % split == 0, f"batch_split_factor {split} must divide the batch, {batch}.")
    if (scale := c["scale"]) is not None:
        require_kind(c, kind(x.dtype), "x1", ("FLOAT16",))
        c.require(
            scale.shape == (batch * n,) and split == 1,
            f"dimTensorScale[{scale.dim()}] != 1 or the length of the first dim of scale != batch mul N",
        )
    if c.fact("limits the inner axis"):
        plain = scale is None and split == 1
        c.require(max(batch, n) <= MAX_INNER, "Batch and N should be less than 65536.")
        c.require(first[0] or k <= MAX_INNER, "When x1 is not transposed([B,M,K]), K should be less than 65536.")
        c.require(
            plain or not first[0] or batch * k <= MAX_INNER,
            "When x1 is transposed([M,B,K]) and Batch * K > 65535, input scale or batch_split_factor != 1 are not "
            "supported.",
        )
        c.require(
            second[1] == 1 or (plain and first[0]),
            "When x2 is transposed, input scale or batch_split_factor != 1 are not supported, permX1 must be [1,0,2].",
        )


@constraints(
    "npu_transpose_quant_batchmatmul",
    kernel="aclnnTransposeQuantBatchMatMul",
    source=f"{_OPAPI}TransposeQuantBatchMatMulKernelNpuOpApi.cpp; hicann/ops-nn: matmul/transpose_quant_batch_mat_mul",
)
def transpose_quant_batchmatmul(c: Contract) -> None:
    """8-bit floats as [M, B, K] and [B, K, N], with MX scales or scales by row and column"""
    x1, x2, by_row, by_column = c["x1"], c["x2"], c["x1_scale"], c["x2_scale"]
    order, split = list(c["perm_x2"] or (0, 1, 2)), c["batch_split_factor"] or 1
    for name in ("x1", "x2"):
        require_kind(c, kind_of(c[name], c[f"{name}_dtype"]), name, ("FLOAT8_E5M2", "FLOAT8_E4M3FN", "HIFLOAT8"))
    require_kind(c, kind(c["dtype"]), "out", (*HALVES, "HIFLOAT8"))
    c.require(x1.dim() == x2.dim() == 3, "The dims of the two inputs should be 3.")
    c.require(order in ([0, 1, 2], [0, 2, 1]), "the perm of x2 should be [0, 1, 2] or [0, 2, 1].")
    usual = all(list(c[name] or (1, 0, 2)) == [1, 0, 2] for name in ("perm_x1", "perm_y"))
    for holds, what in (
        (usual, "A perm of x1 or y other than [1, 0, 2]"),
        (split == 1, "batch_split_factor"),
        (c["bias"] is None, "bias"),
    ):
        c.require(holds, f"{what} is not supported.")
        c.emulated(holds, what)
    m, (batch, k, n) = len(x1), (x2.shape[dim] for dim in order)
    c.require(x1.shape[1:] == (batch, k), f"The shapes {list(x1.shape)} and {list(x2.shape)} do not match.")
    c.require(by_column is not None, "x2Scale must not be nullptr.")
    rows = None if by_row is None else by_row.shape
    if by_column.element_size() == 1:
        columns = (*((batch, k // 64, n)[dim] for dim in order), 2)
        c.require(k % 64 == 0, "With MX scales, K must be a multiple of 64.")
        fit = rows == (m, batch, k // 64, 2) and by_column.shape == columns
        c.require(fit, f"x1Scale must be {(m, batch, k // 64, 2)} and x2Scale {columns}.")
        c.require((c["group_sizes"] or [0])[-1] in (0, 32), "With MX scales, groupSizeK must be 32.")
    else:
        static = kind_of(by_column) in PACKED_SCALES
        fit = by_column.shape == (n,) and rows in ((None, (1,)) if static else ((m,),))
        c.require(fit, f"x1Scale must be ({1 if static else m},) and x2Scale ({n},).")
        c.require(static or (k, n) == (512, 128), "With scales by row and column, K must be 512 and N must be 128.")
