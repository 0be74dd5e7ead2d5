"""Ranks that disagree, fall silent or leave."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

from support import kinds


def ones(length=4, dtype=torch.float32):
    return torch.ones(length, dtype=dtype, device="npu")


DISAGREEMENTS = [
    (lambda: dist.broadcast(ones(), 0), r"broadcast\(float32\[4\], root=0\)"),
    (lambda: dist.barrier(), r"barrier\(\)"),
    (lambda: dist.all_reduce(ones(5)), r"all_reduce\(float32\[5\]"),
    (lambda: dist.all_reduce(ones(0)), r"all_reduce\(float32\[0\]"),
    (lambda: dist.all_reduce(ones(dtype=torch.int32)), r"all_reduce\(int32\[4\]"),
    (lambda: dist.all_reduce(ones(), dist.ReduceOp.MAX), r"all_reduce\(float32\[4\], op=MAX"),
]


@pytest.mark.parametrize("size", [2, 3])
def test_every_rank_hears_of_both_calls_and_the_group_goes_on(rank, size, found):
    for odd_call, description in DISAGREEMENTS:
        usual = r"rank [01] called all_reduce\(float32\[4\], op=SUM\) at .*test_failures.py:\d+"
        with pytest.raises(dist.DistBackendError, match=f"{usual}, but rank {size - 1} called {description}"):
            odd_call() if rank == size - 1 else dist.all_reduce(ones())
    assert kinds(found) == ["error"] * len(DISAGREEMENTS)
    dist.all_reduce(tensor := ones())
    assert tensor.tolist() == [size] * 4


def test_roots_and_splits_must_agree(rank):
    with pytest.raises(RuntimeError, match=r"root=0.* but rank 1 .*root=1"):
        dist.broadcast(ones(), rank)
    with pytest.raises(RuntimeError, match=r"rank 0 .*input_split_sizes=\[2, 2\].* but rank 1 .*\[1, 3\]"):
        dist.all_to_all_single(ones(), ones(), [2, 2], [2 - rank, 2 + rank])


def test_a_receiver_names_the_send_that_does_not_fit(rank):
    if rank == 0:
        dist.send(ones(1000), 1)
        dist.send(ones(), 1)
    else:
        with pytest.raises(RuntimeError, match=r"rank 0 called send\(float32\[1000\].* rank 1 called recv\(float32\[4"):
            dist.recv(ones(), 0)
        dist.recv(got := ones() * 0, 0)
        assert got.tolist() == [1] * 4


def test_a_silent_rank_is_named_at_the_timeout(rank):
    host, hasty = dist.new_group(backend="gloo"), dist.new_group()
    hasty._get_backend(torch.device("npu"))._set_default_timeout(timedelta(seconds=0.2))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"rank 1 did not make a matching call .* 0.2 s"):
            dist.all_reduce(ones(), group=hasty)
    dist.barrier(host)


def test_a_rank_that_has_left_is_named_at_once(rank):
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"rank 0 called all_reduce.* rank 1 has exited"):
            dist.all_reduce(ones())


@pytest.mark.parametrize("size", [3])
def test_a_group_may_be_left_as_soon_as_it_is_made(rank):
    for _ in range(20):
        dist.destroy_process_group(dist.new_group())
    dist.all_reduce(tensor := ones())
    assert tensor.tolist() == [3] * 4


def test_a_member_that_never_comes_is_missed_at_the_timeout():
    with pytest.raises(dist.DistBackendError, match="rank 0 of a group of 2 could not connect"):
        ProcessGroupHCCL(dist.HashStore(), 0, 2, timedelta(seconds=0.1))


def test_calls_that_can_never_meet_are_named_before_the_timeout(rank):
    other = dist.new_group()
    with pytest.raises(dist.DistBackendError, match=r"rank 0 waits in all_reduce\(.* while rank 1 waits in recv\("):
        dist.all_reduce(ones()) if rank == 0 else dist.recv(ones(), 0, group=other)


def test_a_message_that_nobody_takes_does_not_hold_up_the_end(rank):
    with pytest.raises(dist.DistBackendError, match=r"rank 0 waits in send\(.* while rank 1 waits in barrier\("):
        if rank == 0:
            dist.send(ones(), 1)
            dist.group.WORLD.shutdown()
        else:
            dist.barrier()


@pytest.mark.sweep
def test_waiting_for_another_thread_is_no_deadlock(rank):
    groups = dist.new_group(), dist.new_group()

    def send():  # behind the `recv`, in its group or on its stream, it would hang on a chip too
        torch.npu.set_device(rank)
        with torch.npu.stream(torch.npu.Stream()):
            dist.send(ones() * rank, 1 - rank, groups[rank])
            torch.npu.current_stream().synchronize()

    late = threading.Timer(5, send)
    late.start()
    dist.recv(got := ones(), 1 - rank, groups[1 - rank])
    assert got.tolist() == [1 - rank] * 4
    late.join()
