// Left alone, torch gives an unknown device the math path for attention, which is slow and keeps far more memory.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include "common.h"

namespace npu_emu {
namespace {

NPU_EXPOSE(use_cpu_attention_choice,
           [] { at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(at::native::_fused_sdp_choice_cpp); });

}  // namespace
}  // namespace npu_emu
