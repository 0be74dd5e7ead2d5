"""What the chip refuses in `npu_grouped_matmul`: its groups, lists and shapes. `_grouped_*` have the rest."""

from __future__ import annotations

from itertools import cycle, pairwise

import torch
from torch import Tensor

from npu_emu.api import Contract, ErrorCode, constraints
from npu_emu_plugins._narrow import covers, extents, is_flipped, is_nz, mx_covers
from npu_emu_plugins.fused.matmuls._grouped_dtypes import (
    BY_DEPTH,
    BY_ROWS,
    FLOAT_BLOCK,
    UNGROUPED,
    absent,
    check_dtypes,
    factor_kinds,
    head,
)
from npu_emu_plugins.fused.matmuls._grouped_forms import check_forms

_SOURCES = {
    "wrapper": "Ascend/op-plugin: op_plugin/ops/opapi/GroupedMatmulKernelNpuOpApi.cpp",
    "source": "hicann/ops-transformer: gmm/grouped_matmul (aclnn_grouped_matmul.cpp, docs/aclnnGroupedMatmulV5.md)",
}
MAX_GROUPS = 1024
_BY_GROUP = ("bias", "scale", "offset", "antiquant_scale", "antiquant_offset")


def _joined(c: Contract) -> bool:
    """Whether the groups' results are one tensor."""
    return (c["split_item"] or 0) >= 2


def _counts(c: Contract, weights: int, groups: int) -> None:
    inputs = len(c["x"])
    if _joined(c) or not c.kept("inputs.empty", "split_item.value"):
        return
    if groups:
        c.check(
            "weight.count_by_groups",
            inputs == 1 and weights == groups,
            "Invalid inputs. When split_item = 0 or 1 and input group_list is not None, the following two conditions "
            "are supposed to be satisfied: (1) length of x equals 1; (2) length of weight equals that of group_list. "
            f"Actual lengths: x [{inputs}], weight [{weights}], group_list [{groups}].",
        )
    else:
        c.check(
            "weight.count",
            inputs == weights,
            "When split_item = 0 or 1 and input group_list is None, the num of x tensors must equal the num of weight "
            f"tensors.Actual lengths: x [{inputs}], weight [{weights}].",
        )


def _is_matrix(tensor: Tensor) -> bool:
    """A single row or column is its own transpose in memory."""
    return tensor.dim() >= 2 and min(tensor.shape[-2:]) > 1


def _ranks_and_transposes(c: Contract, group_type: int, *, stacked: bool) -> None:
    for index, x in enumerate(c["x"]):
        rank_fits = 2 <= x.dim() <= 6 if group_type == UNGROUPED else x.dim() == 2
        c.require("x.rank", rank_fits, f"x[{index}] dim num should be 2 in this case, but now is {x.dim()}.")
        if _is_matrix(x) and group_type == BY_DEPTH:
            c.require(
                "x.transposed_by_depth",
                is_flipped(x),
                "When groupType is 2 and x is not separated, tensor in x should be transposed.",
                quoted=True,
            )
        elif _is_matrix(x):
            c.require(
                "x.transposed",
                not is_flipped(x),
                f"When groupType is {group_type}, x can not be transposed.",
                quoted=True,
            )
    rank = 3 if stacked else 2
    for index, weight in enumerate(c["weight"]):
        found = weight.dim()
        c.require(
            "weight.rank",
            found == rank,
            f"weight[{index}] dim num should be {rank} in this case, but now is {found}.",
            quoted=True,
        )
    flipped = {is_flipped(weight) for weight in c["weight"] if _is_matrix(weight)}
    c.require(
        "weight.uniform_transpose",
        len(flipped) < 2,
        "The transpose state must be the same for each tensor in weight.",
        quoted=True,
    )
    c.require(
        "weight.transposed_by_depth",
        group_type != BY_DEPTH or not any(flipped),
        "x and weight can not be transposed at the same time.",
        quoted=True,
    )


def _sizes(c: Contract, group_type: int) -> None:
    xs, weights = c["x"], c["weight"]
    left, right = factor_kinds(c)
    c.require(
        "x.count",
        len(xs) in (1, len(weights)),
        f"When x and weight are separated, size of x {len(xs)} should equal to size of weight {len(weights)}.",
        quoted=True,
    )
    if not c.kept("x.rank", "weight.rank"):
        return
    shares_depth = group_type == BY_DEPTH and len(weights) > 1  # each weight has a stretch of k
    limit, first_width = c.fact("max_inner_axis"), extents(weights[0], right)[1]
    for x, (index, weight) in zip(cycle(xs), enumerate(weights), strict=False):
        m, k = extents(x, left)
        depth, n = extents(weight, right)
        c.require(
            "weight.depth",
            k == depth or shares_depth or not c.kept("factors"),
            f"k dim value of x and weight is not matched: x has {k}, and weight[{index}] has {depth}.",
        )
        inner = max(m if is_flipped(x) else k, depth if is_flipped(weight) else n)
        c.require(
            "max_inner_axis",
            c.within("max_inner_axis", inner),
            f"The inner dim value of x and weight should less or equal to {limit}, but now is {inner}.",
        )
        c.require(
            "weight.width",
            not _joined(c) or n == first_width,
            "n dim value of weight and y is not matched.",
            quoted=True,
        )


