"""HF32, float32 accumulation and gelu, against float64 formulas."""

import math

import pytest
import torch
import torch.nn.functional as F

import npu_emu
from npu_emu.api import Arithmetic, Rule, hookimpl
from support import CHIPS


def to_bits(tensor, bits=11):
    """Round to `bits` mantissa bits, ties to even, in float64."""
    mantissa, exponent = torch.frexp(tensor.double())
    return torch.ldexp(torch.round(mantissa * 2 ** (bits + 1)), exponent - bits - 1)


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.detach().cpu().double(), expected.double(), rtol=tolerance, atol=tolerance)


def test_hf32_rounds_to_nearest_even():
    values = torch.ldexp(torch.randn(5000), torch.randint(-90, 90, (5000,)))
    x = torch.cat([torch.tensor([1 + 2**-12, 1 + 3 * 2**-12, 2 - 2**-13]), values]).view(1, 1, -1)
    with npu_emu.use("910b"):
        result = F.conv1d(x.npu(), torch.ones(1, 1, 1).npu()).cpu()
    assert torch.equal(result.double(), to_bits(x))
    assert result[0, 0, :3].tolist() == [1, 1 + 2**-10, 2]


def test_hf32_keeps_inf_and_nan():
    with npu_emu.use("910b"):
        x = torch.tensor([[[math.inf, -math.inf, math.nan]]])
        torch.testing.assert_close(F.conv1d(x.npu(), torch.ones(1, 1, 1).npu()).cpu(), x, equal_nan=True)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_convolution_rounds_its_factors_forward_and_backward(chip, convolve):
    x, weight, bias = torch.randn(2, 4, 6, 6), torch.randn(4, 4, 3, 3), torch.randn(4)
    with npu_emu.use(chip) as profile:
        rounded = to_bits if profile.hf32 else torch.Tensor.double
        inputs = [each.npu().requires_grad_() for each in (x, weight)]
        result = convolve(*inputs, bias.npu())
        upstream = torch.randn(result.shape)
        gradients = torch.autograd.grad(result, inputs, upstream.npu())
        assert torch.equal(inputs[0].cpu(), x)
    exact = [rounded(each).requires_grad_() for each in (x, weight)]
    expected = convolve(*exact, bias.double())
    close(result, expected)
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, exact, rounded(upstream)), strict=True):
        close(actual, wanted)


def test_convolution_hf32_can_be_turned_off():
    x, weight = torch.randn(1, 4, 6, 6), torch.randn(4, 4, 3, 3)
    with npu_emu.use("910b"):
        assert torch.npu.conv.allow_hf32 is True
        assert not torch.equal(F.conv2d(x.npu(), weight.npu()).cpu(), F.conv2d(x, weight))
        torch.npu.conv.allow_hf32 = False
        assert torch.npu.conv.allow_hf32 is False
        assert torch.equal(F.conv2d(x.npu(), weight.npu()).cpu(), F.conv2d(x, weight))


PRODUCTS = {
    "mm": lambda a, b, c: a[0].mm(b[0]),
    "matmul": lambda a, b, c: a @ b,
    "linear": lambda a, b, c: F.linear(a, b[0].t(), c[0]),
    "addmm_": lambda a, b, c: c.clone().addmm_(a[0], b[0]),
    "mm_out": lambda a, b, c: torch.mm(a[0], b[0], out=c.new_empty(0)),
    "baddbmm": lambda a, b, c: torch.baddbmm(c, a, b),
    "addbmm": lambda a, b, c: torch.addbmm(c, a, b),
    "mv": lambda a, b, c: a[0].mv(b[0, :, 0]),
}


def operands(dtype=torch.float32, depth=16):
    return [torch.randn(shape).to(dtype) for shape in ((3, 5, depth), (3, depth, 6), (5, 6))]


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_matmul_uses_hf32_only_when_asked(product):
    a, b, c = operands()
    with npu_emu.use("910b"):
        assert torch.npu.matmul.allow_hf32 is False
        close(product(a.npu(), b.npu(), c.npu()), product(a.double(), b.double(), c.double()))
        torch.npu.matmul.allow_hf32 = True
        close(product(a.npu(), b.npu(), c.npu()), product(to_bits(a), to_bits(b), c.double()))


