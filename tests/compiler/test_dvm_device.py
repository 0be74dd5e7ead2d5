"""A DVM launch is an operator of the device: devices, streams, capture and memory apply to it."""

import gc
import weakref

import pytest
import torch
from torch_npu._inductor import dvm

import npu_emu
from support import this_line


@pytest.fixture(autouse=True)
def chip_with_dvm():
    with npu_emu.use("ascend910b"):
        yield


def softmax(k):
    x = k.load([64, 1024], dvm.float32)
    growth = k.exp(k.sub(x, k.max(x, [1], True)))
    k.store(k.div(growth, k.sum(growth, [1], True)))


def test_it_is_no_fallback_and_has_no_gradient(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    with npu_emu.use("ascend910b"):
        x = torch.randn(64, 1024, device="npu:1", requires_grad=True)
        with npu_emu.record() as findings, torch.device("npu"), torch.autocast("npu"):
            result = dvm.kernel()(softmax)(x)
        assert not findings and result.device == x.device and not result.requires_grad
        torch.testing.assert_close(result, x.softmax(1))


def test_inference_mode_and_a_kernel_without_inputs():
    ones = dvm.kernel("vector")(lambda k: k.store(k.full(1, [3], dvm.int32)))
    with torch.inference_mode(), torch.npu.device(1):
        result = ones()
    assert result.device == torch.device("npu:1") and result.tolist() == [1, 1, 1]
    assert ones().device == torch.device("npu:0")


def test_only_outputs_count_as_device_memory():
    x, kernel = torch.randn(64, 1024, device="npu"), dvm.kernel()(softmax)
    torch.npu.reset_peak_memory_stats()
    before = torch.npu.memory_allocated()
    result = kernel(x)
    assert torch.npu.max_memory_allocated() == torch.npu.memory_allocated()
    assert result.nbytes <= torch.npu.memory_allocated() - before <= result.nbytes + 512


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_is_a_race(waits):
    kernel, side = dvm.kernel()(softmax), torch.npu.Stream()
    with npu_emu.record() as findings:
        x = torch.randn(64, 1024, device="npu")
        if waits:
            side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            _, line = kernel(x), this_line()
        torch.npu.synchronize()
    assert [(each.kind, each.line) for each in findings] == ([] if waits else [("race", line)])


def test_a_static_kernel_is_captured_and_replayed():
    x, graph = torch.zeros(64, 1024, device="npu"), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = dvm.kernel()(softmax)(x * 2) + 1
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(result, (x * 2).softmax(1) + 1)


def test_a_captured_kernel_lives_as_long_as_its_graph_and_no_longer():
    kernel, graph = dvm.kernel()(softmax), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        kernel(torch.zeros(64, 1024, device="npu"))
    plan = weakref.ref(kernel.kobj.launches[0][1])
    del kernel
    gc.collect()
    assert plan()
    graph.reset()
    gc.collect()
    assert not plan()


@pytest.mark.parametrize(("ktype", "name"), [("spec", "DynKernel"), ("split", "DynGraphSplitKernel")])
def test_a_dynamic_kernel_refuses_capture(ktype, name):
    x, kernel = torch.zeros(64, 1024, device="npu"), dvm.kernel(ktype, dyn_shape=True)(softmax)
    with pytest.raises(RuntimeError, match=f"^{name} does not support stream capture"):  # noqa: SIM117
        with torch.npu.graph(torch.npu.NPUGraph()):
            kernel(x)


def test_a_compiled_function_can_call_a_kernel():
    x, kernel = torch.randn(64, 1024, device="npu"), dvm.kernel()(softmax)
    torch.testing.assert_close(torch.compile(lambda x: kernel(x * 2) + 1)(x), (x * 2).softmax(1) + 1)


def test_a_tensor_without_memory_is_refused():
    kernel = dvm.kernel()(softmax)
    kernel(x := torch.ones(64, 1024, device="npu"))
    with pytest.raises(RuntimeError, match="got a FakeTensor"):
        kernel(torch._subclasses.FakeTensorMode().from_tensor(x))
