#include "composite.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include "python.h"
#include "rule.h"
#include "versions.h"
#include NPU_AUTOGRAD_NODE_H

namespace npu_emu {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

// The innermost composite that this thread is in.
struct QuietScope {
  bool may_reach_user;  // through saved-tensor hooks, a dispatch mode or a tensor subclass
  PyObject* caller;     // if so, the frame that called it
  const Entry* entry;
};
thread_local const QuietScope* quiet_scope = nullptr;
thread_local int unchecked_depth = 0;  // of Python's own blocks of pieces

bool may_reach_user(Values arguments) {
  bool may = !at::SavedTensorDefaultHooks::get_tls_state().stack.empty() || c10::impl::dispatch_mode_enabled();
  for (const IValue& argument : arguments) {
    each_tensor(argument, [&](const Tensor& tensor) { may |= tensor.unsafeGetTensorImpl()->is_python_dispatch(); });
  }
  return may;
}

PyObject* innermost_frame() {
  const HoldGil gil;
  return PyEval_GetFrame();
}

// A hook is the one mark that a node can carry without the GIL.
struct QuietMark final : torch::autograd::FunctionPreHook {
  variable_list operator()(const variable_list& gradients) override { return gradients; }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
};

// Marks the nodes behind `last` that this thread numbered from `first` on.
void mark(Node* last, uint64_t first) {
  const uint64_t end = at::sequence_number::peek(), thread = at::RecordFunction::currentThreadId();
  c10::SmallVector<Node*, 8> pending{last};
  while (!pending.empty()) {
    Node* node = pending.pop_back_val();
    if (!node || node->sequence_nr() < first || node->sequence_nr() >= end || node->thread_id() != thread ||
        has_quiet_mark(*node))
      continue;
    node->add_pre_hook(std::make_unique<QuietMark>());
    for (const auto& edge : node->next_edges()) pending.push_back(edge.function.get());
  }
}

NPU_EXPOSE(change_quiet, [](int64_t by) { unchecked_depth += by; });

}  // namespace

bool has_quiet_mark(const Node& node) {
  return std::ranges::any_of(node.pre_hooks(), [](const auto& hook) { return dynamic_cast<QuietMark*>(hook.get()); });
}

bool is_quiet() {
  const QuietScope* scope = quiet_scope;
  if (unchecked_depth || (scope && !scope->may_reach_user)) return true;
  if (!scope) {
    const auto node = torch::autograd::get_current_node();
    if (!node || !has_quiet_mark(*node)) return false;
  }
  PyObject* caller = scope ? scope->caller : nullptr;
  return innermost_frame() == caller || ask("is_piece", reinterpret_cast<int64_t>(caller)).toBool();
}

const Entry* enclosing_composite() { return quiet_scope ? quiet_scope->entry : nullptr; }

void run_quietly(const Entry& entry, Stack& stack, c10::function_ref<void()> pieces) {
  const uint64_t first = at::sequence_number::peek();
  {
    const bool watchful = may_reach_user(torch::jit::last(stack, entry.arguments));
    const QuietScope scope{watchful, watchful ? innermost_frame() : nullptr, &entry};
    const auto leave = c10::make_scope_exit([outer = std::exchange(quiet_scope, &scope)] { quiet_scope = outer; });
    pieces();
  }
  if (at::sequence_number::peek() == first) return;
  for (const IValue& result : torch::jit::last(stack, entry.results)) {
    each_tensor(result, [&](const Tensor& tensor) { mark(tensor.grad_fn().get(), first); });
  }
}

}  // namespace npu_emu
