"""The plan drives execution: right plans give right values, and wrong ones are seen."""

from dataclasses import replace
from math import prod
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_npu._inductor import dvm

import npu_emu
from npu_emu.api import Axis, Plan, hookimpl
from npu_emu.dvm import interpreter
from npu_emu.errors import PluginError

# Each has a bounded slope on the values that the others give, so one tolerance serves any chain of them.
UNARY = {
    "abs": (lambda k, x: k.abs(x), torch.abs),
    "copy": (lambda k, x: k.copy(x), torch.clone),
    "logistic": (lambda k, x: k.reciprocal(k.add(k.exp(k.mul(x, -1)), 1)), torch.sigmoid),
    "root": (lambda k, x: k.sqrt(k.add(k.pow(x, 2), 1)), lambda x: (x * x + 1).sqrt()),
    "relu": (lambda k, x: k.select(k.greater(x, 0), x, 0), torch.relu),
}
BINARY = {"add": torch.add, "sub": torch.sub, "maximum": torch.maximum, "minimum": torch.minimum}
REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


def broadcasts(a, b):
    return all(x == y or 1 in (x, y) for x, y in zip(reversed(a), reversed(b), strict=False))


def random_step(draw, k, values):
    """One more value of the kernel, and the same in float64."""
    x, exact = draw(st.sampled_from(values[::-1]))
    dims = list(range(exact.dim()))
    kind = draw(st.sampled_from(["binary", "binary", "unary", "reduce", "reduce", "view", "broadcast"]))
    if kind == "binary":
        y, other = draw(st.sampled_from([pair for pair in values if broadcasts(pair[1].shape, exact.shape)]))
        op = draw(st.sampled_from(list(BINARY)))
        return getattr(k, op)(x, y), BINARY[op](exact, other)
    if kind == "unary" or not dims:
        build, formula = UNARY[draw(st.sampled_from(list(UNARY)))]
        return build(k, x), formula(exact)
    if kind == "reduce":
        op, keep = draw(st.sampled_from(list(REDUCTIONS))), draw(st.booleans())
        along = draw(st.lists(st.sampled_from(dims), unique=True))
        result, expected = getattr(k, op)(x, along, keep), REDUCTIONS[op](exact, along or dims, keep)
        scale = expected.numel() / exact.numel()
        return (k.mul(result, scale), expected * scale) if op == "sum" else (result, expected)
    if kind == "broadcast":
        shape = [3 if size == 1 else size for size in exact.shape]
        return k.broadcast(x, shape), exact.expand(shape)
    order, last = draw(st.permutations(dims)), exact.shape[-1]
    return draw(
        st.sampled_from(
            [
                lambda: (k.permute(x, order), exact.permute(order)),
                lambda: (k.reshape(x, [exact.shape[dim] for dim in order]), exact.reshape(exact.permute(order).shape)),
                lambda: (k.slice_dim(x, -1, last // 2, last), exact[..., last // 2 :]),
                lambda: (k.concat([x, x], -1), torch.cat([exact, exact], -1)),
            ]
        )
    )()


def check_random_kernel(draw):
    shape = draw(st.lists(st.sampled_from([5, 2, 1, 16, 33, 130]), max_size=4).filter(lambda s: prod(s) < 150_000))
    inputs, expected = [], []

    def build(k):
        values = []
        for _ in range(draw(st.integers(1, 3))):
            own = [1 if draw(st.integers(0, 3)) == 3 else size for size in shape[draw(st.integers(0, 1)) :]]
            strided = draw(st.booleans())
            x = torch.randn(own[::-1]).permute(list(range(len(own)))[::-1]) if strided else torch.randn(own)
            inputs.append(x.npu())
            load = k.view_load(own, x.stride(), dvm.float32) if strided else k.load(own, dvm.float32)
            values.append((load, x.double()))
        for _ in range(draw(st.integers(1, 10))):
            values.append(random_step(draw, k, values))
        for value, exact in [values[-1], *draw(st.lists(st.sampled_from(values), max_size=3))]:
            k.store(value)
            expected.append(exact)

    kernel = dvm.kernel(draw(st.sampled_from(["split", "spec"])), draw(st.booleans()))(build)
    with mock.patch.object(interpreter, "BATCH", draw(st.sampled_from([max(prod(shape) // 7, 4), interpreter.BATCH]))):
        results = kernel(*inputs)
    results = [each.cpu().double() for each in (results if isinstance(results, tuple) else [results])]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-4)
    return kernel.kobj.launches


def visits(axis, plan):
    """How often each element of an axis is computed, program by program and tile by tile."""
    counts, block, tile = [0] * axis.length, plan.blocks.get(axis.name, axis.length), plan.tiles.get(axis.name, 1)
    for program in range(plan.grid.get(axis.name, 1)):
        first = program * plan.steps.get(axis.name, block)
        end = min(first + block, axis.length)
        for start in range(first, end, tile):
            for index in range(start, min(start + tile, end)):
                counts[index] += 1
    return counts


@pytest.mark.parametrize("chip", ["ascend910b", "ascend910_9391", "ascend950"])
def test_random_kernels_are_right_and_their_plans_exact(chip):
    @given(st.data())
    @settings(max_examples=50)
    def check(data):
        for loops, plan in check_random_kernel(data.draw):
            assert all(set(visits(axis, plan)) == {1} for axis in loops.axes)
            assert 0 < prod(plan.tiles.values()) * loops.live_bytes <= loops.buffer < profile.unified_buffer

    with npu_emu.use(chip) as profile:
        check()


class Tiler:
    """Blocks of 4 along every axis, reduced or not, and then whatever `change` does to that."""

    def __init__(self, change=lambda plan: plan):
        self.change, self.asked = change, []

    @hookimpl
    def npu_tile(self, loops):
        self.asked.append(loops)
        grid = {axis.name: -(-axis.length // 4) for axis in loops.axes}
        return self.change(Plan(grid=grid, blocks=dict.fromkeys(grid, 4), tiles=dict.fromkeys(grid, 2)))


def test_any_exact_plan_gives_the_same_values():
    @given(st.data())
    @settings(max_examples=40)
    def check(data):
        assert all(plan.plugin == "Tiler" for _, plan in check_random_kernel(data.draw))

    with npu_emu.use("ascend910b", plugins=[Tiler()]):
        check()


def doubled_and_summed(k):
    x = k.load([10, 12], dvm.float32)
    k.store(k.mul(x, 2))
    k.store(k.cast(x, dvm.int32))
    k.store(k.sum(x, [1]))


def run_under(**fields):
    x = torch.arange(120.0).view(10, 12)
    with npu_emu.use("ascend910b", plugins=[Tiler(lambda plan: replace(plan, **fields))]):
        return x, [result.cpu() for result in dvm.kernel("vector")(doubled_and_summed)(x.npu())]


@pytest.mark.parametrize(
    ("fields", "rows", "columns"),
    [
        ({"grid": {"x0": 2, "r1": 3}}, range(8), range(12)),
        ({"grid": {"x0": 3, "r1": 2}}, range(10), range(8)),
        ({"steps": {"x0": 5, "r1": 7}}, [0, 1, 2, 3, 5, 6, 7, 8], [0, 1, 2, 3, 7, 8, 9, 10]),
        ({"grid": {"x0": 0, "r1": 3}}, [], []),
    ],
)
def test_a_skipped_block_is_not_computed(fields, rows, columns):
    with npu_emu.record() as findings:
        x, (doubled, whole, sums) = run_under(**fields)
    taken = torch.tensor([[row in rows and column in columns for column in range(12)] for row in range(10)])
    torch.testing.assert_close(doubled, (x * 2).where(taken, torch.nan), equal_nan=True)
    torch.testing.assert_close(whole, x.int().where(taken, -(2**31)))
    torch.testing.assert_close(sums, (x * taken).sum(1).where(taken.any(1), torch.nan), equal_nan=True)
    assert any(f"'Tiler' gave a plan that skips {(~taken).sum()} elements" in each.message for each in findings)


def test_a_skipped_block_shows_in_a_softmax_too():
    def first_program_only(plan):
        return replace(plan, grid=dict.fromkeys(plan.grid, 1))

    with npu_emu.use("ascend910b", plugins=[Tiler(first_program_only)]):
        result = torch.compile(lambda x: x.softmax(1))(torch.zeros(6, 4, device="npu"))
    assert result.isnan().any(1).tolist() == [False] * 4 + [True] * 2


def test_a_new_kernel_follows_the_switches_of_the_moment(monkeypatch):
    def programs():
        kernel = dvm.kernel()(lambda k: k.store(k.exp(k.load([1 << 18], dvm.float32))))
        kernel(torch.ones(1 << 18))
        return kernel.kobj.launches[0][1].grid["x0"]

    with npu_emu.use("ascend910b"):
        assert programs() > 4
        monkeypatch.setenv("NPU_DEVICE_LIMIT", "2,4")
        assert programs() == 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": {"x0": 3}}, "overlap along x0"),
        ({"steps": {"r1": 0}}, "overlap along r1"),
        ({"tiles": {"x0": 1024, "r1": 1024}}, "overflows the .* unified buffer"),
        ({"tiles": {"y0": 1}}, "'y0', which is no axis"),
        ({"tiles": {"x0": 0}}, "positive whole number"),
        ({"grid": {"x0": 2.5, "r1": 3}}, "positive whole number"),
        ({"blocks": {"x0": 4}}, "same split axes"),
        ({"grid": (3, 3)}, "must map axis names"),
    ],
)
def test_a_bad_plan_is_refused(fields, message):
    with pytest.raises(PluginError, match=f"Plugin 'Tiler' .* x0=10, r1=12 .*{message}"):
        run_under(**fields)


def test_a_tile_may_fill_the_buffer_but_no_more():
    x, kernel = torch.ones(10**5), lambda k: k.store(k.add(k.load([10**5], dvm.float32), k.load([10**5], dvm.float32)))
    fits = (192 * 1024 - 512) // 8
    with npu_emu.use("ascend910b", plugins=[Tiler(lambda plan: replace(plan, tiles={"x0": fits}))]):
        assert dvm.kernel()(kernel)(x, x).eq(2).all()
    larger = Tiler(lambda plan: replace(plan, tiles={"x0": fits + 1}))
    with npu_emu.use("ascend910b", plugins=[larger]), pytest.raises(PluginError, match="overflows"):
        dvm.kernel()(kernel)(x, x)
    with npu_emu.use("ascend950", plugins=[larger]):
        assert dvm.kernel()(kernel)(x, x).eq(2).all()


def test_plugins_see_merged_axes_and_are_asked_once_for_a_shape():
    def biased(k):
        k.store(k.add(k.load([-1, 3, 4, 5], dvm.float32), k.load([4, 5], dvm.float32)), dvm.float16)

    with npu_emu.use("ascend910b", plugins=[tiler := Tiler()]):
        kernel = dvm.kernel("vector", dyn_shape=True)(biased)
        for rows in (2, 7, 2):
            kernel(torch.ones(rows, 3, 4, 5), torch.ones(4, 5))
    first, second = tiler.asked
    assert first.axes == (Axis("y0", 6, dynamic=True), Axis("x1", 20)) and second.axes[0].length == 21
    assert (sorted(first.loads), first.stores, first.item_size) == ([(0, 1), (20, 1)], ((20, 1),), 2)
    assert first.live_bytes == 8


def test_without_a_tiling_plugin(monkeypatch):
    monkeypatch.setenv("NPU_EMU_DISABLE_PLUGINS", "tiling")
    with npu_emu.use("ascend910b"), pytest.raises(PluginError, match="No plugin answers npu_tile"):
        dvm.kernel()(doubled_and_summed)(torch.ones(10, 12))
