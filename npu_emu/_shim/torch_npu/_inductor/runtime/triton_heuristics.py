import typing as _typing

from torch._inductor.runtime.triton_heuristics import config_to_dict

from npu_emu_plugins.tiling import launch as _launch
from npu_emu_plugins.tiling.launch import resolve_grouped_runtime_block

__all__ = ["build_grouped_launch_policy", "config_to_dict", "resolve_grouped_runtime_block"]


def build_grouped_launch_policy(
    group_id: int, cfg: _typing.Any, *arguments: _typing.Any, **keywords: _typing.Any
) -> dict[str, _typing.Any]:
    return _launch.build_policy(group_id, config_to_dict(cfg), *arguments, **keywords)
