"""`nn.DataParallel` and the copies beneath it."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import comm

import npu_emu


@pytest.fixture(autouse=True)
def several_devices():
    with npu_emu.use("ascend910b"):
        yield


def placed(tensors):
    return [(str(each.device), each.tolist()) for each in tensors]


@pytest.mark.filterwarnings("ignore:PyTorch is not compiled with NCCL")
@pytest.mark.parametrize("source", ["cpu", "npu"])
@pytest.mark.parametrize("rows", [2, 7])
def test_replicas_train_like_one_module(source, rows):
    module, batch = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(rows, 4)
    parallel = nn.DataParallel(copy.deepcopy(module).npu(), device_ids=[0, 1, 2])
    (expected := module(batch)).square().sum().backward()
    with npu_emu.record() as found:
        (output := parallel(batch.to(source))).square().sum().backward()
    assert (str(output.device), found) == ("npu:0", [])
    torch.testing.assert_close(output.cpu(), expected)
    gradients = [each.grad.cpu() for each in parallel.parameters()]
    torch.testing.assert_close(gradients, [each.grad for each in module.parameters()])


def test_pieces_go_out_and_come_back():
    whole = torch.arange(4.0).npu()
    assert placed(comm.broadcast(whole[:1], [2, 0])) == [("npu:2", [0]), ("npu:0", [0])]
    pieces = comm.scatter(whole, [1, 3], chunk_sizes=[3, 1])
    assert placed(pieces) == [("npu:1", [0, 1, 2]), ("npu:3", [3])]
    assert placed([comm.gather(pieces, destination="cpu")]) == [("cpu", [0, 1, 2, 3])]
    comm.scatter(whole * 2, out=pieces)
    comm.broadcast(whole[1:2], out=pieces[1:])
    comm.gather(pieces, out=whole)
    assert whole.tolist() == [0, 2, 4, 1]


def test_pieces_that_do_not_fit_are_named():
    whole = torch.ones(2, 2).npu()
    with pytest.raises(RuntimeError, match=r"index 1 has invalid shape \[2, 1\], but expected \[2, 2\]"):
        comm.gather([whole, whole[:, :1]])
    with pytest.raises(RuntimeError, match="Expected all input tensors to be NPU tensors"):
        comm.gather([whole.cpu()])
    with pytest.raises(RuntimeError, match=r"stream at index 0 \(was 2\)"):
        comm.scatter(whole, [1], streams=[torch.npu.Stream(2)])
