"""The grouped matrix products, against a float64 product for each row."""

import pytest
import torch
import torch_npu
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import npu_emu
from fused.support.fakes import check_fake
from fused.support.formulas import ones
from fused.support.quantised import (
    E4M3,
    E8M0,
    FLOAT4,
    assert_matches,
    few,
    int4,
    mx,
    packed,
    sizes,
    steps,
    whole,
)

counts = st.lists(st.integers(0, 4), min_size=2, max_size=4).filter(sum)


@pytest.fixture(autouse=True)
def on_910b():
    with npu_emu.use("ascend910b"):
        yield


def by_rows(x, weight, counts, **options):
    """As the expert layers of clients call it, with the optional tensors put in lists."""
    lists = {name: [value.npu()] if torch.is_tensor(value) else value for name, value in options.items()}
    usual = {"group_list": torch.as_tensor(counts).npu(), "split_item": 2, "group_type": 0, "group_list_type": 1}
    return torch_npu.npu_grouped_matmul([x.npu()], [weight.npu()], **usual | lists)[0]


def owners(counts):
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))


def routed(x, weight, counts):
    return torch.einsum("mk,mkn->mn", x.double(), weight.double()[owners(counts)])


@few
@given(counts, sizes, sizes, st.sampled_from([0, 1, 2]))
def test_grouped_rows(counts, k, n, list_type):
    x, w, bias = torch.randn(sum(counts), k), torch.randn(len(counts), n, k).mT, torch.randn(len(counts), n)
    pairs = sorted(enumerate(counts), key=lambda pair: pair[1] == 0)
    listed = [torch.tensor(counts).cumsum(0), counts, pairs][list_type]
    result = by_rows(x, w, listed, bias=bias, group_list_type=list_type)
    assert_matches(result, routed(x, w, counts) + bias[owners(counts)], torch.float32)


@few
@given(counts, sizes, sizes)
def test_lists_of_tensors_agree_with_one(counts, k, n):
    x, w = torch.randn(sum(counts), k).half(), torch.randn(len(counts), k, n).half()
    pieces, weights, ends = list(x.npu().split(counts)), list(w.npu()), torch.tensor(counts).cumsum(0)
    for results, count in (
        (torch_npu.npu_grouped_matmul(pieces, weights, group_type=-1), len(counts)),
        (torch_npu.npu_grouped_matmul(pieces, weights, group_type=0, split_item=2), 1),
        (torch_npu.npu_grouped_matmul([x.npu()], weights, group_list=ends.npu(), group_type=0, split_item=3), 1),
        (torch_npu.npu_grouped_matmul([x.npu()], weights, group_list=ends.tolist(), split_item=1), len(counts)),
        (torch_npu.npu_grouped_matmul([x.npu()], weights, group_list=ends.tolist(), split_item=3), 1),
    ):
        assert len(results) == count
        assert_matches(torch.cat(results), routed(x, w, counts), torch.float16)


@few
@given(counts, sizes, sizes)
def test_the_backward_pass_that_clients_write_gives_the_true_gradients(counts, k, n):
    x, w = torch.randn(sum(counts), k, requires_grad=True), torch.randn(len(counts), k, n, requires_grad=True)
    upstream = torch.randn(sum(counts), n)
    x_grad, w_grad = torch.autograd.grad(routed(x, w, counts), (x, w), upstream.double())
    with torch.no_grad():
        assert_matches(by_rows(upstream, w.mT, counts), x_grad.double(), x.dtype)
        assert_matches(by_rows(x.npu().T, upstream, counts, group_type=2, split_item=3), w_grad.double(), x.dtype)


def test_the_operator_itself_passes_no_gradient():
    weight = torch.ones(2, 4, 4, device="npu", requires_grad=True)
    with pytest.warns(UserWarning, match="an autograd kernel was not registered"):
        by_rows(torch.ones(3, 4), weight, [1, 2]).sum().backward()
    assert weight.grad is None


@pytest.mark.parametrize(
    ("act_type", "activation"),
    [(0, lambda y: y), (1, torch.relu), (2, lambda y: functional.gelu(y, approximate="tanh")), (5, functional.silu)],
)
def test_grouped_int8(act_type, activation):
    counts, bias = [2, 0, 3], whole(3, 6, dtype=torch.int32)
    x, w, scale, tokens = whole(5, 16, top=20), whole(3, 16, 6, top=20), steps(3, 6), torch.rand(5)
    nz = torch_npu.npu_format_cast(w.npu(), torch_npu.Format.FRACTAL_NZ)
    options = {"bias": bias, "per_token_scale": tokens, "act_type": act_type}
    result = by_rows(x, nz, counts, scale=scale.bfloat16(), output_dtype=torch.bfloat16, **options)
    sums = routed(x, w, counts) + bias[owners(counts)]
    assert_matches(result, activation(sums * scale[owners(counts)] * tokens[:, None]), torch.bfloat16)
    assert torch.equal(by_rows(x, w, counts, bias=bias, output_dtype=torch.int32).cpu(), sums.int())
    requantised = by_rows(x, w, counts, bias=bias, scale=packed(scale)).cpu()
    assert torch.equal(requantised, (sums * scale[owners(counts)]).round().char())


