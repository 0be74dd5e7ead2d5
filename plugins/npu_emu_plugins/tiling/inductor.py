"""Upstream's `SplitTiling`, which asks the same questions of Inductor's kernel objects and SymPy indexes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from npu_emu.api import Axis, NotEmulatedError
from npu_emu_plugins.tiling import groups, roles
from npu_emu_plugins.tiling.kernel import Access, Kernel, Names


def _names(axes: Iterable[Any]) -> Names:
    return tuple(axis.name for axis in axes)


class SplitTiling:
    """torch_npu's subclass supplies `_virtualized` and `_config`, since tests patch them there."""

    kernel: Any
    indexing: Sequence[Any] = ()
    _virtualized: Any
    _config: Any

    def __init__(self, kernel: object) -> None:
        raise NotEmulatedError("Triton kernels are not generated. `npu-emu tile` tiles a kernel that you describe.")

    def _pointwise_layout_kind(self) -> str | None:
        return roles.layout_kind(self._described())

    def _dynamic_pointwise_tiling_axis(self) -> Any:
        kernel = self._described()
        name = groups.unsplit_primary(kernel, _names(self.kernel.split_axis), _names(self.kernel.tiling_axis))
        found = (axis for axis in self.kernel.sorted_axis if axis.name == name and kernel.template == "pointwise")
        return next(found, None)

    def _build_group_features(
        self, workload: str | None, primary_axis: Any, pointwise_layout: str | None = None
    ) -> tuple[groups.GroupFeatureSpec, ...]:
        kernel = replace(self._described(), workload=workload)
        return groups.features(kernel, primary_axis.name, pointwise_layout, self._config.num_vector_core)

    def _build_grouped_meta(self) -> groups.GroupedKernelMeta | None:
        kernel, split = self._described(), self.kernel.split_axis
        if kernel.template == "pointwise" and tuple(self.kernel.features.scheduler_nodes()):
            raise NotEmulatedError("The workload of Inductor's scheduler nodes is not classified.")
        meta = groups.group(kernel, _names(split), _names(self.kernel.tiling_axis), self._config.num_vector_core)
        if meta and meta.secondary_runtime_symbolic_axes:
            self.kernel.split_axis = [axis for axis in split if axis.name not in meta.secondary_runtime_symbolic_axes]
        return meta

    def _described(self) -> Kernel:
        """Grouping asks only whether a length is dynamic, so none needs a hint."""
        source = self.kernel
        axes = tuple(
            Axis(axis.name, int(axis.length)) if isinstance(axis.length, Integral) else Axis(axis.name, 1, dynamic=True)
            for axis in source.sorted_axis
        )
        template = "reduction" if getattr(source, "inside_reduction", False) else "pointwise"
        if getattr(source, "persistent_reduction", False):
            template = "persistent_reduction"
        return Kernel(axes=axes, accesses=tuple(map(self._access, self.indexing)), template=template)

    def _access(self, index: Any) -> Access:
        used = [axis for axis in self.kernel.sorted_axis if axis.symbol() in index.free_symbols]
        strides = {axis.name: index.expand().coeff(axis.symbol()) for axis in used}
        linear = {name: self._hint(stride) for name, stride in strides.items() if stride != 0}
        return Access(tuple(linear.items()), nonlinear=frozenset(strides.keys() - linear.keys()))

    def _hint(self, stride: Any) -> int | None:
        if isinstance(stride, Integral):
            return int(stride)
        try:
            sizes = self._virtualized.graph.sizevars
            return int((getattr(sizes, "size_hint", None) or sizes.optimization_hint)(stride))  # renamed in torch 2.13
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
