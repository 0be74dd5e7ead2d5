"""The baseline, and `[tool.npu-emu]`."""

import json
import shutil
import sys
from pathlib import Path

import pytest

HEAD = "from pretend import *\n"
OLD = 'report("error", "aten::index.Tensor", "no DT_COMPLEX64")\n'
NEW = 'report("error", "aten::gather", "no DT_COMPLEX128", condition="dtype")\n'
SLOW = 'report("fallback", "aten::fmax.out", "on the CPU")\n'


def lines(result):
    return [each["line"] for each in result.first["findings"]]


@pytest.fixture
def known(check):
    check("--baseline", "known.json", "--update-baseline", code=HEAD + OLD)
    return "--baseline", "known.json"


def test_a_baseline_survives_moved_lines_and_another_checkout(check, known, project, monkeypatch):
    monkeypatch.chdir(shutil.move(project, project.with_name("elsewhere")))
    result = check(*known, code=f"{HEAD}\n\nif True:\n    {OLD}")
    assert lines(result) == [] and [each["status"] for each in result.first["suppressed"]] == ["baseline"]
    assert "1 finding in the baseline" in result.out
    Path("deeper").mkdir()
    monkeypatch.chdir("deeper")
    check("--baseline", "../known.json", command=[sys.executable, "../train.py"])


def test_only_new_findings_fail(check, known):
    assert lines(check(*known, code=HEAD + NEW + OLD, status=1)) == [2]
    assert lines(check(*known, code=HEAD + OLD + OLD, status=1)) == [3]
    assert lines(check(*known, code=HEAD + OLD, soc="950", status=1)) == [2]
    assert "no longer showed" in check(*known, code=HEAD).out


def test_a_baseline_knows_a_condition_and_a_librarys_line(check):
    place = "place=(os.path.abspath('train.py'), 2), library=(os.path.abspath('site-packages/lib.py'), line)"
    code = f"{HEAD}for why, line in eval(sys.argv[1]): report('error', 'op', 'no', condition=why, {place})"

    def new(causes, *flags, status):
        command = [sys.executable, "train.py", causes]
        run = check("--baseline", "known.json", *flags, code=code, command=command, status=status).first
        return [(each["condition"], each["library_line"]) for each in run["findings"]]

    Path("site-packages").mkdir()
    Path("site-packages/lib.py").write_text("rotate()\nlook_up()\nrotate()\n")
    new([("mask", 1), ("", 2)], "--update-baseline", status=0)
    others = [("pse", 1), ("mask", 2), ("mask", 3)]
    assert new([("mask", 1), ("", 2), *others], status=1) == others
    Path("site-packages/lib.py").write_text("\n\nlook_up()\n    rotate()\n")
    new([("mask", 4), ("", 3)], status=0)


def test_a_baseline_knows_a_gradient_by_its_forward_line(check):
    Path("model.py").write_text("x = first(x)\nx = second(x)\n")
    code = """
        from pretend import *
        for line in {}:
            forward = dict(forward_file=os.path.abspath("model.py"), forward_line=line)
            writer.finding(findings.Finding(kind="error", op="aten::mm", message="no", file=__file__, **forward))
    """
    check("--baseline", "known.json", "--update-baseline", code=code.format([1]))
    result = check("--baseline", "known.json", code=code.format([1, 2]), status=1).first
    assert [[each["forward_line"] for each in result[key]] for key in ("suppressed", "findings")] == [[1], [2]]


def test_an_entry_without_a_condition_matches_any_and_the_report_says_so(check, known):
    Path("known.json").write_text(Path("known.json").read_text().replace('"condition": "",', ""))
    head = f"{HEAD}import functools; report = functools.partial(report, condition='dtype')\n"
    assert "names no condition" in check(*known, code=head + OLD).out
    check(*known, "--update-baseline")
    assert not check(*known).json["notes"]


