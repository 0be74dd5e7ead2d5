"""vllm-ascend's LoRA products, and the functions of `fla_npu`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import npu_emu
from npu_emu.compat import linear_attention as fla

ADAPTERS = [1, 1, -1, 0, 0, -1]
HALF = {"rtol": 2e-3, "atol": 2e-3}


def ints(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="npu")


def longs(*values):
    return ints(*values, dtype=torch.int64)


@pytest.mark.parametrize("kind", ["bgmv", "sgmv"])
def test_lora_adds_each_tokens_own_adapter(kind):
    x, a, b, y = (torch.randn(shape).half() for shape in ((6, 32), (2, 1, 8, 32), (2, 1, 16, 8), (6, 48)))
    choice = [longs(*ADAPTERS)] if kind == "bgmv" else [longs(1, 0, -1, 0), longs(2, 0, 1, 2)]
    narrow, out = torch.full((6, 8), 3.0, device="npu"), y.npu()
    with npu_emu.record() as found:
        getattr(torch.ops._C_ascend, f"{kind}_shrink")(x.npu(), a.npu(), *choice, narrow, 0.5)
        getattr(torch.ops._C_ascend, f"{kind}_expand")(narrow, b.npu(), *choice, out, 16, 16)
    expected = y.double()
    for token, adapter in enumerate(ADAPTERS):
        if adapter >= 0:
            expected[token, 16:32] += 0.5 * b[adapter, 0].double() @ a[adapter, 0].double() @ x[token].double()
    assert_close(out.cpu().double(), expected, **HALF)
    assert (narrow[[2, 5]] == 3).all() and found == []


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"y": torch.zeros(2, 32)}, RuntimeError, "only support half and bf16"),
        ({"slice_offset": 24}, RuntimeError, "smaller than the second dimension of y"),
        ({"indices": torch.tensor([0])}, RuntimeError, "first dimension of x, y, indices"),
        ({"indices": torch.tensor([0, 2])}, npu_emu.NotEmulatedError, "adapter 2 is outside"),
        ({"indices": torch.tensor([0, 1]).int()}, npu_emu.NotEmulatedError, "dtype that it misreads"),
        ({"x": torch.zeros(2, 16)[:, :8]}, npu_emu.NotEmulatedError, "strided tensor"),
        ({"x": torch.zeros(2, 4)}, npu_emu.NotEmulatedError, "a rank but 8"),
    ],
)
def test_lora_refuses_what_the_extension_does_and_names_what_it_would_misread(change, error, words):
    given = {"x": torch.zeros(2, 8), "weight": torch.zeros(2, 16, 8).half(), "indices": torch.tensor([0, 1])}
    given |= {"y": torch.zeros(2, 32).half(), "slice_offset": 0, "slice_size": 16} | change
    for name in "x", "weight", "indices", "y":
        each = given[name]
        given[name] = torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="npu").copy_(each)
    with pytest.raises(error, match=words):
        torch.ops._C_ascend.bgmv_expand(**given)


def convolved(tokens, weight, bias=None):
    """From the start of a sequence."""
    padded = F.pad(tokens.double().T, (len(weight) - 1, 0))
    bias = None if bias is None else bias.double()
    return F.silu(F.conv1d(padded, weight.double().T[:, None], bias, groups=weight.shape[1])).T.half()


def test_a_convolution_resumes_from_its_state_and_passes_over_padding():
    x, weight, bias, states = (torch.randn(shape).half() for shape in ((7, 32), (4, 32), (32,), (4, 3, 32)))
    held = states.npu()
    with npu_emu.record() as found:
        out = fla.causal_conv1d_fn(
            *(x.npu(), weight.npu(), bias.npu(), held, ints(0, 2, 2, 6, 7), ints(2, 1, 3, 0)),
            has_initial_state=ints(1, 0, 0, 0, dtype=torch.bool),
            head_num=2,
        )
    resumed = torch.cat([states[2], x[:2]])
    expected = torch.cat([convolved(resumed, weight, bias)[3:], convolved(x[2:6], weight, bias)])
    assert_close(out.cpu()[:, :6], expected.view(6, 2, 16).transpose(0, 1), **HALF)
    assert_close(held.cpu(), torch.stack([states[0], states[1], resumed[-3:], x[3:6]]))
    assert {each.kind for each in found} == {"unverified"}


def test_a_speculative_step_goes_on_from_the_accepted_tokens():
    x, weight = torch.randn(6, 16).half(), torch.randn(4, 16).half()
    held = torch.zeros(2, 5, 16).half().npu()
    for drafts, accepted in (x[:3], 1), (x[3:], 2):
        out = torch.empty(3, 16).half().npu()
        fla.causal_conv1d_update(
            drafts.npu(), held, weight.npu(), None, "silu", ints(1), ints(accepted), ints(0, 3), out=out
        )
    assert_close(out.cpu(), convolved(x[[0, 1, 3, 4, 5]], weight)[2:], **HALF)


def test_another_form_of_the_convolution_is_a_gap():
    x = torch.zeros(1, 2, 16).half().npu()
    with pytest.raises(npu_emu.NotEmulatedError, match="unless x is a matrix"):
        fla.causal_conv1d_fn(x, x[0], None)
    with pytest.raises(npu_emu.NotEmulatedError, match="with metadata"):
        fla.causal_conv1d_fn(x[0], x[0], None, metadata=1)


def test_the_delta_rule_passes_over_its_first_tokens():
    q, k, v, beta = (torch.rand(shape).bfloat16() for shape in ((3, 1, 4), (3, 1, 4), (3, 1, 8), (3, 1)))
    g, states = -torch.rand(3, 1), torch.randn(3, 1, 8, 4)
    options = {"beta": beta.npu(), "g": g.npu(), "scale": 0.5, "ssm_state_indices": ints(0, 2, 1)}
    given = q.npu(), k.npu(), v.npu(), (held := states.npu())
    out = fla.recurrent_gated_delta_rule(*given, actual_seq_lengths=ints(1, 2), **options)
    state, expected = states[2, 0], states.clone()
    for token, slot in (1, 2), (2, 1):
        key, state = k[token, 0].float(), state * g[token].exp()
        expected[slot, 0] = state = state + beta[token].float() * torch.outer(v[token, 0] - state @ key, key)
        assert_close(out[token, 0].cpu(), (0.5 * state @ q[token, 0].float()).bfloat16())
    assert_close(held.cpu(), expected)
    with pytest.raises(npu_emu.NotEmulatedError, match="more than 8 tokens"):
        fla.recurrent_gated_delta_rule(*given, actual_seq_lengths=ints(0, 9), **options)
