"""The build cache, with a stand-in compiler so that each case takes milliseconds."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from npu_emu import BuildError
from npu_emu.native import build


@pytest.fixture
def links(tmp_path, monkeypatch):
    """Sets the stand-in up, and returns a function that counts the libraries it has linked."""
    log = tmp_path / "log"
    log.touch()
    (tmp_path / "cxx.py").write_text(
        "import sys\nsys.stdin.read() if '-' in sys.argv else None\nopen(sys.argv[-1], 'w').write('machine code')\n"
        f"open({str(log)!r}, 'a').write('x' * ('-shared' in sys.argv))"
    )
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("CXX", f"{sys.executable} -S {tmp_path / 'cxx.py'}")
    monkeypatch.setenv("NPU_EMU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return lambda: len(log.read_text())


def test_concurrent_starts_build_once_and_say_so(links, capsys):
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: build.library_path(), range(8)))
    assert (len(paths), links(), capsys.readouterr().err.count("building")) == (1, 1, 1)


def test_a_truncated_library_or_another_torch_is_rebuilt(links, monkeypatch):
    build.library_path().write_text("mach")
    first = build.library_path()
    assert (first.read_text(), links()) == ("machine code", 2)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert build.library_path() != first


def test_a_folder_that_others_can_write_is_not_loaded_from(links, tmp_path):
    build.library_path().parent.chmod(0o777)
    assert build.library_path().is_relative_to(tmp_path / "tmp")


def test_no_compiler_says_what_to_install(links, monkeypatch):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BuildError, match=r"apt-get install g\+\+"):
        build.library_path()


def test_a_failed_build_shows_the_compilers_words_and_leaves_nothing(links, tmp_path):
    (tmp_path / "cxx.py").write_text("raise SystemExit('error: no C++20 here')")
    with pytest.raises(BuildError, match="no C..20 here"):
        build.library_path()
    assert [path for path in (tmp_path / "cache").iterdir() if path.suffix != ".lock"] == []
