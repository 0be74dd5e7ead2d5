"""Reductions, norms and losses that the chip computes where the CPU refuses or gives another value."""

from math import inf

import pytest
import torch
import torch.nn.functional as F

import npu_emu

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


@pytest.fixture(autouse=True)
def chip():
    with npu_emu.use("ascend910b"):
        yield


def npu(values, dtype=None):
    return torch.tensor(values, dtype=dtype).npu()


@pytest.mark.parametrize("spread", [torch.var, torch.std])
def test_a_correction_of_all_the_elements_gives_infinity(spread):
    equal, out = npu([[1.0, 1.0]] * 3), npu([0.0] * 3)
    assert spread(equal, -1, correction=2).tolist() == [inf] * 3
    assert spread(equal, 1, correction=5, out=out) is out
    assert out.tolist() == [inf] * 3
    assert spread(equal, correction=6).item() == inf
    assert spread(equal, 0, correction=2).tolist() == [0, 0]
    assert spread(equal[:, :1], 1, correction=2).isnan().all()


def test_a_norm_converts_any_real_input():
    narrowed = aten.norm.ScalarOpt_dtype(npu([3.0, 4.0]), 2, dtype=torch.half)
    assert (narrowed.dtype, narrowed.item()) == (torch.half, 5)
    assert torch.linalg.vector_norm(npu([3, 4]), out=npu(0)).item() == 5
    assert aten.norm.out(npu([3, 4]), 2, [0], out=npu(0.0)).item() == 5
    assert aten.norm.Scalar(npu([]), inf).item() == 0


def test_losses_convert_masks_and_weights():
    assert F.l1_loss(npu([0.5, 2.0]), npu([True, False])).item() == 1.25
    logits, target, weight = torch.tensor([0.5, -1.0]), torch.ones(2), torch.tensor([2.0, 3.0], dtype=torch.float64)
    loss = F.binary_cross_entropy_with_logits(logits.npu(), target.npu(), pos_weight=weight.npu())
    torch.testing.assert_close(loss.cpu(), (F.softplus(-logits) * weight.float()).mean())


def test_the_statistics_of_an_empty_batch():
    mean, invstd = torch.batch_norm_stats(torch.ones(0, 2).npu(), 1e-5)
    assert mean.tolist() == [0, 0]
    assert invstd.isnan().all()
