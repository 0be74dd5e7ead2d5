"""Numbers and operands that a kernel converts in another way than the CPU does."""

import pytest
import torch
import torch.nn.functional as F
from torch import half, int8, int32, int64, uint8

import npu_emu
from support import kinds

aten = torch.ops.aten


def npu(values, dtype=None):
    return torch.tensor(values, dtype=dtype).npu()


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: npu([9], uint8).clamp(0, 258), [2]),
        (lambda: npu([9], int8).clamp_(min=300), [44]),
        (lambda: npu([9], int32).clamp_max(2**32 + 1), [1]),
        (lambda: F.hardtanh(npu([0, 9], uint8), -1, 1), [1, 1]),
        (lambda: F.threshold(npu([1, 3], half), 2, -1e9), [-torch.inf, 3]),
        (lambda: npu([1, 2], int8).masked_fill(npu([True, False]), 300), [44, 2]),
        (lambda: npu([1, 2], int32).index_fill(0, npu([0]), 2**32 + 7), [7, 2]),
        (lambda: npu([1, 2], int8).scatter(0, npu([0]), 300), [44, 2]),
        (lambda: F.pad(npu([1], uint8), (1, 0), value=300), [44, 1]),
        (lambda: torch.clamp(npu([9], uint8), 0, 258, out=npu([0], uint8)), [2]),
        (lambda: torch.clamp_min(npu([9], int8), 300, out=npu([0], int8)), [44]),
        (lambda: npu([1], int8).add(npu([1], int8), alpha=300), [45]),
        (lambda: npu([1], int8).sub_(1, alpha=300), [-43]),
        (lambda: npu([[1]], torch.bfloat16).fill_diagonal_(1e39), [[torch.inf]]),
        (lambda: torch.isclose(npu([0], torch.float64), npu([1e-60], torch.float64), 0, 1e-50), [False]),
        (lambda: torch.rsub(npu([0.5], half), 1, alpha=1e5), [-torch.inf]),
        (lambda: npu([[1]], int8).addr(npu([1], int8), npu([1], int8), beta=300), [[45]]),
        (lambda: npu([0], int8).addcmul(npu([1], int8), npu([1], int8), value=300), [44]),
        (lambda: npu([0], half).addcmul_(npu([100], half), npu([100], half), value=1e-8), [0]),
        (lambda: npu([0], half).addcdiv(npu([0], half), npu([1], half), value=1e5).isnan(), [True]),
        (lambda: torch._foreach_addcdiv([npu([0], half)], [npu([1e4], half)], [npu([1], half)], 1e-8)[0], [0]),
        (lambda: F.interpolate(npu([[[0, 1, 2, 3]]], uint8), scale_factor=1.7), [[[0, 0, 1, 2, 2, 3]]]),
        (lambda: torch.histc(npu([0, 1, 2], int32), 2, 0.9, 4), [2, 1]),
        (lambda: torch.histc(npu([0, 1, 2], int32), 2, 0.9, 4, out=npu([0, 0], int32)), [2, 1]),
    ],
)
def test_a_number_that_the_dtype_cannot_hold_leaves_a_finding(compute, expected):
    with npu_emu.use("ascend910b"), npu_emu.record() as found:
        assert compute().tolist() == expected
    assert kinds(found) == ["numerics"]


def test_a_bound_that_does_no_harm_leaves_none():
    with npu_emu.use("ascend910b"), npu_emu.record() as found:
        assert F.hardtanh(npu([3], half), -1e9, 1e9).tolist() == [3]
        assert F.relu6(npu([9], uint8)).tolist() == [6]
        assert npu([9], uint8).clamp(0, 255).tolist() == [9]
        assert npu([9], uint8).clamp(9.5, 300).tolist() == [9.5]
    assert found == []


