"""The grouped matrix product."""

from __future__ import annotations

from itertools import pairwise

import torch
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

_SOURCE = (
    "Ascend/op-plugin: op_plugin/ops/opapi/GroupedMatmulKernelNpuOpApi.cpp; "
    "hicann/ops-transformer: gmm/grouped_matmul (aclnn_grouped_matmul.cpp, docs/aclnnGroupedMatmulV5.md)"
)
_UNGROUPED, _BY_ROWS, _BY_DEPTH = -1, 0, 2
_FLOATS = (*HALVES, "FLOAT")
_MAX_GROUPS = 1024
_BY_GROUP = ("bias", "scale", "offset", "antiquant_scale", "antiquant_offset")


def _first(c: Contract, name: str) -> Tensor | None:
    return c[name][0] if c[name] and c[name][0].numel() else None


def _kinds(c: Contract) -> tuple[str, str]:
    x, weight = c["x"][0], c["weight"][0]
    left = factor_kind(x, c.first("x_dtype"), quantised=False)
    return left, factor_kind(weight, c.first("weight_dtype"), quantised=weight.dtype != x.dtype)


def _counts(c: Contract, weights: int, groups: int) -> None:
    inputs, split = len(c["x"]), c["split_item"] or 0
    c.check(inputs and weights, "Invalid inputs: neither x nor weight could be empty.")
    c.check(split in range(4), f"Invalid value of split_item [{split}], which should only be one of 0/1/2/3.")
    if split < 2 and groups:
        c.check(
            inputs == 1 and weights == groups,
            "Invalid inputs. When split_item = 0 or 1 and input group_list is not None, the following two conditions "
            "are supposed to be satisfied: (1) length of x equals 1; (2) length of weight equals that of group_list. "
            f"Actual lengths: x [{inputs}], weight [{weights}], group_list [{groups}].",
        )
    elif split < 2:
        c.check(
            inputs == weights,
            "When split_item = 0 or 1 and input group_list is None, the num of x tensors must equal the num of weight "
            f"tensors.Actual lengths: x [{inputs}], weight [{weights}].",
        )


def _absent(c: Contract, case: str, *names: str) -> None:
    for name in names:
        c.require(_first(c, name) is None, f"GMM: {name} must be nullptr in {case} case, but now is not nullptr.")
        c.emulated(_first(c, name) is None, f"{name} in {case} case")


def _integer_dtypes(c: Contract, out: str) -> None:
    scale = kind_of(_first(c, "scale"))
    _absent(c, "quant", "offset")
    require_kind(c, out, "y", ("INT8", *HALVES, "INT32"))
    require_kind(c, kind_of(_first(c, "bias")), "bias", "bias for INT8")
    c.require(
        not c["act_type"] or out in HALVES, "quant case with output dtype int8 or int32 dose not support activation."
    )
    if out == "INT32":
        return
    c.require(scale, "GMM: scale must not be nullptr in quant, but now is nullptr.")
    usual = scale in {"INT8": PACKED_SCALES, "BFLOAT16": ("BFLOAT16",), "FLOAT16": ("FLOAT",)}.get(out, ())
    newer = out in HALVES and scale in (*PACKED_SCALES, "FLOAT")
    text = (
        "per-channel quant case only supports scale with data type int64/uint64 when output is int8, or data type "
        "bfloat16 when output is bfloat16, or data type float32 when output is float16, but scale[0] has data type "
        f"DT_{scale} and output has data type DT_{out}!"
    )
    c.require(usual or newer, text)
    c.doubt(usual or c.fact("more scales"), text)


