"""One valid call of each fused operator and rule kernel. An `out=` overload takes that of its functional one."""

import math

import torch
import torch_npu

_source = torch.Generator().manual_seed(0)


class Host(list):
    """int32 values that stay on the CPU."""


class Call:
    def __init__(self, *arguments, **keywords):
        self.arguments, self.keywords = arguments, keywords


def f(*shape, dtype=torch.float32):
    """Values from 0.5 to 1.5, evenly spaced so that no small step reorders them."""
    count = math.prod(shape)
    return (torch.randperm(count, generator=_source) / count + 0.5).view(shape).to(dtype)


def h(*shape):
    return f(*shape, dtype=torch.float16)


def bf(*shape):
    return f(*shape, dtype=torch.bfloat16)


def f8(*shape):
    return f(*shape, dtype=torch.float8_e4m3fn)


def i8(*shape):
    return torch.randint(-8, 8, shape, generator=_source, dtype=torch.int8)


def u8(*shape):
    return torch.randint(120, 130, shape, generator=_source, dtype=torch.uint8)


def i32(*values):
    return torch.tensor(values, dtype=torch.int32)


def i64(*values):
    return torch.tensor(values)


def zeros(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype)


def each(count, make, *shape):
    return [make(*shape) for _ in range(count)]


X = f(2, 3, 4)
BOXES = torch.tensor([[0.0, 0.2, 2, 3], [1.1, 0.7, 3.3, 2.2]])
CENTRED = BOXES.T.contiguous(), BOXES.T.contiguous() + torch.tensor([[0.3], [0.2], [0.1], [0.9]])
TURNED = torch.tensor([[[5.0, 5, 2, 3, 20]]])
MOMENTS = 0.0, 0.5, 0.0, 0.0, 0.5, 0.25, 1.0, 2.0
ROIS = torch.tensor([[0.0, 1, 1, 5, 4]])
CONV2D, CONV3D = ([1, 1], [0, 0], [1, 1], 1), ([1] * 3, [0] * 3, [1] * 3, 1)
TRANSPOSED2D, TRANSPOSED3D = ([0, 0], [0, 0], [1, 1], [1, 1], 1), ([0] * 3, [0] * 3, [1] * 3, [1] * 3, 1)
IMAGE, FILTER, FILTERED = f(1, 2, 3, 3), f(2, 2, 2, 2), f(1, 2, 2, 2)
VOLUME, FILTER3D, FILTERED3D = f(1, 2, 2, 2, 2), f(2, 2, 2, 2, 2), f(1, 2, 1, 1, 1)
ALL = [True] * 3
QKV, HALF_QKV = each(3, f, 1, 2, 3, 8), [h(2, 2, 1, 16), h(2, 2, 5, 16), h(2, 2, 5, 16)]
SAVED = {"softmax_max": f(1, 2, 3, 8), "softmax_sum": f(1, 2, 3, 8), "attention_in": f(1, 2, 3, 8)}
V1, V2 = {"num_heads": 2, "input_layout": "BNSD"}, {"num_query_heads": 2, "input_layout": "BNSD"}
CACHES, PAGED = each(2, h, 2, 4, 1, 16), (i32([1]), Host([3]))
TOKENS = each(3, h, 4, 1, 16)
STATE = each(3, f, 5)
POOL2D, POOL3D = ([2, 2], [2, 2], [0, 0], [1, 1], False), ([2] * 3, [2] * 3, [0] * 3, [1] * 3, False)
SCALED = f8(16, 32), f8(16, 32).T
DELTA = bf(2, 1, 4) / 4, bf(2, 1, 4) / 4, bf(2, 2, 4)
GATES = {"beta": bf(2, 2) / 2, "g": -f(2, 2), "scale": 0.5, "actual_seq_lengths": i32(2)}

