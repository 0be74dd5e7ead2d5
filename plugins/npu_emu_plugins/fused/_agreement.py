"""Conditions on ranks, shapes and dtypes that many operators share. Each names the operator's arguments.

With `tiling`, a breach is reported as by `Contract.tiling`, and otherwise as by `Contract.require`.
"""

from __future__ import annotations

from collections.abc import Sequence

from npu_emu.api import ErrorCode

from ._contract import Contract


def rank(c: Contract, name: str, least: int, most: int, *, tiling: bool = False) -> None:
    found, wanted = c[name].dim(), str(least) if least == most else f"{least} to {most}"
    require = c.tiling if tiling else c.require
    require(least <= found <= most, f"{name} must have {wanted} dimensions, but has {found}.")


def shape(c: Contract, name: str, wanted: Sequence[int], *, tiling: bool = False) -> None:
    if c[name] is not None:
        found = list(c[name].shape)
        require = c.tiling if tiling else c.require
        require(found == list(wanted), f"The shape of {name} must be {list(wanted)}, but is {found}.")


def same_dtype(c: Contract, first: str, *others: str) -> None:
    """Tests the lists of dtypes first, as CANN does."""
    c.listed_dtypes()
    for name in others:
        if c[name] is not None:
            detail = f"{name} and {first} must have the same dtype, but have {c[name].dtype} and {c[first].dtype}."
            c.require(c[name].dtype == c[first].dtype, detail)


def one_of(c: Contract, name: str, *allowed: int) -> None:
    """An optional integer, where `None` stands for 0."""
    c.tiling((c[name] or 0) in allowed, f"{name} should be one of {list(allowed)}, but is {c[name]}.")


def probability(c: Contract) -> None:
    c.check(0 <= c["p"] <= 1, f"dropout probability has to be between 0 and 1, but got {c['p']:g}", ErrorCode.VALUE)


def broadcasts(small: Sequence[int], large: Sequence[int]) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(size in (1, other) for size, other in pairs)
