// What operators must note for the choice of a backward pass's thread.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>

namespace npu_emu {

// A node does not show whether its saved tensors have hooks. Those that this thread numbered from here on have none.
extern constinit thread_local uint64_t first_unhooked_node;

inline void note_saved_tensor_hooks() {
  if (C10_UNLIKELY(!at::SavedTensorDefaultHooks::get_tls_state().stack.empty()))
    first_unhooked_node = at::sequence_number::peek();
}

}  // namespace npu_emu
