"""Values as the native layer sees them: rules as flags, enums as numbers, kernels as tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntFlag
from functools import cache
from typing import Any, NamedTuple

import torch

from npu_emu import products
from npu_emu.dtypes import every_dtype
from npu_emu.native import cpp, library
from npu_emu.rules import Arithmetic, ByShape, Kernel, Operator, Rule

_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
_LAYOUTS = (
    torch.strided,
    torch.sparse_coo,
    torch.sparse_csr,
    torch._mkldnn,  # type: ignore[attr-defined]
    torch.sparse_csc,
    torch.sparse_bsr,
    torch.sparse_bsc,
    torch.jagged,
)


class Flag(IntFlag):
    """`Rule::Flag` in rule.h."""

    SYNCHRONIZES = 1
    DEVICE_RANDOM = 2
    SCAN_RESULTS = 4
    CONTIGUOUS_RESULTS = 8
    BY_SHAPE = 16
    WATCH_CHANGES = 32


_kernels: list[Kernel | None] = [None]
_tokens: dict[Kernel | None, int] = {None: 0}


def token(kernel: Kernel | None) -> int:
    if kernel not in _tokens and isinstance(kernel, torch._ops.OpOverload) and kernel.namespace in ("aten", "npu_emu"):
        _tokens[kernel] = cpp.operator_kernel(kernel._schema.name, kernel._schema.overload_name)
    if kernel not in _tokens:
        _kernels.append(kernel)
        _tokens[kernel] = _kernels.index(kernel)
    return _tokens[kernel]


def kernel_of(number: int) -> Kernel:
    kernel = _kernels[number] if number > 0 else next(each for each, known in _tokens.items() if known == number)
    assert kernel is not None
    return kernel


@cache
def _dtype_numbers() -> dict[torch.dtype, int]:
    return {value: library.number_of(value) for value in every_dtype()}


def number(value: torch.dtype | torch.memory_format) -> int:
    return _dtype_numbers()[value] if isinstance(value, torch.dtype) else _MEMORY_FORMATS.index(value)


def mask(values: Iterable[torch.dtype | torch.memory_format]) -> int:
    return _bits(map(number, values))


def _bits(positions: Iterable[int]) -> int:
    return sum({1 << position for position in positions if position < 63})


@cache
def _arithmetic(arithmetic: Arithmetic, arguments: tuple[str, ...]) -> int:
    """A number for `Arithmetic` in numerics.cpp."""
    factors = _bits(position for position, name in enumerate(arguments) if name in arithmetic.factors)
    rest = arithmetic.widened_from_rows, arithmetic.mantissa_bits, arithmetic.through_half
    numbers = mask(arithmetic.rounds_number_to), mask(arithmetic.keeps_number_from)
    return cpp.define_arithmetic(factors, mask(arithmetic.widened), *rest, *numbers, products.LARGE)


def encode(op: Operator, rule: Rule) -> tuple[int, ...]:
    """The fields of `Rule` in rule.h, up to its triggers."""
    flags = {
        Flag.SYNCHRONIZES: rule.synchronizes or rule.where == "cpu",
        Flag.DEVICE_RANDOM: rule.where != "cpu",
        Flag.SCAN_RESULTS: any(check and check.when_non_finite for check in rule.checks.values()),
        Flag.CONTIGUOUS_RESULTS: rule.contiguous_results,
        Flag.BY_SHAPE: isinstance(rule.kernel, ByShape),
        Flag.WATCH_CHANGES: any(check and check.when_changed for check in rule.checks.values()),
    }
    return (
        sum(flag.value for flag, wanted in flags.items() if wanted),
        token(rule.kernel),
        _bits(rule.host_results or ()),
        _arithmetic(rule.arithmetic, tuple(op.arguments)) if rule.arithmetic else 0,
    )


@cache
def _enum(type_name: str) -> dict[int, Any] | None:
    """The values of an enum type, which C++ passes as plain integers."""
    if "ScalarType" in type_name:
        return {number: dtype for dtype, number in _dtype_numbers().items()}
    members = _MEMORY_FORMATS if "MemoryFormat" in type_name else _LAYOUTS if "Layout" in type_name else None
    return dict(enumerate(members)) if members else None


class _Form(NamedTuple):
    """What a call needs of an operator's schema, which is slow to read."""

    op: Operator
    enums: dict[int, dict[int, Any]]
    """By the position of each argument that is one."""
    positional: int
    keywords: tuple[str, ...]
    results: int


_forms: dict[str, _Form] = {}


def _form(op: Operator) -> _Form:
    if (known := _forms.get(op.name)) is None or known.op is not op:
        arguments = op.schema.arguments
        enums = {at: enum for at, each in enumerate(arguments) if (enum := _enum(str(each.real_type)))}
        keywords = tuple(each.name for each in arguments if each.kwarg_only)
        known = _forms[op.name] = _Form(op, enums, len(arguments) - len(keywords), keywords, len(op.schema.returns))
    return known


def _member(enum: dict[int, Any], value: int | list[int] | None) -> Any:
    if isinstance(value, list):
        return [_member(enum, each) for each in value]
    return None if value is None else enum[value]


def _decoded(form: _Form, values: Sequence[Any]) -> Sequence[Any]:
    if not form.enums:
        return values
    return [_member(form.enums[at], value) if at in form.enums else value for at, value in enumerate(values)]


def decode(op: Operator, values: Sequence[Any]) -> dict[str, Any]:
    """A call's arguments by name."""
    return dict(zip(op.arguments, _decoded(_form(op), values), strict=True))


def call(function: Kernel, op: Operator, values: Sequence[Any]) -> Any:
    values = _decoded(form := _form(op), values)
    if not form.keywords:
        return function(*values)
    return function(*values[: form.positional], **dict(zip(form.keywords, values[form.positional :], strict=True)))


def apply(kernel: Kernel, op: Operator, values: Sequence[Any]) -> list[Any]:
    """Call a kernel on the native layer's arguments, and return its results as `take_result` in rule.cpp reads them."""
    return flattened(op, call(kernel, op, values))


def flattened(op: Operator, returned: Any) -> list[Any]:
    count = _form(op).results
    if count == 1 and type(returned) is torch.Tensor:
        return [returned]
    results = () if count == 0 else (returned,) if count == 1 else tuple(returned)
    if len(results) != count:
        raise RuntimeError(f"The kernel of {op.name} gave {len(results)} results, not {count}")
    flat: list[Any] = []
    for result in results:
        flat += (len(result), *result) if isinstance(result, (list, tuple)) else (result,)
    return flat


def dtype_of(number: int) -> torch.dtype | None:
    return (_enum("ScalarType") or {}).get(number)
