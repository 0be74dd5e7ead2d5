# Atlas 200I/500 A2.
format: 1
name: ascend310b
extends: _common.yaml
aliases: [310b]

unified_buffer:
  value: 248 KiB
  source: "hicann/runtime: src/platform/platform_config ub_size"
  confidence: source
devices:
  value: 1
  source: "hiascend.com: an Atlas 200I A2 module holds one chip"
  confidence: inferred
driver_version:
  value: 23.0.0
  source: "public output of npu-smi on 310B4 boards, which differ"
  confidence: inferred
npu_smi:
  value: module
  source: "public output of npu-smi on 310B4 boards"
  confidence: source
triton:
  value: false
  source: "triton-ascend 3.6.0.post4: backends/ascend/compiler.py get_libdevice"
  confidence: source
graph_capture:
  value: false
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/interface/AclInterface.cpp IsCaptureSupported"
  confidence: source
foreach_optimizers:
  value: false
  source: "Ascend/pytorch: torch_npu/utils/_optim.py"
  confidence: source
family:
  value: 310B
  source: "the product tables of the aclnn documents in hicann/ops-math, ops-nn, ops-cv and ops-transformer"
  confidence: source
overflow:
  value: saturate
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.cpp IsSupportInfNan"
  confidence: source
hf32:
  value: false
  source: "hiascend.com: ATC --allow_hf32 and SetHF32 say no, SetHF32Mode says yes"
  confidence: unknown
stepwise_foreach_sub:
  value: false
  source: "Ascend/op-plugin: op_plugin/ops/opapi/ForeachSubKernelNpuOpApi.cpp goes tensor by tensor"
  confidence: source
internal_formats:
  value: "on"
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/sys_ctrl/npu_sys_ctrl.cpp"
  confidence: source
float32_conv3d_weights:
  value: false
  source: "Ascend/pytorch: torch_npu/utils/_module.py CONV3D_SUPPORT_FP32_SOC_PREFIX"
  confidence: source
host_operators:
  value:
    - _embedding_bag_per_sample_weights_backward
    - logit
    - logit.out
    - logit_
    - logit_backward
    - logit_backward.grad_input
    - unfold_backward
    - _upsample_bilinear2d_aa
    - _upsample_bilinear2d_aa.out
    - _upsample_bilinear2d_aa_backward
    - _upsample_bilinear2d_aa_backward.grad_input
    - _upsample_bicubic2d_aa
    - _upsample_bicubic2d_aa.out
    - _upsample_bicubic2d_aa_backward
    - _upsample_bicubic2d_aa_backward.grad_input
  source: "Ascend/op-plugin: op_plugin/ops/opapi/EmbeddingBagPerSampleWeightsBackward*, Logit*, UnfoldBackward*, Upsample*2dAA*"
  confidence: source
dilated_max_pool:
  value: false
  source: "hicann/ops-nn: the pooling documents do not cover this chip; the others before Atlas A5 refuse it"
  confidence: unknown
composed_multinomial_from:
  value: 0
  source: "hicann/ops-math: random/stateless_sample_multinomial/op_api/aclnn_multinomial.cpp UseAicpuPath"
  confidence: source
max_pool3d_indices:
  value: false
  source: "Ascend/op-plugin: op_plugin/ops/opapi/MaxPool3dWithIndicesKernelNpuOpApi.cpp, aclops/MaxPool3dWithIndicesKernelNpu.cpp"
  confidence: source
dvm:
  value: false
  source: "mindspore-ai/dvm has no entry for this chip; Ascend/pytorch: test/test_dvm.py skips it"
  confidence: source

# Rates, for estimates of time
cube_operations:
  value: {float16: 8192, int8: 16384}
  source: "a cube of 16 x 16 x 16, which gives the 20 and 8 TOPS of hiascend.com: Atlas 200I A2 user guide"
  confidence: inferred
memory_bandwidth:
  value: 51.2
  source: "derived from hiascend.com: Atlas 200I A2 user guide, for the module with 12 GB; the smaller ones have 34.1"
  confidence: inferred
host_bandwidth:
  value: 12.8
  source: "the host shares the memory, so a copy gets half of the slowest module's 25.6 GB/s"
  confidence: inferred

# The first variant is the default.
variants:
  source: "hicann/runtime: src/platform/platform_config; Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.h"
  confidence: source
  value:
    Ascend310B1:
      soc_version: 240
      clock_mhz: 1224
      cube_cores: 1
      vector_cores: 1
      l2_cache: 4 MiB
      memory:
        value: 12 GiB
        source: "hiascend.com: Atlas 200I A2 user guide; modules carry 4, 8 or 12 GB, though platform_config says 32"
        confidence: inferred
    Ascend310B2:
      soc_version: 241
      cube_cores: 1
      vector_cores: 1
      l2_cache: 4 MiB
      memory:
        value: 12 GiB
        source: "hiascend.com: Atlas 200I A2 user guide; modules carry 4, 8 or 12 GB, and this is the largest"
        confidence: inferred
      clock_mhz: 1224
    Ascend310B3:
      soc_version: 242
      cube_cores: 1
      vector_cores: 1
      l2_cache: 4 MiB
      memory:
        value: 12 GiB
        source: "hiascend.com: Atlas 200I A2 user guide; modules carry 4, 8 or 12 GB, and this is the largest"
        confidence: inferred
      clock_mhz: 1224
    Ascend310B4:
      soc_version: 243
      cube_cores: 1
      vector_cores: 1
      l2_cache: 4 MiB
      memory:
        value: 4 GiB
        source: "hiascend.com: Atlas 200I DK A2 product description"
        confidence: source
      clock_mhz: 500
      memory_bandwidth:
        value: 25.6
        source: "derived from hiascend.com: Atlas 200I A2 user guide"
        confidence: inferred
