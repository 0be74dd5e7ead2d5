"""Each collective as an exchange: which elements go to which rank, and where the ones that arrive belong.

Tensors here are CPU tensors over the device's bytes. Inputs are copied at once; outputs are written only on delivery.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from npu_emu.distributed.calls import Request

Write = tuple[Tensor, Tensor]
"""An output, and its new elements as a flat tensor."""

_MOST_SENT_WHOLE = 1 << 16  # elements; for so few, a second round costs more than reducing them all on each rank


@dataclass
class Exchange:
    kind: str
    """Ranks must agree on it. Calls that are one operation on the chip have one kind."""
    sent: Sequence[Tensor]
    """Flat elements for each rank."""
    expected: Sequence[int]
    """How many elements each rank should send here."""
    dtype: torch.dtype
    """Of the elements that arrive."""
    targets: Sequence[Tensor]
    """The outputs, which take what arrives, or its reduction, one after the other."""
    shares: Sequence[int] = ()
    """If given, each rank reduces so many elements, and then passes the result on to all."""
    source: Tensor | None = None
    """The input, if torch_npu does a reduction's scaling on it and no result then replaces it."""

    def writes(self, arrived: Sequence[Tensor]) -> list[Write]:
        if len(self.targets) == len(arrived) or not self.targets:
            return list(zip(self.targets, arrived, strict=False))
        filled = [piece for piece in arrived if len(piece)]
        return [(self.targets[0], filled[0] if len(filled) == 1 else torch.cat(list(arrived)))]


def in_memory_order(tensor: Tensor) -> Tensor:
    """HCCL is given a pointer and a count, so a channels-last tensor travels as it is laid out."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
    return tensor.movedim(1, -1) if layout and tensor.is_contiguous(memory_format=layout) else tensor


def snapshot(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).as_strided((tensor.numel(),), (1,))


def _counts(tensor: Tensor, splits: Sequence[int], size: int) -> list[int]:
    return [rows * math.prod(tensor.shape[1:]) for rows in splits] if splits else [tensor.numel() // size] * size


class Router:
    """Makes one exchange for a collective, or one for each tensor of a coalesced collective."""

    def __init__(self, request: Request, rank: int, size: int) -> None:
        self.request, self.rank, self.size = request, rank, size

    def _only_root(self, value: int) -> list[int]:
        return [value if rank == self.request.peer else 0 for rank in range(self.size)]

    def _to_root(self, kind: str, input: Tensor, outputs: Sequence[Tensor]) -> Exchange:
        data, at_root = snapshot(in_memory_order(input)), self.rank == self.request.peer
        sent = [data[:count] for count in self._only_root(len(data))]
        targets = [in_memory_order(output) for output in outputs] if at_root else []
        source = None if at_root else in_memory_order(input)
        return Exchange(kind, sent, [len(data) * at_root] * self.size, input.dtype, targets, source=source)

    def _split(self, input: Tensor) -> Sequence[Tensor]:
        return snapshot(in_memory_order(input)).split(_counts(input, self.request.input_splits, self.size))

    def broadcast(self, tensor: Tensor) -> Exchange:
        tensor, at_root = in_memory_order(tensor), self.rank == self.request.peer
        data = snapshot(tensor) if at_root else tensor.new_empty(0)
        expected, targets = self._only_root(tensor.numel()), [] if at_root else [tensor]
        return Exchange("broadcast", [data] * self.size, expected, tensor.dtype, targets)

    def all_reduce(self, tensor: Tensor) -> Exchange:
        tensor = in_memory_order(tensor)
        if (count := tensor.numel()) * self.size <= _MOST_SENT_WHOLE:
            return Exchange(
                "all_reduce whole", [snapshot(tensor)] * self.size, [count] * self.size, tensor.dtype, [tensor]
            )
        pieces = snapshot(tensor).tensor_split(self.size)
        shares = [len(piece) for piece in pieces]
        return Exchange("all_reduce", pieces, [shares[self.rank]] * self.size, tensor.dtype, [tensor], shares)

    def all_gather_into(self, output: Tensor, input: Tensor) -> Exchange:
        sent, expected = snapshot(in_memory_order(input)), _counts(output, self.request.output_splits, self.size)
        return Exchange("all_gather", [sent] * self.size, expected, output.dtype, [in_memory_order(output)])

    def reduce_scatter_from(self, output: Tensor, input: Tensor) -> Exchange:
        expected, target, source = [output.numel()] * self.size, in_memory_order(output), in_memory_order(input)
        return Exchange("reduce_scatter", self._split(input), expected, output.dtype, [target], source=source)

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor]) -> Exchange:
        sent: Sequence[Tensor] = [snapshot(input) for input in inputs]
        fits = len(inputs) == self.size and inputs[0].numel() == output.numel()
        if not fits and len({input.shape for input in inputs}) == 1:
            # torch_npu stacks a list of equal tensors and cuts that by the output's size, however long it is.
            stacked, needed = torch.cat(list(sent)), output.numel() * self.size
            padded = torch.cat([stacked[:needed], stacked.new_zeros(max(needed - len(stacked), 0))])
            sent = padded.tensor_split(self.size)
        return Exchange("reduce_scatter", sent, [output.numel()] * self.size, output.dtype, [output])

    def exchanges(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Exchange]:
        size, pairs = self.size, zip(outputs, inputs, strict=False)
        counts = [output.numel() for output in outputs]
        match self.request.method:
            case "broadcast":
                return [self.broadcast((outputs or inputs)[0])]
            case "allreduce" | "allreduce_coalesced":
                return [self.all_reduce(tensor) for tensor in inputs]
            case "reduce" | "gather":
                return [self._to_root(self.request.method, inputs[0], outputs)]
            case "allgather":
                return [Exchange("all_gather", [snapshot(inputs[0])] * size, counts, outputs[0].dtype, outputs)]
            case "_allgather_base" | "allgather_uneven" | "allgather_into_tensor_coalesced":
                return [self.all_gather_into(*pair) for pair in pairs]
            case "scatter":
                sent = [snapshot(input) for input in inputs] or [outputs[0].new_empty(0)] * size
                return [Exchange("scatter", sent, self._only_root(counts[0]), outputs[0].dtype, outputs)]
            case "reduce_scatter":
                return [self.reduce_scatter(outputs[0], inputs)]
            case "_reduce_scatter_base" | "reduce_scatter_uneven" | "reduce_scatter_tensor_coalesced":
                return [self.reduce_scatter_from(*pair) for pair in pairs]
            case "alltoall_base":
                expected, target = _counts(outputs[0], self.request.output_splits, size), in_memory_order(outputs[0])
                return [Exchange("all_to_all", self._split(inputs[0]), expected, target.dtype, [target])]
            case "alltoall":
                return [Exchange("all_to_all", [snapshot(each) for each in inputs], counts, outputs[0].dtype, outputs)]
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        return [Exchange("barrier", [nothing] * size, [0] * size, nothing.dtype, [])]
