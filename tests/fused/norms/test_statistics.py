"""Layer, group and batch normalisations, against torch's."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu

import npu_emu
from fused.support.formulas import check_backward, check_formula, on_npu, ones, same

X = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))


def test_layer_norms():
    other, gamma, beta = torch.randn(2, 3, 4), torch.randn(4), torch.randn(4)
    inputs, everything = (X, other, gamma, beta), range(4)
    check_formula(torch_npu.npu_layer_norm_eval, F.layer_norm, X, [4], gamma, beta)
    add, deep = torch_npu.npu_add_layer_norm, torch_npu.npu_deep_norm
    _, mean, rstd, _ = check_formula(add, lambda a, b, *p: F.layer_norm(a + b, [4], *p), *inputs, gradients=everything)
    backward = torch_npu.npu_add_layer_norm_backward
    check_backward(lambda dy, a, b, g, _: backward(dy, a, b, rstd, mean, g, None), lambda *a: add(*a)[0], *inputs)
    formula = lambda a, b, shift, g: F.layer_norm(0.3 * a + b, [4], g, shift, 1e-6)  # noqa: E731
    check_formula(lambda *a: deep(*a)[2], formula, *inputs, gradients=everything)
    statistics, backward = deep(*on_npu(inputs))[:2], torch_npu.npu_deep_norm_backward
    check_backward(lambda dy, a, b, _, g: backward(dy, a, b, g, *statistics), lambda *a: deep(*a)[2], *inputs)


def test_group_norms():
    x, weight, bias = torch.randn(2, 6, 5), torch.randn(6), torch.randn(6)
    swish = lambda *a: F.silu(2 * F.group_norm(*a)) / 2  # noqa: E731
    check_formula(
        torch_npu.npu_group_norm_swish, lambda *a: swish(*a[:5]), x, 3, weight, bias, 0.1, 2, gradients=[0, 2]
    )
    silu = lambda x, w, b, n: (F.silu(F.group_norm(x, n, w, b)), x.view(2, n, -1).mean(-1))  # noqa: E731
    check_formula(torch_npu.npu_group_norm_silu, silu, x, weight, bias, 3)


def test_batch_statistics_of_two_halves_are_those_of_the_whole():
    x, running = X.npu(), torch.zeros(3).npu()
    sums, squares = map(torch.stack, zip(*(torch_npu.batch_norm_reduce(half, 0) for half in x.chunk(2)), strict=True))
    counts = torch.tensor([4, 4]).npu()
    mean, invstd = torch_npu.batch_norm_gather_stats_update(x, sums, squares, running, None, 0.25, 0, counts)
    same(
        torch.stack([mean, 4 * running, 1 / invstd]),
        torch.stack([X.mean((0, 2)), X.mean((0, 2)), X.std((0, 2), correction=0)]),
    )


def test_renorm_leaves_a_bad_dim_to_its_kernel():
    with pytest.raises(RuntimeError, match="dim range only support"):
        X.npu().renorm(2, 3, 1)


def test_renorm_takes_the_norm_that_counts_elements():
    x = torch.tensor([[2.0, 4, 6, 8], [0, 0, 0, 5]]).npu()
    for result in x.renorm(0, 0, 2), torch.renorm(x, 0, 0, 2, out=x.new_empty(0)), x.clone().renorm_(0, 0, 2):
        assert result.tolist() == [[1, 2, 3, 4], [0, 0, 0, 5]]


def test_renorm_backward():
    check_backward(lambda *a: torch_npu.npu_renorm_backward(*a, 2, 0, 1), lambda x: x.renorm(2, 0, 1), X)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: torch_npu.batch_norm_reduce(ones(4), 0.1), "must more than 1"),
        (lambda: torch_npu.npu_group_norm_silu(ones(1, 6, 2), None, None, 4), "6 channels cannot form 4 equal groups"),
        (lambda: torch_npu.npu_group_norm_swish(ones(1, 2, 2), 2, ones(2).float(), ones(2)), "the same dtype"),
    ],
)
def test_refusals(call, text):
    with pytest.raises(RuntimeError, match=text):
        call()


@pytest.mark.parametrize(("chip", "dtype"), [("ascend910b", torch.float16), ("ascend950", torch.float32)])
def test_the_dtype_of_group_norm_silus_statistics(chip, dtype):
    with npu_emu.use(chip):
        x, weight = torch.ones(2, 4, 3).half().npu(), torch.ones(4).npu()
        results = torch_npu.npu_group_norm_silu(x, weight, weight, 2)
    assert [each.dtype for each in results] == [torch.float16, dtype, dtype]
