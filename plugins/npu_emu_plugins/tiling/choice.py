"""Which candidate runs. Upstream times them all on the device, so the rule here is the emulator's own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from npu_emu_plugins.tiling.kernel import BLOCK_BYTES, Kernel, ceil_div
from npu_emu_plugins.tiling.roles import Roles
from npu_emu_plugins.tiling.search import Candidate, search

_EFFORT = 2000  # tiles weighed for one shape: a few milliseconds
_TILE_COST = 128  # of starting a tile, in moves of one 32-byte block


class Limits(NamedTuple):
    cores: int
    search_buffer: int
    """The bytes that upstream's search assumes."""
    elements: int
    """The largest tile that really fits."""
    last: int
    """If not 0, only this many of the last candidates count."""


@dataclass(frozen=True)
class Choice:
    """No block is longer than its axis, and no tile is longer than its block."""

    blocks: Mapping[str, int]
    tiles: Mapping[str, int]
    details: Mapping[str, Any]


_Cut = tuple[dict[str, int], dict[str, int]]


@lru_cache(maxsize=1024)
def choose(kernel: Kernel, roles: Roles, limits: Limits) -> Choice:
    """The cheapest candidate that fits. If none does, the cheapest once they are shrunk."""
    found = search(kernel, roles, limits.cores, limits.search_buffer, _EFFORT)
    lengths = kernel.lengths

    def clip(candidate: Candidate) -> _Cut:
        blocks = {name: min(block, lengths[name]) for name, block in zip(roles.split, candidate.blocks, strict=True)}
        shares = lengths | blocks
        return blocks, {name: min(tile, shares[name]) for name, tile in zip(roles.tiled, candidate.tiles, strict=True)}

    def cost(cut: _Cut) -> int:
        """The busiest core's work, in moves."""
        blocks, tiles = cut
        programs = prod(ceil_div(lengths[name], block) for name, block in blocks.items())
        trips = prod(ceil_div(share, tiles.get(name, 1)) for name, share in (lengths | blocks).items())
        row = tiles[roles.low[-1]] if roles.low else 1
        moves = prod(tiles.values()) // row * ceil_div(row * kernel.item_size, BLOCK_BYTES)
        return ceil_div(programs, limits.cores) * trips * (_TILE_COST + moves)

    candidates = found.candidates[-limits.last :]
    if found.fallback:  # upstream would leave the whole kernel to one core
        candidates = (candidates[0]._replace(blocks=_even_blocks(kernel, roles, limits.cores)),)
    cuts = [clip(candidate) for candidate in candidates]
    fitting = [cut for cut in cuts if prod(cut[1].values()) <= limits.elements]
    keep = {*roles.low, *roles.no_loop, *(axis.name for axis in kernel.axes if axis.reduced and kernel.persistent)}
    blocks, tiles = min(fitting or [(cut[0], _shrunk(cut[1], keep, limits.elements)) for cut in cuts], key=cost)
    details = {
        "candidates": len(cuts),
        "fitting_candidates": len(fitting),
        "chosen": "the cheapest candidate that fits" if fitting else "the cheapest candidate once shrunk to fit",
        "search": "cut short" if not found.complete else "found nothing" if found.fallback else "complete",
    }
    return Choice(blocks, tiles, details)


def _even_blocks(kernel: Kernel, roles: Roles, cores: int) -> tuple[int, ...]:
    blocks = []
    for axis in (axis for axis in kernel.axes if axis.name in roles.split):
        blocks.append(axis.length if axis.reduced else ceil_div(axis.length, cores))
        cores //= ceil_div(axis.length, blocks[-1])
    return tuple(blocks)


def _shrunk(tiles: dict[str, int], keep: set[str], elements: int) -> dict[str, int]:
    """Cut outer axes first, and those in `keep` last."""
    tiles = tiles.copy()
    for name in sorted(tiles, key=keep.__contains__):
        others = prod(tiles.values()) // tiles[name]
        tiles[name] = max(1, min(tiles[name], elements // others))
    return tiles
