"""The program's code in a backward pass runs on autograd's thread for the device, however small the pass is."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import npu_emu


@pytest.fixture
def x(fresh_chip):
    with npu_emu.use("ascend910b"):
        yield torch.linspace(-1, 1, 4, device="npu").requires_grad_()


def on_leaf(x, note):
    x.register_hook(note)
    return x.sin()


def after_accumulating(x, note):
    x.register_post_accumulate_grad_hook(note)
    return x.sin()


def on_intermediate(x, note):
    y = x.sin()
    y.register_hook(note)
    return y * 1


def before_node(x, note):
    y = x.sin()
    y.grad_fn.register_prehook(note)
    return y


def after_node(x, note):
    y = x.sin()
    y.grad_fn.register_hook(note)
    return y


def in_function(x, note):
    class Noting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, gradient: note() or gradient)

    return Noting.apply(x.sin())


def in_recomputation(x, note):
    return checkpoint(lambda y: note() or y.sin(), x, use_reentrant=False)


WAYS = on_leaf, after_accumulating, on_intermediate, before_node, after_node, in_function, in_recomputation


@pytest.mark.parametrize("way", WAYS)
def test_code_in_a_small_pass_is_on_another_thread(x, way):
    threads = []
    y = way(x, lambda *_: threads.append(threading.get_ident()))
    threads.clear()
    y.sum().backward()
    assert threads
    assert threading.get_ident() not in threads
    torch.testing.assert_close(x.grad.cpu(), x.detach().cpu().cos())


def test_a_dispatch_mode_is_on_another_thread(x):
    threads = {}

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            threads[op] = threading.get_ident()
            return op(*args, **kwargs or {})

    y = x.sin().sum()
    with Noting():
        y.backward()
    assert threads[torch.ops.aten.cos.default] != threading.get_ident()


@pytest.mark.parametrize("enabled", [False, True])
def test_a_pass_that_fails_leaves_torchs_switch_as_it_was(x, enabled):
    y = x.exp()
    y.detach().add_(1)
    with torch.autograd.set_multithreading_enabled(enabled):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        assert torch.autograd.is_multithreading_enabled() == enabled
