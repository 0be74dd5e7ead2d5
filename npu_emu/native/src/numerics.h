// The two numeric steps that are too frequent for Python.
#pragma once

#include "rule.h"

namespace npu_emu {

// Computes in float32 and rounds once, if the first argument's dtype is among `dtypes` and that is the quicker way.
bool run_widened(const Entry& entry, int64_t dtypes, Stack& stack);

// Hands Python the results and written arguments that hold an inf or a nan.
void report_non_finite(const Entry& entry, const Stack& arguments, const Stack& results);

}  // namespace npu_emu
