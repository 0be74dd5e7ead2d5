#include "loan.h"

#include <ATen/EmptyTensor.h>
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/quantized/QTensorImpl.h>
#include <ATen/quantized/Quantizer.h>
#include <c10/core/InferenceMode.h>

#include "guard.h"
#include "storage.h"

namespace npu_emu {
namespace {

constexpr c10::DispatchKeySet kLazyValueKeys({DispatchKey::Conjugate, DispatchKey::Negative, DispatchKey::ZeroTensor});

c10::DispatchKeySet key_on(Device device, DispatchKey functionality) {
  const auto backend = device.is_cpu() ? c10::BackendComponent::CPUBit : c10::BackendComponent::PrivateUse1Bit;
  return c10::DispatchKeySet(functionality) | c10::DispatchKeySet(backend);
}

bool made_of_parts(const Tensor& tensor) {
  return tensor.is_nested() || !tensor.unsafeGetTensorImpl()->unsafe_storage();
}

bool same_geometry(const Tensor& a, const Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() && a.storage_offset() == b.storage_offset();
}

void copy_geometry(const Tensor& from, const Tensor& to) {
  if (!same_geometry(from, to))
    to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}

// Whether a kernel has changed nothing but values.
bool is_unchanged(const Loans::Loan& loan) {
  if (!loan.twin || loan.host.storage().unsafeGetStorageImpl() != loan.twin) return false;
  const Storage& own = loan.npu.storage();
  return own.nbytes() == loan.twin->nbytes() && own.data() == loan.twin->data() && own.nbytes() &&
         same_geometry(loan.host, loan.npu) && loan.npu.is_conj() == loan.host.is_conj() && !loan.npu.is_quantized();
}

template <class Convert>
at::QuantizerPtr convert_quantizer(const Tensor& tensor, Convert&& convert) {
  auto quantizer = at::get_qtensorimpl(tensor)->quantizer();
  const auto* channels = dynamic_cast<at::PerChannelAffineQuantizer*>(quantizer.get());
  if (!channels) return quantizer;
  return at::make_per_channel_affine_quantizer(convert(channels->scales()), convert(channels->zero_points()),
                                               channels->axis(), tensor.scalar_type());
}

// The same view of another storage.
template <class Convert>
Tensor alias(Storage storage, const Tensor& like, Convert&& convert) {
  const Device device = storage.device();
  Tensor result =
      C10_UNLIKELY(like.is_quantized())
          ? at::detail::make_tensor<at::QTensorImpl>(std::move(storage), key_on(device, DispatchKey::Quantized),
                                                     like.dtype(), convert_quantizer(like, convert))
          : at::detail::make_tensor<c10::TensorImpl>(
                std::move(storage), key_on(device, DispatchKey::Dense) | (like.key_set() & kLazyValueKeys),
                like.dtype());
  copy_geometry(like, result);
  return result;
}

// Making a tensor costs more than all else in a loan, so each thread keeps some. Those that were written are kept
// apart, since they still have their lender's version counter.
thread_local c10::SmallVector<Tensor, 8> spare_loans[2];

c10::DispatchKeySet spare_keys() {
  static const auto keys = [](bool inference) {
    const c10::InferenceMode mode(inference);
    return at::detail::make_tensor<c10::TensorImpl>(c10::DispatchKeySet(DispatchKey::CPU),
                                                    caffe2::TypeMeta::Make<float>(), Device(c10::kCPU))
        .key_set();
  };
  static const c10::DispatchKeySet usual = keys(false), inference = keys(true);
  return c10::InferenceMode::is_enabled() ? inference : usual;
}

Tensor spare_alias(const Tensor& like, bool written) {
  auto& spares = spare_loans[written];
  if (spares.empty() || like.is_quantized() || !(like.key_set() & kLazyValueKeys).empty()) return {};
  Tensor host = spares.pop_back_val();
  if (host.key_set() != spare_keys()) return {};
  host.unsafeGetTensorImpl()->set_storage_and_dtype(twin_of(like.storage()), like.dtype());
  copy_geometry(like, host);
  return host;
}

void keep_spare(Tensor& host, bool written) {
  auto* impl = host.unsafeGetTensorImpl();
  auto& spares = spare_loans[written];
  if (spares.size() == spares.capacity() || host.use_count() > 1 || host.weak_use_count() > 1 ||
      impl->pyobj_slot()->load_pyobj() || impl->autograd_meta() || !impl->allow_tensor_metadata_change() ||
      impl->is_wrapped_number())
    return;
  impl->release_resources();
  spares.push_back(std::move(host));
}

// Gives the sparse tensor `to` the shape and the converted parts of `from`.
template <class Convert>
void copy_parts(const Tensor& from, const Tensor& to, Convert&& convert) {
  if (from.is_sparse()) {
    auto* source = static_cast<at::SparseTensorImpl*>(from.unsafeGetTensorImpl());
    auto* target = static_cast<at::SparseTensorImpl*>(to.unsafeGetTensorImpl());
    const Tensor indices = convert(source->indices()), values = convert(source->values());
    target->raw_resize_(source->sparse_dim(), source->dense_dim(), from.sizes());
    target->set_indices_and_values_unsafe(indices, values);
    target->set_coalesced(source->coalesced());
  } else {
    auto* source = static_cast<at::SparseCsrTensorImpl*>(from.unsafeGetTensorImpl());
    auto* target = static_cast<at::SparseCsrTensorImpl*>(to.unsafeGetTensorImpl());
    target->set_layout(from.layout());
    target->set_member_tensors(convert(source->compressed_indices()), convert(source->plain_indices()),
                               convert(source->values()), from.sizes());
  }
}

template <class Convert>
Tensor rebuild(const Tensor& like, Device device, Convert&& convert) {
  if (like.is_nested()) {
    const auto* nested = at::native::get_nested_tensor_impl(like);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        convert(nested->get_unsafe_storage_as_tensor()), nested->get_nested_sizes(), nested->get_nested_strides(),
        nested->get_storage_offsets());
  }
  TORCH_CHECK(!like.is_mkldnn(), "npu-emu cannot keep an MKL-DNN tensor on the npu device");
  const ScopedDevice scope(device.is_cpu() ? current.device : device.index());
  const Tensor result =
      like.is_sparse()
          ? at::detail::make_tensor<at::SparseTensorImpl>(key_on(device, DispatchKey::Sparse), like.dtype())
          : at::detail::make_tensor<at::SparseCsrTensorImpl>(key_on(device, DispatchKey::SparseCsr), device,
                                                             like.layout(), like.dtype());
  copy_parts(like, result, convert);
  return result;
}

NPU_EXPOSE(on_host, [](Tensor tensor) { return on_host(tensor); });

}  // namespace

