"""How findings and memory use get from the processes of a command to `npu-emu check`.

Each process has two files in a shared folder. New findings are appended to one, a line of JSON each. Counts and memory
live in the other, which is mapped. Neither is buffered, so a kill loses nothing, and neither grows on repeats.
"""

from __future__ import annotations

import json
import mmap
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from npu_emu.findings import Finding, Tally

# The mapped file is a row of 64-bit numbers: these three, pairs of milliseconds and bytes, then a count a finding.
_PEAK, _PEAK_RESERVED, _POINTS, _TIMELINE = range(4)
MOST_POINTS = 400
_COUNTS = _TIMELINE + 2 * MOST_POINTS
_SLOTS = 1 << 16
_REQUEST = "request.json"


@dataclass(frozen=True)
class Request:
    """What `npu-emu check` tells each process."""

    soc: str
    keep_going: bool
    began: float
    """By `time.monotonic`, which processes share."""
    every_doubt: bool = True
    """Whether `unverified` findings must be complete."""

    def write(self, folder: Path) -> None:
        (folder / _REQUEST).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Request:
        return cls(**json.loads((folder / _REQUEST).read_text()))


class Writer:
    """One process's journal. The caller keeps threads apart."""

    def __init__(self, folder: Path, began: float) -> None:
        descriptor, name = tempfile.mkstemp(".numbers", f"{time.monotonic_ns():020}-", folder)
        with open(descriptor, "r+b") as file:
            file.truncate(8 * _SLOTS)
            self._numbers = memoryview(mmap.mmap(descriptor, 0)).cast("q")
        self._lines = Path(name).with_suffix(".lines")
        self._tally, self._began = Tally(), began
        self.seconds_per_point = 0.02

    def _append(self, **entry: object) -> None:
        with suppress(OSError), self._lines.open("a") as file:  # the program must not suffer for a lost folder
            file.write(json.dumps(entry) + "\n")

    def other_chip(self, name: str) -> None:
        self._append(other_chip=name)

    def finding(self, finding: Finding, rank: Callable[[], int | None] = lambda: None) -> bool:
        """Whether it told anything new."""
        index, changed = self._tally.add(finding)
        known = self._tally.findings[index]
        if _COUNTS + index < _SLOTS:
            self._numbers[_COUNTS + index] = known.count
        if changed:
            file = known.file if known.file[:1] in ("", "<") else os.path.abspath(known.file)
            self._append(index=index, rank=rank(), finding=asdict(replace(known, file=file)))
        return changed

    def memory(self, now: int, peak: int, peak_reserved: int) -> None:
        numbers = self._numbers
        milliseconds = round(1000 * (time.monotonic() - self._began))
        self._point(milliseconds, peak if peak > numbers[_PEAK] else now)  # a spike between two looks still shows
        numbers[_PEAK] = max(numbers[_PEAK], peak)
        numbers[_PEAK_RESERVED] = max(numbers[_PEAK_RESERVED], peak_reserved)

    def _point(self, milliseconds: int, size: int) -> None:
        numbers = self._numbers
        if numbers[_POINTS] == MOST_POINTS:
            points = _points(numbers)
            for position, pair in enumerate(zip(points[::2], points[1::2], strict=True)):
                at = _TIMELINE + 2 * position
                numbers[at], numbers[at + 1] = max(pair, key=lambda point: point[1])
            numbers[_POINTS] = MOST_POINTS // 2
            self.seconds_per_point *= 2
        at = _TIMELINE + 2 * numbers[_POINTS]
        if numbers[_POINTS] > 1 and milliseconds - numbers[at - 4] < 1000 * self.seconds_per_point:
            numbers[at - 2], numbers[at - 1] = milliseconds, max(size, numbers[at - 1])
        else:
            numbers[at], numbers[at + 1] = milliseconds, size
            numbers[_POINTS] += 1


def _points(numbers: memoryview) -> list[tuple[int, int]]:
    flat = numbers[_TIMELINE : _TIMELINE + 2 * numbers[_POINTS]].tolist()
    return list(zip(flat[::2], flat[1::2], strict=True))


@dataclass
class Journal:
    """What one process left."""

    peak: int
    peak_reserved: int
    timeline: list[tuple[float, int]]
    """Seconds on the host, and bytes on the process's fullest device."""
    findings: dict[int, tuple[Finding, int | None]] = field(default_factory=dict)
    """Each with the rank that the process had."""
    other_chips: set[str] = field(default_factory=set)
    """Chips that the program chose for itself."""


def read(folder: Path) -> Iterator[Journal]:
    for path in sorted(folder.glob("*.numbers")):
        numbers = memoryview(path.read_bytes().ljust(8 * _SLOTS, b"\0")).cast("q")
        timeline = sorted((milliseconds / 1000, size) for milliseconds, size in _points(numbers))
        journal = Journal(numbers[_PEAK], numbers[_PEAK_RESERVED], timeline)
        lines = path.with_suffix(".lines")
        # What follows the last newline was cut short by a kill.
        for entry in map(json.loads, lines.read_text().split("\n")[:-1] if lines.exists() else ()):
            if "other_chip" in entry:
                journal.other_chips.add(entry["other_chip"])
                continue
            finding, slot = Finding(**entry["finding"]), _COUNTS + entry["index"]
            finding.operands = tuple(finding.operands)
            finding.count = numbers[slot] if slot < _SLOTS else finding.count
            journal.findings[entry["index"]] = finding, entry["rank"]
        yield journal
