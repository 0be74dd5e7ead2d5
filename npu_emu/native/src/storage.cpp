// The device allocator: bytes come from the host, and their cost is charged to the heap model.
#include "storage.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/RefcountedDeleter.h>
#include <sys/mman.h>

#include <cstring>

#include "capture.h"
#include "guard.h"
#include "hollow.h"
#include "queue.h"

namespace npu_emu {

constinit thread_local Admission* admission = nullptr;

namespace {

constexpr size_t kAdmissionBytes = size_t{1} << 20;

// Large pages spare address translations when a product streams through a weight. A host may ignore the hint.
c10::DataPtr with_large_pages(c10::DataPtr data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t page = 2 << 20;
  const auto start = reinterpret_cast<uintptr_t>(data.get());
  const uintptr_t first = (start + page - 1) / page * page, end = (start + bytes) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  return data;
}

// Stands in for the CPU allocator, which is the only place that sees a kernel's results before they exist.
struct WatchedCpuAllocator final : c10::Allocator {
  c10::Allocator* host = c10::GetCPUAllocator();
  c10::DeleterFnPtr host_deleter = host->raw_deleter();
  // An aligned allocation is a tenth of a small operator's time, so the last block of each small size is used anew.
  std::array<std::atomic<void*>, 2048> spares{};

  c10::DataPtr allocate(size_t bytes) override {
    if (!admission) return from_host(bytes, "host_refused");
    if (bytes >= kAdmissionBytes) admission->admit(bytes);
    return allocate_for_device(bytes);
  }

  c10::DataPtr allocate_for_device(size_t bytes) {
    void* spare = bytes < spares.size() ? spares[bytes].exchange(nullptr) : nullptr;
    if (spare) return {spare, spare, host_deleter, c10::kCPU};
    return with_large_pages(from_host(bytes, "host_exhausted"), bytes);
  }

  // A worker of a parallel loop cannot wait for the GIL, which its caller may hold.
  c10::DataPtr from_host(size_t bytes, const char* on_failure) try {
    return host->allocate(bytes);
  } catch (const c10::Error&) {
    if (!at::in_parallel_region()) ask(on_failure, int64_t(bytes));
    throw;
  }

  void keep_bytes_of(const Storage& twin) {
    if (!twin || !twin.nbytes() || twin.nbytes() >= spares.size() || twin.use_count() > 1 ||
        twin.data_ptr().get_deleter() != host_deleter || twin.data() != twin.data_ptr().get_context())
      return;
    if (void* older = spares[twin.nbytes()].exchange(twin.mutable_data_ptr().release_context())) host_deleter(older);
  }

