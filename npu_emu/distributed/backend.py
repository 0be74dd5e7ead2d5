"""`ProcessGroupHCCL`: makes the native backend, and answers its calls."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend, ReduceScatterOptions

from npu_emu import findings
from npu_emu.core import session as sessions
from npu_emu.distributed import calls, group
from npu_emu.distributed.calls import Request
from npu_emu.distributed.group import Group, Receipt
from npu_emu.errors import ErrorCode, error_suffix
from npu_emu.native import build, library
from npu_emu.runtime import exports
from npu_emu.runtime.patches.tools import around

_DEFAULT_TIMEOUT = timedelta(minutes=30)
_LONGEST_NAME = 127
_INT32_MAX = 2**31 - 1
_INTEGER_KEYS = """
    hccl_buffer_size qos_traffic_class qos_service_level hccl_sdma_qos hccl_op_expansion_mode hccl_world_rank_id
    hccl_job_id hccl_exec_timeout
"""
_STRING_KEYS = "group_name hccl_algo hccl_retry_enable hccl_retry_params hccl_buffer_name"
_NOT_EMULATED = """
    get_hccl_comm resume_hccl_comm abort_hccl_comm set_watchdog_status clear_workmeta_list _set_switch_nic_comm
    _delete_tcpstore_key _window_register_and_exchange _get_window_mem _add_ephemeral_timeout
"""

library.handler("hccl_finish")(group.finish)
library.handler("hccl_poll")(group.poll)


def _check_config(options: Options) -> None:
    """torch_npu reads `hccl_config` when the group is first used."""
    for key, value in options.hccl_config.items():
        for kind, name, keys in ((int, "int", _INTEGER_KEYS), (str, "string", _STRING_KEYS)):
            if key in keys.split() and not isinstance(value, kind):
                error = RuntimeError(f"Value type of {key} should be {name}.{error_suffix('DIST', ErrorCode.TYPE)}")
                findings.refuse("ProcessGroupHCCL.Options", error, calls.SOURCE, f"Give {key!r} as {kind.__name__}.")
    if isinstance(seconds := options.hccl_config.get("hccl_exec_timeout"), int) and seconds > _INT32_MAX:
        message = f"Value type of hccl_exec_timeout exceeds INT32_MAX({_INT32_MAX})."
        error = RuntimeError(message + error_suffix("DIST", ErrorCode.TYPE))
        findings.refuse("ProcessGroupHCCL.Options", error, calls.SOURCE, "Give a smaller number of seconds.")


def _launch(owner: Group, request: Request, outputs: list[Tensor], inputs: list[Tensor], factor: Any = None) -> Receipt:
    sessions.start()
    if not owner.calls:
        _check_config(owner.options)
    with torch._C.DisableTorchFunction():
        request = calls.checked(request, outputs, inputs, owner.rank, owner.size)
        calls.judge(request, outputs, inputs, group_size=owner.size, factor=factor)
        if isinstance(factor, Tensor):  # torch_npu reads only the number, which is then 0
            factor = 0.0 if sessions.current().settings.chip_numerics else float(factor)
        request = request._replace(factor=1.0 if factor is None else factor, place=findings.current_place())
        return owner.launch(request, outputs, inputs)


def _open_group(number: int) -> Group:
    if number not in group.groups:
        raise dist.DistBackendError(group.DESTROYED)
    return group.groups[number]


@library.handler("hccl_launch")
def _launch_call(
    number: int,
    method: str,
    outputs: list[Tensor],
    inputs: list[Tensor],
    peer: int,
    tag: int,
    reduction: int | None,
    factor: float | Tensor | None,
    *splits: list[int],
) -> tuple[Any, ...]:
    name = None if reduction is None else calls.REDUCTIONS[reduction]
    request = Request(method, peer, tag, name, output_splits=splits[0], input_splits=splits[1])
    return tuple(_launch(_open_group(number), request, outputs, inputs, factor))


@library.handler("hccl_tell")
def _tell(number: int, method: str, *arguments: Any) -> Any:
    if method in ("close", "abort"):
        for key in [key for key, extras in _extras.items() if extras._group.number == number]:
            del _extras[key]
        if number not in group.groups:
            return None
    answer = getattr(_open_group(number), method)(*arguments)
    return tuple(answer) if isinstance(answer, Receipt) else answer


def _work(receipt: Receipt, results: list[Tensor]) -> dist.Work:
    make = torch._C._dispatch_find_schema_or_throw("npu_emu::hccl_work", "")
    cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return dist.Work.unbox(make.redispatch_boxed(cpu, *receipt[:3], results, receipt.drains_device))


class Options(Backend.Options):
    """`hccl_config` tunes the real library's buffers and links, so it changes no result."""

    def __init__(self) -> None:
        super().__init__("hccl", _DEFAULT_TIMEOUT)
        self.op_timeout = timedelta(seconds=10)
        self.is_high_priority_stream = False
        self.hccl_config: dict[str, int | str] = {}
        self.group_id = ""