def _fits_weight(c: Contract, name: str, part: Tensor, k: int, n: int) -> bool:
    """Whether one group's bias, scale or offset has a shape that goes with a weight of `k` by `n`."""
    if part.element_size() == 1:
        return mx_covers(part, k, n, left=False)
    if part.dim() != 2:
        return part.shape == (n,) or (name == "scale" and part.numel() == 1 and c.has("more_scales"))
    rows, columns = part.shape
    if name == "scale" and not factor_kinds(c)[1].startswith("INT"):
        return covers(rows, k, FLOAT_BLOCK) and covers(columns, n, FLOAT_BLOCK)
    return covers(rows, k, 0) and columns == n


def _per_group(c: Contract, name: str, *, stacked: bool) -> None:
    tensors, weights = c[name], c["weight"]
    c.require(
        f"{name}.count",
        len(tensors) == len(weights),
        f"{name} size[{len(tensors)}] must be equal with weight size[{len(weights)}].",
        quoted=True,
    )
    for tensor, weight in zip(tensors, weights, strict=False):
        k, n = extents(weight, factor_kinds(c)[1])
        c.require(
            f"{name}.groups",
            not stacked or tensor.shape[:1] == weight.shape[:1],
            f"{name} batch size{list(tensor.shape[:1])} should be euqal with groupList length[{len(weight)}].",
            quoted=True,
        )
        if not c.kept(f"{name}.*count", f"{name}.groups"):
            return
        part = torch.empty(tensor.shape[1:], dtype=tensor.dtype, device="meta") if stacked else tensor
        c.require(
            f"{name}.shape",
            _fits_weight(c, name, part, k, n),
            f"The shape {list(tensor.shape)} of {name} does not match KDim[{k}] and NDim[{n}] of weight.",
        )


def _token_scale(c: Contract, scale: Tensor) -> None:
    rows = len(c["x"][0])
    c.require(
        "per_token_scale.count",
        len(c["x"]) == len(c["per_token_scale"]) == 1,
        "perTokenScaleOptional size must be 1, as must x size.",
    )
    by_group = scale.numel() == len(c["weight"][0]) and not factor_kinds(c)[1].startswith("INT")
    c.require(
        "per_token_scale.rows",
        scale.shape[:1] == (rows,) or by_group,
        f"MDim{list(scale.shape[:1])} of perTokenScaleOptional should be equal with MDim[{rows}] of x.",
        quoted=True,
    )


def _operands(c: Contract, group_type: int, *, stacked: bool) -> None:
    """What both overloads ask. With `stacked`, one weight of three dimensions holds every group's matrix."""
    absent(c, "every", "activation_input", "activation_quant_scale", "activation_quant_offset")
    limit = c.number("max_tensors") or MAX_GROUPS
    count = max(len(c["x"]), len(c["weight"]))
    c.require(
        "max_tensors",
        count <= limit,
        f"Length of tensorList should not exceed {limit}, but actually got {count}.",
        quoted=True,
    )
    check_dtypes(c, by_depth=group_type == BY_DEPTH)
    if not c.kept("group_type.*", "split_item.*", "*.count*", "weight.separate"):  # so the form of the call is unknown
        return
    _ranks_and_transposes(c, group_type, stacked=stacked)
    _sizes(c, group_type)
    if group_type == BY_DEPTH or not c.kept("x.rank", "weight.rank", "factors"):
        return
    for name in _BY_GROUP:
        if head(c, name) is not None and c.kept(f"{name}.*"):
            _per_group(c, name, stacked=stacked)
    if (scale := head(c, "per_token_scale")) is not None and c.kept("per_token_scale.given"):
        _token_scale(c, scale)


def _group_tensor(c: Contract, listed: Tensor, weights: int) -> None:
    if not c.kept("group_list.rank", "weight.count*"):
        return
    c.require(
        "group_list.length",
        c["group_type"] != BY_ROWS or len(listed) == weights or not c.kept("group_list.max_length"),
        f"When groupList is not null, size of groupList(tensor) {len(listed)} should be equal to "
        f"weight dim 0 {weights} with groupType 0.",
    )


