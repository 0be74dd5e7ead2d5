"""What the constraints of training and of inference attention share."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ._contract import Contract

COMPRESSED = 2048, 2048


class Sizes(NamedTuple):
    batches: int
    heads: int
    tokens: int
    size: int


def sizes(tensor: torch.Tensor, layout: str, heads: int) -> Sizes:
    """Packed sequences count as one batch. `heads` is only used to split the H axis."""
    axes = dict(zip(layout.replace("T", "S"), tensor.shape, strict=True))
    if "H" in axes:
        axes |= {"N": heads, "D": axes["H"] // max(1, heads)}
    return Sizes(axes.get("B", 1), axes["N"], axes["S"], axes["D"])


def planned(c: Contract, holds: object, detail: str) -> bool:
    """A condition of CANN's tiling. Returns whether it holds, since on an undocumented chip the checks go on."""
    c.require(holds, detail, tiling=True)
    return bool(holds)


def differences(ends: list[int]) -> list[int]:
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]
