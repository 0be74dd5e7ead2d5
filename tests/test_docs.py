import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from npu_emu.soc.loader import Catalog

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def test_the_generated_pages_are_current():
    for page, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert page.read_text() == text, "run `make docs`"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """The blocks of a page build on each other."""
    monkeypatch.chdir(tmp_path)
    if "executorch." in "".join(blocks(page, "python")):
        pytest.importorskip("executorch")
    if "@triton.jit" in "".join(blocks(page, "python")):
        pytest.importorskip("triton.backends.ascend")
    (script := tmp_path / "example.py").write_text("\n".join(blocks(page, "python")))
    if "pytest.mark" in script.read_text():  # the markers need the pytest plugin, which is off here
        subprocess.run([sys.executable, "-m", "pytest", "--strict-markers", "--npu-soc=950", script], check=True)
    else:
        runpy.run_path(str(script))


def test_the_example_profile_loads(tmp_path):
    (tmp_path / "example.yaml").write_text(*blocks(ROOT / "docs/extending/profiles.md", "yaml"))
    assert Catalog().load(tmp_path / "example.yaml").evidence["vector_cores"].source == "our data sheet"


def links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    found = re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose)
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert [(file, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))] == []


def test_the_readme_lists_every_page():
    assert {file for file, _ in links(PAGES[0])} >= set(PAGES[1:])


def test_the_paths_that_the_manual_names_exist():
    named = re.findall(r"`((?:npu_emu|plugins|socs|tests|docs)/[\w./]*)`", "".join(page.read_text() for page in PAGES))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_every_flag_of_check_is_documented():
    surface = (ROOT / "tests/public_surface.txt").read_text()
    flags = set(re.findall(r"^npu-emu check (?!--no-)(-\S+)", surface, re.M))
    assert flags and flags <= set(re.findall(r"`(-[\w-]+)", (ROOT / "docs/checking/check.md").read_text()))


def test_every_variable_of_ours_is_documented():
    source = "".join(path.read_text() for path in (ROOT / "npu_emu").rglob("*.py"))
    manual = "".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"NPU_EMU_[A-Z_]+", source)) <= set(re.findall(r"NPU_EMU_[A-Z_]+", manual))
