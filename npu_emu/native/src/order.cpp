// Vector clocks. They are kept here because a Python call per operator would double a small model's time;
// Python judges the few conflicts that they turn up.
#include "order.h"

#include <ATen/EmptyTensor.h>

#include <map>
#include <set>

#include "guard.h"
#include "storage.h"

namespace npu_emu::order {

std::atomic<bool> tracking{false};

namespace {

constexpr size_t kAccessesKept = 32, kLeftoversKept = 4096;  // forgetting can miss a race but never invents one

// An access to a freed block that the block's own stream has not waited for.
struct Leftover {
  Stream owner;
  size_t begin, end;
  Access access;
};

struct State {
  std::map<std::pair<DeviceIndex, StreamId>, size_t> lanes;
  std::vector<Clock> clocks;
  Clock host;  // one for all threads: they order themselves by means that we cannot see
  std::vector<Leftover> leftovers;
  std::set<Memory*> shared;  // used by a stream that did not allocate it
};
State& state = *new State;

size_t lane_of(Stream stream) {
  const auto [found, added] = state.lanes.try_emplace({stream.device_index(), stream.id()}, state.clocks.size());
  if (added) state.clocks.emplace_back(found->second + 1);
  return found->second;
}

void join(Clock& into, const Clock& from) {
  if (into.size() < from.size()) into.resize(from.size());
  for (size_t lane = 0; lane < from.size(); ++lane) into[lane] = std::max(into[lane], from[lane]);
}

bool has_seen(const Clock& clock, const Launch& launch) {
  return launch.lane < clock.size() && launch.tick <= clock[launch.lane];
}

bool precedes(const Launch& launch, size_t lane) {
  return has_seen(state.clocks[lane], launch) || has_seen(state.host, launch);
}

// True if whatever conflicts with `old` from now on conflicts with `next` too.
bool supersedes(const Access& next, const Access& old) {
  if (!precedes(old.launch, next.launch.lane) || (old.write && !next.write)) return false;
  if (next.dense) return next.begin <= old.begin && old.end <= next.end;
  return next.begin == old.begin && next.sizes == old.sizes && next.strides == old.strides;
}

bool unprotected(const Memory& memory, const Access& access) {
  const auto& recorded = memory.history->recorded;
  return memory.block && !precedes(access.launch, lane_of(heap::stream_of(*memory.block))) &&
         (access.stale || std::find(recorded.begin(), recorded.end(), access.launch.stream) == recorded.end());
}

History& history_of(Memory& memory) {
  if (!memory.history) memory.history = std::make_unique<History>();
  return *memory.history;
}

IValue describe(const Access& access) {
  const auto numbers = [](const c10::DimVector& values) { return tuple_of(Stack(values.begin(), values.end())); };
  const Launch& launch = access.launch;
  return tuple(*launch.op, int64_t(launch.stream.device_index()), launch.stream.id(), access.write, access.stale,
               int64_t(access.begin), int64_t(access.item_size), numbers(access.sizes), numbers(access.strides),
               frames_of(launch.site));
}

NPU_EXPOSE(track_order, [](bool on) {
  Lock lock(state_mutex());
  if (tracking.exchange(on) == on) return;
  // The waits of an untracked stretch went unseen, so everything before it counts as finished.
  for (const Clock& clock : state.clocks) join(state.host, clock);
  state.leftovers.clear();
});

// Only the stream that owns the block may take a `record_stream` back.
NPU_EXPOSE(erase_stream, [](Tensor tensor, int64_t device, int64_t id) {
  Memory* memory = memory_of(tensor);
  Lock lock(state_mutex());
  if (!memory || !memory->block || !memory->history) return;
  if (heap::stream_of(*memory->block) != current_stream(tensor.device().index())) return;
  std::erase_if(memory->history->recorded,
                [&](Stream each) { return each.device_index() == device && each.id() == id; });
});

// ((allocating stream, access), ...) for uses that would outlive their memory: of live tensors, or of freed ones.
NPU_EXPOSE(unprotected_uses, [](bool live) {
  std::vector<std::pair<StreamId, Access>> uses;
  {
    Lock lock(state_mutex());
    for (const Memory* memory : live ? state.shared : std::set<Memory*>{}) {
      for (const Access& access : memory->history->accesses) {
        if (!access.stale && unprotected(*memory, access))
          uses.emplace_back(heap::stream_of(*memory->block).id(), access);
      }
    }
    for (const Leftover& leftover : state.leftovers) {
      if (!live && !precedes(leftover.access.launch, lane_of(leftover.owner)))
        uses.emplace_back(leftover.owner.id(), leftover.access);
    }
  }
  Stack rows;
  for (const auto& [owner, access] : uses) rows.push_back(tuple(owner, describe(access)));
  return tuple_of(rows);
});

}  // namespace

Launch launch(Stream stream, const std::string* op) {
  Site site = capture_site();
  Lock lock(state_mutex());
  const size_t lane = lane_of(stream);
  return {stream, lane, ++state.clocks[lane][lane], op, std::move(site)};
}

void touch(const Launch& launch, const Tensor& tensor, bool write) {
  Memory* memory = memory_of(tensor);
  if (!memory || !memory->block || tensor.is_nested() || tensor.numel() == 0) return;
  const size_t item = tensor.itemsize(), begin = tensor.storage_offset() * item;
  Access access{launch,
                write,
                tensor.is_non_overlapping_and_dense(),
                begin,
                begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), item),
                item,
                c10::DimVector(tensor.sizes()),
                c10::DimVector(tensor.strides())};
  std::vector<Access> conflicts;
  {
    Lock lock(state_mutex());
    auto& accesses = history_of(*memory).accesses;
    std::erase_if(accesses, [&](const Access& old) {
      const bool clash = old.stale ? write : write || old.write;
      if (clash && old.begin < access.end && access.begin < old.end && !precedes(old.launch, launch.lane)) {
        conflicts.push_back(old);
        return old.stale;
      }
      return has_seen(state.host, old.launch) || supersedes(access, old);
    });
    if (accesses.size() >= kAccessesKept) accesses.erase(accesses.begin());
    accesses.push_back(access);
    if (launch.stream != heap::stream_of(*memory->block)) state.shared.insert(memory);
  }
  for (const Access& earlier : conflicts) ask("conflict", describe(earlier), describe(access));
}

