"""Compares an operator's fake kernel with its real one."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves, tree_map_only


def _strides(tensor):
    return [int(stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if int(size) > 1]


def _described(results):
    return [
        (tuple(map(int, each.shape)), each.dtype, each.device, _strides(each))
        for each in tree_leaves(results)
        if isinstance(each, torch.Tensor)
    ]


def check_fake(op, *arguments, statics=(True, False), **keywords):
    """The fake kernel gives the real one's shapes, dtypes, devices and strides, with static and symbolic shapes."""
    for static in statics:
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=static)
        fake_arguments, fake_keywords = tree_map_only(torch.Tensor, mode.from_tensor, (arguments, keywords))
        with mode, torch._dispatch.python.enable_python_dispatcher():
            fake = op(*fake_arguments, **fake_keywords)
        assert _described(fake) == _described(op(*arguments, **keywords))


static_by_default = pytest.mark.parametrize(
    "check",
    [
        pytest.param(partial(check_fake, statics=[True]), id="static"),
        pytest.param(partial(check_fake, statics=[False]), id="symbolic", marks=pytest.mark.sweep),
    ],
)
"""For a test that is slow with symbolic shapes. It takes `check` in place of `check_fake`, and must choose its chip."""
