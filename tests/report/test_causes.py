"""One entry for a cause, doubts by weight, the chips' rounding, and crashes that no finding explains."""

import builtins
import json
import re
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from npu_emu import Finding
from npu_emu.estimates import Estimate, RunEstimate
from npu_emu.report import crashes, machine, page, terminal
from npu_emu.report.model import KINDS, Crash, Report, Run

LIBRARY = "/env/site-packages/tuner/layer.py"
REFUSED = Finding(
    kind="error", op="aten::bmm", message="no", advice="Use reals.", file="/a.py", library_file=LIBRARY, library_line=9
)
GELU = Finding(kind="numerics", op="aten::gelu", message="tanh", weight="quiet", condition="tanh_gelu", file="/a.py")


def run_with(*found, soc="a", **keywords):
    run = Run(soc, peak=1, **keywords)
    for each in found:
        run.add(each)
    return run


def text_of(*runs):
    return terminal.render(Report(runs)).plain


def test_a_librarys_line_has_one_entry_for_all_callers_and_its_gradient():
    gradient = replace(REFUSED, op="aten::mm", line=50, library_file="", forward_file=LIBRARY, forward_line=9)
    report = Report([run_with(gradient, *(replace(REFUSED, line=line) for line in range(1, 8)))])
    text = terminal.render(report).plain
    assert re.findall("^error +(.*)", text, re.MULTILINE) == ["tuner/layer.py:9  aten::bmm"] and "1 error\n" in text
    assert re.search(r"callers +/a.py:1\n +/a.py:2\n.*\n.*\n +and 4 more", text) and "gradient, as aten::mm" in text
    assert "The line is in tuner." in text and "For its maintainers: Use reals." in text
    (annotation,) = machine.as_annotations(report)
    assert annotation.startswith("::error file=/a.py,line=1,") and "library: tuner/layer.py:9" in annotation
    found = json.loads(machine.as_json(report))["socs"]["a"]["findings"]
    assert [(each["line"], each["entry"]) for each in found] == [(line, 0) for line in (*range(1, 8), 50)]


def test_the_advised_ignore_rule_works(check):
    code = f"""
        from pretend import *
        report("error", "aten::bmm.out", "no", place=("a.py", 1), library=({LIBRARY!r}, 9))
        gradient = findings.Finding(kind="error", op="aten::mm", message="no", forward_file={LIBRARY!r}, forward_line=9)
        writer.finding(gradient)
    """
    (rule,) = re.findall("`({.*})`", check(code=code, status=1).out)
    Path("pyproject.toml").write_text(f"[tool.npu-emu]\nignore = [{rule}]")
    assert len(check().first["suppressed"]) == 2


def test_a_reported_failure_shows_and_undocumented_operators_take_a_line_for_each_chip():
    doubt = Finding(kind="unverified", op="", message="no document", weight="quiet", file="/a.py")
    many = [replace(doubt, op=f"aten::op{number}", line=number) for number in range(50)]
    reported = [replace(doubt, op="aten::topk", message="It failed.", weight="reported", line=line) for line in (3, 4)]
    text = text_of(run_with(*many, *reported), run_with(*many[:2], soc="b"))
    assert "1 reported failure, 50 undocumented" in text and text.count("It failed.") == 1 and "/a.py:4" in text
    assert re.findall("^undocumented (.): no document covers ([0-9]+)", text, re.MULTILINE) == [("a", "50"), ("b", "2")]


def test_each_doubt_on_a_line_is_shown_for_its_own_chips():
    doubt = Finding(kind="unverified", op="aten::topk", message="k is large", file="/a.py")
    reworded, other = replace(doubt, message="k is huge"), replace(doubt, message="x is empty")
    text = text_of(run_with(doubt, reworded), run_with(other, soc="b"))
    assert re.findall(r"\(only (.)\)\n +(.*)", text) == [("a", "k is large"), ("b", "x is empty")]


def test_the_rules_that_differ_between_chips_are_named_and_fail_nothing():
    hf32 = replace(GELU, op="aten::convolution", condition="hf32")
    report = Report([run_with(hf32, GELU), run_with(hf32, soc="b"), run_with(soc="c", exit_code=1)], KINDS)
    text = terminal.render(report).plain
    assert "can differ: tanh_gelu." in text and "can differ: tanh_gelu." in page.as_html(report)
    assert text.index("tanh_gelu  (only a)") < text.index("hf32  (only a, b)")
    assert [report.verdict(run) for run in report.runs] == ["pass", "pass", "fail"]


def test_chips_round_alike_only_if_each_ran_to_the_end_with_the_same_rules():
    assert "The chips round alike" in text_of(run_with(GELU), run_with(GELU, soc="b"))
    for cut_short in ({"exit_code": 1}, {"incomplete": ["records were lost."]}):
        assert "is not known: work may be missing on b." in text_of(run_with(GELU), run_with(soc="b", **cut_short))
    text = text_of(run_with(GELU), run_with(replace(GELU, message="coarser"), soc="b"))
    assert "can differ: tanh_gelu." in text and re.search(r"\(only b\)\n +coarser", text)