def _dtypes(c: Contract, group_type: int) -> None:
    left, right = _kinds(c)
    out = kind(c["x"][0].dtype if c["output_dtype"] is None else c["output_dtype"])
    for name in ("x", "weight"):
        uniform = all(each.dtype == c[name][0].dtype for each in c[name])
        c.require(uniform, f"GMM: {name} dtype does not match with required dtype[DT_{kind(c[name][0].dtype)}].")
    known = c.fact("factors").split()
    c.require(
        not known or f"{left}:{right}" in known,
        "GMM: there is no matching xDtype and weightDtype pattern. "
        f"case with x dtype DT_{left} and weight dtype DT_{right} is not supported.",
    )
    case = "quant" if left not in _FLOATS else "non quant" if left == right else "antiquant"
    c.require(not c["act_type"] or left == right == "INT8", f"{case} case dose not support activation.")
    c.emulated(not c["act_type"] or case == "quant", "act_type without quantisation")
    by_depth = case == "non quant" or (case == "quant" and left.startswith(("FLOAT8", "HIFLOAT8")))
    c.require(group_type != _BY_DEPTH or by_depth, f"GMM: {case} cases do not support splited axis is K.")
    if left in _FLOATS:
        c.require(out == left, f"GMM: y dtype does not match with required dtype[DT_{left}].")
        require_kind(c, kind_of(_first(c, "bias")), "bias", f"bias for {left}")
        _absent(c, case, "scale", "offset", "per_token_scale")
    if case == "antiquant":
        scale = kind_of(_first(c, "antiquant_scale"))
        c.require(scale, "GMM: antiquantScale must not be nullptr in antiquant, but now is nullptr.")
        require_kind(c, scale, "antiquantScale", ("UINT8", "FLOAT8_E8M0", left) if right == "FLOAT4_E2M1" else (left,))
        require_kind(c, kind_of(_first(c, "antiquant_offset")), "antiquantOffset", (left,))
    elif right != "FLOAT4_E2M1" or left == right:
        _absent(c, case, "antiquant_scale", "antiquant_offset")
    if case == "quant":
        _quantised_dtypes(c, left, right, out)


def _quantised_dtypes(c: Contract, left: str, right: str, out: str) -> None:
    for name in ("scale", "per_token_scale"):
        if (scale := _first(c, name)) is not None:
            mx = kind_of(scale, c.first(f"{name}_dtype")) == "FLOAT8_E8M0"
            c.require(mx == (scale.element_size() == 1), f"GMM: a {name} of one byte, and no other, is FLOAT8_E8M0.")
    tokens = kind_of(_first(c, "per_token_scale"), c.first("per_token_scale_dtype"))
    require_kind(c, tokens, "perTokenScale", ("FLOAT",) if left.startswith("INT") else ("FLOAT", "FLOAT8_E8M0"))
    if left == right == "INT8":
        return _integer_dtypes(c, out)
    require_kind(c, out, "y", HALVES if left.startswith("INT") else _FLOATS)
    c.require(
        _first(c, "scale") is not None or _first(c, "antiquant_scale") is not None, "GMM: scale must not be null."
    )
    if (left, right) != ("INT8", "INT4"):
        return _absent(c, "quant", "offset")
    c.doubt(_first(c, "bias") is not None, "int8 by int4 needs a bias of 8 * weight * scale, summed over k.")
    c.doubt(c["group_list_type"] == 1 or c["offset"], "int8 by int4 reads group_list as sizes, whatever its type.")
    return None


def _factors(c: Contract, group_type: int, *, stacked: bool) -> None:
    xs, weights = c["x"], c["weight"]
    left, right = _kinds(c)
    for index, x in enumerate(xs):
        rank_fits = 2 <= x.dim() <= 6 if group_type == _UNGROUPED else x.dim() == 2
        c.require(rank_fits, f"x[{index}] dim num should be 2 in this case, but now is {x.dim()}.")
        if min(x.shape[-2:]) > 1 and group_type == _BY_DEPTH:
            c.require(is_flipped(x), "When groupType is 2 and x is not separated, tensor in x should be transposed.")
        elif min(x.shape[-2:]) > 1:
            c.require(not is_flipped(x), f"When groupType is {group_type}, x can not be transposed.")
    rank = 3 if stacked else 2
    for index, weight in enumerate(weights):
        c.require(
            weight.dim() == rank, f"weight[{index}] dim num should be {rank} in this case, but now is {weight.dim()}."
        )
    turned = {is_flipped(weight) for weight in weights if min(weight.shape[-2:]) > 1}
    c.require(len(turned) < 2, "The transpose state must be the same for each tensor in weight.")
    c.require(group_type != _BY_DEPTH or True not in turned, "x and weight can not be transposed at the same time.")
    c.require(
        len(xs) in (1, len(weights)),
        f"When x and weight are separated, size of x {len(xs)} should equal to size of weight {len(weights)}.",
    )
    for index, weight in enumerate(weights):
        x = xs[index % len(xs)]
        (m, k), (depth, n) = extents(x, left), extents(weight, right)
        c.require(
            k == depth or (group_type == _BY_DEPTH and len(weights) > 1),
            f"k dim value of x and weight is not matched: x has {k}, and weight[{index}] has {depth}.",
        )
        inner = max(m if is_flipped(x) else k, depth if is_flipped(weight) else n)
        c.require(
            inner <= MAX_INNER or not c.fact("limits the inner axis"),
            f"The inner dim value of x and weight should less or equal to 65535, but now is {inner}.",
        )
        c.require(
            (c["split_item"] or 0) < 2 or n == extents(weights[0], right)[1],
            "n dim value of weight and y is not matched.",
        )


