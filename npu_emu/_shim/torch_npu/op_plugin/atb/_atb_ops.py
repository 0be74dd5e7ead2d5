from npu_emu.ops.atb import install as _register_atb_extensions
