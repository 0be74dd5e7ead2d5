"""What holds for every operator, however it is called."""

import pytest
import torch
import torch_npu

import npu_emu
from fused.support.formulas import ones
from support import kinds

ops = torch.ops.npu


def indices(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype).npu()


def paged(op):
    tensors = {"query": ones(1, 2, 1, 16), "key": ones(1, 2, 16, 16), "value": ones(1, 2, 16, 16)}
    tensors |= {"block_table": indices(1, 1), "atten_mask": indices(1, 16, dtype=torch.bool)}
    return op, tensors, {"num_heads": 2, "input_layout": "BNSD", "block_size": 16, "actual_seq_lengths": [4]}


def shared_prefix():
    names = "query", "key", "value", "key_shared_prefix", "value_shared_prefix"
    tensors = {name: ones(1, 2, 3, 16) for name in names}
    return ops.npu_fused_infer_attention_score, tensors, {"num_heads": 2, "input_layout": "BNSD"}


def rope_parts():
    tensors = {name: ones(3, 2, 16).bfloat16() for name in ("query", "key", "value", "query_rope", "key_rope")}
    tensors["atten_mask"] = ones(3, 3).triu(1).bool()
    options = {"head_num": 2, "input_layout": "TND", "actual_seq_qlen": [3], "actual_seq_kvlen": [3]}
    return ops.npu_fusion_attention_v2, tensors, options


def finalize_routing():
    tensors = {"expanded_permuted_rows": ones(4, 8), "skip1": ones(2, 8), "skip2": ones(2, 8), "bias": ones(3, 8)}
    tensors |= {"scales": ones(2, 2), "expanded_src_to_dst_row": indices(4), "export_for_source_row": indices(2, 2)}
    return ops.npu_moe_finalize_routing, tensors, {}


def swiglu_quant():
    def op(weight, weight_scale, **rest):
        return ops.npu_grouped_matmul_swiglu_quant_v2(weight=[weight], weight_scale=[weight_scale], **rest)

    tensors = {"x": ones(2, 32, dtype=torch.int8), "weight": ones(2, 32, 64, dtype=torch.int8)}
    tensors |= {"weight_scale": ones(2, 64).float(), "x_scale": ones(2).float(), "group_list": ones(2).long()}
    return op, tensors, {}


def gather_cache():
    tensors = {"key_cache": ones(2, 4, 2, 16), "value_cache": ones(2, 4, 2, 16), "block_tables": indices(2, 2)}
    tensors |= {"seq_lens": indices(2) + 1, "key": ones(2, 2, 16), "value": ones(2, 2, 16), "seq_offset": indices(2)}
    return ops.npu_gather_pa_kv_cache, tensors, {}


def norm_backward():
    tensors = {"dy": ones(2, 8), "input": ones(2, 8), "gamma": ones(8), "rstd": ones(2, 1).float()}
    return ops.npu_rms_norm_backward, tensors, {}


CALLS = {
    "incremental attention": lambda: paged(ops.npu_incre_flash_attention),
    "shared prefix": shared_prefix,
    "rope parts": rope_parts,
    "finalize routing": finalize_routing,
    "swiglu quant": swiglu_quant,
    "gather cache": gather_cache,
    "norm backward": norm_backward,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_scalar_in_place_of_any_tensor_gets_the_chips_error(name):
    op, tensors, options = CALLS[name]()
    op(**tensors, **options)
    for argument, tensor in tensors.items():
        with pytest.raises(RuntimeError, match=r"ERR0\d{4}"):
            op(**tensors | {argument: tensor.flatten()[0]}, **options)


def test_an_undocumented_chip_refuses_nothing_on_borrowed_evidence():
    with npu_emu.use("ascend310b"):
        assert torch_npu.npu_fast_gelu(ones(*[1] * 9)).dim() == 9
        with npu_emu.record() as findings, pytest.raises(npu_emu.NotEmulatedError):
            torch_npu.npu_scatter_nd_update(ones(3, 2), indices(1), ones(4, 4))
    assert "error" not in kinds(findings)
    assert any("indices must have 2 to 8 dimensions, but has 1" in each.message for each in findings)


def test_a_kernel_that_is_not_built_for_the_chip_is_refused():
    with npu_emu.use("ascend310b"), pytest.raises(RuntimeError, match="aclnnGeluMul .* not built for this chip"):
        torch_npu.npu_gelu_mul(ones(2, 8))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD")[0],
        lambda x: torch_npu.npu_rms_norm(x, x[0, 0, 0])[0],
        lambda x: ops.npu_gelu_backward(x, x),
    ],
)
def test_strides_change_no_bit(op):
    x = torch.randn(2, 2, 32, 5).npu().mT
    assert torch.equal(op(x), op(x.contiguous()))


def test_a_backward_operator_runs_in_inference_mode():
    def gradients():
        first, second = (torch.tensor([[1.0], [1], [size], [3]]).npu() for size in (2, 4))
        return ops.npu_giou_backward(ones(1, 1).float(), first, second, True)

    with torch.inference_mode():
        found = gradients()
    torch.testing.assert_close(found, gradients())


def paged_by_atb(block, length=4):
    cache, table = ones(2, 4, 1, 8), indices(1, 1) + block
    lengths = torch.tensor([length], dtype=torch.int32)
    torch_npu._npu_paged_attention(ones(1, 1, 8), cache, cache, 1, 1, 1.0, table, lengths, ones(1, 1, 8))


def cached(slot):
    tokens, caches = ones(2, 1, 2, 16), ones(2, 2, 4, 2, 16)
    torch_npu.npu_scatter_pa_kv_cache(*tokens, *caches, indices(1) + slot, cache_mode="Norm")


def rotated(position):
    torch_npu._npu_rotary_embedding(indices(1) + position, ones(1, 16), ones(1, 16), 16, ones(4, 16), True)


@pytest.mark.parametrize(
    ("call", "inside", "outside", "text"),
    [
        (paged_by_atb, 1, -1, "block_table holds -1, which is outside a cache of 2 blocks"),
        (lambda length: paged_by_atb(0, length), 4, 5, "context_lens holds 5, but a row of block_table covers 4"),
        (cached, 7, 8, "slot_mapping holds 8, which is outside a cache of 8 slots"),
        (rotated, 3, -1, "positions holds -1, which is outside a cos_sin_cache of 4 rows"),
    ],
)
def test_an_index_out_of_bounds_is_named(call, inside, outside, text):
    call(inside)
    with npu_emu.record() as findings, pytest.raises(npu_emu.NotEmulatedError, match=text):
        call(outside)
    assert "gap" in kinds(findings)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: torch_npu.npu_iou(ones(2, 4), None), "npu_iou needs a tensor for gtboxes, but got None"),
        (
            lambda: torch_npu.npu_dropout_with_add_softmax(ones(2), ones(2), 1, 2, -1),
            "prob=2.0, dim=-1: the dropout probability must be between 0 and 1",
        ),
        (lambda: torch_npu.npu_iou(ones(2, 4), ones(4)), r"from bboxes=float16\[2, 4\], gtboxes=float16\[4\], mode=0"),
    ],
)
def test_without_published_checks_the_error_shows_the_call(call, text):
    with pytest.raises(RuntimeError, match=text):
        call()