  c10::DeleterFnPtr raw_deleter() const override { return host_deleter; }
  void copy_data(void* to, const void* from, size_t bytes) const override { host->copy_data(to, from, bytes); }
};
WatchedCpuAllocator* cpu_allocator = nullptr;

struct Mapping {
  void* start;
  size_t bytes;
};

void unmap(void* context) {
  const std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
  munmap(mapping->start, mapping->bytes);
}

// Huge blocks are address space only until they are written, so a chip larger than the host can be filled.
c10::DataPtr host_bytes(size_t bytes) {
  return bytes < kHugeBytes ? cpu_allocator->allocate_for_device(bytes) : address_space(bytes);
}

// Fresh host pages hold the zeros that a program may wrongly count on. Both ends of a block are spoilt, which costs the
// same for any size. The pattern is a modest number in each float dtype, so it causes no overflow of its own.
c10::DataPtr spoilt(c10::DataPtr data, size_t bytes) {
  const size_t end = std::min<size_t>(bytes, 8192);
  if (end) std::memset(data.mutable_get(), 0x42, end);
  if (bytes > end) std::memset(static_cast<char*>(data.mutable_get()) + bytes - end, 0x42, end);
  return data;
}

std::unique_ptr<Memory> charge(DeviceIndex device, size_t bytes) {
  auto memory = std::make_unique<Memory>();
  mark_device_used(device);
  if (bytes) {
    memory->block = heap::allocate(current_stream(device), bytes);
    order::allocated(*memory);
  }
  return memory;
}

c10::DataPtr own(std::unique_ptr<Memory> memory, Storage twin, DeviceIndex device) {
  void* data = twin.nbytes() ? twin.mutable_data() : nullptr;
  memory->twin = std::move(twin);
  if (memory->block) memory->block->memory = memory.get();
  return {data, memory.release(), Memory::release, Device(kNpu, device)};
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    const DeviceIndex device = resolve_device(Device(kNpu));
    auto memory = charge(device, bytes);
    auto data = C10_UNLIKELY(hollow::on) ? hollow::allocate(bytes) : std::nullopt;
    memory->untouched = !data && bytes >= kHugeBytes;
    if (!data) data = spoilt(host_bytes(bytes), bytes);
    Storage twin(Storage::use_byte_size_t(), bytes, std::move(*data), cpu_allocator, true);
    return own(std::move(memory), std::move(twin), device);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

  bool initialized() override { return started; }
  void emptyCache(c10::MempoolId_t) override { heap::wait_and_empty_cache(); }
  void recordStream(const c10::DataPtr& data, Stream stream) override { order::record_stream(memory_of(data), stream); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    return heap::statistics(existing_device(device));
  }
  void resetAccumulatedStats(DeviceIndex device) override { heap::reset_statistics(existing_device(device), false); }
  void resetPeakStats(DeviceIndex device) override { heap::reset_statistics(existing_device(device), true); }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override {
    return heap::free_and_total(existing_device(device));
  }
};

// Both factories end in dtype, layout, device and pin_memory, starting at `options`.
template <class Make>
void make_empty(Stack& stack, size_t count, size_t options, Make make) {
  const auto arguments = torch::jit::last(stack, count);
  TORCH_CHECK(!arguments[options + 3].toOptional<bool>().value_or(false), "Only dense CPU tensors can be pinned");
  const ScopedDevice scope(resolve_device(arguments[options + 2].toOptional<Device>().value_or(Device(kNpu))));
  const auto dtype = c10::dtype_or_default(arguments[options].toOptional<at::ScalarType>());
  const hollow::Making making(dtype);
  Tensor result = make(arguments, dtype);
  memory_of(result)->rank = result.dim();
  torch::jit::drop(stack, count);
  stack.emplace_back(std::move(result));
}

constexpr c10::DispatchKeySet kDenseNpu(DispatchKey::PrivateUse1);

NPU_EXPOSE(install_allocators, [] {
  c10::SetAllocator(kNpu, device_allocator());
  c10::SetCPUAllocator(cpu_allocator = new WatchedCpuAllocator);
});
NPU_EXPOSE(storage_layout, [](Tensor tensor) {
  const Memory* memory = memory_of(tensor);
  return memory ? tuple(int64_t(memory->format), int64_t(memory->rank)) : tuple(int64_t(-1), tensor.dim());
});
NPU_EXPOSE(set_storage_layout, [](Tensor tensor, int64_t format, int64_t rank, bool internal) {
  if (Memory* memory = memory_of(tensor))
    std::tie(memory->format, memory->rank, memory->internal_format) = std::tie(format, rank, internal);
});
NPU_EXPOSE(has_internal_format, [](Tensor tensor) { return memory_of(tensor) && memory_of(tensor)->internal_format; });
NPU_EXPOSE(hold_bytes, [](Tensor host) -> Tensor {
  return at::detail::make_tensor<c10::TensorImpl>(hold_bytes(host.storage()), host.key_set(), host.dtype());
});
NPU_EXPOSE(swap_bytes, [](Tensor left, Tensor right) {
  std::swap(left.storage().mutable_data_ptr(), right.storage().mutable_data_ptr());
});
NPU_EXPOSE(follow_twin, [](Tensor tensor) { follow_twin(tensor.storage()); });

}  // namespace

Memory::~Memory() {
  if (history) order::freed(*this);
  if (block) heap::release(block);
#ifndef __SANITIZE_ADDRESS__  // it would not see a use of the freed bytes
  cpu_allocator->keep_bytes_of(twin);
#endif
}

c10::DataPtr address_space(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) ask("host_exhausted", int64_t(bytes));
  return {data, new Mapping{data, bytes}, unmap, c10::kCPU};
}

c10::Allocator* device_allocator() {
  static auto* allocator = new Allocator;
  return allocator;
}

