"""transformers' Trainer with peft, unpatched."""

import runpy
from pathlib import Path

import pytest
import torch

import npu_emu

pytestmark = pytest.mark.clients
EXAMPLE = Path(__file__).parents[2] / "examples" / "lora.py"


@pytest.mark.parametrize("chip", ["ascend910b", "ascend950"])
def test_lora_in_bf16_learns_as_on_the_cpu(chip, tmp_path):
    from accelerate.state import AcceleratorState

    train = runpy.run_path(str(EXAMPLE))["train"]

    def run(folder, **options):
        AcceleratorState._reset_state(reset_partial_state=True)
        trainer = train(tmp_path / folder, **options)
        return trainer, torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

    with npu_emu.use(chip), npu_emu.record() as found:
        trainer, losses = run("npu", bf16=True)
        _, exact = run("cpu", use_cpu=True)
    assert next(trainer.model.parameters()).device.type == "npu"
    torch.testing.assert_close(losses, exact, rtol=0.03, atol=0)
    assert not torch.equal(losses, exact)
    assert losses[-1] < losses[0]
    assert [str(each) for each in found if each.kind in ("error", "gap", "race", "fallback")] == []
    assert {"adapter_model.safetensors", "rng_state.pth"} <= {each.name for each in (tmp_path / "npu").glob("*/*")}
