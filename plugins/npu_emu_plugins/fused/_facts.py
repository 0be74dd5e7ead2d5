"""The facts of a profile's `fused_tables` that have a fixed meaning."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

from npu_emu.api import Operator, Profile
from npu_emu_plugins._dtypes import parse_dtype


class Listed(NamedTuple):
    parameter: str
    dtypes: tuple[torch.dtype, ...]
    binding: bool


def is_documented(profile: Profile, op: Operator) -> bool:
    fact = profile.fused_fact(op.name, "available")
    return fact is not None and fact.value == "yes"


@cache
def _listed(name: str, value: str, confidence: str) -> Listed:
    argument, _, parameter = name.removeprefix("dtypes:").partition("=")
    parsed = tuple(parse_dtype(each, f"the fact {name!r}") for each in value.split(","))
    return Listed(parameter or argument, parsed, confidence == "source")


def dtypes(profile: Profile, op: Operator, argument: str) -> Listed | None:
    fact = profile.fused_fact(op.name, f"dtypes:{argument}")
    return _listed(fact.name, fact.value, fact.confidence) if fact else None
