from npu_emu.runtime.patches.sharing import rebuild_npu_tensor
