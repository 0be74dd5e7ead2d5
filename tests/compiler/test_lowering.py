"""What the DVM plugin fuses on each chip, and that the kernels compute what the graph says.

Most tests hand a traced graph straight to the compiler, since Dynamo would take most of their time.
"""

import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import npu_emu
from npu_emu.api import Unfused, hookimpl
from npu_emu.compiler import backend, explain, grouping, selection, steps
from npu_emu.compiler.options import Choice
from npu_emu.core import session
from npu_emu.soc import releases
from npu_emu.soc.loader import Catalog
from support import kinds

WITH_DVM = ["ascend910b", "ascend910_9391", "ascend950"]
SCHEDULER, GRAPH = Choice(matmuls=True, view_level=1), Choice(route="graph", matmuls=True, view_level=1)


def trace(function, inputs, dynamic=False):
    return make_fx(lambda *inputs: [function(*inputs)], tracing_mode="symbolic" if dynamic else "fake")(*inputs)


def run(function, *inputs, choice=SCHEDULER, dynamic=False):
    with explain() as report:
        (result,) = backend.compile_traced("inference", choice, trace(function, inputs, dynamic), inputs)(list(inputs))
    return result, report


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to("npu", dtype)


# Each keeps values of order 1 and is continuous, so that rounding errors stay small through a chain.
OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: a * b.clamp(-1, 1),
    lambda a, b: a / (b.abs() + 1),
    lambda a, b: torch.maximum(a, b) - torch.minimum(a, b).relu(),
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: 1 - a.sigmoid(),
    lambda a, b: a.tanh() ** 2,
    lambda a, b: (a.abs() + 1).log().neg().exp(),
    lambda a, b: (a * a + 1).rsqrt(),
    lambda a, b: F.silu(a) + b.erf(),
    lambda a, b: a.sin(),
    lambda a, b: a.float().to(b.dtype) * 0.5,
    lambda a, b: a.softmax(-1),
    lambda a, b: a - a.mean(0, keepdim=True),
    lambda a, b: a.amax(-1, keepdim=True) + b.sum() / 64,
    lambda a, b: a.mean(-1).unsqueeze(-1).expand_as(a) + torch.ones_like(b),
]
LAYOUTS = [
    lambda rows, columns, dtype: randn(rows, columns, dtype=dtype),
    lambda rows, columns, dtype: randn(columns, rows, dtype=dtype).t(),
    lambda rows, columns, dtype: randn(rows, columns + 3, dtype=dtype)[:, 2:-1],
    lambda rows, columns, dtype: randn(columns, dtype=dtype),
    lambda rows, columns, dtype: randn(rows, 1, dtype=dtype),
    lambda rows, columns, dtype: randn(1, columns, dtype=dtype).expand(rows, -1),
]
ROUNDING = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}
INDICES = st.integers(0, 20)


@pytest.mark.parametrize("chip", WITH_DVM)
@pytest.mark.parametrize("examples", [8, pytest.param(150, marks=pytest.mark.sweep)])
def test_random_graphs_equal_eager(chip, examples):
    @settings(max_examples=examples)
    @given(
        st.lists(st.tuples(st.sampled_from(OPERATIONS), INDICES, INDICES), min_size=1, max_size=6),
        st.lists(st.tuples(st.sampled_from(LAYOUTS), st.sampled_from(list(ROUNDING))), min_size=1, max_size=3),
        st.tuples(st.integers(1, 9), st.integers(1, 70)),
        st.sampled_from([SCHEDULER, GRAPH, Choice()]),
        st.sampled_from([False, False, False, True]),
    )
    def check(program, layouts, shape, choice, dynamic):
        def function(*values):
            for operation, left, right in program:
                values += (operation(values[-1 - left % len(values)], values[right % len(values)]),)
            return values[len(layouts) :]

        torch.manual_seed(0)
        inputs = [layout(*shape, dtype) for layout, dtype in layouts]
        tolerance = max(ROUNDING[dtype] for _, dtype in layouts)
        results, _ = run(function, *inputs, choice=choice, dynamic=dynamic)
        assert_close(tuple(results), function(*inputs), atol=tolerance, rtol=tolerance)

    with npu_emu.use(chip):
        check()


