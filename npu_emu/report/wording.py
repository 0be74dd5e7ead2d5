"""The sentences and the spelling of paths that the forms of the report share."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from npu_emu.findings import MOST_OPERANDS, Kind
from npu_emu.report.model import Entry, Report, Run, source_line
from npu_emu.soc.profile import Size

MEANINGS: dict[Kind, str] = {
    "error": "The chip refuses this.",
    "race": "Two streams touch the same memory without a wait.",
    "gap": "The emulator cannot do this, though the chip may.",
    "memory": "The chip runs out of memory.",
    "fallback": "This runs on the host's CPU, with copies each way.",
    "numerics": "The values differ from the host's.",
    "unverified": "This ran, but the evidence on whether the chip takes it is weak.",
}
VERDICTS = {"pass": "PASS", "fail": "FAIL", "unused": "NPU NOT USED"}

_MOST_SHOWN = 4
_LONGEST_LINE = 1000
# Control characters, line and direction marks, and what XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufffe\uffff]")
_COLOURS = re.compile("\x1b\\[[0-9;?]*[A-Za-z]")
_RANK = r"^(?:\[rank\d+\]: )?"
_IDLE_FRAMES = re.compile(
    rf'{_RANK}  File "(?:.*/(?:npu_emu/|npu_emu_plugins/|contextlib\.py)|<frozen ).*\n(?:{_RANK}    .*\n)*'
    rf"|{_RANK} +[~^]+\n",
    re.MULTILINE,
)
_TORCHRUN_SUMMARY = re.compile(
    r"(\] failed \(exitcode: [^\n]*\n)Traceback .*?ChildFailedError: ?\n=+\n.*?\n=+\n", re.DOTALL
)


def encodable(text: str) -> str:
    """With the bytes of a path that were no UTF-8 written as `\\xff`."""
    try:
        return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    except UnicodeEncodeError:
        return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """One line that can do nothing but be read."""
    shown = _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), encodable(text))
    return shown if len(shown) <= _LONGEST_LINE else f"{shown[:_LONGEST_LINE]}..."


def lines(text: str) -> list[str]:
    return [printable(line.rstrip().expandtabs(4)) for line in text.split("\n") if line.strip()]


def last_lines(output: str, count: int) -> list[str]:
    """As a terminal would have left them: without colours, and with only the last state of a progress bar."""
    final = (line.rstrip("\r").rpartition("\r")[2] for line in _COLOURS.sub("", output).split("\n"))
    return lines("\n".join(final))[-count:]


def ending(run: Run, count: int) -> list[str]:
    """The last lines, without what would push the user's frames out of sight: ours, carets and torchrun's summary."""
    return last_lines(_IDLE_FRAMES.sub("", _TORCHRUN_SUMMARY.sub(r"\1", run.output)), count)


def short_path(file: str, root: str | Path = ".") -> str:
    """From the package for an installed file, and from `root` for one within it."""
    if installed := re.search(r"/(?:site|dist)-packages/(.*)", file, re.DOTALL):
        return installed[1]
    if os.path.isabs(file):
        for spell in (os.path.abspath, os.path.realpath):
            if (path := Path(spell(file))).is_relative_to(spell(root)):
                return path.relative_to(spell(root)).as_posix()
    return file


def place(file: str, line: int) -> str:
    return printable(f"{short_path(file)}:{line}") if file else "(no Python line)"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1 and noun not in ('memory', 'numerics', 'unverified'))}"


def size(number: int) -> str:
    return re.sub(r"(?<=[0-9]{3})\.[0-9]+", "", str(Size(number)))


def memory(run: Run) -> str:
    return f"{size(run.peak)} of {size(run.capacity)} ({run.peak / run.capacity:.0%})" if run.capacity else ""


def summary(report: Report, run: Run) -> str:
    parts = [counted(number, kind) for kind, number in report.counts(run).items()]
    return ", ".join([f"the command {run.failure}"] * bool(run.failure) + parts) or "no findings"


def failure(run: Run) -> str:
    return f"On {run.soc} the command {run.failure}."


def conclusion(report: Report) -> str:
    failed = [run.soc for run in report.runs if report.verdict(run) == "fail"]
    used = [run for run in report.runs if run.used_npu]
    if failed:
        text = f"Fails on {len(failed)} of {counted(len(report.runs), 'chip')}."
    else:
        text = f"Passes on {counted(len(used), 'chip')}." if used else "Nothing was checked."
    return text + (f" Not run: {', '.join(report.not_run)}." if report.not_run else "")


def notes(report: Report) -> list[str]:
    """What the reader must know besides the findings."""
    hidden = [
        f"{counted(len(entries), 'finding')} {why} not shown."
        for entries, why in (
            (report.entries("baseline"), "in the baseline"),
            (report.entries("ignored"), "under an ignore rule"),
        )
        if entries
    ]
    return [printable(note) for note in report.notes + hidden]


def chips(report: Report, socs: Sequence[str]) -> str:
    if len(report.runs) < 2:
        return ", ".join(socs)
    return f"all {len(socs)} chips" if len(socs) == len(report.runs) else f"only {', '.join(socs)}"


def _some(items: Iterable[list[str]]) -> list[str]:
    groups = list(items)
    rest = [f"and {len(groups) - _MOST_SHOWN} more"] if len(groups) > _MOST_SHOWN else []
    return [line for group in groups[:_MOST_SHOWN] for line in group] + rest


def details(report: Report, entry: Entry) -> dict[str, list[str]]:
    """The body of an entry, as printable lines under labels."""
    calls = max(map(entry.count, entry.socs))
    where = {
        chips(report, entry.socs): True,
        counted(calls, "time"): calls > 1,
        f"rank{'s' * (len(entry.ranks) > 1)} {', '.join(map(str, entry.ranks))}": entry.ranks,
        f"unverified on {', '.join(report.doubted_on(entry))}": report.doubted_on(entry),
    }
    body = {
        "library": _some([f"{place(*each)}  {source_line(*each)}"] for each in entry.libraries),
        "operands": entry.operands[:MOST_OPERANDS],
        "chips": ["; ".join(text for text, applies in where.items() if applies)],
        "message": _some(
            lines(message if socs == entry.socs else f"[{', '.join(socs)}] {message}")
            for message, socs in entry.messages.items()
        ),
        "advice": [line for advice in entry.advice for line in lines(advice)],
        "evidence": entry.evidence,
    }
    return {label: [printable(line) for line in texts] for label, texts in body.items() if texts}


def plain(report: Report, entry: Entry) -> str:
    """The body of an entry as one text."""
    return "\n".join(f"{label}: " + "\n  ".join(texts) for label, texts in details(report, entry).items())
