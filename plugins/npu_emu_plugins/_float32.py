"""Kernels for half-precision calls that the chip computes in float32, and torch's CPU kernels round on the way."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Call, Check, Evidence, Kernel, Operator, changes_values, with_outputs
from npu_emu_plugins import _rounding
from npu_emu_plugins._dtypes import dtypes_except
from npu_emu_plugins._stock import overload

HALVES = (torch.float16, torch.bfloat16)
ROUNDED_ONCE = "Half-precision values are computed in float32 and rounded once, where the CPU rounds on the way."

_INDICES = (torch.int32, torch.int64)
_NONE, _MEAN, _SUM = range(3)


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALVES else value


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu


def is_narrow(*arguments: Any) -> bool:
    """Whether the floating-point tensors among these share one half type. Any other mixture has torch's own error."""
    dtypes = {each.dtype for each in arguments if isinstance(each, Tensor) and each.is_floating_point()}
    return len(dtypes) == 1 and dtypes <= set(HALVES)


@cache
def widened(op: Operator, *, compared: bool = False) -> Kernel:
    """torch's kernel on float32 copies, for a call that `is_narrow`. `Arithmetic.widened` does so for every call.

    If `compared`, a finding is left only where the CPU's own kernel gives another result.
    """
    stock = overload(op)
    is_in_place = op.schema.arguments[0].is_write

    def differs(rounded: Tensor, *arguments: Any, **keywords: Any) -> bool:
        """torch's kernel may write where the result is about to go, which spares a copy."""
        try:
            return _has_values(rounded) and not stock(*arguments, **keywords).equal(rounded)
        except RuntimeError:  # it takes no operand that overlaps its target
            return True

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        results = stock(*map(_wide, arguments), **{name: _wide(each) for name, each in keywords.items()})
        if isinstance(results, tuple):
            changes_values(lambda: True)
            return tuple(each if each is None else each.to(arguments[0].dtype) for each in results)
        rounded, written = results.to(arguments[0].dtype), arguments[0] if is_in_place else keywords.get("out")
        changes_values(lambda: not compared or differs(rounded, *arguments, **keywords))
        if written is None:
            return rounded
        return (written if written.shape == rounded.shape else written.resize_(rounded.shape)).copy_(rounded)

    return kernel


def _likelihood(forward: Kernel) -> Kernel:
    """It widens only the scores that the targets pick."""

    def kernel(scores: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
        changes_values(lambda: target.numel() > 1)
        target = target.long()
        losses, kept = forward(scores, target, None, _NONE, ignored)[0].float(), target != ignored
        weights = kept if weight is None else weight.float()[target * kept].where(kept, 0)
        loss, total = (losses * weights).sum(), weights.sum()
        return (loss / total if reduction == _MEAN else loss).to(scores.dtype), total.to(scores.dtype)

    return with_outputs(kernel)


_LIKELIHOODS = {
    "nll_loss_forward": (2, _likelihood(torch.ops.aten.nll_loss_forward.default)),
    "nll_loss2d_forward": (4, _likelihood(torch.ops.aten.nll_loss2d_forward.default)),
}


def _choose_likelihood(call: Call) -> Kernel | None:
    (rank, kernel), scores, target, weight = _LIKELIHOODS[call.op.base], call["self"], call["target"], call["weight"]
    is_valid = (
        scores.ndim == rank
        and target.shape == scores.shape[:1] + scores.shape[2:]
        and target.dtype in _INDICES
        and (weight is None or (weight.shape, weight.dtype) == (scores.shape[1:2], scores.dtype))
    )
    return kernel if is_valid and scores.numel() and call["reduction"] in (_MEAN, _SUM) else None


def _embedding_gradient(gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    """Each row is summed at one of its index's positions, so that the whole table never exists in float32."""
    indices, count = indices.flatten().long(), indices.numel()
    positions = torch.arange(count, device=indices.device)
    place_of_row = indices.new_full((rows,), count).scatter_(0, indices, positions)  # the last place stays zero
    places = place_of_row[indices]
    changes_values(lambda: _has_values(places) and not places.equal(positions))
    wide = gradient.float().reshape(count, -1)
    sums = torch.ops.aten.embedding_dense_backward.default(wide, places, count + 1, -1, by_frequency)
    if 0 <= padding < rows:
        place_of_row[padding] = count
    return sums.to(gradient.dtype).index_select(0, place_of_row)


def _choose_embedding(call: Call) -> Kernel | None:
    gradient, indices = call["grad_output"], call["indices"]
    is_valid = indices.dtype in _INDICES and gradient.shape[:-1] == indices.shape and call["num_weights"] > 0
    return _embedding_gradient if is_valid and gradient.numel() and indices.numel() > 1 else None


def _choose_index_add(call: Call) -> Kernel | None:
    target, dim, index = call["self"], call["dim"], call["index"]
    if not (-target.ndim <= dim < target.ndim and index.ndim == 1 and index.dtype in _INDICES):
        return None
    dim %= target.ndim
    if target.ndim > 1 and dim in (0, target.ndim - 1) and index.dtype == torch.int64 and call["alpha"] == 1:
        return None  # torch hands this to `scatter_add`, which sums in float32
    is_valid = call["source"].shape == (*target.shape[:dim], len(index), *target.shape[dim + 1 :])
    is_valid &= all(each.dtype == target.dtype for name, each in call.tensors() if name != "index")
    return widened(call.op, compared=True) if is_valid else None


_LIKELIHOOD = _choose_likelihood, Evidence("hicann/ops-nn: loss/nll_loss, op_api and op_kernel", "inferred")
# A malformed call is left to torch's kernel, whose error brings up the chip's own.
_SUMS: dict[str, tuple[Callable[[Call], Kernel | None], Evidence]] = {
    **dict.fromkeys(_LIKELIHOODS, _LIKELIHOOD),
    "embedding_dense_backward": (
        _choose_embedding,
        Evidence("hicann/ops-nn: index/embedding_dense_grad_v2, op_api and op_kernel", "source"),
    ),
    "index_add": (
        _choose_index_add,
        Evidence("hicann/ops-nn: aclnn_index_add.cpp; Ascend/op-plugin: RepeatInterleaveBackward*", "inferred"),
    ),
}


def checks(op: Operator) -> dict[str, Check]:
    """For the operators that sum by index."""
    if op.base not in _SUMS:
        return {}
    choose, evidence = _SUMS[op.base]
    check = Check(
        choose,
        "half types are summed in float32",
        when_outside={op.arguments[0]: dtypes_except(*HALVES)},
        in_pieces=True,
        repeatable=True,
        **evidence.keywords,
    )
    return {"float32_sums": check, "rounded_once": _rounding.check(ROUNDED_ONCE, evidence)}
