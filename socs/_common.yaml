# What all four chips share. A file whose name starts with an underscore is not a chip.
# Sources are at Ascend/pytorch 9e73e708, Ascend/op-plugin 517f2e7d and hicann/runtime 681ef761.
format: 1

devices:
  value: 8
  source: "a default of npu-emu, after the eight-card Atlas 800 servers"
  confidence: inferred
max_devices:
  value: 32
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUMacros.h"
  confidence: source
system_memory:
  value: 0
  source: "no public figure for the usable memory"
  confidence: unknown
context_memory:
  value: 0.33 GiB
  source: "no figure for this chip; taken from the start-up logs of vllm-project/vllm-ascend on Atlas A2"
  confidence: inferred
hccl_buffer:
  value: 200 MiB
  source: "hiascend.com: HCCL_BUFFSIZE; Ascend/pytorch: torch_npu/csrc/core/npu/register/OptionsManager.cpp"
  confidence: source
hccl_peer_buffer:
  value: 20 MiB
  source: "Ascend/pytorch: docs/zh/api/environment_variable/collective_communication/P2P_HCCL_BUFFSIZE.md"
  confidence: source
driver_version:
  value: 25.5.0
  source: "vllm-project/vllm-ascend issue 12050 shows it beside CANN 9.0.0; servers differ"
  confidence: inferred

# Operators
operator_table:
  value: tables/aten.tsv
  source: "Ascend/op-plugin: op_plugin/config/op_plugin_functions.yaml; Ascend/pytorch: torch_npu/csrc/aten/npu_native_functions.yaml"
  confidence: source
npu_operator_table:
  value: tables/custom_ops.tsv
  source: "Ascend/op-plugin: op_plugin/config/op_plugin_functions.yaml; Ascend/pytorch: torchnpugen/custom_functions.py"
  confidence: source
autocast_table:
  value: tables/autocast.tsv
  source: "Ascend/pytorch: torch_npu/csrc/aten/AutoCastOps.cpp"
  confidence: source
reports_bf16:
  value: true
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.cpp IsBF16Supported"
  confidence: source

# Dtypes and limits
kernel_table:
  value: tables/kernels.tsv
  source: "Ascend/op-plugin: op_plugin/ops/opapi"
  confidence: source
dtype_table:
  value: tables/dtypes.tsv
  source: "the product tables of the aclnn documents in hicann/ops-math, ops-nn, ops-cv and ops-transformer"
  confidence: source
max_rank:
  value: 8
  source: "hicann/ops-math: aclnnAdd.md, aclnnAbs.md; sgl-project/sglang issue 14159"
  confidence: source

# Quirks
channels_last:
  value: false
  source: "Ascend/pytorch: torch_npu/csrc/aten/common/TensorFactories.cpp, ToKernelNpu.cpp, TensorProperties.cpp, ResizeNpu.cpp"
  confidence: source
casts_to_float64:
  value: false
  source: "Ascend/pytorch: torch_npu/csrc/aten/common/ToKernelNpu.cpp"
  confidence: source
legacy_table:
  value: tables/legacy_only.tsv
  source: "Ascend/op-plugin: op_plugin/config/op_plugin_functions.yaml, torchnpugen/gen.py"
  confidence: source
host_operators:
  value:
    - _embedding_bag_per_sample_weights_backward
  source: "Ascend/op-plugin: op_plugin/ops/opapi/EmbeddingBagPerSampleWeightsBackwardKernelNpuOpApi.cpp"
  confidence: source
unfold_backward:
  - value: true
    source: &unfold "Ascend/op-plugin: op_plugin/ops/opapi/UnfoldBackwardLernelNpuOpApi.cpp"
    confidence: source
  - {value: false, until: 8.3.RC1, source: *unfold, confidence: source}
scaled_matmul:
  value: false
  source: "Ascend/op-plugin: op_plugin/ops/opapi/ScaledMmKernelNpuOpApi.cpp, ScaledGroupMmKernelNpuOpApi.cpp"
  confidence: source
max_pool_mask:
  value: true
  source: "Ascend/op-plugin: op_plugin/ops/opapi/MaxPool2dWithIndicesKernelNpuOpApi.cpp"
  confidence: source
dilated_max_pool:
  value: false
  source: "hicann/ops-nn: pooling/max_pool3d_with_argmax_v2/op_api"
  confidence: source
adaptive_pool_indices:
  value: int32
  source: "Ascend/op-plugin: op_plugin/ops/opapi/AdaptiveMaxPool3dKernelNpuOpApi.cpp"
  confidence: source
