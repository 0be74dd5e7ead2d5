"""Operators that are missing on a chip, or that run on the CPU there."""

import pytest
import torch
from torch.nn import functional

import npu_emu
from npu_emu.core import dispatcher, operators, session
from support import CHIPS, kinds


def fallbacks(function, *tensors):
    """The operators of a call that run on the CPU. Its result must be the CPU's."""
    with npu_emu.record() as found:
        result = function(*(tensor.npu() for tensor in tensors))
    assert result.device.type == "npu"
    torch.testing.assert_close(result.cpu(), function(*tensors))
    found = [finding for finding in found if finding.kind == "fallback"]
    assert all(finding.source and finding.advice and finding.file == __file__ for finding in found)
    return [finding.op.removeprefix("aten::") for finding in found]


def gradient_of(function):
    return lambda x, *rest: torch.autograd.grad(function(x := x.detach().requires_grad_(), *rest).sum(), x)[0]


def test_the_transformer_fast_path_falls_back_and_training_mode_does_not(capfd):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True)
    x = torch.randn(2, 5, 32)
    with npu_emu.use("910b"), torch.no_grad():
        assert fallbacks(lambda x: layer.to(x.device).train()(x), x) == []
        assert "CAUTION" not in capfd.readouterr().err
        for _ in range(2):
            assert fallbacks(lambda x: layer.to(x.device).eval()(x), x) == ["_transformer_encoder_layer_fwd"]
    assert capfd.readouterr().err.count("'aten::_transformer_encoder_layer_fwd' is not currently supported") == 1


def test_an_operator_for_cuda_only_warns_and_then_fails_on_the_cpu(capfd):
    with torch.library._scoped_library("quirks_demo", "DEF") as library:
        for name, key in ("twice", "CUDA"), ("thrice", "PrivateUse1"):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, lambda x: x * 3, key)
        x = torch.ones(2, device="npu")
        assert torch.ops.quirks_demo.thrice(x).tolist() == [3, 3]
        assert "CAUTION" not in capfd.readouterr().err
        with pytest.raises(NotImplementedError, match="Could not run 'quirks_demo::twice' .* the 'CPU' backend"):
            torch.ops.quirks_demo.twice(x)
    assert "CAUTION: The operator 'quirks_demo::twice'" in capfd.readouterr().err


@pytest.mark.parametrize("chip", CHIPS)
def test_lstm_cell_needs_legacy_kernels(chip):
    cell, x = torch.nn.LSTMCell(4, 3), torch.randn(2, 4)
    with npu_emu.use(chip):
        if chip != "ascend950":
            assert fallbacks(lambda x: cell.to(x.device)(x)[0], x) == []
            return
        with npu_emu.record() as found, pytest.raises(RuntimeError, match="lstm_cell do not have aclnn .*\n.*ERR00007"):
            cell.npu()(x.npu())
        assert kinds(found) == ["error"]
        assert torch.nn.LSTM(4, 3).npu()(x.npu())[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("overload", "name"),
    [("aten::slow_conv3d_forward.output", "slow_conv3d_forward_out"), ("npu::npu_max.dim", "npu_max")],
)
def test_a_missing_legacy_kernel_is_named_as_in_cpp(overload, name):
    with npu_emu.use("950"):
        assert f"operator {name} do not" in str(
            dispatcher.rule_for(session.current(), operators.describe(overload)).refusal()
        )
    with npu_emu.use("910b"):
        assert dispatcher.rule_for(session.current(), operators.describe(overload)).where != "nowhere"


@pytest.mark.parametrize("chip", CHIPS)
def test_scaled_mm_exists_on_one_chip(chip):
    a, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
    with npu_emu.use(chip):
        a, one = a.npu(), one.npu()
        if chip == "ascend950":
            assert torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.float32).cpu().unique().tolist() == [16]
        else:
            with pytest.raises(RuntimeError, match="_scaled_mm is supported only on the Ascend950 .*\n.*ERR01001"):
                torch._scaled_mm(a, a.t(), one, one, out_dtype=torch.float32)


@pytest.mark.parametrize("chip", ["910b", "950"])
@pytest.mark.parametrize(
    ("dtype", "reduce", "include_self", "usual"),
    [
        (torch.float32, "sum", True, True),
        (torch.float32, "sum", False, False),
        (torch.float32, "amax", True, False),
        (torch.int64, "sum", True, False),
        (torch.float64, "prod", True, False),
    ],
)
def test_scatter_reduce_is_silently_on_the_cpu(chip, dtype, reduce, include_self, usual, capfd):
    tensors = torch.ones(3, dtype=dtype), torch.tensor([0, 2, 2]), torch.arange(3).to(dtype)
    with npu_emu.use(chip):
        found = fallbacks(lambda x, i, y: x.scatter_reduce(0, i, y, reduce, include_self=include_self), *tensors)
    assert found == ([] if usual and chip == "910b" else ["scatter_reduce.two"])
    assert "CAUTION" not in capfd.readouterr().err