def test_an_ignored_refusal_is_raised_where_the_program_is_ready_for_it(check):
    Path("pyproject.toml").write_text("[[tool.npu-emu.ignore]]\nop = 'index'\nsoc = '910b'")
    code = """
    import pytest, torch
    table, positions = torch.ones(4, dtype=torch.complex64).npu(), torch.tensor([0, 2]).npu()
    def pick():
        return table[positions]
    pick()
    try:
        pick()
    except KeyError:
        pass
    with pytest.raises(RuntimeError, match="DT_COMPLEX64"):
        pick()
    try:
        pick()
    except RuntimeError:
        try:
            table.gather(0, positions)
        except RuntimeError:
            pass
    """
    result = check("--fail-on", "none", code=code)
    assert lines(result) == [16] and "would catch the refusal at train.py:16" in result.out


def test_an_update_keeps_what_a_run_could_not_see(check, known):
    def content():
        return [(each["op"], each["socs"]) for each in json.loads(Path("known.json").read_text())["findings"]]

    check(*known, "--update-baseline", soc="950")
    assert content() == [("aten::index.Tensor", ["ascend910b", "ascend950"])]
    check(*known, "--update-baseline", code=HEAD + "exit(3)", status=1)
    assert content() == [("aten::index.Tensor", ["ascend910b", "ascend950"])]
    check(*known, "--update-baseline", code=HEAD)
    assert content() == [("aten::index.Tensor", ["ascend950"])]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_as_windows_saves_it(check, known, encoding):
    text = Path("known.json").read_text()
    Path("known.json").write_text(text, encoding, newline="\r\n")
    check(*known)


def test_a_baseline_as_people_edit_it(check, known):
    text = Path("known.json").read_text().replace("ascend910b", "A2").replace("train.py", "./train.py")
    Path("known.json").write_text(text)
    check(*known)
    check(*known, soc="Ascend910B4", status=1)


def test_an_empty_baseline_may_have_a_byte_order_mark(check):
    Path("known.json").write_text("\n", "utf-8-sig")
    check("--baseline", "known.json", code=HEAD)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"format": 1,\n<<<<<<< HEAD\n', "line 2 column 1"),
        ('{"findings": []}', "missing required field `format`"),
        ('{"format": 1, "socs": {}}', "unknown field `socs`"),
        ('{"format": 1, "findings": [{"file": "a.py"}]}', "missing required field `code` - at `$.findings[0]`"),
        ("[]", "Expected `object`"),
        pytest.param("[" * 100_000, "nested more than 100 levels", id="deep"),
        ('{"format": 1, "findings": [{}], "findings": []}', "the key 'findings' is given twice"),
    ],
)
def test_a_bad_baseline_names_the_cause(check, text, words):
    Path("known.json").write_text(text)
    err = check("--baseline", "known.json", code="", status=2).err
    assert "known.json" in err and words in err


def test_defaults_come_from_pyproject_and_flags_outrank_them(check):
    table = '[tool.npu-emu]\nsoc = [950, "A2"]\nfail-on = "Fallback, gap"\nhtml = "out/r.html"\ntransfer = true\n'
    Path("pyproject.toml").write_text(table, "utf-8-sig", newline="\r\n")
    code = HEAD + SLOW + "print(os.environ.get('TORCH_TRANSFER_TO_NPU'))"
    result = check(code=code, soc=None, status=1)
    assert list(result.json["socs"]) == ["ascend950", "ascend910b"] and result.first["last_lines"] == ["1"]
    assert Path("out/r.html").exists()
    result = check("--fail-on", "none", "--no-transfer", soc="310b")
    assert list(result.json["socs"]) == ["ascend310b"] and result.first["last_lines"] == ["None"]