_FUSED = {
    # Activations and norms
    "npu_fast_gelu fast_gelu npu_gelu npu_silu npu_silu_ npu_mish npu_swiglu npu_geglu npu_gelu_mul": Call(f(2, 8)),
    "npu_fast_gelu_backward npu_gelu_backward": Call(f(2, 8), f(2, 8)),
    "npu_swiglu_backward": Call(f(2, 4), f(2, 8)),
    "npu_geglu_grad": Call(f(2, 4), f(2, 8), f(2, 4)),
    "npu_clipped_swiglu": Call(f(3, 8), group_index=i64(2)),
    "npu_rms_norm npu_gemma_rms_norm": Call(f(2, 8), f(8)),
    "npu_rms_norm_backward": Call(f(2, 8), f(2, 8), f(8), f(2, 1)),
    "npu_add_rms_norm npu_add_rms_norm_v2 npu_add_rms_norm_v2_functional": Call(f(2, 8), f(2, 8), f(8)),
    "npu_add_rms_norm_cast": Call(h(2, 8), h(2, 8), h(8)),
    "npu_add_rms_norm_dynamic_quant npu_add_rms_norm_dynamic_mx_quant": Call(h(2, 8), h(2, 8), h(8)),
    "npu_add_rms_norm_quant": Call(h(2, 8), h(2, 8), h(8), f(8) / 8, None),
    "npu_rms_norm_dynamic_mx_quant": Call(h(2, 8), h(8), dst_type=24),
    "npu_swiglu_mx_quant": Call(h(3, 8), group_index=i64(2), dst_type=24),
    "npu_layer_norm_eval": Call(X, [4], f(4), f(4)),
    "npu_add_layer_norm": Call(*each(2, f, 2, 8), f(8), f(8), 1e-5, True),
    "npu_deep_norm": Call(*each(2, f, 2, 8), f(8), f(8)),
    "npu_add_layer_norm_backward": Call(*each(3, f, 2, 4), f(2, 1), f(2, 1), f(4), None),
    "npu_deep_norm_backward": Call(*each(3, f, 2, 4), f(4), f(2, 1), f(2, 1)),
    "npu_group_norm_silu": Call(f(2, 4, 3), f(4), f(4), 2),
    "npu_group_norm_swish": Call(f(2, 4, 3), 2, f(4), f(4)),
    "batch_norm_reduce": Call(X, 0.0),
    "batch_norm_gather_stats_update": Call(X, f(2, 3), f(2, 3) + 2, f(3), f(3), 0.25, 0.0, i64(4, 4)),
    "npu_renorm_backward": Call(f(2, 3, 4), X, 2, 0, 1),
    # Attention
    "npu_fusion_attention npu_fusion_attention_v2": Call(*QKV, 2, "BNSD"),
    "npu_fusion_attention_v3": Call(*QKV, 2, "BNSD", keep_prob=0.75),
    "npu_fusion_attention_grad npu_fusion_attention_grad_v2 npu_fusion_attention_grad_v3": Call(
        *QKV, f(1, 2, 3, 8), 2, "BNSD", **SAVED
    ),
    "npu_fused_infer_attention_score _npu_fused_infer_attention_score_get_max_workspace": Call(*HALF_QKV, **V1),
    "npu_fused_infer_attention_score_v2 _npu_fused_infer_attention_score_v2_get_max_workspace": Call(*HALF_QKV, **V2),
    "npu_fused_infer_attention_score.out": Call(*HALF_QKV, **V1, out=[h(2, 2, 1, 16), f(1)]),
    "npu_fused_infer_attention_score_v2.out": Call(*HALF_QKV, **V2, out=[h(2, 2, 1, 16), f(1)]),
    "_npu_fused_infer_attention_score_infer_output": Call(*HALF_QKV[::2], **V1),
    "_npu_fused_infer_attention_score_v2_infer_output": Call(*HALF_QKV[::2], **V2),
    "npu_prompt_flash_attention": Call(*each(3, h, 1, 2, 2, 16), **V1),
    "npu_incre_flash_attention": Call(*HALF_QKV, **V1),
    "_npu_paged_attention _npu_paged_attention_get_workspace": Call(
        h(1, 1, 16), *CACHES, 1, 1, 1.0, *PAGED, h(1, 1, 16)
    ),
    "_npu_paged_attention_mla": Call(h(1, 1, 16), CACHES[0], 1, 1, 1.0, *PAGED, 8, h(1, 1, 8)),
    "_npu_paged_attention_splitfuse": Call(h(2, 1, 16), *CACHES, *PAGED, h(2, 3), Host([2]), 1, 1, 1.0, h(2, 1, 16)),
    "_npu_flash_attention": Call(*TOKENS, h(4, 4), Host([1, 3]), 0.5, 1, 1, h(4, 1, 16)),
    "_npu_flash_attention_unpad": Call(*TOKENS, Host([1, 3]), 0.5, 1, 1, h(4, 1, 16)),
    "npu_attention_update": Call(each(2, f, 3), each(2, f, 3, 8), 1),
    "npu_lightning_indexer": Call(
        h(1, 1, 8, 128), h(1, 1, 1, 128) - 0.875, h(1, 1, 8), sparse_mode=0, sparse_count=1, return_value=True
    ),
    "npu_quant_lightning_indexer": Call(
        i8(1, 2, 8, 128), i8(1, 3, 1, 128), h(1, 2, 8), h(1, 2, 8), h(1, 3, 1), 0, 0, sparse_count=3
    ),
    "npu_sparse_flash_attention": Call(
        *(h(1, 1, 1, 512), *each(2, h, 1, 3, 1, 512), i32([[[2, 0]]]), 0.05),
        query_rope=h(1, 1, 1, 64),
        key_rope=h(1, 3, 1, 64),
        attention_mode=2,
    ),
    "npu_kv_quant_sparse_flash_attention": Call(
        h(1, 1, 1, 576), *[i8(1, 3, 1, 656) + 48] * 2, i32([[[2, 0]]]), 0.05, 2, 2, attention_mode=2
    ),
    "npu_chunk_gated_delta_rule": Call(*DELTA, initial_state=bf(1, 2, 4, 4), **GATES),
    "npu_recurrent_gated_delta_rule npu_recurrent_gated_delta_rule_functional": Call(
        *DELTA, bf(3, 2, 4, 4), ssm_state_indices=i32(2, 0), **GATES
    ),
    "npu_mhc_pre": Call(h(1, 4, 16), f(24, 64) / 64, f(3), f(24), out_flag=1),
    "npu_mhc_post": Call(h(1, 4, 16), f(1, 4, 4), h(1, 16), f(1, 4)),
    # Positions and caches
    "npu_rotary_mul": Call(f(1, 2, 2, 8), f(1, 2, 1, 8), f(1, 2, 1, 8)),
    "npu_rotary_mul_backward": Call(*each(2, f, 1, 2, 2, 8), *each(2, f, 1, 2, 1, 8)),
    "npu_interleave_rope": Call(*each(3, h, 1, 1, 1, 64)),
    "npu_apply_rotary_pos_emb": Call(*each(4, h, 1, 2, 1, 128)),
    "npu_mrope": Call(i64(2, 0), h(2, 64), h(2, 64), h(3, 64), 64),
    "_npu_rotary_embedding": Call(i32(2, 0), h(2, 16), h(2, 16), 16, h(4, 16), True),
    "npu_scatter_pa_kv_cache npu_scatter_pa_kv_cache_functional": Call(
        *TOKENS[:2], *CACHES, i32(1, 6, 0, 3), cache_mode="Norm"
    ),
    "npu_scatter_pa_cache.value": Call(TOKENS[0], i32(1, 6, 0, 3), key_cache=CACHES[0]),
    "npu_gather_pa_kv_cache npu_gather_pa_kv_cache_functional": Call(*CACHES, i32([1]), i32(4), *TOKENS[:2]),
    "_npu_reshape_and_cache": Call(*TOKENS[:2], *CACHES, i32(1, 6, 0, 3)),
    "_npu_reshape_and_cache_siso": Call(TOKENS[0], CACHES[0], i32(1, 6, 0, 3)),
    "npu_scatter_nd_update npu_scatter_nd_update_": Call(f(3, 2), i64([2], [0]), f(2, 2)),
    "scatter_update scatter_update_": Call(h(3, 6), i64(3, 3, 1), h(3, 3), 1),
    "npu_kv_rmsnorm_rope_cache": Call(
        *(h(1, 1, 1, 576), h(512), h(1, 1, 1, 64), h(1, 1, 1, 64), i64(1), h(1, 2, 1, 64), h(1, 2, 1, 512)),
        cache_mode="PA",
        is_output_kv=True,
    ),
    # Experts
    "npu_moe_gating_top_k": Call(f(2, 8), 2),
    "npu_moe_gating_top_k_softmax": Call(f(2, 8), None, 2),
    "npu_moe_gating_top_k_softmax_v2": Call(f(2, 8), k=2),
    "npu_moe_token_permute": Call(f(2, 4), i32([1, 0], [0, 2])),
    "npu_moe_token_unpermute": Call(f(4, 3), i32(2, 0, 1, 3), f(2, 2)),
    "npu_moe_finalize_routing": Call(f(4, 3), f(2, 3), None, f(3, 3), f(2, 2), i32(2, 0, 1, 3), i32([1, 0], [0, 2])),
    "npu_moe_compute_expert_tokens": Call(i32(0, 0, 2), 3),
    "npu_moe_init_routing_v2": Call(
        f(3, 4), i32([2], [3], [0]), expert_num=4, expert_tokens_num_flag=True, active_expert_range=[0, 3]
    ),
    "npu_ffn": Call(h(2, 4), h(4, 8), h(8, 4), "relu", inner_precise=1),
    "npu_grouped_matmul": Call([h(4, 2)], [h(2, 2, 3)], group_list=i64(1, 3), split_item=3, group_type=0),
    "npu_grouped_matmul.List": Call([h(4, 2)], [h(2, 3), h(2, 3)], group_list=[1, 4], split_item=1),
    "npu_grouped_dynamic_mx_quant": Call(bf(8, 4), i32(3, 8), dst_type=24),
    "npu_grouped_matmul_swiglu_quant_v2": Call(i8(4, 32), [i8(2, 32, 64)], [f(2, 64)], f(4), i64(1, 4)),
    # Quantisation and products
    "npu_dynamic_quant npu_dynamic_quant_asymmetric npu_dynamic_block_quant": Call(h(2, 8)),
    "npu_dynamic_mx_quant": Call(bf(1, 32), dst_type=24),
    "npu_anti_mx_quant": Call(f8(1, 64), u8(1, 1, 2)),
    "npu_kronecker_quant": Call(h(1, 2, 8), h(2, 2), h(8, 8)),
    "npu_quantize": Call(X, f(4) / 8, None, 13, 2),
    "npu_anti_quant": Call(i8(2, 8), f(8)),
    "npu_trans_quant_param": Call(f(4)),
    "npu_convert_weight_to_int4pack": Call(i8(2, 16).int()),
    "_npu_narrow_cast": Call(bf(4), torch_npu.hifloat8, None),
    "_npu_quantize_per_tensor": Call(h(3), h(1) / 8, i8(1), i8(3)),
    "npu_quant_matmul": Call(i8(2, 8), i8(8, 4), f(4), pertoken_scale=f(2), output_dtype=5),
    "npu_weight_quant_batchmatmul": Call(h(3, 8), i8(8, 4), h(4)),
    "npu_transpose_batchmatmul": Call(h(2, 3, 128), h(2, 128, 128)),
    "npu_transpose_quant_batchmatmul": Call(
        f8(3, 2, 128), f8(2, 128, 5), 15, x1_scale=u8(3, 2, 2, 2), x2_scale=u8(2, 2, 5, 2), group_sizes=[0, 0, 32]
    ),
    "_npu_matmul_add_fp32": Call(h(4, 2), h(4, 3), f(2, 3)),
    "npu_linear": Call(f(3, 4), f(5, 4), f(5)),
    "npu_linear_backward": Call(f(3, 5), f(3, 4), f(5, 4)),
    "npu_bmmV2": Call(X, f(2, 4, 2), []),
    "npu_convolution npu_conv2d": Call(IMAGE, FILTER, f(2), *CONV2D),
    "npu_conv3d": Call(VOLUME, FILTER3D, None, *CONV3D),
    "npu_convolution_backward npu_conv2d_backward": Call(IMAGE, FILTERED, FILTER, *CONV2D, ALL),
    "npu_conv3d_backward": Call(VOLUME, FILTERED3D, FILTER3D, *CONV3D, ALL),
    "npu_convolution_transpose npu_conv_transpose2d": Call(FILTERED, FILTER, f(2), *TRANSPOSED2D),
    "npu_convolution_transpose_backward npu_conv_transpose2d_backward": Call(
        FILTERED, IMAGE, FILTER, *TRANSPOSED2D, ALL
    ),
    "npu_conv_transpose3d_backward": Call(FILTERED3D, VOLUME, FILTER3D, *TRANSPOSED3D, ALL),
    # Softmaxes, losses and optimisers
    "npu_scaled_masked_softmax": Call(f(1, 1, 32, 32), f(1, 1, 32, 32) > 1.3, 0.7),
    "npu_scaled_masked_softmax_backward": Call(*each(2, f, 1, 1, 32, 32), f(1, 1, 32, 32) > 1.3, 0.7, False),
    "npu_cross_entropy_loss": Call(f(3, 8), i64(1, 6, 6)),
    "npu_cross_entropy_loss_backward": Call(f(1), -f(3, 5), i64(1, 0, 3)),
    "npu_softmax_cross_entropy_with_logits": Call(f(3, 4), f(3, 4).softmax(1)),
    "npu_softmax_cross_entropy_with_logits_backward": Call(f(3), f(3, 4), f(3, 4)),
    "npu_top_k_top_p": Call(f(2, 8), f(2) / 2, i32(3, 6)),
    "npu_fused_linear_online_max_sum": Call(h(3, 4), h(6, 4), i64(1, 9, 2), 0, 5),
    "npu_fused_cross_entropy_loss_with_max_sum": Call(*each(3, f, 3)),
    "npu_fused_linear_cross_entropy_loss_with_max_sum_backward": Call(
        f(3), h(3, 4), h(6, 4), u8(1), i64(1, 0, 2), 0.0, f(3), f(3)
    ),
    "npu_apply_adam_w.out": Call(1.0, 1.0, 0.1, 0.2, 0.9, 0.5, 1e-3, f(5), None, False, False, out=STATE),
    "npu_apply_adam.out": Call(0.9, 0.5, 0.1, 0.9, 0.5, 0.0, f(5), False, False, out=STATE),
    "npu_bert_apply_adam.out": Call(0.25, 0.5, 0.75, 0.0, f(5), 1.0, 2.0, 2.0, out=STATE),
    # Dropout
    "_npu_dropout _dropout_with_byte_mask": Call(X, 0.25),
    "dropout_with_byte_mask": Call(X, 0.25, True),
    "npu_dropout_do_mask npu_dropout_backward": Call(X, u8(16), 0.25),
    "_dropout_with_byte_mask_backward": Call(X, (X > 1).byte(), 0.25),
    "npu_dropout_with_add_softmax": Call(X, f(2, 3, 4), 3, 0.25, -1),
    "npu_dropout_with_add_softmax_backward": Call(X, (f(128) > 1).byte(), f(2, 3, 4), 3, 0.25, -1),
    "_npu_dropout_gen_mask.Tensor": Call(f(1), [24], 0.5, 1, 0),
    # Movement and casts
    "npu_transpose": Call(X, [2, 0, 1]),
    "npu_reshape": Call(X, [4, 6]),
    "npu_broadcast": Call(X, [2, 2, 3, 4]),
    "npu_slice": Call(X, [1, 0, 1], [1, 2, 3]),
    "npu_pad": Call(X, [1, 0, 0, 2]),
    "npu_indexing": Call(X, [0, 1, 0], [2, 3, 4], [1, 1, 3]),
    "npu_confusion_transpose": Call(X, [1, 0, 2], [3, 8], True),
    "npu_sort_v2 npu_max.dim npu_min.dim": Call(X, 1),
    "npu_scatter": Call(f(3, 2), i32(1, 2), f(2), 0),
    "npu_gather_sparse_index": Call(f(3, 4), i64([2, 0], [2, 1])),
    "npu_one_hot": Call(i64(2, 0), -1, 3),
    "npu_masked_fill_range": Call(X, i32([0, 1]), i32([1, 4]), f(1), 2),
    "npu_sign_bits_pack": Call(f(16) - 0.8, 2),
    "npu_sign_bits_unpack": Call(u8(2), 2, torch.float32),
    "npu_dtype_cast _npu_dtype_cast npu_dtype_cast_backward _npu_dtype_cast_backward": Call(X, torch.float16),
    "npu_dtype_cast_": Call(h(2, 3, 4), X),
    "npu_format_cast _npu_format_cast npu_format_cast_.acl_format": Call(X, 2),
    "_npu_format_cast.aclnn": Call(X, 2, 6),
    "_npu_format_cast.input_dtype": Call(X, 2, 6, 6),
    "npu_format_cast.Tensor npu_format_cast_": Call(X, f(2, 3, 4)),
    # Boxes
    "npu_iou npu_ptiou": Call(BOXES, BOXES + 0.3),
    "npu_giou npu_diou npu_ciou _npu_ciou": Call(*CENTRED, True, False),
    "npu_giou_backward npu_diou_backward": Call(f(2, 1), *CENTRED, True),
    "npu_ciou_backward": Call(f(1, 2), *CENTRED, None, True, False, 0),
    "npu_bounding_box_encode": Call(BOXES, BOXES + 0.3, *MOMENTS),
    "npu_bounding_box_decode": Call(BOXES, f(2, 4), *MOMENTS, [30, 20], 0.01),
    "npu_anchor_response_flags": Call(BOXES, [2, 2], [2, 2], 2),
    "npu_roi_align": Call(f(1, 2, 4, 4), ROIS, 0.5, 2, 2, 1, 0),
    "npu_roi_alignbk": Call(f(1, 2, 2, 2), ROIS, [1, 2, 4, 4], 2, 2, 0.5, 1),
    "npu_nms_with_mask": Call(torch.cat([BOXES, f(2, 1)], 1), 0.5),
    "npu_nms_v4": Call(BOXES, f(2), 3, f(), f() / 4),
    "npu_rotated_box_encode npu_rotated_box_decode": Call(TURNED.mT.contiguous(), f(1, 5, 1), f(5)),
    "npu_rotated_overlaps npu_rotated_iou": Call(TURNED, TURNED + 0.5),
}