void check_in_bounds(const Tensor& tensor) {
  if (!tensor.is_cpu() || made_of_parts(tensor) || tensor.numel() == 0 || tensor._is_zerotensor()) return;
  const Storage& storage = tensor.storage();
  const size_t held = storage.data() ? storage.nbytes() : 0;
  size_t needed;
  if (!tensor.is_contiguous() ||
      __builtin_mul_overflow(size_t(tensor.storage_offset()) + tensor.numel(), tensor.itemsize(), &needed)) {
    needed =
        at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  }
  if (C10_LIKELY(needed <= held)) return;
  const size_t per_byte = tensor.scalar_type() == at::kQUInt4x2 ? 2 : tensor.scalar_type() == at::kQUInt2x4 ? 4 : 1;
  if (needed > held * per_byte) ask("unallocated", int64_t(needed), int64_t(held));
}

Loans::~Loans() {
  for (Loan& loan : all) {
    if (loan.twin) keep_spare(loan.host, loan.written);
  }
}

Tensor Loans::lend(const Tensor& tensor, bool written, bool look_up) {
  if (!tensor.is_privateuseone()) return tensor;
  if (look_up) {
    for (Loan& loan : all) {
      if (!loan.npu.is_same(tensor)) continue;
      loan.written |= written;
      return loan.host;
    }
  }
  const auto lend_part = [&](const Tensor& part) { return lend(part, written, false); };
  if (C10_UNLIKELY(made_of_parts(tensor))) {
    Tensor host = rebuild(tensor, Device(c10::kCPU), lend_part);
    return all.emplace_back(Loan{tensor, std::move(host), nullptr, written}).host;
  }
  std::optional<c10::InferenceMode> mode;
  if (written && tensor.is_inference() != c10::InferenceMode::is_enabled()) mode.emplace(tensor.is_inference());
  Tensor host = spare_alias(tensor, written);
  if (!host.defined()) host = alias(twin_of(tensor.storage()), tensor, lend_part);
  check_in_bounds(host);
  // foreach and fused kernels bump the version themselves.
  if (written && !tensor.is_inference())
    host.unsafeGetTensorImpl()->set_version_counter(tensor.unsafeGetTensorImpl()->version_counter());
  const auto* twin = host.storage().unsafeGetStorageImpl();
  return all.emplace_back(Loan{tensor, std::move(host), twin, written}).host;
}

