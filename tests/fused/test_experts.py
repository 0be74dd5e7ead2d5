"""The mixture-of-experts operators, against loops over Python numbers."""

import math
from functools import partial

import pytest
import torch
import torch_npu
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_emu
from fused.support.fakes import check_fake, static_by_default
from npu_emu.ops.fused.experts import gating, routing

few = settings(max_examples=20)
sizes = st.integers(1, 6)
close = partial(torch.testing.assert_close, check_device=False, check_dtype=False, rtol=1e-4, atol=1e-5)


def choices(tokens, k, experts):
    return torch.randint(experts, (tokens, k), dtype=torch.int32)


def routes_in_order(chosen):
    flat = chosen.flatten().tolist()
    return sorted(range(len(flat)), key=flat.__getitem__)


@few
@given(sizes, sizes, sizes, st.integers(-1, 8))
def test_permute_groups_tokens_by_expert_and_unpermute_undoes_it(tokens, k, width, kept):
    x, chosen, probs = torch.randn(tokens, width), choices(tokens, k, 4), torch.rand(tokens, k)
    permuted, places = torch_npu.npu_moe_token_permute(x.npu(), chosen.npu(), kept)
    order = routes_in_order(chosen)
    survivors = order[: kept or None]
    assert permuted.tolist() == [x[route // k].tolist() for route in survivors]
    assert places.tolist() == [order.index(route) for route in range(tokens * k)]
    expected = torch.zeros(tokens, width, dtype=torch.float64)
    for route in survivors:
        expected[route // k] += x[route // k].double() * probs.flatten()[route]
    close(torch_npu.npu_moe_token_unpermute(permuted, places, probs.npu()), expected)


def test_gradients_flow_through_a_routed_layer():
    x, probs, chosen = torch.randn(5, 3), torch.rand(5, 2), choices(5, 2, 3)
    leaves = [each.npu().requires_grad_() for each in (x, probs)]
    permuted, places = torch_npu.npu_moe_token_permute(leaves[0], chosen.npu())
    torch_npu.npu_moe_token_unpermute(permuted.sin(), places, leaves[1]).square().sum().backward()
    exact = [each.double().requires_grad_() for each in (x, probs)]
    (exact[0].sin() * exact[1].sum(1, keepdim=True)).square().sum().backward()
    close([each.grad for each in leaves], [each.grad for each in exact])
    rows = torch.randn(10, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda a, b: routing.token_unpermute(a, places.cpu(), b, False, None), (rows, exact[1])
    )


@few
@given(sizes, st.integers(1, 3), st.sampled_from([0, 1]), st.sampled_from([0, 1, 2]), st.sampled_from([0, 1]))
def test_grouped_gating(tokens, k, by_top_two, norm, renorm):
    x, bias = torch.randn(tokens, 12), torch.randn(12)
    options = {"k_group": 2, "group_count": 4, "group_select_mode": by_top_two, "norm_type": norm, "renorm": renorm}
    weights, experts, _ = torch_npu.npu_moe_gating_top_k(
        x.npu(), k, bias=bias.npu(), routed_scaling_factor=2, **options
    )
    for row, got_weights, got_experts in zip(x.tolist(), weights.tolist(), experts.tolist(), strict=True):
        exps = [math.exp(each) for each in row]
        shares = [(e / sum(exps), e / (1 + e), math.log1p(e) ** 0.5)[norm] for e in exps]
        scores = [share + extra for share, extra in zip(shares, bias.tolist(), strict=True)]
        groups = sorted(range(4), key=lambda g, s=scores: -sum(sorted(s[3 * g : 3 * g + 3])[-1 - by_top_two :]))[:2]
        best = sorted((e for e in range(12) if e // 3 in groups), key=lambda e, s=scores: -s[e])[:k]
        total = sum(shares[e] for e in best) if norm or renorm else 1
        assert got_experts == best
        assert got_weights == pytest.approx([2 * shares[e] / total for e in best], rel=1e-4)


def test_gating_by_hash_and_its_gradient():
    x, ids, table = torch.randn(3, 8), torch.tensor([2, 0, 2]), torch.tensor([[1, 5], [0, 0], [7, 3]])
    leaf, exact = x.npu().requires_grad_(), x.double().requires_grad_()
    weights, experts, _ = torch_npu.npu_moe_gating_top_k(leaf, 2, input_ids=ids.npu(), tid2eid=table.npu())
    assert experts.tolist() == [[7, 3], [1, 5], [7, 3]]
    weights.log().sum().backward()
    (exact - exact.logsumexp(1, keepdim=True)).gather(1, table[ids]).sum().backward()
    close(leaf.grad, exact.grad)
    assert gating.gating_top_k_softmax(torch.zeros(1, 4), None, 2)[1].tolist() == [[0, 1]]  # ties


@few
@given(st.lists(sizes, min_size=1, max_size=2), st.integers(0, 5))
def test_softmax_gating(leading, k):
    x, finished = torch.randn(*leading, 5), torch.rand(leading) < 0.3
    exps = x.double().exp()
    best = (exps / exps.sum(-1, keepdim=True)).topk(k)
    weights, experts, rows = torch_npu.npu_moe_gating_top_k_softmax(x.npu(), finished.npu(), k)
    close(weights, best.values)
    close(experts, torch.where(finished[..., None], 5, best.indices))
    count = math.prod(leading)
    assert rows.view(count, k).tolist() == [[column * count + row for column in range(k)] for row in range(count)]
    renormed = torch_npu.npu_moe_gating_top_k_softmax_v2(x.npu(), k=k, renorm=1)[0]
    close(renormed, best.values / best.values.sum(-1, keepdim=True))


@few
@given(sizes, sizes, st.integers(0, 2), st.integers(3, 5), st.sampled_from([0, 1, 2]))
def test_routing_to_a_range_of_experts(tokens, k, first, end, kind):
    x, chosen = torch.randn(tokens, 4), choices(tokens, k, 5)
    flat = chosen.flatten().tolist()
    order = [route for route in routes_in_order(chosen) if first <= flat[route] < end]
    counts = [flat.count(expert) for expert in range(first, end)]
    pairs = [[first + at, count] for at, count in enumerate(counts) if count]
    summaries = [sum(counts[: at + 1]) for at in range(len(counts))], counts, pairs + [[0, 0]] * (5 - len(pairs))
    options = {"expert_num": 5, "active_expert_range": [first, end], "expert_tokens_num_flag": True}
    route = partial(torch_npu.npu_moe_init_routing_v2, x.npu(), chosen.npu(), expert_tokens_num_type=kind, **options)
    rows, places, summary, _ = route()
    assert rows[: len(order)].tolist() == [x[each // k].tolist() for each in order]
    assert places.tolist() == [order.index(each) if each in order else -1 for each in range(tokens * k)]
    assert summary.tolist() == summaries[kind]
    experts = chosen.flatten().tolist()
    others = sorted(set(range(tokens * k)) - set(order), key=lambda at: (experts[at] if experts[at] >= end else 5, at))
    assert route(row_idx_type=1)[1].tolist() == order + others
    close(
        torch_npu.npu_moe_compute_expert_tokens(chosen.flatten().sort().values.npu(), 5)[-1], torch.tensor(tokens * k)
    )


@few
@given(sizes, sizes, st.sampled_from([0, 1, 2, 3]))
def test_routing_and_finalizing_give_each_token_its_experts_sum(tokens, k, mode):
    experts = max(k, 4)
    x, chosen, scales = torch.randn(tokens, 3), choices(tokens, k, experts), torch.rand(tokens, k)
    bias, capacity = torch.randn(experts, 3), (tokens + 1) // 2 if mode % 2 else tokens * k
    rows, places, *_ = torch_npu.npu_moe_init_routing_v2(
        x.npu(), chosen.npu(), expert_num=experts, drop_pad_mode=mode % 2, expert_capacity=capacity
    )
    places = places if mode >= 2 else places.view(tokens, k).T.flatten()
    got = torch_npu.npu_moe_finalize_routing(
        rows * 2, x.npu(), None, bias.npu(), scales.npu(), places, chosen.npu(), mode
    )
    expected, served = x.double(), [0] * experts
    for route, expert in enumerate(chosen.flatten().tolist()):
        served[expert] += 1
        expected[route // k] += scales.flatten()[route] * (
            2 * x[route // k] * (served[expert] <= capacity) + bias[expert]
        )
    close(got, expected)


@pytest.mark.parametrize(
    ("mode", "block", "error"), [(1, 200, 0.005), (2, 32, 0.13), (17, 32, 0.07), (5, 128, 0.07), (11, 128, 0.13)]
)
@static_by_default
def test_quantised_routing_can_be_undone(mode, block, error, check):
    x = torch.randn(3, 200).bfloat16()
    with npu_emu.use("950"):
        arguments = x.npu(), torch.tensor([[2], [0], [1]], dtype=torch.int32).npu()
        rows, _, _, scales = torch_npu.npu_moe_init_routing_v2(*arguments, expert_num=3, quant_mode=mode)
        check(torch_npu.npu_moe_init_routing_v2, *arguments, expert_num=3, quant_mode=mode)
    restored = rows.cpu().double() * scales.cpu().double().view(3, -1).repeat_interleave(block, 1)[:, :200]
    assert (restored - x[[1, 2, 0]]).abs().max() <= error * x.abs().max()


def test_four_bit_routing_packs_two_values_into_a_byte():
    with npu_emu.use("950"):
        x, chosen = torch.tensor([[14.0, -2, 0, -14]]).npu(), torch.zeros(1, 1, dtype=torch.int32).npu()
        rows, _, _, scales = torch_npu.npu_moe_init_routing_v2(x, chosen, expert_num=1, quant_mode=13)
        assert (rows.tolist(), scales.tolist()) == ([[0xF7, 0x90]], [2])
        rows, _, _, scales = torch_npu.npu_moe_init_routing_v2(x.half(), chosen, expert_num=1, quant_mode=9)
        assert (rows.tolist(), scales.tolist()) == ([[0xA7, 0xF0]], [[[128, 0]]])  # 6, -1, 0 and -6, times 2
        with pytest.raises(npu_emu.NotEmulatedError, match="`scale` with `quant_mode=6`"):
            torch_npu.npu_moe_init_routing_v2(x, chosen, scale=x[0], expert_num=1, quant_mode=6)


def test_fake_kernels():
    x, chosen, probs = torch.randn(5, 8).npu(), choices(5, 2, 4).npu(), torch.rand(5, 2).npu()
    rows, places = torch_npu.npu_moe_token_permute(x, chosen)
    check_fake(torch_npu.npu_moe_token_permute, x, chosen)
    check_fake(torch_npu.npu_moe_token_unpermute, rows, places, probs)
    check_fake(torch_npu.npu_moe_gating_top_k, x, 2, group_count=2)
    check_fake(torch_npu.npu_moe_gating_top_k_softmax, x, None, 2)
    check_fake(torch_npu.npu_moe_gating_top_k_softmax_v2, x, k=2)
    check_fake(torch_npu.npu_moe_finalize_routing, rows, x, None, None, probs, places, chosen)
    check_fake(torch_npu.npu_moe_init_routing_v2, x, chosen, expert_num=4, expert_tokens_num_type=2)
    check_fake(torch_npu.npu_moe_compute_expert_tokens, places, 4)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x, i: torch_npu.npu_moe_token_permute(x[None], i), "tokens should be 2 dimensional, but got 3"),
        (lambda x, i: torch_npu.npu_moe_token_permute(x, i, None, True), "paddedMode"),
        (
            lambda x, i: torch_npu.npu_moe_token_unpermute(x, i[:, 0].long()),
            "sortedIndices not implemented for DT_INT64",
        ),
        (lambda x, i: torch_npu.npu_moe_init_routing_v2(x, i.long(), expert_num=4), "expertIdx not implemented"),
        (lambda x, i: torch_npu.npu_moe_init_routing_v2(x, i, expert_num=4, quant_mode=3), "quant_mode should be"),
        (lambda x, i: torch_npu.npu_moe_gating_top_k(x, 5, group_count=2), "k should be from 1 to 4"),
        (lambda x, i: torch_npu.npu_moe_gating_top_k(x, 1, bias=x[0].half()), "dtype of x and bias"),
        (lambda x, i: torch_npu.npu_moe_gating_top_k_softmax(i), "a tensor with dtype: Int\n"),
        (lambda x, i: torch_npu.npu_moe_finalize_routing(x, None, x, None, None, i[:, 0], None), "x2 cannot"),
    ],
)
def test_refusals(call, text):
    with npu_emu.use("910b"), pytest.raises(RuntimeError, match=text):
        call(torch.randn(5, 8).npu(), choices(5, 2, 4).npu())