bag_max_indices:
  value: true
  source: "Ascend/op-plugin: op_plugin/ops/opapi/EmbeddingBagNpuOpApi.cpp"
  confidence: source
max_pool3d_indices:
  value: true
  source: "Ascend/op-plugin: op_plugin/ops/opapi/MaxPool3dWithIndicesKernelNpuOpApi.cpp, aclops/MaxPool3dWithIndicesKernelNpu.cpp"
  confidence: source
index_fill_reads_index:
  value: false
  source: "Ascend/op-plugin: op_plugin/ops/opapi/IndexFillKernelNpuOpApi.cpp"
  confidence: source
signbit_compares:
  value: true
  source: "hicann/ops-math: math/signbit/op_api/aclnn_signbit.cpp"
  confidence: source
stable_sort:
  value: false
  source: "Ascend/pytorch: docs/zh/api/native_api/pytorch_2-13-0/torch.md"
  confidence: source
ctc_alignment:
  value: 8
  source: "Ascend/op-plugin: op_plugin/utils/KernelNpuOutputSize.cpp ctc_loss_npu_output_size"
  confidence: source
composed_multinomial_from:
  value: 5001
  source: "hicann/ops-math: random/stateless_sample_multinomial/op_api/aclnn_multinomial.cpp UseAicpuPath"
  confidence: source
multinomial_shares_draws:
  value: true
  source: "hicann/ops-math: random/stateless_sample_multinomial/op_api/aclnn_multinomial.cpp GetRandomUniformReplaceMent"
  confidence: source

# Numerics and formats
uniform_promotion:
  value: false
  source: "hicann/ops-math: the promotion of scalars in aclnn_add.cpp, aclnn_mul.cpp, aclnn_div.cpp, aclnn_gt_scalar.cpp"
  confidence: source
stepwise_foreach_sub:
  value: true
  source: "hicann/ops-nn: foreach/foreach_sub_list/op_kernel/foreach_sub_list.cpp"
  confidence: source
overflow:
  value: switchable
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.cpp IsSupportInfNan"
  confidence: source
hf32:
  value: true
  source: "Ascend/pytorch: torch_npu/csrc/framework/interface/EnvVariables.cpp IsAllowConvHF32"
  confidence: source
hf32_mantissa_bits:
  value: 11
  source: "hiascend.com: ATC --allow_hf32"
  confidence: source
exact_gelu:
  value: false
  source: "Ascend/op-plugin: op_plugin/ops/opapi/GeluOutKernelNpuOpApi.cpp; hicann/ops-nn: aclnnGelu.md"
  confidence: source
legacy_kernels:
  value: true
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NpuVariables.cpp IsAclnnOnly"
  confidence: source
internal_formats:
  value: "off"
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/sys_ctrl/npu_sys_ctrl.cpp"
  confidence: source
format_table:
  value: tables/formats.tsv
  source: "Ascend/op-plugin: torchnpugen/gen.py, op_plugin/config/op_plugin_functions.yaml"
  confidence: source
float32_conv3d_weights:
  value: true
  source: "Ascend/pytorch: torch_npu/utils/_module.py CONV3D_SUPPORT_FP32_SOC_PREFIX"
  confidence: source

# Streams and graphs
streams_per_pool:
  value: 32
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUStream.cpp kStreamsPerPool"
  confidence: source
sync_launch_streams:
  value: 4
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUStream.cpp kSyncLaunchStreamsPerPool"
  confidence: source
triton:
  value: true
  source: "triton-ascend 3.6.0.post4: backends/ascend/compiler.py get_libdevice"
  confidence: source
graph_capture:
  value: true
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/interface/AclInterface.cpp IsCaptureSupported"
  confidence: source
foreach_optimizers:
  value: true
  source: "Ascend/pytorch: torch_npu/utils/_optim.py"
  confidence: source

# Fused operators and collectives
fused_tables:
  value:
    - tables/fused/activations.tsv
    - tables/fused/atb.tsv
    - tables/fused/attention.tsv
    - tables/fused/caches.tsv
    - tables/fused/collectives.tsv
    - tables/fused/detection.tsv
    - tables/fused/dropout.tsv
    - tables/fused/experts.tsv
    - tables/fused/matmuls.tsv
    - tables/fused/movement.tsv
    - tables/fused/norms.tsv
    - tables/fused/optimizers.tsv
    - tables/fused/positions.tsv
    - tables/fused/quantization.tsv
    - tables/fused/serving.tsv
    - tables/fused/softmaxes.tsv
    - tables/fused/availability.tsv
  source: "each row names its own source"
  confidence: source
