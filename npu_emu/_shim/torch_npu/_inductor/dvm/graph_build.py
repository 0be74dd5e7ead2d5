from npu_emu.compiler.steps import is_dynamic as is_fx_dynamic
from npu_emu.runtime import exports as _exports

__getattr__, __dir__ = _exports.only_gaps(__name__, "DvmCodegenInterpreter")
