"""Calls of elementwise operators that the chip takes, and that no change of dtype makes the CPU take."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from npu_emu.api import Call, Check, Kernel, Operator
from npu_emu_plugins._dtypes import dtypes_except

_COMPLEX = (torch.complex64, torch.complex128)
_SGN: dict[str, Kernel] = {"aten::sign": torch.sgn, "aten::sign_": Tensor.sgn_, "aten::sign.out": torch.sgn}


def _fill_from_vector(tensor: Tensor, value: Tensor) -> Tensor:
    return tensor.fill_(value[0])


def _judge_value(call: Call) -> Kernel | None:
    return _fill_from_vector if call["value"].shape == (1,) and not call["value"].is_cpu else None


def _without_buffer(gradient: Tensor, tensor: Tensor, _: Tensor) -> Tensor:
    """torch's kernel reads a term of the forward pass from the buffer."""
    return torch.ops.aten.log_sigmoid_backward(gradient, tensor, torch.ops.aten.log_sigmoid_forward(tensor)[1])


def _judge_buffer(call: Call) -> Kernel | None:
    return _without_buffer if call["self"].numel() and not call["buffer"].numel() else None


def _judge_sign(call: Call) -> Kernel | None:
    dtypes = {tensor.dtype for _, tensor in call.tensors()}
    return _SGN[call.op.name] if len(dtypes) == 1 and dtypes.issubset(_COMPLEX) else None


def checks(op: Operator) -> dict[str, Check]:
    check: partial[Check] = partial(Check, repeatable=True, confidence="source")
    if op.name == "aten::fill_.Tensor":
        summary, source = "the value may be a vector of one element", "hicann/ops-math: aclnn_fill_tensor.cpp"
        return {"vector_value": check(_judge_value, summary, when_rank_outside={"value": (0, 0)}, source=source)}
    if op.name == "aten::log_sigmoid_backward":
        summary, source = "the buffer may be empty", "hicann/ops-nn: aclnn_logsigmoid_backward.cpp"
        return {"empty_buffer": check(_judge_buffer, summary, when_empty=True, source=source)}
    if op.name in _SGN:
        summary, source = "a complex tensor gives `sgn`", "hicann/ops-math: aclnn_sign.cpp"
        usual = {"self": dtypes_except(*_COMPLEX)}
        return {"complex": check(_judge_sign, summary, when_outside=usual, source=source)}
    return {}
