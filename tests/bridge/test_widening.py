"""Dtypes that the chip takes and torch's CPU kernel lacks are computed in a wider one."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import npu_emu
from bridge.comparing import leaf, same_as_cpu


@pytest.fixture(autouse=True)
def chip_with_most_dtypes():
    with npu_emu.use("ascend950"):
        yield


def on_npu(values, dtype):
    return torch.tensor(values, dtype=dtype).npu()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_histc_counts_integers(dtype):
    x = on_npu([0, 1, 1, 3, 3, 3], dtype)
    out = x.new_empty(0)
    for result in (torch.histc(x, 4, 0, 3), torch.histc(x, 4, 0, 3, out=out), out):
        assert (result.dtype, result.tolist()) == (dtype, [1, 2, 0, 3])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.avg_pool3d(x[None, None], (1, 2, 2)),
        lambda x: functional.interpolate(x[None, None], size=3, mode="bilinear", antialias=True),
        lambda x: torch.cdist(x, x + 1, 1),
        lambda x: functional.ctc_loss(x[:, None], x.new_ones(1, 1, dtype=torch.int64), [4], [1], reduction="sum"),
    ],
)
def test_half_types_go_through_float32_both_ways(function, dtype):
    x = torch.randint(-8, 8, (4, 4)).div(4).requires_grad_()
    ours = x.detach().to(dtype).npu().requires_grad_()
    expected, actual = function(x), function(ours)
    expected.sum().backward(), actual.sum().backward()
    assert_close(actual.cpu(), expected.to(dtype))
    assert_close(ours.grad.cpu(), x.grad.to(dtype), atol=8 * torch.finfo(dtype).eps, rtol=0.02)


def test_indices_keep_their_dtype():
    x = on_npu([7, 2**32 - 1, 0], torch.uint32)
    values, indices = x.topk(2)
    assert (values.dtype, values.tolist()) == (torch.uint32, [2**32 - 1, 7])
    assert (indices.dtype, indices.tolist()) == (torch.int64, [1, 0])
    assert (x.nonzero().dtype, x.nonzero().tolist()) == (torch.int64, [[0], [1]])
    assert (x > x.flip(0)).tolist() == [True, False, False]


@pytest.mark.parametrize(
    "function",
    [
        functional.cross_entropy,
        lambda x, index: functional.nll_loss(x.view(1, 4, 2, 2), index.view(1, 2, 2)),
        lambda x, index: x.index_copy(0, index, x * 2),
        lambda x, index: x.index_fill(0, index[:2], 7),
        lambda x, index: x.take(index),
        lambda x, index: x * functional.one_hot(index, 4),
    ],
)
def test_int32_serves_for_indices_and_labels(function):
    index = torch.tensor([2, 0, 3, 1], dtype=torch.int32)
    same_as_cpu(function, leaf(4, 4), index, reference=lambda x, index: function(x, index.long()))


@pytest.mark.parametrize("function", [torch._softmax, torch._log_softmax])
def test_softmax_from_half_to_float(function):
    x = leaf(3, 4, dtype=torch.float16)
    same_as_cpu(lambda x: function(x, 1, True), x, reference=lambda x: function(x.float(), 1, False))


def test_a_mask_stays_a_mask():
    x = on_npu([1, 2, 3], torch.uint16)
    assert x.masked_select(on_npu([True, False, True], torch.bool)).tolist() == [1, 3]


def test_in_place_forms_write_through_views():
    x = on_npu([[1, 2], [3, 4]], torch.uint16)
    column = x[:, 1]
    assert column.bitwise_not_() is column
    assert x.tolist() == [[1, 65533], [3, 65531]]


def test_float8_and_bool_are_moved_unchanged():
    x = on_npu([[0.5, -448.0, 3.0]], torch.float8_e4m3fn)
    assert x.gather(1, on_npu([[1, 0]], torch.int64)).cpu().float().tolist() == [[-448, 0.5]]
    padded = functional.pad(on_npu([[True, False]], torch.bool), (1, 1), "reflect")
    assert padded.tolist() == [[False, True, False, True]]


def test_the_top_bit_of_uint64_is_moved_but_not_misread():
    x = on_npu([[2**64 - 1, 1]], torch.uint64)
    assert x.tril().tolist() == [[2**64 - 1, 0]]
    with pytest.raises(npu_emu.NotEmulatedError, match="uint64 values of 2"):
        x.topk(1)


def test_other_errors_stand():
    with pytest.raises(RuntimeError, match="bins must be > 0"):
        torch.histc(on_npu([1], torch.int32), 0)


def test_the_chip_subtracts_bools():
    assert (on_npu([True, True], torch.bool) - on_npu([True, False], torch.bool)).tolist() == [False, True]


def test_a_fallback_is_not_widened():
    """On a real machine it meets the same CPU kernel."""
    with pytest.raises(NotImplementedError, match="not implemented for 'Half'"):
        torch.geqrf(on_npu([[1.0]], torch.float16))


def test_widening_follows_the_tables_and_not_the_plugin(monkeypatch):
    monkeypatch.setenv("NPU_EMU_DISABLE_PLUGINS", "dtypes")
    with npu_emu.use("ascend950"):
        assert torch.histc(on_npu([1, 3], torch.int32), 2).tolist() == [1, 1]
        with pytest.raises(NotImplementedError, match="not implemented for 'UInt16'"):
            torch.histc(on_npu([1], torch.uint16))


@pytest.mark.parametrize("plugin", ["dtypes", "quirks", "numerics", "fallback", "devices", "formats", "fused"])
def test_our_kernels_work_with_any_plugin_off(monkeypatch, plugin):
    monkeypatch.setenv("NPU_EMU_DISABLE_PLUGINS", plugin)
    with npu_emu.use("ascend310b"):
        x = torch.ones(2, 2).npu()
        assert x.mm(x.half()).tolist() == [[2, 2], [2, 2]]
        assert x.take(on_npu([3], torch.int32)).tolist() == [1]
        assert functional.avg_pool3d(x.half()[None, None], (1, 2, 2)).item() == 1
        assert not torch.npu.get_npu_overflow_flag()


def test_operands_that_promote_are_not_rounded_back():
    truth = on_npu([True, False], torch.bool)
    with pytest.raises(RuntimeError, match="Self and exponent dtype are bool"):
        truth.pow(truth)
    assert_close(on_npu([5, 3], torch.int64).pow(truth).cpu(), torch.tensor([5, 1]))
    assert_close(on_npu([1, 2], torch.int32).mean(dtype=torch.float32).cpu(), torch.tensor(1.5))


def test_a_listed_dtype_that_the_cpu_lacks_is_a_gap():
    x = on_npu([1j], torch.complex64)
    with npu_emu.record() as findings, pytest.raises(npu_emu.NotEmulatedError, match="complex64"):
        x.unique_consecutive()
    assert findings[-1].kind == "gap"
