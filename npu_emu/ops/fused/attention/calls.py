"""The versions of an attention operator spell the same arguments differently, and each lacks some."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import wraps
from typing import Any

from npu_emu.ops.signature import Signature
from npu_emu.rules import Kernel


def kernel_of(kind: type[Any], spellings: Mapping[str, str], op: str, compute: Callable[[Any], Any]) -> Kernel:
    """A kernel for `op` that hands `compute` its arguments as the dataclass `kind`, under the names in `spellings`.

    Arguments without a field tune the chip's speed or are reserved, or else the constraints have turned them away.
    """
    known = {field.name for field in fields(kind)}

    @wraps(compute)
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        named = Signature.of(f"npu::{op}").bind(arguments, keywords)
        spelled = {spellings.get(name, name): value for name, value in named.items()}
        return compute(kind(op=op, **{name: value for name, value in spelled.items() if name in known}))

    return kernel