@pytest.mark.parametrize(
    ("mode", "rounded"),
    [
        ("KEEP_DTYPE", torch.Tensor.double),
        ("USE_HF32", to_bits),
        ("ALLOW_FP32_DOWN_PRECISION", to_bits),
        ("USE_FP16", lambda tensor: tensor.half().double()),
    ],
)
def test_cube_math_type_outranks_allow_hf32(mode, rounded):
    a, b, _ = operands()
    with npu_emu.use("910b"):
        assert torch.npu.matmul.cube_math_type is None
        torch.npu.matmul.allow_hf32 = True
        torch.npu.matmul.cube_math_type = torch.npu.CubeMathType[mode]
        assert torch.npu.matmul.cube_math_type == torch.npu.CubeMathType[mode]
        close(a.npu() @ b.npu(), rounded(a) @ rounded(b))


@pytest.fixture(params=[frozenset(), frozenset({torch.float16, torch.bfloat16})], ids=["float32", "half units"])
def either_host(request, monkeypatch):
    """Both ways to compute a narrow product, whichever this machine would take."""
    for module in ("npu_emu_plugins.numerics", "npu_emu.products"):
        monkeypatch.setattr(f"{module}.half_units", lambda: request.param)


@pytest.mark.usefixtures("either_host")
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bfloat16_convolution_and_its_gradients_are_within_its_rounding(transposed):
    def both(x, weight):
        inputs = [each.detach().requires_grad_() for each in (x, weight)]
        if transposed:  # torch has no fused kernel for this output_padding
            result = F.conv_transpose2d(inputs[0][:, :4], inputs[1].view(4, 3, 10, 10), output_padding=1, dilation=2)
        else:
            result = F.conv2d(*inputs, padding=1)
        return [each.detach().cpu().double() for each in (result, *torch.autograd.grad(result.sum(), inputs))]

    x, weight = (torch.rand(shape).bfloat16() for shape in ((2, 300, 5, 5), (4, 300, 1, 1)))
    with npu_emu.use("910b"):
        torch.testing.assert_close(both(x.npu(), weight.npu()), both(x.double(), weight.double()), atol=0, rtol=2**-7)


@pytest.mark.usefixtures("either_host")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [name for name in PRODUCTS if name != "linear"])
def test_narrow_products_round_once(name, dtype):
    """Sums of small integers are exact in float32, but far beyond what the narrow dtype can count."""
    a, b, c = (each.mul(2).abs().round().to(dtype) for each in operands(depth=3000))
    with npu_emu.use("910b"):
        result = PRODUCTS[name](a.npu(), b.npu(), c.npu()).cpu()
    assert torch.equal(result, PRODUCTS[name](a.double(), b.double(), c.double()).to(dtype))


@pytest.mark.parametrize("bias_shape", [(), (1,), (4500,), (4, 1), (4, 4500)])
def test_a_large_weight_is_widened_in_blocks_to_the_same_result(bias_shape):
    x, weight, bias = (torch.randint(-3, 4, shape).half() for shape in ((4, 1000), (4500, 1000), bias_shape))
    result = torch.addmm(bias.npu(), x.npu(), weight.npu().t(), beta=2)
    assert torch.equal(result.cpu(), (2 * bias.float() + x.float() @ weight.float().t()).half())
    with pytest.raises(RuntimeError, match="size"):
        torch.addmm(x[0].npu(), x.npu(), weight.npu().t())


@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0, 2), (-2, 0.5), (3, 0)])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided", "expanded"])
def test_a_large_half_product_takes_any_layout_and_factors(layout, beta, alpha):
    def laid_out(matrix):
        if layout == "expanded":
            return matrix[:1].expand_as(matrix)
        if layout == "strided":
            return matrix.repeat_interleave(2, 1)[:, ::2]
        return matrix if layout == "rows" else matrix.t().contiguous().t()

    x, weight, bias = (torch.randint(-3, 4, shape).half() for shape in ((96, 300), (300, 310), (310,)))
    if not beta:
        bias[0] = torch.nan
    with npu_emu.use("910b"):
        result = torch.addmm(bias.npu(), laid_out(x.npu()), laid_out(weight.npu()), beta=beta, alpha=alpha).cpu()
    expected = torch.addmm(bias.double(), laid_out(x.double()), laid_out(weight.double()), beta=beta, alpha=alpha)
    assert torch.equal(result, expected.half())