_ATEN = {
    "scaled_dot_product_attention": [
        Call(*QKV),
        Call(*QKV, f(3, 3) > 0.7),
        Call(*QKV[:2], f(1, 2, 3, 4), is_causal=True),
        Call(*QKV, dropout_p=0.25),
        Call(*QKV, f(3, 3)),
    ],
    "_conv_depthwise2d": Call(IMAGE, f(2, 1, 2, 2), [2, 2], f(2), *CONV2D[:3]),
    "_nnpack_spatial_convolution": Call(IMAGE, FILTER, f(2), [0, 0]),
    "convolution_overrideable": Call(IMAGE, FILTER, f(2), *CONV2D[:3], False, [0, 0], 1),
    "convolution_backward_overrideable": Call(FILTERED, IMAGE, FILTER, *CONV2D[:3], False, [0, 0], 1, ALL),
    "_copy_from_and_resize isclose gelu_backward": Call(X, f(2, 3, 4)),
    "_lazy_clone gelu sort": Call(X),
    "grid_sampler_2d_backward": Call(f(1, 1, 1, 2), f(1, 1, 3, 3), f(1, 1, 2, 2) - 0.9, 0, 0, False, [True, True]),
    "grid_sampler_3d_backward": Call(
        f(1, 1, 1, 1, 2), f(1, 1, 3, 3, 3), f(1, 1, 1, 2, 3) - 0.9, 0, 0, False, [True, True]
    ),
    "sort.stable": Call(X, stable=True),
    "_masked_scale": Call(X, (X > 1).byte(), 2.0),
    "renorm renorm_": Call(X, 2, 0, 1),
    "_ctc_loss": Call(f(4, 1, 3).log_softmax(-1), i64([1, 2]), [4], [2]),
    "_embedding_bag _embedding_bag_forward_only": Call(f(4, 3), i64(1, 2, 0), i64(0, 2)),
    "gru.input": Call(f(3, 2, 4), f(1, 2, 2), [f(6, 4), f(6, 2), f(6), f(6)], True, 1, 0.0, True, False, False),
    "lstm.input": Call(
        f(3, 2, 4), [f(1, 2, 2), f(1, 2, 2)], [f(8, 4), f(8, 2), f(8), f(8)], True, 1, 0.0, True, False, False
    ),
    "_thnn_fused_gru_cell": Call(f(2, 6), f(2, 6), f(2, 2)),
    "_thnn_fused_lstm_cell": Call(f(2, 8), f(2, 8), f(2, 2), f(8), f(8)),
    "_thnn_fused_lstm_cell_backward_impl": Call(*each(4, f, 2, 2), f(2, 8), True),
    "mm.dtype": Call(h(2, 3), h(3, 2), torch.float32),
    "bmm.dtype": Call(h(1, 2, 3), h(1, 3, 2), torch.float32),
    "addmm.dtype": Call(h(2, 2), h(2, 3), h(3, 2), torch.float32),
    "baddbmm.dtype": Call(h(1, 2, 2), h(1, 2, 3), h(1, 3, 2), torch.float32),
    "matmul_backward": Call(f(2, 2), f(2, 3), f(3, 2), [True, True]),
    "_scaled_mm": Call(*SCALED, f(), f(), out_dtype=torch.bfloat16),
    "_scaled_mm_v2": Call(*SCALED, [f()], [0], [0], [f()], [0], [0], None, torch.bfloat16),
    "_scaled_grouped_mm": Call(SCALED[0], f8(2, 16, 32).mT, f(16), f(2, 16), i32(8, 16), out_dtype=torch.bfloat16),
    "_scaled_grouped_mm_v2": Call(
        SCALED[0], f8(2, 16, 32).mT, [f(16)], [1], [0], [f(2, 16)], [1], [0], i32(8, 16), None, torch.bfloat16
    ),
    "batch_norm_stats": Call(X, 1e-5),
    "batch_norm_elemt": Call(X, *each(4, f, 3), 1e-5),
    "batch_norm_gather_stats_with_counts": Call(X, f(2, 3), f(2, 3), f(3), f(3), 0.1, 1e-5, f(2) + 4),
    "batch_norm_backward_reduce": Call(f(2, 3, 4), X, *each(3, f, 3), True, True, True),
    "batch_norm_backward_elemt": Call(f(2, 3, 4), X, *each(5, f, 3), i32(8)),
    "max_pool2d_with_indices": Call(f(1, 1, 4, 4), *POOL2D),
    "max_pool3d_with_indices": Call(VOLUME, *POOL3D),
    "one_hot": Call(i64(2, 0), 3),
    "adaptive_max_pool3d": Call(VOLUME, [1, 1, 1]),
    "max_pool2d_with_indices_backward": lambda: Call(
        f(1, 1, 2, 2), x := f(1, 1, 4, 4), *POOL2D, torch.ops.aten.max_pool2d_with_indices(x.npu(), *POOL2D)[1]
    ),
    "max_pool3d_with_indices_backward": Call(FILTERED3D, VOLUME, *POOL3D, zeros(1, 2, 1, 1, 1, dtype=torch.int32)),
    "adaptive_max_pool3d_backward": Call(FILTERED3D, VOLUME, zeros(1, 2, 1, 1, 1, dtype=torch.int32)),
    "max_unpool2d": Call(f(1, 2, 1, 1), zeros(1, 2, 1, 1), [2, 2]),
    "max_unpool3d": Call(FILTERED3D, zeros(1, 2, 1, 1, 1), [2] * 3, [2] * 3, [0] * 3),
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa": Call(IMAGE, [2, 2], False),
    "_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward": Call(FILTERED, [2, 2], [1, 2, 3, 3], False),
}

