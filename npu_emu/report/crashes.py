"""Judges whether a crash that no finding explains is likely to be the chip's doing."""

from __future__ import annotations

import os
import re
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Literal

from npu_emu import config, frames
from npu_emu.report import wording
from npu_emu.report.model import Crash, Run, source_line
from npu_emu.soc.profile import Profile

Blame = Literal["likely", "possibly", "unlikely"]

_LONGEST_MESSAGE = 2000
_RELAYS = re.compile("Child|Process")  # such an error only tells of another process
_OF_DEVICES = re.compile(
    r"(?i)(?<![a-z])(npu|cann|acl|amp)(?![a-z])|aclnn|ascend(?!ing)|[hn]ccl|cuda|gpu|device|autocast|triton"
)
_OF_VALUES = re.compile(
    r"(?i)Assertion|FloatingPoint|ZeroDivision|Overflow|LinAlg|double|float64|stride|\b(nan|inf)s?\b|finite|diverge"
)
_OUR_FOLDERS = (os.path.dirname(frames.__file__) + os.sep, f"{os.sep}npu_emu_plugins{os.sep}")


def _texts(error: traceback.TracebackException) -> Iterator[str]:
    """What an exception says with its notes, and then what its cause and the members of a group say."""
    yield "".join(error.format_exception_only()).strip()
    for inner in filter(None, [error.__cause__, *(getattr(error, "exceptions", None) or ())]):
        yield from _texts(inner)


def of_this_process() -> Crash | None:
    """At exit, the exception that ended it. pytest sets the same attribute for a test that failed."""
    error = getattr(sys, "last_value", None)
    if not isinstance(error, Exception) or config.CURRENT_TEST in os.environ:
        return None
    steps = list(traceback.walk_tb(error.__traceback__))
    if steps and steps[0][0].f_globals.get("__name__") not in ("__main__", "runpy"):
        return None
    places = [(frame.f_code.co_filename, line) for frame, line in reversed(steps)]
    file, line = next((place for place in places if frames.owner(place[0])), frames.NOWHERE)
    from_device = any(folder in innermost for innermost, _ in places[:1] for folder in _OUR_FOLDERS)
    message = "\n".join(_texts(traceback.TracebackException.from_exception(error, limit=0)))[:_LONGEST_MESSAGE]
    return Crash(time.monotonic(), type(error).__name__, message, frames.absolute(file), line, from_device)


def _is_unexplained(run: Run) -> bool:
    explaining = (each for each in run.tally.findings if each.kind in ("error", "race", "gap", "memory"))
    return bool(run.exit_code) and not (run.stopped or run.incomplete or any(explaining))


def _first(run: Run) -> Crash | None:
    """The crash that began it, if the command's output shows that one."""
    own = (each for each in sorted(run.crashes) if not _RELAYS.search(each.error))
    return next((each for each in own if each.message.partition("\n")[0] in run.output), None)


def _clues(crash: Crash) -> str:
    """A port's own folders and scripts are often named after the npu, which says nothing about a crash."""
    message = crash.message
    for folder in sorted((sys.prefix, os.getcwd()), reverse=True):  # either may lie within the other
        message = message.replace(folder.rstrip(os.sep), "")
    module = os.path.basename(crash.file) if frames.owner(crash.file) is frames.Owner.LIBRARY else ""
    return f"{message} {source_line(crash.file, crash.line)} {module}"


def _blame(run: Run, crash: Crash) -> tuple[Blame, str]:
    if crash.from_device:
        return "likely", "it comes from torch_npu"
    if _OF_DEVICES.search(_clues(crash)):
        return "likely", "it concerns a device"
    if any(each.condition == "stand_in" for each in run.tally.findings):
        return "possibly", "the program has read stand-in values"
    if any(each.kind == "numerics" and each.weight != "quiet" for each in run.tally.findings):
        return "possibly", "it follows a numerics finding"
    if run.used_npu and _OF_VALUES.search(crash.message):
        return "possibly", "it can depend on values, which the chip rounds in its own way"
    return "unlikely", "it concerns neither a device nor a value"


def would_recur(run: Run, other: Profile) -> bool:
    """Whether the command can be expected to crash alike on another chip. In other releases it may not."""
    if (run.torch_npu, run.cann) != (other.torch_npu_version, other.cann_version) or not _is_unexplained(run):
        return False
    return (crash := _first(run)) is not None and _blame(run, crash)[0] == "unlikely"


def explanation(run: Run, runs: Sequence[Run]) -> str | None:
    """The rest of a sentence that begins with the chip's name."""
    if not _is_unexplained(run):
        return None
    crash = _first(run)
    what = f"the {crash.error} at {wording.place(crash.file, crash.line)}" if crash else "the failure"
    if passed := [each.soc for each in runs if not each.failure]:
        return f"no finding explains {what}. It is likely the chip's doing, since the command succeeds on {passed[0]}."
    if not crash:
        return f"no finding explains {what}. See whether the command also fails on the CPU." if run.used_npu else None
    blame, reason = _blame(run, crash)
    verdict = {"likely": "is likely", "possibly": "may be", "unlikely": "is probably not"}[blame]
    advice = "" if blame == "likely" else " See whether the command also fails on the CPU."
    return f"no finding explains {what}. It {verdict} the chip's doing, since {reason}.{advice}"
