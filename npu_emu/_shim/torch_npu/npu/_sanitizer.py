from npu_emu.runtime.races import sanitizer as npu_sanitizer

enable_npu_sanitizer = npu_sanitizer.enable
