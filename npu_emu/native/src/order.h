// The happens-before order of streams, events and the host, and the accesses that it fails to order.
#pragma once

#include <c10/util/DimVector.h>

#include "common.h"

namespace npu_emu {
struct Memory;
}

namespace npu_emu::order {

// For each stream, how many of its operators are known to have finished.
using Clock = std::vector<uint64_t>;

// One operator: which stream ran it, and where the program asked for it.
struct Launch {
  Stream stream;
  size_t lane;
  uint64_t tick;
  const std::string* op;
  Site site;
};

struct Access {
  Launch launch;
  bool write, dense;
  size_t begin, end, item_size;
  c10::DimVector sizes, strides;
  bool stale = false;  // made through an earlier tensor whose block this memory took over
};

struct History {
  std::vector<Access> accesses;
  std::vector<Stream> recorded;  // by record_stream
};

// Nothing below does any work while this is false.
extern std::atomic<bool> tracking;

Launch launch(Stream stream, const std::string* op);
void touch(const Launch& launch, const Tensor& tensor, bool write);  // Python hears of each conflict, and may raise

void record(Stream stream, Clock& event);
void wait(Stream stream, const Clock& event);
void wait(Stream stream, Stream other);
void host_wait(const Clock& event);
void host_wait(Stream stream);
void host_wait(DeviceIndex device);

void record_stream(Memory* memory, Stream stream);
void allocated(Memory& memory);
void freed(Memory& memory);
void swap_histories(Memory& a, Memory& b);

}  // namespace npu_emu::order
