"""Autocast and loss scaling."""

import copy

import pytest
import torch
import torch.nn.functional as F

import npu_emu
from npu_emu.soc import tables
from support import kinds

HALVES = [torch.float16, torch.bfloat16]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).npu()


@pytest.mark.parametrize("low", HALVES)
def test_each_policy_gives_its_dtype(low):
    full, half = randn(4, 4), randn(4, 4, dtype=low)
    with torch.autocast("npu", dtype=low):
        assert F.linear(full, full).dtype == (full @ full).dtype == low
        assert F.conv2d(full[None, None], full[None, None]).dtype == low
        assert F.scaled_dot_product_attention(*[full[None, None]] * 3).dtype == low
        assert F.layer_norm(half, [4]).dtype == half.exp().dtype == torch.float32
        assert half.softmax(-1).dtype == half.sum().dtype == torch.float32
        assert half.softmax(-1, dtype=low).dtype == low
        assert torch.addcmul(half, half, half).dtype == low
        assert torch.addcmul(half, full, half).dtype == torch.float32
        assert half.relu().dtype == low


def test_autocast_leaves_other_tensors_alone():
    with torch.npu.amp.autocast():
        assert torch.npu.is_autocast_enabled()
        assert torch.npu.get_autocast_dtype() == torch.float16
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        assert torch.ones(2, dtype=torch.int32).npu().sum().dtype == torch.int64
        with torch.npu.amp.autocast(enabled=False):
            assert (randn(2, 2) @ randn(2, 2)).dtype == torch.float32
    assert not torch.npu.is_autocast_enabled()


def test_values_and_gradients_match_casts_made_by_hand():
    weight, data = torch.randn(8, 8, requires_grad=True), torch.randn(3, 8)
    expected = F.linear(data.bfloat16(), weight.bfloat16()).float().logsumexp((0, 1))
    expected.backward()
    on_npu = weight.detach().npu().requires_grad_()
    with torch.autocast("npu", dtype=torch.bfloat16):
        got = F.linear(data.npu(), on_npu).logsumexp((0, 1))
    got.backward()
    torch.testing.assert_close(got.cpu(), expected)
    torch.testing.assert_close(on_npu.grad.cpu(), weight.grad, atol=1e-2, rtol=1e-2)


def test_binary_cross_entropy_is_banned_only_under_autocast():
    probabilities = torch.rand(4).npu()
    with npu_emu.record() as found, torch.autocast("npu"), pytest.raises(RuntimeError, match="unsafe to autocast"):
        F.binary_cross_entropy(probabilities, probabilities)
    assert kinds(found) == ["error"]
    assert F.binary_cross_entropy(probabilities, probabilities).item() > 0


def test_the_table_names_real_operators():
    for row in tables.rows(npu_emu.current_soc().autocast_table):
        name, _, overload = row["op"].partition(".")
        assert (overload or "default") in getattr(torch.ops.aten, name).overloads(), row["op"]


def profile_with_table(folder, rows):
    (folder / "autocast.tsv").write_text(f"op\tpolicy\n{rows}\n")
    (folder / "chip.yaml").write_text("extends: ascend910b\nautocast_table: autocast.tsv\n")
    return folder / "chip.yaml"


def test_a_profile_brings_its_own_lists(tmp_path):
    full = torch.rand(2, 2).npu()
    with npu_emu.use(profile_with_table(tmp_path, "relu\tlower")), torch.autocast("npu"):
        assert (full.relu().dtype, (full @ full).dtype) == (torch.float16, torch.float32)
        F.binary_cross_entropy(full, full)
    with torch.autocast("npu"):
        assert (full.relu().dtype, (full @ full).dtype) == (torch.float32, torch.float16)


def test_a_misspelt_policy_is_named(tmp_path):
    torch.npu.init()
    with pytest.raises(npu_emu.ProfileError, match="Did you mean 'lower'"):  # noqa: SIM117
        with npu_emu.use(profile_with_table(tmp_path, "relu\tlowr")):
            pass


