// Blocks, segments and pools, by the rules of torch's caching allocators. Every size comes from Python.
#include "heap.h"

#include <bit>
#include <deque>
#include <map>
#include <set>

#include "capture.h"
#include "guard.h"

namespace npu_emu::heap {

using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;

struct BestFit {
  bool operator()(const Block* a, const Block* b) const {
    return std::tie(a->size, a->address) < std::tie(b->size, b->address);
  }
};

// The free blocks that one stream may take for one class of size. `owner` 0 is the common pool.
struct Pool {
  Stream stream;
  int64_t owner;
  bool small;
  std::set<Block*, BestFit> free;
};

// An expandable segment spans more than the device; only its mapped pages count as reserved.
struct Segment {
  Pool* pool;
  size_t address, size;
  Block* first;
  size_t page = 0;
  std::vector<bool> mapped;
};

namespace {

// Python fills these in order (`runtime.allocator.Sizes`).
struct Sizes {
  size_t capacity, padding, min_block, small_request, small_segment, medium_request, medium_segment, large_rounding;
  size_t max_split, max_unsplit_waste, small_page, large_page, collect_permille, caching;
  size_t divisions[64];  // of each power of two
} sizes;

struct Trace {
  const char* action;
  size_t address, size;
  StreamId stream;
  Site site;
};

std::atomic<bool> history_sites{false};
size_t history_length = 0;
std::map<int64_t, int64_t> pool_holders;
thread_local int64_t chosen_pool = 0;

size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }

size_t block_size(size_t requested) {
  const size_t n = requested + sizes.padding, divisions = sizes.divisions[std::bit_width(n) - 1];
  return round_up(n,
                  divisions > 1 && n > sizes.min_block * divisions ? std::bit_floor(n) / divisions : sizes.min_block);
}

size_t segment_size(size_t n) {
  if (!sizes.caching) return n;
  if (n <= sizes.small_request) return sizes.small_segment;
  return n < sizes.medium_request ? sizes.medium_segment : round_up(n, sizes.large_rounding);
}

C10_ALWAYS_INLINE void move(c10::CachingAllocator::Stat& stat, int64_t by) {
  by >= 0 ? stat.increase(by) : stat.decrease(-by);
}

C10_ALWAYS_INLINE void move(StatArray& stat, const Pool& pool, int64_t by) {
  move(stat[0], by);
  move(stat[pool.small ? 1 : 2], by);
}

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

struct Heap {
  std::map<std::tuple<StreamId, int64_t, bool>, Pool> pools;
  std::map<size_t, Segment> segments;
  std::deque<Trace> history;
  DeviceStats stats;
  std::vector<DeviceStats> set_aside;
  size_t next_address = size_t{1} << 44;
  double fraction = 1;
  int64_t split_blocks = 0, split_bytes = 0;  // changes not yet in `stats`, which takes the net of a step

  size_t limit() const { return size_t(fraction * double(sizes.capacity)); }
  size_t reserved() const { return stats.reserved_bytes[0].current; }

  void trace(const char* action, size_t address, size_t size, const Pool& pool, const Site& site = {}) {
    if (C10_UNLIKELY(history_length)) remember(action, address, size, pool, site);
  }

  C10_NOINLINE void remember(const char* action, size_t address, size_t size, const Pool& pool, const Site& site) {
    history.push_back({action, address, size, pool.stream.id(), site});
    while (history.size() > history_length) history.pop_front();
  }

  void count_split(const Block* block, int sign) {
    if (block->segment->page || !(block->previous || block->next)) return;
    split_blocks += sign;
    split_bytes += sign * int64_t(block->size);
  }

  // Nearly every operator splits a block and joins it again, so the last block and set node to go are used anew.
  std::set<Block*, BestFit>::node_type spare_node;
  std::unique_ptr<Block> spare_block;

  void list(Block* block) {
    auto& free = block->segment->pool->free;
    if (spare_node) {
      spare_node.value() = block;
      free.insert(std::move(spare_node));
    } else {
      free.insert(block);
    }
    count_split(block, 1);
  }

  void unlist(Block* block) {
    spare_node = block->segment->pool->free.extract(block);
    count_split(block, -1);
  }

  void account(const Block& block, int sign) {
    const Pool& pool = *block.segment->pool;
    move(stats.allocation, pool, sign);
    move(stats.allocated_bytes, pool, sign * int64_t(block.size));
    move(stats.requested_bytes, pool, sign * int64_t(block.requested));
    if (split_blocks) move(stats.inactive_split, pool, std::exchange(split_blocks, 0));
    move(stats.inactive_split_bytes, pool, std::exchange(split_bytes, 0));
    if (block.size >= sizes.max_split) move(stats.oversize_allocations, sign);
  }

  void account(const Segment& segment, int sign) {
    move(stats.segment, *segment.pool, sign);
    move(stats.reserved_bytes, *segment.pool, sign * int64_t(segment.size));
    if (segment.size >= sizes.max_split) move(stats.oversize_segments, sign);
    ++(sign > 0 ? stats.num_device_alloc : stats.num_device_free);
    trace(sign > 0 ? "segment_alloc" : "segment_free", segment.address, segment.size, *segment.pool);
  }

