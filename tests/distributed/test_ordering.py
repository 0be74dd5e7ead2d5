"""A collective runs on a stream of its own, and launching one does not wait for the other ranks."""

import pytest
import torch
import torch.distributed as dist

from support import kinds


def ones():
    return torch.ones(4, device="npu")


@pytest.mark.parametrize("way", ["wait", "future", "callback", "device", "poll", "barrier", "later", "side"])
def test_each_way_of_waiting_orders_the_result(rank, way):
    tensor = ones()
    work = dist.all_reduce(tensor, async_op=True)
    if way == "wait":
        work.wait()
    elif way == "future":
        assert work.get_future().wait()[0] is tensor
    elif way == "callback":
        tensor = work.get_future().then(lambda future: future.value()[0] + 0).wait()
    elif way == "device":
        torch.npu.synchronize()
    elif way == "poll":
        while not work.is_completed():
            pass
    elif way == "barrier":
        dist.barrier()
    elif way == "later":
        dist.broadcast(ones(), 0)
    else:
        with torch.npu.stream(side := torch.npu.Stream()):
            work.wait()
        torch.npu.current_stream().wait_stream(side)
    assert tensor.tolist() == [2] * 4


def test_a_missing_wait_is_a_race(rank, found):
    work = dist.all_reduce(tensor := ones(), async_op=True)
    assert (tensor + 0).tolist() == [1] * 4
    work.wait()
    assert kinds(found) == ["race"] and "hccl::all_reduce" in found[0].message


def test_calls_on_one_group_need_no_wait_between_them(rank):
    tensor, gathered = ones(), torch.empty(8, device="npu")
    dist.all_reduce(tensor, async_op=True)
    dist.all_reduce(tensor, async_op=True)
    dist.all_gather_into_tensor(gathered, tensor, async_op=True).wait()
    assert gathered.tolist() == [4] * 8


def test_a_call_reads_what_earlier_ones_write_to_any_part_of_its_input(rank):
    buffer, gathered = torch.arange(40.0, device="npu"), torch.empty(8, device="npu")
    parts = [buffer[:30], *buffer[30:].split(1)]
    works = [dist.all_reduce(part, async_op=True) for part in parts]
    for start in (3, 28):
        dist.all_gather_into_tensor(gathered, buffer[start : start + 4])
        assert gathered.tolist() == [2 * value for value in range(start, start + 4)] * 2
    assert all(work.wait() for work in works)


def test_an_input_may_be_freed_at_once(rank):
    tensor, gathered = ones(), torch.empty(8, device="npu")
    work = dist.all_gather_into_tensor(gathered, tensor, async_op=True)
    tensor.untyped_storage().resize_(0)
    torch.zeros(4, device="npu")
    work.wait()
    assert gathered.tolist() == [1] * 8


def test_groups_may_be_used_in_different_orders(rank):
    groups, tensors = [dist.new_group(), dist.new_group()], [ones(), ones() * 3]
    works = [dist.all_reduce(tensors[index], group=groups[index], async_op=True) for index in (rank, 1 - rank)]
    assert all(work.wait() for work in works)
    assert [tensor[0].item() for tensor in tensors] == [2, 6]


def test_a_graph_replays_its_collective(rank):
    tensor, graph = ones(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        doubled = tensor * 2
        dist.all_reduce(doubled)
        result = doubled + 1
    for value in (1, 5):
        tensor.fill_(value + rank)
        graph.replay()
        assert result.tolist() == [2 * (2 * value + 1) + 1] * 4


def test_modes_do_not_get_in_the_way(rank):
    weight = torch.nn.Parameter(ones())
    with torch.inference_mode():
        dist.all_reduce(tensor := ones())
    with torch.device("npu"), torch.autocast("npu"):
        dist.all_reduce(weight)
    assert tensor.tolist() == weight.tolist() == [2] * 4