DECOMPOSED = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], x[0].detach(), x[1].detach()),
    "softmax": lambda x: x.softmax(0),
    "var_mean": lambda x: sum(torch.var_mean(x, 1)),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "erf": torch.erf,
    "expm1": lambda x: torch.expm1(x / 4),
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "relu6": F.relu6,
    "masked_fill": lambda x: x.masked_fill(x > 1, -2.0),
    "addcmul": lambda x: torch.addcdiv(torch.addcmul(x, x, x, value=0.1), x, x * x + 1),
    "mse_loss": lambda x: F.mse_loss(x, torch.ones_like(x)),
}


@pytest.mark.parametrize("name", DECOMPOSED)
def test_decompositions_and_their_gradients_match_float64(name):
    def both(x):
        x = x.detach().requires_grad_()
        output = DECOMPOSED[name](x)
        return output, torch.autograd.grad(output, x, output.detach())[0]

    x = torch.linspace(-12, 12, 60)[torch.randperm(60)].view(4, 15)
    results, report = run(both, x.npu())
    assert_close([each.cpu() for each in results], [each.float() for each in both(x.double())], atol=1e-4, rtol=1e-4)
    assert not [each for each in report.unfused if name in each.op]


@pytest.mark.parametrize(
    ("chip", "left", "right", "dtype", "dynamic", "reason"),
    [
        ("910b", (300, 8), (8, 16), torch.float16, False, None),
        ("910b", (300, 8), (8, 16), torch.float32, False, "only float16 and bfloat16"),
        ("910b", (256, 8), (8, 256), torch.bfloat16, False, None),
        ("910b", (2, 4), (4, 65280), torch.float16, False, None),
        ("910b", (2, 4), (4, 65281), torch.float16, False, "longer than 65280"),
        ("950", (2, 4), (4, 65281), torch.float16, False, None),
        ("910b", (3, 8), (8, 16), torch.float16, True, "inner axis is dynamic"),
        ("950", (3, 8), (8, 16), torch.float16, True, None),
    ],
)
def test_the_matmul_rule(chip, left, right, dtype, dynamic, reason):
    with npu_emu.use(chip):
        inputs = randn(*left, dtype=dtype), randn(*right, dtype=dtype)
        result, report = run(lambda a, b: (a @ b).relu(), *inputs, dynamic=dynamic)
        assert_close(result, (inputs[0] @ inputs[1]).relu())
    assert [kernel.ktype for kernel in report.kernels] == ["vector" if reason else "mix"]
    assert [reason in each.reason for each in report.unfused] == [True] * bool(reason)


