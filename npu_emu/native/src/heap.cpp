// Charging allocations to the heap model, and its settings.
#include "heap.h"

#include <torch/csrc/autograd/graph_task.h>

#include <chrono>

#include "capture.h"
#include "heap_model.h"
#include "place.h"
#include "reuse.h"
#include "storage.h"

namespace npu_emu::heap {
namespace {

thread_local int64_t chosen_pools[kDeviceSlots];

// The start of `Counters` in journal.py. It lies in a mapped file, and so outlasts any exit.
struct Chart {
  static constexpr int64_t kMostPoints = 400;
  struct Point {
    int64_t milliseconds, bytes;  // when a stretch of allocations began, and the most that one device held in it
  };
  int64_t peak, peak_reserved, allocations, points, halvings;
  Point timeline[kMostPoints];

  void add(DeviceIndex device) {
    static DeviceIndex last_device = 0;
    last_device = std::max(last_device, device);
    int64_t bytes = 0;
    for (int each = 0; each <= last_device; ++each)
      bytes = std::max(bytes, heap_of(each).stats.allocated_bytes[0].current);
    peak = std::max(peak, bytes);
    peak_reserved = std::max(peak_reserved, heap_of(device).stats.reserved_bytes[0].current);
    if (allocations >> halvings == kMostPoints) halve();
    if (allocations++ >> halvings < points) {
      timeline[points - 1].bytes = std::max(timeline[points - 1].bytes, bytes);
    } else {
      timeline[points++] = {std::chrono::steady_clock::now().time_since_epoch() / std::chrono::milliseconds(1), bytes};
    }
  }

