"""The switches of `torch_npu._inductor.config`. An attribute that a program assigns outranks its variable."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

from npu_emu.api import Profile
from npu_emu_plugins.tiling.kernel import TEMPLATES

_RATIO = "INDUCTOR_ASCEND_SYMBOLIC_GROUP_MAX_BENCHMARK_MEMORY_RATIO"
_DEFAULT_RATIO = 0.25

_assigned: Mapping[str, Any] = {}


class Switches(NamedTuple):
    enable_symbolic_shape_group_autotune: bool
    symbolic_group_allow_templates: tuple[str, ...]
    symbolic_group_max_benchmark_memory_ratio: float
    num_cube_core: int
    num_vector_core: int
    ub_size: int
    enable_welford: bool
    """Chooses between two Triton kernels for a variance, so it changes nothing here."""

    def groups(self, template: str) -> bool:
        return self.enable_symbolic_shape_group_autotune and template in self.symbolic_group_allow_templates


def read(profile: Profile) -> Switches:
    switches = Switches(
        os.environ.get("INDUCTOR_ASCEND_SYMBOLIC_GROUP_AUTOTUNE", "").lower() in ("1", "true", "yes"),
        _items(os.environ.get("INDUCTOR_ASCEND_SYMBOLIC_GROUP_TEMPLATES", ",".join(TEMPLATES))),
        _memory_ratio(os.environ.get(_RATIO)),
        *_cores(os.environ.get("NPU_DEVICE_LIMIT", ""), profile.cube_cores, profile.vector_cores),
        int(profile.tiling_buffer),
        os.environ.get("TORCHINDUCTOR_ENABLE_WELFORD") == "1",
    )
    return switches._replace(**{name: _assigned[name] for name in Switches._fields if name in _assigned})


def candidates_kept() -> int:
    """How many of the last candidates `FAST_RUN_WITH_MAX_TILING_NUM` leaves. 0 is all."""
    text = os.environ.get("FAST_RUN_WITH_MAX_TILING_NUM", "").strip()
    return int(text) if text.isdecimal() else 0


def serve(namespace: Mapping[str, Any], profile: Callable[[], Profile]) -> dict[str, Callable[[], Any]]:
    """Heed what is assigned in a module's namespace, and return the function that supplies each switch otherwise."""
    global _assigned
    _assigned = namespace
    read(profile())  # upstream stops at import if the core limit is wrong

    def look_up(name: str) -> Any:
        return getattr(read(profile()), name)

    return {name: partial(look_up, name) for name in Switches._fields}


def _items(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


@cache
def _memory_ratio(text: str | None) -> float:
    try:
        ratio = _DEFAULT_RATIO if text is None else float(text)
    except ValueError:
        ratio = 0
    if 0 < ratio <= 1:
        return ratio
    log = logging.getLogger("torch_npu._inductor.config")
    log.warning("Invalid %s=%r (must be in (0.0, 1.0]), fallback to %s", _RATIO, text, _DEFAULT_RATIO)
    return _DEFAULT_RATIO


def _cores(limit: str, cube_cores: int, vector_cores: int) -> tuple[int, int]:
    def stop(complaint: str) -> NoReturn:
        raise SystemExit(f"NPU_DEVICE_LIMIT={limit!r}, {complaint}")

    if not limit.strip():
        return cube_cores, vector_cores
    if len(_items(limit)) != 2:
        stop("which has invalid format:, It should be like '14,28' (cube_core_num,vector_core_num)")
    try:
        cube, vector = map(int, _items(limit))
    except ValueError:
        stop("which has invalid value, Both cube_core_num and vector_core_num must be integers.")
    if min(cube, vector) <= 0:
        stop("which has non-positive value, Both cube_core_num and vector_core_num must be positive value.")
    if cube > cube_cores or vector > vector_cores:
        stop(
            "both cube_core_num and vector_core_num must be less than or equal to device properties "
            f"({cube_cores}, {vector_cores})."
        )
    if vector != cube * (vector_cores // cube_cores):
        stop(f"vector_core_num should be cube_core_num * {vector_cores // cube_cores}")
    return cube, vector
