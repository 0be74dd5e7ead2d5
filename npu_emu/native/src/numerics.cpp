#include "numerics.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <bit>
#include <cfloat>

#include "composite.h"
#include "order.h"

namespace npu_emu {
namespace {

// `Arithmetic` in rules.py. The masks have one bit per argument and per dtype.
struct Arithmetic {
  int64_t factors, widened, widened_from_rows, mantissa_bits;
  bool through_half;
  int64_t rounds_number, keeps_number, large_product;

  bool is_factor(size_t position) const { return factors >> position & 1; }
};

NPU_EXPOSE(define_arithmetic, [](int64_t factors, int64_t widened, int64_t rows, int64_t bits, bool through_half,
                                 int64_t rounds, int64_t keeps, int64_t large) {  // never freed
  return reinterpret_cast<int64_t>(new Arithmetic{factors, widened, rows, bits, through_half, rounds, keeps, large});
});

NPU_EXPOSE(mark_values_changed, [] { change = Change::Rounded; });

constexpr int kFloatMantissaBits = 23;

// To nearest, ties to even. An inf or a nan stays as it is.
Tensor round_mantissa(const Tensor& tensor, int kept) {
  const Tensor source = tensor.is_non_overlapping_and_dense() ? tensor.resolve_neg() : tensor.contiguous();
  Tensor result = at::empty_like(source);
  const auto* from = static_cast<const uint32_t*>(source.const_data_ptr());
  auto* to = static_cast<uint32_t*>(result.mutable_data_ptr());
  const int dropped = kFloatMantissaBits - kept;
  const uint32_t low = (1u << dropped) - 1, exponent = 0x7f800000;
  const int64_t count = source.numel();
  uint32_t seen = 0;
#pragma omp simd reduction(| : seen)
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = from[i], rounded = (bits + (low >> 1) + (bits >> dropped & 1)) & ~low;
    to[i] = (bits & exponent) == exponent ? bits : rounded;
    seen |= bits;
  }
  if (seen & low) change = Change::Rounded;
  return result;
}

bool is_plain(const IValue& value) {
  if (!value.isTensor()) return false;
  const Tensor& tensor = value.toTensor();
  return tensor.defined() && tensor.is_cpu() && tensor.has_storage() && !tensor.is_nested() && !tensor._is_zerotensor();
}

void round_factors(const Arithmetic& arithmetic, Stack& stack) {
  for (size_t i = 0; i < stack.size(); ++i) {
    if (!arithmetic.is_factor(i) || !is_plain(stack[i]) || stack[i].toTensor().scalar_type() != at::kFloat) continue;
    if (arithmetic.through_half) {
      const Tensor rounded = stack[i].toTensor().to(at::kHalf).to(at::kFloat);
      if (order::tracking && !rounded.equal(stack[i].toTensor())) change = Change::Rounded;
      stack[i] = rounded;
    } else if (arithmetic.mantissa_bits < kFloatMantissaBits) {
      stack[i] = round_mantissa(stack[i].toTensor(), arithmetic.mantissa_bits);
    }
  }
}

// The narrow dtype that all tensors share, if the call is to be widened. For mixed dtypes torch's own error is due.
std::optional<at::ScalarType> dtype_to_widen(const Entry& entry, const Arithmetic& arithmetic, const Stack& stack) {
  if (stack.empty() || !is_plain(stack[0]) || std::ranges::count(entry.written, true) > (entry.results == 1))
    return std::nullopt;
  const at::ScalarType dtype = stack[0].toTensor().scalar_type();
  if (!(arithmetic.widened >> int(dtype) & 1)) return std::nullopt;
  int64_t rows = INT64_MAX, side = -2;  // the rows of the left factor, then the columns of the right one
  for (size_t i = 0; i < stack.size(); ++i) {
    if (!stack[i].isTensor() || !stack[i].toTensor().defined()) continue;
    const Tensor& tensor = stack[i].toTensor();
    if (!is_plain(stack[i]) || tensor.scalar_type() != dtype) return std::nullopt;
    if (arithmetic.is_factor(i)) rows = std::min(rows, tensor.dim() < 2 ? 1 : tensor.size(std::exchange(side, -1)));
  }
  return rows < arithmetic.widened_from_rows ? std::nullopt : std::optional(dtype);
}

void compute_in_float(const Entry& entry, at::ScalarType dtype, Stack& stack) {
  change = Change::Rounded;
  Tensor written;  // if there is one, it is the result
  for (size_t i = 0; i < stack.size(); ++i) {
    if (!is_plain(stack[i])) continue;
    if (entry.written[i]) written = stack[i].toTensor();
    stack[i] = stack[i].toTensor().to(at::kFloat);
  }
  entry.call_host(stack);
  for (IValue& result : stack) {
    if (!is_plain(result)) continue;
    const Tensor wide = result.toTensor();
    if (written.defined() && written.sizes() != wide.sizes()) written.resize_(wide.sizes());
    result = written.defined() ? written.copy_(wide) : wide.is_floating_point() ? wide.to(dtype) : wide;
  }
}

// Python computes a large `mm` or `addmm`. Returns false for any other call, valid or not.
bool compute_large_product(const Entry& entry, const Arithmetic& arithmetic, Stack& stack) {
  const bool adds = entry.name == "aten::addmm";
  if (!adds && entry.name != "aten::mm") return false;
  const Tensor &left = stack[adds].toTensor(), &right = stack[adds + 1].toTensor();
  if (left.dim() != 2 || right.dim() != 2 || left.size(1) != right.size(0) ||
      left.size(0) * right.numel() < arithmetic.large_product)
    return false;
  change = Change::Rounded;
  stack = {ask("large_product", for_python(stack))};
  return true;
}

// For a tensor and then a number. Returns whether it has computed the results too.
bool meet_number(const Entry& entry, const Arithmetic& arithmetic, Stack& stack) {
  if (!is_plain(stack[0])) return false;
  const at::ScalarType dtype = stack[0].toTensor().scalar_type();
  if (!((arithmetic.rounds_number | arithmetic.keeps_number) >> int(dtype) & 1)) return false;
  const bool wrapped = is_plain(stack[1]) && stack[1].toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  if (!wrapped && !stack[1].isScalar()) return false;
  const at::Scalar number = wrapped ? stack[1].toTensor().item() : stack[1].toScalar();
  if (number.isComplex() || number.isSymbolic()) return false;
  const float exact = number.toDouble();
  const float rounded = dtype == at::kHalf ? float(at::Half(exact)) : float(at::BFloat16(exact));
  if (rounded == exact || std::isnan(exact) || is_quiet()) return false;  // a piece is no kernel of the chip's
  if (arithmetic.rounds_number >> int(dtype) & 1) {
    stack[1] = wrapped ? IValue(at::native::wrapped_scalar_tensor(rounded)) : IValue(double(rounded));
    change = rounded == 0 || std::isinf(rounded) ? Change::NumberLost : Change::Rounded;
    return false;
  }
  const size_t last = stack.size() - 1;
  if (std::abs(rounded - exact) <= FLT_EPSILON) return false;  // CANN's test for a number that fits
  if (entry.written[last] && !stack[last].toTensor().is_floating_point() && stack[last].toTensor().dtype() != at::kBool)
    return false;
  return compute_in_float(entry, dtype, stack), true;
}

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
  if (!tensor.is_floating_point() || !is_plain(tensor)) return false;
  const Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  switch (tensor.scalar_type()) {
    case at::kHalf: return any_full_exponent<uint16_t>(dense.const_data_ptr(), dense.numel(), 0x7c00);
    case at::kBFloat16: return any_full_exponent<uint16_t>(dense.const_data_ptr(), dense.numel(), 0x7f80);
    case at::kFloat: return any_full_exponent<uint32_t>(dense.const_data_ptr(), dense.numel(), 0x7f800000);
    default: return false;
  }
}

}  // namespace

