"""channels_last and float64."""

import pytest
import torch

import npu_emu
from support import CHIPS, kinds, this_line

LAST = torch.channels_last
DOUBLE_WARNING = "Device do not support double dtype now, dtype cast replace with float."


def image():
    return torch.randn(2, 3, 4, 5)


@pytest.mark.parametrize("chip", CHIPS)
def test_contiguous_refuses_channels_last_unless_there_is_nothing_to_do(chip):
    with npu_emu.use(chip):
        video = torch.randn(1, 4, 2, 6, 6, device="npu")
        message = "NPU contiguous operator only supported contiguous memory format.\n.*ERR01007"
        with npu_emu.record() as found, pytest.raises(RuntimeError, match=message):
            video.contiguous(memory_format=torch.channels_last_3d)
        assert [(each.kind, each.line, bool(each.advice)) for each in found] == [("error", this_line() - 1, True)]

        already = video.permute(0, 4, 1, 2, 3)
        assert already.contiguous(memory_format=torch.channels_last_3d) is already
        assert torch.ops.aten.contiguous(already, memory_format=torch.channels_last_3d).stride() == already.stride()
        assert already.contiguous().is_contiguous()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: torch.empty(2, 3, 4, 5, device="npu", memory_format=f), "Only c10::MemoryFormat::Contiguous is"),
        (lambda f: image().npu().to(torch.half, memory_format=f), "Only contiguous_format or preserve_format"),
        (lambda f: image().to("npu", memory_format=f), "Only contiguous_format or preserve_format"),
        (lambda f: image().npu().to("cpu", memory_format=f), "Only contiguous_format or preserve_format"),
        (lambda f: torch.nn.Conv2d(3, 3, 2).npu().to(memory_format=f).weight, "Only contiguous_format or"),
        (lambda f: torch.empty(0).npu().resize_as_(image().npu(), memory_format=f), "NPU only support format is"),
    ],
)
def test_refusals(make, message):
    assert make(torch.contiguous_format).is_contiguous()
    with pytest.raises(RuntimeError, match=f"{message}.*\n.*ERR01007"):
        make(LAST)


@pytest.mark.parametrize("name", ["clone", "empty_like", "zeros_like", "ones_like", "rand_like"])
def test_some_operators_silently_give_a_contiguous_tensor(name):
    x = image().npu()
    with npu_emu.record() as found:
        result = getattr(torch, name)(x, memory_format=LAST)
    assert (result.shape, result.device, result.is_contiguous()) == (x.shape, x.device, True)
    assert "error" not in kinds(found)


def test_an_ignored_format_keeps_values_gradients_and_identity():
    x = image().npu().requires_grad_()
    copy = x.clone(memory_format=LAST)
    copy.backward(x.detach())
    assert torch.equal(copy, x)
    assert torch.equal(x.grad, x)

    target = torch.empty(0, device="npu")
    assert target.resize_(2, 3, 4, 5, memory_format=LAST) is target
    assert target.stride() == (60, 20, 5, 1)
    assert torch.empty_like(x, device="cpu", memory_format=LAST).is_contiguous(memory_format=LAST)


def test_a_tensor_that_is_already_channels_last_keeps_its_strides():
    x = image().to(memory_format=LAST)
    moved = x.npu()
    for each in moved, moved.clone(), torch.empty_like(moved), moved.half(), moved.cpu(), moved.to(memory_format=LAST):
        assert each.stride() == x.stride()


@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.Conv2d(4, 4, 1),
        torch.nn.BatchNorm2d(4),
        torch.nn.GroupNorm(2, 4),
        torch.nn.InstanceNorm2d(4),
        torch.nn.MaxPool2d(2),
        torch.nn.AdaptiveAvgPool2d(1),
        torch.nn.Upsample(scale_factor=2),
        torch.nn.PixelShuffle(2),
        torch.nn.ReflectionPad2d(1),
        torch.nn.ZeroPad2d(1),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layers_take_a_permuted_image(layer):
    results = []
    x = torch.randn(2, 6, 6, 4).permute(0, 3, 1, 2)
    for device in "cpu", "npu":
        leaf = x.detach().to(device).requires_grad_()
        output = layer.to(device)(leaf)
        results.append([output.cpu(), torch.autograd.grad(output.square().sum(), leaf)[0].cpu()])
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)  # convolutions round to HF32


@pytest.mark.parametrize("cast", [torch.Tensor.double, lambda x: x.to(torch.float64), lambda x: x.type(torch.float64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_a_cast_to_float64_gives_float32(cast, dtype, capfd):
    x = torch.arange(3).to(dtype).npu()
    with npu_emu.record() as found:
        results = [cast(x) for _ in range(2)]
    assert [(each.dtype, each.tolist()) for each in results] == [(torch.float32, [0, 1, 2])] * 2
    assert results[0].data_ptr() != x.data_ptr()
    assert [each.count for each in found if each.kind == "numerics"] == [2]
    assert capfd.readouterr().err.count(DOUBLE_WARNING) == 1


def test_other_ways_to_float64_are_left_alone(capfd):
    x, double = torch.ones(2, device="npu"), torch.ones(2, dtype=torch.float64, device="npu")
    made = x.to("npu", torch.float64), x.to(double), x.type_as(double), x.cpu().double().npu()
    assert {each.dtype for each in (*made, double.to(torch.float64, copy=True))} == {torch.float64}
    assert DOUBLE_WARNING not in capfd.readouterr().err


def test_a_demoted_cast_has_a_gradient():
    x = torch.ones(2, dtype=torch.float16, device="npu", requires_grad=True)
    (x.double() * 3).sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (torch.float16, [3, 3])


def test_printing_is_no_finding():
    with npu_emu.use("910b"), npu_emu.record() as found:
        assert str(torch.tensor([1.5, 2.25], device="npu")) == "tensor([1.5000, 2.2500], device='npu:0')"
    assert found == []


def test_a_profile_can_lift_both(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: ascend950\nchannels_last: true\ncasts_to_float64: true\n")
    with npu_emu.use(tmp_path / "mine.yaml"):
        x = image().npu().contiguous(memory_format=LAST).double()
    assert (x.dtype, x.is_contiguous(memory_format=LAST)) == (torch.float64, True)


@pytest.mark.parametrize("function", [torch.relu, torch.ones_like, lambda x: x + 1, torch.nn.MaxPool2d(2)])
def test_results_are_contiguous(function):
    x = image().to(memory_format=LAST)
    result = function(x.npu())
    assert result.is_contiguous()
    assert torch.equal(result.cpu(), function(x))
    assert x.npu().add_(1).stride() == x.stride()
