"""What `import torch_npu` changes in torch, as far as a program would notice."""

import torch

from npu_emu.runtime import exports, versions


def install() -> None:
    torch.version.__getattr__, _ = exports.on_demand("torch.version", {"cann": versions.get_cann_version})
