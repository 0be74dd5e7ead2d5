"""Ways to make a group, and what clients ask of its backend."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch_npu._C._distributed_c10d import ProcessGroupHCCL

import npu_emu


def summed(group=None, device="npu"):
    dist.all_reduce(tensor := torch.ones(2, device=device), group=group)
    return tensor[0].item()


@pytest.mark.parametrize("backend", [None, "hccl", "npu:hccl", "cpu:gloo,npu:hccl"])
def test_ways_to_name_the_backend(rank, backend, tmp_path):
    dist.destroy_process_group()
    for attempt, device in enumerate([None, torch.device("npu", torch.npu.current_device())]):
        dist.init_process_group(backend, f"file://{tmp_path}/{attempt}", rank=rank, world_size=2, device_id=device)
        assert summed() == summed(dist.new_group()) == 2
        assert dist.group.WORLD._get_sequence_number_for_group() == 1
        if backend and "gloo" in backend:
            assert summed(device="cpu") == 2
        else:
            assert dist.group.WORLD._get_backend_name() == "custom"
            with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
                summed(device="cpu")
        dist.barrier(device_ids=[torch.npu.current_device()])
        dist.destroy_process_group()


def test_options_and_names(rank):
    assert dist.is_hccl_available() and dist.get_backend() == dist.get_default_backend_for_device("npu") == "hccl"
    options = ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 200}
    group = dist.new_group(pg_options=options, timeout=timedelta(seconds=77))
    backend = group._get_backend(torch.device("npu"))
    assert isinstance(backend, ProcessGroupHCCL) and backend.name() == "hccl"
    assert (backend.options.hccl_config, backend.options._timeout.seconds) == ({"hccl_buffer_size": 200}, 77)
    assert backend.get_hccl_comm_name(rank, init_comm=False) == ""
    assert backend.get_hccl_comm_name(rank) == f"group_name_{group.group_name}"
    with pytest.raises(npu_emu.NotEmulatedError):
        backend.get_hccl_comm(rank)
    with pytest.raises(RuntimeError, match="has already set the name"):
        backend._set_hccl_comm_name("late")
    options.hccl_config = {"hccl_exec_timeout": 2**31}
    with pytest.raises(RuntimeError, match="exceeds INT32_MAX"):
        summed(dist.new_group(pg_options=options))
    assert backend.options.hccl_config == {"hccl_buffer_size": 200}
    options.hccl_config = {"hccl_buffer_size": "200"}
    with pytest.raises(RuntimeError, match="Value type of hccl_buffer_size should be int"):
        summed(dist.new_group(pg_options=options))
    gloo = dist.new_group(backend="gloo")._get_backend(torch.device("cpu"))
    assert not isinstance(gloo, ProcessGroupHCCL) and not hasattr(gloo, "get_hccl_comm_name")


def test_a_group_put_together_by_hand(rank, tmp_path):
    store = dist.FileStore(str(tmp_path / "own"), 2)
    group, backend = dist.ProcessGroup(store, rank, 2), ProcessGroupHCCL(store, rank, 2, ProcessGroupHCCL.Options())
    backend._set_sequence_number_for_group()
    group._register_backend(torch.device("npu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    assert summed(group) == 2
    group.shutdown()
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        group.allreduce([torch.ones(2, device="npu")])


def test_a_device_mesh(rank):
    mesh = dist.device_mesh.init_device_mesh("npu", (1, 2), mesh_dim_names=("outer", "inner"))
    assert [summed(mesh[name].get_group()) for name in mesh.mesh_dim_names] == [1, 2]
