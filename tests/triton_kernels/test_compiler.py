"""With Huawei's real compiler."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch

import npu_emu
from npu_emu.triton import support, toolchain
from npu_emu.triton.operations.libdevice import function_of
from support import kinds, run_python, this_line

pytestmark = pytest.mark.triton
if not support.installed():
    pytest.skip("needs triton-ascend", allow_module_level=True)

import triton  # noqa: E402
import triton.language as tl  # noqa: E402
from triton.backends.ascend.runtime.autotuner import autotune as ascend_autotune  # noqa: E402
from triton.compiler.errors import CompilationError, MLIRCompilationError  # noqa: E402
from triton.runtime.autotuner import autotune as plain_autotune  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

TOO_LARGE = 131072
tuners = pytest.mark.parametrize("autotune", [plain_autotune, ascend_autotune], ids=["plain", "ascend"])


@pytest.fixture
def add(live):
    """With nothing compiled in this process."""
    return triton.jit(live["add"].fn)


@pytest.fixture
def keep_going(monkeypatch):
    monkeypatch.setattr(npu_emu.findings, "keep_going", True)


def vectors():
    return torch.ones(100, device="npu"), torch.ones(100, device="npu"), torch.zeros(100, device="npu")


def test_an_overflow_is_the_compilers_error_and_a_finding_at_the_launch(add, line_of):
    x, y, out = vectors()
    with npu_emu.record() as found, pytest.raises(MLIRCompilationError, match="ub overflow, requires 3072000 bits"):
        add[(1,)](x, y, out, 100, BLOCK=48000)
    assert [(each.kind, each.file, each.line) for each in found] == [("error", __file__, this_line() - 1)]
    for part in f"kernels.py:{line_of('def add(')}", "BLOCK=48000", "bishengir-compile 2.":
        assert part in found[0].message
    assert not out.any()


def test_a_run_that_keeps_going_computes_and_counts_each_launch(add, keep_going):
    x, y, out = vectors()
    with npu_emu.record() as found:
        for _ in range(3):
            add[(1,)](x, y, out, 100, BLOCK=48000)
    assert [(each.kind, each.count) for each in found] == [("error", 3)]
    assert (out == 2).all()


def test_the_front_ends_refusal_names_the_statement():
    @triton.jit
    def wide(x):
        value = tl.load(x).to(tl.float64)
        tl.store(x, value * value)

    with npu_emu.record() as found, pytest.raises(CompilationError):
        wide[(1,)](vectors()[0])
    assert kinds(found) == ["error"]
    assert re.search(rf"test_compiler.py:({this_line() - 6}|{this_line() - 5})\).*float64", found[0].message)


def test_an_unknown_option_and_invalid_ir_are_refusals(add):
    @triton.jit
    def masked_by_bytes(x):
        i = tl.arange(0, 8)
        tl.store(x + i, tl.load(x + i, mask=i.to(tl.int8)))

    with npu_emu.record() as found:
        with pytest.raises(KeyError):
            add[(1,)](*vectors(), 100, BLOCK=256, waves_per_eu=2)
        with pytest.raises(RuntimeError, match="during parsing"):
            masked_by_bytes[(1,)](vectors()[0])
    assert kinds(found) == ["error", "error"]
    assert "waves_per_eu" in found[0].message


def refuse_aloud():
    os.write(2, b"kernels.py:1:1: error: the reason\n")
    raise RuntimeError("PassManager::run failed")


@pytest.mark.parametrize("stage", ["make_ttir", "ttir_to_linalg"])
@pytest.mark.parametrize(
    ("fate", "kind", "words"),
    [
        (os.abort, "unverified", "crashed"),
        (lambda: sum(range(1 << 62)), "unverified", "ran past"),
        (refuse_aloud, "error", "the reason"),
        (lambda: [][0], "error", "out of range"),
    ],
)
@pytest.mark.usefixtures("keep_going")
def test_the_program_outlives_a_pass_that_runs_inside_it(add, stage, fate, kind, words, tmp_path, monkeypatch):
    monkeypatch.setattr(f"triton.backends.ascend.compiler.{stage}", lambda *arguments: fate())
    monkeypatch.setenv("NPU_EMU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NPU_EMU_TRITON_SECONDS", "1")
    x, y, out = vectors()
    with npu_emu.record() as found:
        add[(1,)](x, y, out, 100, BLOCK=256)
    assert [(each.kind, words in each.message) for each in found] == [(kind, True)]
    assert (out == 2).all()


def test_a_pass_may_ask_about_the_device(add, tmp_path, monkeypatch):
    original = triton.backends.ascend.compiler.make_ttir

    def asking(*arguments):
        try:
            torch.npu.get_device_properties(torch.npu.current_device())
        except RuntimeError:
            os.abort()
        return original(*arguments)

    monkeypatch.setattr(triton.backends.ascend.compiler, "make_ttir", asking)
    monkeypatch.setenv("NPU_EMU_CACHE_DIR", str(tmp_path))
    with npu_emu.record() as found:
        add[(1,)](*vectors(), 100, BLOCK=256)
    assert found == []


@tuners
@pytest.mark.parametrize("going", [False, True])
def test_the_autotuner_skips_a_refusal_in_silence(add, autotune, going, monkeypatch):
    monkeypatch.setattr(npu_emu.findings, "keep_going", going)
    tuned = autotune([triton.Config({"BLOCK": size}) for size in (TOO_LARGE, 256, 48000)], key=["n"])(add)
    x, y, out = vectors()
    with npu_emu.record() as found:
        tuned[(1,)](x, y, out, 100)
    assert (tuned.best_config.kwargs, found) == ({"BLOCK": 256}, [])
    assert (out == 2).all()


@tuners
def test_it_is_an_error_if_every_configuration_is_refused(add, autotune, monkeypatch):
    tuned = autotune([triton.Config({"BLOCK": size}) for size in (TOO_LARGE, 48000)], key=["n"])(add)
    x, y, out = vectors()
    for _ in range(2):
        with npu_emu.record() as found, pytest.raises((RuntimeError, MLIRCompilationError)):
            tuned[(1,)](x, y, out, 100)
        assert kinds(found) == ["error"]
    monkeypatch.setattr(npu_emu.findings, "keep_going", True)
    with npu_emu.record() as found:
        tuned[(1,)](x, y, out, 100)
    assert kinds(found) == ["error"]
    assert (out == 2).all()


def test_each_chip_gives_its_own_verdict(add):
    for chip, bits in ("950", 2031616), ("910b", 1572864):
        with npu_emu.use(chip), pytest.raises(MLIRCompilationError, match=f"{bits} bits available"):
            add[(1,)](*vectors(), 100, BLOCK=48000)
    given = vectors()
    with npu_emu.use("310b"), npu_emu.record() as found, pytest.raises(RuntimeError, match="has no Triton"):
        add[(1,)](*given, 100, BLOCK=256)
    assert kinds(found) == ["error"]


@pytest.mark.parametrize(
    ("script", "condition"), [("kill -SEGV $$", "compiler_crashed"), ("while :; do :; done", "compiler_slow")]
)
def test_a_compiler_without_a_verdict_leaves_the_kernel_unverified(add, script, condition, tmp_path, monkeypatch):
    (broken := tmp_path / "compiler").write_text(f"#!/bin/sh\n{script}\n")
    broken.chmod(0o700)
    original = toolchain.without_cann
    monkeypatch.setattr(toolchain, "without_cann", lambda compiler, variables: original(str(broken), variables))
    monkeypatch.setenv("NPU_EMU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NPU_EMU_TRITON_SECONDS", "1")
    x, y, out = vectors()
    with npu_emu.record() as found:
        add[(1,)](x, y, out, 100, BLOCK=256)
    assert [(each.kind, each.condition) for each in found] == [("unverified", condition)]
    assert (out == 2).all()


def test_tuples_descriptors_heuristics_and_constants_reach_the_kernel():
    @triton.heuristics({"SCALED": lambda given: given["pair"][1] != 1})
    @triton.jit
    def scale(source, pair, nothing, one, SCALED: tl.constexpr):
        i = tl.arange(0, 8)[:, None] * 16 + tl.arange(0, 16)[None, :]
        tl.store(pair[0] + i, source.load([4, 0]) * (pair[1] if SCALED else 0) * one)

    x, out = torch.randn(10, 16), torch.empty(8, 16, device="npu")
    scale[(1,)](TensorDescriptor.from_tensor(x.npu(), [8, 16]), (out, 2.5), None, 1)
    assert torch.equal(out.cpu(), torch.cat([2.5 * x[4:], torch.zeros(2, 16)]))


@pytest.mark.parametrize(("programs", "conditions"), [(65535, []), (65536, ["grid"])])
def test_a_large_grid_with_atomics_is_unverified(programs, conditions):
    @triton.jit
    def count(total):
        tl.atomic_add(total, 1)

    total = torch.zeros(1, dtype=torch.int32, device="npu")
    with npu_emu.record() as found:
        count[(programs,)](total)
    assert (total.item(), [each.condition for each in found]) == (programs, conditions)


@pytest.mark.parametrize("way", ["whole", "tuned", "broken"])
def test_a_compiled_function_may_launch_a_kernel(add, way, monkeypatch):
    torch._dynamo.reset()
    tuned = plain_autotune([triton.Config({"BLOCK": size}) for size in (TOO_LARGE, 256)], key=["n"])(add)
    if way == "broken":  # as under transfer_to_npu
        monkeypatch.setattr(torch.utils._triton, "has_triton", lambda: False)

    @torch.compile(fullgraph=way != "broken")
    def function(x):
        out = torch.empty_like(x)
        if way == "tuned":
            tuned[lambda given: (triton.cdiv(1000, given["BLOCK"]),)](2 * x, x, out, 1000)
        else:
            add[(4,)](2 * x, x, out, 1000, BLOCK=256)
        return out + 1

    x = torch.randn(1000)
    with npu_emu.record() as found:
        torch.testing.assert_close(function(x.npu()).cpu(), 3 * x + 1)
    assert set(kinds(found)) <= {"unverified"}


def test_every_symbol_of_libdevice_is_known():
    source = Path(triton.__file__).with_name("language").joinpath("extra/cann/libdevice.py").read_text()
    symbols = set(re.findall(r'"(__hmf_\w+)"', source))
    assert len(symbols) > 150
    assert [symbol for symbol in symbols if not function_of(symbol)] == []


def test_check_hears_a_spawned_process_and_leaves_the_users_cache_alone(tmp_path):
    (tmp_path / "job.py").write_text(f"""
import multiprocessing, runpy, triton, torch
def work():
    x = torch.ones(100, device="npu")
    runpy.run_path({str(Path(__file__).with_name("kernels.py"))!r})["add"][(1,)](x, x, x, 100, BLOCK=48000)
    assert x[0] == 2
if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=work)).start()
    child.join()
    open("status", "w").write(str(child.exitcode))
""")
    command = "check", "--soc", "910b", "--json", "report.json", "--", sys.executable, "job.py"
    main = "from npu_emu.cli.main import main; raise SystemExit(main())"
    done = run_python(main, *command, check=False, cwd=tmp_path, TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert (done.returncode, (tmp_path / "status").read_text()) == (1, "0")
    assert "ub_overflow" in json.dumps(json.loads((tmp_path / "report.json").read_text()))
    assert not (tmp_path / "cache").exists()
