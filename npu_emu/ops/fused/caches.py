"""Writes to and reads from key-value caches. An index past the end raises, where the chip is undefined."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.api import declare
from npu_emu.ops.arithmetic import unwritten
from npu_emu.ops.arithmetic.precision import copied, rounded, widened
from npu_emu.ops.declared.fakes import like_inputs
from npu_emu.ops.declared.misuse import extent, require_inside
from npu_emu.ops.fused.norms.rms_norm import root_mean_square_norm
from npu_emu.ops.fused.positions import interleave_rope

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INDEXABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8}
_NZ_BYTES = 32


def bits(tensor: Tensor) -> Tensor:
    """torch cannot index every dtype that a cache may have, so the others are viewed as integers."""
    return tensor if tensor.dtype in _INDEXABLE else tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def _pages(cache: Tensor, nz: bool) -> Tensor:
    """A view whose first axes are the block and the token within it."""
    return bits(cache.movedim(-2, 1) if nz else cache)


def store_tokens(cache: Tensor, slots: Tensor, tokens: Tensor, argument: str, *, nz: bool) -> None:
    """Writes each token to its slot of a paged cache. A negative slot marks padding. `argument` names the slots."""
    if tokens.dtype != cache.dtype:
        raise TypeError("the tokens and their cache must have one dtype")
    pages, slots = _pages(cache, nz), slots.flatten().long()
    blocks, size, *token = pages.shape
    rows, (low, high) = bits(tokens).reshape(slots.shape[0], *token), extent(slots)
    if low < 0:
        slots, rows = slots[real := slots >= 0], rows[real]
    if high >= blocks * size:
        require_inside(slots, blocks * size, argument, f"a cache of {blocks * size} slots")
    if pages.stride(0) == size * pages.stride(1):
        pages.flatten(0, 1).index_copy_(0, slots, rows)
    else:
        pages[slots // size, slots % size] = rows


@declare("npu_scatter_pa_kv_cache")
def scatter_pa_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **options: Any
) -> None:
    """Compression (`compress_lens`, `compress_seq_offsets`, `seq_lens`) is not emulated."""
    used = slots if slots.numel() == key.shape[0] else slots[: key.shape[0]]
    for cache, tokens in ((key_cache, key), (value_cache, value)):
        store_tokens(cache, used, tokens, "slot_mapping", nz=options["cache_mode"] == "PA_NZ")


@declare("npu_scatter_pa_kv_cache_functional", fake=like_inputs(2, 3))
def scatter_pa_kv_cache_functional(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Compression is not emulated."""
    caches = copied(key_cache), copied(value_cache)
    scatter_pa_kv_cache(key, value, *caches, slots, **options)
    return caches


@declare("npu_scatter_pa_cache.value", fake=lambda *_, key_cache, **__: key_cache)
def scatter_pa_cache(key: Tensor, slots: Tensor, *, key_cache: Tensor, **compression: None) -> Tensor:
    """Compression is not emulated."""
    store_tokens(key_cache, slots, key, "slot_mapping", nz=False)
    return key_cache


def _load(cache: Tensor, tables: Tensor, lengths: Tensor, offsets: Tensor | None, into: Tensor) -> None:
    pages = _pages(cache, nz=cache.shape[2:] != into.shape[1:])
    blocks, size = pages.shape[:2]
    # For each row of the result: its sequence, its place in that sequence, and the block that holds it.
    sequence = torch.repeat_interleave(lengths)[: len(into)]
    token = torch.arange(len(sequence)) - (lengths.cumsum(0) - lengths)[sequence]
    column = token // size + (0 if offsets is None else offsets[sequence] // size)
    closed_tables = torch.nn.functional.pad(tables, (0, 1), value=-1)  # no block lies past the end of a row
    block = closed_tables[sequence, column.clamp(max=tables.shape[1])]

    present = (block >= 0) & (block < blocks)
    found = pages.new_zeros(len(sequence), *pages.shape[2:])
    found[present] = pages[block[present], token[present] % size]
    bits(into)[: len(found)] = found.view(len(found), *into.shape[1:])


@declare("npu_gather_pa_kv_cache")
def gather_pa_kv_cache(
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    seq_offset: Tensor | None,
    is_seq_lens_cumsum: bool,
) -> None:
    """`seq_offset` counts in whole blocks, and a block that does not exist reads as zeros."""
    lengths = (seq_lens.diff() if is_seq_lens_cumsum else seq_lens).long()
    for cache, into in ((key_cache, key), (value_cache, value)):
        _load(cache, block_tables, lengths, seq_offset, into)


