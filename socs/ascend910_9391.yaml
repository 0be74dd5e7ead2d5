# Atlas A3. A device is one die.
format: 1
name: ascend910_9391
extends: _common.yaml
aliases: ["9391", "910_93", a3]

unified_buffer:
  value: 192 KiB
  source: "hicann/runtime: src/platform/platform_config ub_size"
  confidence: source
system_memory:
  value: 2.73 GiB
  source: "sgl-project/sglang issue 29838: a 64 GiB part shows 61.27 GiB; assumed alike for 32 GiB parts"
  confidence: inferred
family:
  value: "910_93"
  source: "the product tables of the aclnn documents in hicann/ops-math, ops-nn, ops-cv and ops-transformer"
  confidence: source
aclnn_format_cast_from_cann:
  value: 9.1.0
  source: "Ascend/pytorch: torch_npu/csrc/aten/common/FormatCastKernelNpu.cpp IsAclnnFormatCastSupported"
  confidence: source

# The first variant is the default.
variants:
  source: "hicann/runtime: src/platform/platform_config; Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.h"
  confidence: source
  value:
    Ascend910_9391: {soc_version: 250, cube_cores: 24, vector_cores: 48, l2_cache: 192 MiB, memory: 64 GiB}
    Ascend910_9392: {soc_version: 251, cube_cores: 24, vector_cores: 48, l2_cache: 192 MiB, memory: 64 GiB}
    Ascend910_9381: {soc_version: 252, cube_cores: 24, vector_cores: 48, l2_cache: 192 MiB, memory: 64 GiB}
    Ascend910_9382: {soc_version: 253, cube_cores: 24, vector_cores: 48, l2_cache: 192 MiB, memory: 64 GiB}
    Ascend910_9372: {soc_version: 254, cube_cores: 20, vector_cores: 40, l2_cache: 192 MiB, memory: 64 GiB}
    Ascend910_9362: {soc_version: 255, cube_cores: 20, vector_cores: 40, l2_cache: 168 MiB, memory: 64 GiB}
    Ascend910_9363: {soc_version: 256, cube_cores: 20, vector_cores: 40, l2_cache: 168 MiB, memory: 32 GiB}
