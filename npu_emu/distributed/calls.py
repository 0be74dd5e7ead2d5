"""One call of the backend: what it asks for, how it is described, and the arguments that could never work."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.core import dispatcher
from npu_emu.errors import ErrorCode

SOURCE = "Ascend/pytorch: torch_npu/csrc/distributed/ProcessGroupHCCL.cpp"
REDUCTIONS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")  # in c10d's order


class Method(NamedTuple):
    title: str
    """Its name in `torch.distributed`."""
    op: str
    """The operator whose rule judges it."""
    outputs: str = "tensors"
    inputs: str = "tensors"
    peer: str = "root_rank"


METHODS = {
    "broadcast": Method("broadcast", "c10d::broadcast_"),
    "allreduce": Method("all_reduce", "c10d::allreduce_"),
    "allreduce_coalesced": Method("all_reduce_coalesced", "c10d::allreduce_coalesced_"),
    "reduce": Method("reduce", "c10d::reduce_"),
    "allgather": Method("all_gather", "c10d::allgather_", "output_tensors", "input_tensors"),
    "_allgather_base": Method("all_gather_into_tensor", "c10d::_allgather_base_", "output_tensor", "input_tensor"),
    "allgather_uneven": Method(
        "all_gather_into_tensor_uneven", "c10d::_allgather_base_", "output_tensor", "input_tensor"
    ),
    "allgather_into_tensor_coalesced": Method(
        "all_gather_into_tensor_coalesced", "c10d::allgather_into_tensor_coalesced_", "outputs", "inputs"
    ),
    "gather": Method("gather", "c10d::gather_", "output_tensors", "input_tensors"),
    "scatter": Method("scatter", "c10d::scatter_", "output_tensors", "input_tensors"),
    "reduce_scatter": Method("reduce_scatter", "c10d::reduce_scatter_", "output_tensors", "input_tensors"),
    "_reduce_scatter_base": Method(
        "reduce_scatter_tensor", "c10d::_reduce_scatter_base_", "output_tensor", "input_tensor"
    ),
    "reduce_scatter_uneven": Method(
        "reduce_scatter_tensor_uneven", "c10d::_reduce_scatter_base_", "output_tensor", "input_tensor"
    ),
    "reduce_scatter_tensor_coalesced": Method(
        "reduce_scatter_tensor_coalesced", "c10d::reduce_scatter_tensor_coalesced_", "outputs", "inputs"
    ),
    "alltoall_base": Method("all_to_all_single", "c10d::alltoall_base_", "output", "input"),
    "alltoall": Method("all_to_all", "c10d::alltoall_", "output_tensors", "input_tensors"),
    "barrier": Method("barrier", "c10d::barrier", "", ""),
    "send": Method("send", "c10d::send", outputs="", peer="dst"),
    "recv": Method("recv", "c10d::recv_", inputs="", peer="src"),
    "recv_any_source": Method("recv", "c10d::recv_any_source_", inputs=""),
}
_MIXED_TYPES = "Tensors must have identical type"
_SINGLE = {"output", "input", "output_tensor", "input_tensor"}
_ROOTED = {"broadcast", "reduce", "gather", "scatter", "send", "recv"}

# What fits, for each family of calls, by the start of its title.
_ADVICE = {
    "all_gather_into_tensor_uneven": "Give one split for each rank, adding up to the output's rows, and one dtype.",
    "reduce_scatter_tensor_uneven": "Give one split for each rank, adding up to the input's rows, and one dtype.",
    "all_gather_into": "Give the output the input's dtype, and the group's size times its elements.",
    "reduce_scatter_tensor": "Give the input the output's dtype, and the group's size times its elements.",
    "all_gather": "Pass one output for each rank, with the dtype and the size of that rank's input.",
    "reduce_scatter": "Pass one input for each rank, with the dtype and the size of that rank's output.",
    "gather": "Pass a list only on `dst`, with a tensor like the input for each rank.",
    "scatter": "Pass a list only on `src`, with a tensor like the output for each rank.",
    "all_to_all_single": "Give one split for each rank, adding up to the tensor's rows. Without splits, both tensors "
    "need one size and dtype, and rows that the group's size divides.",
    "all_to_all": "Pass one input and one output for each rank.",
    "": "Pass one tensor for each call, or at least one to a coalesced call.",
}


class Request(NamedTuple):
    """All of a call but its tensors."""

    method: str
    peer: int = -1
    """The root, or the other end."""
    tag: int = 0
    reduction: str | None = None
    factor: float = 1.0
    output_splits: Sequence[int] = ()
    input_splits: Sequence[int] = ()
    place: findings.Place = ("", 0)

    @property
    def op(self) -> str:
        return METHODS[self.method].op

    def dumps(self) -> str:
        return json.dumps(self)

    @classmethod
    def loads(cls, text: str) -> Request:
        *fields, (file, line) = json.loads(text)
        return cls(*fields)._replace(place=(file, line))


def _listing(tensors: Sequence[Tensor]) -> str:
    names = [f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}" for tensor in tensors]
    return names[0] if len(names) == 1 else f"[{', '.join(names)}]"


def describe(request: Request, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> str:
    """Such as `all_reduce(float32[4], op=SUM) at train.py:12`."""
    method = METHODS[request.method]
    if method.outputs != method.inputs and outputs and inputs:
        parts = [f"output={_listing(outputs)}", f"input={_listing(inputs)}"]
    else:
        parts = [_listing(tensors)] if (tensors := outputs or inputs) else []
    details = {
        "op": request.reduction,
        method.peer.removesuffix("_rank"): request.peer if request.peer >= 0 else None,
        "output_split_sizes": list(request.output_splits) or None,
        "input_split_sizes": list(request.input_splits) or None,
    }
    parts += [f"{name}={value}" for name, value in details.items() if value is not None]
    return f"{method.title}({', '.join(parts)})" + (" at {}:{}".format(*request.place) if request.place[0] else "")


def judge(request: Request, outputs: list[Tensor], inputs: list[Tensor], **more: Any) -> None:
    """Put the call to the plugins. Arguments have the schema's names, with lists flat and the reduction by name."""
    method = METHODS[request.method]
    arguments: dict[str, Any] = {"reduce_op": request.reduction, method.peer: request.peer, **more}
    for name, tensors in ((method.outputs, outputs), (method.inputs, inputs)):
        if name:
            arguments[name] = tensors[0] if name in _SINGLE else tensors
    arguments |= {"output_split_sizes": list(request.output_splits), "input_split_sizes": list(request.input_splits)}
    dispatcher.inspect(method.op, arguments)


