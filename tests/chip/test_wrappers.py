"""What op-plugin's wrappers do before any kernel: their own errors, and packed sequences."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import npu_emu

pytestmark = pytest.mark.per_chip


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.addcmul(x, x, x[:, :2]),
        lambda x: torch.addcdiv(x[:, :2], x, x),
        lambda x: torch.addcmul(x, x, x, out=x.char()),
        lambda x: x.int().addcdiv_(x, x),
        lambda x: x.clamp(x, x[:, :2]),
        lambda x: F.layer_norm(x, [1, 2, 3]),
        lambda x: F.adaptive_avg_pool2d(x[None], -1),
        lambda x: F.adaptive_avg_pool3d(x[0, :0], 3),
        lambda x: torch.searchsorted(x, x, sorter=x),
        lambda x: torch.searchsorted(x, x, sorter=x[0].long()),
        lambda x: torch.searchsorted(x, x[0, 0]),
        lambda x: torch.searchsorted(x, x[:1]),
        lambda x: torch.searchsorted(x, x, out=x.int()),
    ],
)
def test_a_wrapper_refuses_in_the_cpus_words_before_the_kernel_can(call):
    with pytest.raises((RuntimeError, ValueError)) as expected:  # which of them depends on torch's release
        call(torch.ones(2, 3))
    with pytest.raises(RuntimeError) as refused:
        call(torch.ones(2, 3).npu())
    assert str(expected.value) in str(refused.value) and "aclnn" not in str(refused.value)


@pytest.mark.parametrize(("lengths", "conditions"), [([3, 3], []), ([3, 1], ["padding_kept"])])
def test_packing_leaves_a_finding_if_the_chip_would_keep_padding(lengths, conditions):
    with npu_emu.record() as found:
        pack_padded_sequence(torch.ones(4, 2).npu(), lengths)
    assert [each.condition for each in found] == conditions


@pytest.mark.parametrize(("total", "conditions"), [(None, []), (3, []), (4, ["total_length_ignored"])])
def test_unpacking_stops_at_the_longest_sequence(total, conditions):
    x = torch.arange(8.0).view(4, 2).npu().requires_grad_()
    with npu_emu.record() as found:
        padded, _ = pad_packed_sequence(pack_padded_sequence(x, [3, 3]), total_length=total)
    assert padded.equal(x[:3]) and [each.condition for each in found] == conditions
    assert torch.autograd.grad(padded.sum(), x)[0][:, 0].tolist() == [1, 1, 1, 0]


def test_log_softmaxs_gradient_keeps_its_dtype():
    output = torch.randn(2, 4).log_softmax(1)
    got = torch.ops.aten._log_softmax_backward_data(torch.ones(2, 4).npu(), output.npu(), 1, torch.float16)
    torch.testing.assert_close(got.cpu(), 1 - 4 * output.exp())


def test_addcdiv_judges_each_operand_before_promotion():
    x = torch.ones(2).npu()
    with pytest.raises(RuntimeError, match="(?s)aclnnAddcdiv.*tensor2 not implemented for DT_INT32"):
        torch.addcdiv(x, x, x.int())
    with pytest.raises(RuntimeError, match="Integer division with addcdiv"):
        torch.addcdiv(x, x.int(), x.int())
