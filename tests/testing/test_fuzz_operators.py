"""The fuzzer turned on the emulator: an operator gives the CPU's answer, or a finding says why not."""

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional

from npu_emu import testing

UNARY = {
    name: getattr(torch, name)
    for name in (
        *("abs", "neg", "exp", "log", "log1p", "sqrt", "rsqrt", "sin", "tanh", "sigmoid", "erf", "logit", "relu"),
        *("floor", "round", "sign", "reciprocal", "isnan", "isfinite", "logical_not", "bitwise_not", "nan_to_num"),
        *("sum", "prod", "mean", "max", "argmin", "any", "all", "median", "count_nonzero", "nonzero", "unique"),
        *("clone", "zeros_like", "flatten", "tril", "diag", "msort", "sinc", "digamma"),
    )
} | {
    "cumsum": lambda x: x.cumsum(-1),
    "cummax": lambda x: x.cummax(0),
    "softmax": lambda x: x.softmax(-1),
    "logsumexp": lambda x: x.logsumexp(0),
    "var": lambda x: x.var(correction=0.5),
    "norm": lambda x: torch.linalg.vector_norm(x),
    "sort": lambda x: x.sort(stable=True),
    "topk": lambda x: x.topk(1).values,
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1),
    "repeat": lambda x: x.repeat(1, 1, 2, 2),
    "pad": lambda x: functional.pad(x, (1, 2)),
    "clamp": lambda x: x.clamp(0, 3),
    "masked_select": lambda x: x[x > 0],
    "half": lambda x: x.half(),
    "bool": lambda x: x.bool(),
    "double": lambda x: x.double(),
    "silu": functional.silu,
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "fill_": lambda x: x.fill_(1),
    "tolist": lambda x: x.tolist(),
}
BINARY = {
    name: getattr(torch, name)
    for name in (
        *("add", "sub", "mul", "div", "pow", "remainder", "atan2", "maximum", "fmin", "eq", "lt", "bitwise_xor"),
        *("logical_and", "isclose", "equal", "copysign", "hypot", "isin", "kron"),
    )
} | {
    "add_": lambda x, y: x.add_(y),
    "copy_": lambda x, y: x.copy_(y),
    "mul.out": lambda x, y: torch.mul(x, y, out=x.new_empty(0)),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 1),
    "index_put_": lambda x, y: x.index_put_((y > 0,), y.new_ones(())),
    "gather": lambda x, y: x.gather(0, (y > 0).long()),
    "scatter_reduce": lambda x, y: x.scatter_reduce(0, (y > 0).long(), y, "amax"),
    "cat": lambda x, y: torch.cat([x, y]),
    "stack": lambda x, y: torch.stack([x, y], -1),
    "mse_loss": functional.mse_loss,
}


def attention(x, y, **options):
    # torch's fused CPU kernel gives garbage for some expanded queries, so the reference must not get one.
    return functional.scaled_dot_product_attention(x.contiguous() if x.is_cpu else x, y, y, **options)


LAYERS = {
    "matmul": lambda x, y: x @ y.mT,
    "linear": lambda x, y: functional.linear(x, y[0, 0]),
    "conv2d": functional.conv2d,
    "conv_transpose2d": functional.conv_transpose2d,
    "attention": attention,
    "causal_attention": lambda x, y: attention(x, y, is_causal=True),
    "max_pool2d": lambda x, y: functional.max_pool2d(x, 2, 1),
    "max_pool3d": lambda x, y: functional.max_pool3d(x, (1, 2, 2)),
    "avg_pool2d": lambda x, y: functional.avg_pool2d(x, 2),
    "adaptive_max_pool3d": lambda x, y: functional.adaptive_max_pool3d(x, 1),
    "interpolate": lambda x, y: functional.interpolate(x, scale_factor=2, mode="bilinear"),
    "batch_norm": lambda x, y: functional.batch_norm(x, None, None, training=True, eps=1),
    "group_norm": lambda x, y: functional.group_norm(x, 1, eps=1),
    "cross_entropy": lambda x, y: functional.cross_entropy(x, y.softmax(1)),
}
OPERATORS = UNARY | BINARY | LAYERS


def apply(name, *tensors):
    return OPERATORS[name](*tensors)


def apply_with_gradient(name, x, y):
    result = apply(name, x.requires_grad_(), y)
    return result, torch.autograd.grad(result.sum(), x)


def fuzz(function, operators, *arguments, **options):
    counts = testing.check(
        function, st.sampled_from(list(operators)), *arguments, allow=("refused", "numerics"), **options
    )
    assert all(verdicts["agrees"] > verdicts.total() / 2 for verdicts in counts.values()), counts


@pytest.fixture(params=[1, pytest.param(8, marks=pytest.mark.sweep)])
def effort(request):
    return request.param


def test_unary_operators(effort):
    """To the tolerances of `torch.testing.assert_close`."""
    tensors = testing.tensors(testing.dtypes("floating", "integer", "bool", "double", "complex"))
    fuzz(apply, UNARY, tensors, examples=150 * effort)


def test_binary_operators(effort):
    shape = st.shared(testing.shapes(max_rank=3))
    fuzz(apply, BINARY, testing.tensors(shape=shape), testing.tensors(shape=shape | st.just(())), examples=80 * effort)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-3), (torch.float16, 2e-2)])
def test_layers_and_their_gradients(effort, dtype, tolerance):
    """The tolerance for float32 is that of HF32."""
    shape = st.shared(testing.shapes(min_rank=4, min_side=1))
    tensors = testing.tensors(dtype, shape, elements=st.integers(-100, 100).map(lambda number: number / 100))
    fuzz(apply_with_gradient, LAYERS, tensors, tensors, examples=50 * effort, rtol=tolerance, atol=10 * tolerance)
