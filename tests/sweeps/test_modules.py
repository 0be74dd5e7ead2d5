"""Every module of torch's ModuleInfo database runs forward and backward as on the CPU."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import settings

import npu_emu
from bridge.comparing import tensors, with_gradients
from sweeps.rounding import against_cpu, copy_to

pytestmark = [pytest.mark.sweep, pytest.mark.per_chip, pytest.mark.filterwarnings("ignore")]

SAMPLES = 4

# The chip's table has none of these overloads.
FALLBACKS = {
    "nn.FractionalMaxPool2d": {"fractional_max_pool2d.output", "fractional_max_pool2d_backward.grad_input"},
    "nn.FractionalMaxPool3d": {"fractional_max_pool3d.output", "fractional_max_pool3d_backward"},
    "nn.HuberLoss": {"huber_loss", "huber_loss_backward.out"},
    "nn.MultiMarginLoss": {"multi_margin_loss", "multi_margin_loss_backward"},
}


def run(module, arguments, device):
    module = copy.deepcopy(module).to(device)
    positional, keywords = copy_to(device, arguments)
    result = module(*positional, **keywords)
    result, gradients = with_gradients(result, [positional, keywords, list(module.parameters())])
    if type(module).__name__.startswith("MaxPool") and module.return_indices:
        result = result[0]  # the chip's indices have a layout of their own
    return tensors([result, gradients, list(module.buffers())])


def is_random(module):
    rates = [getattr(part, name, 0) for part in module.modules() for name in ("p", "dropout")]
    drops = any(isinstance(part, torch.nn.modules.dropout._DropoutNd) for part in module.modules())
    return drops and any(isinstance(rate, float) and rate for rate in rates)


def test_modules_match_the_cpu(capsys):
    from torch.testing._internal.common_modules import module_db

    settings.load_profile("quick")  # that import loads torch's own
    failures, fallbacks = {}, {}
    for info in module_db:
        samples = info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=True, training=True)
        for sample in samples[:: -(-len(samples) // SAMPLES)]:
            module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).float()
            arguments = sample.forward_input.args, sample.forward_input.kwargs
            if info.is_lazy:
                module(*arguments[0], **arguments[1])  # so that both devices start from the same weights
            try:
                if found := against_cpu(partial(run, module, arguments), values=not is_random(module)):
                    fallbacks.setdefault(info.name, set()).update(found)
            except Exception as error:
                failures[info.name] = f"{type(error).__name__}: {str(error)[:300]}"
    if not npu_emu.current_soc().legacy_kernels:
        assert "lstm_cell do not have aclnn implementation" in failures.pop("nn.LSTMCell")
        assert "npu_lstm" in failures.pop("nn.LSTM")
    if "plain_2d" in npu_emu.current_soc().conditions("aten::convolution"):
        for name in ("Conv3d", "ConvTranspose3d", "LazyConv3d", "LazyConvTranspose3d"):
            assert "aclnnConvolution" in failures.pop(f"nn.{name}")
    if npu_emu.current_soc().name == "ascend310b":
        assert "no such kernel" in failures.pop("nn.AdaptiveMaxPool3d")
    with capsys.disabled():
        print(f"\nModuleInfo: {len(module_db)} modules, {len(failures)} failed")
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())
    assert fallbacks == FALLBACKS, str(fallbacks)