@declare("npu_gather_pa_kv_cache_functional", fake=like_inputs(4, 5))
def gather_pa_kv_cache_functional(
    key_cache: Tensor, value_cache: Tensor, tables: Tensor, lengths: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    results = copied(key), copied(value)
    gather_pa_kv_cache(key_cache, value_cache, tables, lengths, *results, **options)
    return results


@declare("npu_scatter_nd_update_")
def scatter_nd_update_(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """An update at a negative index is dropped, with an `unverified` finding."""
    inside = (indices >= 0).all(-1)
    if not inside.all():
        message = "aclnnScatterNdUpdate does not define negative indices. Those updates were dropped here."
        findings.report("unverified", "npu::npu_scatter_nd_update_", message, confidence="unknown")
    places = indices[inside].unbind(-1)
    for along, size in zip(places, x.shape, strict=False):
        require_inside(along, size, "indices", f"an axis of {size}")
    bits(x)[places] = bits(updates)[inside]
    return x


@declare("npu_scatter_nd_update", fake=like_inputs(0))
def scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd_update_(copied(x), indices, updates)


@declare("scatter_update_")
def scatter_update_(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    batch, start = indices.unbind(1) if indices.dim() == 2 else (torch.arange(len(updates)), indices.reshape(-1))
    room, length = x.shape[axis], updates.shape[axis]
    require_inside(batch, len(x), "indices", f"a batch of {len(x)}")
    require_inside(start, room - length + 1, "indices", f"the starts at which {length} values fit an axis of {room}")
    along = start[:, None] + torch.arange(length)
    bits(x).movedim(axis, 1)[batch[:, None], along] = bits(updates).movedim(axis, 1)
    return x


@declare("scatter_update", fake=like_inputs(0))
def scatter_update(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(copied(x), indices, updates, axis)


def _store_latent(cache: Tensor, tokens: Tensor, index: Tensor, scale: Tensor | None, mode: str) -> None:
    batch, _, length, width = tokens.shape
    stored = (tokens if scale is None else (tokens * scale).round().clamp(-128, 127)).to(cache.dtype)
    if mode == "Norm":
        index = index.reshape(batch, length)
        real = index >= 0
        require_inside(index[real], cache.shape[2], "index", f"a cache of {cache.shape[2]} tokens")
        cache[torch.arange(batch)[:, None].expand_as(index)[real], 0, index[real]] = stored[:, 0][real]
        return
    blocks, size = cache.shape[:2]
    if "BLK" in mode:  # the index names a block for each run of tokens, by any of its slots
        token = torch.arange(length)
        starts = index.reshape(batch, math.ceil(length / size))[:, token // size]
        index = (starts // size * size + token % size).where(starts >= 0, -1)
    if nz := mode.endswith("NZ"):
        strip = _NZ_BYTES // cache.itemsize
        cache = cache.view(blocks, width // strip, size, strip)
    store_tokens(cache, index, stored, "index", nz=nz)


def _latent_shapes(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, *caches: Tensor, v: Tensor | None, **_: Any
) -> tuple[Tensor, ...]:
    widths = (cos.shape[3], gamma.shape[0]) if v is None else (kv.shape[3], v.shape[3])
    return *map(torch.empty_like, caches), *(kv.new_empty(*kv.shape[:3], width) for width in widths)


@declare("npu_kv_rmsnorm_rope_cache", fake=_latent_shapes)
def kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Tensor | None,
    c_kv_scale: Tensor | None,
    v: Tensor | None,
    epsilon: float,
    cache_mode: str,
    is_output_kv: bool,
    **offsets: None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Offsets are not emulated. Without `is_output_kv` the last two results are unwritten."""
    normed, _ = root_mean_square_norm(kv[..., : len(gamma)], gamma, epsilon)
    if v is None:
        key, value = interleave_rope(widened(kv[..., len(gamma) :]), cos, sin), normed
    else:
        rope = cos.shape[3]
        key = torch.cat([interleave_rope(normed[..., :rope], cos, sin), normed[..., rope:]], -1)
        value = widened(v).clone()
    _store_latent(k_cache, key, index, k_rope_scale, cache_mode)
    _store_latent(ckv_cache, value, index, c_kv_scale, cache_mode)
    return (
        k_cache,
        ckv_cache,
        unwritten.unless(is_output_kv, rounded(key, kv)),
        unwritten.unless(is_output_kv, rounded(value, kv)),
    )