def _per_group_arguments(c: Contract, *, stacked: bool) -> None:
    weights, right = c["weight"], _kinds(c)[1]
    for name in _BY_GROUP:
        if _first(c, name) is None:
            continue
        c.require(
            len(c[name]) == len(weights), f"{name} size[{len(c[name])}] must be equal with weight size[{len(weights)}]."
        )
        for tensor, weight in zip(c[name], weights, strict=False):
            k, n = extents(weight, right)
            c.require(
                not stacked or tensor.shape[:1] == weight.shape[:1],
                f"{name} batch size{list(tensor.shape[:1])} should be euqal with groupList length[{len(weight)}].",
            )
            shape = tensor.shape[stacked:]
            if tensor.element_size() == 1:
                fit = mx_covers(torch.empty(shape, device="meta"), k, n, left=False)
            elif len(shape) == 2:
                block = 128 if name == "scale" and not right.startswith("INT") else 0
                fit = covers(shape[0], k, block) and (shape[1] == n or (block > 0 and covers(shape[1], n, block)))
            else:
                fit = shape == (n,) or (name == "scale" and shape.numel() == 1 and bool(c.fact("more scales")))
            c.require(
                fit, f"The shape {list(tensor.shape)} of {name} does not match KDim[{k}] and NDim[{n}] of weight."
            )
    if (tokens := _first(c, "per_token_scale")) is not None:
        rows = len(c["x"][0])
        c.require(
            len(c["x"]) == len(c["per_token_scale"]) == 1, "perTokenScaleOptional size must be 1, as must x size."
        )
        by_group = tokens.numel() == len(weights[0]) and not right.startswith("INT")
        c.require(
            tokens.shape[:1] == (rows,) or by_group,
            f"MDim{list(tokens.shape[:1])} of perTokenScaleOptional should be equal with MDim[{rows}] of x.",
        )


def _common(c: Contract, group_type: int, *, stacked: bool) -> None:
    _absent(c, "every", "activation_input", "activation_quant_scale", "activation_quant_offset")
    most = int(c.fact("most tensors", str(_MAX_GROUPS)))
    count = max(len(c["x"]), len(c["weight"]))
    c.require(count <= most, f"Length of tensorList should not exceed {most}, but actually got {count}.")
    _dtypes(c, group_type)
    _factors(c, group_type, stacked=stacked)
    if group_type == _BY_DEPTH:
        c.require(_first(c, "bias") is None, "When groupType is 2, bias must be empty.")
    else:
        _per_group_arguments(c, stacked=stacked)


def _group_tensor(c: Contract, listed: Tensor, weights: int) -> None:
    list_type = c["group_list_type"] or 0
    c.require(list_type in (0, 1, 2), "groupListType shoule be 0 or 1.")
    c.require(
        listed.shape[1:] == ((2,) if list_type == 2 else ()) and listed.dim(),
        "When groupList type is tensor, groupList dim only support 1 or 2(only when groupListType is 2), "
        f"but now groupList dim is {listed.dim()}, groupListType is {list_type}.",
    )
    c.require(listed.dtype == torch.int64, "Invalid dtype: Only int64 is supported for groupList.")
    c.require(
        0 < len(listed) <= _MAX_GROUPS,
        f"When groupList type is tenosr, size of groupList {len(listed)} should be less than or equal to 1024.",
    )
    c.require(
        c["group_type"] != _BY_ROWS or len(listed) == weights,
        f"When groupList is not null, size of groupList(tensor) {len(listed)} should be equal to "
        f"weight dim 0 {weights} "
        "with groupType 0.",
    )


