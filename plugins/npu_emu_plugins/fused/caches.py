"""What the chip refuses in the operators on key-value caches."""

from __future__ import annotations

import math

import torch

from ._agreement import rank, same_dtype, shape
from ._contract import Contract, constraints
from ._narrow import is_nz

_SCATTER = "Ascend/op-plugin: torch_npu-npu_scatter_pa_kv_cache.md"
_NZ_BYTES = 32
_LATENT_MODES = ("Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")


def _holds_tokens(c: Contract, cache: str, tokens: str, *, nz: bool) -> None:
    same_dtype(c, tokens, cache)
    rank(c, cache, 4, 5 if nz else 4)  # the strips of each head may have an axis of their own
    found, token = list(c[cache].shape), list(c[tokens].shape[1:])
    if nz:
        width = math.prod(token)
        fits, wanted = math.prod(found[1:-2]) * found[-1] == width, f"PA_NZ, [blocks, {width} / n, size, n]"
    else:
        fits, wanted = found[2:] == token, f"Norm, [blocks, size, {', '.join(map(str, token))}]"
    c.tiling(fits, f"The shape of {cache} must be, in the cache mode {wanted}, but is {found}.")
    strips = not nz or found[-1] * c[cache].itemsize == _NZ_BYTES
    c.doubt(strips, f"in the cache mode PA_NZ the last axis of {cache} holds {_NZ_BYTES} bytes.")


def _uncompressed(c: Contract) -> None:
    for name in ("compress_lens", "compress_seq_offsets", "seq_lens"):
        c.emulated(c[name] is None, f"The argument {name}")
    c.require(c["key"].dim() != 4, "compressLens and seqLens are required when key has 4 dimensions.")
    rank(c, "key", 3, 3)
    shape(c, "slot_mapping", c["key"].shape[:1], tiling=True)


@constraints(
    "npu_scatter_pa_kv_cache",
    "npu_scatter_pa_kv_cache_functional",
    kernel="aclnnScatterPaKvCache",
    source=_SCATTER,
    advice="cache_mode defaults to 'PA_NZ'. Pass 'Norm' for caches shaped [blocks, block size, heads, head size].",
)
def scatter_pa_kv_cache(c: Contract) -> None:
    """one dtype, one slot for each token, and caches shaped as cache_mode says"""
    mode = c["cache_mode"]
    c.require(mode in (None, "Norm", "PA_NZ"), f"cacheMode must be Norm or PA_NZ, not {mode}.")
    _uncompressed(c)
    same_dtype(c, "key", "value")
    shape(c, "value", [*c["key"].shape[:2], *c["value"].shape[-1:]], tiling=True)
    for name in ("key", "value"):
        _holds_tokens(c, f"{name}_cache", name, nz=mode == "PA_NZ")
    dense = all(c[name].is_contiguous() for name in ("key", "value", "slot_mapping"))
    c.doubt(dense, "inputs that are not contiguous are documented as unsupported.")


@constraints("npu_scatter_pa_cache.value", kernel="aclnnScatterPaCache", source=_SCATTER)
def scatter_pa_cache(c: Contract) -> None:
    """one dtype, one slot for each token, and a cache of [blocks, block size, heads, head size]"""
    _uncompressed(c)
    _holds_tokens(c, "key_cache", "key", nz=False)


@constraints(
    "npu_gather_pa_kv_cache",
    "npu_gather_pa_kv_cache_functional",
    kernel="aclnnGatherPaKvCache",
    source="Ascend/op-plugin: GatherPaKvCacheKernelNpuOpApi.cpp, test_npu_gather_pa_kv_cache.py",
)
def gather_pa_kv_cache(c: Contract) -> None:
    """caches shaped as their format says, results in their dtypes, and a row of the table for each sequence"""
    nz = is_nz(c["key_cache"])
    for name in ("key", "value"):
        _holds_tokens(c, f"{name}_cache", name, nz=nz)
        # The kernel sees shapes but no formats.
        c.emulated(not nz or c[f"{name}_cache"].shape[2:] != c[name].shape[1:], "An NZ cache with the shape of ND")
    rank(c, "block_tables", 2, 2)
    rank(c, "seq_lens", 1, 1)
    sequences, rows = c["seq_lens"].numel() - c["is_seq_lens_cumsum"], len(c["block_tables"])
    c.tiling(sequences <= rows, f"seqLens has {sequences} sequences, but blockTables {rows} rows.")
    if (offsets := c["seq_offset"]) is not None:
        rank(c, "seq_offset", 1, 1)
        c.tiling(len(offsets) >= sequences, f"seqOffset must have {sequences} elements.")


