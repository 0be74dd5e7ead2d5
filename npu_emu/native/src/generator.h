// Device generators: a seed and an offset, from which each random operator gets a CPU generator of its own.
#pragma once

#include <ATen/core/Generator.h>

#include "common.h"

namespace npu_emu {

constexpr uint64_t kOffsetStep = 4;  // torch's counter-based generators move in fours

struct RandomState {
  std::atomic<uint64_t> seed{c10::default_rng_seed_val}, offset{0};
};

const at::Generator& default_generator(DeviceIndex device);
at::Generator new_generator(DeviceIndex device);
std::shared_ptr<RandomState> state_of(const at::Generator& generator);

// The CPU generator for the state's next draw.
at::Generator host_generator(RandomState& state, bool advance);

}  // namespace npu_emu
