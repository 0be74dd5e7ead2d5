# Atlas A5. No source says which variant is typical.
format: 1
name: ascend950
extends: _common.yaml
aliases: ["950", a5]

unified_buffer:
  value: 248 KiB
  source: "hicann/runtime: src/platform/platform_config ub_size"
  confidence: source
unpadded_from_cann:
  value: 9.1.0
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp AddPadSize"
  confidence: source
driver_version:
  value: 25.7.rc1
  source: "SwanHubX/SwanLab pull request 1719; servers differ"
  confidence: inferred
npu_smi:
  value: slots
  source: "SwanHubX/SwanLab pull request 1719; vllm-project/vllm-ascend: setup.py, vllm_ascend/cpu_binding.py"
  confidence: source
link_name:
  value: UB
  source: "vllm-project/vllm-ascend: tests/ut/device_allocator/test_cpu_binding.py"
  confidence: inferred
family:
  value: "950"
  source: "the product tables of the aclnn documents in hicann/ops-math, ops-nn, ops-cv and ops-transformer"
  confidence: source
overflow:
  value: inf_nan
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.cpp IsSupportInfNan"
  confidence: source
exact_gelu:
  value: true
  source: "Ascend/op-plugin: op_plugin/ops/opapi/GeluOutKernelNpuOpApi.cpp; hicann/ops-nn: aclnnGelu.md"
  confidence: source
legacy_kernels:
  value: false
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.cpp IsAclnnOnly"
  confidence: source
internal_formats:
  value: locked_off
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/register/OptionRegister.cpp SetOption"
  confidence: source
float32_conv3d_weights:
  value: false
  source: "Ascend/pytorch: torch_npu/utils/_module.py CONV3D_SUPPORT_FP32_SOC_PREFIX"
  confidence: source
host_operators:
  value:
    - _embedding_bag_per_sample_weights_backward
    - scatter_reduce.two
    - scatter_reduce_.two
  source: "Ascend/op-plugin: op_plugin/ops/opapi/EmbeddingBagPerSampleWeightsBackward*, ScatterReduce*"
  confidence: source
scaled_matmul:
  value: true
  source: "Ascend/op-plugin: op_plugin/ops/opapi/ScaledMmKernelNpuOpApi.cpp, ScaledGroupMmKernelNpuOpApi.cpp"
  confidence: source
max_pool_mask:
  value: false
  source: "Ascend/op-plugin: op_plugin/ops/opapi/MaxPool2dWithIndicesKernelNpuOpApi.cpp"
  confidence: source
dilated_max_pool:
  value: true
  source: "hicann/ops-nn: pooling/max_pool3d_with_argmax_v2/op_api"
  confidence: source
adaptive_pool_indices:
  value: int64
  source: "Ascend/op-plugin: op_plugin/ops/opapi/AdaptiveMaxPool3dKernelNpuOpApi.cpp"
  confidence: source
bag_max_indices:
  value: false
  source: "Ascend/op-plugin: op_plugin/ops/opapi/EmbeddingBagNpuOpApi.cpp"
  confidence: source
index_fill_reads_index:
  value: true
  source: "Ascend/op-plugin: op_plugin/ops/opapi/IndexFillKernelNpuOpApi.cpp"
  confidence: source
uniform_promotion:
  value: true
  source: "hicann/ops-math: the promotion of scalars in aclnn_add.cpp, aclnn_mul.cpp, aclnn_div.cpp, aclnn_gt_scalar.cpp"
  confidence: source
stepwise_foreach_sub:
  value: false
  source: "hicann/ops-nn: foreach/foreach_sub_list/op_kernel/arch35/foreach_sub_list_simt.h"
  confidence: source
composed_multinomial_from:
  value: 1
  source: "hicann/ops-math: random/stateless_sample_multinomial/op_api/aclnn_multinomial.cpp UseAicpuPath"
  confidence: source
multinomial_shares_draws:
  value: false
  source: "hicann/ops-math: random/stateless_sample_multinomial/op_api/aclnn_multinomial.cpp"
  confidence: source
signbit_compares:
  value: false
  source: "hicann/ops-math: math/signbit/op_api/aclnn_signbit.cpp"
  confidence: source
stable_sort:
  value: true
  source: "Ascend/pytorch: docs/zh/api/native_api/pytorch_2-13-0/torch.md"
  confidence: source
ctc_alignment:
  value: 1
  source: "Ascend/op-plugin: op_plugin/utils/KernelNpuOutputSize.cpp ctc_loss_npu_output_size"
  confidence: source
strict_internal_formats:
  value: true
  source: "Ascend/op-plugin: torchnpugen/gen.py"
  confidence: source
copies_whole_nz:
  - value: false
    source: "Ascend/pytorch: torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp"
    confidence: source
  - value: true
    since: 2.13.0
    source: "The wheel of torch_npu 2.13.0: the text of copy_'s refusal in libtorch_npu.so"
    confidence: source
captures_dropout:
  value: false
  source: "Ascend/op-plugin: op_plugin/ops/opapi/{NativeDropout,Exponential,ScaledDotProductAttention}KernelNpuOpApi.cpp"
  confidence: source