def test_grouped_int4_weights():
    counts, half = [2, 3], torch.float16
    w, scale, tokens = whole(2, 512, 8, top=8), steps(2, 2, 8), torch.rand(5, 1)
    weight = (w.view(2, 2, 256, 8) * scale[:, :, None]).view(2, 512, 8)
    x = torch.randn(5, 512).half()
    assert_matches(by_rows(x, int4(w), counts, antiquant_scale=scale.half()), routed(x, weight, counts), half)
    x, options = whole(5, 512, top=8), {"scale": packed(scale), "per_token_scale": tokens, "output_dtype": half}
    exact = routed(x, weight, counts) * tokens
    assert_matches(by_rows(int4(x), int4(w), counts, **options), exact, half)
    assert_matches(by_rows(x, int4(w), counts, bias=8 * weight.sum(1), **options), exact, half)
    scale, zeros = scale[:, :1].contiguous(), whole(2, 1, 8, top=3)
    options |= {"scale": packed(scale), "offset": zeros * scale, "bias": 8 * (w * scale).sum(1)}
    assert_matches(by_rows(x, int4(w), counts, **options), routed(x, (w + zeros) * scale, counts) * tokens, half)


MX = {"scale_dtype": E8M0, "per_token_scale_dtype": E8M0, "output_dtype": torch.float32}


@pytest.mark.parametrize("dtype", [E4M3, FLOAT4])
def test_grouped_mx(dtype):
    with npu_emu.use("ascend950"):
        x, x_scale, left = mx(torch.randn(5, 96), dtype)
        w, w_scale, right = mx(torch.randn(2, 6, 96), dtype)
        codes = {"x_dtype": FLOAT4, "weight_dtype": FLOAT4} if dtype == FLOAT4 else {}
        result = by_rows(x, w.mT, [2, 3], scale=w_scale.transpose(1, 2), per_token_scale=x_scale, **codes, **MX)
        assert_matches(result, routed(left, right.mT, [2, 3]), torch.float32)


def test_grouped_float8_by_float4_as_vllm_ascend_prepares_it():
    with npu_emu.use("ascend950"):
        x, x_scale, left = mx(torch.randn(5, 128), E4M3)
        w, w_scale, right = mx(torch.randn(2, 64, 128), FLOAT4)
        w = torch_npu.npu_format_cast(w, 29, customize_dtype=E4M3, input_dtype=FLOAT4)
        options = {"weight_dtype": FLOAT4, "per_token_scale_dtype": E8M0, "output_dtype": torch.bfloat16}
        result = by_rows(x, w.mT, [2, 3], antiquant_scale=w_scale.transpose(1, 2), per_token_scale=x_scale, **options)
        assert_matches(result, routed(left, right.mT, [2, 3]), torch.bfloat16)


def test_mx_scales_start_afresh_with_each_stretch_of_the_sum():
    counts = [70, 0, 110]
    with npu_emu.use("ascend950"):
        sides, ends = [], torch.tensor(counts).cumsum(0).int().npu()
        for matrix in (torch.randn(180, 4).bfloat16(), torch.randn(180, 6).bfloat16()):
            values = [mx(part, E4M3, 0)[2] if len(part) else part.double() for part in matrix.split(counts)]
            sides.append((*torch_npu.npu_grouped_dynamic_mx_quant(matrix.npu(), ends, dst_type=E4M3), values))
        check_fake(torch.ops.npu.npu_grouped_dynamic_mx_quant, matrix.npu(), ends)
        (x, x_scale, lefts), (w, w_scale, rights) = sides
        result = by_rows(x.T, w, counts, group_type=2, scale=w_scale, per_token_scale=x_scale.transpose(0, 1), **MX)
        assert_matches(result, torch.stack([a.T @ b for a, b in zip(lefts, rights, strict=True)]), torch.float32)


@few
@given(counts, sizes, sizes, st.booleans())
def test_grouped_matmul_swiglu_quant(counts, k, n, by_hand):
    x, w = whole(sum(counts), 16 * k, top=9), whole(len(counts), 16 * k, 32 * n, top=9)
    scale, tokens = steps(len(counts), 32 * n), torch.rand(sum(counts)) + 0.5
    nz = torch_npu.npu_format_cast(w.npu(), torch_npu.Format.FRACTAL_NZ)
    if by_hand:
        nz = torch.stack([strip.unflatten(1, (k, 16)) for strip in w.split(32, -1)], 1).npu()
    arguments = x.npu(), [nz], [scale.npu()], tokens.npu(), torch.tensor(counts).npu()
    y, step = (each.cpu() for each in torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2(*arguments, group_list_type=1))
    wide = routed(x, w * scale[:, None], counts) * tokens[:, None]
    exact = wide[:, : 16 * n] * wide[:, 16 * n :] / (1 + (-wide[:, : 16 * n]).exp())
    assert_matches(step, exact.abs().amax(1) / 127, torch.float32)
    assert (y - exact / step[:, None]).abs().max() < 0.501


