// Which backward passes need autograd's thread for the device. Waking it costs more than a small pass does, and only
// the program's own code could tell that thread from the caller's.
#include "backward.h"

#include <ATen/record_function.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/variable.h>

#include <typeinfo>

#include "composite.h"
#include "guard.h"
#include "heap.h"
#include "versions.h"
#include NPU_AUTOGRAD_NODE_H

namespace npu_emu {

constinit thread_local uint64_t first_unhooked_node = 0;

namespace {

namespace impl = torch::autograd::impl;
using torch::autograd::Node;
constexpr size_t kMostNodes = 200;  // of a pass that is worth a look

bool is_torchs_or_ours(const Node& node) {
  const std::string_view type = typeid(node).name();
  return type.find("generated") != type.npos || type.find("AccumulateGrad") != type.npos ||
         type.find("CopyBackwards") != type.npos || node.name() == "NpuOperatorBackward";
}

bool may_have_hooks(Node& node) {
  return node.pre_hooks().size() > has_quiet_mark(node) || !node.post_hooks().empty() ||
         !node.tensor_pre_hooks().empty() || node.tensor_post_acc_grad_hooks() ||
         node.thread_id() != at::RecordFunction::currentThreadId() || node.sequence_nr() < first_unhooked_node;
}

bool is_unobserved(Node& node, Stream stream) {
  if (!is_torchs_or_ours(node) || may_have_hooks(node)) return false;
  for (uint32_t i = 0; i < node.num_inputs(); ++i) {
    const auto& input = node.input_metadata(i);
    if (input.is_tensor_subclass() || (!input.was_default_constructed() && input.stream() != stream)) return false;
  }
  return true;
}

// Takes the tensors from which a pass starts.
IValue can_stay_on_thread(Values roots) {
  if (c10::impl::dispatch_mode_enabled() || at::hasCallbacks() || heap::has_chosen_pool(current.device) || is_quiet())
    return false;
  c10::SmallVector<Node*, 32> nodes;
  const auto follow = [&](const torch::autograd::edge_list& edges) {
    for (const auto& edge : edges) {
      if (edge.function && !std::ranges::count(nodes, edge.function.get())) nodes.push_back(edge.function.get());
    }
  };
  const auto starts = c10::fmap(roots, [](const IValue& root) { return impl::gradient_edge(root.toTensor()); });
  follow(starts);
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes.size() > kMostNodes || !is_unobserved(*nodes[i], current_stream(current.device))) return false;
    follow(nodes[i]->next_edges());
  }
  return true;
}

const bool exposed_can_stay = (add_control("can_stay_on_thread", can_stay_on_thread), true);

}  // namespace
}  // namespace npu_emu