Storage twin_of(const Storage& storage) {
  if (const Memory* memory = memory_of(storage.data_ptr())) return memory->twin;
  auto borrowed =
      c10::InefficientStdFunctionContext::makeDataPtr(storage.mutable_data(), [storage](void*) {}, c10::kCPU);
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(borrowed));
}

Storage zeroed_twin(size_t bytes) {
  auto data = address_space(bytes);
  if (bytes < kHugeBytes) data = with_large_pages(std::move(data), bytes);
  return Storage(Storage::use_byte_size_t(), bytes, std::move(data), cpu_allocator, true);
}

bool is_private(const Storage& host) {
  const auto deleter = host.data_ptr().get_deleter();
  return deleter == cpu_allocator->host_deleter || deleter == unmap || deleter == c10::refcounted_deleter;
}

Storage hold_bytes(const Storage& host) {
  // Counting references replaces the deleter, by which shared and pinned memory are known.
  return is_private(host) && host.resizable() ? c10::newStorageImplFromRefcountedDataPtr(host) : host;
}

Storage adopt(Storage twin, DeviceIndex device, int64_t rank) {
  const size_t bytes = twin.nbytes();
  auto memory = charge(device, bytes);
  memory->rank = rank;
  if (C10_UNLIKELY(bytes >= kHugeBytes)) memory->untouched = twin.data_ptr().get_deleter() == unmap;
  return Storage(Storage::use_byte_size_t(), bytes, own(std::move(memory), std::move(twin), device), device_allocator(),
                 true);
}

void follow_twin(const Storage& storage) {
  Memory* memory = memory_of(storage.data_ptr());
  if (!memory) return;
  const Storage& twin = memory->twin;
  if (storage.nbytes() == twin.nbytes() && (storage.data() == twin.data() || !twin.nbytes())) return;
  if (!twin.allocator()) twin.unsafeGetStorageImpl()->set_allocator(cpu_allocator);  // sharing leaves it with none
  const bool resized = storage.nbytes() != twin.nbytes();
  const Device device = storage.device();
  // The pointer goes first: the old bytes are gone even if the charge for the new ones is refused.
  storage.mutable_data_ptr().release_context();
  storage.set_data_ptr_noswap({twin.mutable_data(), memory, Memory::release, device});
  storage.set_nbytes(twin.nbytes());
  if (!resized) return;
  const auto replaced = charge(device.index(), twin.nbytes());
  std::swap(memory->block, replaced->block);
  if (memory->block) memory->block->memory = memory;
  order::swap_histories(*memory, *replaced);
}

void resize_storage(const Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const ScopedDevice scope(storage.device().index());
  const Storage old = twin_of(storage);
  const size_t kept = old.data() ? std::min(bytes, old.nbytes()) : 0;
  if (kept) capture::check_move(current.device);
  auto data = device_allocator()->allocate(bytes);
  const Storage& twin = memory_of(data)->twin;
  if (kept && hollow::on) hollow::mark(twin, hollow::content_of(old));
  if (kept && hollow::content_of(twin) != hollow::Hollow) std::memcpy(data.get(), old.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
  if (kept) queue::repeat_move(current.device, old, twin_of(storage));
}

void empty(Stack& stack) {
  make_empty(stack, 6, 1, [](c10::ArrayRef<IValue> arguments, at::ScalarType dtype) {
    return at::detail::empty_generic(arguments[0].toDimVector(), device_allocator(), kDenseNpu, dtype,
                                     arguments[5].toOptional<c10::MemoryFormat>());
  });
}

void empty_strided(Stack& stack) {
  make_empty(stack, 6, 2, [](c10::ArrayRef<IValue> arguments, at::ScalarType dtype) {
    return at::detail::empty_strided_generic(arguments[0].toDimVector(), arguments[1].toDimVector(), device_allocator(),
                                             kDenseNpu, dtype);
  });
}

void record_stream(Stack& stack) {
  const Stream stream = torch::jit::pop(stack).toStream();
  TORCH_CHECK(stream.device_type() == kNpu, "Expected a npu stream, but got: ", stream);
  order::record_stream(memory_of(torch::jit::pop(stack).toTensor()), stream);
}

}  // namespace npu_emu
