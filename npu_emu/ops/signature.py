"""Arguments by name, for code that serves many operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from npu_emu.core import operators


@dataclass(frozen=True)
class Signature:
    defaults: Mapping[str, Any]
    positional: int

    @staticmethod
    @cache
    def of(overload: str) -> Signature:
        arguments = operators.describe(overload).schema.arguments
        defaults = {each.name: each.default_value for each in arguments}
        return Signature(defaults, sum(not each.kwarg_only for each in arguments))

    def bind(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument, in the schema's order. torch leaves out what is at its default."""
        return {**self.defaults, **dict(zip(self.defaults, arguments, strict=False)), **keywords}

    def call(self, function: Callable[..., Any], named: Mapping[str, Any], *leading: Any) -> Any:
        items = list(named.items())
        positional = (value for _, value in items[: self.positional])
        return function(*leading, *positional, **dict(items[self.positional :]))

    def call_with_defaults(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return self.call(function, self.bind(arguments, keywords))
