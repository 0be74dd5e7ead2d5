"""Fills, factories and elementwise calls on which the chip and the CPU disagree."""

import pytest
import torch
import torch.nn.functional as F

import npu_emu

pytestmark = pytest.mark.usefixtures("on_910b")


@pytest.fixture
def on_910b():
    with npu_emu.use("ascend910b"):
        yield


def npu(values, dtype=None):
    return torch.tensor(values, dtype=dtype).npu()


def test_a_fill_takes_a_vector_of_one_element():
    assert npu([0.0, 1.0]).fill_(npu([3])).tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="aclnnInplaceFillTensor"):
        npu([0.0, 1.0]).fill_(npu([3, 4]))


def test_the_gradient_of_log_sigmoid_needs_no_buffer():
    x, gradient = torch.tensor([-2.0, 0.0, 3.0]), torch.tensor([1.0, 2.0, 3.0])
    result = torch.ops.aten.log_sigmoid_backward(gradient.npu(), x.npu(), npu([]))
    torch.testing.assert_close(result.cpu(), gradient * (-x).sigmoid())


@pytest.mark.parametrize("sign", [torch.sign, torch.Tensor.sign_, lambda x: torch.sign(x, out=torch.empty_like(x))])
def test_the_sign_of_a_complex_number_has_its_angle(sign):
    torch.testing.assert_close(sign(npu([3 + 4j, 0])).cpu(), torch.tensor([0.6 + 0.8j, 0]))


def test_a_threshold_wraps_around():
    assert F.threshold(npu([44, 45], torch.int8), 300, 0).tolist() == [0, 45]


def test_a_step_is_cut_for_an_integer_range():
    assert torch.arange(0, 1, 0.5, device="npu").tolist() == [0, 0.5]
    with pytest.raises(RuntimeError, match=r"(?s)step must be nonzero.*ERR01003"):
        torch.arange(0, 1, 0.5, dtype=torch.int32, device="npu")


def test_a_permutation_may_outgrow_its_dtype():
    drawn = torch.randperm(300, dtype=torch.uint8, device="npu")
    assert sorted(drawn.tolist()) == sorted(number % 256 for number in range(300))


def test_a_wide_uniform_range_follows_the_seed():
    def draw():
        torch.manual_seed(0)
        return npu([0] * 64, torch.float16).uniform_(-6e4, 6e4).tolist()

    assert draw() == draw()
    assert -6e4 <= min(draw()) < -3e4 and 3e4 < max(draw()) <= 6e4