def _choose_kernel(c: Contract) -> None:
    stated_dtypes = c["x_dtype"] is not None or c["weight_dtype"] is not None
    if is_nz(c["weight"][0]):
        c.kernel = "aclnnGroupedMatmulWeightNz"
        c.require(
            "group_type.with_nz",
            c["group_type"] != BY_DEPTH,
            "Not support split k dim now, groupType can not be 2.",
            quoted=True,
        )
    elif stated_dtypes or factor_kinds(c)[0].startswith(("FLOAT8", "FLOAT4")):
        c.kernel = "aclnnGroupedMatmulV4"


def _grouping(c: Contract, matrices: int) -> None:
    """Which forms of the inputs and the result each `group_type` takes."""
    joined = _joined(c)
    if c["group_type"] == BY_DEPTH:
        message = "When group_list is 2(K_SPLIT) and split_item is 2/3, the length of weight must equal x."
        c.check("weight.count_by_depth", matrices == 1 or not joined, message, None)
    elif c["group_type"] == BY_ROWS:
        detail = "When grouplist is tensor, split m, single x, separated weight, separated y cases do not support."
        c.require("weight.count_by_rows", joined or matrices == 1, detail, quoted=True)
        detail = f"When y is not separated, splitItem should be 2/3, but current splitItem is {c['split_item']}."
        c.require("split_item.by_rows", joined or matrices != 1, detail, quoted=True)
    if c["group_list"] is not None and c.kept("group_list.ungrouped"):
        _group_tensor(c, c["group_list"], matrices)


@constraints("npu_grouped_matmul", kernel="aclnnGroupedMatmulV5", **_SOURCES)
def grouped_matmul(c: Contract) -> None:
    """an explicit group_type, an int64 group_list, and the chip's dtype combinations, ranks and transposes"""
    group_type, listed, weights = c["group_type"], c["group_list"], c["weight"]
    matrices = len(weights[0]) if len(weights) == 1 and weights[0].dim() == 3 else len(weights)
    _counts(c, matrices, 0 if listed is None or not listed.dim() else len(listed))
    if not c.kept("inputs.empty"):
        return
    _choose_kernel(c)
    if c.kept("split_item.value", "weight.count*"):
        _grouping(c, matrices)
    elif listed is not None:
        _group_tensor(c, listed, matrices)
    turned = (c["tuning_config"] or [])[1:2] == [1]
    c.emulated("tuning_config.transposed", not turned, "The transposed NZ weight that tuning_config[1] selects")
    _operands(c, group_type, stacked=group_type == BY_ROWS and len(weights) == 1)
    if c.has("checks_by_factors") and c.kept("*"):
        check_forms(c)


@constraints("npu_grouped_matmul.List", kernel="aclnnGroupedMatmul", **_SOURCES)
def grouped_matmul_by_list(c: Contract) -> None:
    """with a Python list, group_list holds running totals and each weight is a matrix of its own"""
    ends, xs = c["group_list"] or [], c["x"]
    _counts(c, len(c["weight"]), len(ends))
    if not c.kept("inputs.empty"):
        return
    for index, (start, end) in enumerate(pairwise([0, *ends])):
        if not _joined(c):
            what = f"group_list[{index}] - group_list[{index - 1}]" if index else "group_list[0]"
            text = f"{what} should be larger than or equal to 0, but now is {end - start}."
            c.check("group_list.order_of_split", end >= start, text, ErrorCode.VALUE)
        else:
            c.require(
                "group_list.order",
                end >= start,
                "groupListOptional should be non-negative and incremental.",
                quoted=True,
            )
    c.require(
        "weight.separate",
        c["weight"][0].dim() == 2,
        "Only accept separated weight, but input weight is not separated.",
        quoted=True,
    )
    if len(xs) == 1 and ends and xs[0].dim() and c.kept("weight.*"):
        c.require(
            "group_list.length",
            len(ends) == len(c["weight"]),
            f"When groupList is not null, size of groupList {len(ends)} should be equal to groupNum "
            f"{len(c['weight'])}.",
            quoted=True,
        )
        c.require(
            "group_list.total",
            ends[-1] == len(xs[0]) or not c.kept("group_list.*"),
            f"When splited axis is M, the last value of group list({ends[-1]}) must equal with x "
            f"shape[0] ({len(xs[0])}).",
            quoted=True,
        )
    dropped = c["act_type"] or c["group_list_type"] or c["per_token_scale"] or c["group_type"] == BY_DEPTH
    c.emulated(
        "options.with_list",
        not dropped,
        "With a Python group_list, the act_type, group_list_type, per_token_scale or K split",
    )
    _operands(c, BY_ROWS if ends or _joined(c) else UNGROUPED, stacked=False)
