#include "host_call.h"

#include <c10/util/ScopeExit.h>

#include <set>

#include "backward.h"
#include "capture.h"
#include "composite.h"
#include "generator.h"
#include "guard.h"
#include "hollow.h"
#include "launches.h"
#include "loan.h"
#include "numerics.h"
#include "python.h"
#include "queue.h"
#include "shapes.h"
#include "step.h"
#include "storage.h"
#include "transfers.h"
#include "verdict.h"
#include "zeros.h"

namespace npu_emu {
namespace {

class HostCall final : public Admission {
 public:
  HostCall(Entry& entry, c10::ArrayRef<IValue> arguments) : entry_(entry), rule_(entry.rule()), arguments_(arguments) {}

  void run(Stack& results) {
    const Verdict verdict = judge_call(entry_, rule_, arguments_);
    kernel_ = verdict.kernel;
    FewValues lent = lend();
    if (!device_.is_privateuseone()) return run_for_other_device(lent, results);

    const Stream stream = current_stream(device_.index());
    const auto graph = capture::of(stream);
    const auto random = lend_generator(lent, /*advance=*/!graph);
    const bool tracked = order::tracking && !(graph && capture::is_update(*graph));
    const bool ordered = tracked || queue::streams_held;
    if (C10_UNLIKELY(has_host_tensor_)) find_pinned_end();
    std::optional<queue::Tracker> tracker;
    if (C10_UNLIKELY(ordered)) each_other_stream([&](Stream other) { queue::wait(stream, queue::mark(other)); });
    if (C10_UNLIKELY(tracked)) {
      tracker.emplace(stream, entry_.name);
      for (const auto& loan : loans_.all) tracker->touch(loan.npu, loan.written);
      if (pinned_.defined() && !graph) tracker->touch(pinned_, downloads());
    }
    if (verdict.synchronizes) {
      synchronize_stream(stream);
    } else if (rule_.has(Rule::Synchronizes)) {
      wait_for_values(stream, graph != nullptr);
    }
    if (C10_UNLIKELY(tracked)) each_host_argument(transfers::host_access);

    if (graph) {
      record(*graph, stream, random, lent, results);
    } else if (!queue::is_held(stream) || !defer(stream, lent, results)) {
      C10_UNLIKELY(is_blocking_transfer()) ? execute(without_scan(), lent, results) : execute(rule_, lent, results);
      if (C10_UNLIKELY(tracked && pinned_.defined())) transfers::guard(pinned_);
    }
    if (C10_UNLIKELY(ordered)) each_other_stream([&](Stream other) { queue::wait(other, queue::mark(stream)); });
    lent.clear();
    for (size_t i = 0; i < results.size(); ++i) {
      if (!(rule_.host_results >> (i & 63) & 1)) take(results[i]);
    }
    if (C10_UNLIKELY(launches::watched) && !graph) {
      std::vector<Tensor> made;
      each_new_result(entry_, results, [&](const Tensor& result) { made.push_back(result); });
      launches::note(entry_, stream, verdict.synchronizes ? launches::Fallback : launches::Eager, arguments_, made);
    }
    if (!tracker && !graph) return;
    each_new_result(entry_, results, [&](const Tensor& result) {
      if (tracker && !result.is_cpu()) tracker->touch(result, true);
      if (graph && !result.is_cpu()) capture::use(*graph, result, true);
    });
  }

 private:
  void execute(const Rule& rule, Values lent, Stack& results) {
    const bool in_python = kernel_ || !entry_.is_aten;
    try {
      const auto restore = c10::make_scope_exit([outer = std::exchange(admission, this)] { admission = outer; });
      const ScopedDevice scope(device_.index());  // a kernel in Python may draw from the current device's generator
      compute(entry_, rule, kernel_, lent, results);
    } catch (const std::exception& error) {
      loans_.settle(in_python);  // it may have moved a storage before it threw
      if (kernel_ == rule.kernel && !admitting_ && !is_quiet() && !is_interrupt(error))
        ask("host_failed", entry_.id(), for_python(arguments_));
      throw;
    }
    loans_.settle(in_python);
  }

