"""What a report holds: a run for each chip, and their findings merged by cause. Every form is rendered from this."""

from __future__ import annotations

import linecache
import os
import re
import signal
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from npu_emu.estimates import RunEstimate
from npu_emu.findings import Finding, Kind, Tally, Weight, is_rounding
from npu_emu.frames import Place
from npu_emu.report.usage import Usage
from npu_emu.soc.profile import Profile

if TYPE_CHECKING:
    from typing_extensions import Self

KINDS: tuple[Kind, ...] = ("error", "race", "gap", "memory", "fallback", "numerics", "unverified")
"""By importance."""
FAILING: tuple[Kind, ...] = ("error", "race", "gap")
EVERY_TIME = "every_time"
"""The condition of a `memory` finding whose call never succeeded. It fails a check, whichever kinds do."""
DOES_NOT_FIT = "does_not_fit"
"""Likewise, of a job that went on with shapes only although its device was too small."""
WORKSPACE_SHARE = 0.1
"""Of a device, the margin for operators' workspaces, whose sizes are not published."""
_SLIGHT = (("unverified", "usual"), ("unverified", "quiet"), ("numerics", "quiet"))

Status = Literal["new", "baseline", "ignored"]
Stop = Literal["timed out", "interrupted"]
Verdict = Literal["pass", "fail", "incomplete", "unused"]


class Point(NamedTuple):
    """Of a memory timeline."""

    seconds: float
    """On the host."""
    size: int
    """The most bytes allocated on one device since the point before."""
    allocations: int
    """How many the program had made by then. Unlike the seconds, that is the same in each run."""


class Catch(NamedTuple):
    """Where a program handles a finding's exception."""

    file: str
    line: int
    expected: bool
    """By a test, with `pytest.raises` or `assertRaises`."""
    raised: bool
    """False if the check went on instead."""


class Crash(NamedTuple):
    """An exception that ended a process."""

    at: float
    error: str
    message: str
    file: str
    line: int
    """The innermost line of the program or of a library."""
    from_device: bool
    """Whether it came through torch_npu's own code."""


@dataclass
class Reach:
    """Who met a finding, and what became of its exception."""

    ranks: set[int] = field(default_factory=set)
    tests: list[str] = field(default_factory=list)
    catches: Counter[Catch] = field(default_factory=Counter)


def cause(finding: Finding) -> Place:
    """The line to change: the innermost one, and for a gradient that of the forward operator."""
    if finding.forward_file:
        return finding.forward_file, finding.forward_line
    return (finding.library_file, finding.library_line) if finding.library_file else (finding.file, finding.line)


def is_hosts_limit(finding: Finding) -> bool:
    """Such a finding says nothing about the program: it makes a run incomplete, and does not fail it."""
    return (finding.kind, finding.condition) == ("gap", "host_memory")


def chip_of(soc: str) -> str:
    """A run's name without the releases that follow it in a comparison."""
    return re.sub(r"(@[0-9]\w*(\.\w+)+)+$(?<!ml)", "", soc)


@dataclass
class Fit:
    """Whether a job fits the variants that have one capacity."""

    variants: list[str]
    capacity: int
    spare: int
    """Negative for what is lacking."""
    verdict: Literal["fits", "doubtful", "no", "unknown"]


@dataclass
class Run:
    """What happened on one chip."""

    soc: str
    device_name: str = ""
    capacity: int = 0
    torch_npu: str = ""
    cann: str = ""
    unknown_wheel: str = ""
    """The version of the installed torch_npu, if `torch_npu` only stands in for it."""
    shapes_only: bool = False
    rank_of: tuple[int, int] | None = None
    """Under `--cards`, the rank that ran and the number of cards."""
    exit_code: int = 0
    """Negative for a signal."""
    stopped: Stop | None = None
    seconds: float = 0
    processes: int = 1
    """Those in which the emulator was on."""
    npu_users: set[int] = field(default_factory=set)
    """The ids of the processes that put a tensor on the npu."""
    outlived: set[int] = field(default_factory=set)
    """The ids of the processes that the command left running."""
    chosen_chips: set[str] = field(default_factory=set)
    """Other chips, to which the program switched on purpose."""
    incomplete: list[str] = field(default_factory=list)
    """Each reason why part of the run was not checked."""
    crashes: list[Crash] = field(default_factory=list)
    peak: int = 0
    peak_reserved: int = 0
    timeline: list[Point] = field(default_factory=list)
    time: RunEstimate | None = None
    """With shapes only."""
    usage: Usage | None = None
    """With shapes only, that of the process that needs most."""
    context: int = 0
    fits: list[Fit] = field(default_factory=list)
    output: str = ""
    """The end of what the command printed."""
    tally: Tally = field(default_factory=Tally)
    reach: dict[int, Reach] = field(default_factory=dict)
    """By position in the tally."""

    @classmethod
    def on(cls, soc: str, profile: Profile) -> Self:
        return cls(soc, profile.device_name, profile.capacity, profile.torch_npu_version, profile.cann_version)

    def add(self, finding: Finding, rank: int | None = None) -> Reach:
        reach = self.reach.setdefault(self.tally.add(finding)[0], Reach())
        if rank is not None:
            reach.ranks.add(rank)
        return reach

    @property
    def used_npu(self) -> bool:
        return bool(self.peak or self.tally.findings)

    @property
    def failure(self) -> str | None:
        """How the command ended, unless it ended well."""
        if self.stopped == "interrupted":
            return f"was interrupted after {self.seconds:.0f} s"
        if self.stopped:
            return f"timed out after {self.seconds:.0f} s"
        if self.exit_code < 0:
            return f"was killed by signal {-self.exit_code} ({signal.strsignal(-self.exit_code)})"
        return f"exited with status {self.exit_code}" if self.exit_code else None


