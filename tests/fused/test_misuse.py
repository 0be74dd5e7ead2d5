"""What holds for every operator, however it is called."""

import pytest
import torch
import torch_npu

import npu_emu
from fused.support.formulas import ones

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
    tensors = {name: ones(3, 2, 16) for name in ("query", "key", "value", "query_rope", "key_rope")}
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


def test_an_undocumented_chip_refuses_only_what_makes_no_sense():
    with npu_emu.use("ascend310b"):
        assert torch_npu.npu_gelu_mul(ones(8)).shape == (4,)
        with pytest.raises(RuntimeError, match="query must have 2 dimensions, but has 0"):
            torch_npu.npu_mrope(indices(1), ones(), ones(1, 64), ones(4, 64), 64)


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