  Rule without_scan() const {
    Rule plain = rule_;
    plain.flags &= ~(Rule::ScanResults | Rule::WatchChanges);
    return plain;
  }

  // The chip's numerics do not apply to results that are not its own.
  C10_NOINLINE void run_for_other_device(Values lent, Stack& results) {
    if (entry_.non_blocking >= 0) each_other_stream([](Stream source) { queue::drain(source); });
    const auto settle = [&] { loans_.settle(kernel_ || !entry_.is_aten); };
    try {
      compute(entry_, without_scan(), kernel_, lent, results);
    } catch (const std::exception&) {
      settle();
      throw;
    }
    settle();
  }

  // Computes on whatever the arguments hold now, to learn the results' shapes. The chip computes nothing yet, so it
  // cannot object to those values.
  void dry_run(Values lent, Stack& results) {
    try {
      execute(without_scan(), lent, results);
    } catch (const std::exception& error) {
      auto placeholders =
          is_interrupt(error) || admitting_ ? std::nullopt : placeholder_results(entry_, arguments_, lent);
      if (!placeholders) throw;
      results = std::move(*placeholders);
    }
  }

  // In place of a dry run that could be undone only from a copy of a large tensor, such as a server's cache.
  bool foresee(Values lent, Stack& results) const {
    bool large = false;
    for (size_t i = 0; i < lent.size(); ++i) {
      if (!entry_.written[i] || entry_.op.schema().arguments()[i].is_out()) continue;
      each_tensor(lent[i], [&](const Tensor& each) { large |= has_plain_bytes(each) && each.nbytes() >= kLargeBytes; });
    }
    if (!large || hollow::on || entry_.op.hasTag(at::Tag::inplace_view)) return false;
    auto placeholders = placeholder_results(entry_, arguments_, lent);
    if (placeholders) results = std::move(*placeholders);
    return placeholders || !(entry_.results || entry_.is_aten);
  }

  // A dry run that leaves no trace, though other streams' queues may be moving. Says whether it succeeded.
  bool rehearse(Values lent, Stack& results) {
    bool succeeded = false;
    queue::rehearse([&] {
      Undo undo;
      undo.save(entry_, lent);
      try {
        dry_run(lent, results);
        succeeded = true;
      } catch (const std::exception& error) {
        undo.restore();
        results.clear();
        if (is_interrupt(error)) throw;
      }
      undo.restore();
    });
    results_judged_ = admitting_ = false;
    requested_ = 0;
    return succeeded;
  }

  C10_NOINLINE void record(capture::Graph& graph, Stream stream, std::shared_ptr<RandomState> random, FewValues& lent,
                           Stack& results) {
    freeze_host_tensors(lent, /*scalars_only=*/true);
    for (const auto& loan : loans_.all) capture::use(graph, loan.npu, loan.written);
    if (pinned_.defined()) capture::use(graph, pinned_, downloads());
    if (!foresee(lent, results)) {
      capture::save(graph, entry_, lent);
      if (!capture::is_update(graph) || !rehearse(lent, results)) dry_run(lent, results);
    }
    capture::add(graph, stream, Step(entry_, rule_, kernel_, lent, results), std::move(random));
  }