class _Arguments:
    """torch_npu's checks of sizes and types. After most there would be nothing to compute."""

    def __init__(self, request: Request, outputs: list[Tensor], inputs: list[Tensor], rank: int, size: int) -> None:
        self.request, self.outputs, self.inputs, self.rank, self.size = request, outputs, inputs, rank, size

    @property
    def _advice(self) -> str:
        return next(text for start, text in _ADVICE.items() if METHODS[self.request.method].title.startswith(start))

    def require(self, holds: object, message: str, code: ErrorCode = ErrorCode.PARAM, advice: str = "") -> None:
        if not holds:
            raise findings.failed_check(self.request.op, message, "DIST", code, SOURCE, advice or self._advice)

    def expect(self, holds: object, message: str, advice: str = "") -> None:
        if not holds:
            error = ValueError(f"ProcessGroupHCCL::{self.request.method}: {message}")
            raise findings.refusal(self.request.op, error, SOURCE, advice or self._advice)

    def check(self) -> Request:
        name, tensors = self.request.method, self.outputs + self.inputs
        self.require(tensors or name == "barrier", "Tensor list must be nonempty")
        dense = all(tensor.device.type == "npu" and tensor.layout == torch.strided for tensor in tensors)
        advice = "Move every tensor with `.npu()`, and call `.to_dense()` on a sparse one."
        self.require(dense, "Tensors must be NPU and dense", ErrorCode.TYPE, advice)
        message, advice = "ProcessGroupHCCL does not support recv", "Name the sender with `src=`."
        self.require(name != "recv_any_source", message, ErrorCode.NOT_SUPPORT, advice)
        if name in _ROOTED:
            advice = "Name a rank that belongs to the group."
            self.expect(0 <= self.request.peer < self.size, f"invalid root rank: {self.request.peer}", advice)
        if name in _ROOTED or name in ("allreduce", "allgather", "reduce_scatter"):
            alone = self.outputs if name in ("scatter", "reduce_scatter", "recv") else self.inputs
            self.require(alone, "Tensor list must be nonempty")
            message = "Tensor list mustn't be larger than the number of available NPUs"
            self.require(len(alone) == 1, message, ErrorCode.VALUE)
        if own_check := getattr(self, name, None):
            own_check()
        return self.request

    def _same_type(self, tensors: Sequence[Tensor]) -> None:
        self.require(len({each.dtype for each in tensors}) == 1, _MIXED_TYPES, ErrorCode.TYPE)

    def _same_type_in_batch(self, tensors: Sequence[Tensor]) -> None:
        """Each tensor of a coalesced call travels by itself here, so a run that keeps going can."""
        if len({each.dtype for each in tensors}) > 1:
            advice = "Make one coalesced call for each dtype."
            error = findings.failed_check(self.request.op, _MIXED_TYPES, "DIST", ErrorCode.TYPE, SOURCE, advice)
            findings.go_on_or_raise(error)

    def _splits(self, splits: Sequence[int], tensor: Tensor) -> Sequence[int]:
        if not splits:
            self.require(tensor.size(0) % self.size == 0, "Tensor's dim 0 does not divide equally across group size")
            return [tensor.size(0) // self.size] * self.size
        self.require(len(splits) == self.size, "Number of tensor splits not equal to group size", ErrorCode.TYPE)
        whole = sum(splits) == tensor.size(0) and min(splits) >= 0
        self.require(whole, "Split sizes doesn't match total dim 0 size", ErrorCode.TYPE)
        return splits

    def allreduce_coalesced(self) -> None:
        self._same_type_in_batch(self.inputs)

    def allgather(self) -> None:
        self._same_type(self.outputs)
        message = "Tensor list input to scatter/gather must match number of collective participants"
        self.require(len(self.outputs) == self.size, message)
        if len({each.shape for each in self.outputs}) == 1:
            message = "All tensor operands to scatter/gather must have the same size"
            self.require(self.outputs[0].numel() == self.inputs[0].numel(), message)

    def _allgather_base(self) -> None:
        for output, input in zip(self.outputs, self.inputs, strict=True):
            self.require(output.dtype == input.dtype, "output tensor must have the same type as input tensor")
            message = "output tensor size must be equal to world_size times input tensor size"
            self.require(output.numel() == input.numel() * self.size, message)

    allgather_into_tensor_coalesced = _allgather_base

    def _reduce_scatter_base(self) -> None:
        for output, input in zip(self.outputs, self.inputs, strict=True):
            message = "input tensor must be the same type as the output tensor."
            self.require(output.dtype == input.dtype, message, ErrorCode.TYPE)
            message = "input tensor must be the same size as output size times world size"
            self.require(input.numel() == output.numel() * self.size, message)

    def reduce_scatter_tensor_coalesced(self) -> None:
        self._same_type_in_batch(self.outputs)
        self._reduce_scatter_base()

    def reduce_scatter(self) -> None:
        self.require(self.inputs, "Tensor list must be nonempty")
        self._same_type(self.inputs)
        if len({each.shape for each in self.inputs}) > 1:
            message = "Tensor list input to scatter/gather must match number of collective participants"
            self.require(len(self.inputs) == self.size, message)

    def _uneven(self, field: str, whole: Tensor) -> None:
        same = self.outputs[0].dtype == self.inputs[0].dtype
        self.require(same, "output tensor must have the same type as input tensor")
        splits: dict[str, Any] = {field: self._splits(getattr(self.request, field), whole)}
        self.request = self.request._replace(**splits)

    def allgather_uneven(self) -> None:
        self._uneven("output_splits", self.outputs[0])

    def reduce_scatter_uneven(self) -> None:
        self._uneven("input_splits", self.inputs[0])

    def _rooted_list(self, role: str, tensors: Sequence[Tensor], model: Tensor) -> None:
        if self.rank != self.request.peer:
            return self.expect(not tensors, f"requires empty {role} on non-root")
        self.expect(
            len(tensors) == self.size,
            f"Incorrect {role} list size {len(tensors)}. {role.title()} list size should be {self.size}, "
            "same as size of the process group.",
        )
        for index, tensor in enumerate(tensors):
            for aspect, wanted, got in (
                ("type", model.dtype, tensor.dtype),
                ("size", tuple(model.shape), tuple(tensor.shape)),
            ):
                self.expect(wanted == got, f"invalid tensor {aspect} at index {index} (expected {wanted}, got {got})")
        return None

    def gather(self) -> None:
        self._rooted_list("output", self.outputs, self.inputs[0])

    def scatter(self) -> None:
        self._rooted_list("input", self.inputs, self.outputs[0])

    def alltoall_base(self) -> None:
        request, (output,), (input,) = self.request, self.outputs, self.inputs
        if not (request.output_splits or request.input_splits):
            equal = output.numel() == input.numel() and output.dtype == input.dtype
            self.require(equal, "Tensors are not equal in size or data type")
            self.require(
                input.dim() and output.dim(),
                f"Scalar tensors (0-dim tensors) are not supported in alltoall. inputTensor.dim()={input.dim()}, "
                f"outputTensor.dim()={output.dim()}. Please reshape tensors to at least 1-D before calling alltoall.",
                ErrorCode.NOT_SUPPORT,
            )
            self._splits((), output)
        else:
            self._splits(request.input_splits, input)
            self._splits(request.output_splits, output)

    def alltoall(self) -> None:
        self.require(len(self.outputs) == self.size, "the size of output_tensors and worldsize must equal")
        self.require(len(self.inputs) == self.size, "the size of input_tensors and output_tensors must equal")


def checked(request: Request, outputs: list[Tensor], inputs: list[Tensor], rank: int, size: int) -> Request:
    """Raise as torch_npu does if the arguments do not fit together, and fill in default splits."""
    return _Arguments(request, outputs, inputs, rank, size).check()
