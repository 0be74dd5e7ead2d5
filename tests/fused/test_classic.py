import math

import numpy as np
import pytest
import torch
import torch_npu
from torch.nn import functional as F

import npu_emu
from fused.support.formulas import check_backward, check_fakes, check_formula, on_npu, ones

X = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))


def same(found, wanted):
    assert found.is_contiguous()
    torch.testing.assert_close(found.cpu(), wanted if torch.is_tensor(wanted) else torch.from_numpy(np.array(wanted)))


@pytest.mark.parametrize(
    ("name", "arguments", "formula"),
    [
        ("transpose", [(2, 0, 1)], lambda x: x.transpose(2, 0, 1)),
        ("reshape", [(4, 6)], lambda x: x.reshape(4, 6)),
        ("broadcast", [(2, 2, 3, 4)], lambda x: [x, x]),
        ("slice", [(1, 0, 1), (1, 2, 3)], lambda x: x[1:, :2, 1:]),
        ("pad", [(1, 0, 0, 2)], lambda x: np.pad(x, [(1, 0), (0, 2), (0, 0)])),
        ("indexing", [(0, 1, 0), (2, 3, 4), (1, 1, 3)], lambda x: x[:, 1:, ::3]),
        ("indexing", [(1, 0, 0, 0), (2, 0, 0, 0), (1, 1, 1, -2), 8, 8, 2, 4, 1], lambda x: x[1, ..., None, ::-2]),
        ("confusion_transpose", [(1, 0, 2), (3, 8), True], lambda x: x.swapaxes(0, 1).reshape(3, 8)),
        ("confusion_transpose", [(1, 0), (3, 8), False], lambda x: x.reshape(3, 8).T),
        ("sort_v2", [1, True], lambda x: -np.sort(-x, 1)),
    ],
)
def test_moving_values(name, arguments, formula):
    op, x = getattr(torch_npu, f"npu_{name}"), X.npu()
    same(op(x, *arguments), formula(X.numpy()))
    check_fakes(op, X, *arguments)
    if "out" in op.overloads():
        out = x.new_empty(0)
        assert op(x, *arguments, out=out) is out
        same(out, formula(X.numpy()))


@pytest.mark.parametrize(("op", "formula"), [(torch_npu.npu_max, torch.amax), (torch_npu.npu_min, torch.amin)])
def test_extremes_come_with_int32_indices(op, formula):
    values, indices = check_formula(op, formula, X, 1, gradients=[0])
    assert indices.dtype == torch.int32
    scattered = torch_npu.npu_scatter(torch.zeros_like(X).npu(), indices, values.detach(), 1)
    same(scattered, X * (formula(X, 1, keepdim=True) == X))


@pytest.mark.parametrize(("chip", "dtype"), [("910b", torch.float32), ("950", torch.int64)])
def test_one_hot(chip, dtype):
    with npu_emu.use(chip):
        found = torch_npu.npu_one_hot(torch.tensor([2, 0, 7]).npu(), -1, 3, 5, 1)
        same(found, torch.tensor([[1, 1, 5], [5, 1, 1], [1, 1, 1]], dtype=dtype))


def test_ranges_rows_and_signs():
    start, end = torch.tensor([[[0, 1]], [[1, 4]]], dtype=torch.int32)
    wanted = X.clone()
    wanted[0, :, :1] = wanted[1, :, 1:] = 9
    same(torch_npu.npu_masked_fill_range(*on_npu((X, start, end, torch.tensor([9.0]))), 2), wanted)
    index = torch.tensor([[2, 0], [2, 1]])
    check_formula(torch_npu.npu_gather_sparse_index, lambda table, rows: table[rows], X[0], index, gradients=[0])
    packed = torch_npu.npu_sign_bits_pack(X.flatten().npu(), 3)
    same(packed, np.packbits(X.numpy() >= 0, bitorder="little")[:, None])
    same(torch_npu.npu_sign_bits_unpack(packed.flatten(), 2, torch.float32), X.sign().view(2, 12))


def test_products():
    weight, bias = torch.randn(5, 4), torch.randn(5)
    check_formula(torch_npu.npu_linear, F.linear, X[0].half(), weight.half(), bias.half(), gradients=[0, 1, 2])
    check_backward(torch_npu.npu_linear_backward, torch_npu.npu_linear, X[0], weight)
    check_formula(torch_npu.npu_bmmV2, lambda a, b, _: a @ b, X, weight.t(), [], gradients=[0, 1])
    assert torch_npu.npu_bmmV2(X.npu(), weight[0].npu(), []).shape == (2, 3, 1)