  // Gives the results their shapes and queues the computation. If that cannot be done, it waits for the stream.
  C10_NOINLINE bool defer(Stream stream, FewValues& lent, Stack& results) {
    if (entry_.op.hasTag(at::Tag::inplace_view)) return false;  // it changes no value
    if (!can_defer()) return queue::drain(stream), false;
    freeze_host_tensors(lent, /*scalars_only=*/false);
    const IValue* slot = entry_.generator < 0 ? nullptr : &lent[entry_.generator];
    const IValue generator =
        slot && slot->isGenerator() && slot->toGenerator().defined() ? slot->toGenerator().clone() : IValue();
    const auto draws = state_of(default_generator(device_.index()));
    const uint64_t drawn = draws->offset;
    // Without results there is nothing to learn, and a kernel in Python may have effects that we cannot undo.
    const bool has_shapes = entry_.results || entry_.out_list || (entry_.is_aten && !kernel_);
    const bool failed = has_shapes && !foresee(lent, results) && !rehearse(lent, results);
    bool plain = true;
    size_t bytes = 0;
    each_new_result(entry_, results, [&](const Tensor& result) {
      plain &= result.has_storage() && !result.is_nested() && !result.is_quantized();
      if (plain) bytes += result.nbytes();
    });
    if (!failed && plain && draws->offset == drawn) {
      queue::defer(
          stream,
          [step = Step(entry_, rule_, kernel_, lent, results), generator, device = device_.index()] {
            const ScopedDevice scope(device);
            step.run(generator);
          },
          bytes);
      return true;
    }
    draws->offset = drawn;
    if (!generator.isNone()) lent[entry_.generator] = generator;
    results.clear();
    queue::drain(stream, /*insist=*/!failed);
    return false;
  }

  // The host must not need values. Where the results' sizes depend on them, the rule has had it wait already.
  bool can_defer() const {
    bool can = !entry_.op.hasTag(at::Tag::data_dependent_output);
    for (const auto& loan : loans_.all) can &= loan.twin && !(loan.written && loan.npu.is_quantized());
    each_host_argument([&](const Tensor&, bool written) { can &= !written; });
    return can;
  }

  FewValues lend() {
    FewValues lent;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const bool written = entry_.writes(i, arguments_), single = arguments_[i].isTensor();
      if (single && !arguments_[i].toTensor().defined() &&
          entry_.op.schema().arguments()[i].type()->kind() == c10::TypeKind::OptionalType) {
        lent.emplace_back();  // autograd's way of saying None
        continue;
      }
      lent.push_back(map_tensors(arguments_[i], [&](const Tensor& tensor) {
        if (!tensor.is_privateuseone()) {
          has_host_tensor_ = true;
          check_in_bounds(tensor);
          return tensor;
        }
        if (!device_.has_index()) device_ = tensor.device();
        if (written && tensor.has_storage() && tensor.storage().nbytes() >= kHugeBytes) check_first_write(tensor);
        return loans_.lend(tensor, written, single);
      }));
    }
    if (entry_.device >= 0 && lent[entry_.device].isDevice()) {
      device_ = lent[entry_.device].toDevice();
      if (device_.is_privateuseone()) {
        device_.set_index(resolve_device(device_));
        lent[entry_.device] = Device(c10::kCPU);
      }
    } else if (!device_.has_index()) {
      device_.set_index(resolve_device(device_));
    }
    return lent;
  }

  void check_first_write(const Tensor& tensor) const {
    Memory* memory = memory_of(tensor);
    if (!memory || !memory->untouched || tensor.nbytes() < kHugeBytes) return;
    if (entry_.writes_part || zeros::clears(entry_, arguments_)) return;
    ask("host_must_hold", int64_t(tensor.nbytes()));
    if (tensor.nbytes() >= tensor.storage().nbytes()) memory->untouched = false;
  }

  std::shared_ptr<RandomState> lend_generator(FewValues& lent, bool advance) const {
    if (entry_.generator < 0 || !rule_.has(Rule::DeviceRandom)) return nullptr;
    IValue& slot = lent[entry_.generator];
    const bool given = slot.isGenerator() && slot.toGenerator().defined();
    if (given && slot.toGenerator().device().is_cpu()) return nullptr;
    auto state = state_of(given ? slot.toGenerator() : default_generator(device_.index()));
    slot = host_generator(*state, advance);
    return state;
  }

