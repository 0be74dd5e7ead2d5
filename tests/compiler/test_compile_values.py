"""Compiled code gives eager's values, or raises where eager does, at the edges of each dtype."""

import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import npu_emu
from npu_emu.compiler import backend
from npu_emu.compiler.options import Choice
from support import kinds

FLOATS = [torch.float16, torch.bfloat16, torch.float32]
DTYPES = [*FLOATS, torch.int32, torch.int64, torch.bool]
REALS = [0, 0.1, 0.3, 1, -1, 2.5, -3, 1e-3, -1e-7, 1e-20, 9, -20, 90, 257, 300, 2049, 6e4, 1e13, math.inf, math.nan]
INTEGERS = [0, 1, -1, 3, 257, 2049, 70000, 2**24 + 1, 2**31 - 1, -(2**31)] * 2
NUMBERS = [0.1, 3, -2, -0.5, 30, 257, 2049, 1e5, -1e9, 1e-8, math.inf, True, 2**40]
TOLERANCES = {torch.float16: (2e-3, 2e-7), torch.bfloat16: (1.6e-2, 1e-37), torch.float32: (2e-5, 1e-37)}

WITH_A_NUMBER = {
    "add": lambda x, n: x + n,
    "rsub": lambda x, n: n - x,
    "mul": lambda x, n: x * n,
    "div": lambda x, n: x / n,
    "pow": lambda x, n: x**n,
    "rpow": lambda x, n: n**x,
    "gt": lambda x, n: x > n,
    "eq": lambda x, n: x == n,
    "alpha": lambda x, n: torch.add(x, x.flip(0), alpha=n),
    "clamp": lambda x, n: x.clamp(-1, n),
    "where": lambda x, n: torch.where(x > 1, x, n),
    "masked_fill": lambda x, n: x.masked_fill(x > 1, n),
    "leaky_relu": F.leaky_relu,
    "threshold": lambda x, n: F.threshold(x, 0.1, n),
    "threshold_backward": lambda x, n: torch.ops.aten.threshold_backward(x.flip(0), x, n),
}
UNARY = "abs neg sqrt rsqrt log exp reciprocal relu sigmoid tanh expm1"
BINARY = "add mul div pow maximum gt eq"


def edges(dtype):
    return torch.tensor(REALS if dtype.is_floating_point else INTEGERS).to(dtype).npu()


def cases():
    """Each with a label, a function and its inputs."""
    for (name, function), dtype, number in itertools.product(WITH_A_NUMBER.items(), DTYPES, NUMBERS):
        yield f"{name} {dtype} {number}", lambda x, f=function, n=number: f(x, n), [edges(dtype)]
    for name, dtype in itertools.product(UNARY.split(), DTYPES):
        yield f"{name} {dtype}", getattr(torch, name), [edges(dtype)]
    for first, second in itertools.product(DTYPES, DTYPES):
        yield f"to {first} {second}", lambda x, d=second: x.to(d), [edges(first)]
        yield f"sum {first} {second}", lambda x, d=second: x.view(-1, 2).sum(1, dtype=d), [edges(first)]
        for name in BINARY.split():
            yield f"{name} {first} {second}", getattr(torch, name), [edges(first)[:, None], edges(second)]
            yield f"{name} {first} by one {second}", getattr(torch, name), [edges(first), edges(second)[17]]


def trace(function, inputs):
    return make_fx(lambda *inputs: [function(*inputs)], tracing_mode="fake")(*inputs)


def compile_directly(function, inputs):
    """Without Dynamo, which would take most of the time."""
    return backend.compile_traced("inference", Choice(), trace(function, inputs), inputs)(list(inputs))[0]


@pytest.mark.parametrize("chip", ["910b", "950"])
@pytest.mark.parametrize("share", [0.1, pytest.param(1, marks=pytest.mark.sweep)])
def test_each_operator_at_the_edges(chip, share):
    draw = random.Random(chip)
    with npu_emu.use(chip):
        for label, function, inputs in (case for case in cases() if draw.random() < share):
            try:
                expected = function(*inputs)
            except (RuntimeError, NotImplementedError) as error:
                if not npu_emu.findings.is_refusal(error):  # a fused operator never meets the chip's eager kernel
                    with pytest.raises((RuntimeError, TypeError, ValueError, OverflowError)):
                        compile_directly(function, inputs)
                continue
            rtol, atol = TOLERANCES.get(expected.dtype, (0, 0))
            try:
                actual = compile_directly(function, inputs).cpu()
            except OverflowError:  # the chip fills integers with inf, but torch cannot trace that on any device
                with pytest.raises(OverflowError):
                    trace(function, [each.cpu() for each in inputs])
                continue
            assert_close(actual, expected.cpu(), rtol=rtol, atol=atol, equal_nan=True, msg=f"{label}: {{}}".format)


@pytest.mark.parametrize(
    ("chip", "dtype", "function", "condition"),
    [
        ("910b", torch.bfloat16, lambda x: x < 0.1, "unrounded_number"),
        ("910b", torch.float16, lambda x: x**-2, "negative_power"),
        ("910b", torch.float16, lambda x: x > 0.1, "rounded_number"),
        ("950", torch.float16, lambda x: x / 1e5, "rounded_number"),
        ("910b", torch.float32, lambda x: x.tanh(), "near_zero"),
    ],
)
def test_whoever_asks_for_dvm_is_told_where_its_kernel_differs(chip, dtype, function, condition):
    for options, expected in (({}, []), ({"npu_backend": "dvm"}, [condition])):
        with npu_emu.use(chip):
            eager = function(x := edges(dtype))
            with npu_emu.record() as found:
                assert_close(torch.compile(function, options=options)(x), eager, atol=0, rtol=1e-3, equal_nan=True)
        assert [each.condition for each in found if each.kind == "numerics"] == expected


def test_a_number_that_changes_is_rounded_as_a_constant_is():
    def function(x, number, count):
        return x > number, x == count, x * number

    compiled, x = torch.compile(function, dynamic=True), edges(torch.bfloat16)
    for numbers in ((0.1, 257), (0.3, 2049)):
        assert_close(compiled(x, *numbers), function(x, *numbers), equal_nan=True)


def test_a_selection_may_be_empty():
    def function(x):
        chosen = x[x > 0]
        return chosen.softmax(0), chosen.mean(), chosen.sum(), chosen * 2

    compiled = torch.compile(function, fullgraph=True)
    with npu_emu.record() as found:
        for x in torch.tensor([[1.0, 2, -1], [-1, -2, -1]], device="npu"):
            assert_close(compiled(x), function(x), equal_nan=True)
    assert kinds(found) == ["unverified"]


@pytest.mark.parametrize("chip", ["910b", "310b"])
def test_saturation_is_that_of_eager(monkeypatch, chip):
    def function(x):
        return x.exp() / 2, x.float().sigmoid(), x.isfinite()

    def outcome(function):
        with npu_emu.use(chip), npu_emu.record() as found:
            results = function(torch.tensor([12, -200, -math.inf]).half().npu())
            return (
                [each.tolist() for each in results],
                kinds(found).count("numerics"),
                torch.npu.get_npu_overflow_flag(),
            )

    monkeypatch.setenv("INF_NAN_MODE_FORCE_DISABLE", "1")
    assert outcome(torch.compile(function)) == outcome(function)
