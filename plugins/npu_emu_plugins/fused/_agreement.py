"""Conditions on ranks, shapes and dtypes that many operators share. Each names the operator's arguments."""

from __future__ import annotations

from collections.abc import Sequence

from ._contract import Contract


def rank(c: Contract, name: str, least: int, most: int, *, tiling: bool = False) -> None:
    found, wanted = c[name].dim(), str(least) if least == most else f"{least} to {most}"
    c.require(least <= found <= most, f"{name} must have {wanted} dimensions, but has {found}.", tiling=tiling)


def shape(c: Contract, name: str, wanted: Sequence[int], *, tiling: bool = False) -> None:
    if c[name] is not None:
        found = list(c[name].shape)
        c.require(found == list(wanted), f"The shape of {name} must be {list(wanted)}, but is {found}.", tiling=tiling)


def same_dtype(c: Contract, first: str, *others: str) -> None:
    """Follows the lists of dtypes, which CANN tests first."""
    c.listed_dtypes()
    for name in others:
        if c[name] is not None:
            detail = f"{name} and {first} must have the same dtype, but have {c[name].dtype} and {c[first].dtype}."
            c.require(c[name].dtype == c[first].dtype, detail)


def broadcasts(small: Sequence[int], large: Sequence[int]) -> bool:
    pairs = zip(reversed(small), reversed(large), strict=False)
    return len(small) <= len(large) and all(size in (1, other) for size, other in pairs)