@pytest.mark.parametrize(
    ("compute", "dtype", "expected"),
    [
        (lambda: torch.minimum(npu([100], int8), npu(200, int32)), int8, [100]),
        (lambda: torch.maximum(torch.tensor(-(2**32) + 9), npu([5], int32)), int32, [5]),
        (lambda: npu([100], int8).clamp_max(npu(200, int32)), int8, [100]),
        (lambda: torch.minimum(npu([100], int8), npu(200, int32), out=npu([0], int8)), int8, [100]),
        (lambda: torch.clamp_max(npu([100], int8), npu(200, int32), out=npu([0], int8)), int8, [100]),
        (lambda: npu([1], half).add(npu([2**-10], half), alpha=2**17), half, [129]),
        (lambda: npu([1], half).sub_(2**-10, alpha=2**17), half, [-127]),
        (lambda: npu([1], half).addmv(npu([[2**-10]], half), npu([1], half), alpha=2**17), half, [129]),
        (lambda: npu([1], int32).addmv(npu([[2, 3]], int8), npu([4, 5])), int64, [24]),
        (lambda: npu([1], half).addmv_(npu([[0.5]]), npu([4], int32)), half, [3]),
        (lambda: F.softshrink(npu([6e4], half), 1e5), half, [0]),
        (lambda: aten.hardshrink_backward(npu([1], half), npu([6e4], half), 1e5), half, [0]),
        (lambda: torch.xlogy(npu([1], half), 1e-10), half, [-23.03125]),
        (lambda: torch.xlogy(1e5, npu([1], half)), half, [0]),
        (lambda: npu([7, -9], int32).floor_divide_(2.5), int32, [2, -4]),
        (lambda: npu([7, -9], int32).div_(2.5, rounding_mode="floor"), int32, [2, -4]),
        (lambda: torch.floor_divide(npu([7]), 2.5, out=npu([0])), int64, [2]),
        (lambda: aten._add_relu(npu([1, -5], int32), npu([2, 2])), int32, [3, 0]),
        (lambda: aten._prelu_kernel(npu([[-1]], half), npu([[0.5]])), half, [[-0.5]]),
        (lambda: aten.binary_cross_entropy_backward(npu([1.0]), npu([0.5], half), npu([1.0])), half, [-2]),
        (lambda: npu([1, 3], torch.float64).var(correction=1.5), torch.float64, 4),  # on the host, which has float64
        (lambda: npu([255], uint8) // 256, uint8, [0]),
        (lambda: npu([255], uint8).fmod_(256), uint8, [255]),
        (lambda: npu([100], int8).fmod(npu(200)), int8, [100]),
        (lambda: npu([2**24 + 1], int32) != 2.0**24, torch.bool, [True]),
        (lambda: npu([2**24 + 1], int64) > 2.0**24, torch.bool, [True]),
        (lambda: npu([2**24 + 1], int64) <= 2.0**24, torch.bool, [True]),  # this one compares in float32
        (lambda: npu([8], int32) >> npu([1], int64), int32, [4]),
        (lambda: aten.norm(npu([3, 4]), 2, dtype=half), half, 5),
        (lambda: aten.leaky_relu_backward(npu([2.0]), npu([-1], half), 0.5, False), half, [1]),
        (lambda: aten.mish_backward(npu([2.0]), npu([30], half)), torch.float32, [2]),
        (lambda: npu([100, -7], int8) % npu(4, int32), int8, [0, 1]),
        (lambda: aten.hardshrink_backward(npu([1.0, 1.0]), npu([0.0, 0.5]), -1), torch.float32, [0, 1]),
        (lambda: aten.norm(npu([]), float("inf")), torch.float32, 0),
        (lambda: torch.bincount(npu([0, 2]), minlength=-1), int64, [1, 0, 1]),
        (lambda: aten.replication_pad1d(npu([[[1, 2], [3, 4]]], half), [-1, -1]), half, [[[], []]]),
        (lambda: torch._softmax(npu([1.0, 1.0]), 0, True), torch.float32, [0.5, 0.5]),
        (lambda: torch._weight_norm(npu([[0.0, 4.0], [2.0, 0.0]]), npu([[3.0]])), torch.float32, [[0, 3], [3, 0]]),
        (lambda: torch.slogdet(npu([[1j]])).logabsdet, torch.complex64, 0),
    ],
)
def test_the_dtypes_of_a_computation_and_of_its_result(compute, dtype, expected):
    with npu_emu.use("ascend910b"):
        result = compute()
    assert (result.dtype, result.tolist()) == (dtype, expected)


@pytest.mark.parametrize("rank", [2, 3])
def test_the_gradient_of_an_average_has_the_dtype_of_the_incoming_one(rank):
    backward = getattr(aten, f"avg_pool{rank}d_backward")
    with npu_emu.use("ascend910b"):
        gradient, x = torch.ones([1] * (rank + 1), dtype=half).npu(), torch.ones(1, *[2] * rank).npu()
        result = backward(gradient, x, [2] * rank, [2] * rank, [0] * rank, False, True, None)
    assert (result.dtype, result.flatten().tolist()) == (half, [2**-rank] * 2**rank)


def test_310b_ignores_the_scale_of_nearest_interpolation_in_both_directions():
    def run(device, **options):
        x = torch.arange(16.0, device=device).view(1, 1, 4, 4).requires_grad_()
        (y := F.interpolate(x, scale_factor=1.7, **options)).sum().backward()
        return y.tolist(), x.grad.tolist()

    with npu_emu.use("ascend310b"):
        assert run("npu") == run("cpu", recompute_scale_factor=True) != run("cpu")


def test_subtracting_a_number_from_lists_of_int64_needs_it_to_promote_them():
    with npu_emu.use("ascend910b"):
        assert torch._foreach_sub([npu([1])], 0.5)[0].tolist() == [0.5]
        with pytest.raises(RuntimeError, match="input must be half, float, int32 or bfloat16"):
            torch._foreach_sub([npu([1])], 1)


def test_a_loss_scale_may_be_half():
    with npu_emu.use("ascend910b"):
        scale, tracker = npu([4], half), npu([1], int32)
        assert torch._amp_update_scale_(scale, tracker, npu([0], half), 2.0, 0.5, 2) is scale
        assert (scale.item(), tracker.item()) == (8, 0)


@pytest.mark.parametrize("name", ["atan", "exp", "log", "sqrt", "tanh"])
def test_an_integer_in_place_meets_the_kernels_error(name):
    with npu_emu.use("ascend910b"), pytest.raises(RuntimeError, match=f"(?s)aclnnInplace{name.title()}.*DT_INT64"):
        getattr(npu([1]), name + "_")()


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        (lambda: npu([1.0]).sub_(npu([True])), [0]),
        (lambda: torch.mul(npu([3.0]), 2.5, out=npu([0])), [7]),
        (lambda: npu([7]).div_(2.5, rounding_mode="trunc"), [2]),
        (lambda: npu([100], uint8).div(256, rounding_mode="floor"), [0]),
        (lambda: npu([7], int32) % npu(2**32), [7]),
        (lambda: npu(70000.0) ** npu([0.5], half), [264.5]),
        (lambda: npu([1], int8).logical_and(npu(256)), [True]),
        (lambda: npu([5], int32) < 2**32, [True]),
        (lambda: npu([5]).clamp(npu([False]), npu([True])), [1]),
        (lambda: npu([0], half).lerp(npu([60000], half), 1e-8), [0]),
        (lambda: torch._foreach_div([npu([60000], half)], 65536.0)[0], [0]),
        (lambda: torch._foreach_mul([npu([3])], [2])[0], [6]),
        (lambda: (npu([3]).view([1] * 9) * 2).view(1), [6]),
    ],
)
def test_a_second_operand_is_converted_as_on_910b(compute, expected):
    with npu_emu.use("ascend910b"):
        assert compute().tolist() == expected
