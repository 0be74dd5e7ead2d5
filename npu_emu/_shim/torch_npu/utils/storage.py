from npu_emu.runtime.patches.data import rebuild_old_tensor as _rebuild_npu_tensor
