"""Tensors and storages over device bytes that something else owns."""

from __future__ import annotations

import torch

from npu_emu.native import library


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def weak_ref_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor over the same bytes that does not keep their block allocated.

    The host's bytes do stay, so using it after the owner has gone cannot crash the process.
    """
    if library.call("has_internal_format", tensor):
        return tensor.detach()  # only an owning storage can carry a format
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    storage._host_bytes = library.call("on_host", tensor.detach())  # type: ignore[attr-defined]
    weak = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return weak.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
