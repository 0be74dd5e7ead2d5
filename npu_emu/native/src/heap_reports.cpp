// What the heap model tells about itself: statistics, snapshots and history.
#include "heap_model.h"

namespace npu_emu::heap {
namespace {

constexpr int64_t DeviceStats::* kTotals[] = {&DeviceStats::num_alloc_retries, &DeviceStats::num_ooms,
                                              &DeviceStats::num_device_alloc, &DeviceStats::num_device_free};

std::vector<c10::CachingAllocator::Stat*> counters_of(DeviceStats& s) {
  std::vector counters{&s.oversize_allocations, &s.oversize_segments};
  for (auto* group : {&s.allocation, &s.segment, &s.inactive_split, &s.allocated_bytes, &s.reserved_bytes,
                      &s.inactive_split_bytes, &s.requested_bytes}) {
    for (auto& counter : *group) counters.push_back(&counter);
  }
  return counters;
}

IValue describe(DeviceIndex device) {
  struct Row {
    size_t address, size;
    StreamId stream;
    int64_t owner;
    bool small, expandable;
    std::vector<Block> blocks;
  };
  std::vector<Row> rows;
  std::deque<Trace> history;
  {
    Lock lock(state_mutex());
    history = heap_of(device).history;
    for (const auto& [address, segment] : heap_of(device).segments) {
      const auto is_mapped = [&](size_t at) { return !segment.page || segment.mapped[(at - address) / segment.page]; };
      bool open = false;  // each run of mapped pages shows as a segment of its own
      for (const Block* block = segment.first; block; block = block->next) {
        for (size_t at = block->address, end = at + block->size; at < end;) {
          size_t until = segment.page ? at : end;
          while (until < end && is_mapped(until) == is_mapped(at))
            until = std::min(end, address + round_up(until - address + 1, segment.page));
          if (is_mapped(at)) {
            const Pool& pool = *segment.pool;
            if (!open) rows.push_back({at, 0, pool.stream.id(), pool.owner, pool.small, segment.page != 0, {}});
            rows.back().size += until - at;
            rows.back().blocks.push_back(
                {nullptr, at, until - at, block->requested, nullptr, nullptr, block->allocated, block->site});
          }
          open = is_mapped(at);
          at = until;
        }
      }
    }
  }
  Stack segments, traces;
  for (const Row& row : rows) {
    Stack blocks;
    for (const Block& block : row.blocks) {
      blocks.push_back(tuple(int64_t(block.address), int64_t(block.size), int64_t(block.requested), block.allocated,
                             frames_of(block.site)));
    }
    segments.push_back(tuple(int64_t(row.address), int64_t(row.size), row.stream, row.owner, row.small, row.expandable,
                             tuple_of(blocks)));
  }
  for (const Trace& entry : history) {
    traces.push_back(
        tuple(entry.action, int64_t(entry.address), int64_t(entry.size), entry.stream, frames_of(entry.site)));
  }
  return tuple(tuple_of(segments), tuple_of(traces));
}

NPU_EXPOSE(heap_set_statistics_aside, [] {
  for (int device = 0; device < kDeviceSlots; ++device) {
    const DeviceStats outer = statistics(device);
    for (const bool peaks : {true, false}) reset_statistics(device, peaks);
    Lock lock(state_mutex());
    heap_of(device).set_aside.push_back(outer);
  }
});
NPU_EXPOSE(heap_merge_statistics, [] {
  Lock lock(state_mutex());
  for (int device = 0; device < kDeviceSlots; ++device) {
    Heap& heap = heap_of(device);
    const auto inner = counters_of(heap.stats), outer = counters_of(heap.set_aside.back());
    for (size_t i = 0; i < inner.size(); ++i) {
      inner[i]->peak = std::max(inner[i]->peak, outer[i]->peak);
      inner[i]->allocated += outer[i]->allocated;
      inner[i]->freed += outer[i]->freed;
    }
    for (const auto total : kTotals) heap.stats.*total += heap.set_aside.back().*total;
    heap.set_aside.pop_back();
  }
});
NPU_EXPOSE(heap_describe, [](int64_t device) { return describe(device); });
NPU_EXPOSE(heap_keep_history, [](int64_t length, bool sites) {
  Lock lock(state_mutex());
  history_length = length;
  history_sites = sites;
  for (int device = 0; length == 0 && device < kDeviceSlots; ++device) heap_of(device).history.clear();
});

}  // namespace

DeviceStats statistics(DeviceIndex device) {
  Lock lock(state_mutex());
  DeviceStats stats = heap_of(device).stats;
  // Work is finished when it is launched, so no block stays active after it is freed.
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  stats.max_split_size = sizes.max_split == size_t(INT64_MAX) ? -1 : sizes.max_split;
  return stats;
}

void reset_statistics(DeviceIndex device, bool peaks) {
  Lock lock(state_mutex());
  DeviceStats& stats = heap_of(device).stats;
  for (auto* counter : counters_of(stats)) peaks ? counter->reset_peak() : counter->reset_accumulated();
  for (const auto total : kTotals) stats.*total = peaks ? stats.*total : 0;
}

}  // namespace npu_emu::heap