@pytest.mark.parametrize(
    ("rule", "left"),
    [
        ('op = "index"', [3, 4]),
        ('op = ["torch.ops.aten.index.Tensor", "aten.gather.default", "torch.fmax"]', []),
        ('op = ["torch.*", "aten.index.out"]', [2, 3, 4]),
        ('op = ["aten::gather", "*max*"]', [2]),
        ('kind = "error", message = "dt_complex128", reason = "being fixed"', [2, 4]),
        ('file = "./train.py", soc = "a2"', []),
        ('condition = "DType"', [2, 4]),
        ('op = "gather", condition = ["rank", "mask*"]', [2, 3, 4]),
        ('file = "tests"', [2, 3, 4]),
        ('kind = "error", soc = "950"', [2, 3, 4]),
    ],
)
def test_ignore_rules(check, rule, left):
    Path("pyproject.toml").write_text(f"[tool.npu-emu]\nignore = [{{{rule}}}]")
    assert lines(check(code=HEAD + OLD + NEW + SLOW, status=int(bool(left)))) == left


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"[tool.npu-emu]\nfailon = 'error'", "unknown field `failon` - at `$.tool.npu-emu`"),
        (b"[tool.npu-emu]\nfail-on = ['eror']", "'eror' is no kind of finding"),
        (b"[tool.npu-emu]\nsoc = '910c'", "Unknown SoC"),
        (b"[tool.npu-emu]\ntimeout = -1", "> 0.0 - at `$.tool.npu-emu.timeout`"),
        (b"[tool.npu-emu]\nhtml = ''", "Expected the path of a file, not '' - at `$.tool.npu-emu.html`"),
        (b"[tool.npu-emu]\ntransfer = 'maybe'", "Expected `bool`"),
        (b"[[tool.npu-emu.ignore]]\nreason = 'x'", "A rule needs a kind"),
        (b"[[tool.npu-emu.ignore]]\nkind = 'error'\nop = []", "none may be empty - at `$.tool.npu-emu.ignore[0]`"),
        (b"[[tool.npu-emu.ignore]]\nops = 'x'", "unknown field `ops`"),
        (b"[tool.npu-emo]\n", "[tool.npu-emo] must be spelt [tool.npu-emu]"),
        (b"[tool.npu.emu]\n", "[tool.npu.emu] must be spelt [tool.npu-emu]"),
        (b"[tool.npu-emu]\n[[Tool.npu_emu.ignore]]\n", "[Tool.npu_emu] must be spelt"),
        pytest.param(b"[tool.npu-emu]\nsoc = " + b"[" * 100_000, "nested more than 100 levels", id="deep"),
        pytest.param(b"[tool.npu-emu]\n" + b"a." * 100_000 + b"a = 1", "a line holds more than 1000 dots", id="dotted"),
        pytest.param(b"[tool.npu-emu]\n" + b"#\n" * 2**20, "larger than 1 MiB", id="huge"),
        (b"[tool.npu-emu\n", "line 1"),
        ("[tool.npu-emu]".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_pyproject_names_the_cause(check, text, words):
    Path("pyproject.toml").write_bytes(text)
    err = check(code="", status=2).err
    assert "pyproject.toml" in err and words in err


@pytest.mark.parametrize(("name", "verdicts"), [("910b", ["pass", "pass"]), ("910b4", ["fail", "pass"])])
def test_a_rule_for_a_chip_covers_its_variants_but_not_the_reverse(check, name, verdicts):
    Path("pyproject.toml").write_text(f"[[tool.npu-emu.ignore]]\nsoc = '{name}'")
    result = check(code=HEAD + OLD, soc="910b,Ascend910B4", status=int("fail" in verdicts))
    assert [run["verdict"] for run in result.json["socs"].values()] == verdicts


def test_a_repeated_fail_on_adds_kinds(check):
    result = check("--fail-on", "fallback", "--fail-on", "race", code=HEAD + SLOW, status=1)
    assert result.json["fail_on"] == ["race", "fallback"]


def test_another_tools_table_with_a_like_name_is_left_alone_beside_ours(check):
    Path("pyproject.toml").write_text(
        "[tool.gpu-emu]\n[project.entry-points.npu_emu]\n[tool.npu-emu]\nfail-on = 'fallback'"
    )
    check(code=HEAD + SLOW, status=1)


def test_the_manuals_table_works(check):
    manual = (Path(__file__).parents[2] / "docs/checking/ci.md").read_text()
    Path("pyproject.toml").write_text(manual.partition("```toml")[2].partition("```")[0])
    check("--update-baseline", code=HEAD + SLOW, soc=None)
    result = check(code=HEAD + SLOW + OLD, soc=None, status=1)
    assert [run["verdict"] for run in result.json["socs"].values()] == ["pass", "fail"]
    assert Path("build/npu-emu.html").exists()
    Path("npu-emu-baseline.json").write_text(manual.partition("```json")[2].partition("```")[0])
    assert "1 finding of the baseline no longer showed" in check(code=HEAD).out
