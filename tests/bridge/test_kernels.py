"""Operators that the chip runs and torch's CPU does not, against formulas."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import npu_emu
from bridge.comparing import leaf, same_as_cpu, table, to
from npu_emu.core import operators, session

aten = torch.ops.aten

pytestmark = pytest.mark.usefixtures("host_numerics")


@pytest.fixture
def newest_chip():
    with npu_emu.use("ascend950"):
        yield


def test_every_row_of_the_table_has_a_kernel():
    torch.npu.init()
    kernels = session.current().kernels
    missing = [
        (name, layout)
        for layout in operators.KEYS
        for name in {f"aten::{name}" for name in table(layout)} & operators.aten_names()
        if not operators.has_host_kernel(operators.describe(name, layout))
        and (name if layout == "dense" else f"{name}@{layout}") not in kernels
    ]
    assert missing == [("aten::record_stream", "dense")]  # which the native layer implements


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(0, 2)])
def test_the_fused_lstm_cell(bias, used):
    def formula(input_gates, hidden_gates, cx, *biases):
        i, f, g, o = (input_gates + hidden_gates + sum(biases)).chunk(4, 1)
        cy = f.sigmoid() * cx + i.sigmoid() * g.tanh()
        return (o.sigmoid() * cy.tanh(), cy)[used]

    inputs = [leaf(3, 8), leaf(3, 8), leaf(3, 2), *([leaf(8), leaf(8)] if bias else [])]
    same_as_cpu(lambda *each: aten._thnn_fused_lstm_cell(*each)[used], *inputs, reference=formula)


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "bias": False},
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
        {"num_layers": 2, "dropout": 1.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("train", [True, False])
def test_recurrent_layers_and_their_gradients(layer, options, train):
    net, x = layer(3, 4, **options).train(train), torch.randn(5, 2, 3)
    states = tree_map(torch.randn_like, net(x)[1])

    def run(device):
        inputs = tree_map(lambda each: each.to(device, copy=True).requires_grad_(), (x, states))
        results = tree_leaves(net.to(device)(*inputs))
        loss = sum(each.square().sum() for each in results)
        return to("cpu", [*results, *torch.autograd.grad(loss, [*tree_leaves(inputs), *net.parameters()])])

    with npu_emu.use("ascend910b"):
        assert_close(run("cpu"), run("npu"), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_has_no_second_derivative(layer):
    x = torch.randn(5, 2, 3).npu().requires_grad_()
    [gradient] = torch.autograd.grad(layer(3, 4).npu()(x)[0].sum(), x, create_graph=True)
    with pytest.raises(npu_emu.NotEmulatedError, match="torch_npu has no second derivative"):
        gradient.sum().backward()


def test_an_lstm_in_training_keeps_seven_tensors_like_its_output():
    net, x = torch.nn.LSTM(8, 64).npu(), torch.randn(64, 16, 8).npu()
    before = torch.npu.memory_allocated()
    output = net(x)[0]
    assert (torch.npu.memory_allocated() - before) // output.nbytes == 1 + 7


@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU, torch.nn.GRUCell])
def test_recurrent_layers_in_half_precision(layer):
    net, x = layer(3, 4).half(), torch.randn(5, 3).half()
    expected = net.float()(x.float())[0]
    actual = net.half().npu()(x.npu())[0]
    actual.sum().backward()
    assert actual.dtype == torch.float16
    assert_close(actual.float().cpu(), expected, atol=3e-3, rtol=0)


@pytest.mark.parametrize("shape", [(7, 3), (7, 3, 2, 2)])
@pytest.mark.parametrize("affine", [True, False])
def test_replicas_normalise_as_one_batch(shape, affine):
    x, grad, weight, bias = leaf(*shape), torch.randn(shape), leaf(3), leaf(3)
    if not affine:
        weight.data.fill_(1), bias.data.zero_()
    running = torch.randn(3), torch.rand(3)
    parts, grads, our_running, (our_weight, our_bias) = to(
        "npu", (x.detach().split([2, 5]), grad.split([2, 5]), running, (weight, bias) if affine else (None, None))
    )
    expected = functional.batch_norm(x, *running, weight, bias, training=True, momentum=0.25, eps=1e-3)
    expected.backward(grad)

    with torch.no_grad():
        means, invstds = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-3) for part in parts), strict=True))
        counts = torch.tensor([part.numel() / 3 for part in parts], device="npu")
        statistics = torch.batch_norm_gather_stats_with_counts(
            parts[0], means, invstds, *our_running, 0.25, 1e-3, counts
        )
        results = [torch.batch_norm_elemt(part, our_weight, our_bias, *statistics, 1e-3) for part in parts]
        pairs = list(zip(grads, parts, strict=True))
        reduced = [torch.batch_norm_backward_reduce(*pair, *statistics, our_weight, True, True, True) for pair in pairs]
        sum_dy, sum_dy_xmu, grad_weight, grad_bias = map(sum, zip(*reduced, strict=True))
        grad_inputs = [
            torch.batch_norm_backward_elemt(*pair, *statistics, our_weight, sum_dy, sum_dy_xmu, counts.int())
            for pair in pairs
        ]
        out = torch.batch_norm_elemt(parts[0], our_weight, our_bias, *statistics, 1e-3, out=counts.new_empty(0))
    assert torch.equal(out, results[0])
    assert_close(
        to("cpu", (torch.cat(results), our_running, torch.cat(grad_inputs), grad_weight, grad_bias)),
        (expected, running, x.grad, weight.grad, bias.grad),
        atol=1e-5,
        rtol=1e-4,
    )


def test_half_inputs_get_float_statistics():
    x = torch.full((300, 2), 300.0, dtype=torch.float16, device="npu")
    mean, invstd = torch.batch_norm_stats(x, 0.25)
    assert (mean.dtype, mean.tolist(), invstd.tolist()) == (torch.float32, [300, 300], [2, 2])
    assert torch.batch_norm_backward_reduce(x, x, mean, invstd, None, False, False, True)[:3] == (None, None, None)


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.mm, [(2, 64), (64, 3)]),
        (torch.bmm, [(2, 2, 64), (2, 64, 3)]),
        (torch.addmm, [(3,), (2, 64), (64, 3)]),
        (torch.baddbmm, [(2, 1, 3), (2, 2, 64), (2, 64, 3)]),
    ],
)
def test_a_float_result_of_half_factors_is_not_rounded_to_half(product, shapes):
    operands = [torch.randn(shape).half() for shape in shapes]
    factors = {"beta": 0.5, "alpha": 2} if len(shapes) == 3 else {}
    expected = product(*(each.double() for each in operands), **factors).float()
    for out in ({}, {"out": torch.empty(0, device="npu")}):
        actual = product(*to("npu", operands), out_dtype=torch.float32, **factors, **out)
        assert_close(actual.cpu(), expected)
        assert actual is out.get("out", actual)


@pytest.mark.parametrize(
    "shapes", [[(4,), (4,)], [(4,), (2, 4, 3)], [(2, 3, 4), (4,)], [(3, 4), (2, 4, 5)], [(2, 1, 3, 4), (5, 4, 2)]]
)
def test_matmul_backward(shapes):
    left, right = (leaf(*shape) for shape in shapes)
    grad = torch.randn((left @ right).shape)
    actual = aten.matmul_backward(*to("npu", (grad, left.detach(), right.detach())), [True, True])
    assert_close(to("cpu", actual), torch.autograd.grad(left @ right, (left, right), grad))


def test_other_entry_points_for_convolution():
    one, two, zero = [1, 1], [2, 2], [0, 0]
    for function, groups in [
        (lambda x, w, b: aten.convolution_overrideable(x, w, b, two, one, one, False, zero, 1), 1),
        (lambda x, w, b: aten._nnpack_spatial_convolution(x, w, b, one, two), 1),
        (lambda x, w, b: aten._conv_depthwise2d(x, w, [3, 3], b, two, one, one), 2),
    ]:
        # torch's formula for the depthwise gradient forgets the groups on any device but CUDA.
        inputs = [leaf(*shape).requires_grad_(groups == 1) for shape in [(1, 2, 5, 5), (4, 2 // groups, 3, 3), (4,)]]
        same_as_cpu(function, *inputs, reference=lambda *each, groups=groups: torch.conv2d(*each, 2, 1, 1, groups))


def test_masked_scale():
    x, mask = torch.tensor([1.0, 2.0], device="npu"), torch.tensor([0, 1], dtype=torch.uint8, device="npu")
    assert torch._masked_scale(x, mask, 1.5).tolist() == [0, 3]


def float8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


def powers_of_two(*shape):
    return torch.randint(-2, 3, shape).float().exp2().to(torch.float8_e8m0fnu)


def scales_of(kind):
    """Both scales, and each as a function of the row or column and the position along the summed dimension."""
    if kind == "tensor":
        a, b = torch.rand(()), torch.rand(())
        return a, b, lambda m, k: a, lambda n, k: b
    if kind == "row":
        a, b = torch.rand(3, 1), torch.rand(1, 2)
        return a, b, lambda m, k: a[m, 0], lambda n, k: b[0, n]
    if kind == "block":
        a, b = torch.rand(3, 2), torch.rand(2, 2)
        return a, b, lambda m, k: a[m, k // 128], lambda n, k: b[k // 128, n]
    a, b = powers_of_two(3, 4, 2), powers_of_two(4, 2, 2)
    return a, b, lambda m, k: a.float()[m, k // 64, k // 32 % 2], lambda n, k: b.float()[k // 64, n, k // 32 % 2]


@pytest.mark.parametrize("kind", ["tensor", "row", "block", "mx"])
def test_scaled_mm(kind, newest_chip):
    left, right, k = float8(3, 256), float8(2, 256).t(), torch.arange(256)
    a, b, left_scale, right_scale = scales_of(kind)
    terms = [
        [left.double()[m] * left_scale(m, k) * right.double()[:, n] * right_scale(n, k) for n in range(2)]
        for m in range(3)
    ]
    expected = torch.tensor([[each.sum() for each in row] for row in terms]).float()
    left, right, a, b = to("npu", (left, right, a, b))
    assert_close(torch._scaled_mm(left, right, a, b, out_dtype=torch.float32).cpu(), expected, atol=1e-4, rtol=1e-5)
    recipe = {"tensor": 0, "row": 1, "mx": 3, "block": 4}[kind]
    bias = torch.ones(2, dtype=torch.bfloat16, device="npu")
    actual = aten._scaled_mm_v2(left, right, [a], [recipe], [0], [b], [recipe], [0], bias, torch.bfloat16)
    assert_close(actual.cpu(), (expected + 1).bfloat16())


def test_scaled_grouped_mm(newest_chip):
    left, right, a, b = float8(5, 16), float8(3, 16, 4), torch.rand(5), torch.rand(3, 4)
    groups = [0, 0, 2, 2, 2]
    expected = torch.stack([left.float()[m] @ right.float()[g] * a[m] * b[g] for m, g in enumerate(groups)]).bfloat16()
    left, right, a, b, offs = to("npu", (left, right, a, b, torch.tensor([2, 2, 5], dtype=torch.int32)))
    assert_close(torch._scaled_grouped_mm(left, right, a, b, offs).cpu(), expected)
    assert_close(aten._scaled_grouped_mm_v2(left, right, [a], [1], [0], [b], [1], [0], offs).cpu(), expected)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"self": torch.ones(4, 16)}, "mat_a must be float8 type .* but got Float"),
        ({"bias": torch.ones(4).bfloat16(), "out_dtype": torch.float32}, "Bias is not supported when out_dtype"),
        ({"bias": torch.ones(4).half()}, "Bias must be BFloat16 to compute BFloat16 output, but got Half"),
        ({"out_dtype": torch.float8_e4m3fn}, "out_dtype must be Float32, BFloat16, or Float16"),
    ],
)
def test_scaled_mm_checks_its_arguments_as_upstream(change, text, newest_chip):
    usual = {"self": float8(4, 16), "mat2": float8(16, 4), "scale_a": torch.ones(1), "scale_b": torch.ones(1)}
    with npu_emu.record() as findings, pytest.raises(RuntimeError, match=text):
        aten._scaled_mm(**to("npu", usual | {"out_dtype": torch.bfloat16} | change))
    assert "error" in [finding.kind for finding in findings]


def test_an_unknown_layout_of_scales_is_a_gap(newest_chip):
    operands = to("npu", (float8(4, 256), float8(256, 4), torch.rand(4, 5), torch.rand(5, 4)))
    with pytest.raises(npu_emu.NotEmulatedError, match="5 scales for 256 elements"):
        torch._scaled_mm(*operands, out_dtype=torch.float32)