@constraints("npu_grouped_matmul", kernel="aclnnGroupedMatmulV5", source=_SOURCE)
def grouped_matmul(c: Contract) -> None:
    """an explicit group_type, an int64 group_list, and the chip's dtype combinations, ranks and transposes"""
    group_type, listed, xs, weights = c["group_type"], c["group_list"], c["x"], c["weight"]
    c.check(group_type is not None, "Requires manual passing group_type, current is None.", ErrorCode.VALUE)
    c.check(
        group_type in (_UNGROUPED, _BY_ROWS, _BY_DEPTH),
        f"Use Tensor input with current cann version, The group type must be -1, 0 or 2, but now is [{group_type}]",
        ErrorCode.VALUE,
    )
    count = len(weights[0]) if len(weights) == 1 and weights[0].dim() == 3 else len(weights)
    _counts(c, count, 0 if listed is None or not listed.dim() else len(listed))
    joined = (c["split_item"] or 0) >= 2
    if is_nz(weights[0]):
        c.kernel = "aclnnGroupedMatmulWeightNz"
        c.require(group_type != _BY_DEPTH, "Not support split k dim now, groupType can not be 2.")
    elif _kinds(c)[0].startswith(("FLOAT8", "FLOAT4")) or c["x_dtype"] is not None or c["weight_dtype"] is not None:
        c.kernel = "aclnnGroupedMatmulV4"
    c.require(c["act_type"] != 3, "Activation function not support GELU_ERR_FUNC now.")
    c.require((c["act_type"] or 0) in range(6), "Activation function only support RELU/GELU_TANH/FASTGELU/SILU.")
    if group_type == _UNGROUPED:
        c.require(not joined, "When splitItem is 2/3, groupType can not be -1.")
        c.require(listed is None, "groupListOptional should be nullptr when groupType is -1.")
    elif group_type == _BY_DEPTH:
        c.require(
            len(xs) == 1, f"When groupType is 2, only support case with unseparated x, but now x size is {len(xs)}."
        )
        c.check(
            count == 1 or not joined,
            "When group_list is 2(K_SPLIT) and split_item is 2/3, the length of weight must equal x.",
            None,
        )
    else:
        c.require(
            joined or count == 1,
            "When grouplist is tensor, split m, single x, separated weight, separated y cases do not support.",
        )
        c.require(
            joined, f"When y is not separated, splitItem should be 2/3, but current splitItem is {c['split_item']}."
        )
    if listed is None:
        c.require(not joined or len(xs) > 1, "groupListOptional(tensor) is required in this case, but get nullptr.")
    else:
        _group_tensor(c, listed, count)
    if expected := c["tuning_config"]:
        c.require(expected[0] >= 0, f"Invalid tuningConfigOptional ({expected[0]})! It should be a non-negative num")
        c.emulated(expected[1:2] != [1], "The transposed NZ weight that tuning_config[1] selects")
    _common(c, group_type, stacked=group_type == _BY_ROWS and len(weights) == 1)


@constraints("npu_grouped_matmul.List", kernel="aclnnGroupedMatmul", source=_SOURCE)
def grouped_matmul_by_list(c: Contract) -> None:
    """with a Python list, group_list holds running totals and each weight is a matrix of its own"""
    ends, xs = c["group_list"] or [], c["x"]
    _counts(c, len(c["weight"]), len(ends))
    for index, (start, end) in enumerate(pairwise([0, *ends])):
        if (c["split_item"] or 0) < 2:
            what = f"group_list[{index}] - group_list[{index - 1}]" if index else "group_list[0]"
            text = f"{what} should be larger than or equal to 0, but now is {end - start}."
            c.check(end >= start, text, ErrorCode.VALUE)
        c.require(end >= start, "groupListOptional should be non-negative and incremental.")
    c.require(c["weight"][0].dim() == 2, "Only accept separated weight, but input weight is not separated.")
    if len(xs) == 1 and ends and xs[0].dim():
        c.require(
            len(ends) == len(c["weight"]),
            f"When groupList is not null, size of groupList {len(ends)} should be equal to groupNum "
            f"{len(c['weight'])}.",
        )
        c.require(
            ends[-1] == len(xs[0]),
            f"When splited axis is M, the last value of group list({ends[-1]}) must equal with x "
            f"shape[0] ({len(xs[0])}).",
        )
    dropped = c["act_type"] or c["group_list_type"] or c["per_token_scale"] or c["group_type"] == _BY_DEPTH
    c.emulated(not dropped, "With a Python group_list, the act_type, group_list_type, per_token_scale or K split")
    _common(c, _BY_ROWS if ends or (c["split_item"] or 0) >= 2 else _UNGROUPED, stacked=False)


