"""What the chip does not write holds garbage, which a program that masks it does not notice."""

import pytest
import torch
import torch_npu

import npu_emu
from fused.support.formulas import ones

ENDS = [2, 5]


def experts(x):
    ends = torch.tensor(ENDS).npu()
    return torch_npu.npu_grouped_matmul([x], [ones(2, x.shape[1], 16)], group_list=ends, split_item=2, group_type=0)[0]


def routed(**options):
    chosen = torch.tensor([[0], [3], [1]]).int().npu()
    return torch_npu.npu_moe_init_routing_v2(ones(3, 4), chosen, expert_num=4, active_expert_range=[0, 2], **options)


def packed_attention():
    x = ones(4, 1, 16)
    return torch_npu.npu_fusion_attention(x, x, x, 1, "TND", actual_seq_qlen=[3, 0], actual_seq_kvlen=[3, 0])[0]


@pytest.mark.parametrize(
    "unwritten",
    [
        lambda: experts(ones(8, 16))[5:],
        lambda: torch_npu.npu_clipped_swiglu(ones(3, 8), group_index=torch.tensor([2]).npu())[2:],
        lambda: routed()[0][2:],
        lambda: routed()[2],
        lambda: routed()[3],
        lambda: routed(quant_mode=1)[0][2:],
        lambda: routed(quant_mode=1)[3][2:],
        lambda: torch_npu.npu_moe_gating_top_k(ones(2, 8), 2)[2],
        lambda: torch_npu.npu_add_layer_norm(ones(2, 8), ones(2, 8), ones(8), ones(8))[3],
        lambda: packed_attention()[3:],
    ],
)
def test_an_unwritten_part_is_neither_zero_nor_plausible(unwritten):
    assert unwritten().cpu().unique().tolist() == [7]


@pytest.mark.parametrize("saturating", ["0", "1"])
def test_a_program_may_compute_on_and_then_mask(saturating, monkeypatch):
    monkeypatch.setenv("INF_NAN_MODE_FORCE_DISABLE", saturating)
    with npu_emu.use("910b"), npu_emu.record() as findings:
        y = experts(torch_npu.npu_swiglu(experts(ones(8, 16) / 16)))
        total = (y * (torch.arange(8) < 5).npu()[:, None]).float().sum().item()
    assert total == pytest.approx(5 * 16 * 8 * torch.tensor(1.0).sigmoid().item(), rel=2e-3)
    assert {each.kind for each in findings} <= {"unverified"}


def conditions(call):
    with npu_emu.record() as findings:
        call()
    return [each.condition for each in findings]


def test_a_query_that_sees_no_key_is_noted_unless_the_chip_corrects_it():
    x, hidden = ones(1, 1, 2, 16), torch.tensor([[True, True], [False, False]]).npu()
    for attend in (
        lambda **options: torch_npu.npu_fusion_attention(x, x, x, 1, "BNSD", atten_mask=hidden, **options),
        lambda **options: torch_npu.npu_fused_infer_attention_score(
            x, x, x, atten_mask=hidden, input_layout="BNSD", **options
        ),
    ):
        assert conditions(attend) == ["hidden_row"]
        assert conditions(lambda attend=attend: attend(inner_precise=2)) == []


def test_gradients_that_the_chip_may_not_write_are_noted():
    x = ones(4, 1, 16).requires_grad_()
    y = torch_npu.npu_fusion_attention(x, x, x, 1, "TND", actual_seq_qlen=[3, 0], actual_seq_kvlen=[3, 0])[0]
    assert conditions(y[:3].sum().backward) == ["padding"]
