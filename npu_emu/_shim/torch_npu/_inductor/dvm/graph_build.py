from npu_emu.compiler.steps import is_dynamic as is_fx_dynamic
