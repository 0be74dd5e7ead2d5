"""The rows of a profile's `fused_tables` that hold for its chip."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from npu_emu.api import Operator, Profile, read_table
from npu_emu_plugins.dtypes.tables import parse_dtype


class Fact(NamedTuple):
    name: str
    value: str
    confidence: str
    source: str


class Listed(NamedTuple):
    parameter: str
    dtypes: tuple[torch.dtype, ...]
    binding: bool


@cache
def _facts(tables: tuple[Path, ...], family: str) -> dict[tuple[str, str], Fact]:
    """A row for the family outranks one for all. `dtypes:self=x` is found as `dtypes:self`."""
    found = {}
    for table in tables:
        rows = read_table(table, "op", "fact", "families", "value", "confidence", "source")
        for wanted in ("*", family):
            for ops, name, families, *rest in rows:
                if wanted in families.split(","):
                    found |= {(op, name.partition("=")[0]): Fact(name, *rest) for op in ops.split(",")}
    return found


def find(profile: Profile, op: Operator, name: str) -> Fact | None:
    facts = _facts(profile.fused_tables, profile.dtype_family)
    return facts.get((op.name.removeprefix("npu::"), name)) or facts.get((op.schema.name.removeprefix("npu::"), name))


def is_documented(profile: Profile, op: Operator) -> bool:
    fact = find(profile, op, "available")
    return fact is not None and fact.value == "yes"


@cache
def _listed(fact: Fact) -> Listed:
    argument, _, parameter = fact.name.removeprefix("dtypes:").partition("=")
    parsed = tuple(parse_dtype(name, f"the fact {fact.name!r}") for name in fact.value.split(","))
    return Listed(parameter or argument, parsed, fact.confidence == "source")


def dtypes(profile: Profile, op: Operator, argument: str) -> Listed | None:
    fact = find(profile, op, f"dtypes:{argument}")
    return fact and _listed(fact)
