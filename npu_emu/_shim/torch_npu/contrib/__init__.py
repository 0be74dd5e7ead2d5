from npu_emu.runtime import exports as _exports
from torch_npu.contrib import function, module

__getattr__, __dir__ = _exports.on_demand(
    __name__,
    {
        name: f"{part.__name__}:{name}"
        for part in (function, module)
        for name in part._GAPS.split()
        if name not in ("DropoutWithByteMask", "dropout_with_byte_mask")
    },
)
