import pytest
import torch
import torch_npu
from hypothesis import given, settings
from hypothesis import strategies as st

import npu_emu
from fused.support.formulas import check_backward, check_fakes, check_formula, floats, on_npu, ones, shapes

MODES = ["half", "interleave", "quarter", "interleave-half"]


def turning_matrix(size, mode):
    gap = {"interleave": 1, "quarter": size // 4}.get(mode, size // 2)
    matrix = torch.zeros(size, size, dtype=torch.float64)
    for first in (at for at in range(size) if at // gap % 2 == 0):
        matrix[first, first + gap], matrix[first + gap, first] = 1, -1
    return matrix


def rotary(x, cos, sin, mode="half"):
    size = x.shape[-1]
    if mode == "interleave-half":
        x = x[..., sorted(range(size), key=lambda at: at % 2)]
    return x * cos + x @ turning_matrix(size, mode) * sin


@settings(max_examples=25)
@given(shapes(2, 3), st.lists(st.booleans(), min_size=3, max_size=3), st.sampled_from(MODES), floats)
def test_rotary_mul(outer, shared, mode, dtype):
    table = [1 if share else size for size, share in zip(outer, shared, strict=False)]
    tensors = (torch.randn(*shape, 8).to(dtype) for shape in (outer, table, table))
    with npu_emu.use("ascend950"):
        check_formula(torch_npu.npu_rotary_mul, rotary, *tensors, mode, gradients=[0, 1, 2])


@pytest.mark.parametrize("table", [(1, 1, 5), (2, 1, 5), (2, 3, 5), (1, 3, 1), (2, 3, 1), (2, 1, 1), (1, 1, 1)])
def test_documented_layouts_run_on_910b(table):
    with npu_emu.use("ascend910b"):
        check_formula(torch_npu.npu_rotary_mul, rotary, torch.randn(2, 3, 5, 8), *torch.randn(2, *table, 8))


def test_tables_are_rounded_to_the_dtype_of_the_input():
    x, table = torch.randn(1, 4, 2, 8).bfloat16().npu(), torch.randn(1, 4, 1, 8).npu()
    assert torch.equal(torch_npu.npu_rotary_mul(x, table, table), torch_npu.npu_rotary_mul(x, *[table.bfloat16()] * 2))


def test_a_rotate_matrix_replaces_the_mode():
    tensors, matrix = torch.randn(3, 1, 2, 3, 8), turning_matrix(8, "quarter").float()
    check_formula(torch_npu.npu_rotary_mul, lambda *each, rotate: rotary(*each, "quarter"), *tensors, rotate=matrix)


@pytest.mark.parametrize("mode", MODES)
def test_rotary_mul_backward(mode):
    with npu_emu.use("ascend950"):
        check_backward(
            lambda *each: torch_npu.npu_rotary_mul_backward(*each, mode),
            lambda *each: torch_npu.npu_rotary_mul(*each, mode),
            torch.randn(2, 3, 2, 8),
            *torch.randn(2, 1, 3, 1, 8),
        )


@settings(max_examples=6)
@given(shapes(3, 3), st.booleans())
def test_interleave_rope(outer, shared):
    x, tables = torch.randn(*outer, 64).half(), torch.randn(2, outer[0], 1, 1 if shared else outer[2], 64).half()
    with npu_emu.use("ascend910b"):
        check_formula(torch_npu.npu_interleave_rope, lambda *each: rotary(*each, "interleave-half"), x, *tables)


@settings(max_examples=15)
@given(st.sampled_from(["BSND", "SBND", "BNSD", "TND"]), shapes(2, 2), st.sampled_from(MODES[:3]), st.booleans())
def test_apply_rotary_pos_emb(layout, sizes, mode, partial):
    def made(heads, width=16):
        return torch.randn([{"N": heads, "D": width, "B": sizes[0]}.get(axis, sizes[1]) for axis in layout])

    def formula(query, key, cos, sin, *_):
        for x in (query, key):
            x[..., :width] = rotary(x[..., :width], cos, sin, mode)
        return query, key

    width = 8 if partial else 16
    with npu_emu.use("ascend950"):
        tensors = made(4), made(2), made(1, width), made(1, width)
        check_formula(torch_npu.npu_apply_rotary_pos_emb, formula, *tensors, layout, mode)


def test_apply_rotary_pos_emb_works_in_place():
    query, key, table = on_npu([torch.randn(1, 3, heads, 128) for heads in (4, 2, 1)])
    wanted = tuple(torch_npu.npu_rotary_mul(x, table, table) for x in (query, key))
    torch_npu.npu_apply_rotary_pos_emb(query, key, table, table)
    torch.testing.assert_close((query, key), wanted)


def mrope(positions, query, key, cache, head_size, mrope_section, rotary_mode, cache_mode):
    """Multiplies each pair of features, as a complex number, by its entry of the cache."""
    half, positions = cache.shape[1] // 2, torch.atleast_2d(positions)
    for at in range(half):
        if not mrope_section:
            row = 0
        elif cache_mode == "interleave":
            row = at % 3 if at < 3 * mrope_section[1] else 0
        else:
            row = int((torch.tensor(mrope_section).cumsum(0) <= at).sum())
        turn = torch.complex(cache[positions[row], at], cache[positions[row], half + at])[:, None]
        real, imaginary = (at, half + at) if rotary_mode == "half" else (2 * at, 2 * at + 1)
        for x in (query, key):
            turned = torch.complex(x[:, real::head_size], x[:, imaginary::head_size]) * turn
            x[:, real::head_size], x[:, imaginary::head_size] = turned.real, turned.imag
    return query, key


@settings(max_examples=15)
@given(
    st.integers(1, 5),
    st.sampled_from([None, [16, 24, 24], [24, 20, 20], [8, 12, 12], [16] * 4]),
    st.sampled_from(MODES[:2]),
    st.sampled_from(["default", "interleave"]),
    floats,
)
def test_mrope(tokens, sections, mode, cache_mode, dtype):
    positions = torch.randint(9, (len(sections), tokens) if sections else (tokens,))
    tensors = (torch.randn(shape).to(dtype) for shape in ((tokens, 256), (tokens, 128), (9, 2 * sum(sections or [32]))))
    options = {"rotary_mode": mode, "cache_mode": "default" if sections == [16] * 4 else cache_mode}
    with npu_emu.use("ascend910b"):
        check_formula(torch_npu.npu_mrope, mrope, positions, *tensors, 128, mrope_section=sections, **options)


def test_fakes():
    x, table, ops = torch.randn(2, 3, 4, 64).half().transpose(1, 2), torch.randn(2, 1, 3, 64).half(), torch.ops.npu
    check_fakes(ops.npu_rotary_mul, x, table, table)
    check_fakes(ops.npu_rotary_mul_backward, x, x, table, table)
    check_fakes(ops.npu_interleave_rope, x, table, table)
    check_fakes(ops.npu_apply_rotary_pos_emb, x, x, x[:, :, :1], x[:, :, :1])
    check_fakes(ops.npu_mrope, torch.arange(3), x[0, 0], x[0, 1], x[0, 2], 64)


def rotary_mul(x, table, *rest):
    return torch_npu.npu_rotary_mul(ones(*x), ones(*table), ones(*table), *rest)


def apply_rotary(x, table, *rest):
    return torch_npu.npu_apply_rotary_pos_emb(ones(*x), ones(*x), ones(*table), ones(*table), *rest)


def small_mrope(positions, head_size, **options):
    return torch_npu.npu_mrope(
        ones(*positions).long(), ones(2, 64), ones(2, 64), ones(4, head_size), head_size, **options
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rotary_mul((1, 2, 2, 8), (1, 2, 1, 8), "quarter"), "should be half or interleave, but got quarter"),
        (lambda: rotary_mul((1, 2, 2, 7), (1, 2, 1, 7)), "must be an even number"),
        (lambda: rotary_mul((1, 2, 2, 8), (1, 2, 1, 4)), r"x \[8\] and cos \[4\]"),
        (lambda: rotary_mul((1, 2, 2, 1024), (1, 2, 1, 1024)), "less than 896"),
        (lambda: rotary_mul((1, 2, 2, 8), (2, 8)), "r1 must have 4 dimensions"),
        (lambda: rotary_mul((1, 2, 2, 8), (1, 3, 1, 8)), "is not supported"),
        (lambda: rotary_mul((2, 2, 2, 8), (1, 2, 2, 8)), "unknow input layout"),
        (lambda: rotary_mul((2, 2, 2, 8), (2, 2, 1, 8), "interleave"), "is not supported"),
        (lambda: apply_rotary((1, 2, 2, 32), (1, 2, 1, 32)), "must be 64,128"),
        (lambda: apply_rotary((1, 2, 2, 64), (1, 1, 2, 64), "BNSD"), "layout must be"),
        (lambda: apply_rotary((2, 2, 2, 64), (1, 2, 1, 64)), "shape of cos"),
        (lambda: torch_npu.npu_interleave_rope(*[ones(1, 1, 2, 128)] * 3), "hiddenDim must be 64"),
        (lambda: torch_npu.npu_interleave_rope(*[ones(1, 2, 2, 64)] * 3), "numHead must be 1"),
        (lambda: small_mrope([2], 16), "multiples of 32"),
        (lambda: small_mrope([2], 64, rotary_mode="interleaved"), "only support half or interleave"),
        (lambda: small_mrope([3, 2], 64, mrope_section=[16, 24, 24]), "must add up"),
    ],
)
def test_refusals(call, message):
    with npu_emu.use("ascend910b"), pytest.raises(RuntimeError, match=message):
        call()


def test_tables_left_on_the_cpu():
    q, cos = torch.randn(1, 16, 2, 128, device="npu"), torch.rand(1, 16, 1, 128)
    with pytest.raises(
        RuntimeError, match=r"Expected all tensors to be on the same device.*r1.*wrapper__npu_rotary_mul"
    ):
        torch_npu.npu_rotary_mul(q, cos, cos)
