from torch.amp.grad_scaler import OptState

from npu_emu.runtime.grad_scaler import GradScaler
