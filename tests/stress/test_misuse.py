"""Programs that would make a CPU kernel read or write where it must not. Each gets an exception or the right values."""

import pytest
import torch
import torch_npu
from torch.testing import assert_close

import npu_emu
from npu_emu.api import Rule, hookimpl

CHIP = "ascend910b"


def with_kernel(name, kernel, chip=CHIP):
    class Mine:
        @hookimpl
        def npu_register_ops(self, kernels):
            if kernel:
                kernels[name] = kernel

        @hookimpl
        def npu_fallback_policy(self, op):
            return Rule(where="device") if op.name == name else None

    return npu_emu.use(chip, plugins=[Mine()])


def freed(device, keep=0):
    tensor = torch.ones(4096, device=device)
    tensor.untyped_storage().resize_(keep)
    return tensor


def ones(*shape):
    return torch.ones(shape or 4096, device="npu")


@pytest.mark.parametrize(
    "make",
    [
        lambda: freed("npu"),
        lambda: freed("npu", 16),
        lambda: torch.ops.aten._reshape_alias(ones(4), [4096], [1 << 20]),
        lambda: torch.ops.aten._reshape_alias(ones(4), [1 << 62], [1]),  # its size in bytes wraps around to 0
    ],
)
@pytest.mark.parametrize("use", [torch.sum, torch.Tensor.zero_, lambda x: torch._foreach_add_([x], 1)])
def test_a_tensor_beyond_its_storage(make, use):
    with pytest.raises(RuntimeError, match="non-zero number of elements|overflow"):
        use(make())


def test_a_host_tensor_beyond_its_storage():
    with pytest.raises(RuntimeError, match="not allocated"):
        ones().copy_(freed("cpu"))
    with pytest.raises(RuntimeError, match="not allocated"):
        freed("cpu").copy_(ones())


def test_a_quantized_tensor_beyond_its_storage():
    x = torch.quantize_per_tensor(ones(), 0.5, 0, torch.qint8)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not allocated"):
        x.dequantize()


def test_views_cannot_leave_their_storage():
    x = ones(4)
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.as_strided((8,), (1,))
    assert ones(0).set_(x.untyped_storage(), 2, (4096,)).fill_(2).sum() == 8192  # which grows it, as on the CPU
    assert x.tolist() == [1, 1, 2, 2]


def test_a_tensor_that_could_not_grow_is_refused():
    x = ones(4)
    with pytest.raises(torch.OutOfMemoryError):
        x.resize_(1 << 40)
    with pytest.raises(RuntimeError, match="holds only 16"):
        x.zero_()


@pytest.mark.parametrize("index", [64, 127, -2, -100])
def test_a_stream_of_no_device(index):
    stream = torch.Stream(stream_id=1, device_index=index, device_type=torch.npu.current_stream().device_type)
    with pytest.raises(RuntimeError):
        torch.accelerator.set_stream(stream)
    assert (torch.npu.current_device(), ones(2).sum().item()) == (0, 2)


@pytest.mark.parametrize("device", ["npu:64", "npu:127", "npu:200"])
def test_an_index_that_does_not_fit(device):
    with pytest.raises(RuntimeError):
        torch.ones(2, device=device)
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("result", ["text", 3, [torch.ones(1)], {"a": 1}])
def test_a_kernel_that_returns_no_tensor(result):
    with with_kernel("aten::sin", lambda x: result), pytest.raises(TypeError, match="kernel of aten::sin gave"):
        ones().sin()


def test_a_kernel_that_returns_too_little_or_freed_memory():
    with with_kernel("aten::max.dim", lambda x, *_: (x,)), pytest.raises(RuntimeError, match="1 results, not 2"):
        ones().max(0)
    with with_kernel("aten::sin", lambda x: freed("cpu"), "310b"), pytest.raises(RuntimeError, match="not allocated"):
        ones().sin()


def test_a_kernel_that_returns_a_tensor_without_values():
    with with_kernel("aten::sin", lambda x: x.to("meta"), "310b"):
        assert ones().sin().is_meta


def test_an_operator_that_cannot_stand_in_for_another():
    with with_kernel("aten::sin", torch.ops.aten.addmm.default), pytest.raises(TypeError, match="cannot be the kernel"):
        ones().sin()


