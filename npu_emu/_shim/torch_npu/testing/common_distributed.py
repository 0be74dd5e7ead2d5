from npu_emu.testing._upstream.distributed import TEST_SKIPS, init_pg, with_comms
from npu_emu.testing._upstream.skips import skipIfUnsupportMultiNPU
