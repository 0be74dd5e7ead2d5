from npu_emu.runtime.versions import get_cann_version
