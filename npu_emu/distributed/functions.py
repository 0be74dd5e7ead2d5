"""The functions that torch_npu adds to `torch.distributed`, or puts in place of torch's."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d

from npu_emu import findings
from npu_emu.core import dispatcher, operators
from npu_emu.core import session as sessions
from npu_emu.runtime import exports

_SOURCE = "Ascend/pytorch: torch_npu/distributed/distributed_c10d.py"

reinit_process_group = exports.not_emulated("torch_npu.distributed.reinit_process_group")


def is_hccl_available() -> bool:
    return "hccl" in dist.Backend.backend_list


def _uneven(name: str, group: Any, async_op: bool, output: Tensor, input: Tensor, *details: Any) -> dist.Work | None:
    if c10d._rank_not_in_group(group):
        c10d._warn_not_in_group(name)
        return None
    if output.device.type != "npu" or input.device.type != "npu":
        warnings.warn("Support for Tensors is limited to those of type npu", stacklevel=3)
        return None
    backend = (group or c10d._get_default_group())._get_backend(torch.device("npu"))
    work = getattr(getattr(backend, "wrapped_pg", backend), name)(output, input, *details)
    if async_op:
        return work
    work.wait()
    return None


def all_gather_into_tensor_uneven(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Gather so many rows from each rank into one tensor."""
    splits = [] if output_split_sizes is None else output_split_sizes
    return _uneven("all_gather_into_tensor_uneven", group, async_op, output, input, splits)


def reduce_scatter_tensor_uneven(
    output: Tensor,
    input: Tensor,
    input_split_sizes: Sequence[int] | None = None,
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
) -> dist.Work | None:
    """Reduce a tensor, and give so many of its rows to each rank."""
    options = c10d.ReduceScatterOptions()
    options.reduceOp = op
    splits = [] if input_split_sizes is None else input_split_sizes
    return _uneven("reduce_scatter_tensor_uneven", group, async_op, output, input, splits, options)


def _backend_gathers() -> bool:
    return dispatcher.rule_for(sessions.current(), operators.describe("c10d::gather_")).where != "nowhere"


def gather(
    original: Callable[..., Any],
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Any = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> dist.Work | None:
    """Where the backend has no gather, every rank gathers everything, and the shapes may then differ by rank."""
    on_npu = isinstance(tensor, Tensor) and tensor.device.type == "npu"
    if not on_npu or c10d._rank_not_in_group(group) or _backend_gathers():
        return original(tensor, gather_list, dst, group, async_op, group_dst)
    group = group or c10d._get_default_group()
    root = dist.get_group_rank(group, dst or 0) if group_dst is None else group_dst
    if gather_list:
        c10d._check_tensor_list(gather_list, "gather_list")
    c10d._ensure_all_tensors_same_dtype(tensor, gather_list or [])
    c10d._validate_output_list_for_rank(group.rank(), root, gather_list)
    if gather_list:
        warnings.warn("HCCL doesn't support gather at the moment. Implemented with allgather instead.", stacklevel=3)
    shapes: list[Any] = [[each.shape for each in gather_list or ()]]
    dist.broadcast_object_list(shapes, group=group, group_src=root)
    outputs = gather_list or [tensor.new_empty(shape) for shape in shapes[0]]
    return dist.all_gather(outputs, tensor, group, async_op)


def without_group_dst(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """torch_npu's `gather` and `gather_object` have the signatures of an older torch."""
    if "group_dst" in keywords:
        name = original.__name__
        error = TypeError(f"_{name}() got an unexpected keyword argument 'group_dst'")
        findings.refuse(f"torch.distributed.{name}", error, _SOURCE, "Pass the global rank as `dst`.")
    return original(*arguments, **keywords)
