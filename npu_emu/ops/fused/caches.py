"""Writes to and reads from key-value caches. An index past the end raises, where the chip is undefined."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from npu_emu import findings
from npu_emu.ops.fused.norms import root_mean_square_norm
from npu_emu.ops.fused.positions import interleave_rope
from npu_emu.ops.fused.precision import rounded, widened
from npu_emu.ops.fused.registry import fused

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NZ_BYTES = 32


def _bits(tensor: Tensor) -> Tensor:
    """torch cannot index every dtype that a cache may have."""
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _first(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


def _like_first(tensor: Tensor, *_: Any) -> Tensor:
    return _copy(tensor)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _pages(cache: Tensor, nz: bool) -> Tensor:
    """A view whose first axes are the block and the token within it."""
    return _bits(cache.movedim(-2, 1) if nz else cache)


def _store(pages: Tensor, slots: Tensor, tokens: Tensor) -> None:
    """A negative slot marks padding."""
    slots, size = slots.flatten().long(), pages.shape[1]
    real = slots >= 0
    pages[slots[real] // size, slots[real] % size] = _bits(tokens).reshape(len(slots), *pages.shape[2:])[real]


@fused("npu_scatter_pa_kv_cache", fake=_nothing)
def scatter_pa_kv_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **options: Any
) -> None:
    """Compression (`compress_lens`, `compress_seq_offsets`, `seq_lens`) is not emulated."""
    for cache, tokens in ((key_cache, key), (value_cache, value)):
        _store(_pages(cache, options["cache_mode"] == "PA_NZ"), slots, tokens)


@fused("npu_scatter_pa_kv_cache_functional", fake=lambda *arguments, **_: tuple(map(_copy, arguments[2:4])))
def scatter_pa_kv_cache_functional(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """Compression is not emulated."""
    caches = _copy(key_cache), _copy(value_cache)
    scatter_pa_kv_cache(key, value, *caches, slots, **options)
    return caches


@fused("npu_scatter_pa_cache.value", fake=lambda *_, key_cache, **__: key_cache)
def scatter_pa_cache(key: Tensor, slots: Tensor, *, key_cache: Tensor, **compression: None) -> Tensor:
    """Compression is not emulated."""
    _store(_pages(key_cache, nz=False), slots, key)
    return key_cache


def _load(cache: Tensor, tables: Tensor, lengths: Tensor, offsets: Tensor | None, into: Tensor) -> None:
    pages = _pages(cache, nz=cache.shape[2:] != into.shape[1:])
    blocks, size = pages.shape[:2]
    sequence = torch.repeat_interleave(lengths)[: len(into)]
    token = torch.arange(len(sequence)) - (lengths.cumsum(0) - lengths)[sequence]
    column = token // size + (0 if offsets is None else offsets[sequence] // size)
    block = torch.nn.functional.pad(tables, (0, 1), value=-1)[sequence, column.clamp(max=tables.shape[1])]
    present = (block >= 0) & (block < blocks)
    found = pages.new_zeros(len(sequence), *pages.shape[2:])
    found[present] = pages[block[present], token[present] % size]
    _bits(into)[: len(found)] = found.view(len(found), *into.shape[1:])


@fused("npu_gather_pa_kv_cache", fake=_nothing)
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


@fused("npu_gather_pa_kv_cache_functional", fake=lambda *arguments, **_: tuple(map(_copy, arguments[4:])))
def gather_pa_kv_cache_functional(
    key_cache: Tensor, value_cache: Tensor, tables: Tensor, lengths: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    results = _copy(key), _copy(value)
    gather_pa_kv_cache(key_cache, value_cache, tables, lengths, *results, **options)
    return results


@fused("npu_scatter_nd_update_", fake=_first)
def scatter_nd_update_(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """An update at a negative index is dropped, with an `unverified` finding."""
    inside = (indices >= 0).all(-1)
    if not inside.all():
        message = "aclnnScatterNdUpdate does not define negative indices. Those updates were dropped here."
        findings.report("unverified", "npu::npu_scatter_nd_update_", message, confidence="unknown")
    _bits(x)[indices[inside].unbind(-1)] = _bits(updates)[inside]
    return x


@fused("npu_scatter_nd_update", fake=_like_first)
def scatter_nd_update(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return scatter_nd_update_(_copy(x), indices, updates)


@fused("scatter_update_", fake=_first)
def scatter_update_(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    if (indices < 0).any():
        raise IndexError("scatter_update takes no negative index: the chip would write outside the tensor.")
    batch, start = indices.unbind(1) if indices.dim() == 2 else (torch.arange(len(updates)), indices.reshape(-1))
    along = start[:, None] + torch.arange(updates.shape[axis])
    _bits(x).movedim(axis, 1)[batch[:, None], along] = _bits(updates).movedim(axis, 1)
    return x


@fused("scatter_update", fake=_like_first)
def scatter_update(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    return scatter_update_(_copy(x), indices, updates, axis)


def _store_latent(cache: Tensor, tokens: Tensor, index: Tensor, scale: Tensor | None, mode: str) -> None:
    batch, _, length, width = tokens.shape
    stored = (tokens if scale is None else (tokens * scale).round().clamp(-128, 127)).to(cache.dtype)
    if mode == "Norm":
        real = index >= 0
        cache[torch.arange(batch)[:, None].expand_as(index)[real], 0, index[real]] = stored[:, 0][real]
        return
    blocks, size = cache.shape[:2]
    if "BLK" in mode:
        token = torch.arange(length)
        starts = index.reshape(batch, math.ceil(length / size))[:, token // size]
        index = (starts // size * size + token % size).where(starts >= 0, -1)
    if nz := mode.endswith("NZ"):
        strip = _NZ_BYTES // cache.itemsize
        cache = cache.view(blocks, width // strip, size, strip)
    _store(_pages(cache, nz), index, stored)


def _latent_shapes(
    kv: Tensor, gamma: Tensor, cos: Tensor, sin: Tensor, index: Tensor, *caches: Tensor, v: Tensor | None, **_: Any
) -> tuple[Tensor, ...]:
    widths = (cos.shape[3], gamma.shape[0]) if v is None else (kv.shape[3], v.shape[3])
    return *map(torch.empty_like, caches), *(kv.new_empty(*kv.shape[:3], width) for width in widths)


@fused("npu_kv_rmsnorm_rope_cache", fake=_latent_shapes)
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
    """Offsets are not emulated. Without `is_output_kv` the last two results, unwritten on the chip, are zero."""
    normed, _ = root_mean_square_norm(kv[..., : len(gamma)], gamma, epsilon)
    if v is None:
        key, value = interleave_rope(widened(kv[..., len(gamma) :]), cos, sin), normed
    else:
        rope = cos.shape[3]
        key, value = (
            torch.cat([interleave_rope(normed[..., :rope], cos, sin), normed[..., rope:]], -1),
            widened(v).clone(),
        )
    _store_latent(k_cache, key, index, k_rope_scale, cache_mode)
    _store_latent(ckv_cache, value, index, c_kv_scale, cache_mode)
    if not is_output_kv:
        key, value = torch.zeros_like(key), torch.zeros_like(value)
    return k_cache, ckv_cache, rounded(key, kv), rounded(value, kv)