host_operands_from_cann:
  value: 9.1.0
  source: "Ascend/op-plugin: op_plugin/utils/op_api_common.h is_ascend950_path"
  confidence: source
withdrawn_operators:
  value:
    npu::npu_prompt_flash_attention: Interface npu_prompt_flash_attention is no longer supported on Ascend950.
    npu::npu_incre_flash_attention: Interface npu_incre_flash_attention is no longer supported on Ascend950.
    npu::npu_fusion_attention_v3: Ascend950 not support
    npu::npu_fusion_attention_grad_v3: Ascend950 not support
    npu::npu_mla_prolog_v2: npu_mla_prolog_v2 not support on this soc version, please use npu_mla_prolog_v3
    npu::npu_ciou_backward: npu_ciou_backward is not supported on Ascend950 and above
  source: "Ascend/op-plugin: the FlashAttention, MlaPrologV2 and Ciou kernels in op_plugin/ops/opapi"
  confidence: source
dvm_promotes_bf16:
  value: false
  source: "Ascend/pytorch: torch_npu/_inductor/dvm/__init__.py"
  confidence: source
dvm_int64:
  value: false
  source: "Ascend/pytorch: torch_npu/_inductor/dvm/op_emitter.py"
  confidence: source
dvm_gathers:
  value: true
  source: "mindspore-ai/dvm: GatherLoad is for the C310 core alone"
  confidence: source
dvm_matmul_inner_limit:
  value: null
  source: "Ascend/pytorch: torch_npu/_inductor/dvm/op_emitter.py"
  confidence: source
tiling_buffer:
  value: 256 KiB
  source: "Ascend/pytorch: torch_npu/_inductor/config.py"
  confidence: source
persistent_reduction:
  value: 4096
  source: "Ascend/pytorch: torch_npu/_inductor, should_use_persistent_reduction"
  confidence: source
mlir_backend:
  value: false
  source: "Ascend/pytorch: the documents of torch_npu/_inductor"
  confidence: source

# Rates, for estimates of time
cube_operations:
  value: {float16: 8192, bfloat16: 8192, float32: 4096, int8: 16384, float8: 16384, float4: 32768}
  source: "gitcode.com/cann/ops-nn issue 6033, which quotes the white paper; float32 is the HF32 rate that Ascend/msmodeling 84fec85: tensor_cast/device.py assumes"
  confidence: inferred
vector_operations:
  value: 256
  source: "derived from the white paper's vector rates in gitcode.com/cann/ops-nn issue 6033"
  confidence: inferred
efficiency:
  value: {default: [0.9, 0.8]}
  source: "assumed by Ascend/msmodeling 84fec85: tensor_cast/device.py"
  confidence: inferred
host_bandwidth:
  value: 18
  source: "Ascend/msmodeling 84fec85: tensor_cast/device.py assumes 56% of 32 GB/s for the PCIe of Atlas 350"
  confidence: inferred
collective_microseconds:
  value: 5
  source: "assumed by Ascend/msmodeling 84fec85: tensor_cast/device.py"
  confidence: inferred

