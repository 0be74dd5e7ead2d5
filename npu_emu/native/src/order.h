// The happens-before order of streams, events and the host, and the accesses that it fails to order.
#pragma once

#include <map>

#include "footprint.h"
#include "reuse.h"

namespace npu_emu {
struct Memory;
}

namespace npu_emu::order {

// For each stream, how many of its operators are known to have finished.
using Clock = std::vector<uint64_t>;

// One operator: which stream ran it, and where the program asked for it.
struct Launch {
  Stream stream;
  const std::string* op;
  int64_t place;
  size_t lane = 0;
  uint64_t tick = 0;
  uint64_t capture = 0;  // captured work does not run now, so it races only with work of the same capture
};

// One stream's reads, or its writes, of views of about one extent: the last access to each view.
struct Trail {
  size_t lane;
  bool write;
  int extent_bits;
  uint64_t capture;
  uint64_t last_tick = 0;
  std::map<Footprint, Launch> accesses;
};

// An access to bytes that have been freed since.
struct Leftover {
  Launch launch;
  size_t begin, end;
};

struct History {
  c10::SmallVector<Trail, 2> trails;
  std::vector<Leftover> inherited;  // from earlier tensors whose blocks this memory took over
  std::vector<Stream> recorded;     // by record_stream
  std::shared_ptr<reuse::Region> region;
  const void* start = nullptr;  // of the host's bytes, when they were first accessed
};
History& history_of(Memory& memory);  // call it under the lock

// Accesses and waits are followed only while this is true.
extern std::atomic<bool> tracking;

// Makes the launch its stream's latest.
void stamp(Launch& launch);
void touch(const Launch& launch, const c10::DataPtr& data, Footprint bytes, bool write);  // Python may raise

// Whether the launch ends before anything that the host, or the later launch, does now. Call them under the lock.
bool precedes_host(const Launch& launch);
bool precedes(const Launch& launch, const Launch& later);

// Whether an event follows the launch; and that nobody can read a download's target any more. Both under the lock.
bool is_marked(const Launch& launch);
void abandon(const Launch& download);

IValue describe(const Launch& launch, bool write);  // an `Access` of detector.py

Clock now(Stream stream);
void wait(Stream stream, const Clock& point);
void host_wait(const Clock& point);
void host_wait(DeviceIndex device);

// The answer to a query about work that has run. Python chooses it where the chip might give either.
bool query(Stream stream, const Clock& point);

void record_stream(Memory* memory, Stream stream);
void inherit(Memory& memory);
void freed(Memory& memory);
void swap_histories(Memory& a, Memory& b);

inline void allocated(Memory& memory) {
  if (C10_UNLIKELY(tracking)) inherit(memory);
  if (C10_UNLIKELY(reuse::graphs_alive)) reuse::allocated(memory);
}

}  // namespace npu_emu::order
