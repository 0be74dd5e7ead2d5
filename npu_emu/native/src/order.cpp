// Vector clocks. They are kept here because a Python call per operator would double a small model's time;
// Python words the few conflicts that they turn up.
#include "order.h"

#include <bit>
#include <numeric>

#include "capture.h"
#include "guard.h"
#include "storage.h"
#include "transfers.h"

namespace npu_emu::order {

std::atomic<bool> tracking{false};

namespace {

// Accesses to a freed block that the block's own stream has not waited for. Their ranges are the device's addresses.
struct FreedBlock {
  Stream owner;
  size_t end;
  std::vector<Leftover> accesses;
};

struct State {
  std::map<std::pair<DeviceIndex, StreamId>, size_t> lanes;
  std::vector<Clock> clocks;
  // One host for all threads: they order themselves by means that we cannot see.
  Clock synchronized;  // what it has waited for
  Clock host;          // the same, and what its queries have found finished
  Clock doubted;       // what it went on asking about, so that it cannot have been waiting for the answer
  Clock uncaptured;    // each stream's last work that really ran
  Clock marked;        // what an event or another stream can wait for
  uint64_t capture = 1;
  std::set<std::pair<size_t, uint64_t>> abandoned;  // by lane and tick
  std::map<size_t, FreedBlock> freed;  // by `reuse::address_of`
  size_t freed_after_sweep = 0;
  std::map<const void*, Memory*> accessed;  // by `History::start`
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

uint64_t ticks_of(const Clock& clock, size_t lane) { return lane < clock.size() ? clock[lane] : 0; }
bool is_over(uint64_t capture) { return capture && capture != state.capture; }
bool has_seen(const Clock& clock, const Launch& launch) {
  return launch.tick <= ticks_of(clock, launch.lane) || is_over(launch.capture);
}

bool covers(const Clock& clock, const Clock& other) {
  for (size_t lane = 0; lane < other.size(); ++lane) {
    if (other[lane] > ticks_of(clock, lane)) return false;
  }
  return true;
}

bool precedes_lane(const Launch& launch, size_t lane) {
  return has_seen(state.clocks[lane], launch) || has_seen(state.host, launch);
}

// `condition` is a key of `_CONFLICTS` in detector.py.
struct Conflict {
  const char* condition;
  Launch earlier;
  bool write;
};

// Keeps the latest of a stream's accesses that conflict with this one.
void find_conflict(const Trail& trail, const Launch& launch, const Footprint& bytes, std::vector<Conflict>& found) {
  const uint64_t ordered =
      std::max(ticks_of(state.clocks[launch.lane], trail.lane), ticks_of(state.synchronized, trail.lane));
  const bool doubts = ticks_of(state.doubted, trail.lane) > ordered;
  if (trail.last_tick <= (doubts ? ordered : std::max(ordered, ticks_of(state.host, trail.lane)))) return;
  const size_t first = bytes.begin - std::min(bytes.begin, size_t{1} << trail.extent_bits);
  for (auto at = trail.accesses.lower_bound({first, first + 1});
       at != trail.accesses.end() && at->first.begin < bytes.end; ++at) {
    const auto& [old_bytes, old] = *at;
    const bool queried = has_seen(state.host, old);
    if (old.tick <= ordered || (queried && !has_seen(state.doubted, old))) continue;
    const Overlap shared = overlap(old_bytes, bytes);
    if (shared == Overlap::No) continue;
    const char* condition = queried ? "ignored_query" : shared == Overlap::Yes ? "missing_wait" : "tangled_views";
    const auto known = std::ranges::find(found, old.lane, [](const Conflict& each) { return each.earlier.lane; });
    if (known == found.end()) {
      found.push_back({condition, old, trail.write});
    } else if (known->earlier.tick < old.tick) {
      *known = {condition, old, trail.write};
    }
  }
}

void remember(History& history, const Launch& launch, const Footprint& bytes, bool write) {
  const int bits = std::bit_width(bytes.end - bytes.begin);
  auto trail = std::ranges::find_if(history.trails, [&](const Trail& each) {
    return each.lane == launch.lane && each.write == write && each.extent_bits == bits &&
           each.capture == launch.capture;
  });
  if (trail == history.trails.end())
    trail = history.trails.insert(trail, Trail{launch.lane, write, bits, launch.capture});
  trail->last_tick = std::max(trail->last_tick, launch.tick);
  trail->accesses.insert_or_assign(bytes, launch);
}

// The memory behind a storage. An alias, as DLPack makes, knows it only by address: `bytes` is then shifted to it.
Memory* owner_of(const c10::DataPtr& data, Footprint& bytes) {
  if (Memory* memory = memory_of(data)) return memory;
  const auto next = state.accessed.upper_bound(data.get());
  if (next == state.accessed.begin()) return nullptr;
  Memory* memory = std::prev(next)->second;
  const size_t offset = uintptr_t(data.get()) - uintptr_t(memory->twin.data());
  bytes.begin += offset;
  bytes.end += offset;
  return offset < memory->twin.nbytes() ? memory : nullptr;
}

void unlist(const Memory& memory) {
  const auto found = state.accessed.find(memory.history ? memory.history->start : nullptr);
  if (found != state.accessed.end() && found->second == &memory) state.accessed.erase(found);
}

// For each stream, its last access that would outlive the memory, with the range of all such.
std::vector<Leftover> unprotected(const Memory& memory) {
  std::vector<Leftover> found;
  if (!memory.block) return found;
  const size_t owner = lane_of(heap::stream_of(*memory.block));
  const auto& recorded = memory.history->recorded;
  for (const Trail& trail : memory.history->trails) {
    if (trail.lane == owner) continue;
    for (const auto& [bytes, launch] : trail.accesses) {
      if (precedes_lane(launch, owner) || std::ranges::count(recorded, launch.stream)) continue;
      auto known = std::ranges::find(found, trail.lane, [](const Leftover& each) { return each.launch.lane; });
      if (known == found.end()) known = found.insert(known, {launch, bytes.begin, bytes.end});
      if (known->launch.tick < launch.tick) known->launch = launch;
      known->begin = std::min(known->begin, bytes.begin);
      known->end = std::max(known->end, bytes.end);
    }
  }
  return found;
}

// Drops the accesses that have been waited for, and says whether none is left.
bool expire(FreedBlock& block) {
  std::erase_if(block.accesses, [&](const Leftover& each) { return precedes_lane(each.launch, lane_of(block.owner)); });
  return block.accesses.empty();
}

NPU_EXPOSE(track_order, [](bool on) {
  {
    Lock lock(state_mutex());
    if (tracking.exchange(on) == on) return;
    // The waits and writes of an untracked stretch go unseen, so everything before it counts as finished.
    for (const Clock& clock : state.clocks) join(state.synchronized, clock);
    state.host = state.synchronized;
    state.freed.clear();
    reuse::forget_overwrites();
  }
  transfers::settle();
});

// A stream that was idle before a capture is idle after it.
NPU_EXPOSE(forget_captured_work, [] {
  {
    Lock lock(state_mutex());
    ++state.capture;
    Clock idle(state.clocks.size());
    for (size_t lane = 0; lane < idle.size(); ++lane) {
      if (ticks_of(state.uncaptured, lane) <= ticks_of(state.synchronized, lane)) idle[lane] = state.clocks[lane][lane];
    }
    join(state.synchronized, idle);
    join(state.host, idle);
  }
  transfers::settle();
});

// Only the stream that owns the block may take a `record_stream` back.
NPU_EXPOSE(erase_stream, [](Tensor tensor, int64_t device, int64_t id) {
  Memory* memory = memory_of(tensor);
  Lock lock(state_mutex());
  if (!memory || !memory->block || !memory->history) return;
  if (heap::stream_of(*memory->block) != current_stream(tensor.device().index())) return;
  std::erase(memory->history->recorded, stream_by_id(device, id));
});

// ((allocating stream, access), ...) for uses that would outlive their memory: of live tensors, or of freed ones.
NPU_EXPOSE(unprotected_uses, [](bool live) {
  Stack rows;
  const auto add = [&](Stream owner, const std::vector<Leftover>& uses) {
    for (const Leftover& use : uses) rows.push_back(tuple(owner.id(), describe(use.launch, false)));
  };
  Lock lock(state_mutex());
  if (live) {
    for (const auto& [start, memory] : state.accessed) add(heap::stream_of(*memory->block), unprotected(*memory));
  } else {
    for (auto& [begin, block] : state.freed) {
      if (!expire(block)) add(block.owner, block.accesses);
    }
  }
  return tuple_of(rows);
});

// For the waits that Python carries out. They are made when the stream gets to them.
NPU_EXPOSE(stream_clock, [](int64_t device, int64_t id) {
  const Clock clock = now(stream_by_id(device, id));
  return IValue(std::vector<int64_t>(clock.begin(), clock.end()));
});
NPU_EXPOSE(join_clock, [](int64_t device, int64_t id, IValue ticks) {
  Clock clock;
  for (const IValue& tick : ticks.toTupleRef().elements()) clock.push_back(tick.toInt());
  wait(stream_by_id(device, id), clock);
});
NPU_EXPOSE(host_joins, [](int64_t device, int64_t id) { host_wait(now(stream_by_id(device, id))); });

}  // namespace

History& history_of(Memory& memory) {
  if (!memory.history) memory.history = std::make_unique<History>();
  return *memory.history;
}

bool precedes_host(const Launch& launch) { return has_seen(state.host, launch); }
bool precedes(const Launch& launch, const Launch& later) {
  return launch.capture != later.capture || precedes_lane(launch, later.lane);
}

IValue describe(const Launch& launch, bool write) {
  return tuple(*launch.op, launch.place, write, int64_t(launch.stream.device_index()), launch.stream.id());
}

void stamp(Launch& launch) {
  const bool captured = capture::pool_of(launch.stream);
  Lock lock(state_mutex());
  launch.lane = lane_of(launch.stream);
  launch.tick = ++state.clocks[launch.lane][launch.lane];
  launch.capture = captured ? state.capture : 0;
  state.uncaptured.resize(state.clocks.size());
  if (!captured) state.uncaptured[launch.lane] = launch.tick;
}

void touch(const Launch& launch, const c10::DataPtr& data, Footprint bytes, bool write) {
  std::vector<Conflict> conflicts;
  {
    Lock lock(state_mutex());
    Memory* memory = owner_of(data, bytes);
    if (!memory || !memory->block) return;
    History& history = history_of(*memory);
    if (!history.start) state.accessed[history.start = data.get()] = memory;
    const auto finished = std::ranges::remove_if(history.trails, [](const Trail& trail) {
      return trail.last_tick <= ticks_of(state.synchronized, trail.lane) || is_over(trail.capture);
    });
    history.trails.erase(finished.begin(), finished.end());
    for (const Trail& trail : history.trails) {
      if (trail.lane != launch.lane && trail.capture == launch.capture && (write || trail.write))
        find_conflict(trail, launch, bytes, conflicts);
    }
    std::erase_if(history.inherited, [&](const Leftover& old) {
      if (!write || precedes(old.launch, launch) || overlap({old.begin, old.end}, bytes) == Overlap::No) return false;
      if (!state.abandoned.contains({old.launch.lane, old.launch.tick}))
        conflicts.push_back({"missing_record_stream", old.launch, false});
      return true;
    });
    const bool may_be_stale = history.region && !launch.capture;
    if (const auto replay = may_be_stale ? reuse::overwriter(*history.region, bytes, write) : std::nullopt)
      conflicts.push_back({"overwritten_by_graph", {replay->stream, &reuse::kReplay, replay->place}, true});
    remember(history, launch, bytes, write);
  }
  for (const Conflict& each : conflicts)
    ask("conflict", each.condition, describe(each.earlier, each.write), describe(launch, write));
}

Clock now(Stream stream) {
  Lock lock(state_mutex());
  const Clock& clock = state.clocks[lane_of(stream)];
  join(state.marked, clock);
  return clock;
}

bool is_marked(const Launch& launch) { return launch.tick <= ticks_of(state.marked, launch.lane); }

void abandon(const Launch& download) {
  auto& known = state.abandoned;
  const size_t lane = download.lane;
  // What the host has waited for cannot conflict.
  known.erase(known.lower_bound({lane, 0}), known.upper_bound({lane, ticks_of(state.synchronized, lane)}));
  known.emplace(lane, download.tick);
}

void wait(Stream stream, const Clock& point) {
  Lock lock(state_mutex());
  join(state.clocks[lane_of(stream)], point);
}

void host_wait(const Clock& point) {
  {
    Lock lock(state_mutex());
    join(state.synchronized, point);
    join(state.host, point);
  }
  transfers::settle();
}

void host_wait(DeviceIndex device) {
  if (!tracking) return;
  Clock all;
  {
    Lock lock(state_mutex());
    for (const auto& [stream, lane] : state.lanes) {
      if (stream.first == device) join(all, state.clocks[lane]);
    }
  }
  host_wait(all);
}

bool query(Stream stream, const Clock& point) {
  bool answered;
  {
    Lock lock(state_mutex());
    if (covers(state.synchronized, point)) return true;
    answered = covers(state.host, point);
  }
  const int64_t work = std::accumulate(point.begin(), point.end(), int64_t{0});
  const bool yes =
      ask(answered ? "is_asked_again" : "is_ready", int64_t(stream.device_index()), stream.id(), work).toBool();
  if (yes) {
    Lock lock(state_mutex());
    join(answered ? state.doubted : state.host, point);
  }
  transfers::settle();
  return answered || yes;
}

// Remembered even while nothing is tracked, since it protects every later use too.
void record_stream(Memory* memory, Stream stream) {
  if (!memory) return;
  Lock lock(state_mutex());
  auto& recorded = history_of(*memory).recorded;
  if (!std::ranges::count(recorded, stream)) recorded.push_back(stream);
}

void inherit(Memory& memory) {
  const size_t begin = reuse::address_of(*memory.block), end = begin + memory.block->requested;
  Lock lock(state_mutex());
  reuse::cut_out(state.freed, begin, end, [&](FreedBlock& block) {
    if (expire(block) || block.owner != heap::stream_of(*memory.block)) return;
    for (const Leftover& old : block.accesses) {
      const size_t from = std::max(old.begin, begin), to = std::min({old.end, block.end, end});
      if (from < to) history_of(memory).inherited.push_back({old.launch, from - begin, to - begin});
    }
  });
}

void freed(Memory& memory) {
  Lock lock(state_mutex());
  unlist(memory);
  if (memory.history->region) reuse::freed(memory.history->region);
  if (!tracking || !memory.block) return;
  const size_t address = reuse::address_of(*memory.block);
  FreedBlock block{heap::stream_of(*memory.block), address + memory.block->requested, unprotected(memory)};
  block.accesses.insert(block.accesses.end(), memory.history->inherited.begin(), memory.history->inherited.end());
  if (expire(block)) return;
  for (Leftover& each : block.accesses) each = {each.launch, address + each.begin, address + each.end};
  state.freed.insert_or_assign(address, std::move(block));
  if (state.freed.size() <= 2 * state.freed_after_sweep) return;
  for (auto at = state.freed.begin(); at != state.freed.end();) at = expire(at->second) ? state.freed.erase(at) : ++at;
  state.freed_after_sweep = state.freed.size();
}

void swap_histories(Memory& a, Memory& b) {
  Lock lock(state_mutex());
  unlist(a), unlist(b);
  std::swap(a.history, b.history);
  for (Memory* memory : {&a, &b}) {
    if (memory->history && memory->history->region) memory->history->region->memory = memory;
  }
}

}  // namespace npu_emu::order