def test_a_quiet_finding_of_another_kind_is_shown():
    report = Report([run_with(replace(GELU, kind="fallback", message="on the host"))])
    assert "on the host" in terminal.render(report).plain and "on the host" in page.as_html(report)


def test_the_page_names_a_plugin_that_failed_to_price_a_launch():
    run = run_with(time=RunEstimate(Estimate(failures=["aten::mm: the plugin failed"])))
    assert "aten::mm: the plugin failed" in page.as_html(Report([run]))


def test_junit_has_the_chips_that_were_not_run():
    report = Report([run_with(exit_code=1)])
    report.not_run = ["b"]
    suites = ElementTree.fromstring(machine.as_junit(report))
    assert [(each.get("name"), each.get("skipped")) for each in suites] == [("a", "0"), ("b", "1")]


def with_inside(error, **attributes):
    for name, value in attributes.items():
        setattr(error, name, value)
    return error


OF_DEVICE = ValueError("Unsupported backend npu")
HIDING = [with_inside(KeyError("step"), __cause__=OF_DEVICE)]
if sys.version_info >= (3, 11):
    HIDING += [
        with_inside(ValueError("Unsupported backend npu"), __notes__=["in step 3"]),
        builtins.ExceptionGroup("steps", [OF_DEVICE]),
    ]


@pytest.mark.parametrize("error", HIDING, ids=lambda error: type(error).__name__)
def test_a_crash_is_judged_with_its_notes_its_cause_and_its_group(error, monkeypatch):
    monkeypatch.setattr(sys, "last_value", error, raising=False)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    run = run_with(exit_code=1, output="".join(traceback.format_exception(error)), crashes=[crashes.of_this_process()])
    assert "is likely the chip's doing" in crashes.explanation(run, [run])


@pytest.mark.parametrize(
    ("file", "verdict"), [("train_npu.py", "is probably not"), ("/env/site-packages/tuner/npu.py", "is likely")]
)
def test_the_names_of_a_ports_own_files_do_not_blame_the_chip(file, verdict, tmp_path, monkeypatch):
    (folder := tmp_path / "npu-port").mkdir()
    monkeypatch.chdir(folder)
    message = f"FileNotFoundError: {Path.cwd() / 'data.csv'}"
    crash = Crash(0, "FileNotFoundError", message, str(folder / file), 3, from_device=False)
    run = run_with(exit_code=1, output=message, crashes=[crash])
    assert f"{verdict} the chip's doing" in crashes.explanation(run, [run])


@pytest.mark.parametrize(
    ("message", "found", "verdict"),
    [
        ("KeyError: 'input_ids'", [GELU], "is probably not"),
        ("AssertionError: loss 2.1 > 2", [], "may be"),
        ("KeyError: 'input_ids'", [replace(GELU, weight="usual")], "may be"),
        ("ValueError: Unsupported backend npu", [], "is likely"),
        ("KeyError: 'input_ids'", [REFUSED], None),
    ],
)
def test_whose_doing_a_crash_is(message, found, verdict):
    crash = Crash(0, message.partition(":")[0], message, "/a.py", 3, from_device=False)
    run = run_with(*found, exit_code=1, output=message, crashes=[crash])
    said = crashes.explanation(run, [run])
    assert f"{verdict} the chip's doing" in said if verdict else said is None
    assert not verdict or "succeeds on b" in crashes.explanation(run, [run, Run("b")])


def test_a_crash_that_is_not_the_chips_doing_is_not_repeated(check):
    result = check(code="import torch\nx = torch.ones(2, device='npu')\n{}['labels']", soc="910b,310b,950", status=1)
    assert result.json["not_run"] == ["ascend310b", "ascend950"] and "--every-chip" in result.out
    assert "the KeyError at train.py:3. It is probably not the chip's doing" in result.out


TESTS = """
import pytest, torch

def slow(x):
    return torch.fmax(x, x)

@pytest.mark.parametrize("case", range(3))
def test_a(case):
    slow(torch.ones(2, device="npu"))

def test_b():
    x = slow(torch.ones(2, device="npu"))
    with pytest.raises(RuntimeError):
        x + x.cpu()
    try:
        x * x.cpu()
    except RuntimeError:
        pass
"""


def test_an_entry_names_its_tests_and_who_caught_its_error(check):
    Path("test_it.py").write_text(TESTS)
    text = check("--stop-on-error", command=(sys.executable, "-m", "pytest", "test_it.py"), status=1).out
    assert re.search(r"tests +test_it.py::test_a\[0\] and 2 more cases\n +test_it.py::test_b\n", text)
    assert "A test expects this error at test_it.py:14." in text and "caught this error at test_it.py:16." in text
