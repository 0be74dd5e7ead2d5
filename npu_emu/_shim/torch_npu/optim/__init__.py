from npu_emu.runtime import exports as _exports
from npu_emu.runtime.optimizers import NpuFusedAdam, NpuFusedAdamW, NpuFusedSGD

__getattr__, __dir__ = _exports.only_gaps(
    __name__,
    """
    NpuFusedAdadelta NpuFusedAdamP NpuFusedBertAdam NpuFusedLamb NpuFusedOptimizerBase NpuFusedRMSprop
    NpuFusedRMSpropTF
    """,
)
