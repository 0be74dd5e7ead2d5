"""scaled_dot_product_attention: its values, its refusals, and which calls keep the matrix of scores."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import npu_emu
from support import CHIPS, kinds

LENGTH = 48


def inputs(heads=4, key_heads=4, width=8, value_width=None, dtype=torch.float32, batch=2):
    shapes = (heads, width), (key_heads, width), (key_heads, value_width or width)
    return [torch.randn(batch, count, LENGTH, size).to(dtype) for count, size in shapes]


def on_npu(tensors):
    return [tensor.detach().npu().requires_grad_(tensor.is_floating_point()) for tensor in tensors]


def bool_mask(*shape):
    mask = torch.rand(shape) < 0.7
    mask[..., 0] = True
    return mask


def keeps_scores(tensors, **options):
    """Whether autograd saves a floating-point matrix of scores for each head."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = sdpa(*on_npu(tensors), **options)
    scores = output.shape[:-1].numel() * LENGTH
    return any(
        each.is_floating_point() and each.shape[-2:] == (LENGTH, LENGTH) and each.numel() == scores for each in saved
    )


def assert_like_cpu(tensors, mask=None, tolerance=0.0, **options):
    here, there = on_npu(tensors), [tensor.requires_grad_() for tensor in tensors]
    with npu_emu.record() as found:
        output = sdpa(*here, None if mask is None else mask.npu(), **options)
        gradient = torch.randn(output.shape).to(output.dtype)
        output.backward(gradient.npu())
    expected = sdpa(*there, mask, **options | {"enable_gqa": tensors[0].dim() > 2})
    expected.backward(gradient)
    assert output.is_contiguous()
    assert [finding for finding in found if finding.kind != "unverified"] == []
    for got, wanted in zip(
        [output, *(each.grad for each in here)], [expected, *(each.grad for each in there)], strict=True
    ):
        torch.testing.assert_close(got.cpu(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}])
def test_the_fused_path_equals_the_cpu_bit_for_bit(chip, options):
    with npu_emu.use(chip):
        assert_like_cpu(inputs(), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(LENGTH, LENGTH), (2, 1, LENGTH, LENGTH), (2, 1, 1, LENGTH), (1, LENGTH)])
def test_bool_masks(dtype, shape):
    with npu_emu.use("910b"):
        assert_like_cpu(inputs(dtype=dtype), bool_mask(*shape))


def test_a_mask_for_each_head():
    assert_like_cpu(inputs(), bool_mask(4, LENGTH, LENGTH), tolerance=1e-5)


def test_the_fused_path_groups_heads_without_being_asked():
    assert_like_cpu(inputs(key_heads=2))
    with pytest.raises(RuntimeError, match="must match the size"):
        sdpa(*on_npu(inputs(key_heads=2, width=6)))


def test_strided_inputs_give_a_contiguous_result():
    assert_like_cpu([each.transpose(1, 2).contiguous().transpose(1, 2) for each in inputs()])
    assert_like_cpu([each.mT.contiguous().mT for each in inputs()], tolerance=1e-5)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"mask": bool_mask(2, 1, LENGTH, LENGTH)}])
def test_a_narrower_value(options):
    assert_like_cpu(inputs(key_heads=2, value_width=4), tolerance=1e-5, **options)


@pytest.mark.parametrize("value_width", [8, 4])
def test_a_query_that_sees_nothing_gives_zeros(value_width):
    mask = bool_mask(LENGTH, LENGTH)
    mask[3] = False
    assert_like_cpu(inputs(value_width=value_width), mask, tolerance=1e-5)


def test_the_math_path_is_right():
    with npu_emu.use("910b"):
        assert_like_cpu(inputs(), torch.randn(LENGTH, LENGTH), tolerance=1e-5)
        assert_like_cpu(inputs(width=6), bool_mask(LENGTH, LENGTH), tolerance=1e-5)
        assert_like_cpu([each[0] for each in inputs()], is_causal=True, tolerance=1e-5)


def test_dropout_uses_one_mask_for_both_passes():
    query, key, _ = inputs(width=LENGTH)
    value = torch.eye(LENGTH).expand_as(key).contiguous()  # so the output is the weights themselves
    here, there = on_npu([query, key, value]), [each.requires_grad_() for each in (query, key, value)]
    output = sdpa(*here, dropout_p=0.25)
    kept = output.cpu() != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)

    expected = ((query @ key.mT / LENGTH**0.5).softmax(-1) * kept / 0.75) @ value
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(output.cpu(), expected)
    got = torch.autograd.grad(output, here, gradient.npu())
    torch.testing.assert_close([each.cpu() for each in got], list(torch.autograd.grad(expected, there, gradient)))