void record(Stream stream, Clock& event) {
  if (!tracking) return;
  Lock lock(state_mutex());
  event = state.clocks[lane_of(stream)];
}

void wait(Stream stream, const Clock& event) {
  if (!tracking) return;
  Lock lock(state_mutex());
  join(state.clocks[lane_of(stream)], event);
}

void wait(Stream stream, Stream other) {
  Clock event;
  record(other, event);
  wait(stream, event);
}

void host_wait(const Clock& event) {
  if (!tracking) return;
  Lock lock(state_mutex());
  join(state.host, event);
}

void host_wait(Stream stream) {
  Clock event;
  record(stream, event);
  host_wait(event);
}

void host_wait(DeviceIndex device) {
  if (!tracking) return;
  Lock lock(state_mutex());
  for (const auto& [stream, lane] : state.lanes) {
    if (stream.first == device) join(state.host, state.clocks[lane]);
  }
}

// Remembered even while nothing is tracked, since it protects every later use too.
void record_stream(Memory* memory, Stream stream) {
  if (!memory) return;
  Lock lock(state_mutex());
  auto& recorded = history_of(*memory).recorded;
  if (std::find(recorded.begin(), recorded.end(), stream) == recorded.end()) recorded.push_back(stream);
}

void allocated(Memory& memory) {
  const heap::Block& block = *memory.block;
  Lock lock(state_mutex());
  std::erase_if(state.leftovers, [&](Leftover& leftover) {
    if (precedes(leftover.access.launch, lane_of(leftover.owner))) return true;
    const size_t begin = std::max(leftover.begin, block.address),
                 end = std::min(leftover.end, block.address + block.requested);
    if (leftover.owner != heap::stream_of(block) || begin >= end) return false;
    Access& inherited = history_of(memory).accesses.emplace_back(leftover.access);
    inherited.stale = true;
    inherited.begin = begin - block.address;
    inherited.end = end - block.address;
    leftover.begin = end;
    return leftover.begin >= leftover.end;
  });
}

void freed(Memory& memory) {
  Lock lock(state_mutex());
  state.shared.erase(&memory);
  for (const Access& access : memory.history->accesses) {
    if (!tracking || state.leftovers.size() >= kLeftoversKept || !unprotected(memory, access)) continue;
    const size_t address = memory.block->address;
    state.leftovers.push_back({heap::stream_of(*memory.block), address + access.begin, address + access.end, access});
  }
}

void swap_histories(Memory& a, Memory& b) {
  Lock lock(state_mutex());
  state.shared.erase(&a);
  state.shared.erase(&b);
  std::swap(a.history, b.history);
}

}  // namespace npu_emu::order