Storage Loans::lender_of(const Storage& twin) const {
  if (twin.use_count() > 1) {
    for (const Loan& loan : all) {
      if (loan.twin == twin.unsafeGetStorageImpl()) return loan.npu.storage();
    }
  }
  return {};
}

Tensor Loans::take(Tensor result, DeviceIndex device) {
  if (!result.is_cpu()) return result;
  if (result.use_count() > 1) {
    for (const Loan& loan : all) {
      if (loan.host.is_same(result)) return loan.npu;
    }
  }
  const auto take_part = [&](const Tensor& part) { return take(part, device); };
  if (C10_UNLIKELY(made_of_parts(result))) return rebuild(result, Device(kNpu, device), take_part);
  auto* impl = result.unsafeGetTensorImpl();
  const bool only_user = result.use_count() == 1 && result.storage().use_count() == 1;
  Storage storage = lender_of(result.storage());
  const bool is_new = !storage;
  // Whoever else holds the result, such as a kernel that reuses a buffer, must not be able to move our bytes.
  if (is_new) storage = adopt(only_user ? result.storage() : hold_bytes(result.storage()), device, result.dim());
  if (only_user && !impl->autograd_meta() && !result.is_quantized() && impl->allow_tensor_metadata_change()) {
    impl->set_storage_keep_dtype(std::move(storage));
    impl->_change_backend_component_keys(Device(kNpu, device));
    return result;
  }
  Tensor npu = alias(std::move(storage), result, take_part);
  // A later result may share this storage.
  if (is_new && !only_user) all.push_back({npu, result, result.storage().unsafeGetStorageImpl(), false});
  return npu;
}

void Loans::settle(bool in_python) {
  for (size_t i = 0, count = all.size(); i < count; ++i) {
    if (in_python && !all[i].written && all[i].twin) follow_twin(all[i].npu.storage());
    if (!all[i].written) continue;
    if (C10_LIKELY(is_unchanged(all[i]))) continue;
    const auto [npu, host, twin, written] = all[i];  // a copy, since taking parts back can grow the list
    const DeviceIndex device = npu.device().index();
    const auto take_part = [&](const Tensor& part) { return take(part, device); };
    if (!twin) {
      if (!npu.is_nested()) copy_parts(host, npu, take_part);
      continue;
    }
    auto* impl = npu.unsafeGetTensorImpl();
    const bool was_empty = npu.storage().nbytes() == 0;
    if (host.storage().unsafeGetStorageImpl() == twin) {
      follow_twin(npu.storage());
    } else {
      const Storage lender = lender_of(host.storage());
      impl->set_storage_keep_dtype(lender ? lender : adopt(host.storage(), device, host.dim()));
    }
    if (Memory* memory = was_empty ? memory_of(npu) : nullptr) memory->rank = host.dim();
    copy_geometry(host, npu);
    if (npu.is_conj() != host.is_conj()) impl->_set_conj(host.is_conj());
    if (npu.is_quantized()) at::get_qtensorimpl(npu)->set_quantizer_(convert_quantizer(host, take_part));
  }
}

}  // namespace npu_emu
