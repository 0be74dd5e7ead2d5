"""Signs and high bits that some chips' kernels treat otherwise than the CPU."""

import pytest
import torch

import npu_emu
from support import kinds


@pytest.mark.parametrize(("chip", "is_read"), [("ascend910b", False), ("ascend950", True)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_sign_of_zero(chip, is_read, dtype):
    with npu_emu.use(chip), npu_emu.record() as found:
        assert torch.tensor([-0.0, -0.5, 0.0], dtype=dtype).npu().signbit().tolist() == [is_read, True, False]
    assert kinds(found) == ([] if is_read else ["numerics"])


def test_other_signs_leave_no_finding():
    with npu_emu.use("ascend910b"), npu_emu.record() as found:
        assert torch.tensor([-1.0, 0.0]).npu().signbit().tolist() == [True, False]
    assert not kinds(found)


@pytest.mark.parametrize(("chip", "expected"), [("ascend910b", 257), ("ascend950", 1)])
@pytest.mark.parametrize("op", [torch.bitwise_xor, torch.bitwise_or])
def test_a_wider_out_shows_the_high_bits_of_a_number(op, chip, expected):
    with npu_emu.use(chip):
        out = torch.zeros(1, dtype=torch.int32).npu()
        assert op(torch.ones(1, dtype=torch.uint8).npu(), 256, out=out).item() == expected
