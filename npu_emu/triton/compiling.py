"""Puts a kernel through Triton-Ascend's own stages, and keeps its TTIR with their verdict."""

from __future__ import annotations

import subprocess
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

import msgspec
from triton.backends.ascend import utils
from triton.compiler.errors import CompilationError, MLIRCompilationError

from npu_emu import config, findings
from npu_emu.core import session as sessions
from npu_emu.frames import NOWHERE
from npu_emu.triton import notes, rehearsal, support, toolchain, verdicts
from npu_emu.triton.verdicts import Binary, Subject, Verdict

__tracebackhide__ = True  # for pytest

_FORMAT = 1  # of `Binary`, and of the IR in it
_INVALID_IR = "error encountered during parsing"
_LAST_STAGE = "npubin"  # the only one that has a process of its own
_STAGE_NAMES = {"ttadapter": "ConvertTritonIRToLinalgIR", _LAST_STAGE: "ConvertLinalgIRToBinary"}
_OTHER_STAGE = "MLIRCompile"

_passes_lock = threading.Lock()  # a fork must not copy a lock that another thread's passes hold

Stage = Callable[[Any, dict[str, Any]], Any]


def _front_end() -> str:
    return f"triton-ascend {support.installed()}"


def subject_of_function(function: Any, constants: str = "") -> Subject:
    lines = enumerate(function.raw_src, function.starting_line_number)
    line = next(number for number, text in lines if text.lstrip().startswith("def "))
    return Subject(function.__name__, (function.fn.__code__.co_filename, line), constants)


def subject_of(source: Any) -> Subject:
    """`source` is Triton's `ASTSource`, or its `IRSource`, which has no function."""
    if (function := getattr(source, "fn", None)) is None:
        return Subject(source.name.removeprefix("@"), NOWHERE, "")
    constants = (
        f"{function.arg_names[path[0]]}={getattr(value, '__name__', value)}"
        for path, value in source.constants.items()
        if len(path) == 1 and function.params[path[0]].is_constexpr
    )
    return subject_of_function(function, ", ".join(constants))


def cache_key(source: Any) -> str:
    """What a verdict depends on beyond Triton's own key. The IR holds the name of the kernel's file."""
    cann = sessions.current().profile.cann_version
    return f"npu-emu {_FORMAT} {cann} {config.triton_seconds()} {subject_of(source).place[0]}"


class _Pipeline:
    """A stage that fails ends the compilation with its verdict, so that a refusal is cached as an acceptance is."""

    def __init__(self, stages: dict[str, Stage]) -> None:
        self._stages, self._source, self._printed, self._verdict = stages, "", "", Verdict()

    def stage(self, name: str, module: Any, metadata: dict[str, Any]) -> Any:
        if not self._source:
            self._source = str(module)  # Ascend's own passes may change the grid and add arguments
            self._rehearse(name, module, metadata)
        result = ""
        if self._verdict.outcome == "accepted":
            try:
                with nullcontext() if name == _LAST_STAGE else _passes_lock:
                    result = self._stages[name](module, metadata)
            except (OSError, MemoryError):  # the host's trouble is no verdict
                raise
            except Exception as error:
                self._verdict = self._judged(name, error)
        return self._binary(metadata) if name == _LAST_STAGE else result

    def _rehearse(self, first: str, module: Any, metadata: dict[str, Any]) -> None:
        names = [*self._stages]
        passes = [self._stages[name] for name in names[names.index(first) : names.index(_LAST_STAGE)]]
        with _passes_lock:
            status, self._printed = rehearsal.rehearse(
                lambda: reduce(lambda result, stage: stage(result, metadata), passes, module), config.triton_seconds()
            )
        verdict = verdicts.of_failure(_OTHER_STAGE, self._printed, status, _front_end())
        if status and verdict.outcome != "refused":  # a refusal is met again, for its exception
            self._verdict = verdict

    def _judged(self, name: str, error: Exception) -> Verdict:
        stage = _STAGE_NAMES.get(name, _OTHER_STAGE)
        if not isinstance(error, subprocess.CalledProcessError):
            complaints = [line for line in self._printed.splitlines() if "error: " in line]
            return verdicts.of_failure(stage, "\n".join([*complaints, str(error), ""]), 1, _front_end())
        compiler = f"{toolchain.version(utils._get_npucompiler_path()[0])} of {_front_end()}"
        return verdicts.of_failure(stage, error.stderr.decode(errors="replace"), error.returncode, compiler)

    def _binary(self, metadata: dict[str, Any]) -> bytes:
        name = self._source.partition("tt.func public @")[2].partition("(")[0].strip('"')
        for key, value in {
            "name": name,
            "kernel_name": name,
            "shared": 1,
            "mix_mode": "aiv",
            "tensor_kinds": [],
        }.items():
            metadata.setdefault(key, value)  # the stage that sets these may not have run
        try:
            ir = toolchain.generic_form(utils._get_triton_opt_path(), self._source)
        except subprocess.CalledProcessError:
            ir = ""
        return msgspec.json.encode(Binary(ir, self._verdict))


def keep_verdict(stages: dict[str, Stage]) -> None:
    pipeline = _Pipeline(dict(stages))
    stages.update({name: partial(pipeline.stage, name) for name in stages})


def refuse(subject: Subject, verdict: Verdict) -> None:
    verdicts.refuse(subject, verdict, MLIRCompilationError(verdict.stage, verdict.output))


def _innermost(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(getattr(error, "error_message", None) or error)


def report_front_end(subject: Subject, error: Exception) -> None:
    """Its refusal leaves no IR, and so no run can go on."""
    file, line = subject.place
    line += getattr(getattr(error, "node", None), "lineno", 1) - 1
    subject = msgspec.structs.replace(subject, place=(file, line))
    verdicts.refusal(subject, Verdict("refused", "", _innermost(error), _front_end()), error)


def compiled(original: Callable[..., Any], source: Any, *arguments: Any, **keywords: Any) -> Any:
    """Compile, and raise a refusal where Triton would."""
    try:
        kernel = original(source, *arguments, **keywords)
    except (CompilationError, RuntimeError) as error:
        if isinstance(error, CompilationError) or str(error) == _INVALID_IR:
            report_front_end(subject_of(source), error)
        raise
    binary = msgspec.json.decode(kernel.kernel, type=Binary)
    if binary.verdict.outcome == "refused":
        refuse(subject_of(kernel.src), binary.verdict)
    return kernel


def unreadable(subject: Subject) -> Exception:
    return findings.gap(notes.operator_name(subject.name), f"The IR of {subject} is of a kind that is not emulated.")