@pytest.mark.parametrize("choice", [SCHEDULER, GRAPH], ids=["scheduler", "graph"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_matmuls_with_transposes_addends_and_neighbours(choice, dtype):
    def function(x, weight, bias):
        hidden = F.linear(x * 0.25, weight, bias).relu()
        return torch.addmm(hidden, x, weight.t(), alpha=0.5, beta=2), x[:, :1] @ bias[None]

    inputs = randn(5, 8, dtype=dtype), randn(260, 8, dtype=dtype), randn(260, dtype=dtype)
    results, report = run(function, *inputs, choice=choice)
    assert_close(tuple(results), function(*inputs), atol=ROUNDING[dtype], rtol=ROUNDING[dtype])
    source = report.graphs[0].source
    assert source.count("k.matmul(") == 2
    assert "False, True" in source


@pytest.mark.parametrize(
    ("release", "facts"),
    [
        ("2.9.0", (False, 0, False)),
        ("2.9.1", (True, 0, False)),
        ("2.10.0.post2", (False, 0, False)),
        ("2.10.0.post4", (True, 256, True)),
        ("2.13.0", (True, 0, True)),
    ],
)
def test_dvms_rules_follow_the_release(release, facts):
    profile = Catalog().load("910b", releases.named(release))
    assert (profile.dvm_backend, profile.dvm_small_matmul, profile.dvm_fuses_reshape) == facts


def test_asking_a_release_without_dvm_for_it_leaves_a_doubt(tmp_path):
    (tmp_path / "early.yaml").write_text("extends: ascend910b\ndvm_backend: false\n")
    with npu_emu.use(tmp_path / "early.yaml"), npu_emu.record() as found:
        torch.compile(lambda x: x * 2 + 1, options={"npu_backend": "dvm"})(randn(4))
    assert [(each.kind, each.condition) for each in found] == [("unverified", "no_dvm_backend")]


def test_profile_keys_select_the_earlier_rules(tmp_path):
    def function(a, scale):
        return ((a @ a) * 2).view(-1) * scale

    inputs = randn(4, 4, dtype=torch.float16), torch.tensor(0.5)
    result, report = run(function, *inputs)
    assert_close(result, function(*inputs))
    assert not report.unfused
    assert "k.reshape(" in report.graphs[0].source
    keys = "dvm_small_matmul: 256\ndvm_fuses_reshape: false\ndvm_fuses_host_tensors: false\n"
    (tmp_path / "earlier.yaml").write_text(f"extends: ascend910b\n{keys}")
    with npu_emu.use(tmp_path / "earlier.yaml"):
        unfused = run(function, *inputs)[1].unfused
    assert [each.op for each in unfused] == ["aten::mm", "aten::mul.Tensor"]
    assert "no larger than 256 x 256" in unfused[0].reason


@pytest.mark.parametrize(("chip", "expected"), [("950", [24992, -49984]), ("910b", [torch.inf, -torch.inf])])
def test_a_factor_beyond_float16_overflows_only_where_it_does_eagerly(chip, expected):
    with npu_emu.use(chip):
        x = torch.tensor([0.25, -0.5], dtype=torch.float16, device="npu")
        assert run(lambda x: x * 1e5 + 0, x)[0].tolist() == (x * 1e5).tolist() == expected


def test_a_loss_scale_in_a_tensor_is_not_rounded_to_float16():
    x, scale = torch.tensor([0.25, -0.5], dtype=torch.float16), torch.tensor(2.0**16)
    results, _ = run(lambda x, scale: (x * scale, x / scale), x.npu(), scale.npu())
    assert [each.tolist() for each in results] == [[2**14, -(2**15)], [2**-18, -(2**-17)]]


def test_a_large_strided_layer_norm_gives_its_statistics_too():
    def function(x, weight):
        return torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)

    inputs = torch.randn(130, 7, 10, 30).transpose(0, 1), torch.randn(10, 30)
    results, _ = run(function, *(each.npu() for each in inputs), choice=Choice())
    expected = function(*(each.double() for each in inputs))
    assert_close([each.cpu() for each in results], [each.float() for each in expected])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("affine", [False, True])
def test_a_half_layer_norm_is_rounded_once_and_has_float32_statistics(dtype, affine):
    def function(x, weight, bias):
        return torch.native_layer_norm(x, weight.shape, *((weight, bias) if affine else (None, None)), 1e-5)

    inputs = [each.to(dtype) for each in (torch.randn(5, 48) + 9, torch.randn(48), torch.randn(48))]
    (result, *statistics), _ = run(function, *(each.npu() for each in inputs), choice=Choice())
    expected, *exact = function(*(each.double() for each in inputs))
    assert_close(result.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
    assert_close([each.cpu() for each in statistics], [each.float() for each in exact])


def test_a_fill_shares_a_kernel_with_its_users():
    x = randn(4, 6)
    result, report = run(lambda x: x.masked_fill(x > 0, -9.0) + torch.ones_like(x), x)
    assert_close(result, x.masked_fill(x > 0, -9.0) + 1)
    assert len(report.kernels) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transposed_result_is_written_and_read_without_a_copy(dynamic):
    def function(x):
        doubled = x.t().half()
        return doubled, doubled.sin() + doubled

    x = randn(40, 60)
    torch.npu.reset_accumulated_memory_stats()
    results, _ = run(function, x, choice=Choice(), dynamic=dynamic)
    assert results[0].stride() == (1, 60)
    assert torch.npu.memory_stats()["allocation.all.allocated"] == 3
    assert_close(tuple(results), function(x))


def test_like_kernels_are_planned_once_and_unlike_ones_keep_their_values():
    def function(x):
        for factor in (2, 2, 3, 2):
            x = (x * factor).sin()
        return x

    asked, x = [], randn(8)
    plugin = type("Watcher", (), {"npu_tile": hookimpl(lambda self, loops: asked.append(loops))})()
    with npu_emu.use("910b", plugins=[plugin]):
        result, report = run(function, x)
    assert_close(result, function(x))
    assert (len(report.kernels), len(asked)) == (4, 2)


def test_a_bfloat16_chain_rounds_once_only_where_it_is_promoted():
    x = torch.ones(4, dtype=torch.bfloat16, device="npu")
    for chip, expected in (("910b", 2**-10), ("950", 0)):
        with npu_emu.use(chip), npu_emu.record() as found:
            assert run(lambda x: (x + 2**-10) - x, x)[0].tolist() == [expected] * 4
            assert not run(lambda x: x + 2**-10 > x, x)[0].any()
        assert [(each.condition, each.count) for each in found] == [("bfloat16_chain", 1)] * bool(expected)


@pytest.mark.parametrize(
    ("chip", "variables", "formula", "noted"),
    [
        ("910b", {}, "tanh", False),
        ("950", {}, "tanh", True),
        ("950", {"TORCH_NPU_USE_COMPATIBLE_IMPL": "1"}, "none", False),
        ("950", {"NPU_EMU_NUMERICS": "host"}, "none", False),
    ],
)
def test_gelus_formula(monkeypatch, chip, variables, formula, noted):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    x = torch.linspace(-4, 4, 50)
    with npu_emu.use(chip), npu_emu.record() as found:
        assert_close(run(F.gelu, x.npu())[0].cpu(), F.gelu(x, approximate=formula))
    assert kinds(found) == ["numerics"] * noted


def test_a_decomposition_that_would_not_fuse_is_not_used():
    _, report = run(torch.tanh, randn(4), choice=GRAPH)
    assert [(each.op, "clamp" in each.reason) for each in report.unfused] == [("aten::tanh", True)]


def test_groups_reach_around_an_unfused_step_but_never_through_it():
    def function(x):
        y = x + 1
        sine = y.sin()
        return y * 2, sine * y

    _, report = run(function, randn(4))
    assert [kernel.ops for kernel in report.kernels] == [
        ("aten::add.Tensor", "aten::mul.Tensor"),
        ("aten::mul.Tensor",),
    ]


@pytest.mark.parametrize("choice", [SCHEDULER, GRAPH], ids=["scheduler", "graph"])
def test_ten_times_the_nodes_cost_ten_times_the_calls(choice):
    def calls(layers):
        def function(x):
            y = x
            for layer in range(layers):
                y = y * 2 + (x.sin() if layer % 3 else x + 1)
            return y

        traced, counted = steps.read(trace(function, [randn(4)])), []
        sys.setprofile(lambda *event: counted.append(None))
        try:
            selection.select(traced, session.current(), choice)
            grouping.schedule(traced, choice)
        finally:
            sys.setprofile(None)
        return len(counted)

    calls(1)
    assert calls(120) < 11 * calls(12)


class Rewriter:
    @hookimpl
    def npu_dvm_supports(self, node):
        return {"aten::floor": True, "aten::exp": Unfused("we say so"), "aten::log": False}.get(node.op)

    @hookimpl
    def npu_dvm_lower(self, node, k):
        if node.op == "aten::relu":
            return k.maximum(node["self"], 1)
        return k.floor(node["self"]) if node.op == "aten::floor" else None

    @hookimpl
    def npu_dvm_decompose(self, node):
        return (lambda x: x * 10) if node.op == "aten::sin" else None


def test_a_plugin_changes_what_fuses_and_the_result():
    compiled = torch.compile(lambda x: (x.floor().relu(), x.sin(), x.exp().log()))
    x = torch.tensor([-0.5, 2.5], device="npu")
    assert compiled(x)[0].tolist() == [0, 2]
    with npu_emu.use("910b", plugins=[Rewriter()]), explain() as report:
        assert [each.tolist() for each in compiled(x)[:2]] == [[1, 2], [-5, 25]]
    assert [each.reason for each in report.unfused] == ["we say so", "plugin 'Rewriter' declines it"]
    assert compiled(x)[0].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("hook", "answer", "message"),
    [
        ("npu_dvm_supports", "yes", "'Faulty' failed in npu_dvm_supports.*True, False"),
        ("npu_dvm_supports", True, "no npu_dvm_lower answers"),
        ("npu_dvm_lower", "k.abs(x)", "'Faulty' failed in npu_dvm_lower"),
        ("npu_dvm_decompose", lambda x: 1 / 0, "decomposition of aten::sin: ZeroDivisionError"),
    ],
)
def test_a_faulty_plugin_is_named(hook, answer, message):
    plugin = type("Faulty", (), {hook: hookimpl(lambda self: answer)})()
    with npu_emu.use("910b", plugins=[plugin]), pytest.raises(npu_emu.PluginError, match=message):
        run(lambda x: x.abs().sin(), randn(4))


@pytest.mark.parametrize("lower", [lambda k, x: k.sum(x, [5]), lambda k, x: k.reshape(x, [3])], ids=["built", "called"])
def test_a_generated_kernel_that_cannot_work_is_a_gap(lower):
    plugin = type("Faulty", (), {"npu_dvm_lower": hookimpl(lambda self, node, k: lower(k, node["self"]))})()
    with npu_emu.use("910b", plugins=[plugin]), npu_emu.record() as found, pytest.raises(npu_emu.NotEmulatedError):
        run(torch.abs, randn(4), dynamic=True)
    assert kinds(found) == ["gap"]


@pytest.mark.parametrize(
    ("lower", "message"),
    [
        (lambda k, x: k.sqr(x), "Did you mean 'sqrt'"),
        (lambda k, x: k.add(x), "k.add"),
        (lambda k, x: k.store(x), "store"),
    ],
)
def test_a_wrong_builder_call_names_its_plugin(lower, message):
    plugin = type("Faulty", (), {"npu_dvm_lower": hookimpl(lambda self, node, k: lower(k, node["self"]))})()
    with npu_emu.use("910b", plugins=[plugin]), pytest.raises(npu_emu.PluginError, match=f"'Faulty'.*{message}"):
        run(torch.abs, randn(4))


def test_a_plugin_can_select_the_operators_that_no_route_does():
    def function(x):
        rounded = x.round() + x.floor() + x.ceil() + x.trunc().clone() + x.round(decimals=1) + x.round(decimals=-1)
        return torch.where(torch.logical_or(torch.logical_and(x > 0, x < 9), torch.logical_not(x < 20)), rounded, x)

    x = randn(64) * 20
    assert len(run(function, x)[1].unfused) == 10
    plugin = type("Eager", (), {"npu_dvm_supports": hookimpl(lambda self: True)})()
    with npu_emu.use("910b", plugins=[plugin]):
        result, report = run(function, x)
        assert [each.reason for each in run(torch.abs, x.to(torch.int8))[1].unfused] == ["DVM has no int8"]
    assert_close(result, function(x))
    assert not report.unfused


def test_a_number_may_be_scaled_by_a_dynamic_alpha():
    def function(x):
        return torch.add(x, 2, alpha=x.size(0)) + torch.sub(x, x.size(0), alpha=3)

    x = randn(5)
    result, report = run(function, x, dynamic=True)
    assert_close(result, function(x))
    assert not report.unfused
