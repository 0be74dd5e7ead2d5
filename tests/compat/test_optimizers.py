"""The fused optimisers of `torch_npu.optim`, against torch's own on the CPU."""

import copy

import pytest
import torch
from torch_npu import optim

import npu_emu
from support import kinds


def weight(dtype=torch.float32):
    return torch.ones(3, dtype=dtype, device="npu", requires_grad=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {}),
    ],
)
def test_training_with_clipping_and_a_restart(name, options):
    def train(model, make, clip):
        x = torch.linspace(-1, 1, 12).view(3, 4).to(model.weight.device)
        saved = None
        for _ in range(2):
            optimizer = make([{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3}], lr=0.1, **options)
            if saved:
                optimizer.load_state_dict(saved)
            for _ in range(3):
                optimizer.zero_grad()
                model(x).square().sum().backward()
                clip(optimizer)
                optimizer.step()
            saved = optimizer.state_dict()
        return model.state_dict()

    host = torch.nn.Linear(4, 2)
    with npu_emu.record() as found:
        got = train(copy.deepcopy(host).npu(), getattr(optim, f"NpuFused{name}"), lambda o: o.clip_grad_norm_fused_(1))
    expected = train(host, getattr(torch.optim, name), lambda _: torch.nn.utils.clip_grad_norm_(host.parameters(), 1))
    torch.testing.assert_close(got, expected, check_device=False)
    assert found == []


def test_a_gradient_that_was_set_to_none_is_lost_to_the_optimiser():
    optimizer = optim.NpuFusedSGD([w := weight()], lr=1)
    with npu_emu.record() as found:
        for factor in (2, 100):
            w.grad = None
            (w * factor).sum().backward()
            optimizer.step()
    assert (w.tolist(), kinds(found)) == ([-3] * 3, ["numerics"])


def test_the_buffers_are_the_tensors():
    params = [weight(), weight(torch.float16), weight()]
    sum(each.sum() for each in params).backward()
    optimizer = optim.NpuFusedSGD(params, lr=1)
    optimizer.zero_grad()
    optimizer.get_combined_grads()[0].fill_(4)
    optimizer.step()
    assert [each.tolist() for each in optimizer.get_combined_params()] == [[-3] * 6, [1] * 3]


def test_refusals():
    optimizer = optim.NpuFusedAdamW([w := weight(torch.bfloat16)])
    w.sum().backward()
    with pytest.raises(TypeError, match="either float32 or float16, but received torch.bfloat16"):
        optimizer.step()
    with pytest.raises(ValueError, match="set_to_none is not supported"):
        optimizer.zero_grad(set_to_none=True)
    with pytest.raises(ValueError, match="Invalid beta parameter at index 1"):
        optim.NpuFusedAdam([w], betas=(0.9, 1))