@pytest.mark.parametrize(
    ("name", "formula", "settings"),
    [
        ("convolution", F.conv2d, ([2, 1], [1, 0], [1, 2], 2)),
        (
            "convolution_transpose",
            lambda x, w, b, pad, extra, stride, dilation, n: F.conv_transpose2d(
                x, w, b, stride, pad, extra, n, dilation
            ),
            ([1, 0], [1, 0], [2, 1], [1, 2], 2),
        ),
    ],
)
def test_convolutions(name, formula, settings):
    op, backward = getattr(torch_npu, f"npu_{name}"), getattr(torch_npu, f"npu_{name}_backward")
    inputs = torch.randn(2, 4, 5, 6), torch.randn(4, 2, 3, 2), torch.randn(4)
    check_formula(op, formula, *inputs, *settings, gradients=[0, 1, 2])
    check_backward(lambda g, x, w, _: backward(x, g, w, *settings, [True] * 3), lambda *a: op(*a, *settings), *inputs)
    check_fakes(op, *inputs, *settings)


def test_overlaps_of_two_squares():
    """Sides of 2, a corner of 1 in common, a hull of 3 by 3."""
    box, truth = torch.tensor([[1.0, 1, 2, 2], [2, 2, 2, 2]]).npu()[:, :, None]
    for op, penalty in (torch_npu.npu_giou, 2 / 9), (torch_npu.npu_diou, 1 / 9), (torch_npu.npu_ciou, 1 / 9):
        assert op(box, truth, True, False).item() == pytest.approx(1 / 7 - penalty, abs=1e-6)
    tall, angle = torch.tensor([[1.0], [1], [2], [4]]).npu(), 4 * (math.atan(1) - math.atan(0.5)) ** 2 / math.pi**2
    assert torch_npu.npu_ciou(box, tall, True).item() == pytest.approx(0.5 - angle**2 / (0.5 + angle), abs=1e-6)


@pytest.mark.parametrize("kind", ["giou", "diou"])
def test_overlap_gradients_match_finite_differences(kind):
    op, backward = getattr(torch_npu, f"npu_{kind}"), getattr(torch_npu, f"npu_{kind}_backward")
    box, truth = torch.tensor([[1.0, 1.2, 2, 3], [2, 2.1, 2.4, 2]]).npu()[:, :, None]
    nudges = torch.eye(4).npu() / 100
    slopes = (op(box + nudges, truth.expand(4, 4), True) - op(box - nudges, truth.expand(4, 4), True)) * 50
    found = backward(torch.ones(1, 1).npu(), box, truth, True)[0]
    torch.testing.assert_close(found.flatten(), slopes.flatten(), atol=1e-3, rtol=0)
    check_backward(lambda *a: backward(*a, True), lambda *a: op(*a, True), box, truth)


@pytest.mark.parametrize(("chip", "shared"), [("910b", 1), ("950", 1.01**2)])
def test_iou_has_a_row_for_each_truth(chip, shared):
    with npu_emu.use(chip):
        boxes, truths = torch.tensor([[0.0, 0, 2, 2], [9, 9, 10, 10]]).npu(), torch.tensor([[1.0, 1, 4, 4]]).npu()
        for mode, whole in enumerate([2.01**2 + 3.01**2 - shared, 3.01**2]):
            assert torch_npu.npu_iou(boxes, truths, mode).tolist() == [[pytest.approx(shared / whole, rel=1e-3), 0]]


def test_box_codings_undo_each_other():
    anchors, truths = torch.tensor([[[2.0, 4, 11, 9]], [[5, 3, 24, 8]]]).npu()
    moments = 0, 0.5, 0, 0, 0.5, 0.25, 1, 2
    deltas = torch_npu.npu_bounding_box_encode(anchors, truths, *moments)
    assert deltas.tolist() == [pytest.approx([1.6, -8 / 3, math.log(2), 0], rel=2e-3)]
    clipped = torch_npu.npu_bounding_box_decode(anchors, deltas, *moments, (30, 20), 0.01)
    assert clipped.tolist() == [pytest.approx([5, 3, 19, 8], abs=0.02)]
    assert torch_npu.npu_anchor_response_flags(truths, [2, 2], [16, 4], 2).tolist() == [0, 0, 0, 0, 1, 1, 0, 0]


def test_layer_norms():
    other, gamma, beta = torch.randn(2, 3, 4), torch.randn(4), torch.randn(4)
    inputs, everything = (X, other, gamma, beta), range(4)
    check_formula(torch_npu.npu_layer_norm_eval, F.layer_norm, X, [4], gamma, beta)
    add, deep = torch_npu.npu_add_layer_norm, torch_npu.npu_deep_norm
    _, mean, rstd, _ = check_formula(add, lambda a, b, *p: F.layer_norm(a + b, [4], *p), *inputs, gradients=everything)
    backward = torch_npu.npu_add_layer_norm_backward
    check_backward(lambda dy, a, b, g, _: backward(dy, a, b, rstd, mean, g, None), lambda *a: add(*a)[0], *inputs)
    formula = lambda a, b, shift, g: F.layer_norm(0.3 * a + b, [4], g, shift, 1e-6)  # noqa: E731
    check_formula(lambda *a: deep(*a)[2], formula, *inputs, gradients=everything)
    statistics, backward = deep(*on_npu(inputs))[:2], torch_npu.npu_deep_norm_backward
    check_backward(lambda dy, a, b, _, g: backward(dy, a, b, g, *statistics), lambda *a: deep(*a)[2], *inputs)