@constraints(
    "npu_grouped_matmul_swiglu_quant_v2",
    kernel="aclnnGroupedMatmulSwigluQuantV2",
    source="Ascend/op-plugin: op_plugin/ops/opapi/GroupedMatmulSwigluQuantV2NpuOpapi.cpp, and the operator's page",
)
def grouped_matmul_swiglu_quant(c: Contract) -> None:
    """quantised factors with their scales, an int64 group_list, and no bias"""
    x, weights, scales, listed = c["x"], c["weight"], c["weight_scale"], c["group_list"]
    for name in ("weight", "weight_scale"):
        c.check(c[name], f"The size of {name} should be greater than 0, current size is 0")
    weight, mx = weights[0], c["weight_scale_dtype"] is not None
    left, right = factor_kind(x, c["x_dtype"], quantised=False), factor_kind(weight, c["weight_dtype"])
    c.check(len(weights) == 1 or mx, f"The size of weight should be 1, current size is {len(weights)}")
    c.check(x.dim() >= 2, f"The x dim should greater than 2, but the actual value is {x.dim()}")
    if (between := c["dequant_dtype"]) is not None and c.fact("checks dequant_dtype"):
        c.check(
            kind(between) in ("INT8", *_FLOATS),
            "The optional parameter dequant_dtype only support torch.float32, torch.int8, torch.float16 and "
            f"torch.bfloat16 ,but the actual value is {kind(between)}.",
            ErrorCode.VALUE,
        )
    tiled = is_nz(weight) or weight.dim() == 5
    if tiled:
        c.kernel = "aclnnGroupedMatmulSwigluQuantWeightNzV2"
    c.emulated(weight.dim() != 5 or not is_nz(weight), "A 5-D view of a FRACTAL_NZ weight")
    require_kind(c, left, "x", "factors")
    require_kind(c, right, "weight", "factors")
    require_kind(c, kind(listed.dtype), "groupList", ("INT64",))
    require_kind(c, kind_of(c["x_scale"], c["x_scale_dtype"]), "xScale", ("FLOAT8_E8M0" if mx else "FLOAT",))
    c.require(c["bias"] is None, "bias must be nullptr.")
    c.emulated(c["bias"] is None, "bias")
    c.require((c["quant_mode"] or 0) == 2 * mx, f"quantMode must be {2 * mx} with these scales.")
    c.require((c["dequant_mode"] or 0) in ((2,) if mx else (0, 1)), "dequantMode does not go with these scales.")
    c.require((c["group_list_type"] or 0) in (0, 1), "groupListType must be 0 or 1.")
    c.require(weight.dim() >= 2 and scales[0].dim() > mx, "weight or weightScale has too few dimensions.")
    count = len(weights) if weight.dim() == 2 else len(weight)
    c.require(listed.shape == (count,) and count <= _MAX_GROUPS, f"groupList must list {count} groups, at most 1024.")
    c.require(x.dim() == 2 and c["x_scale"].shape[:1] == x.shape[:1], "x must be 2-D, with an xScale for each row.")
    k, (depth, n) = extents(x, left)[1], extents(weight, right)
    if weight.dim() == 5:
        depth, n = depth * weight.shape[2], n * weight.shape[1]
    c.require(k == depth, f"k dim value of x and weight is not matched: x has {k}, and weight has {depth}.")
    covered = scales[0].shape[-2 if mx else -1] == n
    c.emulated(covered or not (mx and weight.dim() == 2), "A list of weights that are wider than their scales")
    c.require(covered and n % 2 == 0, f"weightScale must cover an even N of {n}.")
    c.require(n <= int(c.fact("widest", str(n))), f"N must not exceed {c.fact('widest')}.")
    c.doubt(tiled or right != "INT8" or not c.fact("int8 in NZ only"), "an int8 weight must be FRACTAL_NZ.")
    mixed = (left, right) == ("INT8", "INT4")
    c.doubt(bool(c["weight_assist_matrix"]) == mixed, "weight_assist_matrix goes with int8 by int4, and only with it.")
    c.emulated(c["smooth_scale"] is None or not mx, "With MX scales, smooth_scale")