@pytest.mark.parametrize("chip", ["910b", "310b"])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (torch.logit, ["logit"]),
        (gradient_of(torch.logit), ["logit", "logit_backward"]),
        (gradient_of(lambda x: x.unfold(0, 2, 1)), ["unfold_backward"]),
    ],
)
def test_the_small_chip_warns_once_even_with_fallback_disabled(chip, function, expected, capfd, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
    expected = expected if chip == "310b" else []
    with npu_emu.use(chip):
        for _ in range(2):
            assert fallbacks(function, torch.rand(5) / 2 + 0.1) == expected
    assert capfd.readouterr().err.count("will fallback to run on the CPU") == len(expected)


def test_unfold_backward_needs_a_recent_cann(tmp_path):
    (tmp_path / "old.yaml").write_text("extends: ascend910b\ncann_version: 8.2.RC1\n")
    with npu_emu.use(tmp_path / "old.yaml"):
        assert fallbacks(gradient_of(lambda x: x.unfold(0, 2, 1)), torch.rand(5)) == ["unfold_backward"]


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_has_a_scale_limit(mode):
    def resize(width):
        return lambda x: functional.interpolate(x, (2, width), mode=mode, antialias=True)

    forward, backward = f"_upsample_{mode}2d_aa", f"_upsample_{mode}2d_aa_backward"
    with npu_emu.use("910b"):
        assert fallbacks(gradient_of(resize(2)), torch.rand(1, 1, 2, 100)) == []
        assert fallbacks(gradient_of(resize(2)), torch.rand(1, 1, 2, 101)) == [forward]
        assert fallbacks(gradient_of(resize(60)), torch.rand(1, 1, 2, 2)) == []
        assert fallbacks(gradient_of(resize(120)), torch.rand(1, 1, 2, 2)) == [backward]
    with npu_emu.use("310b"):
        x = torch.rand(1, 1, 2, 4)
        assert fallbacks(gradient_of(resize(2)), x) == [forward, backward]
        assert torch.equal(resize(2)(x.half().npu()).cpu(), resize(2)(x.half().float()).half())


@pytest.mark.parametrize("name", ["std", "var"])
def test_a_fractional_correction_is_on_the_cpu(name):
    x = torch.randn(6)
    for correction, expected in (0, []), (2.0, []), (0.5, [f"{name}.correction"]):
        assert fallbacks(lambda x, c=correction: getattr(torch, name)(x, correction=c), x) == expected


def test_masked_softmax_wants_four_dimensions(capfd):
    x, mask = torch.randn(1, 2, 3, 32), (torch.arange(32) > 5).expand(1, 2, 3, 32).contiguous()
    assert fallbacks(lambda x, mask: torch._masked_softmax(x, mask, -1, 2), x, mask) == []
    assert "CAUTION" not in capfd.readouterr().err
    assert fallbacks(lambda x, mask: torch._masked_softmax(x, mask, -1, 2), x[0], mask[0]) == ["_masked_softmax"]
    assert "aten::_masked_softmax need to be met" in capfd.readouterr().err


def test_adaptive_max_pool3d_takes_float64_to_the_cpu(capfd):
    pool, x = gradient_of(lambda x: functional.adaptive_max_pool3d(x, 2)), torch.randn(1, 1, 4, 4, 4)
    with npu_emu.use("910b"):
        assert fallbacks(pool, x) == []
        assert fallbacks(pool, x.double()) == ["adaptive_max_pool3d", "adaptive_max_pool3d_backward"]
    assert "adaptive_max_pool3d is not supported by NPU currently" in capfd.readouterr().err


def test_the_gradient_of_per_sample_weights_is_on_the_cpu():
    def bags(weights, indices, table):
        return functional.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)

    found = fallbacks(gradient_of(bags), torch.rand(2, 2), torch.tensor([[0, 1], [2, 1]]), torch.randn(3, 4))
    assert "_embedding_bag_per_sample_weights_backward" in found


def test_argsort_of_integers_warns_but_stays_on_the_chip(capfd):
    assert fallbacks(torch.argsort, torch.randn(5)) == []
    assert "AiCpu" not in capfd.readouterr().err
    assert fallbacks(torch.argsort, torch.randperm(5)) == []
    assert "kernel [ArgSort] can not support dtype int32 or int64" in capfd.readouterr().err


def test_a_profile_can_put_an_operator_back_on_the_chip(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: ascend310b\nnative_operators: [logit]\n")
    with npu_emu.use(tmp_path / "mine.yaml"):
        assert fallbacks(torch.logit, torch.rand(3)) == []


def test_some_legacy_kernels_compute_on_the_cpu():
    with npu_emu.use("910b"):
        assert fallbacks(torch.sinc, torch.rand(3)) == []
        torch.npu.set_compile_mode(jit_compile=True)
        assert fallbacks(torch.sinc, torch.rand(3)) == ["sinc"]
