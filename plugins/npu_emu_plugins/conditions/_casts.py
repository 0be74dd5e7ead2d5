"""The kernels of rows that refuse nothing: one converts arguments as `casts` say, and one makes what `gives` lists."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from npu_emu.api import Operator
from npu_emu_plugins._stock import overload

RESULT = "result"


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def _converted(value: Any, dtype: Any) -> Any:
    """As CANN converts: nothing is tested for overflow, and a real dtype takes the real part."""
    if not isinstance(dtype, torch.dtype):
        return dtype  # a value to put in its place
    if isinstance(value, list | tuple):
        return [_converted(each, dtype) for each in value]
    if isinstance(value, torch.Tensor):
        return (value.real if value.is_complex() and not dtype.is_complex else value).to(dtype)
    if isinstance(value, int | float):
        wide = torch.float64 if isinstance(value, float) else None
        return torch.tensor(value, dtype=wide, device="cpu").to(dtype).item()
    return dtype if isinstance(value, torch.dtype) else value


@dataclass(frozen=True)
class Converted:
    """A kernel that runs torch's own on converted arguments."""

    op: Operator
    dtypes: tuple[tuple[str, Any], ...]
    """By argument. `result` has one for the first result or a tuple for several, unless they are arguments."""

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        given, dtypes = dict(zip(self.op.arguments, positional, strict=False)) | keywords, dict(self.dtypes)
        converted = {name: _converted(each, dtypes[name]) if name in dtypes else each for name, each in given.items()}
        returned = overload(self.op)(**converted)
        originals = {}
        for name in (each.name for each in self.op.schema.arguments if each.is_write):
            if (original := given[name]) is not (copy := converted[name]):  # the operator may have resized it
                target = original if original.shape == copy.shape else original.resize_(copy.shape)
                originals[id(copy)] = target.copy_(_converted(copy, original.dtype))
        results = [originals.get(id(each), each) for each in _as_tuple(returned)]
        for position, dtype in enumerate(_as_tuple(dtypes.get(RESULT, ()))):
            if not self.op.schema.returns[position].alias_info:
                results[position] = _converted(results[position], dtype)
        return tuple(results) if len(results) > 1 else results[0]


@dataclass(frozen=True)
class Unwritten:
    """A kernel that computes nothing. A new result holds zeros, where the chip's holds whatever was there."""

    op: Operator
    results: tuple[tuple[tuple[int, ...], torch.dtype], ...]

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        given = dict(zip(self.op.arguments, positional, strict=False)) | keywords
        model = next(each for each in given.values() if isinstance(each, torch.Tensor))
        written = [given[each.name] for each in self.op.schema.arguments if each.is_write]
        made = [
            (written[position] if written[position].shape == shape else written[position].resize_(shape))
            if returned.alias_info
            else model.new_zeros(shape, dtype=dtype)
            for position, (returned, (shape, dtype)) in enumerate(
                zip(self.op.schema.returns, self.results, strict=True)
            )
        ]
        return tuple(made) if len(made) > 1 else made[0]
