"""Dropout masks: a bit for each score, lowest first, fixed by a seed and an offset. The bits are not the chip's."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from npu_emu.native import library
from npu_emu.ops.fused.registry import fused
from npu_emu.runtime.random import generator_of

_ALIGNMENT, _CHUNK = 128, 1 << 20
_OFFSET_STEP = 12  # torch_npu asks for 10, and the generator moves in fours
_WORD = 1 << 64


@dataclass(frozen=True)
class Dropout:
    bits: Tensor
    keep: float
    start: int = 0
    """The bit of the first score."""

    def factors(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        positions = positions + self.start
        return (self.bits.take(positions >> 3) >> (positions & 7).byte() & 1).to(dtype).div_(self.keep)


def next_seed_and_offset() -> tuple[int, int]:
    """Takes them from the current device's generator, by its state because capture forbids `get_offset`."""
    generator = generator_of(None)
    state = generator.get_state()
    seed, offset = state.view(torch.int64).tolist()
    if not library.call("is_capturing"):  # each replay runs the kernel, and draws then
        state.view(torch.int64)[1] += _OFFSET_STEP
        generator.set_state(state)
    return seed, offset


def bytes_for(count: int) -> int:
    return (count + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT // 8


def draw(count: int, keep: float, seed: int, offset: int) -> Tensor:
    source = random.Random(seed % _WORD * _WORD + offset % _WORD)  # torch's CPU generator keeps 32 bits of a seed
    mask = torch.empty(bytes_for(count), dtype=torch.uint8)
    place_values = 1 << torch.arange(8, dtype=torch.uint8)
    for part in mask.split(_CHUNK) if count else ():
        words = torch.frombuffer(bytearray(source.randbytes(len(part) * 32)), dtype=torch.int32) & 0xFFFFFF
        part.copy_(((words.view(-1, 8) < round(keep * (1 << 24))) * place_values).sum(1, dtype=torch.uint8))
    return mask


def _fake_mask(like: Tensor, size: Sequence[int], *_: Any, **__: Any) -> Tensor:
    return like.new_empty(bytes_for(prod(size)), dtype=torch.uint8)


@fused("_npu_dropout_gen_mask.Tensor", fake=_fake_mask)
def generate_mask(like: Tensor, size: Sequence[int], p: float, seed: int, offset: int, **scheduling: Any) -> Tensor:
    """The mask that `npu_fusion_attention` draws for the same seed and offset. The bits are not the chip's."""
    return draw(prod(size), 1 - p, seed, offset)
