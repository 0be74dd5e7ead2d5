"""A storage's format as the rest of torch meets it: in checkpoints, in deep copies and in print."""

from __future__ import annotations

from collections.abc import Sequence
from functools import wraps
from math import prod
from typing import Any

import torch
from torch import Tensor

from npu_emu.native import library
from npu_emu.ops import layouts
from npu_emu.ops.layouts import Format
from npu_emu.runtime.aliases import as_bytes


def get_npu_format(tensor: Tensor) -> Format:
    """The format of a tensor's storage."""
    return Format(torch.ops.npu.get_npu_format(tensor))


@library.handler("describe_format")
def _describe(tensor: Tensor) -> tuple[str, ...]:
    """A checkpoint's metadata maps strings to booleans, so upstream writes the facts into the keys."""
    format, shape = layouts.format_of(tensor), layouts.stored_shape(tensor) or tuple(tensor.shape)
    strides = [prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))]
    lists = {"base_sizes_": shape, "base_strides_": strides, "storage_sizes_": shape}
    return (
        *("/".join([name, *map(str, numbers), ""]) for name, numbers in lists.items()),
        f"origin_format_/{layouts.BASES[format].name}",
        f"npu_format_/{format.name}",
    )


@library.handler("restore_format")
def _restore(tensor: Tensor, keys: Sequence[str]) -> None:
    """The storage arrives in a base format, and is cast under this chip's rules, as upstream does."""
    facts = {name: parts for name, *parts in (key.rstrip("/").split("/") for key in keys)}
    format = Format.__members__.get("".join(facts.get("npu_format_", ())))
    if format not in layouts.BASES or "base_sizes_" not in facts:
        return
    shape = [int(size) for size in facts["base_sizes_"]]
    if 0 <= prod(shape) * tensor.itemsize <= tensor.untyped_storage().nbytes():
        layouts.tag(tensor, layouts.default_format(len(shape)), shape)
    torch.ops.npu.npu_format_cast_(tensor, format)


def _keep_format_in_deep_copies() -> None:
    plain = torch.TypedStorage._deepcopy

    @wraps(plain)
    def deepcopy(storage: torch.TypedStorage, memo: dict[Any, Any]) -> torch.TypedStorage:
        copied = plain(storage, memo)
        if storage._untyped_storage.device.type == "npu":
            layouts.copy_tag(as_bytes(storage._untyped_storage), as_bytes(copied._untyped_storage))
        return copied

    torch.TypedStorage._deepcopy = deepcopy  # type: ignore[method-assign]


def _print_internal_formats_from_the_host() -> None:
    """Printing calls operators that refuse an internal format, so upstream prints a CPU copy."""
    plain: Any = Tensor.__repr__

    @wraps(plain)
    def describe(tensor: Tensor, *, tensor_contents: Any = None) -> str:
        with torch._C.DisableTorchFunction():
            internal = tensor.device.type == "npu" and library.call("has_internal_format", tensor)
        return plain(tensor.detach().cpu() if internal else tensor, tensor_contents=tensor_contents)

    Tensor.__repr__ = describe  # type: ignore[method-assign, assignment]


def install() -> None:
    library.call("serialize_formats")
    _keep_format_in_deep_copies()
    _print_internal_formats_from_the_host()
