"""Tiling under torch_npu's names."""

from types import SimpleNamespace
from unittest import mock

import pytest
import sympy
import torch
from torch.utils._sympy.functions import FloorDiv
from torch_npu._inductor import config
from torch_npu._inductor.codegen import split_tiling
from torch_npu._inductor.runtime import symbolic_grouping, triton_heuristics

import npu_emu
from npu_emu.api import Axis, LoopNest
from npu_emu.core import session

Y, X, S, T = sympy.symbols("y0 x1 s0 s1", integer=True)


def tiler(lengths, split, *indexing):
    axes = [
        SimpleNamespace(name=symbol.name, length=sympy.sympify(length), symbol=lambda symbol=symbol: symbol)
        for symbol, length in zip((Y, X), lengths, strict=True)
    ]
    made = object.__new__(split_tiling.SplitTiling)
    made.indexing = indexing
    made.kernel = SimpleNamespace(
        persistent_reduction=False,
        inside_reduction=False,
        sorted_axis=axes,
        split_axis=axes[:split],
        tiling_axis=axes,
        features=SimpleNamespace(scheduler_nodes=tuple),
    )
    return made


@pytest.mark.parametrize(
    ("indexing", "layout", "buckets"),
    [
        ([X + 64 * Y, Y + 128 * X], "transpose", (64, 128, 256, 512)),
        ([X + 64 * Y, Y], "broadcast", (16, 64, 256, 1024, 4096)),
        ([X + 64 * Y, Y + 128 * X, sympy.Integer(0)], "transpose_broadcast", (16, 64, 256, 1024, 4096)),
        ([X + 64 * Y, FloorDiv(X, 2)], None, None),
        ([X + S * Y, Y + 128 * X], None, None),
    ],
)
def test_the_layout_decides_the_buckets_of_a_dynamic_inner_axis(indexing, layout, buckets):
    made = tiler((128, S), 1, *indexing)
    assert made._pointwise_layout_kind() == layout
    meta = made._build_grouped_meta()
    assert (meta and meta.group_features[0].buckets) == buckets
    assert made._dynamic_pointwise_tiling_axis() is (layout and made.kernel.sorted_axis[1])


@pytest.mark.parametrize("method", ["size_hint", "optimization_hint"])
def test_a_symbolic_stride_takes_the_graphs_hint(method):
    graph = SimpleNamespace(sizevars=SimpleNamespace(**{method: lambda stride: stride.subs(S, 100)}))
    with mock.patch.object(split_tiling, "V", SimpleNamespace(graph=graph)):
        assert tiler((128, S), 1, X + S * Y, Y + 128 * X)._pointwise_layout_kind() == "transpose"


def test_a_second_dynamic_axis_leaves_the_split():
    made = tiler((S, T), 2, X + T * Y)
    meta = made._build_grouped_meta()
    assert (meta.primary_group_axis, meta.secondary_runtime_symbolic_axes) == ("y0", ("x1",))
    assert meta.group_features[0].buckets == (config.num_vector_core * 4096,)
    assert [axis.name for axis in made.kernel.split_axis] == ["y0"]


def test_no_triton_kernel_is_tiled():
    with pytest.raises(npu_emu.NotEmulatedError):
        split_tiling.SplitTiling(object())


def test_an_open_bucket_aims_at_the_cores_that_static_axes_leave():
    feature = {"name": "outer", "source": "outer_product", "axis_names": ("y0", "x1"), "buckets": (256,)}
    cfg = SimpleNamespace(kwargs={"Y0BLOCK": 2, "X1BLOCK": 16, "X1BLOCK_SUB": 8}, num_warps=1, num_stages=2)
    rest = ("Y0BLOCK", "X1BLOCK"), [feature], "x1", 0, {"y0": 8, "x1": 32}, 48
    policies = [triton_heuristics.build_grouped_launch_policy(group_id, cfg, *rest) for group_id in (0, 1)]
    assert [policy["grid_target"] for policy in policies] == [32 // 16, 48 // 4]
    assert policies[0]["static_blocks"] == (("Y0BLOCK", 2),)
    assert triton_heuristics.resolve_grouped_runtime_block(100_000, 24, 2048) == 5883


def test_the_footprint_is_the_storage_that_torch_would_allocate():
    feature = symbolic_grouping.GroupFeatureSpec("rows", "axis", ("x0",), (4, 10))
    table = symbolic_grouping.build_group_representatives([feature], ["x0"], [])
    spec = {"kind": "tensor", "source": "buffer", "name": "out", "dtype": torch.int16}
    spec |= {"size_exprs": [{"axis_name": "x0"}, 3], "stride_exprs": [{"mul": [2, {"floordiv": [9, 2]}]}, {"const": 2}]}
    footprint = symbolic_grouping.estimate_grouped_benchmark_footprint(table, [spec, {"kind": "size"}], ["out"])
    sizes = [torch.empty_strided((n, 3), (8, 2), dtype=torch.int16).untyped_storage().nbytes() for n in (4, 10, 20)]
    assert footprint.group_bytes == tuple(enumerate(sizes))
    assert footprint.total_bytes == sum(sizes) + sizes[-1]
    assert (footprint.largest_group_id, footprint.dominant_arg.size) == (2, (20, 3))
    with pytest.raises(symbolic_grouping.UnsupportedGroupedPlan, match="cannot be bounded"):
        symbolic_grouping.evaluate_grouped_benchmark_expr({"runtime_arg_index": 0}, {})


def test_the_config_follows_the_chip_and_the_environment(monkeypatch):
    with npu_emu.use("Ascend950PR_9589"):
        assert (config.num_cube_core, config.num_vector_core, config.ub_size) == (32, 64, 256 * 1024)
        monkeypatch.setenv("NPU_DEVICE_LIMIT", "14,28")
        monkeypatch.setenv("INDUCTOR_ASCEND_SYMBOLIC_GROUP_MAX_BENCHMARK_MEMORY_RATIO", "1.5")
        assert (config.num_vector_core, config.symbolic_group_max_benchmark_memory_ratio) == (28, 0.25)
    assert not hasattr(config, "no_such_switch")


def test_assigning_a_switch_changes_the_plans():
    axes = (Axis("x0", 5000, dynamic=True),)
    loops = LoopNest(axes=axes, loads=((1,),), stores=((1,),), item_size=4, live_bytes=8, buffer=65536)

    def grouped():
        return session.current().ask("npu_tile", loops=loops).details["group_enabled"]

    with mock.patch.object(config, "enable_symbolic_shape_group_autotune", True):
        assert grouped()
        with mock.patch.object(config, "symbolic_group_allow_templates", ["reduction"]):
            assert not grouped()
    assert not grouped()