def test_a_kernel_that_keeps_or_resizes_its_arguments():
    kept = []

    def kernel(x):
        kept.append(x)
        result = x + 1
        x.untyped_storage().resize_(1 << 20)
        return result

    with with_kernel("aten::sin", kernel):
        x = torch.arange(3.0, device="npu")
        assert x.sin().tolist() == [1, 2, 3]
        assert (ones(5, 5) * 7).sum() == 175  # it would get the kept tensor as its loan, were that used anew
        assert (kept[0].tolist(), kept[0].data_ptr()) == ([0, 1, 2], x.data_ptr())
        kept[0].untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="not allocated"):
            x + 1


def test_a_kernel_sees_the_device_of_its_call():
    with with_kernel("aten::sin", lambda x: x * torch.npu.current_device()):
        assert torch.ones(1, device="npu:3").sin().item() == 3
        assert torch.npu.current_device() == 0


def test_a_kernel_that_gives_up_its_own_claim():
    def kernel(x, *rest):
        with npu_emu.use("310b"):
            return x * 2

    with with_kernel("aten::fmax", kernel):
        assert torch.fmax(ones(2), ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 8), (2, 8), (2, 8)],
        [(64, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4, 8)],
        [(1, 2, 4, 8), (1, 2, 4096, 8), (1, 2, 1, 8)],
        [(1, 2, 4, 8), (1, 3, 4, 8), (1, 3, 4, 8)],
        [(1, 2, 4, 8), (1, 2, 4, 8), (1, 1, 4, 8)],
        [(1, 2, 4, 8), (1, 0, 4, 8), (1, 0, 4, 8)],
        [(1, 2, 0, 8), (1, 2, 4, 8), (1, 2, 4, 8)],
    ],
)
def test_attend_checks_its_shapes(shapes, device):
    with pytest.raises(RuntimeError, match="attend: "):
        torch.ops.npu_emu.attend(*(torch.ones(shape, device=device) for shape in shapes))


@pytest.mark.parametrize("namespace", ["npu", "stress"])
def test_an_operator_defined_anew_with_other_arguments(namespace):
    for count in (1, 5, 2, 9):
        with torch.library._scoped_library(namespace, "FRAGMENT") as library:
            library.define(f"total({', '.join(f'Tensor x{i}' for i in range(count))}) -> Tensor")
            library.impl("total", lambda *tensors: sum(tensors), "CPU")
            with with_kernel(f"{namespace}::total", lambda *tensors: sum(tensors)):
                assert getattr(torch.ops, namespace).total(*[ones(1)] * count).item() == count


def captured(work):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = work()
    return graph, result


def test_a_graph_outlives_what_it_uses():
    with npu_emu.use(CHIP):
        x, host = ones(), torch.ones(4096)
        graph, result = captured(lambda: x.copy_(host, non_blocking=True) * 2)
        x.untyped_storage().resize_(0)
        graph.replay()
        assert result.sum() == 8192
        host.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="not allocated"):
            graph.replay()


def test_a_graph_outlives_an_operator():
    with npu_emu.use(CHIP):
        with torch.library._scoped_library("stress", "FRAGMENT") as library:
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: x * 2, "CPU")
            with with_kernel("stress::twice", lambda x: x * 2), torch.inference_mode():
                graph, _ = captured(lambda: torch.ops.stress.twice(ones(2)))
        with pytest.raises(RuntimeError, match="library has been deleted"):
            graph.replay()


def test_a_graph_holds_a_tensor_that_has_no_bytes():
    with with_kernel("aten::_efficientzerotensor", None):
        x = ones()
        graph, result = captured(lambda: torch._efficientzerotensor(4096, device="npu").clone() + x)
        graph.replay()
        assert result.sum() == 4096


def test_a_list_named_out_is_written():
    def step(state):
        return torch_npu.npu_apply_adam(0.9, 0.99, 0.1, 0.9, 0.99, 1e-8, gradient, False, False, out=state)

    with npu_emu.use(CHIP):
        gradient, eager, replayed = ones(4), [ones(4) for _ in range(3)], [ones(4) for _ in range(3)]
        step(eager)
        graph, _ = captured(lambda: step(replayed))
        assert_close(replayed, [ones(4)] * 3)  # captured work has not run yet
        graph.replay()
        assert_close(replayed, eager)
        assert eager[0].lt(1).all()
