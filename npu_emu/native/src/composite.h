// Operators that the chip runs whole but that we run in pieces. The pieces are our business, not the chip's,
// so they are quiet: no rule warns about them or refuses them, going forward or backward.
#pragma once

#include "common.h"

namespace torch::autograd {
struct Node;
}

namespace npu_emu {

struct Entry;

// Whether one of the node's hooks is ours, which says that a piece made it.
bool has_quiet_mark(const torch::autograd::Node& node);

// Whether the call being made is such a piece, and not a call of the user's hooks or subclasses between them. It may
// take the GIL.
bool is_quiet();

// The innermost such operator that this thread is in, going forward.
const Entry* enclosing_composite();

// Runs `pieces`, which replaces the entry's arguments on the stack by its results, and marks the nodes that it made.
void run_quietly(const Entry& entry, Stack& stack, c10::function_ref<void()> pieces);

}  // namespace npu_emu
