"""Each way of installing gives a new environment that runs the main job, away from the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]

JOB = """
import sys, torch, torch_npu, npu_emu
import torch.distributed as dist
from npu_emu.compiler import explain

assert npu_emu.__file__.startswith(sys.prefix) and str(npu_emu.current_soc().file).startswith(sys.prefix)
x = torch.full((4, 64), 3.0, device="npu")
normed = torch_npu.npu_rms_norm(x, torch.ones(64, device="npu"))[0]
with explain() as report:
    y = torch.compile(lambda x: (x * 2 + 1).sum(-1))(normed)
dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(y)
dist.destroy_process_group()
assert report.kernels and y.round().tolist() == [192] * 4
torch.fmax(x, x)
"""

UNTOUCHED = """
import importlib.util, sys

def test_nothing_changes():
    assert "torch" not in sys.modules
    import torch
    assert not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu") is None
    ours = {name for name in sys.modules if name.startswith("npu_emu")}
    assert ours == {"npu_emu", "npu_emu.testing", "npu_emu.testing._pytest"}
"""


def borrow(requirements, packages, seen):
    """Link these distributions of this environment, and what they need, into another. torch is too large to copy."""
    for requirement, extras in ((Requirement(text), extras) for text, extras in requirements):
        wanted = not requirement.marker or any(requirement.marker.evaluate({"extra": each}) for each in {"", *extras})
        if not wanted or str(requirement) in seen:
            continue
        seen.add(str(requirement))
        distribution = metadata.distribution(requirement.name)
        for top in {line.split(",")[0].split("/")[0] for line in distribution.read_text("RECORD").splitlines()}:
            if top not in ("..", "__pycache__") and not (packages / top).is_symlink():
                (packages / top).symlink_to(distribution.locate_file(top))
        borrow([(text, requirement.extras) for text in distribution.requires or ()], packages, seen)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The wheel is built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True, cwd=folder)
    return folder


# pip fetches the build backend for all but a wheel.
@pytest.mark.parametrize("form", ["wheel", *(pytest.param(form, marks=pytest.mark.sweep) for form in ("sdist", "git"))])
def test_a_new_environment_runs_the_main_job(form, built, tmp_path):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "NPU_SOC")}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    if form == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    (wheel,), (sdist,) = built.glob("*-py3-none-any.whl"), built.glob("*.tar.gz")
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    declared = next(iter(metadata.distributions(path=[str(wheel)]))).requires
    borrow([(text, ()) for text in declared], packages, set())
    source = {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}[form]
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source)

    (tmp_path / "job.py").write_text(JOB)
    run(python.with_name("npu-emu"), "check", "--soc", "910b", "--json", "report.json", "--html", "report.html",
        "--", python, "job.py")  # fmt: skip
    findings = json.loads((tmp_path / "report.json").read_text())["socs"]["ascend910b"]["findings"]
    assert [each["code"] for each in findings if each["kind"] == "fallback"] == ["torch.fmax(x, x)"]
    assert "torch.fmax(x, x)" in (tmp_path / "report.html").read_text()

    borrow([("pytest", ())], packages, set())
    (tmp_path / "test_untouched.py").write_text(UNTOUCHED)
    run(python, "-m", "pytest", "-q", "test_untouched.py")
