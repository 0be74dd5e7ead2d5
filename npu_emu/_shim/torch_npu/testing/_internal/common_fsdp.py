from npu_emu.testing._upstream.sharded import FSDPNPUTest
