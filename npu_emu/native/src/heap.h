// A model of the caching allocator. It deals in addresses of its own and holds no bytes.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "common.h"

namespace npu_emu {
struct Memory;
}

namespace npu_emu::heap {

struct Segment;

struct Block {
  Segment* segment;
  size_t address, size, requested = 0;
  Block *previous = nullptr, *next = nullptr;
  bool allocated = false;
  Site site;
  const Memory* memory = nullptr;  // whose charge it is
};

// Spans an operator's call. All that the outermost one allocates counts as one run of the program's line.
struct CallScope {
  static inline thread_local int64_t depth = 0, outermost = 0;
  CallScope() { outermost += !depth++; }
  ~CallScope() { --depth; }
};

// Charges `bytes` to the stream's device. If they do not fit, Python raises the chip's error.
Block* allocate(Stream stream, size_t bytes);
void release(Block* block);

Stream stream_of(const Block& block);
bool has_chosen_pool(DeviceIndex device);  // on this thread
bool could_hold(DeviceIndex device, size_t bytes);
void empty_cache();
void wait_and_empty_cache();  // as torch_npu does: it first waits for each device in use
std::pair<size_t, size_t> free_and_total(DeviceIndex device);

c10::CachingDeviceAllocator::DeviceStats statistics(DeviceIndex device);
void reset_statistics(DeviceIndex device, bool peaks);

}  // namespace npu_emu::heap
