"""What the compiler made of a kernel, and the findings that tell of it. Nothing here needs Triton."""

from __future__ import annotations

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec

from npu_emu import config, findings, frames
from npu_emu.core import session as sessions
from npu_emu.frames import Owner, Place
from npu_emu.triton import notes

_CRASH = re.compile(
    r"Stack dump|PLEASE submit a bug report|Segmentation fault|UNREACHABLE executed|Assertion .* failed"
    r"|A signal was caught"
)
_OUT_OF_TIME = 124, 128 + signal.SIGXCPU, -signal.SIGXCPU, -signal.SIGPROF, -signal.SIGALRM
_OVERFLOW = re.compile(r"(\w+) overflow, requires (\d+) bits while (\d+) bits available")
_MOST_BLOCKS = 65535
_OTHER_ADVICE = "Rewrite what the compiler names. It is Huawei's own, so a machine with the chip would say the same."


class Verdict(msgspec.Struct, frozen=True):
    outcome: Literal["accepted", "refused", "crashed", "slow"] = "accepted"
    stage: str = ""
    output: str = ""
    compiler: str = ""


class Binary(msgspec.Struct, frozen=True):
    """What Triton caches in place of machine code."""

    ir: str
    verdict: Verdict


def of_failure(stage: str, output: str, status: int, compiler: str) -> Verdict:
    """`status` is that of the compiler's process, or 1 for a stage that has none."""
    if status in _OUT_OF_TIME or "CPU time limit exceeded" in output:
        return Verdict("slow", stage, output, compiler)
    crashed = (status not in (0, 1) or _CRASH.search(output)) and not _OVERFLOW.search(output)
    return Verdict("crashed" if crashed else "refused", stage, output, compiler)


def _complaint(output: str) -> str:
    """The line that says most, without the names of temporary files."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    ranked = (line for words in (" overflow, requires", "error: ", "") for line in lines if words in line)
    telling = next((line for line in ranked if "Failed to run" not in line), lines[0] if lines else "")
    return telling.rpartition("error: ")[2][:400]


def _advice(output: str) -> tuple[str, str]:
    """The condition's id, and what to do."""
    if not (overflow := _OVERFLOW.search(output)):
        return "compiler", _OTHER_ADVICE
    buffer, times = overflow[1], int(overflow[2]) / int(overflow[3])
    if buffer == "ub":
        advice = "Use smaller blocks, or loop over parts of each. A strided row of a tile is padded to 32 bytes."
    else:
        advice = "Use smaller tiles in `tl.dot`."
    return f"{buffer}_overflow", f"The kernel needs {times:.2f} times the buffer. {advice}"


class Subject(msgspec.Struct, frozen=True):
    """A kernel with its constant arguments, such as the sizes of its blocks."""

    name: str
    place: Place
    constants: str

    def __str__(self) -> str:
        return f"{self.name} ({notes.spelt(self.place)})" + (f" with {self.constants}" if self.constants else "")

    def report(
        self, kind: findings.Kind, message: str, source: str, condition: str, advice: str
    ) -> findings.Finding | None:
        """On the line of the launch."""
        place, library = frames.current_places()
        if frames.owner(self.place[0]) is Owner.LIBRARY:
            library = self.place
        elif "/triton/" in library[0]:
            library = frames.NOWHERE
        name = notes.operator_name(self.name)
        return findings.report(
            kind, name, message, source=source, advice=advice, condition=condition, place=place, library=library
        )


class _Trial(threading.local):
    refusals: list[tuple[Subject, Verdict, Exception]] | None = None


_trial = _Trial()


@contextmanager
def trial() -> Iterator[list[tuple[Subject, Verdict, Exception]]]:
    """While the autotuner tries a configuration, a refusal is raised and listed here, and leaves no finding."""
    outer, listed = _trial.refusals, list[tuple[Subject, Verdict, Exception]]()
    _trial.refusals = listed
    try:
        yield listed
    except Exception as error:
        _trial.refusals = outer
        if listed and listed[-1][2] is error:  # of a kind that the autotuner does not skip
            refusal(*listed[-1])
        raise
    finally:
        _trial.refusals = outer


def refusal(subject: Subject, verdict: Verdict, error: Exception) -> Exception:
    """Report that the compiler refuses a kernel, and return its error."""
    if _trial.refusals is not None:
        _trial.refusals.append((subject, verdict, error))
        return error
    message = f"{verdict.compiler} refuses {subject}: {_complaint(verdict.output)}"
    return findings.reported_as(subject.report("error", message, verdict.compiler, *_advice(verdict.output)), error)


def refuse(subject: Subject, verdict: Verdict, error: Exception) -> None:
    """Raise the compiler's error, unless the run keeps going."""
    if not findings.goes_on(refusal(subject, verdict, error)) or _trial.refusals is not None:
        raise error


def doubt_grid(subject: Subject, programs: int) -> None:
    """For a kernel whose programs the compiler does not spread over the cores, so that CANN gets them all."""
    if programs > _MOST_BLOCKS:
        message = (
            f"{subject} has atomics, volatile loads or assembly, so its whole grid goes to CANN, "
            f"which may refuse more than {_MOST_BLOCKS} programs."
        )
        source = "triton-ascend: backends/ascend/launcher_src/launcher_args.h prepareGrid"
        subject.report(
            "unverified", message, source, "grid", "Launch fewer programs, and let each loop over its share."
        )


def doubt(subject: Subject, verdict: Verdict) -> None:
    """For a kernel on which the compiler gave no verdict."""
    if verdict.outcome == "slow":
        fate = f"ran past its limit of {config.triton_seconds()} s"
        advice = f"Raise {config.TRITON_SECONDS}, or make the kernel's blocks and unrolled loops smaller."
    else:
        fate, advice = "crashed", "It may crash on a machine with the chip too. Try other block sizes."
    message = f"{verdict.compiler} {fate} on {subject}, so it is not known whether the chip can run it."
    if not subject.report("unverified", message, verdict.compiler, f"compiler_{verdict.outcome}", advice):
        sessions.current().warn(message)
