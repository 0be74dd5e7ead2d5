// Operators that the chip runs whole but that we run in pieces. The pieces are our business, not the chip's,
// so they are quiet: no rule warns about them or refuses them, going forward or backward.
#pragma once

#include "common.h"

namespace npu_emu {

bool is_quiet();

// Runs `pieces`, which leaves `results` values on the stack, and marks the autograd nodes that it made.
void run_quietly(Stack& stack, size_t results, c10::function_ref<void()> pieces);

}  // namespace npu_emu
