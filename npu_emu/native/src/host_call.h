// Running one operator on the host.
#pragma once

#include "rule.h"

namespace npu_emu {

// Lends the npu arguments at the top of the stack to the CPU kernel, and replaces them by npu results.
void run_on_host(Entry& entry, Stack& stack);

// The computation alone: CPU arguments in, CPU results out.
Stack compute(Entry& entry, const Rule& rule, int64_t kernel, const Stack& arguments);

}  // namespace npu_emu
