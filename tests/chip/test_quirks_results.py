"""Results whose dtype or shape differs from torch's, and the gradients that depend on them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import npu_emu
from support import CHIPS, kinds


def assert_like_cpu(function, x, *rest):
    """In value and in gradient."""
    results = []
    for device in "cpu", "npu":
        leaf = x.detach().to(device).requires_grad_()
        output = function(leaf, *(each.to(device) for each in rest))
        results.append([output.cpu(), torch.autograd.grad(output.square().sum(), leaf)[0].cpu()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("compatible", [False, True])
def test_max_pool2d_gives_a_mask_or_int32_indices(chip, compatible):
    x = torch.randn(2, 3, 10, 10)
    expected = functional.max_pool2d(x, 2, return_indices=True)[1].int()
    with npu_emu.use(chip):
        torch.npu.use_compatible_impl(compatible)
        pooled, indices = functional.max_pool2d(x.npu(), 2, return_indices=True)
        if compatible or chip == "ascend950":
            torch.testing.assert_close(indices.cpu(), expected)
            assert_like_cpu(lambda x: functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2), x)
        else:
            assert (indices.dtype, indices.shape) == (torch.int8, (2, 3, 4, 96))
            with pytest.raises(RuntimeError, match="(?s)aclnnMaxUnpool2d failed.*indices not implemented for DT_INT8"):
                functional.max_unpool2d(pooled, indices, 2)


@pytest.mark.parametrize("chip", ["910b", "950"])
def test_max_pool2d_has_the_right_gradient_in_any_geometry(chip):
    @settings(max_examples=40)
    @given(
        batch=st.sampled_from([(), (1,), (2,)]),
        sides=st.tuples(st.integers(3, 9), st.integers(3, 9)),
        window=st.tuples(st.integers(1, 3), st.integers(1, 3)),
        stride=st.integers(1, 3),
        padded=st.booleans(),
        ceil_mode=st.booleans(),
    )
    def check(batch, sides, window, stride, padded, ceil_mode):
        padding = [side // 2 * padded for side in window]
        x = torch.randn(*batch, 2, *sides)
        assert_like_cpu(lambda x: functional.max_pool2d(x, window, stride, padding, ceil_mode=ceil_mode), x)

    with npu_emu.use(chip):
        check()
        assert_like_cpu(lambda x: functional.max_pool1d(x, 2), torch.randn(2, 3, 9))


@pytest.mark.parametrize("chip", ["910b", "950"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_max_pool2d_of_many_channels_breaks_ties_as_for_few(chip, batch):
    x = torch.randint(3, (*batch, 17, 33, 31)).float()
    with npu_emu.use(chip):
        assert_like_cpu(lambda x: functional.max_pool2d(x, 3, 2, 1), x)
        assert all(each.is_contiguous() for each in functional.max_pool2d(x.npu(), 2, return_indices=True))


def test_a_jacobian_through_the_mask():
    jacobian, x = torch.func.jacrev(lambda x: functional.max_pool2d(x, 2)), torch.randn(2, 3, 4, 4)
    with npu_emu.use("910b"):
        assert torch.equal(jacobian(x.npu()).cpu(), jacobian(x))


def test_the_out_overloads_fill_their_arguments():
    x = torch.randn(1, 2, 4, 4, 4)
    pooled, indices = torch.empty(0, device="npu"), torch.empty(0, dtype=torch.int32, device="npu")
    returned = torch.ops.aten.max_pool3d_with_indices.out(x.npu(), [2] * 3, out=pooled, indices=indices)
    assert returned[0] is pooled
    expected = functional.max_pool3d(x, 2, return_indices=True)
    torch.testing.assert_close((pooled.cpu(), indices.cpu()), (expected[0], expected[1].int()))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", ["max_pool3d", "adaptive_max_pool3d"])
def test_3d_indices(chip, name):
    pool, x = getattr(functional, name), torch.randn(2, 2, 4, 5, 6)
    dtype = torch.int64 if (chip, name) == ("ascend950", "adaptive_max_pool3d") else torch.int32
    with npu_emu.use(chip):
        if (chip, name) == ("ascend310b", "adaptive_max_pool3d"):
            with pytest.raises(RuntimeError, match="has no such kernel"):
                pool(x.npu(), 2)
            return
        indices = pool(x.npu(), 2, return_indices=True)[1]
        torch.testing.assert_close(indices.cpu(), pool(x, 2, return_indices=True)[1].to(dtype))
        assert_like_cpu(lambda x: pool(x, 2), x)


@pytest.mark.parametrize(
    ("pool", "rank", "message"),
    [
        (functional.max_pool2d, 4, "aclnnMaxPool2dWithMask.*161002.*only support 1, but got dilationH:2, dilationW:2"),
        (functional.max_pool3d, 5, "aclnnMaxPool3dWithArgmax.*equal 1, but got dilationD:2, dilationH:2"),
    ],
)
def test_dilation(pool, rank, message):
    x = torch.randn([4] * rank)
    with npu_emu.use("910b"), pytest.raises(RuntimeError, match=f"(?s){message}"):
        pool(x.npu(), 2, dilation=2)
    with npu_emu.use("950"):
        assert_like_cpu(lambda x: pool(x, 2, dilation=2), x)
    with npu_emu.use("310b"), npu_emu.record() as found:
        assert_like_cpu(lambda x: pool(x, 2, dilation=2), x)
    assert any("dilation" in each.message for each in found if each.kind == "unverified")
    assert "error" not in kinds(found)


@pytest.mark.parametrize("chip", ["910b", "950"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("last_offset", [False, True])
@pytest.mark.parametrize("padding", [None, 1])
def test_embedding_bag(chip, mode, last_offset, padding):
    table, indices = torch.randn(5, 4), torch.tensor([1, 2, 4, 4, 0, 3])
    offsets = torch.tensor([0, 2, 2, 6] if last_offset else [0, 2, 2])
    options = {"mode": mode, "include_last_offset": last_offset, "padding_idx": padding}
    with npu_emu.use(chip):
        assert_like_cpu(
            lambda table, *rest: functional.embedding_bag(rest[0], table, rest[1], **options), table, indices, offsets
        )
        number = ["sum", "mean", "max"].index(mode)
        _, bag_of_index, sizes, max_indices = torch.embedding_bag(
            table.npu(), indices.npu(), offsets.npu(), False, number, False, None, last_offset, padding
        )
    assert bag_of_index.tolist() == ([] if (mode, padding) == ("sum", None) else [0, 0, 2, 2, 2, 2])
    assert len(sizes) == (len(offsets) if chip == "950" else 3)
    assert max_indices.shape == ((3, 4) if mode == "max" else (0,) if chip == "950" else (3,))


@pytest.mark.parametrize(("chip", "width"), [("910b", 16), ("950", 9)])
@pytest.mark.parametrize("flat", [False, True])
def test_ctc_loss(chip, width, flat):
    log_probs, lengths = torch.randn(12, 2, 6).log_softmax(-1), ([12, 10], [4, 2])
    targets = torch.randint(1, 6, (6,) if flat else (2, 5))
    with npu_emu.use(chip):
        assert torch._ctc_loss(log_probs.npu(), targets.npu(), *lengths)[1].shape == (2, 12, width)
        assert_like_cpu(lambda x, targets: functional.ctc_loss(x, targets, *lengths), log_probs, targets)


def test_sort_is_stable_without_being_asked_where_the_chip_forces_it():
    x = torch.randint(3, (500,)).float()
    with npu_emu.use("950"):
        x, out = x.npu(), (torch.empty(0).npu(), torch.empty(0, dtype=torch.int64).npu())
        orders = x.sort().indices, x.sort(stable=False).indices, x.argsort(), torch.sort(x, out=out)[1]
        assert [order.tolist() for order in orders] == [sorted(range(500), key=x.tolist().__getitem__)] * 4


@pytest.mark.parametrize(("name", "expected"), [("argmin", 1), ("argmax", [2])])
def test_the_place_of_an_extreme_in_a_whole_tensor_does_not_keep_its_axes(name, expected):
    x = torch.tensor([[2.0, 0.0], [3.0, 1.0]]).npu()
    with npu_emu.record() as found:
        assert getattr(x, name)(keepdim=True).tolist() == expected
        assert getattr(x, name)(0, keepdim=True).shape == (1, 2)
    assert [each.condition for each in found if each.kind == "numerics"] == ["flattened"]


def test_log_sigmoid_works_under_vmap():
    assert_like_cpu(torch.vmap(functional.logsigmoid), torch.linspace(-3, 3, 6).view(2, 3))


def test_grid_sample_gives_the_gradient_that_was_not_asked_for():
    image, grid = torch.rand(1, 2, 4, 4), torch.rand(1, 3, 3, 2)
    arguments = [each.npu() for each in (torch.ones(1, 2, 3, 3), image, grid)]
    assert torch.ops.aten.grid_sampler_2d_backward(*arguments, 0, 0, True, [False, True])[0].shape == image.shape
    assert_like_cpu(lambda grid, image: functional.grid_sample(image, grid, align_corners=True), grid, image)


@pytest.mark.parametrize(("first", "offset", "place"), [(1, 1, 1), (1, 1.5, 1), (2**24, 1, 0)])
def test_searchsorted_narrows_a_number_to_the_sequence(first, offset, place):
    assert torch.searchsorted(torch.arange(first, first + 3).npu(), first + offset).item() == place
    assert torch.bucketize(first + offset, torch.arange(first, first + 3).npu()).item() == place


def test_a_search_for_a_tensor_without_axes_keeps_its_precision():
    sequence, value = torch.tensor([1.0, 2.0]).half().npu(), torch.tensor(1.0001).npu()
    assert torch.searchsorted(sequence, value).item() == 1


@pytest.mark.parametrize("name", ["take", "put_"])
def test_a_tensor_that_the_kernel_flattens_may_have_nine_dimensions(name):
    index, deep = torch.tensor([0]).npu(), torch.full([1] * 9, 3.0).npu()
    assert (deep.take(index) if name == "take" else torch.zeros(1).npu().put_(index, deep)).tolist() == [3]


@pytest.mark.parametrize("name", ["ceil", "ceil_", "round", "round_", "trunc", "trunc_"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int64])
def test_rounding_leaves_integers_as_they_are(name, dtype):
    assert getattr(torch.tensor([3, 4], dtype=dtype).npu(), name)().tolist() == [3, 4]


def test_adaptive_average_pooling_takes_integers_only_to_one_element():
    image = torch.full((1, 4, 4), 3, dtype=torch.int32).npu()
    assert functional.adaptive_avg_pool2d(image, 1).item() == 3
    with pytest.raises(RuntimeError, match="aclnnAdaptiveAvgPool2d"):
        functional.adaptive_avg_pool2d(image, 2)
