from npu_emu.runtime.grad_scaler import autocast, custom_bwd, custom_fwd
