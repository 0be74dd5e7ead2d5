"""The plans that the built-in plugin gives for launches of DVM kernels."""

from dataclasses import replace
from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_emu
from npu_emu.api import Axis, LoopNest
from npu_emu.core import session

SWITCH = "INDUCTOR_ASCEND_SYMBOLIC_GROUP_AUTOTUNE"
BUFFER = 192 * 1024 - 512


def plan_of(loops):
    return session.current().ask("npu_tile", loops=loops)


def dense(axes, skip=()):
    kept = [1 if axis.name in skip else max(1, axis.length) for axis in axes]
    return tuple(0 if axis.name in skip else prod(kept[place + 1 :]) for place, axis in enumerate(axes))


def nest(*axes, loads=None, live_bytes=12):
    store = dense(axes, [axis.name for axis in axes if axis.reduced])
    loads = (dense(axes),) if loads is None else loads
    return LoopNest(axes=axes, loads=loads, stores=(store,), item_size=4, live_bytes=live_bytes, buffer=BUFFER)


@st.composite
def nests(draw):
    names = draw(st.lists(st.sampled_from("wvtzyxr"), max_size=8))
    lengths = st.integers(0, 70) | st.sampled_from([1, 2, 257, 1031, 4096, 70001])
    axes = tuple(Axis(f"{n}{place}", draw(lengths), draw(st.booleans())) for place, n in enumerate(names))
    loads = []
    for _ in range(draw(st.integers(0, 3))):
        order = draw(st.permutations(axes))
        strides = dict(zip(order, dense(order, [a.name for a in axes if draw(st.integers(0, 4)) == 4]), strict=True))
        loads.append(tuple(strides[axis] for axis in axes))
    item_size = draw(st.sampled_from([1, 2, 4, 8]))
    return replace(nest(*axes, loads=tuple(loads), live_bytes=draw(st.integers(1, 400))), item_size=item_size)


@pytest.mark.parametrize("grouping", ["0", "1"])
@pytest.mark.parametrize("chip", ["910b", "310b", "950"])
def test_a_plan_takes_each_element_once_and_fits(chip, grouping, monkeypatch):
    monkeypatch.setenv(SWITCH, grouping)

    @settings(max_examples=60)
    @given(nests())
    def check(loops):
        plan = plan_of(loops)
        assert prod(plan.tiles.values()) * loops.live_bytes <= loops.buffer
        assert min([1, *plan.tiles.values(), *plan.blocks.values(), *plan.grid.values()]) == 1
        assert plan.grid.keys() == plan.blocks.keys() <= {axis.name for axis in loops.axes if not axis.reduced}
        assert len(plan.grid) <= 3
        assert not plan.steps
        for axis in loops.axes:
            if block := plan.blocks.get(axis.name):
                shares = [range(axis.length)[p * block : (p + 1) * block] for p in range(plan.grid[axis.name])]
                assert sum(map(len, shares)) == axis.length
                assert all(shares) or not axis.length

    with npu_emu.use(chip):
        check()


@pytest.mark.parametrize(("chip", "cores"), [("910b", 48), ("Ascend910B4", 40), ("310b", 1)])
def test_a_large_kernel_fills_the_cores(chip, cores):
    with npu_emu.use(chip):
        plan = plan_of(nest(Axis("x0", 1 << 22)))
    assert 0.9 * cores < plan.grid["x0"] <= cores
    assert plan.tiles["x0"] >= 4096
    assert plan.plugin == "tiling"


def test_a_row_reduction_splits_rows_and_keeps_each_whole():
    plan = plan_of(nest(Axis("x0", 1024), Axis("r1", 1024)))
    assert plan.details["template"] == "persistent_reduction"
    assert list(plan.grid) == ["x0"]
    assert plan.tiles["r1"] == 1024


def test_950_holds_longer_reductions_whole():
    loops = nest(Axis("x0", 64), Axis("r1", 4096))
    for chip, template in [("910b", "reduction"), ("950", "persistent_reduction")]:
        with npu_emu.use(chip):
            assert plan_of(loops).details["template"] == template


