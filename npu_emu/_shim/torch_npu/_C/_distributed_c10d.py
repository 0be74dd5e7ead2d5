from npu_emu.runtime import exports as _exports

ProcessGroupHCCL = _exports.not_emulated(f"{__name__}.ProcessGroupHCCL")
ProcessGroupHCCL.Options = _exports.not_emulated(f"{__name__}.ProcessGroupHCCL.Options")
