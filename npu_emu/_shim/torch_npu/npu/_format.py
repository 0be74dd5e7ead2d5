from npu_emu.ops.layouts import Format
from npu_emu.runtime.formats import get_npu_format

__all__ = ["Format", "get_npu_format"]