def _copied(options: Options) -> Options:
    """A group keeps the options as they were when it was made."""
    copy = Options()
    vars(copy).update(vars(options), hccl_config=dict(options.hccl_config))
    copy._timeout, copy.global_ranks_in_group = options._timeout, options.global_ranks_in_group
    copy.group_name = options.group_name
    return copy


class _Extras:
    """What torch_npu's backend has beyond torch's."""

    def __init__(self, backend: Backend, owner: Group, options: Options) -> None:
        self._backend = backend  # while this object lives, pybind hands out no other for the same backend
        self._group, self.options = owner, options
        self._name: str | None = None

    def get_hccl_comm_name(self, rankid: int, *ignored: object, init_comm: bool = True) -> str:
        if rankid < 0:
            raise self._invalid("get_hccl_comm_name", f"Invalid rank {rankid}")
        if self._group.device is None:
            if not init_comm:
                return ""
            _check_config(self.options)
            self._name = self._name or ""  # it is too late to set one now
            self._group.device = torch.accelerator.current_device_index()
        return self._name or f"group_name_{self.options.group_id}"

    def _set_hccl_comm_name(self, name: str) -> None:
        if not 0 < len(name.encode()) <= _LONGEST_NAME:
            message = f"The length of the name must be between 1 and {_LONGEST_NAME}, Invalid hcclCommName:{name}"
            raise self._invalid("_set_hccl_comm_name", message)
        if self._name not in (None, name):
            raise self._invalid(
                "_set_hccl_comm_name",
                "The current ProcessGroup has already set the name and cannot be duplicated, "
                f"Invalid hcclCommName:{name}, current hcclCommName:{self._name}",
            )
        self._name = name

    @staticmethod
    def _invalid(method: str, message: str) -> Exception:
        return findings.failed_check(f"ProcessGroupHCCL.{method}", message, "DIST", ErrorCode.VALUE, calls.SOURCE)

    def _get_stream_id(self, p2p: bool = False, peer: int = -1) -> int:
        return self.get_p2p_stream_id(torch.device("npu"), peer, not p2p)

    def get_coll_stream_id(self, device: torch.device) -> int:
        return self.get_p2p_stream_id(device, -1, True)

    def get_p2p_stream_id(self, device: torch.device, peer: int, is_batched: int) -> int:
        index = torch.accelerator.current_device_index() if device.index is None else device.index
        return self._group.lane(index, None if is_batched else peer).stream.stream_id

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout.total_seconds())

    def _group_start(self) -> None:
        self._group.start_batch()

    def _group_end(self) -> None:
        self._group.end_batch()

    def batch_isend_irecv(self, op_type: Sequence[str], tensors: Sequence[Tensor], ranks: Sequence[int]) -> dist.Work:
        self._group.start_batch()
        try:
            for kind, tensor, peer in zip(op_type, tensors, ranks, strict=True):
                (self._backend.send if kind == "isend" else self._backend.recv)([tensor], peer, 0)  # type: ignore[attr-defined]
        finally:
            receipt = self._group.end_batch()
        if receipt is None:
            raise ValueError("batch_isend_irecv needs at least one operation.")
        return _work(receipt, list(tensors))

    def all_gather_into_tensor_uneven(
        self, output: Tensor, input: Tensor, output_split_sizes: Sequence[int] = (), opts: object = None
    ) -> dist.Work:
        request = Request("allgather_uneven", output_splits=[int(rows) for rows in output_split_sizes])
        return _work(_launch(self._group, request, [output], [input]), [output])

    def reduce_scatter_tensor_uneven(
        self,
        output: Tensor,
        input: Tensor,
        input_split_sizes: Sequence[int] = (),
        opts: ReduceScatterOptions | None = None,
    ) -> dist.Work:
        reduction: Any = (opts or ReduceScatterOptions()).reduceOp
        code, factor = reduction.__getstate__()
        splits = [int(rows) for rows in input_split_sizes]
        request = Request("reduce_scatter_uneven", reduction=calls.REDUCTIONS[int(code)], input_splits=splits)
        return _work(_launch(self._group, request, [output], [input], factor), [output])


