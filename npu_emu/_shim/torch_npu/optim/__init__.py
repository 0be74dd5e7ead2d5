from npu_emu.runtime import exports as _exports

__getattr__, __dir__ = _exports.only_gaps(
    __name__,
    """
    NpuFusedAdadelta NpuFusedAdam NpuFusedAdamP NpuFusedAdamW NpuFusedBertAdam NpuFusedLamb NpuFusedOptimizerBase
    NpuFusedRMSprop NpuFusedRMSpropTF NpuFusedSGD
    """,
)