  // The chip copies to and from pinned memory when the stream gets there. Any other host tensor is read at the launch.
  void find_pinned_end() {
    if (entry_.name != "aten::copy_" || !arguments_[2].toBool()) return;
    const Tensor &host = arguments_[!downloads()].toTensor(), &npu = arguments_[downloads()].toTensor();
    if (transfers::is_asynchronous(host, npu, downloads())) pinned_ = host;
  }

  // It waits for the stream, and casts on the host, where nothing saturates.
  bool is_blocking_transfer() const {
    return has_host_tensor_ && entry_.non_blocking >= 0 && !arguments_[entry_.non_blocking].toBool();
  }

  bool downloads() const { return arguments_[0].toTensor().is_cpu(); }

  template <class Visit>
  void each_host_argument(Visit visit) const {
    for (size_t i = 0; i < arguments_.size() && has_host_tensor_ && !pinned_.defined(); ++i) {
      each_tensor(arguments_[i], [&](const Tensor& tensor) {
        if (tensor.is_cpu()) visit(tensor, entry_.written[i]);
      });
    }
  }

  // A later run must not see later changes to them. A captured copy keeps its source's address, pinned or not.
  void freeze_host_tensors(FewValues& lent, bool scalars_only) const {
    if (!has_host_tensor_ || pinned_.defined() || (scalars_only && entry_.non_blocking >= 0)) return;
    std::set<const c10::TensorImpl*> frozen;
    each_host_argument([&](const Tensor& tensor, bool written) {
      if (!written && !tensor.unsafeGetTensorImpl()->is_wrapped_number() && !(scalars_only && tensor.dim()))
        frozen.insert(tensor.unsafeGetTensorImpl());
    });
    for (IValue& argument : lent) {
      argument = map_tensors(argument, [&](const Tensor& tensor) {
        return frozen.contains(tensor.unsafeGetTensorImpl()) ? tensor.clone() : tensor;
      });
    }
  }

  // For an operator whose rule has the host wait.
  void wait_for_values(Stream stream, bool capturing) const {
    if (entry_.non_blocking < 0) {
      // A piece of what the chip runs as one kernel goes along with the stream, unless we need its values.
      if (!is_quiet() || entry_.op.hasTag(at::Tag::data_dependent_output) ||
          entry_.op.hasTag(at::Tag::dynamic_output_shape))
        synchronize_stream(stream);
    } else if (is_blocking_transfer()) {
      synchronize_stream(stream);
    } else if (has_host_tensor_ && !pinned_.defined() && !capturing) {
      queue::host_wait(queue::mark(stream));  // torch_npu waits after a copy to or from pageable memory
    }
  }

  // A copy between devices orders the current streams of both.
  template <class Visit>
  void each_other_stream(Visit visit) const {
    for (const auto& loan : loans_.all) {
      if (loan.npu.device() != device_) visit(current_stream(loan.npu.device().index()));
    }
  }

  void take(IValue& result) {
    if (result.isTensor()) {
      result = take(std::move(result).toTensor());
    } else if (result.isTensorList() || result.isOptionalTensorList()) {
      auto list = result.toList();
      for (size_t i = 0; i < list.size(); ++i) {
        IValue item = list.extract(i);
        take(item);
        list.set(i, std::move(item));
      }
    }
  }

  Tensor take(Tensor result) {
    if (!result.defined()) return result;
    if (has_host_tensor_ && result.use_count() > 1) {  // a CPU tensor that was written to comes back as it is
      for (size_t i = 0; i < arguments_.size(); ++i) {
        if (entry_.written[i] && arguments_[i].isTensor() && arguments_[i].toTensor().is_same(result)) return result;
      }
    }
    return loans_.take(std::move(result), device_.index());
  }

