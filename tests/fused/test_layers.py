"""The feed-forward layer, the loss over a split vocabulary, and BERT's Adam."""

import pytest
import torch
import torch_npu
from torch.nn import functional as F

from fused.support.formulas import assert_rounds_to, check_fakes, check_formula, on_npu, ones


def test_each_expert_serves_its_own_rows():
    def formula(x, first, second, _, expert_tokens, bias1):
        owners = torch.arange(3).repeat_interleave(torch.tensor(expert_tokens))
        hidden = torch.einsum("tk,tkn->tn", x, first[owners]) + bias1[owners]
        return torch.einsum("tk,tkn->tn", hidden[:, :3].relu() * hidden[:, 3:], second[owners])

    inputs = torch.randn(5, 4), torch.randn(3, 4, 6), torch.randn(3, 3, 4), "reglu"
    check_formula(torch_npu.npu_ffn, formula, *inputs, expert_tokens=[2, 0, 3], bias1=torch.randn(3, 6))
    check_fakes(torch_npu.npu_ffn, *inputs, expert_tokens_index=[2, 2, 5])


def test_quantised_feed_forward():
    weight, unit = ones(4, 4, dtype=torch.int8), ones(4, dtype=torch.float32)
    scales = {"deq_scale1": unit / 2, "scale": unit * 100, "offset": unit, "deq_scale2": unit / 4}
    assert torch_npu.npu_ffn(weight[:1], weight, weight, "relu", **scales).tolist() == [[127] * 4]
    scales = {f"antiquant_{name}{n}": ones(4) * 2 for name in ("scale", "offset") for n in (1, 2)}
    assert torch_npu.npu_ffn(ones(1, 4), weight, weight, "relu", **scales).tolist() == [[24 * 24] * 4]


@pytest.mark.parametrize("keep", [False, True])
def test_the_steps_of_the_sharded_loss_make_a_cross_entropy(keep):
    x, weight, target = torch.randn(9, 4, requires_grad=True), torch.randn(6, 4, requires_grad=True), torch.arange(9)
    wanted = F.cross_entropy(x @ weight.t(), target % 6, reduction="none")
    inputs = on_npu((x, weight))
    peak, total, predicted, mask, local, logits = torch_npu.npu_fused_linear_online_max_sum(
        *inputs, (target % 6 + 10).npu(), 10, 15, keep
    )
    loss, softmax = torch_npu.npu_fused_cross_entropy_loss_with_max_sum(
        peak, total, predicted, vocab_parallel_logits=logits
    )
    backward = torch_npu.npu_fused_linear_cross_entropy_loss_with_max_sum_backward
    found = loss, *backward(torch.ones_like(loss), *inputs, mask, local, 0, peak, total, softmax)
    for ours, theirs in zip(found, (wanted, *torch.autograd.grad(wanted.sum(), (x, weight))), strict=True):
        assert_rounds_to(ours, theirs)
    assert torch_npu.npu_fused_linear_online_max_sum(*inputs, target.npu(), 2, 7)[3].tolist() == [0b11, 255]


@pytest.mark.parametrize(("mode", "mean", "weight"), [(0, 1, 0.5 - 0.25), (1, 2, 0.5 - 2)])
def test_bert_adam(mode, mean, weight):
    state = tuple(torch.tensor([[1.0], [0], [0]]).npu())
    torch_npu.npu_bert_apply_adam(0.25, 0.5, 0.75, 0, state[0] * 4, 1, 2, 2, 2, mode, out=state)
    assert [each.item() for each in state] == [weight, mean, mean**2]
