"""What the chip refuses in the operators on key-value caches."""

from __future__ import annotations

import math

import torch

from npu_emu.api import Contract, constraints
from npu_emu_plugins._narrow import is_nz

_SCATTER = "Ascend/op-plugin: torch_npu-npu_scatter_pa_kv_cache.md"
_CANN = "hicann/ops-transformer: attention"
_NZ_BYTES = 32


def _holds_tokens(c: Contract, cache: str, tokens: str, *, nz: bool) -> None:
    c.same_dtype(tokens, cache)
    c.rank(cache, 4, 5 if nz else 4)  # the strips of each head may have an axis of their own
    if not c.kept(f"{cache}.rank", f"{tokens}.*rank", f"{tokens}.shape", "cache_mode.value"):
        return
    found, token = list(c[cache].shape), list(c[tokens].shape[1:])
    if nz:
        width = math.prod(token)
        fits, wanted = math.prod(found[1:-2]) * found[-1] == width, f"PA_NZ, [blocks, {width} / n, size, n]"
    else:
        fits, wanted = found[2:] == token, f"Norm, [blocks, size, {', '.join(map(str, token))}]"
    c.tiling(f"{cache}.shape", fits, f"The shape of {cache} must be, in the cache mode {wanted}, but is {found}.")
    strips = not (nz and fits and c.kept(f"{cache}.*")) or found[-1] * c[cache].itemsize == _NZ_BYTES
    text = f"In the cache mode PA_NZ the last axis of {cache} must hold {_NZ_BYTES} bytes."
    c.tiling(f"{cache}.strips", strips or not c.has("whole_strips"), text, fact="whole_strips")


def _strips_by_head(c: Contract) -> None:
    """In the cache mode PA_NZ, no strip may span two heads."""
    for name in ("key", "value"):
        cache, (_, heads, size) = c[f"{name}_cache"], c[name].shape
        text = f"In the cache mode PA_NZ each head of {name} must hold a multiple of {_NZ_BYTES} bytes."
        c.tiling(f"{name}.whole_strips", size * c[name].itemsize % _NZ_BYTES == 0, text, fact="strips_by_head")
        text = f"A {name}_cache of five dimensions must have the {heads} heads of {name} as its second."
        c.tiling(f"{name}_cache.heads", cache.dim() == 4 or cache.shape[1] == heads, text, fact="strips_by_head")
    keys, values = ((len(c[name]), c[name].shape[-2]) for name in ("key_cache", "value_cache"))
    text = "In the cache mode PA_NZ both caches must have one number of blocks and one block size."
    c.tiling("value_cache.nz_blocks", keys == values, text, fact="strips_by_head")


def _uncompressed(c: Contract) -> None:
    for name in ("compress_lens", "compress_seq_offsets", "seq_lens"):
        c.emulated(f"{name}.given", c[name] is None, f"The argument {name}")
    text = "compressLens and seqLens are required when key has 4 dimensions."
    if c.require("key.uncompressed_rank", c["key"].dim() != 4, text) and c.rank("key", 3):
        tokens, given = len(c["key"]), c["slot_mapping"].numel()
        c.shape("slot_mapping", [max(tokens, given) if c.has("spare_slots") else tokens], tiling=True)


@constraints(
    "npu_scatter_pa_kv_cache",
    "npu_scatter_pa_kv_cache_functional",
    kernel="aclnnScatterPaKvCache",
    source=_SCATTER,
    advice="cache_mode defaults to 'PA_NZ'. Pass 'Norm' for caches shaped [blocks, block size, heads, head size].",
)
def scatter_pa_kv_cache(c: Contract) -> None:
    """a slot for each token, and caches of the tokens' dtypes that are shaped as cache_mode says"""
    mode = c["cache_mode"]
    _uncompressed(c)
    if mode != "PA_NZ":
        c.same_dtype("key", "value")
    if c.kept("key.*rank"):
        c.shape("value", [*c["key"].shape[:2], *c["value"].shape[-1:]], tiling=True)
    for name in ("key", "value"):
        _holds_tokens(c, f"{name}_cache", name, nz=mode == "PA_NZ")
    if mode == "PA_NZ" and c.has("strips_by_head") and c["key"].numel() and c.kept("*rank", "*.shape"):
        _strips_by_head(c)
    dense = all(c[name].is_contiguous() for name in ("key", "value", "slot_mapping"))
    c.doubt("inputs.contiguous", dense, "inputs that are not contiguous are documented as unsupported.")


