"""A rule that changes values leaves a quiet finding, and only where the call's values can differ."""

import pytest
import torch
import torch.nn.functional as F

import npu_emu

THIRDS, WHOLE = torch.arange(1.0, 5) / 3, torch.arange(1.0, 5)


def sum_in_one_place(x):
    return x.new_zeros(1).index_put([torch.zeros_like(x, dtype=torch.int64)], x, accumulate=True)


def normalize_batch(x):
    return F.batch_norm(x.view(4, 1), None, None, training=True)


def conv(x):
    return F.conv1d(x.view(1, 1, 4), x.new_ones(1, 1, 2))


def gelu_gradient(x):
    return torch.ops.aten.gelu_backward(torch.ones_like(x), x)


@pytest.mark.parametrize(
    ("chip", "function", "x", "rule"),
    [
        ("910b", F.gelu, THIRDS, "tanh_gelu"),
        ("910b", gelu_gradient, THIRDS, "tanh_gelu"),
        ("910b", F.gelu, torch.tensor([0.0, 30, 1]), "tanh_gelu"),
        ("910b", F.gelu, torch.tensor([0.0, 30, -30]), None),
        ("910b", lambda x: F.gelu(x, approximate="tanh"), THIRDS, None),
        ("950", F.gelu, THIRDS, None),
        ("910b", conv, THIRDS, "hf32"),
        ("910b", conv, WHOLE, None),
        ("310b", conv, THIRDS, None),
        ("910b", lambda x: x.expand(4, 4) @ x.expand(4, 4), THIRDS.half(), None),
        ("910b", lambda x: x * 0.1, WHOLE.half(), "rounded_number"),
        ("910b", lambda x: x * 0.125, WHOLE.half(), None),
        ("910b", lambda x: x * 0.1, WHOLE, None),
        ("950", lambda x: x * 0.1, WHOLE.half(), None),
        ("950", lambda x: x + 0.1, WHOLE.half(), "unrounded_number"),
        ("950", lambda x: x.sort().indices, WHOLE % 2, "stable_sort"),
        ("950", lambda x: x.sort().indices, WHOLE, None),
        ("950", lambda x: x.sort(stable=True).indices, WHOLE % 2, None),
        ("910b", lambda x: F.interpolate(x.view(1, 1, 2, 2), size=3, mode="bilinear"), THIRDS.half(), "rounded_once"),
        ("910b", sum_in_one_place, torch.tensor([2048.0, 1, 1, 1]).half(), "rounded_once"),
        ("910b", sum_in_one_place, WHOLE.half(), None),
        ("910b", normalize_batch, THIRDS.half(), "unrounded_statistics"),
        ("910b", normalize_batch, THIRDS, None),
    ],
)
def test_the_rule_is_named_or_the_result_is_the_cpus(chip, function, x, rule):
    with npu_emu.use(chip), npu_emu.record() as found:
        results = [function(x.npu()).cpu() for _ in range(3)]
    rules = [(each.condition, each.weight, each.count) for each in found if each.kind == "numerics"]
    assert rules == ([(rule, "quiet", 3)] if rule else [])
    if not rule:
        torch.testing.assert_close(results[0], function(x))


@pytest.mark.parametrize(("number", "becomes"), [(1e5, "inf"), (-1e9, "inf"), (1e-8, "0")])
def test_a_number_that_float16_cannot_hold_is_no_quiet_matter(number, becomes):
    with npu_emu.use("910b"), npu_emu.record() as found:
        x = torch.tensor([0.25]).half().npu()
        for each in (0.1, number):
            x * each
    assert [(each.condition, each.weight) for each in found] == [("rounded_number", "quiet"), ("lost_number", "usual")]
    assert f"becomes {becomes} " in found[1].message


def test_inverting_a_loss_scale_changes_nothing():
    with npu_emu.use("910b"), npu_emu.record() as found:
        weight, scaler = torch.ones(2, device="npu", requires_grad=True), torch.amp.GradScaler("npu")
        scaler.scale(weight.sum()).backward()
        scaler.unscale_(torch.optim.SGD([weight]))
    assert weight.grad.tolist() == [1, 1] and not [each for each in found if each.kind == "numerics"]
