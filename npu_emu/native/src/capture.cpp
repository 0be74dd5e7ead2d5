#include "capture.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/InferenceMode.h>

#include <map>

#include "generator.h"
#include "guard.h"
#include "host_call.h"
#include "loan.h"
#include "storage.h"

namespace npu_emu::capture {

std::atomic<int> streams_capturing{0};

struct Step {
  Entry* entry;
  const Rule* rule;
  int64_t kernel;
  Stack arguments;
  std::vector<Tensor> results;
  std::shared_ptr<RandomState> random;
  uint64_t random_offset = 0;
};

// The stretch of a generator's sequence that the capture drew.
// Each replay draws as long a stretch from where the generator then stands.
struct Draws {
  uint64_t first, length = 0;
};

// An npu tensor that the graph uses. The graph keeps its bytes, but not its charge against the chip.
struct Use {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  Tensor host;
  bool written;
};

struct Graph {
  int64_t pool;
  std::mutex mutex;  // autograd captures from its own thread
  std::vector<Step> steps;
  std::vector<Use> uses;
  std::map<std::shared_ptr<RandomState>, Draws> draws;
  std::map<std::pair<DeviceIndex, StreamId>, int64_t> steps_on;
  std::vector<std::pair<Tensor, Tensor>> overwritten;
};

namespace {

auto& graphs = *new std::map<int64_t, std::shared_ptr<Graph>>;
auto& capturing = *new std::map<std::pair<DeviceIndex, StreamId>, std::shared_ptr<Graph>>;

std::shared_ptr<Graph> graph_by_id(int64_t id) {
  Lock lock(state_mutex());
  return graphs.at(id);
}

auto members() {
  Lock lock(state_mutex());
  return capturing;
}

bool has_plain_bytes(const Tensor& tensor) {
  return tensor.has_storage() && !tensor.is_nested() && !tensor._is_zerotensor();
}

// A view that is safe from later changes to the tensor's shape, and that any grad mode may write to.
Tensor pinned_view(const Tensor& tensor) {
  if (!tensor.is_cpu() || !has_plain_bytes(tensor) || tensor.is_quantized()) return tensor;
  const c10::InferenceMode normal(false);
  const auto lazy = tensor.key_set() & c10::DispatchKeySet({DispatchKey::Conjugate, DispatchKey::Negative});
  auto view = at::detail::make_tensor<c10::TensorImpl>(Storage(tensor.storage()),
                                                       c10::DispatchKeySet(DispatchKey::CPU) | lazy, tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

std::vector<Tensor> new_results(const Entry& entry, const Stack& results) {
  std::vector<Tensor> found;
  each_new_result(entry, results, [&](const Tensor& tensor) {
    if (!tensor._is_zerotensor()) found.push_back(tensor);
  });
  return found;
}

// A replay would give such a tensor new parts, which the later steps do not know.
void check_replayable(const Entry& entry, const Tensor& output) {
  if (!output.has_storage() || output.is_nested()) ask("cannot_capture", entry.name, "makes a sparse or nested tensor");
}

void note_use(Graph& graph, const Tensor& tensor, bool written) {
  if (!tensor.is_privateuseone() || !has_plain_bytes(tensor)) return;
  Use use{tensor.storage().getWeakStorageImpl(), pinned_view(on_host(tensor)), written};
  Lock lock(graph.mutex);
  graph.uses.push_back(std::move(use));
}

void track_replay(const Graph& graph, Stream stream) {
  static const std::string name = "NPUGraph.replay";
  const auto launch = order::launch(stream, &name);
  for (const Use& use : graph.uses) {
    if (auto storage = use.storage.lock()) {
      auto view = at::detail::make_tensor<c10::TensorImpl>(
          Storage(std::move(storage)), c10::DispatchKeySet(DispatchKey::PrivateUse1), use.host.dtype());
      view.unsafeGetTensorImpl()->set_sizes_and_strides(use.host.sizes(), use.host.strides(),
                                                        use.host.storage_offset());
      order::touch(launch, view, use.written);
    }
  }
}

NPU_EXPOSE(graph_create, [](int64_t id, int64_t pool) {
  Lock lock(state_mutex());
  (graphs[id] = std::make_shared<Graph>())->pool = pool;
});
NPU_EXPOSE(is_capturing, [] { return of(current_stream(current.device)) != nullptr; });
NPU_EXPOSE(graph_steps_on, [](int64_t id, int64_t device, int64_t stream) {
  const auto graph = graph_by_id(id);
  Lock lock(graph->mutex);
  return graph->steps_on[{device, stream}];
});
NPU_EXPOSE(graph_destroy, [](int64_t id) {
  const auto graph = graph_by_id(id);  // its tensors are freed after the lock is released
  Lock lock(state_mutex());
  graphs.erase(id);
});
NPU_EXPOSE(graph_add_stream, [](int64_t id, int64_t device, int64_t stream) {
  Lock lock(state_mutex());
  capturing[{device, stream}] = graphs.at(id);
  streams_capturing = capturing.size();
});

// On the chip, captured work does not run. Here it did, to learn its shapes, so its effects are taken back.
NPU_EXPOSE(graph_finish, [](int64_t id) {
  const auto graph = graph_by_id(id);
  {
    Lock lock(state_mutex());
    std::erase_if(capturing, [&](const auto& item) { return item.second == graph; });
    streams_capturing = capturing.size();
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Lock lock(graph->mutex);
  for (; !graph->overwritten.empty(); graph->overwritten.pop_back()) {
    const auto& [view, old] = graph->overwritten.back();
    check_in_bounds(view);
    view.copy_(old);
  }
  for (const Step& step : graph->steps) {
    for (const Tensor& result : step.results) {
      if (!result.is_quantized()) result.zero_();
    }
  }
  for (auto& [state, draws] : graph->draws) draws.length = state->offset.exchange(draws.first) - draws.first;
});

NPU_EXPOSE(graph_replay, [](int64_t id, int64_t device) {
  const auto graph = graph_by_id(id);
  if (order::tracking) track_replay(*graph, current_stream(device));
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const ScopedDevice scope(existing_device(device));
  std::map<RandomState*, uint64_t> shifts;
  for (const auto& [state, draws] : graph->draws)
    shifts[state.get()] = state->offset.fetch_add(draws.length) - draws.first;
  for (const Step& step : graph->steps) {
    TORCH_CHECK(!step.entry->deleted, "The graph uses ", step.entry->name, ", whose library has been deleted");
    Stack arguments = step.arguments;
    for (const IValue& argument : arguments) each_tensor(argument, check_in_bounds);  // a host tensor may have shrunk
    if (step.random) {
      RandomState now{step.random->seed.load(), step.random_offset + shifts[step.random.get()]};
      arguments[step.entry->generator] = host_generator(now, false);
    }
    Stack computed;
    compute(*step.entry, *step.rule, step.kernel, arguments, computed);
    const auto results = new_results(*step.entry, computed);
    for (size_t i = 0; i < results.size(); ++i) step.results.at(i).copy_(results[i]);
  }
});

}  // namespace

std::shared_ptr<Graph> find(Stream stream) {
  Lock lock(state_mutex());
  const auto found = capturing.find({stream.device_index(), stream.id()});
  return found == capturing.end() ? nullptr : found->second;
}

int64_t pool_of(Stream stream) {
  const auto graph = of(stream);
  return graph ? graph->pool : 0;
}

void check_move(DeviceIndex device) {
  if (of(current_stream(device))) ask("cannot_capture", "aten::resize_", "moves values to a new storage");
}

void before(Graph& graph, const Entry& entry, Values arguments, const Loans& loans) {
  for (const auto& loan : loans.all) note_use(graph, loan.npu, loan.written);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!entry.writes(i, arguments)) continue;
    each_tensor(arguments[i], [&](const Tensor& tensor) {
      check_replayable(entry, tensor);
      const Tensor view = pinned_view(tensor), old = view.clone();
      Lock lock(graph.mutex);
      graph.overwritten.emplace_back(view, old);
    });
  }
}

void produced(Graph& graph, const Entry& entry, const Stack& results) {
  each_new_result(entry, results, [&](const Tensor& result) { note_use(graph, result, true); });
}

void after(Graph& graph, Entry& entry, const Rule& rule, int64_t kernel, Values arguments, const Stack& results,
           std::shared_ptr<RandomState> random) {
  Step step{&entry, &rule, kernel, {}, c10::fmap(new_results(entry, results), pinned_view), std::move(random)};
  for (const Tensor& result : step.results) check_replayable(entry, result);
  for (const IValue& argument : arguments) {
    step.arguments.push_back(map_tensors(argument, [](const Tensor& tensor) {
      return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : pinned_view(tensor);
    }));
  }
  Lock lock(graph.mutex);
  if (step.random) {
    step.random_offset = step.random->offset.fetch_add(kOffsetStep);
    graph.draws.try_emplace(step.random, Draws{step.random_offset});
  }
  for (const auto& [key, owner] : members()) {
    if (owner.get() == &graph && current.streams[key.first] == key.second) ++graph.steps_on[key];
  }
  graph.steps.push_back(std::move(step));
}

}  // namespace npu_emu::capture
