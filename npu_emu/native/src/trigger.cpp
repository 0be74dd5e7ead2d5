#include "trigger.h"

#include <ATen/core/Generator.h>

#include <bit>

#include "storage.h"

namespace npu_emu {
namespace {

// A look at one call, value by value.
class Scan {
 public:
  explicit Scan(const Trigger& trigger) : trigger_(trigger), usual_(!has(Trigger::Always)) {}
  bool fired() const { return !usual_; }

  C10_ALWAYS_INLINE void see(const Trigger::Limits& limits, const IValue& value) {
    if (value.isTensor()) return value.toTensor().defined() ? see(limits, value.toTensor()) : void();
    if (!value.isInt()) return see_other(limits, value);
    const int64_t number = value.toInt();
    usual_ &= (limits.dtypes >> (number & 63) & 1) && limits.low <= number && number <= limits.high;
  }

  C10_ALWAYS_INLINE void see(const Trigger::Limits& limits, const Tensor& tensor) {
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
    if (C10_UNLIKELY(limits.groups)) see_dtype(limits.groups, tensor.scalar_type());
    if (!tensor.is_privateuseone()) {
      const int64_t needed = tensor.dim() ? Trigger::AnyShape : Trigger::AsScalar;
      usual_ &= !has(Trigger::MixedDevices) || (tensor.is_cpu() && limits.on_host >= needed);
      return;
    }
    const int64_t rank = tensor.dim();
    usual_ &= (limits.dtypes >> int(tensor.scalar_type()) & 1) && limits.min_rank <= rank && rank <= limits.max_rank;
    if (C10_UNLIKELY(!limits.axes.empty())) see_sizes(limits, tensor);
    const DeviceIndex index = tensor.device().index();
    if (has(Trigger::MixedDevices)) usual_ &= device_ < 0 || device_ == index;
    device_ = index;
    if (has(Trigger::Empty)) usual_ &= !is_empty(tensor);
    if (const Memory* memory = has(Trigger::InternalFormat) ? memory_of(tensor) : nullptr)
      usual_ &= !memory->internal_format;
  }

 private:
  bool has(Trigger::Flag flag) const { return trigger_.flags & flag; }

  static bool is_empty(const Tensor& tensor) {
    if (C10_LIKELY(!tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides())) return !tensor.numel();
    return TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(0));
  }

  C10_NOINLINE void see_other(const Trigger::Limits& limits, const IValue& value) {
    each_tensor(value, [&](const Tensor& tensor) { see(limits, tensor); });
    if (has(Trigger::HostGenerator) && value.isGenerator() && value.toGenerator().defined())
      usual_ &= value.toGenerator().device().type() == kNpu;
    if (limits.low > -INFINITY || limits.high < INFINITY) see_numbers(limits, value);
  }

  void see_numbers(const Trigger::Limits& limits, const IValue& value) {
    if (value.isList()) {
      for (const IValue& item : value.toListRef()) see_numbers(limits, item);
    } else if (value.isInt() || value.isDouble() || value.isBool()) {
      const double number = value.toScalar().toDouble();
      usual_ &= limits.low <= number && number <= limits.high;
    } else {
      usual_ &= !value.isScalar();  // a complex or a symbolic one
    }
  }

  void see_dtype(uint64_t groups, c10::ScalarType dtype) {
    for (uint64_t rest = groups; rest; rest &= rest - 1) {
      const int group = std::countr_zero(rest);
      if (opened_ >> group & 1) usual_ &= dtypes_[group] == dtype;
      dtypes_[group] = dtype;
    }
    opened_ |= groups;
  }

  C10_NOINLINE void see_sizes(const Trigger::Limits& limits, const Tensor& tensor) {
    for (const Trigger::Axis& axis : limits.axes) {
      const bool exists = !tensor.is_nested() && -tensor.dim() <= axis.dimension && axis.dimension < tensor.dim();
      const auto size = exists ? tensor.sym_size(axis.dimension).maybe_as_int() : std::nullopt;
      usual_ &= size && (!(measured_ >> axis.group & 1) || sizes_[axis.group] == *size);
      sizes_[axis.group] = size.value_or(-1);
      measured_ |= uint64_t{1} << axis.group;
    }
  }

  const Trigger& trigger_;
  bool usual_;
  DeviceIndex device_ = -1;
  uint64_t opened_ = 0;  // the groups whose dtype is known
  c10::ScalarType dtypes_[64];
  uint64_t measured_ = 0;  // the groups whose size is known
  int64_t sizes_[64];
};

IValue define_trigger(Values fields) {
  auto* trigger = new Trigger{fields[0].toInt(), {}};
  for (Values rest = fields.slice(1); !rest.empty();) {
    trigger->limits.push_back({rest[0].toInt(),
                               rest[1].toInt(),
                               rest[2].toInt(),
                               rest[3].toInt(),
                               rest[4].toInt(),
                               rest[5].toDouble(),
                               rest[6].toDouble(),
                               {}});
    const int64_t axes = rest[7].toInt();
    for (rest = rest.slice(8); std::ssize(trigger->limits.back().axes) < axes; rest = rest.slice(2))
      trigger->limits.back().axes.push_back({rest[0].toInt(), rest[1].toInt()});
  }
  return reinterpret_cast<int64_t>(trigger);
}

// Takes a number of triggers, those triggers, and then each value after its argument's position. Gives "1" or "0" for
// each trigger.
IValue test_triggers(Values given) {
  std::string fired;
  for (const IValue& address : given.slice(1, given[0].toInt())) {
    const auto& trigger = *reinterpret_cast<const Trigger*>(address.toInt());
    Scan scan(trigger);
    for (Values rest = given.slice(1 + given[0].toInt()); !rest.empty(); rest = rest.slice(2))
      scan.see(trigger.limits.at(rest[0].toInt()), rest[1]);
    fired += scan.fired() ? '1' : '0';
  }
  return fired;
}

const bool exposed = (add_control("define_trigger", define_trigger), add_control("test_triggers", test_triggers), true);

}  // namespace

bool Trigger::fires(Values arguments) const {
  Scan scan(*this);
  for (size_t i = 0; i < arguments.size() && !scan.fired(); ++i) scan.see(limits[i], arguments[i]);
  return scan.fired();
}

bool Trigger::may_fire(const Tensor& only) const {
  Scan scan(*this);
  scan.see(limits[0], only);
  return scan.fired() || flags & Numbers;
}

}  // namespace npu_emu