collective_table:
  value: tables/collectives.tsv
  source: "each row names its own source"
  confidence: source

# Compiler
dvm:
  value: true
  source: "mindspore-ai/dvm: its table of chips"
  confidence: source
dvm_promotes_bf16:
  value: true
  source: "Ascend/pytorch: torch_npu/_inductor/dvm/__init__.py"
  confidence: source
dvm_int64:
  value: true
  source: "Ascend/pytorch: torch_npu/_inductor/dvm/op_emitter.py"
  confidence: source
dvm_gathers:
  value: false
  source: "mindspore-ai/dvm: GatherLoad is for the C310 core alone"
  confidence: source
dvm_matmul_inner_limit:
  value: 65280
  source: "Ascend/pytorch: torch_npu/_inductor/dvm/op_emitter.py"
  confidence: source
dvm_small_matmul:
  - {value: 0, source: &emitter "The wheels of torch_npu: _inductor/dvm/op_emitter.py", confidence: source}
  - {value: 256, since: 2.10.0.post4, until: 2.13.0, source: *emitter, confidence: source}
dvm_fuses_host_tensors:
  - {value: true, source: *emitter, confidence: source}
  - {value: false, until: 2.10.0.post4, source: *emitter, confidence: source}
dvm_fuses_reshape:
  - {value: true, source: &fusion "The wheels of torch_npu: _inductor/dvm/mlir_fusion.py", confidence: source}
  - {value: false, until: 2.10.0.post4, source: *fusion, confidence: source}
dvm_backend:
  - {value: true, source: &backends "The wheels of torch_npu: _inductor/__init__.py", confidence: source}
  - {value: false, until: 2.10.0.post4, source: *backends, confidence: source}
  - {value: true, since: 2.9.1, until: 2.10.0.post2, source: *backends, confidence: source}
dvm_reserved_buffer:
  value: 512
  source: "mindspore-ai/dvm: the tile limit of its vector kernels"
  confidence: source
tiling_buffer:
  value: 192 KiB
  source: "Ascend/pytorch: torch_npu/_inductor/config.py"
  confidence: source
persistent_reduction:
  value: 1024
  source: "Ascend/pytorch: torch_npu/_inductor, should_use_persistent_reduction"
  confidence: source
mlir_backend:
  value: true
  source: "Ascend/pytorch: the documents of torch_npu/_inductor"
  confidence: source

# Allocator
allocation_padding:
  value: 32
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp AddPadSize"
  confidence: source
min_block:
  value: 512
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp round_size"
  confidence: source
small_request:
  value: 1 MiB
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp get_allocation_size"
  confidence: source
small_segment:
  value: 2 MiB
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp get_allocation_size"
  confidence: source
medium_request:
  value: 10 MiB
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp get_allocation_size"
  confidence: source
medium_segment:
  value: 20 MiB
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp get_allocation_size"
  confidence: source
large_rounding:
  value: 2 MiB
  source: "Ascend/pytorch: torch_npu/csrc/core/npu/NPUCachingAllocator.cpp get_allocation_size"
  confidence: source

# Rates, for estimates of time
efficiency:
  value: {default: [0.7, 0.6], matmul: [0.84, 0.87]}
  source: "the default is assumed by Ascend/msmodeling 84fec85: tensor_cast/device.py; matmuls reach 77 to 90% in gameofdimension/gpu_benchmark, and 87% of the bandwidth in JoeZhang-0x000/vllm-infinicore, on Atlas A2"
  confidence: inferred
vector_operations:
  value: 128
  source: "derived from the vector rates of Ascend/msmodeling 84fec85: tensor_cast/device.py"
  confidence: inferred
kernel_microseconds:
  value: {default: 2, matmul: 5}
  source: "assumed by Ascend/msmodeling 84fec85: tensor_cast/device.py"
  confidence: inferred
gap_microseconds:
  value: 2.5
  source: "flashrt-project/FlashRT: docs/deployment_npu_groot_n17.md: one more kernel costs 4.5 us on 910B4, less kernel_microseconds"
  confidence: inferred
launch_microseconds:
  value: 19
  source: "no figure for an Ascend host; this is eager PyTorch with transformers beside an H100, from benchmarks/h100.jsonl"
  confidence: unknown
collective_microseconds:
  value: 10
  source: "assumed by Ascend/msmodeling 84fec85: tensor_cast/device.py"
  confidence: inferred