def test_a_candidate_is_shrunk_when_none_fits():
    plan = plan_of(nest(Axis("x0", 4096), Axis("r1", 1024), live_bytes=1024))
    assert plan.details["fitting_candidates"] == 0
    assert plan.tiles == {"x0": 1, "r1": BUFFER // 1024}


def test_a_kernel_for_which_the_search_finds_nothing_still_uses_the_cores():
    with npu_emu.use("910b"):
        plan = plan_of(nest(*map(Axis, ["t0", "z1", "y2", "x3"], [3000, 4000, 5000, 6000])))
    assert (plan.details["search"], plan.grid) == ("cut short", {"t0": 48})


def test_sizes_in_one_bucket_are_tuned_together(monkeypatch):
    assert not plan_of(nest(Axis("x0", 100_000, dynamic=True))).details["group_enabled"]
    monkeypatch.setenv(SWITCH, "yes")
    plans = [plan_of(nest(Axis("x0", n, dynamic=True))) for n in (100_000, 196_608, 196_609, 5_000_000)]
    assert [plan.details["group_id"] for plan in plans] == [0, 0, 1, 1]
    assert [plan.details["tuned_at"]["x0"] for plan in plans] == [196_608, 196_608, 393_216, 393_216]
    assert {plan.details["group_workload"] for plan in plans} == {"elementwise"}
    assert 40 < plans[3].grid["x0"] <= 48


def test_a_dynamic_inner_axis_of_a_transpose_is_bucketed(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    details = plan_of(nest(Axis("y0", 128), Axis("x1", 100, dynamic=True), loads=((1, 128),))).details
    assert details["layout_kind"] == "transpose"
    assert (details["primary_group_axis"], details["group_id"], details["group_workload"]) == ("x1", 1, None)
    assert details["tuned_at"] == {"y0": 128, "x1": 128}


def test_grouping_gives_way(monkeypatch):
    monkeypatch.setenv(SWITCH, "1")
    details = plan_of(nest(Axis("y0", 8, dynamic=True), Axis("x1", 512, dynamic=True))).details
    assert "multiple symbolic axes" in details["ungrouped_because"]
    assert details["split_axes"] == ("y0",)
    assert details["enable_auto_blockify"]

    loops = nest(Axis("x0", 1000, dynamic=True))
    assert plan_of(loops).details["group_enabled"]
    monkeypatch.setenv("INDUCTOR_ASCEND_SYMBOLIC_GROUP_MAX_BENCHMARK_MEMORY_RATIO", "1e-6")
    assert f"needs {2 * 4 * 3 * 196_608} bytes" in plan_of(loops).details["ungrouped_because"]
    monkeypatch.delenv("INDUCTOR_ASCEND_SYMBOLIC_GROUP_MAX_BENCHMARK_MEMORY_RATIO")
    monkeypatch.setenv("INDUCTOR_ASCEND_SYMBOLIC_GROUP_TEMPLATES", "reduction, persistent_reduction")
    assert not plan_of(loops).details["group_enabled"]


def test_the_device_limit_lowers_the_grid(monkeypatch):
    monkeypatch.setenv("NPU_DEVICE_LIMIT", "4, 8")
    with npu_emu.use("910b"):
        assert plan_of(nest(Axis("x0", 1 << 22))).grid == {"x0": 8}


@pytest.mark.parametrize(
    ("limit", "complaint"),
    [("8", "format"), ("a,b", "integers"), ("0,0", "positive"), ("25,50", "24, 48"), ("4,9", r"cube_core_num \* 2")],
)
def test_a_wrong_device_limit_ends_the_process(limit, complaint, monkeypatch):
    monkeypatch.setenv("NPU_DEVICE_LIMIT", limit)
    with npu_emu.use("910b"), pytest.raises(SystemExit, match=complaint):
        plan_of(nest(Axis("x0", 64)))


def test_a_fast_run_keeps_the_last_candidates(monkeypatch):
    loops = nest(Axis("x0", 65536))
    before = plan_of(loops)
    monkeypatch.setenv("FAST_RUN_WITH_MAX_TILING_NUM", "2")
    after = plan_of(loops)
    assert before.details["candidates"] > after.details["candidates"] == 2
    assert after.tiles["x0"] < before.tiles["x0"]
