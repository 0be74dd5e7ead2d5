"""A kernel as tiling sees it, whether it came from a launch, a line of JSON or Inductor's objects."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from npu_emu.api import Axis

Names = tuple[str, ...]

TEMPLATES = ("pointwise", "reduction", "persistent_reduction")
BLOCK_BYTES = 32  # the unit in which data moves to and from the unified buffer
ITEM_SIZES = {
    dtype: size
    for size, dtypes in {
        1: "bool int8 uint8 float8_e4m3fn float8_e5m2",
        2: "float16 bfloat16 int16 uint16",
        4: "float32 int32 uint32 complex32",
        8: "float64 int64 uint64 complex64",
        16: "complex128",
    }.items()
    for dtype in dtypes.split()
}


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def block_name(axis: str) -> str:
    return f"{axis.upper()}BLOCK"


def tile_name(axis: str) -> str:
    return f"{axis.upper()}BLOCK_SUB"


@dataclass(frozen=True)
class Access:
    """How one index expression uses the axes."""

    strides: tuple[tuple[str, int | None], ...]
    """Each axis that has a linear coefficient, with its hinted value if there is one."""
    unit: frozenset[str] = frozenset()
    """Axes that are alone in a term whose coefficient is 1."""
    strided: frozenset[str] = frozenset()
    """Axes in any other term."""
    nonlinear: frozenset[str] = frozenset()
    """Axes under a floor, a remainder or a power."""

    @classmethod
    def linear(cls, strides: Iterable[tuple[str, int]]) -> Access:
        used = tuple((name, stride) for name, stride in strides if stride)
        unit = frozenset(name for name, stride in used if stride == 1)
        return cls(used, unit, frozenset(name for name, _ in used) - unit)


@dataclass(frozen=True, kw_only=True)
class Kernel:
    axes: tuple[Axis, ...]
    """Outermost first. A dynamic axis has its hint for a length."""
    accesses: tuple[Access, ...]
    """Loads, then stores."""
    template: str
    workload: str | None = None
    item_size: int = 4
    tensors: int = 0

    @property
    def lengths(self) -> dict[str, int]:
        return {axis.name: axis.length for axis in self.axes}

    @property
    def persistent(self) -> bool:
        return self.template == "persistent_reduction"

    def in_order(self, names: Collection[str]) -> Names:
        return tuple(axis.name for axis in self.axes if axis.name in names)

    def resized(self, lengths: Mapping[str, int]) -> Kernel:
        return replace(self, axes=tuple(replace(axis, length=lengths[axis.name]) for axis in self.axes))


def outermost_first(axes: Iterable[Axis], modular: Collection[str] = ()) -> tuple[Axis, ...]:
    """Upstream compares names as text, so `x9` is outside `x10`. A remainder follows its quotient."""

    def rank(axis: Axis) -> tuple[bool, str]:
        if axis.name[0] in "wvt":
            return True, axis.name
        return False, f"{axis.name[0]}0{axis.name[1:]}" if axis.name in modular else axis.name

    return tuple(sorted(axes, key=rank, reverse=True))
