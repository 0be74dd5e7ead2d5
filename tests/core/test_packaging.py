import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    def run(*command, **variables):
        environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "NPU_SOC")}
        done = subprocess.run(command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,) = (tmp_path / "dist").glob("*-py3-none-any.whl")
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel)
    # torch is borrowed from this environment. A path added so does not run that folder's .pth files.
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    code = "import torch_npu, torch, npu_emu; print(npu_emu.current_soc().file, (torch.ones(2).npu() * 2).sum().item())"
    file, total = run(python, "-c", code, NPU_SOC="950").split()
    assert (Path(file), total) == (packages / "npu_emu/socs/ascend950.yaml", "4.0")
    assert "ascend310b" in run(tmp_path / "env/bin/npu-emu", "socs")