  // Maps or unmaps the pages [from, to) of an expandable segment. False if the device lacks the room.
  bool set_mapped(Segment& segment, size_t from, size_t to, bool mapped) {
    if (from >= to) return true;
    const auto begin = segment.mapped.begin() + from, end = segment.mapped.begin() + to;
    const int64_t bytes = std::count(begin, end, !mapped) * segment.page;
    if (bytes == 0) return true;
    if (mapped && reserved() + bytes > limit()) return false;
    const size_t first = std::find(begin, end, !mapped) - segment.mapped.begin();
    std::fill(begin, end, mapped);
    move(stats.reserved_bytes, *segment.pool, mapped ? bytes : -bytes);
    ++(mapped ? stats.num_device_alloc : stats.num_device_free);
    trace(mapped ? "segment_map" : "segment_unmap", segment.address + first * segment.page, bytes, *segment.pool);
    return true;
  }

  Block* cached(Pool& pool, size_t n) {
    Block wanted{nullptr, 0, n};
    const auto found = pool.free.lower_bound(&wanted);
    if (found == pool.free.end()) return nullptr;
    Block* block = *found;
    if (block->segment->page) return block;
    // Oversize blocks are never split, so they serve only requests that nearly fill them.
    const size_t too_big = n < sizes.max_split ? sizes.max_split : n + sizes.max_unsplit_waste;
    return block->size < too_big ? block : nullptr;
  }

  Block* grow(Pool& pool, size_t n) {
    const size_t page = pool.small ? sizes.small_page : sizes.large_page;
    const size_t size = page ? round_up(sizes.capacity + sizes.capacity / 8, page) : segment_size(n);
    if (reserved() + (page ? n : size) > limit()) return nullptr;
    Segment& segment =
        segments[next_address] = {&pool, next_address, size, nullptr, page, std::vector<bool>(page ? size / page : 0)};
    segment.first = new Block{&segment, next_address, size};
    next_address += round_up(size, sizes.large_rounding);
    if (!page) account(segment, 1);
    list(segment.first);
    return segment.first;
  }

  void drop(Segment& unused) {
    if (!unused.page) account(unused, -1);
    unlist(unused.first);
    delete unused.first;
    segments.erase(size_t(unused.address));
  }

  // Gives back what the segment does not use, unless somebody holds its pool.
  void trim(Segment& segment) {
    if (pool_holders.contains(segment.pool->owner)) return;
    for (Block* block = segment.first; segment.page && block; block = block->next) {
      const size_t offset = block->address - segment.address;
      if (block->allocated) continue;
      set_mapped(segment, round_up(offset, segment.page) / segment.page, (offset + block->size) / segment.page, false);
    }
    if (!segment.first->allocated && !segment.first->next) drop(segment);
  }

  // Gives unused segments and pages back until no more than `target` bytes are reserved.
  void shrink(size_t target) {
    for (auto at = segments.begin(); at != segments.end() && reserved() > target;) trim(at++->second);
  }

  Block* take(Pool& pool, size_t n) {
    Block* block = cached(pool, n);
    if (!block && sizes.collect_permille && fraction < 1) shrink(limit() / 1000 * sizes.collect_permille);
    if (!block && !(block = grow(pool, n))) return nullptr;
    Segment& segment = *block->segment;
    const size_t offset = block->address - segment.address, rest = block->size - n;
    if (segment.page &&
        !set_mapped(segment, offset / segment.page, round_up(offset + n, segment.page) / segment.page, true)) {
      return nullptr;
    }
    unlist(block);
    if (pool.small || segment.page ? rest >= sizes.min_block : n < sizes.max_split && rest > sizes.small_request) {
      Block* tail = spare_block ? spare_block.release() : new Block;
      *tail = {&segment, block->address + n, rest, 0, block, block->next};
      if (tail->next) tail->next->previous = tail;
      block->next = tail;
      block->size = n;
      list(tail);
    }
    return block;
  }

  void absorb_next(Block* block) {
    const Block* next = block->next;
    spare_block.reset(block->next);
    block->size += next->size;
    block->next = next->next;
    if (block->next) block->next->previous = block;
  }

  void give_back(Block* block) {
    const Block was{block->segment, block->address, block->size, block->requested};
    const Site site = std::move(block->site);  // of the allocation: a free may come where the GIL cannot be taken
    block->allocated = false;
    block->requested = 0;
    if (block->next && !block->next->allocated) {
      unlist(block->next);
      absorb_next(block);
    }
    if (block->previous && !block->previous->allocated) {
      block = block->previous;
      unlist(block);
      absorb_next(block);
    }
    list(block);
    account(was, -1);
    trace("free_requested", was.address, was.requested, *was.segment->pool, site);
    trace("free_completed", was.address, was.requested, *was.segment->pool, site);
    if (!sizes.caching) trim(*was.segment);
  }
};

Heap& heap_of(int64_t device) {
  static auto* heaps = new Heap[kDeviceSlots];
  TORCH_CHECK(device >= 0 && device < kDeviceSlots, "Invalid device argument.");
  return heaps[device];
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
NPU_EXPOSE(heap_fraction, [](int64_t device) { return heap_of(device).fraction; });
NPU_EXPOSE(heap_describe, [](int64_t device) { return describe(device); });
NPU_EXPOSE(heap_keep_history, [](int64_t length, bool sites) {
  Lock lock(state_mutex());
  history_length = length;
  history_sites = sites;
  for (int device = 0; length == 0 && device < kDeviceSlots; ++device) heap_of(device).history.clear();
});
NPU_EXPOSE(heap_choose_pool, [](int64_t pool) { return std::exchange(chosen_pool, pool); });
NPU_EXPOSE(heap_hold_pool, [](int64_t pool, int64_t change) {
  Lock lock(state_mutex());
  const int64_t holders = pool_holders[pool] += change;
  if (holders <= 0) pool_holders.erase(pool);
  return holders;
});

}  // namespace

Block* allocate(Stream stream, size_t bytes) {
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