  // Refuses results that the chip cannot hold before the host is asked for them.
  // The CPU kernel's scratch space is not the chip's, so it never counts.
  void admit(size_t bytes) override {
    const auto restore = c10::make_scope_exit([outer = std::exchange(admission, nullptr)] { admission = outer; });
    admitting_ = true;
    if (!results_judged_ && !heap::could_hold(device_.index(), requested_ += bytes)) {
      results_judged_ = true;
      const size_t needed = result_bytes(entry_, arguments_).value_or(0);
      if (!heap::could_hold(device_.index(), needed))
        heap::release(heap::allocate(current_stream(device_.index()), needed));
    }
    if (bytes >= kHugeBytes) ask("host_must_hold", int64_t(bytes));
    admitting_ = false;
  }

  Entry& entry_;
  const Rule& rule_;
  c10::ArrayRef<IValue> arguments_;
  Loans loans_;
  Device device_{kNpu};
  Tensor pinned_;  // the host's end of an asynchronous copy
  int64_t kernel_ = 0;
  size_t requested_ = 0;
  bool has_host_tensor_ = false, results_judged_ = false;
  bool admitting_ = false;  // stays set if memory was refused
};

// A result that is an argument, or a view of one, stays as it is.
void make_contiguous(Values arguments, Stack& results) {
  for (IValue& result : results) {
    if (!result.isTensor()) continue;
    const Tensor& tensor = result.toTensor();
    if (!tensor.has_storage() || tensor.is_nested() || tensor.is_contiguous()) continue;
    bool fresh = true;
    for (const IValue& argument : arguments) {
      each_tensor(argument, [&](const Tensor& given) { fresh &= !(given.has_storage() && given.is_alias_of(tensor)); });
    }
    if (fresh) result = tensor.contiguous();
  }
}

}  // namespace

void compute(Entry& entry, const Rule& rule, int64_t kernel, Values arguments, Stack& stack) {
  // The kernel's own inner calls are on CPU tensors, where the user's CPU autocast must not reach them.
  const c10::impl::ExcludeDispatchKeyGuard no_cpu_autocast(DispatchKey::AutocastCPU);
  if (C10_UNLIKELY(hollow::on) && hollow::answer(entry, kernel, arguments, stack)) {
    if (rule.has(Rule::ContiguousResults)) make_contiguous(arguments, stack);
    return;
  }
  if (C10_UNLIKELY(entry.fills) && !kernel && zeros::answer(entry, arguments, stack)) return;
  std::optional<hollow::Computing> computing;
  if (C10_UNLIKELY(hollow::on)) computing.emplace();
  const Stack before = rule.has(Rule::ScanResults) ? before_overwriting(entry, arguments) : Stack();
  if (rule.has(Rule::WatchChanges)) change = Change::None;
  stack.assign(arguments.begin(), arguments.end());
  if (kernel) {
    run_python_kernel(entry, kernel, stack);
    for (const IValue& result : stack) each_tensor(result, check_in_bounds);
  } else if (!rule.arithmetic || !run_arithmetic(entry, rule.arithmetic, stack)) {
    run_host_kernel(entry, arguments, stack);
  }
  if (rule.has(Rule::ContiguousResults)) make_contiguous(arguments, stack);
  if (rule.has(Rule::WatchChanges) && change != Change::None) judge_change(entry, arguments);
  if (rule.has(Rule::ScanResults)) report_non_finite(entry, arguments, stack, before);
}

void run_on_host(Entry& entry, Stack& stack) {
  ensure_started();
  note_saved_tensor_hooks();
  const FewValues arguments(std::move_iterator(stack.end() - entry.arguments), std::move_iterator(stack.end()));
  torch::jit::drop(stack, entry.arguments);
  if (stack.empty()) return HostCall(entry, arguments).run(stack);  // which spares an allocation
  Stack results;
  HostCall(entry, arguments).run(results);
  for (IValue& result : results) stack.push_back(std::move(result));
}

}  // namespace npu_emu