@constraints("npu_scatter_pa_cache.value", kernel="aclnnScatterPaCache", source=f"{_CANN}/scatter_pa_cache")
def scatter_pa_cache(c: Contract) -> None:
    """one dtype, one slot for each token, and a cache of [blocks, block size, heads, head size]"""
    _uncompressed(c)
    _holds_tokens(c, "key_cache", "key", nz=False)


@constraints(
    "npu_gather_pa_kv_cache",
    "npu_gather_pa_kv_cache_functional",
    kernel="aclnnGatherPaKvCache",
    source=f"{_CANN}/gather_pa_kv_cache",
)
def gather_pa_kv_cache(c: Contract) -> None:
    """caches shaped as their format says, results in their dtypes, and a row of the table for each sequence"""
    nz = is_nz(c["key_cache"])
    for name in ("key", "value"):
        _holds_tokens(c, f"{name}_cache", name, nz=nz)
        # The kernel sees shapes but no formats.
        c.emulated(
            f"{name}_cache.nz_shape",
            not nz or c[f"{name}_cache"].shape[2:] != c[name].shape[1:],
            "An NZ cache with the shape of ND",
        )


def _latent_cache(c: Contract, cache: str, scale: str, width: int) -> None:
    if c.rank(cache, 4, tiling=True) and c.kept("k_cache.rank", "cache_mode.value"):
        blocks, size, length, _ = c["k_cache"].shape
        leading = [max(blocks, len(c["kv"])), 1, length] if c["cache_mode"] == "Norm" else [blocks, size, 1]
        c.shape(cache, [*leading, width], tiling=True)
    if c[scale] is not None:
        c.tiling(f"{scale}.size", c[scale].numel() in (1, width), f"{scale} must have {width} elements.")


@constraints(
    "npu_kv_rmsnorm_rope_cache",
    kernel="aclnnKvRmsNormRopeCache",
    source="Ascend/op-plugin: torch_npu-npu_kv_rmsnorm_rope_cache.md",
)
def kv_rmsnorm_rope_cache(c: Contract) -> None:
    """kv is [B, 1, S, 512 + 64], and the caches and index are shaped as cache_mode says"""
    kv, mode, v = c["kv"], c["cache_mode"], c["v"]
    c.emulated("offsets.given", c["k_rope_offset"] is None and c["c_kv_offset"] is None, "A quantisation offset")
    c.same_dtype("kv", "gamma", "cos", "sin", "v")
    for cache, scale in ("k_cache", "k_rope_scale"), ("ckv_cache", "c_kv_scale"):
        if c.kept("kv.dtype"):
            c.dtype_in(f"{cache}.dtype", c[cache].dtype, cache, [kv.dtype if c[scale] is None else torch.int8])
    if not c.kept("*.rank"):
        return
    batch, length = len(kv), kv.shape[2]
    normed, rope = len(c["gamma"]), c["cos"].shape[-1]
    c.shape("kv", [batch, 1, length, normed + rope if v is None else normed], tiling=True)
    for fact, applies in ("sizes", v is None), ("sizes_with_v", v is not None):
        if applies and c.kept("kv.shape"):
            found = f"{normed}+{rope}" if v is None else f"{normed}+{rope}+{v.shape[-1]}"
            text = f"The last axes of gamma, cos (and v) must be {c.fact(fact)}, not {found}."
            c.tiling(fact, c.among(fact, found), text)
    if not c.kept("kv.shape"):  # the sizes are in doubt
        return
    if c.shape("cos", [batch, 1, 1 if c["cos"].shape[2] == 1 else length, rope], tiling=True):
        c.shape("sin", c["cos"].shape, tiling=True)
    _latent_cache(c, "k_cache", "k_rope_scale", rope if v is None else normed)
    _latent_cache(c, "ckv_cache", "c_kv_scale", normed if v is None else v.shape[-1])
    if c.kept("k_cache.rank", "cache_mode.value"):
        entries = math.ceil(length / max(c["k_cache"].shape[1], 1)) if "BLK" in mode else length
        text = f"index must have {batch * entries} elements, but its shape is {list(c['index'].shape)}."
        c.tiling("index.shape", c["index"].numel() == batch * entries, text)