_extras: dict[int, _Extras] = {}
"""By the `id` of the backend."""


def _extra_attribute(backend: Backend, name: str) -> Any:
    if extras := _extras.get(id(backend)):
        if name in _NOT_EMULATED.split():
            return exports.not_emulated(f"ProcessGroupHCCL.{name}")
        if not name.startswith("__") and hasattr(extras, name):
            return getattr(extras, name)
    raise AttributeError(f"{type(backend).__name__!r} object has no attribute {name!r}")


def _leave(process: int) -> None:
    """Flush the sends and stop the threads of groups that were never destroyed. A failed program waits for nobody."""
    error = sys.exc_info()[1]
    failed = hasattr(sys, "last_value") or (error.code if isinstance(error, SystemExit) else error)
    for owner in list(group.groups.values()) if os.getpid() == process else ():
        try:
            owner.abort() if failed else owner.close()
        except dist.DistBackendError as failure:
            print(failure, file=sys.stderr)


@cache
def _prepare(process: int) -> None:
    library.load(build.HCCL)
    # A native backend cannot be given a class of ours, so torch's class learns to ask for what it lacks.
    setattr(Backend, "__getattr__", _extra_attribute)  # noqa: B010
    if (options := vars(Backend).get("options")) is not None:
        ours = property(lambda self: _extras[id(self)].options if id(self) in _extras else options.__get__(self))
        setattr(Backend, "options", ours)  # noqa: B010

    def count_calls(original: Any, self: dist.ProcessGroup) -> int:
        npu = torch.device("npu")
        ours = npu in self._device_types and isinstance(backend := self._get_backend(npu), ProcessGroupHCCL)
        return backend._get_sequence_number_for_group() if ours else original(self)  # type: ignore[attr-defined]

    around(dist.ProcessGroup, "_get_sequence_number_for_group", count_calls)
    atexit.register(_leave, process)
    multiprocessing.util.Finalize(None, _leave, (process,), exitpriority=0)  # a forked child skips atexit


class _OfNativeBackends(type):
    def __instancecheck__(cls, value: object) -> bool:
        return id(value) in _extras


class ProcessGroupHCCL(metaclass=_OfNativeBackends):
    """Calling it gives a native `Backend`, which counts as its instance and has its methods."""

    Options = Options

    def __new__(cls, store: dist.Store, rank: int, size: int, timeout: Any = _DEFAULT_TIMEOUT) -> ProcessGroupHCCL:
        """As upstream's does, it takes `Options` in place of the timeout."""
        if not isinstance(options := timeout, Options):
            options = Options()
            options._timeout = timeout
        options = _copied(options)
        _prepare(os.getpid())
        owner = Group(store, rank, size, options)
        carrier = dist.ProcessGroup(store, rank, size)
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            torch.ops.npu_emu.hccl_attach(carrier.boxed(), owner.number)
        backend = carrier._get_backend(torch.device("npu"))
        _extras[id(backend)] = _Extras(backend, owner, options)
        return backend  # type: ignore[return-value]


def create(given: Any, options: object) -> ProcessGroupHCCL:
    """Make the backend for one of torch's process groups, from its `_DistributedBackendOptions`."""
    options = options if isinstance(options, Options) else Options()
    options.is_high_priority_stream = False
    options._timeout, options.group_id = given.timeout, given.group_id
    options.global_ranks_in_group = given.global_ranks_in_group
    return ProcessGroupHCCL(given.store, given.group_rank, given.group_size, options)
