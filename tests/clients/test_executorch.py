"""ExecuTorch's own lowering accepts NpuPartitioner's tags, and the lowered program computes what the model does."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export

import npu_emu

pytestmark = pytest.mark.clients


@pytest.fixture
def exir():
    return pytest.importorskip("executorch.exir")


def delegates(manager):
    modules = manager.exported_program().graph_module.modules()
    return [module for module in modules if getattr(module, "backend_id", None) == "NpuBackend"]


class Cut(nn.Module):
    """The chip computes a variance with a fractional correction on the CPU."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.shared = nn.Parameter(torch.randn(3, 4))
        self.register_buffer("unused", torch.ones(3))

    def forward(self, x):
        spread = self.first(x * self.shared).var(1, correction=0.5, keepdim=True)
        return self.last(spread * self.shared) + self.shared.var(correction=0.5)


class Counter(nn.Module):
    def __init__(self, correction):
        super().__init__()
        self.correction = correction
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        self.total.add_((x * self.total).var(0, correction=self.correction))
        return self.total * 2


class Branches(nn.Module):
    def __init__(self, correction):
        super().__init__()
        self.correction = correction

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin().var(0, correction=self.correction), lambda x: x.sum(0), (x,))


MODELS = {
    "convolution": (lambda: nn.Sequential(nn.Conv1d(3, 5, 1), nn.BatchNorm1d(4), nn.ReLU()), 1),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8), 1),
    "cut": (Cut, 2),
    "whole branches": (lambda: Branches(1), 1),
    "cut branches": (lambda: Branches(0.5), 3),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_to_backend_accepts_the_partitions(exir, name, strict):
    build, count = MODELS[name]
    model, x = build().eval(), torch.rand(3, 4)
    lowered = exir.to_edge(export(model, (x,), strict=strict)).to_backend(npu_emu.NpuPartitioner())
    assert len(delegates(lowered)) == count
    torch.testing.assert_close(lowered.exported_program().module()(x), model(x))
    assert lowered.to_executorch().buffer


@pytest.mark.parametrize(("correction", "count"), [(1, 1), (0.5, 2)])
def test_a_mutated_buffer_keeps_counting(exir, correction, count):
    x = torch.rand(3, 4)
    lowered = exir.to_edge(export(Counter(correction), (x,))).to_backend(npu_emu.NpuPartitioner())
    assert len(delegates(lowered)) == count
    module, model = lowered.exported_program().module(), Counter(correction)
    for _ in range(2 if count == 2 else 1):  # a delegate that owns a buffer keeps its state in its own runtime
        torch.testing.assert_close(module(x), model(x))


def test_dynamic_shapes_and_compile_specs_pass_through(exir):
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from executorch.exir.backend.partitioner import Partitioner

    specs = [CompileSpec("key", b"value")]
    partitioner = npu_emu.NpuPartitioner(specs, soc="950")
    assert isinstance(partitioner, Partitioner)
    model = nn.Sequential(nn.Linear(4, 4), nn.Flatten(0, 1))
    program = export(model, (torch.rand(3, 2, 4),), dynamic_shapes=({0: Dim("batch", max=16)},))
    lowered = exir.to_edge_transform_and_lower(program, partitioner=[partitioner])
    assert [delegate.compile_specs for delegate in delegates(lowered)] == [specs]
    x = torch.rand(7, 2, 4)
    torch.testing.assert_close(lowered.exported_program().module()(x), model(x))


def test_what_is_already_delegated_is_left(exir):
    lowered = exir.to_edge(export(Cut(), (torch.rand(3, 4),))).to_backend(npu_emu.NpuPartitioner())
    assert npu_emu.NpuPartitioner().partition(lowered.exported_program()).partition_tags == {}
