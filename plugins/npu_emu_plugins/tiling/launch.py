"""The launch policy of a grouped kernel: how a variant tuned at one size is spread over the cores at another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from npu_emu_plugins.tiling import groups
from npu_emu_plugins.tiling.kernel import Names, block_name, ceil_div, tile_name


def _positive(config: Mapping[str, Any], name: str, what: str) -> int:
    if name not in config:
        raise RuntimeError(f"grouped launch policy is missing primary {what} {name}")
    if config[name] <= 0:
        raise RuntimeError(f"primary {what} {name} must be positive, got {config[name]}")
    return int(config[name])


def build_policy(
    group_id: int,
    cfg: Mapping[str, Any],
    runtime_block_arg_names: Names,
    group_features: groups.Features,
    primary_group_axis: str,
    primary_feature_index: int,
    axis_env: Mapping[str, int],
    npu_num_vector_core: int,
) -> dict[str, Any]:
    """Static axes keep the candidate's blocks. The primary axis aims at a number of programs."""
    config = cfg.get("kwargs", cfg)
    primary = block_name(primary_group_axis)
    static = tuple((name, int(config[name])) for name in runtime_block_arg_names if name in config and name != primary)
    policy = {"group_id": group_id, "static_blocks": static, "runtime_block_rules": (), "grid_target": 1}
    if primary not in runtime_block_arg_names:
        return policy

    programs = 1
    for name, block in static:
        axis = name.removesuffix("BLOCK").lower()
        if axis not in axis_env:
            raise RuntimeError(f"benchmark axis env is missing split axis {axis}")
        programs *= ceil_div(axis_env[axis], block)
    block = _positive(config, primary, "block")
    if primary_group_axis not in axis_env:
        raise RuntimeError(f"benchmark axis env is missing primary split axis {primary_group_axis}")
    tile = _positive(config, tile_name(primary_group_axis), "subblock")
    if groups.is_open_bucket_group(group_features, primary_feature_index, group_id):
        target = npu_num_vector_core // programs
    else:
        target = ceil_div(axis_env[primary_group_axis], block)
    rule = (("op", "ceildiv"), ("axis_name", primary_group_axis), ("block_sub", tile))
    return policy | {"runtime_block_rules": ((primary, rule),), "grid_target": max(1, target)}


def policy_of(
    meta: groups.GroupedKernelMeta, group_id: int, config: Mapping[str, int], tuned_at: Mapping[str, int], cores: int
) -> dict[str, Any]:
    specs, primary = meta.group_features, meta.primary_group_axis
    feature = [primary in spec.axis_names for spec in specs].index(True)
    return build_policy(group_id, config, meta.runtime_block_arg_names, specs, primary, feature, tuned_at, cores)


def resolve_grouped_runtime_block(axis_numel: int, expected_grid: int, block_sub: int) -> int:
    """Even blocks for the fewest programs that finish in as few tiles as `expected_grid` programs would."""
    for name, value in (("expected_grid", expected_grid), ("block_sub", block_sub)):
        if value <= 0:
            raise ValueError(f"{name} must be positive, got {value}")
    if axis_numel <= 0:
        return 1
    tiles = ceil_div(axis_numel, block_sub)
    return ceil_div(axis_numel, ceil_div(tiles, ceil_div(tiles, expected_grid)))


def runtime_blocks(policy: Mapping[str, Any], lengths: Mapping[str, int]) -> dict[str, int]:
    blocks = dict(policy["static_blocks"])
    for name, pairs in policy["runtime_block_rules"]:
        rule = dict(pairs)
        length = lengths[rule["axis_name"]]
        blocks[name] = resolve_grouped_runtime_block(length, policy["grid_target"], rule["block_sub"])
    return blocks
