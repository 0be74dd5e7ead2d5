import itertools

import pytest
import torch
import torch_npu
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_emu
from fused.support.formulas import assert_rounds_to, check_fakes, on_npu, ones, shapes

dtypes = st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.int8])


def values(*shape, dtype=torch.float16):
    return torch.randint(-99, 99, shape).to(dtype)


def in_strips(cache):
    """[blocks, size, heads, head size] in the arrangement PA_NZ."""
    return torch.stack(cache.flatten(2).split(32 // cache.itemsize, 2), 1)


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_device=False)


@settings(max_examples=15)
@given(shapes(3, 3), dtypes.filter(lambda each: each.itemsize < 4), st.sampled_from([None, "Norm", "PA_NZ"]))
def test_scatter_pa_kv_cache(sizes, dtype, mode):
    blocks, size, heads = sizes
    slots = torch.randperm(blocks * size + 1)[: min(5, blocks * size)] - 1
    tokens = [values(len(slots), heads, width, dtype=dtype) for width in (32, 64)]
    caches = [values(blocks, size, heads, width, dtype=dtype) for width in (32, 64)]
    arranged = in_strips if mode == "PA_NZ" else torch.clone
    ours = on_npu([*tokens, *map(arranged, caches), slots])
    for (cache, new), (at, slot) in itertools.product(zip(caches, tokens, strict=True), enumerate(slots)):
        if slot >= 0:
            cache.flatten(0, 1)[slot] = new[at]
    wanted = list(map(arranged, caches))
    assert_equal(torch_npu.npu_scatter_pa_kv_cache_functional(*ours, cache_mode=mode), wanted)
    torch_npu.npu_scatter_pa_kv_cache(*ours, cache_mode=mode)
    assert_equal(ours[2:4], wanted)


def test_only_950_scatters_float32():
    def scattered():
        key, caches = ones(1, 1, 8).float(), torch.zeros(2, 1, 2, 1, 8).npu()
        torch_npu.npu_scatter_pa_kv_cache(key, key * 2, *caches, ones(1).int(), cache_mode="Norm")
        return caches[..., 0].flatten().tolist()

    with npu_emu.use("ascend950"):
        assert scattered() == [0, 1, 0, 2]
    with npu_emu.use("ascend910b"), pytest.raises(RuntimeError, match="not implemented for DT_FLOAT,"):
        scattered()


def test_spare_slots_are_passed_over_and_tiled_caches_may_differ_in_dtype():
    key, value = ones(1, 1, 32, dtype=torch.int8), ones(1, 1, 16) * 2
    caches = [each.new_zeros(1, 1, 2, each.shape[2]) for each in (key, value)]
    torch_npu.npu_scatter_pa_kv_cache(key, value, *caches, torch.tensor([1, 0]).npu())
    assert [each[..., 0].flatten().tolist() for each in caches] == [[0, 1], [0, 2]]


def test_the_strips_of_each_head_may_have_an_axis_of_their_own():
    key, slots = values(3, 2, 64, dtype=torch.int8), torch.tensor([5, 0, 2])
    wanted = torch.zeros(2, 4, 2, 64, dtype=torch.int8)
    caches = [in_strips(wanted).unflatten(1, (2, 2)).npu() for _ in range(2)]
    wanted.flatten(0, 1)[slots] = key
    torch_npu.npu_scatter_pa_kv_cache(key.npu(), key.npu(), *caches, slots.npu())
    assert_equal([each.flatten(1, 2) for each in caches], [in_strips(wanted)] * 2)


def test_one_cache_of_float8():
    with npu_emu.use("ascend950"):
        key, cache = (
            values(2, 1, 4, dtype=torch.float8_e4m3fn),
            torch.zeros(2, 2, 1, 4, dtype=torch.float8_e4m3fn).npu(),
        )
        assert torch_npu.npu_scatter_pa_cache(key.npu(), torch.tensor([3, 2]).npu(), key_cache=cache) is cache
        assert_equal(cache.cpu().float(), torch.stack([key.float() * 0, key.float().flip(0)]))


@settings(max_examples=15)
@given(st.lists(st.integers(0, 8), min_size=1, max_size=3), st.booleans(), st.booleans(), st.booleans())
def test_gather_pa_kv_cache(lengths, cumulative, offset, nz):
    caches, tables = [values(5, 4, 2, width) for width in (16, 32)], torch.randint(5, (len(lengths), 3)).int()
    skipped = torch.randint(2, (len(lengths),)).int() * offset
    wanted = [
        torch.cat([cache[row[skip:]].flatten(0, 1)[:n] for row, skip, n in zip(tables, skipped, lengths, strict=True)])
        for cache in caches
    ]
    counts = torch.tensor([0, *itertools.accumulate(lengths)] if cumulative else lengths).int()
    with npu_emu.use("ascend910b"):
        torch.npu.config.allow_internal_format = True
        caches = [torch_npu.npu_format_cast(in_strips(each).npu(), 29) if nz else each.npu() for each in caches]
        ours = [*caches, *on_npu([tables, counts, *map(torch.zeros_like, wanted)])]
        options = {"seq_offset": (4 * skipped).npu() if offset else None, "is_seq_lens_cumsum": cumulative}
        assert_equal(torch_npu.npu_gather_pa_kv_cache_functional(*ours, **options), wanted)
        torch_npu.npu_gather_pa_kv_cache(*ours, **options)
        assert_equal(ours[4:], wanted)


def test_missing_blocks_read_as_zeros():
    cache, key, value = ones(1, 1, 1, 1), ones(4, 1, 1) * 5, ones(4, 1, 1)
    torch_npu.npu_gather_pa_kv_cache(cache, cache, *on_npu([torch.tensor([[0, -1]]), torch.tensor([3])]), key, value)
    assert key.flatten().tolist() == [1, 0, 0, 5]


@settings(max_examples=15)
@given(shapes(1, 3), shapes(0, 2), dtypes)
def test_scatter_nd_update(outer, inner, dtype):
    x = values(*outer, *inner, dtype=dtype)
    indices = torch.ones(outer).nonzero()[::2].flip(0)
    updates = values(len(indices), *inner, dtype=dtype)
    ours, before = on_npu([x, indices, updates]), x.clone()
    for index, update in zip(indices.tolist(), updates, strict=True):
        x[tuple(index)] = update
    assert_equal([torch_npu.npu_scatter_nd_update(*ours), ours[0]], [x, before])
    assert torch_npu.npu_scatter_nd_update_(*ours) is ours[0]
    assert_equal(ours[0], x)


def test_a_negative_index_does_not_wrap_around():
    with npu_emu.record() as findings:
        result = torch_npu.npu_scatter_nd_update(ones(3), torch.tensor([[-1], [0]]).npu(), ones(2) * 7)
    assert result.tolist() == [7, 1, 1] and "unverified" in [each.kind for each in findings]
    with pytest.raises(npu_emu.NotEmulatedError, match="which is outside"):
        torch_npu.scatter_update(ones(1, 3), torch.tensor([-1]).npu(), ones(1, 1), 1)


@settings(max_examples=15)
@given(shapes(2), st.data(), st.booleans(), dtypes)
def test_scatter_update(shape, data, paired, dtype):
    axis = data.draw(st.integers(1 - len(shape), len(shape) - 1).filter(bool))
    updates, length = values(*shape, dtype=dtype), shape[axis]
    shape[axis] += 3
    x, starts = values(*shape, dtype=dtype), torch.randint(4, shape[:1])
    rows = torch.randperm(shape[0]) if paired else torch.arange(shape[0])
    ours, before = on_npu([x, torch.stack([rows, starts], 1) if paired else starts, updates]), x.clone()
    for row, start, update in zip(rows, starts, updates, strict=True):
        x[row : row + 1].narrow(axis, start, length).copy_(update)
    assert_equal([torch_npu.scatter_update(*ours, axis), ours[0]], [x, before])
    torch_npu.scatter_update_(*ours, axis)
    assert_equal(ours[0], x)


@pytest.mark.parametrize("mode", ["Norm", "PA", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"])
@pytest.mark.parametrize("quantized", [False, True])
def test_kv_rmsnorm_rope_cache(mode, quantized):
    kv, gamma, angle = torch.randn(2, 1, 3, 576).half(), torch.randn(512).half(), torch.randn(2, 1, 3, 32)
    cos, sin = (each.repeat(1, 1, 1, 2).half() for each in (angle.cos(), angle.sin()))
    turned = torch.view_as_complex(kv[..., 512:].double().unflatten(3, (32, 2)))
    turned = turned * torch.complex(cos.double(), sin.double())[..., :32]
    wanted = (
        torch.cat([turned.real, turned.imag], 3),
        torch.rms_norm(kv[..., :512].double(), [512], gamma.double(), 1e-5),
    )
    slots = torch.tensor([[0, 1, 2], [4, 5, 6]])
    index = slots % 4 if mode == "Norm" else slots[:, 0] if "BLK" in mode else slots.flatten()
    dtype, outer = torch.int8 if quantized else torch.float16, (2, 1, 4) if mode == "Norm" else (2, 4, 1)
    with npu_emu.use("ascend950" if quantized and mode == "Norm" else "ascend910b"):  # the others refuse that
        caches = [torch.zeros(*outer, width, dtype=dtype).npu() for width in (64, 512)]
        scales = {"k_rope_scale": ones(64).float() * 4, "c_kv_scale": ones(512).float() * 4} if quantized else {}
        arguments = *on_npu([kv, gamma, cos, sin, index]), *caches
        results = torch_npu.npu_kv_rmsnorm_rope_cache(*arguments, cache_mode=mode, is_output_kv=True, **scales)
        check_fakes(torch.ops.npu.npu_kv_rmsnorm_rope_cache, *arguments, cache_mode=mode, **scales)
        assert_equal(results[:2], caches)
        for cache, result, exact in zip(caches, results[2:], wanted, strict=True):
            assert_rounds_to(result, exact)
            pages = torch.zeros(2, 4, 1, exact.shape[3], dtype=dtype)
            pages[:, :3] = ((exact * 4).round() if quantized else result.cpu()).transpose(1, 2)
            assert_equal(cache.flatten(), (in_strips(pages) if "NZ" in mode else pages).flatten())


@pytest.mark.parametrize(("mode", "outer", "index"), [("Norm", (2, 1, 2), [1]), ("PA", (2, 2, 1), [[1]])])
def test_a_latent_cache_may_have_spare_batches_and_its_index_any_shape(mode, outer, index):
    caches, table = [ones(*outer, width) * 0 for width in (64, 512)], ones(1, 1, 1, 64)
    arguments = ones(1, 1, 1, 576), ones(512), table, table, torch.tensor(index).npu()
    torch_npu.npu_kv_rmsnorm_rope_cache(*arguments, *caches, cache_mode=mode)
    assert caches[1][..., 0].flatten().tolist() == [0, 1, 0, 0]


def test_fakes():
    key, cache, slots, ops = values(2, 2, 16), values(3, 4, 2, 16), torch.tensor([1, 0]), torch.ops.npu
    check_fakes(ops.npu_scatter_pa_kv_cache_functional, key, key, cache, cache, slots, cache_mode="Norm")
    check_fakes(ops.npu_gather_pa_kv_cache_functional, cache, cache, slots[:, None], slots, key, key)
    check_fakes(ops.npu_scatter_pa_cache, key, slots, key_cache=cache)
    for suffix in ("", "_"):
        check_fakes(getattr(ops, f"npu_scatter_nd_update{suffix}"), key, slots[:, None], key)
        check_fakes(getattr(ops, f"scatter_update{suffix}"), key, slots, key[:, :1], 1)


def scatter(cache, slots=2, **options):
    key = ones(2, 2, 16)
    return torch_npu.npu_scatter_pa_kv_cache(key, key, cache, cache.clone(), ones(slots).int(), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scatter(ones(3, 4, 2, 16)), "cache mode PA_NZ"),
        (lambda: scatter(ones(3, 2, 4, 16), cache_mode="Norm"), "cache mode Norm"),
        (lambda: scatter(ones(3, 2, 4, 16).float()), "same dtype"),
        (lambda: scatter(ones(3, 2, 4, 16), slots=1), "shape of slot_mapping"),
        (lambda: torch_npu.npu_scatter_nd_update_(ones(4, 5), ones(2).int(), ones(2, 5)), "indices must have 2 to 8"),
        (lambda: torch_npu.npu_scatter_nd_update_(ones(4, 5), ones(2, 1).int(), ones(5)), r"must be \[2, 5\]"),
        (lambda: torch_npu.npu_scatter_nd_update_(ones(4), ones(2, 1).int(), ones(2).float()), "same dtype"),
        (lambda: torch_npu.scatter_update(ones(2, 5), ones(2).int(), ones(2, 1), 0), "not 0"),
        (lambda: torch_npu.scatter_update(ones(2, 5, 3), ones(2).int(), ones(2, 1, 1), 1), "shape of updates"),
        (lambda: torch_npu.scatter_update(ones(2, 5).long(), ones(2).int(), ones(2, 1).long(), 1), "DT_INT64"),
    ],
)
def test_refusals(call, message):
    with npu_emu.use("ascend910b"), pytest.raises(RuntimeError, match=message):
        call()


def test_compression_is_a_gap():
    with pytest.raises(npu_emu.NotEmulatedError, match="compress_lens"):
        scatter(ones(3, 2, 4, 16), compress_lens=ones(2).int())