  void halve() {
    for (int64_t i = 0; i < kMostPoints; i += 2)
      timeline[i / 2] = {timeline[i].milliseconds, std::max(timeline[i].bytes, timeline[i + 1].bytes)};
    points /= 2, ++halvings;
  }
};
Chart* chart = nullptr;

// Python notes the lines that allocate. A small allocation costs far less than that, so it hears only of a sample.
enum class Sampling { None, Some, All };
std::atomic<Sampling> sampling{Sampling::None};

bool is_sampled(size_t bytes) {
  constexpr uint32_t large = 4 << 20, first_of_a_size = 128, period = 251;
  static std::atomic<uint32_t> counts[32];
  if (sampling == Sampling::All || bytes >= large) return true;
  const uint32_t count = counts[std::bit_width(bytes)].fetch_add(1, std::memory_order_relaxed);
  return count < first_of_a_size || count % period == 0;
}

// For the ledger, Python hears of every allocation. It fetches the frees, which may come where it cannot run.
std::atomic<bool> ledger{false};
std::vector<int64_t> frees;  // pairs: the block's name, and whether a backward pass freed it

int64_t name_of(const Block& block) { return reuse::address_of(block); }

IValue take_frees() {
  Lock lock(state_mutex());
  return std::exchange(frees, {});
}

C10_NOINLINE Block* entered(Block* block) try {
  const int64_t device = stream_of(*block).device_index();
  const int64_t stranded = statistics(device).inactive_split_bytes[0].current;
  ask("allocated", name_of(*block), device, int64_t(block->size), stranded, current_place(), take_frees());
  return block;
} catch (...) {
  release(block);
  throw;
}

// For sorted addresses of the host's bytes: an empty CPU tensor on each live npu storage that holds any of them.
NPU_EXPOSE(storages_at, [](Tensor addresses) {
  const auto *first = addresses.const_data_ptr<int64_t>(), *last = first + addresses.numel();
  std::vector<Tensor> found;
  Lock lock(state_mutex());
  for (int device = 0; device < kDeviceSlots; ++device) {
    for (const auto& [address, segment] : heap_of(device).segments) {
      for (const Block* block = segment.first; block; block = block->next) {
        if (!block->memory) continue;
        const Storage& twin = block->memory->twin;
        const auto start = reinterpret_cast<int64_t>(twin.data());
        if (const auto* at = std::lower_bound(first, last, start); at != last && size_t(*at - start) < twin.nbytes())
          found.push_back(at::detail::make_tensor<c10::TensorImpl>(Storage(twin), c10::DispatchKeySet(DispatchKey::CPU),
                                                                   caffe2::TypeMeta::Make<uint8_t>()));
      }
    }
  }
  return found;
});
NPU_EXPOSE(heap_keep_ledger, [](bool on) { ledger = on; });
NPU_EXPOSE(heap_take_frees, [] { return take_frees(); });
NPU_EXPOSE(heap_block_of, [](Tensor tensor) -> int64_t {
  const Memory* memory = memory_of(tensor);
  return memory && memory->block ? name_of(*memory->block) : 0;
});
NPU_EXPOSE(heap_overdraw, [](int64_t bytes) {
  Lock lock(state_mutex());
  overdraft = bytes;
});
NPU_EXPOSE(heap_sample, [](int64_t level) { sampling = Sampling(level); });
NPU_EXPOSE(heap_keep_peaks, [](int64_t address) {
  Lock lock(state_mutex());
  chart = reinterpret_cast<Chart*>(address);
});
NPU_EXPOSE(heap_share, [](int64_t file, IValue ids) {
  const auto& visible = ids.toTupleRef().elements();
  Lock lock(state_mutex());
  for (size_t device = 0; device < kDeviceSlots; ++device) {
    Heap& heap = heap_of(device);
    heap.shared = device < visible.size() ? SharedDevice{int(file), visible[device].toInt()} : SharedDevice{};
    heap.shared.hold(heap.reserved());
  }
});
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
NPU_EXPOSE(heap_wait_and_empty_cache, [] { wait_and_empty_cache(); });
NPU_EXPOSE(heap_fraction, [](int64_t device) { return heap_of(device).fraction; });
NPU_EXPOSE(heap_use_pool, [](int64_t device, int64_t pool) {
  heap_of(device);  // checks the index
  return std::exchange(chosen_pools[device], pool);
});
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
  const CallScope call;
  const bool watched = sampling != Sampling::None, sampled = watched && is_sampled(bytes);
  if (sampled) ask("allocating", CallScope::outermost);
  Heap& heap = heap_of(stream.device_index());
  const int64_t chosen = chosen_pools[stream.device_index()], owner = chosen ? chosen : capture::pool_of(stream);
  const size_t n = block_size(std::min(bytes, size_t{1} << 62));
  {
    std::unique_lock lock(state_mutex());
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
      if (chart) chart->add(stream.device_index());
      lock.unlock();
      return C10_UNLIKELY(ledger) ? entered(block) : block;
    }
    ++heap.stats.num_ooms;
    heap.trace("oom", heap.free(), n, pool, site);
  }
  if (watched && !sampled) ask("allocating", CallScope::outermost);
  ask("out_of_memory", int64_t(stream.device_index()), int64_t(segment_size(n)));
  return allocate(stream, bytes);  // it has not raised, so it has granted an overdraft
}

void release(Block* block) {
  Lock lock(state_mutex());
  if (C10_UNLIKELY(ledger))
    frees.insert(frees.end(), {name_of(*block), torch::autograd::get_current_graph_task_id() >= 0});
  heap_of(stream_of(*block).device_index()).give_back(block);
}

Stream stream_of(const Block& block) { return block.segment->pool->stream; }

bool has_chosen_pool(DeviceIndex device) { return chosen_pools[device]; }

bool could_hold(DeviceIndex device, size_t bytes) {
  Lock lock(state_mutex());
  const Heap& heap = heap_of(device);
  const size_t room = std::min(heap.limit(), heap.reserved() + heap.free() + overdraft);
  return bytes <= room && heap.stats.allocated_bytes[0].current + bytes <= room;
}

void wait_and_empty_cache() {
  for (DeviceIndex device = 0; device < kDeviceSlots; ++device) {
    const bool is_used = [&] {
      Lock lock(state_mutex());
      return heap_of(device).reserved() > 0;
    }();
    if (is_used) c10::impl::getDeviceGuardImpl(kNpu)->synchronizeDevice(device);
  }
  empty_cache();
}

void empty_cache() {
  Lock lock(state_mutex());
  for (int device = 0; device < kDeviceSlots; ++device) heap_of(device).shrink(0);
}

std::pair<size_t, size_t> free_and_total(DeviceIndex device) {
  Lock lock(state_mutex());
  return {heap_of(device).free(), sizes.capacity};
}

}  // namespace npu_emu::heap
