"""The Adam of BERT and mBART, which corrects no bias."""

from __future__ import annotations

from typing import Any

from npu_emu.ops.fused.optimizers import State, as_sent, next_moments, unchanged, without_state
from npu_emu.ops.fused.precision import widened
from npu_emu.ops.fused.registry import fused


@fused("npu_bert_apply_adam.out", fake=unchanged)
def bert_apply_adam(*arguments: Any, out: State) -> State:
    """Mode 0 clips the gradient, and any other takes `step_size` in place of `lr` for all but the decay."""
    (var, m, v), (grad, limit, norm, decay, step_size, mbart) = out, arguments[4:]
    lr, beta1, beta2, epsilon, decay, step_size = as_sent((*arguments[:4], decay, step_size or 0), var)
    clipping = limit / norm if 0 < limit < norm and not mbart else 1
    mean, square = next_moments(m, v, widened(grad) * clipping, beta1, beta2)
    step = (step_size if mbart else lr) * mean / (square.sqrt() + epsilon)
    return var.copy_(widened(var) * (1 - lr * decay) - step), m.copy_(mean), v.copy_(square)


without_state("npu_bert_apply_adam")
