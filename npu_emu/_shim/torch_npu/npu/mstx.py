from npu_emu.runtime.profiler.marks import annotate, mstx
