"""npu-emu's stand-in for Huawei's torch_npu. Everything here is a name for something in `npu_emu`."""

import torch

from npu_emu import _startup

_startup.start_from_environment()

from npu_emu.ops import custom as _custom  # noqa: E402
from npu_emu.runtime import dtype_codes as _dtype_codes  # noqa: E402
from npu_emu.runtime import exports as _exports  # noqa: E402
from torch_npu import npu  # noqa: E402
from torch_npu.npu._format import *  # noqa: E402

_GAPS = ["HiFloat8Tensor", "erase_stream", "matmul_checksum"]

__all__ = [*_GAPS, *(name for name, public in _custom.names().items() if public)]

globals().update(_dtype_codes.CODES)

__getattr__, __dir__ = _exports.on_demand(
    __name__,
    {
        **{name: f"torch:ops.npu.{name}" for name in _custom.names()},
        **_exports.submodules(__name__, ["_C", "utils", "version"]),
        **_exports.gaps(__name__, _GAPS),
        "__version__": "torch_npu.version:__version__",
        "unsupported_dtype": "npu_emu.runtime.wiring:QUANTIZED_DTYPES",
    },
)
