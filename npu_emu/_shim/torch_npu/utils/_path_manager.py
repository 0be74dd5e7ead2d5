from npu_emu.testing._upstream.paths import PathManager
