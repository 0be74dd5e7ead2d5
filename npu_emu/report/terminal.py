"""The report for a terminal or a log."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from npu_emu.report import details, quiet, timing, usage_text, wording
from npu_emu.report.model import Entry, Report
from npu_emu.report.text import ending, printable, printable_lines

_COLOURS = {
    **dict.fromkeys(("error", "race", "fail"), "red"),
    **dict.fromkeys(("memory", "fallback", "numerics", "reported", "incomplete", "unused"), "yellow"),
    "gap": "magenta",
    **dict.fromkeys(("unverified", "undocumented", "rounding"), "cyan"),
    "pass": "green",
}
_STYLES = {"advice": "green", "evidence": "dim", "condition": "dim"}
_INDENT = 12
_LAST_LINES = 20
_MOST_DOUBTS = 10
_NARROWEST = 40
# What differs between two runs that failed alike: torch_npu's stamped lines, and the duration that pytest prints.
_STAMPS = re.compile(r"^\[(?:ERROR\] |W).*\n?| in [0-9.]+s\b.*", re.MULTILINE)


def _verdicts(report: Report) -> Iterator[Text]:
    rows = [("chip", "verdict", "peak memory", "findings")]
    styles = [""]
    for run in report.runs:
        verdict = report.verdict(run)
        rows.append(
            (printable(run.soc), wording.verdict(report, run), wording.memory(run), wording.summary(report, run))
        )
        styles.append(f"bold {_COLOURS[verdict]}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, style in zip(rows, styles, strict=True):
        chip, shown, memory = (cell.ljust(width + 2) for cell, width in zip(row[:3], widths, strict=False))
        yield Text.assemble(chip, (shown, style), memory, row[3], style="" if style else "dim")


def _releases(report: Report) -> Iterator[Text]:
    emulated = {run.soc: wording.releases(run) for run in report.runs if run.torch_npu}
    for text in dict.fromkeys(emulated.values()):
        socs = [soc for soc, each in emulated.items() if each == text]
        yield Text(printable(f"Emulated {text}{'' if socs == list(emulated) else ': ' + ', '.join(socs)}."), "dim")


def _wrapped(text: str, width: int | None, indent: int = 0) -> list[str]:
    if width is None:
        return [text]
    return textwrap.wrap(text, max(width - indent, _NARROWEST), break_long_words=False, break_on_hyphens=False)


def _heading(label: str, *rest: str | tuple[str, str]) -> Text:
    return Text.assemble((f"{label} ".ljust(_INDENT), f"bold {_COLOURS[label]}"), *rest)


def _title(entry: Entry, ops: str, *rest: tuple[str, str]) -> Text:
    place = wording.place(entry.file, entry.line), "bold"
    return _heading(wording.label(entry), place, "  ", printable(ops), *rest)


def _indented(text: str, width: int | None, style: str = "", label: str = "") -> Iterator[Text]:
    for part in _wrapped(text, width, _INDENT):
        yield Text.assemble((f"  {label}".ljust(_INDENT), "dim"), (part, style))
        label = ""


def _entry(report: Report, entry: Entry, width: int | None) -> Iterator[Text]:
    yield _title(entry, entry.op)
    body = {"code": [printable(entry.code)]} if entry.code else {}
    for label, texts in (body | details.details(report, entry)).items():
        for number, text in enumerate(texts):
            yield from _indented(text, width, _STYLES.get(label, ""), "" if number else label)


def _doubts(report: Report, entries: Sequence[Entry], width: int | None) -> Iterator[Text]:
    """Each message once, at the first of its lines. Of one condition's wordings on a line, the first will do."""
    alike: dict[str, list[tuple[Entry, str]]] = {}
    for entry in (each for each in entries if wording.label(each) == "unverified"):
        first: dict[tuple[str, str], str] = {}
        for each in entry.occurrences:
            message = first.setdefault((each.soc, each.finding.condition), each.finding.message)
            alike.setdefault(" ".join(printable_lines(message)), []).append((entry, each.soc))
    for message, seen in list(alike.items())[:_MOST_DOUBTS]:
        group, chips = zip(*seen, strict=True)
        socs = [run.soc for run in report.runs if run.soc in chips]
        others = len({(entry.file, entry.line) for entry in group}) - 1
        more = f"; {wording.counted(others, 'more line')}" if others else ""
        ops = wording.first_few(wording.distinct(wording.short_op(entry.op) for entry in group))
        yield _title(group[0], ops, (printable(f"  ({wording.chips(report, socs)}{more})"), "dim"))
        yield from _indented(printable(message), width)
    if len(alike) > _MOST_DOUBTS:
        yield from _indented(f"And {wording.counted(len(alike) - _MOST_DOUBTS, 'more doubt')}.", width, "dim")


