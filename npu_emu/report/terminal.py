"""The report for a terminal or a log."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.text import Text

from npu_emu.report import wording
from npu_emu.report.model import Entry, Report
from npu_emu.report.wording import printable

_COLOURS = {
    **dict.fromkeys(("error", "race", "fail"), "red"),
    **dict.fromkeys(("memory", "fallback", "numerics", "unused"), "yellow"),
    "gap": "magenta",
    "unverified": "cyan",
    "pass": "green",
}
_STYLES = {"advice": "green", "evidence": "dim"}
_INDENT = 12
_LAST_LINES = 20
_MOST_DOUBTS = 10


def _verdicts(report: Report) -> Iterator[Text]:
    rows = [("chip", "verdict", "peak memory" * any(run.capacity for run in report.runs), "findings")]
    styles = [""]
    for run in report.runs:
        verdict = report.verdict(run)
        rows.append((printable(run.soc), wording.VERDICTS[verdict], wording.memory(run), wording.summary(report, run)))
        styles.append(f"bold {_COLOURS[verdict]}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, style in zip(rows, styles, strict=True):
        chip, shown, memory = (cell.ljust(width + 2) for cell, width in zip(row[:3], widths, strict=False))
        yield Text.assemble(chip, (shown, style), memory, row[3], style="" if style else "dim")


def _wrapped(text: str, width: int | None) -> list[str]:
    return textwrap.wrap(text, max(width, 40), break_long_words=False, break_on_hyphens=False) if width else [text]


def _heading(entry: Entry, *rest: str | tuple[str, str]) -> Text:
    kind = entry.kind.ljust(_INDENT), f"bold {_COLOURS[entry.kind]}"
    return Text.assemble(kind, (wording.place(entry.file, entry.line), "bold"), *rest)


def _entry(report: Report, entry: Entry, width: int | None) -> Iterator[Text]:
    yield _heading(entry, "  ", printable(entry.op))
    for label, texts in ({"code": [printable(entry.code)] * bool(entry.code)} | wording.details(report, entry)).items():
        parts = (part for text in texts for part in _wrapped(text, width and width - _INDENT))
        for number, part in enumerate(parts):
            yield Text.assemble((f"  {label * (not number)}".ljust(_INDENT), "dim"), (part, _STYLES.get(label, "")))


def _short(op: str) -> str:
    """An operator without its overload. A name such as `torch.compile` has none."""
    return op.removeprefix("aten::").partition(".")[0] if "::" in op else op


def _doubts(report: Report, entries: Sequence[Entry], width: int | None) -> Iterator[Text]:
    """Unverified findings can run to dozens for one call of a model, so they get one row for each line."""
    by_line = [list(group) for _, group in groupby(entries, lambda entry: (entry.file, entry.line))]
    for group in by_line[:_MOST_DOUBTS]:
        socs = [run.soc for run in report.runs if any(run.soc in entry.socs for entry in group)]
        ops = list(dict.fromkeys(_short(entry.op) for entry in group))
        named = ", ".join(ops[:4]) + (f" and {len(ops) - 4} more" if len(ops) > 4 else "")
        yield _heading(group[0], printable(f"  {named}"), (printable(f"  ({wording.chips(report, socs)})"), "dim"))
    more = f"And {wording.counted(len(by_line) - _MOST_DOUBTS, 'more line')}. " * (len(by_line) > _MOST_DOUBTS)
    text = f"{more}These ran, but the published evidence does not settle whether the chip takes them. -v shows each."
    for part in _wrapped(text, width and width - _INDENT):
        yield Text(" " * _INDENT + part, "dim")


def _failures(report: Report) -> Iterator[Text]:
    shown: dict[str, str] = {}
    for run in report.runs:
        if not run.failure:
            continue
        tail = wording.ending(run, _LAST_LINES)
        yield Text()
        # torch_npu's suffix holds a time and a process id.
        gist = "\n".join([line for line in tail if not line.startswith(("[ERROR] ", "[W"))][-3:])
        if tail and (first := shown.setdefault(gist, run.soc)) != run.soc:
            yield Text(printable(f"{wording.failure(run)} Its output ends as on {first}."), "bold red")
            continue
        yield Text(printable(wording.failure(run)) + (" Its last lines:" if tail else ""), "bold red")
        for line in tail:
            yield Text.assemble(("  | ", "dim"), line)


def render(report: Report, *, width: int | None = None, verbose: bool = False) -> Text:
    """Print it with `soft_wrap`, or take `.plain`. Without a `width`, no line is broken."""
    rows = list(_verdicts(report))
    brief = []
    for entry in report.entries():
        if entry.kind == "unverified" and not (verbose or report.fails(entry)):
            brief.append(entry)
        else:
            rows += [Text(), *_entry(report, entry, width)]
    if brief:
        rows += [Text(), *_doubts(report, brief, width)]
    rows += [*_failures(report), Text()]
    rows += [Text(part, "yellow") for note in wording.notes(report) for part in _wrapped(f"Note: {note}", width)]
    colour = "fail" if report.exit_code else "pass" if any(run.used_npu for run in report.runs) else "unused"
    return Text("\n").join([*rows, Text(printable(wording.conclusion(report)), f"bold {_COLOURS[colour]}")])