def test_custom_functions_follow_their_decorators():
    seen = []
    with pytest.warns(FutureWarning):

        class Square(torch.autograd.Function):
            @staticmethod
            @torch.npu.amp.custom_fwd(cast_inputs=torch.float32)
            def forward(context, tensor):
                seen.append((tensor.dtype, torch.npu.is_autocast_enabled()))
                return tensor @ tensor

            @staticmethod
            @torch.npu.amp.custom_bwd
            def backward(context, gradient):
                seen.append((gradient.dtype, torch.npu.is_autocast_enabled()))
                return gradient

    with torch.autocast("npu"):
        Square.apply(randn(2, 2, dtype=torch.float16).requires_grad_()).sum().backward()
    assert seen == [(torch.float32, False)] * 2


def one_step(scaler, weight, optimizer, size=1.0):
    """The gradient is `size`, and passes through float16 while scaled."""
    optimizer.zero_grad()
    loss = (weight.half() * size).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def parameter(**options):
    weight = torch.zeros(2, device="npu", requires_grad=True)
    return weight, torch.optim.SGD([weight], lr=1.0, **options)


SCALERS = [torch.npu.amp.GradScaler, lambda **options: torch.amp.GradScaler("npu", **options)]


@pytest.mark.per_chip
@pytest.mark.parametrize("make", SCALERS, ids=["torch.npu.amp", "torch.amp"])
def test_an_overflow_skips_the_step_and_the_scale_recovers(make):
    scaler, (weight, optimizer) = make(init_scale=1024.0, growth_interval=2), parameter()
    history = []
    for size in (1.0, 100.0, 1.0, 1.0):
        one_step(scaler, weight, optimizer, size)
        history.append((weight[0].item(), scaler.get_scale()))
    assert history == [(-1, 1024), (-1, 512), (-2, 512), (-3, 1024)]


def test_a_saturating_chip_skips_on_its_flag(capsys):
    with npu_emu.use("ascend310b"):
        scaler, (weight, optimizer) = torch.npu.amp.GradScaler(init_scale=1024.0), parameter()
        one_step(scaler, weight, optimizer, size=100.0)
        assert weight.grad.cpu().isfinite().all()
        assert weight.tolist() == [0, 0]
    assert capsys.readouterr().out == "Gradient overflow. Skipping step\nLoss scaler reducing loss scale to 512.0\n"


def test_a_static_scale_neither_moves_nor_skips():
    scaler = torch.npu.amp.GradScaler(init_scale=1024.0, growth_interval=1, dynamic=False)
    weight, optimizer = parameter()
    one_step(scaler, weight, optimizer)
    assert weight.tolist() == [-1, -1]
    one_step(scaler, weight, optimizer, size=100.0)
    assert weight[0].item() < -60
    assert scaler.get_scale() == 1024


def test_the_scalers_state_round_trips():
    scaler = torch.npu.amp.GradScaler(init_scale=8.0, dynamic=False)
    one_step(scaler, *parameter())
    scaler.update(32.0)
    restored = torch.npu.amp.GradScaler()
    restored.load_state_dict(scaler.state_dict())
    assert restored.state_dict() == copy.deepcopy(scaler).state_dict()
    assert (restored.get_scale(), restored.state_dict()["dynamic"]) == (32, False)


def test_the_scaler_refuses_what_upstreams_does():
    with pytest.raises(ValueError, match="growth factor"):
        torch.npu.amp.GradScaler(growth_factor=1.0)
    scaler, (weight, optimizer) = torch.npu.amp.GradScaler(), parameter()
    with pytest.raises(ValueError, match="outputs should be npu"):
        scaler.scale(torch.ones(1))
    scaler.scale(weight.sum()).backward()
    with pytest.raises(TypeError, match="new_scale should be a float"):
        scaler.update(2)
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    with npu_emu.record() as found, pytest.raises(TypeError, match="grad_scaler"):
        scaler.step(torch.optim.AdamW([weight], fused=True))
    assert "fused=False" in found[0].advice
