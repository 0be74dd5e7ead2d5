// Device storage. Each npu storage owns a CPU storage over the same bytes, its twin.
#pragma once

#include "common.h"
#include "heap.h"
#include "order.h"

namespace npu_emu {

constexpr size_t kLargeBytes = size_t{32} << 20;  // from here on, a tensor is neither zeroed nor copied without need
constexpr size_t kHugeBytes = size_t{256} << 20;  // from here on, the host's own memory is a concern

// The context of an npu DataPtr.
struct Memory {
  Storage twin;
  heap::Block* block = nullptr;  // its charge against the chip
  int32_t rank = 1;              // of the tensor that it was made for
  int32_t format = -1;           // set by Python; -1 leaves it to follow from the rank
  bool internal_format = false;
  std::atomic<bool> untouched{false};
  std::unique_ptr<order::History> history;

  ~Memory();
  static void release(void* context) { delete static_cast<Memory*>(context); }
};

// Null for bytes that belong to somebody else: from_blob, DLPack, a slice of a storage.
inline Memory* memory_of(const c10::DataPtr& data) { return data.cast_context<Memory>(Memory::release); }
inline Memory* memory_of(const Tensor& tensor) {
  const Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();  // `has_storage` is a virtual call
  return storage ? memory_of(storage.data_ptr()) : nullptr;
}

Storage twin_of(const Storage& storage);

// Another CPU storage over the same bytes, which it keeps even if the first one is resized or moved.
Storage hold_bytes(const Storage& host);

// Makes a CPU storage the twin of a new npu storage, and charges it.
Storage adopt(Storage twin, DeviceIndex device, int64_t rank);

// Catches up with a twin that was resized or moved.
void follow_twin(const Storage& storage);

// Bytes that cost the host nothing until they are written.
c10::DataPtr address_space(size_t bytes);

// A CPU storage of such bytes, which read as zeros.
Storage zeroed_twin(size_t bytes);

// Whether a CPU storage's bytes are this process's own: not shared, pinned or borrowed.
bool is_private(const Storage& host);

c10::Allocator* device_allocator();
void resize_storage(const Storage& storage, size_t bytes);

// While one is set, this thread's large CPU allocations go to it first, and it may refuse them by throwing.
struct Admission {
  virtual void admit(size_t bytes) = 0;
};
extern constinit thread_local Admission* admission;

// The factories and methods that no CPU kernel can stand in for. They take and leave a boxed stack.
void empty(Stack& stack);
void empty_strided(Stack& stack);
void record_stream(Stack& stack);

}  // namespace npu_emu
