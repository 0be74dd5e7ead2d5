"""The memory that upstream would need to time every group of a kernel, from its description of the arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from npu_emu_plugins.tiling.groups import UnsupportedGroupedPlan
from npu_emu_plugins.tiling.kernel import ITEM_SIZES


@dataclass(frozen=True)
class GroupedBenchmarkArgFootprint:
    group_id: int
    name: str
    kind: str
    dtype: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    num_bytes: int


@dataclass(frozen=True)
class GroupedBenchmarkFootprint:
    synthetic_bytes: int
    mutated_clone_bytes: int
    total_bytes: int
    group_bytes: tuple[tuple[int, int], ...]
    largest_group_id: int | None
    dominant_arg: GroupedBenchmarkArgFootprint | None


def evaluate_grouped_benchmark_expr(expr: object, axis_env: Mapping[str, int]) -> int:
    def each(operands: Iterable[object]) -> list[int]:
        return [evaluate_grouped_benchmark_expr(operand, axis_env) for operand in operands]

    match expr:
        case int(number) | {"const": number}:
            return int(number)
        case {"axis_name": name} if name in axis_env:
            return int(axis_env[name])
        case {"axis_name": name}:
            raise UnsupportedGroupedPlan(f"benchmark axis environment is missing {name}")
        case {"runtime_arg_index": _}:
            raise UnsupportedGroupedPlan("runtime_arg_index cannot be bounded during grouped codegen")
        case {"mul": operands}:
            return prod(each(operands))
        case {"add": operands}:
            return sum(each(operands))
        case {"floordiv": operands}:
            if len(values := each(operands)) == 2 and values[1]:
                return values[0] // values[1]
            raise UnsupportedGroupedPlan(f"invalid grouped benchmark floordiv expression: {expr}")
    raise UnsupportedGroupedPlan(f"unsupported grouped benchmark expression: {expr}")


def required_storage_numel(size: Sequence[int], stride: Sequence[int]) -> int:
    if len(size) != len(stride):
        raise UnsupportedGroupedPlan(f"benchmark size/stride rank mismatch: {tuple(size)} vs {tuple(stride)}")
    for what, values in (("size", size), ("stride", stride)):
        if min(values, default=0) < 0:
            raise UnsupportedGroupedPlan(f"negative benchmark tensor {what}: {tuple(values)}")
    return 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True)) if all(size) else 0


def _argument(spec: Mapping[str, Any], group_id: int, lengths: Mapping[str, int]) -> GroupedBenchmarkArgFootprint:
    kind, source = spec.get("kind"), spec.get("source")
    if kind == source == "workspace":
        layout = [spec["count_expr"]], [1]
    elif kind == "tensor" and source in ("buffer", "constant"):
        layout = spec["size_exprs"], spec["stride_exprs"]
    else:
        raise UnsupportedGroupedPlan(f"unsupported grouped benchmark arg: kind={kind}, source={source}")
    size, stride = (tuple(evaluate_grouped_benchmark_expr(each, lengths) for each in part) for part in layout)
    if (dtype := str(spec["dtype"]).removeprefix("torch.")) not in ITEM_SIZES:
        raise UnsupportedGroupedPlan(f"unknown grouped benchmark dtype: {spec['dtype']}")
    storage = required_storage_numel(size, stride) * ITEM_SIZES[dtype]
    name = spec.get("name", "unknown")
    return GroupedBenchmarkArgFootprint(group_id, name, spec["kind"], f"torch.{dtype}", size, stride, storage)


def estimate_grouped_benchmark_footprint(
    group_representatives: Mapping[str, Any],
    ordered_arg_specs: Iterable[Mapping[str, Any]],
    mutated_arg_names: Collection[str] = (),
) -> GroupedBenchmarkFootprint:
    """Every group's inputs are alive at once, and one group's mutated ones are cloned."""
    specs = [spec for spec in ordered_arg_specs if spec.get("kind") != "size" and spec.get("source") != "runtime_arg"]
    sizes = group_representatives["benchmark_axis_values_by_group"]
    by_group = {
        group_id: [_argument(spec, group_id, dict(sizes[group_id])) for spec in specs]
        for group_id in group_representatives["reachable_group_ids"]
    }
    totals = {group_id: sum(each.num_bytes for each in arguments) for group_id, arguments in by_group.items()}
    clones = [sum(each.num_bytes for each in group if each.name in mutated_arg_names) for group in by_group.values()]
    inputs, cloned = sum(totals.values()), max(clones, default=0)
    everything = (each for arguments in by_group.values() for each in arguments)
    return GroupedBenchmarkFootprint(
        synthetic_bytes=inputs,
        mutated_clone_bytes=cloned,
        total_bytes=inputs + cloned,
        group_bytes=tuple(totals.items()),
        largest_group_id=max(totals, key=totals.__getitem__, default=None),
        dominant_arg=max(everything, key=lambda each: each.num_bytes, default=None),
    )