@dataclass
class Occurrence:
    """A finding on one chip, over all its processes."""

    soc: str
    finding: Finding
    reach: Reach
    status: Status = "new"


@dataclass
class Entry:
    """One cause, over all its callers and all chips on which it has the same status.

    That is one kind of finding about one operator on one line, with its gradient and with what saturates after it
    there. A failure that has been reported of a device is the operator's own, and so has one entry for all lines.
    """

    kind: Kind
    op: str
    file: str
    line: int
    weight: Weight
    occurrences: list[Occurrence] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [each.finding for each in self.occurrences]

    @property
    def code(self) -> str:
        return source_line(self.file, self.line)

    @property
    def socs(self) -> list[str]:
        return list(dict.fromkeys(each.soc for each in self.occurrences))

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for each in self.occurrences for rank in each.reach.ranks})

    @property
    def catches(self) -> Counter[Catch]:
        return sum((each.reach.catches for each in self.occurrences), Counter())

    @property
    def status(self) -> Status:
        return self.occurrences[0].status

    @property
    def is_in_notes(self) -> bool:
        """What shapes only has made up or left out is no doubt about the chip."""
        return all(each.finding.source == "shapes only" for each in self.occurrences)

    def on(self, soc: str) -> list[Occurrence]:
        return [each for each in self.occurrences if each.soc == soc]

    def count(self, soc: str) -> int:
        return sum(each.finding.count for each in self.on(soc))


def source_line(file: str, line: int) -> str:
    if not os.path.isfile(file):  # reading a pipe would block
        return ""
    try:
        return linecache.getline(file, line).strip()
    except (SyntaxError, UnicodeError):
        return ""


class Report:
    def __init__(self, runs: Iterable[Run], fail_on: Collection[Kind] = FAILING, command: Sequence[str] = ()) -> None:
        self.runs, self.fail_on, self.command = list(runs), fail_on, command
        self.occurrences = [
            Occurrence(run.soc, finding, run.reach.get(index) or Reach())
            for run in self.runs
            for index, finding in enumerate(run.tally.findings)
        ]
        self.not_run: list[str] = []
        self.notes: list[str] = []
        doubts = (each for each in self.occurrences if each.finding.kind == "unverified")
        self._doubts = {(each.soc, each.finding.op, *cause(each.finding)) for each in doubts}
        linecache.checkcache()

    def entries(self, status: Status = "new") -> list[Entry]:
        """What fails the check comes first; then by kind, and in the order of the source."""
        merged: dict[tuple[object, ...], dict[str, Entry]] = {}
        for each in sorted(self.occurrences, key=lambda each: bool(each.finding.forward_file)):
            if each.status == status:
                found, place = each.finding, cause(each.finding)
                at_line = merged.setdefault((found.kind, found.weight, found.weight == "reported" or place), {})
                follows = (found.forward_file or found.clamped) and found.weight == "usual" and found.op not in at_line
                op = next(iter(at_line), found.op) if follows else found.op
                at_line.setdefault(op, Entry(found.kind, op, *place, found.weight)).occurrences.append(each)
        return sorted(
            (entry for at_line in merged.values() for entry in at_line.values()),
            key=lambda entry: (not self.fails(entry), KINDS.index(entry.kind), entry.file, entry.line, entry.op),
        )

    def suppressed(self) -> list[Entry]:
        return self.entries("baseline") + self.entries("ignored")

    def _fails(self, occurrence: Occurrence) -> bool:
        found = occurrence.finding
        if occurrence.status != "new" or is_hosts_limit(found) or is_rounding(found):
            return False
        return found.kind in self.fail_on or (found.kind == "memory" and found.condition in (EVERY_TIME, DOES_NOT_FIT))

    def fails(self, entry: Entry, soc: str | None = None) -> bool:
        """On that chip, or on any."""
        return any(map(self._fails, entry.on(soc) if soc else entry.occurrences))

    def is_minor(self, entry: Entry) -> bool:
        """Such entries can run to dozens for one call of a model, so each form shows them briefly or not at all."""
        return (entry.kind, entry.weight) in _SLIGHT and not self.fails(entry)

    def doubted_on(self, entry: Entry) -> list[str]:
        """The chips that lack this error only because the evidence for them is weak."""
        if entry.kind != "error":
            return []
        doubt = entry.op, entry.file, entry.line
        return [run.soc for run in self.runs if run.soc not in entry.socs and (run.soc, *doubt) in self._doubts]

    def verdict(self, run: Run) -> Verdict:
        if run.failure or any(each.soc == run.soc and self._fails(each) for each in self.occurrences):
            return "fail"
        if run.incomplete:
            return "incomplete"
        return "pass" if run.used_npu else "unused"

    @property
    def exit_code(self) -> int:
        return int(bool(self.not_run) or any(self.verdict(run) != "pass" for run in self.runs))