def test_group_norms():
    x, weight, bias = torch.randn(2, 6, 5), torch.randn(6), torch.randn(6)
    swish = lambda *a: F.silu(2 * F.group_norm(*a)) / 2  # noqa: E731
    check_formula(
        torch_npu.npu_group_norm_swish, lambda *a: swish(*a[:5]), x, 3, weight, bias, 0.1, 2, gradients=[0, 2]
    )
    silu = lambda x, w, b, n: (F.silu(F.group_norm(x, n, w, b)), x.view(2, n, -1).mean(-1))  # noqa: E731
    check_formula(torch_npu.npu_group_norm_silu, silu, x, weight, bias, 3)


def test_batch_statistics_of_two_halves_are_those_of_the_whole():
    x, running = X.npu(), torch.zeros(3).npu()
    sums, squares = map(torch.stack, zip(*(torch_npu.batch_norm_reduce(half, 0) for half in x.chunk(2)), strict=True))
    counts = torch.tensor([4, 4]).npu()
    mean, invstd = torch_npu.batch_norm_gather_stats_update(x, sums, squares, running, None, 0.25, 0, counts)
    same(
        torch.stack([mean, 4 * running, 1 / invstd]),
        torch.stack([X.mean((0, 2)), X.mean((0, 2)), X.std((0, 2), correction=0)]),
    )


def test_renorm_words_a_bad_dim_as_torch_does():
    with pytest.raises(IndexError) as expected:
        X.renorm(2, 3, 1)
    with pytest.raises(IndexError) as found:
        X.npu().renorm(2, 3, 1)
    assert str(found.value) == str(expected.value)


def test_soft_labels_and_renorm():
    loss, labels = torch_npu.npu_softmax_cross_entropy_with_logits, X[1].softmax(-1)
    check_formula(loss, lambda *a: F.cross_entropy(*a, reduction="none"), X[0], labels, gradients=[0])
    check_backward(lambda *a: torch_npu.npu_renorm_backward(*a, 2, 0, 1), lambda x: x.renorm(2, 0, 1), X)


@pytest.mark.parametrize(("name", "mask_size"), [("_npu_dropout", 256), ("_dropout_with_byte_mask", 2000)])
def test_dropout_keeps_its_share_and_backward_uses_the_same_mask(name, mask_size):
    op, x = getattr(torch_npu, name), torch.ones(2000).npu().requires_grad_()
    y, mask = op(x, 0.75)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4} and 0.8 < y.mean() < 1.2 and len(mask) == mask_size
    assert torch.equal(x.grad, y) and not torch.equal(op(x, 0.75)[0], y)
    check_fakes(op, x, 0.5)


def test_dropout_with_a_mask_made_beforehand():
    mask = torch_npu.npu_dropout_gen_mask(X.shape, 0.5, device="npu")
    kept = torch.from_numpy(np.unpackbits(mask.cpu().numpy(), count=24, bitorder="little")).view(X.shape)
    check_formula(torch_npu.npu_dropout_do_mask, lambda x, *_: 2 * x * kept, X, mask, 0.5, gradients=[0])


def test_dropout_after_softmax():
    ours, theirs = X.npu().requires_grad_(), X.clone().requires_grad_()
    mask, _, y = torch_npu.npu_dropout_with_add_softmax(ours, X.flip(0).npu(), 3, 0.5, -1)
    wanted = (3 * theirs + X.flip(0)).softmax(-1) * mask[:24].cpu().view(X.shape) * 2
    y.backward(X.npu()), wanted.backward(X)
    torch.testing.assert_close((y.cpu(), ours.grad.cpu()), (wanted, theirs.grad))


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: torch_npu.npu_giou(ones(4, 2), ones(4, 2)), "only support trans==True"),
        (lambda: torch_npu.npu_diou(ones(4), ones(4, 2)), "self has to be a 2D Tensor"),
        (lambda: torch_npu.npu_indexing(ones(4), [0], [2], [0]), "stride should not be 0"),
        (lambda: torch_npu.npu_sign_bits_pack(ones(24), 2), "divisible by size"),
        (lambda: torch_npu.npu_reshape(ones(4), [4], True), "can_refresh=True .* is not emulated"),
        (lambda: torch_npu.batch_norm_reduce(ones(4), 0.1), "must more than 1"),
        (lambda: torch_npu.npu_group_norm_silu(ones(1, 6, 2), None, None, 4), "6 channels cannot form 4 equal groups"),
        (lambda: torch_npu.npu_group_norm_swish(ones(1, 2, 2), 2, ones(2).float(), ones(2)), "the same dtype"),
    ],
)
def test_refusals(call, text):
    with pytest.raises(RuntimeError, match=text):
        call()