_LORA = {
    "bgmv_shrink": Call(h(2, 16), h(2, 8, 16), i64(1, -1), f(2, 8), 0.5),
    "bgmv_expand": Call(f(2, 8), h(2, 16, 8), i64(1, -1), h(2, 32), 16, 16),
    "sgmv_shrink": Call(h(2, 16), h(2, 8, 16), i64(1), i64(2), f(2, 8), 0.5),
    "sgmv_expand": Call(f(2, 8), h(2, 16, 8), i64(1), i64(2), h(2, 32), 16, 16),
}
_FLA = {
    "causal_conv1d": Call(h(2, 16), h(3, 16), None, h(2, 2, 16), h(2, 16), i32(0, 2), i32(1), i32(1), None, [0], True),
    "recurrent_gated_delta_rule": Call(
        *DELTA, bf(3, 2, 4, 4), ssm_state_indices=i32(2, 0), **GATES | {"actual_seq_lengths": i32(0, 2)}
    ),
}

SAMPLES = {
    f"{namespace}::{name}": calls if isinstance(calls, list) else [calls]
    for namespace, table in (("npu", _FUSED), ("aten", _ATEN), ("_C_ascend", _LORA), ("fla_npu", _FLA))
    for names, calls in table.items()
    for name in names.split()
}
