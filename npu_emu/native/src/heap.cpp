// Charging allocations to the heap model, and its settings.
#include "heap.h"

#include "capture.h"
#include "heap_model.h"

namespace npu_emu::heap {
namespace {

thread_local int64_t chosen_pool = 0;

NPU_EXPOSE(heap_configure, [](IValue numbers) {
  const auto& values = numbers.toTupleRef().elements();
  size_t fields[sizeof(Sizes) / sizeof(size_t)];
  TORCH_CHECK(values.size() == std::size(fields), "npu-emu: wrong number of allocator sizes");
  std::transform(values.begin(), values.end(), fields, [](const IValue& value) { return value.toInt(); });
  Lock lock(state_mutex());
  sizes = std::bit_cast<Sizes>(fields);
});
NPU_EXPOSE(heap_set_fraction, [](int64_t device, double fraction) {
  Lock lock(state_mutex());
  heap_of(device).fraction = fraction;
});
NPU_EXPOSE(heap_empty_cache, [] { empty_cache(); });
NPU_EXPOSE(heap_fraction, [](int64_t device) { return heap_of(device).fraction; });
NPU_EXPOSE(heap_choose_pool, [](int64_t pool) { return std::exchange(chosen_pool, pool); });
NPU_EXPOSE(heap_hold_pool, [](int64_t pool, int64_t change) {
  Lock lock(state_mutex());
  const int64_t holders = pool_holders[pool] += change;
  if (holders <= 0) pool_holders.erase(pool);
  return holders;
});

}  // namespace

Block* allocate(Stream stream, size_t bytes) {
  TORCH_CHECK(sizes.min_block, "The npu cannot allocate yet, because it is still starting");
  const Site site = history_sites ? capture_site() : nullptr;
  const int64_t owner = chosen_pool ? chosen_pool : capture::pool_of(stream);
  const size_t n = block_size(std::min(bytes, size_t{1} << 62));
  Heap& heap = heap_of(stream.device_index());
  {
    Lock lock(state_mutex());
    const bool small = n <= sizes.small_request;
    Pool& pool = heap.pools.try_emplace({stream.id(), owner, small}, Pool{stream, owner, small, {}}).first->second;
    Block* block = heap.take(pool, n);
    if (!block) {
      ++heap.stats.num_alloc_retries;
      heap.shrink(0);
      block = heap.take(pool, n);
    }
    if (block) {
      block->allocated = true;
      block->requested = bytes;
      block->site = site;
      heap.account(*block, 1);
      heap.trace("alloc", block->address, bytes, pool, site);
      return block;
    }
    ++heap.stats.num_ooms;
    heap.trace("oom", sizes.capacity - std::min(sizes.capacity, heap.reserved()), n, pool, site);
  }
  ask("out_of_memory", int64_t(stream.device_index()), int64_t(segment_size(n)));
  TORCH_INTERNAL_ASSERT(false, "the out-of-memory handler returned");
}

void release(Block* block) {
  Lock lock(state_mutex());
  heap_of(stream_of(*block).device_index()).give_back(block);
}

Stream stream_of(const Block& block) { return block.segment->pool->stream; }

bool could_hold(DeviceIndex device, size_t bytes) {
  Lock lock(state_mutex());
  const Heap& heap = heap_of(device);
  return bytes <= heap.limit() && heap.stats.allocated_bytes[0].current + bytes <= heap.limit();
}

void empty_cache() {
  Lock lock(state_mutex());
  for (int device = 0; device < kDeviceSlots; ++device) heap_of(device).shrink(0);
}

std::pair<size_t, size_t> free_and_total(DeviceIndex device) {
  Lock lock(state_mutex());
  return {sizes.capacity - std::min(sizes.capacity, heap_of(device).reserved()), sizes.capacity};
}

}  // namespace npu_emu::heap