bool run_arithmetic(const Entry& entry, int64_t number, Stack& stack) {
  const auto& arithmetic = *reinterpret_cast<const Arithmetic*>(number);
  if (arithmetic.rounds_number | arithmetic.keeps_number) return meet_number(entry, arithmetic, stack);
  const auto narrow = dtype_to_widen(entry, arithmetic, stack);
  if (!narrow) {
    round_factors(arithmetic, stack);
  } else if (!compute_large_product(entry, arithmetic, stack)) {
    compute_in_float(entry, *narrow, stack);
  }
  return narrow.has_value();
}

Stack before_overwriting(const Entry& entry, Values arguments) {
  Stack kept;
  if (entry.non_blocking >= 0) return kept;  // a copy does not read its target
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (entry.is_aten && entry.written[i] && entry.op.schema().arguments()[i].is_out()) continue;
    const auto is_lost = [&](const Tensor& operand) {
      bool overwritten = entry.writes(i, arguments);
      for (size_t j = 0; j < arguments.size() && !overwritten; ++j) {
        if (entry.written[j] && is_plain(arguments[j])) overwritten = operand.is_alias_of(arguments[j].toTensor());
      }
      if (!overwritten) return false;
      return (order::tracking && operand.scalar_type() == at::kHalf && entry.op.hasTag(at::Tag::pointwise)) ||
             has_non_finite(operand);
    };
    bool any = false;
    each_tensor(arguments[i], [&](const Tensor& operand) { any = any || (operand.has_storage() && is_lost(operand)); });
    if (!any) continue;
    if (kept.empty()) kept.assign(arguments.begin(), arguments.end());
    kept[i] = map_tensors(arguments[i], [](const Tensor& operand) { return operand.clone(); });
  }
  return kept;
}

void report_non_finite(const Entry& entry, Values arguments, const Stack& results, const Stack& before) {
  Stack found;
  const auto scan = [&](const Tensor& tensor) {
    if (has_non_finite(tensor)) found.emplace_back(tensor);
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (entry.writes(i, arguments)) each_tensor(arguments[i], scan);
  }
  each_new_result(entry, results, scan);
  if (found.empty()) return;
  ask("non_finite", entry.id(), for_python(before.empty() ? arguments : Values(before)), tuple_of(std::move(found)));
}

}  // namespace npu_emu
