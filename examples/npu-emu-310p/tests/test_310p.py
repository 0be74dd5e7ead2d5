"""pyproject.toml has each of these run on 310P and on 910B. They need the package to be installed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import npu_emu_310p  # noqa: F401  It defines `torch.ops.ascend310p`.
import pytest
import torch

import npu_emu.testing
from npu_emu.api import Profile

once = pytest.mark.only_soc("310p")


@once
def test_it_conforms() -> None:
    answers = npu_emu.testing.check_plugin("ascend310p", socs=["310p", "910b"])
    assert answers["npu_soc_profiles"] == 1


def test_float32_products_go_through_float16_on_this_chip_alone(soc: Profile) -> None:
    x, one = torch.full((1, 1), 2049.0), torch.ones(1, 1)  # the first whole number that float16 cannot hold
    expected = 2048 if soc.name == "ascend310p" else 2049
    assert torch.mm(x.npu(), one.npu()).item() == expected
    assert torch.nn.functional.linear(x.npu(), one.npu()).item() == expected


@once
def test_float32_cannot_be_kept() -> None:
    with npu_emu.use("310p"):  # so that the option ends with the test
        torch.npu.set_option({"ACL_PRECISION_MODE": "must_keep_origin_dtype"})
        x = torch.ones(2, 2).npu()
        assert (x.half() @ x.half()).sum() == 8
        with pytest.raises(RuntimeError, match="cannot multiply in float32"):
            x @ x


@pytest.mark.xfail_soc(reports_bf16=False, raises=RuntimeError, strict=True)
def test_a_cast_from_bfloat16() -> None:
    assert torch.ones(2, dtype=torch.bfloat16).npu().half().sum() == 2


def test_the_operator_gives_its_formula_in_every_mode() -> None:
    op, x = torch.ops.ascend310p.fatrelu_mul.default, torch.tensor([[0.25, 1.5, 2.0, -0.5]]).npu()
    assert op(x, 1.0).tolist() == [[0, -0.75]]
    outcomes = npu_emu.testing.check_operator(op, x, 1.0)
    assert {mode for mode in outcomes if outcomes[mode] != "agrees"} == {"double backward", "forward mode", "jvp"}


def test_the_operator_refuses_an_odd_row() -> None:
    with npu_emu.record() as findings, pytest.raises(RuntimeError, match="Last dim size should be even"):
        torch.ops.ascend310p.fatrelu_mul(torch.ones(2, 3).npu(), 0.0)
    assert [each.condition for each in findings if each.kind == "error"] == ["input.even"]


def output(*command: str | Path, status: int = 0, **variables: str) -> str:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


@once
def test_the_variable_takes_a_variant() -> None:
    code = "import torch, torch_npu; print(torch.npu.get_device_name(), torch_npu.npu.get_soc_version())"
    assert output(sys.executable, "-c", code, NPU_SOC="Ascend310P1").split() == ["Ascend310P1", "200"]


@once
def test_the_command_line_knows_it(tmp_path: Path) -> None:
    program = shutil.which("npu-emu", path=Path(sys.executable).parent) or "npu-emu"
    assert "Ascend310P3" in output(program, "socs", COLUMNS="200")
    assert "npu-emu-310p 0.2.0" in output(program, "plugins", COLUMNS="200")

    script = tmp_path / "infer.py"
    script.write_text("import torch\nx = torch.ones(2, 2).npu()\nx @ x\nx.bfloat16()")
    report = output(program, "check", "--soc", "310p", "--json", "-", "--", sys.executable, script, status=1)
    found = json.loads(report)["socs"]["ascend310p"]["findings"]
    assert {(each["kind"], each["line"]) for each in found} == {("numerics", 3), ("error", 4)}
