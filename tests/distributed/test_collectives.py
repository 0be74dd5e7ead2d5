"""Every rank can work out what every other holds, so results are compared with plain CPU arithmetic."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch_npu
from torch.distributed import ReduceOp

SIZES = pytest.mark.parametrize("size", [1, 2, 3])
GATHER_WARNING = "HCCL doesn't support gather at the moment"


def held_by(rank, *shape, dtype=torch.float32):
    return torch.randint(1, 5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def held_by_all(size, *shape, **options):
    return [held_by(rank, *shape, **options) for rank in range(size)]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="npu")


def same(got, expected):
    got = [each.cpu() for each in got] if isinstance(got, list) else got.cpu()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@SIZES
def test_a_large_all_reduce_which_goes_in_two_rounds(rank, size):
    dist.all_reduce(tensor := held_by(rank, 70_001).npu())
    same(tensor, sum(held_by_all(size, 70_001)))


@SIZES
def test_reductions(rank, size):
    for shape in [(), (0,), (1,), (5, 7)]:
        for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32):
            stack = torch.stack(held_by_all(size, *shape, dtype=dtype)).double()
            formulas = {"SUM": stack.sum(0), "PRODUCT": stack.prod(0), "MIN": stack.amin(0), "MAX": stack.amax(0)}
            for name, expected in (formulas | {"AVG": stack.sum(0) / size}).items():
                tensor = held_by(rank, *shape, dtype=dtype).npu()
                dist.all_reduce(tensor, getattr(ReduceOp, name))
                same(tensor, expected.to(dtype))
    tensor = held_by(rank, 4).npu()
    dist.reduce(tensor, size - 1, torch_npu.distributed._make_hccl_premul_sum(0.5))
    same(tensor, (sum(held_by_all(size, 4)) if rank == size - 1 else held_by(rank, 4)) / 2)  # scaled on every rank
    dist.reduce(tensor := held_by(rank, 4).npu(), 0, ReduceOp.AVG)
    same(tensor, (held_by(rank, 4) if rank else sum(held_by_all(size, 4))) / size)
    flags = torch.tensor([True, rank == 0, False]).npu()
    dist.all_reduce(flags)
    same(flags, torch.tensor([True, True, False]))


@pytest.mark.parametrize("chip", ["ascend950"])
def test_wide_and_narrow_dtypes(rank):
    for op, expected in ((ReduceOp.SUM, 2**63 + 6), (ReduceOp.MAX, 2**63 + 4), (ReduceOp.AVG, 2**62 + 3)):
        tensor = torch.tensor([[2**63 + 4, 2][rank]], dtype=torch.uint64).npu()
        dist.all_reduce(tensor, op)
        assert tensor.cpu().tolist() == [expected]
    for dtype in (torch.bool, torch.uint16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.complex64):
        tensor = held_by(rank, 3, dtype=dtype).npu()
        dist.broadcast(tensor, 1)
        assert torch.equal(tensor.cpu().view(torch.uint8), held_by(1, 3, dtype=dtype).view(torch.uint8))


@SIZES
def test_gathers(rank, size):
    mine, everyones = held_by(rank, 2, 3).npu(), held_by_all(size, 2, 3)
    dist.all_gather(pieces := [empty(2, 3) for _ in range(size)], mine)
    same(pieces, everyones)
    whole = empty(size, 2, 3)
    whole[rank] = mine
    dist.all_gather_into_tensor(whole, whole[rank])
    same(whole, torch.stack(everyones))
    ragged = [held_by(each, each, 3) for each in range(size)]
    dist.all_gather(pieces := [empty(each, 3) for each in range(size)], ragged[rank].npu())
    same(pieces, ragged)
    whole = empty(sum(range(size)), 3)
    torch_npu.distributed.all_gather_into_tensor_uneven(whole, ragged[rank].npu(), list(range(size)))
    same(whole, torch.cat(ragged))


@SIZES
def test_gather_is_an_all_gather_with_a_warning(rank, size):
    ragged = [held_by(each, each + 1) for each in range(size)]
    if rank == size - 1:
        with pytest.warns(UserWarning, match=GATHER_WARNING):
            dist.gather(ragged[rank].npu(), pieces := [empty(each + 1) for each in range(size)], dst=rank)
        same(pieces, ragged)
    else:
        dist.gather(ragged[rank].npu(), dst=size - 1)


@SIZES
def test_scatters(rank, size):
    rows = held_by(7, size, 4)
    dist.scatter(got := empty(4), list(rows.npu()) if rank == size - 1 else None, src=size - 1)
    same(got, rows[rank])
    mine, total = held_by(rank, size, 4).npu(), sum(held_by_all(size, size, 4))
    dist.reduce_scatter(got, list(mine))
    same(got, total[rank])
    dist.reduce_scatter_tensor(got, mine, ReduceOp.AVG)
    same(got, total[rank] / size)
    splits = list(range(size))
    mine, total = held_by(rank, sum(splits), 2).npu(), sum(held_by_all(size, sum(splits), 2))
    dist.reduce_scatter(got := empty(rank, 2), list(mine.split(splits)))
    same(got, total.split(splits)[rank])
    doubled = torch_npu.distributed._make_hccl_premul_sum(2.0)
    torch_npu.distributed.reduce_scatter_tensor_uneven(got, mine, splits, doubled, async_op=True).wait()
    same(got, total.split(splits)[rank] * 2)
    same(mine, held_by(rank, sum(splits), 2) * 2)


@SIZES
def test_all_to_all(rank, size):
    dist.all_to_all_single(got := empty(size, 2), held_by(rank, size, 2).npu())
    same(got, torch.stack([each[rank] for each in held_by_all(size, size, 2)]))
    outgoing = [held_by(10 * rank + peer, rank + peer, 2).npu() for peer in range(size)]
    incoming = [held_by(10 * peer + rank, rank + peer, 2) for peer in range(size)]
    splits = [rank + peer for peer in range(size)]
    dist.all_to_all(pieces := [empty(rows, 2) for rows in splits], outgoing)
    same(pieces, incoming)
    dist.all_to_all_single(got := empty(sum(splits), 2), torch.cat(outgoing), splits, splits)
    same(got, torch.cat(incoming))


def test_coalesced(rank):
    tensors = [held_by(rank, length).npu() for length in (2, 4)]
    gathered, scattered = [empty(4), empty(8)], [empty(1), empty(2)]
    for collective, outputs in ((dist.all_gather_into_tensor, gathered), (dist.reduce_scatter_tensor, scattered)):
        with dist._coalescing_manager(device=tensors[0].device, async_ops=True) as manager:
            for output, tensor in zip(outputs, tensors, strict=True):
                collective(output, tensor)
        manager.wait()
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    same(gathered, [torch.cat(held_by_all(2, length)) for length in (2, 4)])
    same(scattered, [sum(held_by_all(2, length)).chunk(2)[rank] for length in (2, 4)])
    same(tensors, [sum(held_by_all(2, length)) for length in (2, 4)])


def test_a_coalesced_call_of_two_dtypes_is_refused_and_can_go_on(rank, found):
    tensors = [held_by(rank, 2).npu(), held_by(rank, 2).half().npu()]
    with pytest.raises(RuntimeError, match="identical type"):
        dist.group.WORLD.allreduce_coalesced(tensors)
    with mock.patch("npu_emu.findings.keep_going", True):
        dist.group.WORLD.allreduce_coalesced(tensors).wait()
    same([tensor.float() for tensor in tensors], [sum(held_by_all(2, 2))] * 2)
    with pytest.raises(RuntimeError, match="world_size times"):
        dist.all_gather_into_tensor(empty(3), tensors[0])
    *batches, gathering = [each.advice for each in found if each.kind == "error"]
    assert batches == ["Make one coalesced call for each dtype."] * 2 and "group's size times" in gathering


@SIZES
def test_a_ring_of_messages(rank, size):
    left, right = (rank - 1) % size, (rank + 1) % size
    buffer = torch.stack([held_by(rank, 3), torch.zeros(3)]).npu()
    (work,) = dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, buffer[1], left), dist.P2POp(dist.isend, buffer[0], right)]
    )
    work.wait()
    same(buffer[1], held_by(left, 3))
    if size > 1:
        works = [dist.irecv(got := empty(3), left), dist.isend(buffer[1], right)]
        assert all(work.wait() for work in works)
        same(got, held_by((left - 1) % size, 3))


def test_messages_match_in_order_whatever_their_tags(rank, found):
    for index in range(2):
        if rank == 0:
            dist.send(held_by(index, 5).npu(), 1, tag=index)
        else:
            dist.recv(got := empty(5), 0, tag=1 - index)
            same(got, held_by(index, 5))
    assert ["ignores tags" in finding.message for finding in found] == [True] * rank


@pytest.mark.parametrize("size", [3])
def test_objects_and_subgroups(rank):
    dist.all_gather_object(objects := [None] * 3, "x" * rank)
    assert objects == ["", "x", "xx"]
    dist.scatter_object_list(got := [None], objects if rank == 1 else None, src=1)
    assert got == ["x" * rank]
    pair = dist.new_group([0, 2])
    if rank == 0:
        dist.gather_object({"from": 0}, dst=2, group=pair)
        dist.send_object_list([{1: 2}], 1)
    elif rank == 1:
        dist.recv_object_list(got, 0)
        assert got == [{1: 2}]
    else:
        with pytest.warns(UserWarning, match=GATHER_WARNING):
            dist.gather_object({"from": 2}, objects := [None] * 2, dst=2, group=pair)
        assert objects == [{"from": 0}, {"from": 2}]
    dist.barrier()


def test_functional_collectives_and_their_gradients(rank):
    world, mine, everyones = dist.group.WORLD, held_by(rank, 4).npu(), held_by_all(2, 4)
    same(functional.all_reduce(mine, "sum", world) + 0, sum(everyones))
    same(functional.all_gather_tensor(mine, 0, world) + 0, torch.cat(everyones))
    same(functional.reduce_scatter_tensor(mine, "avg", 0, world) + 0, sum(everyones).chunk(2)[rank] / 2)
    swapped = torch.cat([each.chunk(2)[rank] for each in everyones])
    same(functional.all_to_all_single(mine, None, None, world) + 0, swapped)

    from torch.distributed.nn.functional import _all_gather_base

    (_all_gather_base(empty(8), mine.requires_grad_(), world) * torch.arange(8.0).npu()).sum().backward()
    same(mine.grad, 2 * torch.arange(8.0).chunk(2)[rank])


def test_a_broadcast_does_not_spoil_what_backward_has_saved(rank):
    x, buffer = torch.ones(2, device="npu", requires_grad=True), torch.full((2,), 3.0, device="npu")
    loss = (x * buffer).sum()
    dist.broadcast(buffer, 0)
    loss.backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("chip", ["ascend910b"])
def test_the_backends_gather_takes_the_global_rank_for_the_groups(rank):
    torch.npu.use_compatible_impl(True)
    last = dist.new_group([1])
    if rank == 1:
        with pytest.raises(ValueError, match="invalid root rank: 1"):
            dist.gather(empty(2), [empty(2)], dst=1, group=last)
    dist.barrier()


@pytest.mark.parametrize("chip", ["ascend950"])
def test_a_batch_on_950_does_not_check_strides(rank, found):
    column = torch.ones(2, 2, device="npu")[:, 0]
    [work] = dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, column, 1 - rank)])
    work.wait()
    assert [each.kind for each in found if "not contiguous" in each.message] == ["numerics"]
