"""Half-precision calls that the chip rounds once, or at other steps than the CPU, against float64."""

import pytest
import torch
import torch.nn.functional as F

import npu_emu

pytestmark = pytest.mark.per_chip
aten = torch.ops.aten


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def gradient(result, leaf):
    """Its weights are exact in both half types."""
    weights = (torch.arange(result.numel()) % 7 + 5).view(result.shape) / 8
    return torch.autograd.grad(result, leaf, weights.to(result))[0]


def indices(count, limit, like, dtype=torch.int64):
    return (torch.arange(count) * 7 % limit).to(like.device, dtype)


def embedding_gradient(x, **options):
    return gradient(F.embedding(indices(900, 3, x).view(30, 30), x, **options), x)


def layer_norm_gradient(x, dtype=None):
    weight = x.new_ones(x.shape[1], dtype=dtype).requires_grad_()
    return gradient(F.layer_norm(x, weight.shape, weight), weight).to(x.dtype)


def weighted_likelihood(x):
    return F.nll_loss(x, indices(len(x), 4, x), x[0].detach().abs(), ignore_index=1, reduction="sum")


def grid_gradient(x):
    return gradient(F.grid_sample(x[None, None], x.detach().view(1, 8, -1, 2) / 4, align_corners=True), x)


CALLS = {
    "embedding": ((5, 4), embedding_gradient),
    "embedding by frequency": ((5, 4), lambda x: embedding_gradient(x, padding_idx=1, scale_grad_by_freq=True)),
    "layer norm": ((2000, 8), layer_norm_gradient),
    "layer norm in float32": ((2000, 8), lambda x: layer_norm_gradient(x, torch.promote_types(x.dtype, torch.float32))),
    "nll": ((3000, 4), weighted_likelihood),
    "nll of an image": ((2, 3, 40, 40), lambda x: F.nll_loss(x, indices(3200, 3, x).view(2, 40, 40), ignore_index=0)),
    "index_add_": ((900,), lambda x: x.detach()[:3].clone().index_add_(0, indices(900, 3, x), x.detach())),
    "index_add": ((900, 2), lambda x: x[:3].index_add(0, indices(900, 3, x, torch.int32), x, alpha=3)),
    "repeat_interleave": ((2, 2, 2), lambda x: gradient(x.repeat_interleave(indices(2, 5, x) + 1500, 1), x)),
    "with logits": ((300,), lambda x: F.binary_cross_entropy_with_logits(4 * x, (x > 0).to(x), reduction="none")),
    "mse": ((70000,), lambda x: aten.mse_loss_backward(x.new_full((), 1024), x.detach(), x.new_zeros(70000), 1)),
    "grid_sample": ((16, 16), grid_gradient),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_the_result_is_rounded_once(name, dtype):
    if dtype == torch.bfloat16 and npu_emu.current_soc().family == "310B":
        pytest.skip("half of its kernels do not list the dtype")
    shape, function = CALLS[name]
    x = drawn(*shape).to(dtype)
    with npu_emu.record() as found:
        result = function(x.npu().requires_grad_())
    exact = function(x.double().requires_grad_())
    assert result.dtype == dtype and "numerics" in {each.kind for each in found}
    tolerance = {"rtol": 0.51 * torch.finfo(dtype).eps, "atol": 2e-6 * exact.detach().abs().max().item()}
    torch.testing.assert_close(result.cpu().double(), exact, **tolerance)


def test_a_mean_over_more_targets_than_float16_can_count():
    scores = torch.full((1, 1, 300, 300), -2.0).half().npu()
    assert F.nll_loss(scores, scores.new_zeros(1, 300, 300, dtype=torch.int64)).item() == 2


def test_a_malformed_half_precision_call_has_the_chips_error():
    with npu_emu.use("910b"):
        x = torch.ones(3).half().npu()
        with pytest.raises(RuntimeError, match="aclnnIndexAdd"):
            x.index_add(0, indices(2, 3, x), x)
        with pytest.raises(RuntimeError, match="aclnnNLLLoss"):
            F.nll_loss(x[None], indices(1, 3, x), x[:2])


def test_recording_does_not_change_a_sum_into_its_own_operand():
    x = torch.tensor([1.0, 2]).half().npu()
    with npu_emu.record():
        assert x.index_put_([indices(2, 2, x)], x, accumulate=True).tolist() == [2, 4]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("chip", "name", "dtype", "formula", "condition"),
    [
        ("910b", "add", torch.bfloat16, lambda x, y: x + 4.9 * y, "unrounded_number"),
        ("950", "sub", torch.bfloat16, lambda x, y: x - 4.9 * y, "unrounded_number"),
        ("910b", "sub", torch.float16, lambda x, y: x - (4.8984375 * y).half(), "rounded_product"),
    ],
)
def test_alpha_of_a_foreach_kernel(chip, name, dtype, formula, condition, in_place):
    x, y = drawn(2, 99).to(dtype)
    with npu_emu.use(chip), npu_emu.record() as found:
        lists = [x.npu(), x[0].npu()], [y.npu(), y[0].npu()]
        results = getattr(torch, f"_foreach_{name}{'_' * in_place}")(*lists, alpha=4.9)
        results = [each.cpu() for each in (lists[0] if in_place else results)]
    exact = formula(x.double(), y.double()).to(dtype)
    torch.testing.assert_close(results, [exact, exact[0]], rtol=0, atol=0)
    assert [each.condition for each in found] == [condition]
