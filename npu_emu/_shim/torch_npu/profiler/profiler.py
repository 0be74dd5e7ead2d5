from npu_emu.runtime.profiler.options import supported_activities
from npu_emu.runtime.profiler.tracing import analyse, profile, tensorboard_trace_handler
