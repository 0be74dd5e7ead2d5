// Running one operator on the host.
#pragma once

#include "rule.h"

namespace npu_emu {

// Lends the npu arguments at the top of the stack to the CPU kernel, and replaces them by npu results.
void run_on_host(Entry& entry, Stack& stack);

// The computation alone: CPU arguments in, CPU results out.
void compute(Entry& entry, const Rule& rule, int64_t kernel, Values arguments, Stack& results);

}  // namespace npu_emu
