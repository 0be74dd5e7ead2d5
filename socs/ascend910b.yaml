# Atlas A2. The bare name Ascend910B belongs to a first-generation chip, so no variant reports it.
format: 1
name: ascend910b
extends: _common.yaml
aliases: [910b, a2]

unified_buffer:
  value: 192 KiB
  source: "hicann/runtime: src/platform/platform_config ub_size"
  confidence: source
system_memory:
  value: 3.04 GiB
  source: "vllm-project/vllm-ascend issue 1127: a 64 GiB part shows 60.96 GiB; assumed alike for 32 GiB parts"
  confidence: inferred
family:
  value: 910B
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
    Ascend910B1: {soc_version: 220, cube_cores: 24, vector_cores: 48, l2_cache: 192 MiB, memory: 64 GiB}
    Ascend910B2: {soc_version: 221, cube_cores: 24, vector_cores: 48, l2_cache: 192 MiB, memory: 64 GiB}
    Ascend910B2C:
      soc_version: 222
      cube_cores: 24
      vector_cores: 48
      l2_cache: 192 MiB
      memory:
        value: 64 GiB
        source: "not given; taken from Ascend910B2"
        confidence: inferred
    Ascend910B3: {soc_version: 223, cube_cores: 20, vector_cores: 40, l2_cache: 192 MiB, memory: 64 GiB}
    Ascend910B4: {soc_version: 224, cube_cores: 20, vector_cores: 40, l2_cache: 96 MiB, memory: 32 GiB}
    Ascend910B4-1: {soc_version: 225, cube_cores: 20, vector_cores: 40, l2_cache: 168 MiB, memory: 32 GiB}
