// `npu_emu::attend`: attention through torch's fused CPU kernel, with no call to Python.
// A plugin decides when to use it.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/zeros_like.h>

#include "common.h"

namespace npu_emu {
namespace {

Tensor with_dense_rows(const Tensor& tensor) {
  return TORCH_GUARD_OR_FALSE(tensor.sym_stride(3).sym_eq(1)) ? tensor : tensor.contiguous();
}

// The kernel reads out of bounds, or divides by zero, if these do not hold.
void check_shapes(const Tensor& query, const Tensor& key, const Tensor& value) {
  for (const Tensor* each : {&query, &key, &value}) {
    TORCH_CHECK(each->dim() == 4 && !TORCH_GUARD_OR_FALSE(each->sym_numel().sym_eq(0)),
                "attend: expected four dimensions that are not empty, but got ", each->sym_sizes());
  }
  const auto q = query.sym_sizes(), k = key.sym_sizes(), v = value.sym_sizes();
  for (const auto& holds :
       {q[0].sym_eq(k[0]), k[0].sym_eq(v[0]), k[1].sym_eq(v[1]), k[2].sym_eq(v[2]), (q[1] % k[1]).sym_eq(0)}) {
    TORCH_SYM_CHECK(holds, "attend: the shapes ", q, ", ", k, " and ", v, " do not agree");
  }
}

// Its arguments are those of `scaled_dot_product_attention`: four dimensions, no dropout, and a mask of bools if any.
void attend(const c10::OperatorHandle&, Stack* stack) {
  const Stack given = torch::jit::pop(*stack, 8);
  check_shapes(given[0].toTensor(), given[1].toTensor(), given[2].toTensor());
  // The kernel lays its output out like the query, and writes only part of it if the query was expanded.
  const Tensor query = given[0].toTensor().contiguous();
  auto mask = given[3].toOptional<Tensor>();
  if (mask && mask->defined()) {
    const Tensor allowed = mask->dim() == 3 ? mask->unsqueeze(0) : *mask;
    mask = at::zeros_like(allowed, query.scalar_type()).masked_fill_(allowed.logical_not(), -INFINITY);
  }
  const auto [output, statistics] = at::_scaled_dot_product_flash_attention_for_cpu(
      query, with_dense_rows(given[1].toTensor()), with_dense_rows(given[2].toTensor()), given[4].toDouble(),
      given[5].toBool(), mask, given[6].toOptional<double>());
  stack->emplace_back(output.contiguous());
}

const auto* attend_registration = new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
    {"npu_emu::attend", ""}, DispatchKey::CompositeImplicitAutograd,
    c10::KernelFunction::makeFromBoxedFunction<attend>(), {}, nullptr, "npu-emu"));

}  // namespace
}  // namespace npu_emu