def _roundings(report: Report, entries: Sequence[Entry], width: int | None) -> Iterator[Text]:
    for rule in (rules := quiet.roundings(report, entries)):
        chips = printable(f"  ({quiet.extent(report, rule)})")
        yield _heading("rounding", (printable(rule.condition), "bold"), (chips, "yellow" if rule.differs else "dim"))
        yield from _indented(rule.message, width)
        yield from _indented(rule.where, width, "dim")
    if rules and len(report.runs) > 1:
        yield from _indented(quiet.about_roundings(report, rules), width, "bold")


def _minor(report: Report, entries: Sequence[Entry], width: int | None) -> Iterator[Text]:
    undocumented = [_heading("undocumented", text) for text in quiet.undocumented(report, entries)]
    for rows in (list(_doubts(report, entries, width)), undocumented, list(_roundings(report, entries, width))):
        yield from [Text(), *rows] if rows else ()


def _failures(report: Report) -> Iterator[Text]:
    """The last lines of each failed command, unless an earlier chip's ended alike."""
    first_to_end_so: dict[tuple[str, ...], str] = {}
    for run in report.runs:
        if not (run.failure and (tail := ending(run.output, _LAST_LINES))):
            continue
        gist = tuple(_STAMPS.sub("", "\n".join(tail)).splitlines()[-3:])
        first = first_to_end_so.setdefault(gist, run.soc)
        yield Text()
        if first != run.soc:
            yield Text(printable(f"{wording.failure(run)} Its output ends as on {first}."), "bold red")
        else:
            yield Text(printable(f"{wording.failure(run)} Its last lines:"), "bold red")
            yield from (Text.assemble(("  | ", "dim"), line) for line in tail)


def _times(report: Report, width: int | None) -> Iterator[Text]:
    for line, style in timing.lines(report.runs):
        for part in _wrapped(printable(line), width if line[:1].strip() else None):
            yield Text(part, style)


def _conclusion(report: Report) -> Text:
    verdicts = {report.verdict(run) for run in report.runs}
    worst = next((each for each in ("fail", "incomplete", "unused", "pass") if each in verdicts), "fail")
    return Text(printable(wording.conclusion(report)), f"bold {_COLOURS['fail' if report.not_run else worst]}")


def render(report: Report, *, width: int | None = None, verbose: bool = False) -> Text:
    """Print it with `soft_wrap`, or take `.plain`. Without a `width`, no line is broken."""
    rows = list(_verdicts(report))
    brief = []
    for entry in report.entries():
        if not report.is_minor(entry) or verbose:
            rows += [Text(), *_entry(report, entry, width)]
        elif not entry.is_in_notes:
            brief.append(entry)
    if brief:
        rows += [*_minor(report, brief, width), Text(), Text("-v shows each of these in full.", "dim")]
    rows += usage_text.for_terminal(report.runs)
    rows += [*_times(report, width), *_failures(report), Text(), *_releases(report)]
    rows += [Text(part, "yellow") for note in wording.notes(report) for part in _wrapped(f"Note: {note}", width)]
    return Text("\n").join([*rows, _conclusion(report)])
