"""npu-emu's stand-in for Huawei's torch_npu. Everything here is a name for something in `npu_emu`."""

import torch

from npu_emu import _finder, _startup

_startup.start_from_environment()

from npu_emu.ops import custom as _custom  # noqa: E402
from torch_npu import npu  # noqa: E402
from torch_npu.npu._format import *  # noqa: E402

__all__ = [name for name, public in _custom.names().items() if public]


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _finder.face_version()
    if name in _custom.names():
        return globals().setdefault(name, getattr(torch.ops.npu, name))
    raise AttributeError(f"module 'torch_npu' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_custom.names(), "__version__"})
