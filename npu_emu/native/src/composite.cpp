#include "composite.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/node.h>

namespace npu_emu {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

thread_local int quiet_depth = 0;

size_t saved_tensor_hooks() { return at::SavedTensorDefaultHooks::get_tls_state().stack.size(); }

// A hook is the one mark that a node can carry without the GIL. It runs after the user's hooks on the tensor,
// which are not ours to keep quiet.
struct QuietMark final : torch::autograd::FunctionPreHook {
  std::atomic<int> pass{-1};  // the backward pass that reached the node last
  std::atomic<size_t> hooks{0};

  variable_list operator()(const variable_list& gradients) override {
    pass = torch::autograd::get_current_graph_task_id();
    hooks = saved_tensor_hooks();
    return gradients;
  }

  // A checkpoint runs the user's code again from inside a node, under saved-tensor hooks of its own.
  bool is_running() const {
    return pass == torch::autograd::get_current_graph_task_id() && hooks == saved_tensor_hooks();
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
};

const QuietMark* mark_of(const Node& node) {
  for (const auto& hook : node.pre_hooks()) {
    if (const auto* found = dynamic_cast<QuietMark*>(hook.get())) return found;
  }
  return nullptr;
}

// Marks the nodes behind `last` that this thread numbered from `first` on.
void mark(Node* last, uint64_t first) {
  const uint64_t end = at::sequence_number::peek(), thread = at::RecordFunction::currentThreadId();
  c10::SmallVector<Node*, 8> pending{last};
  while (!pending.empty()) {
    Node* node = pending.pop_back_val();
    if (!node || node->sequence_nr() < first || node->sequence_nr() >= end || node->thread_id() != thread ||
        mark_of(*node))
      continue;
    node->add_pre_hook(std::make_unique<QuietMark>());
    for (const auto& edge : node->next_edges()) pending.push_back(edge.function.get());
  }
}

NPU_EXPOSE(change_quiet, [](int64_t by) { quiet_depth += by; });

}  // namespace

bool is_quiet() {
  if (quiet_depth) return true;
  const auto node = torch::autograd::get_current_node();
  const QuietMark* found = node ? mark_of(*node) : nullptr;
  return found && found->is_running();
}

void run_quietly(Stack& stack, size_t results, c10::function_ref<void()> pieces) {
  const uint64_t first = at::sequence_number::peek();
  {
    ++quiet_depth;
    const auto leave = c10::make_scope_exit([] { --quiet_depth; });
    pieces();
  }
  if (at::sequence_number::peek() == first) return;
  for (const IValue& result : torch::jit::last(stack, results)) {
    each_tensor(result, [&](const Tensor& tensor) { mark(tensor.grad_fn().get(), first); });
  }
}

}  // namespace npu_emu
