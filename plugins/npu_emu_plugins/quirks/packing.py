"""Packed sequences, in which op-plugin leaves the padding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_emu.api import Call, Check, Kernel, Operator, Settings
from npu_emu_plugins._errors import OP_API

_PADDED = (
    "On the chip a packed sequence's `data` keeps the padding, and npu-emu gives the CPU's. Only `nn.LSTM` and "
    "`pad_packed_sequence` expect that, and the latter does not write its `padding_value`."
)


def _note_padding(call: Call) -> None:
    lengths = call["lengths"]
    if type(lengths) is Tensor and lengths.is_cpu and len(lengths.unique()) > 1:
        call.note("unverified", _PADDED)


def _pad_to_longest(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: int) -> Any:
    return torch._pad_packed_sequence(data, batch_sizes, batch_first, padding, len(batch_sizes))


def _ignore_total_length(call: Call) -> Kernel | None:
    if call["total_length"] <= call["batch_sizes"].numel():
        return None
    call.note("numerics", "`total_length` is ignored: the result is as long as the longest sequence.")
    return _pad_to_longest


def checks(op: Operator, settings: Settings) -> dict[str, Check]:
    if op.name == "aten::_pack_padded_sequence":
        padding = Check(
            _note_padding,
            "the padding stays in the packed data, which is not emulated",
            only_notes=True,
            source=OP_API + "PackPaddedSequenceKernelNpuOpApi.cpp",
            confidence="source",
            advice="For a GRU, an RNN or a loss, keep the sequences padded and mask them.",
        )
        return {"padding_kept": padding}
    if op.name == "aten::_pad_packed_sequence" and settings.chip_numerics:
        length = Check(
            _ignore_total_length,
            "`total_length` is ignored",
            repeatable=True,
            source=OP_API + "PadPackedSequenceKernelNpuOpApi.cpp",
            confidence="source",
            advice="Pad the result with `torch.nn.functional.pad`.",
        )
        return {"total_length_ignored": length}
    return {}
