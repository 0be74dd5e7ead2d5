"""The values of padding, resampling and stft where the chip takes a call that the CPU refuses, or computes another."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import npu_emu


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def gradient(function, tensor):
    leaf = tensor.detach().requires_grad_()
    function(leaf).square().sum().backward()
    return leaf.grad.cpu()


def test_a_volume_of_float64_is_sampled_with_gradients():
    volume, grid = noise(1, 2, 3, 3, 3, dtype=torch.float64), noise(1, 2, 2, 2, 3, dtype=torch.float64)

    def sample(tensor):
        return F.grid_sample(tensor, grid.to(tensor.device), align_corners=False)

    with npu_emu.use("ascend910b"):
        assert_close(gradient(sample, volume.npu()), gradient(sample, volume))


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_a_wide_padding_of_bfloat16_has_a_gradient_only_along_the_width(mode):
    image = noise(1, 1, 9, 9, dtype=torch.bfloat16)
    with npu_emu.use("ascend910b"):
        assert gradient(lambda x: F.pad(x, (8, 8, 0, 0), mode), image.npu()).shape == image.shape
        with pytest.raises(RuntimeError, match="bf16 only supports h dim no pad"):
            gradient(lambda x: F.pad(x, (8, 8, 1, 0), mode), image.npu())


def test_310b_interpolates_by_the_two_sizes_and_not_by_the_scale():
    image = noise(1, 1, 4, 4)
    with npu_emu.use("ascend310b"):
        found = F.interpolate(image.npu(), scale_factor=1.7, mode="bilinear").cpu()
    assert_close(found, F.interpolate(image, size=6, mode="bilinear"))


def test_integers_that_shrink_by_more_than_50_go_through_float32():
    column = torch.arange(102, dtype=torch.int32).view(1, 1, 102, 1)
    terms = {"size": (2, 1), "mode": "bilinear", "antialias": True}
    with npu_emu.use("ascend910b"):
        assert_close(F.interpolate(column.npu(), **terms).cpu(), F.interpolate(column.float(), **terms).int())


@pytest.mark.filterwarnings("ignore:stft with return_complex=False")
def test_stft_gives_pairs_of_reals_unless_told_otherwise():
    signal, window = noise(16), torch.hann_window(4)

    def on_host(tensor):
        return torch.view_as_real(torch.stft(tensor, 4, window=window, return_complex=True))

    def on_chip(tensor):
        return torch.stft(tensor, 4, window=window.npu())

    with npu_emu.use("ascend910b"):
        assert_close(on_chip(signal.npu()).cpu(), on_host(signal))
        assert_close(gradient(on_chip, signal.npu()), gradient(on_host, signal))


def test_stft_ignores_align_to_window_and_takes_an_empty_batch():
    signal, window, terms = noise(2, 16), torch.hann_window(4), {"center": False, "return_complex": True}
    with npu_emu.use("ascend910b"):
        found = torch.stft(signal.npu(), 8, 2, 4, window.npu(), align_to_window=True, **terms)
        assert_close(found.cpu(), torch.stft(signal, 8, 2, 4, window, **terms))
        empty = torch.stft(signal[:0].npu(), 8, 2, 4, window.npu(), **terms)
        assert (empty.shape, empty.dtype) == ((0, 5, 5), torch.complex64)
