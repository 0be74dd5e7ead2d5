#include "numerics.h"

namespace npu_emu {
namespace {

constexpr int64_t kFewestRowsWorthWidening = 4;  // below this, converting the weights costs more than it saves

// All exponent bits set means inf or nan. Adding the lowest exponent bit then carries into the sign's place.
template <class Bits>
bool any_full_exponent(const void* data, int64_t count, Bits exponent) {
  const auto* bits = static_cast<const Bits*>(data);
  const Bits lowest = exponent & Bits(-exponent);
  Bits carries = 0;
#pragma omp simd reduction(| : carries)
  for (int64_t i = 0; i < count; ++i) carries |= Bits((bits[i] & exponent) + lowest);
  return carries >> (8 * sizeof(Bits) - 1);
}

bool has_non_finite(const Tensor& tensor) {
  if (!tensor.is_floating_point() || !tensor.has_storage() || tensor.is_nested() || tensor._is_zerotensor())
    return false;
  const Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  switch (tensor.scalar_type()) {
    case at::kHalf: return any_full_exponent<uint16_t>(dense.const_data_ptr(), dense.numel(), 0x7c00);
    case at::kBFloat16: return any_full_exponent<uint16_t>(dense.const_data_ptr(), dense.numel(), 0x7f80);
    case at::kFloat: return any_full_exponent<uint32_t>(dense.const_data_ptr(), dense.numel(), 0x7f800000);
    default: return false;
  }
}

}  // namespace

bool run_widened(const Entry& entry, int64_t dtypes, Stack& stack) {
  const at::ScalarType dtype = stack[0].toTensor().scalar_type();
  if (!(dtypes >> int(dtype) & 1)) return false;
  const Tensor *left = nullptr, *right = nullptr;  // the last two tensors are the factors
  for (const IValue& argument : stack) {
    if (!argument.isTensor()) continue;
    if (argument.toTensor().scalar_type() != dtype) return false;  // torch's own error is due
    left = std::exchange(right, &argument.toTensor());
  }
  if (!left || left->dim() < 2 || right->dim() < 2 ||
      std::min(left->size(-2), right->size(-1)) < kFewestRowsWorthWidening)
    return false;
  for (IValue& argument : stack) {
    if (argument.isTensor()) argument = argument.toTensor().to(at::kFloat);
  }
  entry.call_host(stack);
  stack[0] = stack[0].toTensor().to(dtype);
  return true;
}

void report_non_finite(const Entry& entry, const Stack& arguments, const Stack& results) {
  Stack found;
  const auto scan = [&](const Tensor& tensor) {
    if (has_non_finite(tensor)) found.emplace_back(tensor);
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (entry.written[i]) each_tensor(arguments[i], scan);
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!entry.op.schema().returns()[i].alias_info()) each_tensor(results[i], scan);
  }
  if (!found.empty()) ask("non_finite", entry.id(), tuple_of(arguments), tuple_of(std::move(found)));
}

}  // namespace npu_emu
