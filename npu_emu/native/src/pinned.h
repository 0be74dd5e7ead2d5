// Pinned host memory.
#pragma once

#include <c10/core/Allocator.h>

namespace npu_emu {

c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

}  // namespace npu_emu