@constraints(
    "npu_scatter_nd_update",
    "npu_scatter_nd_update_",
    kernel="aclnnScatterNdUpdate",
    source="hicann/ops-nn: index/scatter_nd_update",
)
def scatter_nd_update(c: Contract) -> None:
    """indices has 2 or more dimensions, and updates has the input's dtype and one slice for each index"""
    x, indices = c["input"], c["indices"]
    same_dtype(c, "input", "updates")
    rank(c, "input", 1, 8)
    rank(c, "indices", 2, 8)
    depth, most = indices.shape[-1], min(x.dim(), 7)
    c.require(1 <= depth <= most, f"The last axis of indices must be 1 to {most} long, but is {depth}.")
    shape(c, "updates", indices.shape[:-1] + x.shape[depth:])


@constraints(
    "scatter_update", "scatter_update_", kernel="aclnnInplaceScatterUpdate", source="hicann/ops-nn: index/scatter"
)
def scatter_update(c: Contract) -> None:
    """updates is like the data but shorter on the batch and the axis, which is not 0; one index for each of its rows"""
    x, indices, updates, axis = c["input"], c["indices"], c["updates"], c["axis"]
    same_dtype(c, "input", "updates")
    c.require(x.numel() and indices.numel() and updates.numel(), "data, indices and updates must not be empty.")
    rank(c, "input", 2, 8)
    rank(c, "updates", x.dim(), x.dim())
    rank(c, "indices", 0, 2)
    detail = f"axis must be in ({-x.dim()}, {x.dim()}) and not 0, but is {axis}."
    c.tiling(0 < abs(axis) < x.dim(), detail)
    c.require(indices.dim() or len(updates) == 1, "With a scalar index, updates must have a batch of 1.")
    shape(c, "indices", [len(updates), 2][: indices.dim()], tiling=True)
    sizes = enumerate(zip(x.shape, updates.shape, strict=False))
    wanted = [min(pair) if at in (0, axis % x.dim()) else pair[0] for at, pair in sizes]
    shape(c, "updates", wanted, tiling=True)


def _latent_cache(c: Contract, cache: str, scale: str, width: int) -> None:
    c.dtype(c[cache], cache, [c["kv"].dtype if c[scale] is None else torch.int8])
    rank(c, cache, 4, 4, tiling=True)
    if c["cache_mode"] == "Norm":
        shape(c, cache, [len(c["kv"]), 1, c[cache].shape[2], width], tiling=True)
    else:
        shape(c, cache, [*c["k_cache"].shape[:2], 1, width], tiling=True)
    if c[scale] is not None:
        c.tiling(c[scale].numel() in (1, width), f"{scale} must have {width} elements.")


@constraints(
    "npu_kv_rmsnorm_rope_cache",
    kernel="aclnnKvRmsNormRopeCache",
    source="Ascend/op-plugin: torch_npu-npu_kv_rmsnorm_rope_cache.md",
)
def kv_rmsnorm_rope_cache(c: Contract) -> None:
    """kv is [B, 1, S, 512 + 64], and the caches and index are shaped as cache_mode says"""
    kv, mode, v = c["kv"], c["cache_mode"], c["v"]
    for name, axes in (("kv", 4), ("gamma", 1), ("cos", 4)):
        c.check(c[name].dim() == axes, f"{axes}D tensor expected for input {name}")
    c.emulated(c["k_rope_offset"] is None and c["c_kv_offset"] is None, "A quantisation offset")
    c.tiling(mode in _LATENT_MODES, f"cacheMode must be one of {', '.join(_LATENT_MODES)}, not {mode}.")
    same_dtype(c, "kv", "gamma", "cos", "sin", "v")
    if v is not None:
        rank(c, "v", 4, 4, tiling=True)
    batch, length = len(kv), kv.shape[2]
    normed, rope = len(c["gamma"]), c["cos"].shape[-1]
    shape(c, "kv", [batch, 1, length, normed + rope if v is None else normed], tiling=True)
    fact, found = ("sizes", f"{normed}+{rope}") if v is None else ("sizes_with_v", f"{normed}+{rope}+{v.shape[-1]}")
    c.tiling(c.among(fact, found), f"The last axes of gamma, cos (and v) must be {c.fact(fact)}, not {found}.")
    shape(c, "cos", [batch, 1, 1 if c["cos"].shape[2] == 1 else length, rope], tiling=True)
    shape(c, "sin", c["cos"].shape, tiling=True)
    _latent_cache(c, "k_cache", "k_rope_scale", rope if v is None else normed)
    _latent_cache(c, "ckv_cache", "c_kv_scale", normed if v is None else v.shape[-1])
    entries = math.ceil(length / c["k_cache"].shape[1]) if "BLK" in mode else length
    shape(c, "index", [batch, length] if mode == "Norm" else [batch * entries], tiling=True)
