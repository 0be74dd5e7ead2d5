import os
import re
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import npu_emu


@pytest.fixture
def suite(tmp_path, monkeypatch, capfd):
    """Writes files into an empty project and runs pytest there: in this process, unless `fresh` or `prefix`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    (tmp_path / ".git").mkdir()
    (tmp_path / "pytest.ini").write_text("[pytest]\n")

    def run(*flags, files=(), status=0, fresh=False, prefix=(), soc=None):
        for name, text in dict(files).items():
            (tmp_path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        flags = ["-rA", "--strict-markers", *flags]
        capfd.readouterr()
        if fresh or prefix:
            variables = {name: value for name, value in os.environ.items() if name != "NPU_SOC"}
            command = [*prefix, sys.executable, "-m", "pytest", *flags]
            got = subprocess.run(command, env=variables | ({"NPU_SOC": soc} if soc else {}), timeout=600).returncode
        else:
            modules, path = set(sys.modules), list(sys.path)
            with npu_emu.use(soc or "910b"), monkeypatch.context() as patch:
                if not soc:
                    patch.delenv("NPU_SOC")
                # Looking for plugins and collecting garbage would take most of the time.
                patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
                got = pytest.main(["-pnpu_emu", "-pno:unraisableexception", *flags])
            sys.path[:] = path
            for name in set(sys.modules) - modules:
                if str(vars(sys.modules[name]).get("__file__")).startswith(str(tmp_path)):
                    del sys.modules[name]
        text = "".join(capfd.readouterr())
        assert got == status, text
        lines = re.findall(r"^(PASSED|FAILED|XFAIL|XPASS|ERROR) \S+?::(\S+)", text, re.M)
        summary = text.partition("npu-emu findings")[2]
        return SimpleNamespace(text=text, outcomes={name: word for word, name in lines}, summary=summary)

    return run
