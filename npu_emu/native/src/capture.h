// Graph capture: the host calls made on a capturing stream are kept, undone at the end, and run again by a replay.
#pragma once

#include "common.h"

namespace npu_emu {
class Loans;
struct Entry;
struct RandomState;
struct Rule;
}  // namespace npu_emu

namespace npu_emu::capture {

struct Graph;

extern std::atomic<int> streams_capturing;
std::shared_ptr<Graph> find(Stream stream);

inline std::shared_ptr<Graph> of(Stream stream) {
  return C10_UNLIKELY(streams_capturing.load(std::memory_order_relaxed)) ? find(stream) : nullptr;
}
int64_t pool_of(Stream stream);

// Raises during a capture: a replay would not repeat the copy that moves values to a resized storage.
void check_move(DeviceIndex device);

// The three moments of a captured call. Only `produced` gets npu tensors.
void before(Graph& graph, const Entry& entry, Values arguments, const Loans& loans);
void after(Graph& graph, Entry& entry, const Rule& rule, int64_t kernel, Values arguments, const Stack& results,
           std::shared_ptr<RandomState> random);
void produced(Graph& graph, const Entry& entry, const Stack& results);

}  // namespace npu_emu::capture