def test_an_mx_activation_feeds_the_next_product():
    with npu_emu.use("ascend950"):
        x, x_scale, left = mx(torch.randn(5, 64), E4M3)
        w, w_scale, right = mx(torch.randn(2, 64, 128), E4M3, 1)
        arguments = x, [w], [w_scale], x_scale, torch.tensor([2, 5]).npu()
        options = {"dequant_mode": 2, "quant_mode": 2, "weight_scale_dtype": E8M0, "x_scale_dtype": E8M0}
        op = torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2
        y, scale = op(*arguments, dequant_dtype=torch.float32, quant_dtype=E4M3, **options)
        assert scale.dtype == torch.float8_e8m0fnu
        identity, unit, _ = mx(torch.eye(64).repeat(2, 1, 1), E4M3, 1)
        result = by_rows(y, identity, [2, 3], scale=unit, per_token_scale=scale, **MX).cpu()
        gate, up = routed(left, right, [2, 3]).chunk(2, 1)
        torch.testing.assert_close(result.double(), gate * gate.sigmoid() * up, rtol=1 / 8, atol=0.01)
        with pytest.raises(RuntimeError, match="dequant_dtype only support"):
            op(*arguments, dequant_dtype=torch.int32, quant_dtype=E4M3, **options)


def test_sizes_given_as_running_totals_leave_a_finding():
    with npu_emu.record() as found:
        by_rows(torch.ones(5, 4), torch.ones(2, 4, 4), [3, 5], group_list_type=0)
        assert not found
        by_rows(torch.ones(5, 4), torch.ones(2, 4, 4), [3, 2], group_list_type=0)
    assert [finding.kind for finding in found] == ["unverified"]


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        (lambda: {"group_type": None}, "Requires manual passing group_type"),
        (lambda: {"group_type": 1}, "The group type must be -1, 0 or 2"),
        (lambda: {"split_item": 4}, "Invalid value of split_item"),
        (lambda: {"split_item": 0}, "separated y cases do not support"),
        (lambda: {"counts": torch.tensor([2, 2], dtype=torch.int32)}, "Only int64 is supported for groupList"),
        (lambda: {"counts": [1, 1, 2]}, "should be equal to weight dim 0 2"),
        (lambda: {"x": ones(4, 8)}, "no matching xDtype and weightDtype"),
        (lambda: {"x": ones(8, 4, dtype=torch.bfloat16).T}, "x can not be transposed"),
        (lambda: {"x": ones(4, 6, dtype=torch.bfloat16)}, "k dim value of x and weight is not matched"),
        (lambda: {"weight": ones(8, 8, dtype=torch.bfloat16), "group_type": 2}, "x should be transposed"),
        (lambda: {"bias": ones(2, 8, dtype=torch.bfloat16)}, "bias not implemented for DT_BFLOAT16"),
        (lambda: {"scale": steps(2, 8)}, "scale must be nullptr"),
        (lambda: {"act_type": 1}, "non quant case dose not support activation"),
    ],
)
def test_grouped_refusals(changes, text):
    usual = {"x": ones(4, 8, dtype=torch.bfloat16), "weight": ones(2, 8, 8, dtype=torch.bfloat16), "counts": [2, 2]}
    with pytest.raises(RuntimeError, match=text):
        by_rows(**usual | changes())


def test_fake_kernels():
    ops, listed, x = torch.ops.npu, torch.tensor([2, 3]).npu(), ones(5, 64)
    a, w = whole(5, 64).npu(), whole(64, 16, top=8)
    options = {"group_list": listed, "split_item": 3, "group_list_type": 1}
    stacked = int4(torch.stack([w, w]))
    check_fake(ops.npu_grouped_matmul, [x], [stacked], antiquant_scale=[ones(2, 16)], group_type=0, **options)
    check_fake(ops.npu_grouped_matmul, [x.T], [ones(5, 8)], group_type=2, **options)
    check_fake(ops.npu_grouped_matmul, [x.T], [ones(2, 8), ones(3, 4)], group_type=2, **options | {"split_item": 0})
    check_fake(ops.npu_grouped_matmul, [x, ones(2, 3, 8)], [ones(64, 4), ones(8, 2)], group_type=-1)
    check_fake(ops.npu_grouped_matmul, [x], [ones(64, 4), ones(64, 2)], group_list=[2, 5], split_item=1)
    scales = [steps(2, 16).npu()], steps(5).npu()
    check_fake(ops.npu_grouped_matmul_swiglu_quant_v2, a, [whole(2, 64, 16).npu()], *scales, listed, group_list_type=1)
