"""Findings: what the chip would do differently from an ordinary device, tied to the user's own line."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from types import FrameType
from typing import Literal

from npu_emu.errors import ErrorCode, NotEmulatedError, error_suffix

Kind = Literal["error", "fallback", "numerics", "race", "memory", "unverified", "gap"]
Confidence = Literal["source", "inferred", "unknown"]
Place = tuple[str, int]


@dataclass(kw_only=True)
class Finding:
    """One thing to know about one line. Repeats raise `count`."""

    kind: Kind
    op: str
    message: str
    file: str = ""
    line: int = 0
    count: int = 1
    confidence: Confidence = "source"
    source: str = ""
    advice: str | None = None

    def __str__(self) -> str:
        repeats = f" (x{self.count})" if self.count > 1 else ""
        return f"{self.file}:{self.line}: {self.kind}: {self.op}: {self.message}{repeats}"


Listener = Callable[[Finding], None]

_listeners: list[Listener] = []
_lock = threading.RLock()

on_listening_change: list[Callable[[], None]] = []
"""Called when a listener comes or goes, since some work is done only for listeners."""


def listening() -> bool:
    return bool(_listeners)


def set_listener(listener: Listener, *, on: bool) -> None:
    with _lock:
        if on == (listener in _listeners):
            return
        _listeners.append(listener) if on else _listeners.remove(listener)
    for react in on_listening_change:
        react()


@contextmanager
def record() -> Iterator[list[Finding]]:
    """Collect the findings of a block, from every thread, into a list that fills as the block runs."""
    found: list[Finding] = []
    by_identity: dict[tuple[object, ...], Finding] = {}

    def collect(finding: Finding) -> None:
        identity = finding.kind, finding.op, finding.message, finding.file, finding.line
        with _lock:
            if known := by_identity.get(identity):
                known.count += 1
            else:
                by_identity[identity] = replace(finding)
                found.append(by_identity[identity])

    set_listener(collect, on=True)
    try:
        yield found
    finally:
        set_listener(collect, on=False)


def report(
    kind: Kind,
    op: str,
    message: str,
    *,
    confidence: Confidence = "source",
    source: str = "",
    advice: str | None = None,
    place: Place | None = None,
) -> None:
    """Tell whoever listens. The place is the user's current line unless given."""
    if not _listeners:
        return
    file, line = place or current_place()
    # The suffix holds a time and a process id, which would make every repeat a new finding.
    message = "\n".join(text for text in message.splitlines() if not text.startswith("[ERROR] "))
    finding = Finding(
        kind=kind, op=op, message=message, file=file, line=line, confidence=confidence, source=source, advice=advice
    )
    for listener in tuple(_listeners):
        listener(finding)


def refusal(op: str, error: Exception, source: str, advice: str | None = None) -> Exception:
    """Report that the chip refuses something, and return the error to raise."""
    report("error", op, str(error), source=source, advice=advice)
    return error


def failed_check(
    op: str, message: str, submodule: str = "PTA", code: ErrorCode | None = None, source: str = "Ascend/pytorch"
) -> Exception:
    """The `refusal` of one of torch_npu's own checks. With a `code` it gets the ERR suffix."""
    return refusal(op, RuntimeError(message + (error_suffix(submodule, code) if code else "")), source)


def refuse(op: str, error: Exception, source: str, advice: str | None = None) -> None:
    """Refuse something that the host could compute. The caller must be able to go on if this returns."""
    raise refusal(op, error, source, advice)


def gap(op: str, message: str) -> NotEmulatedError:
    """Report something that the emulator lacks, and return the error to raise."""
    report("gap", op, message)
    return NotEmulatedError(message)


@cache
def _ownership(file: str) -> int:
    """2 for the user's own file, 1 for a library's, 0 for torch, Python and ourselves."""
    parts = file.split(os.sep)
    installed = next(
        (parts[i + 1 :] for i, part in enumerate(parts) if part in ("site-packages", "dist-packages")), None
    )
    if file.startswith(("<frozen", os.path.dirname(__file__) + os.sep)) or "npu_emu_plugins" in parts:
        return 0
    if installed:
        return 0 if installed[0] in ("torch", "pluggy") else 1
    return 0 if file.startswith(sysconfig.get_path("stdlib")) else 2


def users_place(places: Iterable[Place]) -> Place | None:
    """The innermost place in the user's own code, or failing that in a library's."""
    library = None
    for place in places:
        if (ownership := _ownership(place[0])) == 2:
            return place
        if ownership and library is None:
            library = place
    return library


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def current_place() -> Place:
    def place_of(frame: FrameType) -> Place | None:
        return users_place((outer.f_code.co_filename, outer.f_lineno) for outer in _outwards(frame))

    if place := place_of(sys._getframe()):
        return place
    # Autograd's worker threads have no user frames: the line is that of the thread waiting in backward().
    for frame in sys._current_frames().values():
        if frame.f_code.co_name == "_engine_run_backward" and (place := place_of(frame)):
            return place
    return "", 0
