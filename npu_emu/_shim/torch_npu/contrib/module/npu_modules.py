from npu_emu.runtime.contrib import DropoutWithByteMask
