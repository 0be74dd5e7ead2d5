from torch_npu.op_plugin import atb
