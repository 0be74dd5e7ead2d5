"""What is refused in the operators of vllm-ascend's extension, and of flash-linear-attention-npu."""

from __future__ import annotations

import torch

from npu_emu.api import Contract, constraints

_BINDING = "vllm-project/vllm-ascend 0.35.0rc1: csrc/torch_binding.cpp"
_FLA = "flashserve/flash-linear-attention-npu: its pages, and fla_npu/ops/ascendc/_aclnn_ctypes.py"
_LORA = (f"_C_ascend::{kind}gmv_{half}" for kind in "bs" for half in ("shrink", "expand"))
_HALVES = torch.float16, torch.bfloat16


@constraints(*_LORA, kernel="vllm_ascend_C", source=_BINDING, wrapper=_BINDING)
def lora(c: Contract) -> None:
    """matrices of tokens, with a half type on the wide side and float32 on the narrow one"""
    x, weight, y, expands = c["x"], c["weight"], c["y"], c.takes("slice_size")
    wide, narrow = (y, x) if expands else (x, y)
    c.check("wide.dtype", wide.dtype in _HALVES, "only support half and bf16", None)
    c.check("x.rank", x.dim() == 2, "x should be [batch_size, hidden_in]", None)
    shapes = "[num_loras, hidden_out, hidden_in] or [num_loras, 1, hidden_out, hidden_in]"
    c.check("weight.rank", weight.dim() in (3, 4), f"weight should be {shapes}", None)
    c.check("y.rank", y.dim() == 2, "y should be [batch_size, hidden_out]", None)
    if c.takes("indices"):
        c.check("indices.rank", c["indices"].dim() == 1, "indices should be [batch_size]", None)
        is_even = x.shape[:1] == y.shape[:1] == c["indices"].shape[:1]
        c.check("tokens", is_even, "the first dimension of x, y, indices should be same", None)
    if not c.kept("*.rank"):
        return
    if expands:
        offset, size = c["slice_offset"], c["slice_size"]
        c.check("x.width", x.shape[1] <= size, "hidden in should be smaller than hidden out", None)
        c.check("slice_offset.negative", offset >= 0, "slice offset should be no smaller than 0", None)
        text = "slice_size + slice_offset should be smaller than the second dimension of y"
        c.check("slice.end", offset + size <= y.shape[1], text, None)
        c.emulated("x.lora_rank", x.shape[1] in (8, 16, 32, 64), "For a rank but 8, 16, 32 or 64, the garbage")
    else:
        c.check("x.width", x.shape[1] > y.shape[1], "hidden in should be greater than hidden out", None)
    # The kernels take bare addresses.
    counts = (c[name] for name in c.tensors if name not in ("x", "weight", "y"))
    is_typed = (narrow.dtype, weight.dtype) == (torch.float32, wide.dtype)
    is_typed &= all(each.dtype == torch.int64 for each in counts)
    c.emulated("dtypes", is_typed, "For a dtype that it misreads, the garbage")
    c.emulated("strides", all(c[name].is_contiguous() for name in c.tensors), "For a strided tensor, the garbage")


@constraints("fla_npu::causal_conv1d", kernel="aclnnCausalConv1d", source=_FLA)
def causal_conv1d(c: Contract) -> None:
    """a width of 2 to 4, over a multiple of 16 features"""
    c.same_dtype("x", "weight", "bias", "states")
    if c.rank("x", 2) and c.rank("weight", 2):
        c.require("weight.width", len(c["weight"]) in (2, 3, 4), "The kernel's width must be 2, 3 or 4.")
        c.require("x.features", c["x"].shape[1] % 16 == 0, "The number of features must be a multiple of 16.")


@constraints("fla_npu::recurrent_gated_delta_rule", kernel="aclnnRecurrentGatedDeltaRule", source=_FLA)
def recurrent_gated_delta_rule(c: Contract) -> None:
    """a gate, and one state's index for each token"""
    c.require("g.required", c["g"] is not None or c["gk"] is not None, "Either g or gk must be provided.")
    c.emulated("ssm_state_indices.matrix", c["ssm_state_indices"].dim() == 1, "A matrix as ssm_state_indices")