# The first variant is the default.
variants:
  source: "hicann/runtime: src/platform/platform_config; Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.h"
  confidence: source
  value:
    Ascend950PR_9579:
      soc_version: 260
      cube_cores: 28
      vector_cores: 56
      l2_cache: 128 MiB
      memory: 128 GiB
      clock_mhz: 1650
      memory_bandwidth: &pr
        value: 1600
        source: "hicann/ops-math: docs/zh/develop/cross_platform_migration_guide.md"
        confidence: source
    Ascend950PR_957b:
      soc_version: 260
      cube_cores: 28
      vector_cores: 56
      l2_cache: 112 MiB
      memory: 112 GiB
      clock_mhz: 1650
      memory_bandwidth: &atlas350
        value: 1400
        source: "Ascend/msmodeling 84fec85: tensor_cast/device.py, for Atlas 350"
        confidence: inferred
      linked_devices: &four
        value: 4
        source: "Ascend/msmodeling 84fec85: tensor_cast/device.py, for Atlas 350"
        confidence: inferred
      links: &mesh
        value: 3
        source: "Ascend/msmodeling 84fec85: tensor_cast/device.py, for Atlas 350"
        confidence: inferred
      link_bandwidth: &link
        value: 45
        source: "Ascend/msmodeling 84fec85: tensor_cast/device.py assumes 85% of 53 GB/s"
        confidence: inferred
      network_bandwidth: &pcie
        value: 18
        source: "Ascend/msmodeling 84fec85: tensor_cast/device.py assumes 56% of 32 GB/s over PCIe"
        confidence: inferred
    Ascend950PR_957c:
      soc_version: 260
      cube_cores: 28
      vector_cores: 56
      l2_cache: 112 MiB
      memory: 84 GiB
      clock_mhz: 1650
      memory_bandwidth: *atlas350
      linked_devices: *four
      links: *mesh
      link_bandwidth: *link
      network_bandwidth: *pcie
    Ascend950PR_957d:
      soc_version: 260
      cube_cores: 28
      vector_cores: 56
      l2_cache: 96 MiB
      memory: 96 GiB
      clock_mhz: 1650
      memory_bandwidth: &scaled
        value: 1200
        source: "hicann/runtime 681ef761: src/platform/platform_config, the lesser ddr_rate x 100 GB/s, which gives the 1400, 1600 and 4000 published for other variants"
        confidence: inferred
    Ascend950PR_9589: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 128 MiB, memory: 128 GiB, clock_mhz: 1650, memory_bandwidth: *pr}
    Ascend950PR_958b: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 112 MiB, memory: 112 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 1400}}
    Ascend950PR_9599: {soc_version: 260, cube_cores: 36, vector_cores: 72, l2_cache: 128 MiB, memory: 128 GiB, clock_mhz: 1800, memory_bandwidth: *pr}
    Ascend950DT_9571:
      soc_version: 260
      cube_cores: 28
      vector_cores: 56
      l2_cache: 128 MiB
      memory: 144 GiB
      clock_mhz: 1650
      memory_bandwidth: &dt
        value: 4000
        source: "besthub.dev, on the Ascend 950 white paper, for the full part"
        confidence: inferred
    Ascend950DT_9572: {soc_version: 260, cube_cores: 28, vector_cores: 56, l2_cache: 128 MiB, memory: 96 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 4000}}
    Ascend950DT_9573: {soc_version: 260, cube_cores: 28, vector_cores: 56, l2_cache: 112 MiB, memory: 126 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 3500}}
    Ascend950DT_9574: {soc_version: 260, cube_cores: 28, vector_cores: 56, l2_cache: 112 MiB, memory: 84 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 3500}}
    Ascend950DT_9575: {soc_version: 260, cube_cores: 28, vector_cores: 56, l2_cache: 128 MiB, memory: 96 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 3100}}
    Ascend950DT_9576: {soc_version: 260, cube_cores: 28, vector_cores: 56, l2_cache: 128 MiB, memory: 64 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 3100}}
    Ascend950DT_9577: {soc_version: 260, cube_cores: 28, vector_cores: 56, l2_cache: 112 MiB, memory: 84 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 2700}}
    Ascend950DT_9578: {soc_version: 260, cube_cores: 28, vector_cores: 56, l2_cache: 112 MiB, memory: 56 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 2700}}
    Ascend950DT_9581: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 128 MiB, memory: 144 GiB, clock_mhz: 1650, memory_bandwidth: *dt}
    Ascend950DT_9582: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 128 MiB, memory: 96 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 4000}}
    Ascend950DT_9583: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 112 MiB, memory: 126 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 3500}}
    Ascend950DT_9584: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 112 MiB, memory: 84 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 3500}}
    Ascend950DT_9585: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 128 MiB, memory: 96 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 3100}}
    Ascend950DT_9586: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 128 MiB, memory: 64 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 3100}}
    Ascend950DT_9587: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 112 MiB, memory: 84 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 2700}}
    Ascend950DT_9588: {soc_version: 260, cube_cores: 32, vector_cores: 64, l2_cache: 112 MiB, memory: 56 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 2700}}
    Ascend950DT_9591: {soc_version: 260, cube_cores: 36, vector_cores: 72, l2_cache: 128 MiB, memory: 144 GiB, clock_mhz: 1800, memory_bandwidth: *dt}
    Ascend950DT_9592: {soc_version: 260, cube_cores: 36, vector_cores: 72, l2_cache: 128 MiB, memory: 96 GiB, clock_mhz: 1800, memory_bandwidth: {<<: *scaled, value: 4000}}
    Ascend950DT_9595: {soc_version: 260, cube_cores: 36, vector_cores: 72, l2_cache: 128 MiB, memory: 96 GiB, clock_mhz: 1800, memory_bandwidth: {<<: *scaled, value: 3100}}
    Ascend950DT_9596: {soc_version: 260, cube_cores: 36, vector_cores: 72, l2_cache: 128 MiB, memory: 64 GiB, clock_mhz: 1800, memory_bandwidth: {<<: *scaled, value: 3100}}
    Ascend950DT_95A1: {soc_version: 260, cube_cores: 36, vector_cores: 72, l2_cache: 128 MiB, memory: 144 GiB, clock_mhz: 1800, memory_bandwidth: *dt}
    Ascend950DT_95A2: {soc_version: 260, cube_cores: 36, vector_cores: 72, l2_cache: 128 MiB, memory: 96 GiB, clock_mhz: 1800, memory_bandwidth: {<<: *scaled, value: 4000}}
    Ascend950DT_950x: {soc_version: 260, cube_cores: 8, vector_cores: 16, l2_cache: 32 MiB, memory: 24 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 1000}}
    Ascend950DT_950y: {soc_version: 260, cube_cores: 8, vector_cores: 16, l2_cache: 32 MiB, memory: 16 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 700}}
    Ascend950PR_950z: {soc_version: 260, cube_cores: 4, vector_cores: 8, l2_cache: 16 MiB, memory: 24 GiB, clock_mhz: 1650, memory_bandwidth: {<<: *scaled, value: 200}}
