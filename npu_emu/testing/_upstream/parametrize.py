"""One test for each combination of the dtypes and formats that a method is marked with."""

from __future__ import annotations

import inspect
from functools import wraps
from itertools import product
from typing import Any

import torch

from npu_emu.testing._upstream.skips import Test


class _Mark:
    word: str

    def __init__(self, *args: Any) -> None:
        if not args:
            raise RuntimeError(f"No {self.word}s given")
        self.args = args

    def __call__(self, fn: Test) -> Test:
        setattr(fn, f"{self.word}s", self.args)
        return fn


class Dtypes(_Mark):
    word = "dtype"

    def __init__(self, *args: torch.dtype) -> None:
        super().__init__(*args)
        if any(not isinstance(each, torch.dtype) for each in args):
            raise RuntimeError(f"Unknown dtype in {args}")


class Formats(_Mark):
    word = "format"


def _variant(test: Test, chosen: dict[str, Any]) -> Test:
    """The test with each chosen value bound to the parameter whose name contains its word."""
    parameters = inspect.signature(test).parameters
    bound = {"device": "npu"} if "device" in parameters else {}
    for word, value in chosen.items():
        takers = [name for name in parameters if word in name]
        if len(takers) != 1:
            raise RuntimeError(f"{'Multiple' if takers else 'No'} matches for {word}")
        bound[takers[0]] = value

    @wraps(test)
    def variant(self: Any) -> Any:
        return test(self, **bound)

    return variant


def instantiate_tests(arg: type, **kwargs: Any) -> type:
    for name, test in dict(vars(arg)).items():
        marks = {word: values for word in (Dtypes.word, Formats.word) if (values := getattr(test, f"{word}s", None))}
        if not marks:
            continue
        delattr(arg, name)
        for values in product(*marks.values()):
            variant = _variant(test, dict(zip(marks, values, strict=True)))
            variant.__name__ = "_".join([name, *(str(value).removeprefix("torch.") for value in values)])
            setattr(arg, variant.__name__, variant)
    return arg
