from torch.profiler.profiler import ProfilerAction

from npu_emu.runtime.profiler.options import Schedule