@pytest.mark.parametrize("scores_per_block", [1, 3 * 2 * LENGTH**2, 8 * 2 * LENGTH**2])
def test_blocks_of_any_size_give_the_same_attention(monkeypatch, scores_per_block):
    """Three heads of four, or two batch entries of three, leave a smaller last block."""
    monkeypatch.setattr("npu_emu_plugins.quirks._recomputed._SCORES_PER_BLOCK", scores_per_block)
    tensors = inputs(heads=8, value_width=4, batch=3)
    assert_like_cpu(tensors, bool_mask(8, LENGTH, LENGTH), tolerance=1e-5)
    test_dropout_uses_one_mask_for_both_passes()


def test_torch_func_differentiates_it():
    query, key, value = inputs(value_width=4)
    got = torch.func.grad(lambda query: sdpa(query, key.npu(), value.npu()).sum())(query.npu())
    torch.testing.assert_close(got.cpu(), torch.func.grad(lambda query: sdpa(query, key, value).sum())(query))


def test_dropout_follows_the_devices_seed():
    tensors, outputs = on_npu(inputs()), []
    for seed in (1, 1, 2):
        torch.npu.manual_seed(seed)
        outputs.append(sdpa(*tensors, dropout_p=0.5))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize(
    ("arguments", "options", "math"),
    [
        ({}, {}, False),
        ({}, {"dropout_p": 0.1}, False),
        ({"value_width": 4}, {}, False),
        ({"width": 6}, {}, True),
        ({"value_width": 6}, {}, True),
        ({"width": 6, "dtype": torch.float16}, {}, False),
        ({"width": 512}, {}, False),
        ({"width": 516}, {}, True),
        ({"heads": 1}, {}, True),
    ],
)
def test_the_choice_of_path(arguments, options, math):
    assert keeps_scores(inputs(**arguments), **options) == math


def test_a_float_mask_or_a_missing_dimension_means_the_math_path():
    assert not keeps_scores(inputs(), attn_mask=bool_mask(LENGTH, LENGTH).npu())
    assert keeps_scores(inputs(), attn_mask=torch.zeros(LENGTH, LENGTH).npu())
    assert keeps_scores([each[0] for each in inputs()])


@pytest.mark.parametrize("compatible", [False, True])
def test_only_the_compatible_kernel_heeds_sdpa_kernel_and_stops_at_256(compatible):
    torch.npu.use_compatible_impl(compatible)
    assert not keeps_scores(inputs(width=256))
    assert keeps_scores(inputs(width=260)) == compatible
    with sdpa_kernel(SDPBackend.MATH):
        assert keeps_scores(inputs()) == compatible


@pytest.mark.parametrize("listening", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q, k, v, m: sdpa(q, k.half(), v), "key.dtype: c10::Half and value.dtype: float instead.\n.*ERR01007"),
        (lambda q, k, v, m: sdpa(q[0, 0, 0], k, v), "at least 2 dimensional, but got query.dim: 1"),
        (lambda q, k, v, m: sdpa(q.half(), k.half(), v.half(), m.float()), "attn_mask.dtype: float and  query.dtype"),
        (lambda q, k, v, m: sdpa(q, k, v, m, is_causal=True), "should be none when is_causal is true"),
        (lambda q, k, v, m: sdpa(q, k, v, dropout_p=1.0), r"\(0, 1\], but got 0\n.*ERR01001"),
    ],
)
def test_refusals(call, message, listening):
    tensors = on_npu([*inputs(), bool_mask(LENGTH, LENGTH)])
    with (
        npu_emu.record() if listening else contextlib.nullcontext() as found,
        pytest.raises(RuntimeError, match=message),
    ):
        call(*tensors)
    assert not listening or kinds(found).count("error") == 1


def test_a_float32_mask_for_half_inputs_is_fine_on_the_cpu_and_under_autocast():
    tensors, mask = inputs(dtype=torch.float16), torch.zeros(LENGTH, LENGTH)
    with torch.autocast("npu"):
        output = sdpa(*on_npu(tensors), mask.npu())
    torch.testing.assert_close(output.cpu(), sdpa(*tensors, mask), atol=2e-3, rtol=2e-3)


def test_undocumented_shapes_run_and_are_unverified():
    query, key, value = inputs()
    with npu_emu.use("910b"), npu_emu.record() as found:
        output = sdpa(*on_npu([query, key[:1], value[:1]]))
    torch.testing.assert_close(output.cpu(), sdpa(query, key[:1], value[:1]))
    assert kinds(found) == ["unverified"]


def test_float64_is_refused_by_the_math_paths_matmul():
    with npu_emu.use("910b"), pytest.raises(RuntimeError, match="(?s)aclnnMatmul failed.*DT_DOUBLE"):
        sdpa(*on_npu(inputs(dtype=torch.float64)))


def test_an_expanded_query():
    query, value = (
        torch.randn(3).half().npu().as_strided((1, 1, 2, 3), (3, 1, 0, 1)),
        torch.ones(1, 1, 2, 3).half().npu(),
    )
    torch.testing.assert_close(sdpa(query, value, value), value)