def test_half_convolution_rounds_once():
    x, weight = (torch.randint(0, 4, shape).half() for shape in ((1, 300, 5, 5), (2, 300, 3, 3)))
    with npu_emu.use("910b"):
        inputs = [each.npu().requires_grad_() for each in (x, weight)]
        result = F.conv2d(*inputs)
        result.sum().backward()
    assert torch.equal(result.detach().cpu(), F.conv2d(x.double(), weight.double()).half())
    assert [each.grad.dtype for each in inputs] == [torch.float16] * 2


def test_mixed_dtypes_are_not_widened_into_agreement():
    with pytest.raises(RuntimeError, match="dtype"):
        torch.ones(8, 8).half().npu().mm(torch.ones(8, 8, dtype=torch.int32).npu())


def gelu_and_gradient(x, **options):
    x = x.clone().requires_grad_()
    result = F.gelu(x, **options)
    return torch.stack([result, *torch.autograd.grad(result.sum(), x)])


@pytest.mark.parametrize("chip", CHIPS)
def test_gelu_uses_tanh_unless_the_chip_or_the_switch_says_otherwise(chip):
    x = torch.linspace(-4, 4, 33)
    exact, tanh = gelu_and_gradient(x.double()), gelu_and_gradient(x.double(), approximate="tanh")
    with npu_emu.use(chip):
        close(gelu_and_gradient(x.npu()), exact if chip == "ascend950" else tanh)
    with npu_emu.use(chip):
        torch.npu.use_compatible_impl(True)
        assert torch.npu.are_compatible_impl_enabled()
        close(gelu_and_gradient(x.npu()), exact)
        close(gelu_and_gradient(x.npu(), approximate="tanh"), tanh)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gelu", [F.gelu, torch.ops.aten.gelu_])
def test_a_large_gelu_takes_the_same_formula(dtype, gelu):
    x = torch.cat([torch.linspace(-9, 9, 20_000), torch.tensor([0, 6e4, -6e4, torch.nan])]).to(dtype).view(4, -1).T
    with npu_emu.use("ascend910b"):
        found = gelu(x.npu()).cpu()
    torch.testing.assert_close(found, F.gelu(x.double(), approximate="tanh").to(dtype), equal_nan=True)


@pytest.mark.parametrize("chip", ["ascend910b", "ascend310b"])
@pytest.mark.parametrize("at_first", [False, True])
def test_gelu_reads_the_switch_at_its_first_call_only(chip, at_first):
    x = torch.linspace(-4, 4, 33)
    wanted = gelu_and_gradient(x.double(), approximate="none" if at_first else "tanh")
    with npu_emu.use(chip), npu_emu.record() as findings:
        for compatible in (at_first, not at_first, not at_first):
            torch.npu.use_compatible_impl(compatible)
            close(gelu_and_gradient(x.npu()), wanted)
    assert [each.count for each in findings if each.condition == "first_formula"] == [2, 2]


@pytest.mark.parametrize("chip", CHIPS)
def test_host_numerics_give_the_cpu_s_bits(chip, monkeypatch):
    def run(x, weight):
        return F.gelu(F.conv2d(x, weight)).half().exp()

    x, weight = torch.randn(1, 4, 6, 6), 3 * torch.randn(4, 4, 3, 3)
    monkeypatch.setenv("NPU_EMU_NUMERICS", "host")
    with npu_emu.use(chip), npu_emu.record() as findings:
        assert torch.equal(run(x.npu(), weight.npu()).cpu(), run(x, weight))
    assert run(x, weight).isinf().any()
    assert not [each for each in findings if each.kind == "numerics"]


def test_a_plugin_can_choose_the_arithmetic():
    class Coarse:
        @hookimpl
        def npu_op_constraints(self, op):
            return Rule(arithmetic=Arithmetic(factors=("mat2",), mantissa_bits=3)) if op.name == "aten::mm" else None

    a, b = torch.randn(4, 4), torch.randn(4, 4)
    with npu_emu.use("910b", plugins=[Coarse()]):
        close(a.npu().mm(b.npu()), a.double() @ to_bits(b, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_interpolation_rounds_once(dtype):
    image, grid = torch.randn(1, 2, 5, 7).to(dtype), torch.rand(1, 3, 3, 2).to(dtype)
    for resample in (
        lambda x: torch.nn.functional.grid_sample(x, grid.to(x), align_corners=False),
        lambda x: torch.nn.functional.interpolate(x, (9, 11), mode="bilinear"),
    ):
        assert torch.equal(resample(image.npu()).cpu(), resample(image.float()).to(dtype))
