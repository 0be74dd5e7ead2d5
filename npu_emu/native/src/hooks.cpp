// torch's accelerator hooks, each handed to the part that does the work.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "generator.h"
#include "guard.h"
#include "pinned.h"
#include "storage.h"

namespace npu_emu {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return ask("device_count").toInt() > 0; }
  DeviceIndex deviceCount() const override { return ask("device_count").toInt(); }
  void init() const override { ensure_started(); }
  bool hasPrimaryContext(DeviceIndex device) const override { return started && device_was_used(device); }
  DeviceIndex getCurrentDevice() const override { return current.device; }
  Device getDeviceFromPtr(void*) const override { return {kNpu, current.device}; }

  const at::Generator& getDefaultGenerator(DeviceIndex device) const override { return default_generator(device); }
  at::Generator getNewGenerator(DeviceIndex device) const override { return new_generator(device); }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override { resize_storage(storage, bytes); }
};

NPU_EXPOSE(install_hooks, [] { at::RegisterPrivateUse1HooksInterface(new Hooks); });

}  // namespace
}  // namespace npu_emu
