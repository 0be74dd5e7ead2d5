"""Sums up the quiet findings: the chips' rounding by rule, and the operators that lack a document by chip."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from npu_emu.report import details, wording
from npu_emu.report.model import Entry, Occurrence, Report, Run, cause
from npu_emu.report.text import printable
from npu_emu.report.wording import distinct

_MOST_OPERATORS = 5


@dataclass
class Rounding:
    """One rule that changes values."""

    condition: str
    message: str
    where: str
    socs: list[str]
    differs: bool
    """Whether it changed calls on one chip that it left alone on another."""


def _of_kind(report: Report, entries: Iterable[Entry], kind: str) -> list[Occurrence]:
    chosen = (entry for entry in entries if (entry.kind, entry.weight) == (kind, "quiet") and report.is_minor(entry))
    return [each for entry in chosen for each in entry.occurrences]


def _where(group: list[Occurrence]) -> str:
    found = [each.finding for each in group]
    ops = wording.first_few(distinct(wording.short_op(each.op) for each in found))
    places = wording.first_few([wording.place(*place) for place in distinct(map(cause, found))], 2)
    names = wording.first_few(details.modules(name for each in found for name in each.modules), 2)
    return printable(f"{ops} at {places}" + (f"; in {names}" if names else ""))


def _is_whole(run: Run) -> bool:
    """Whether a rule that left no finding can be taken not to apply."""
    return run.used_npu and not (run.failure or run.incomplete)


def roundings(report: Report, entries: Iterable[Entry]) -> list[Rounding]:
    """Those that differ between the chips come first. One condition may round to another width on each chip."""
    groups: dict[tuple[str, str], list[Occurrence]] = {}
    for each in _of_kind(report, entries, "numerics"):
        groups.setdefault((each.finding.condition, each.finding.message), []).append(each)
    whole = [run.soc for run in report.runs if _is_whole(run)]
    rules = []
    for (condition, message), group in groups.items():
        sites = {
            run.soc: {(each.finding.op, cause(each.finding)) for each in group if each.soc == run.soc}
            for run in report.runs
        }
        differs = any(own - sites[other] for own in sites.values() for other in whole)
        socs = [soc for soc in sites if sites[soc]]
        rules.append(Rounding(condition, printable(message), _where(group), socs, differs))
    return sorted(rules, key=lambda rule: not rule.differs)


def extent(report: Report, rule: Rounding) -> str:
    chips = wording.chips(report, rule.socs)
    return f"{chips}, but on different lines" if rule.differs and len(rule.socs) == len(report.runs) else chips


def about_roundings(report: Report, rules: list[Rounding]) -> str:
    if len(report.runs) < 2:
        return "These rules make the values differ slightly from the CPU's."
    if differing := list(dict.fromkeys(rule.condition for rule in rules if rule.differs)):
        return printable(f"The chips round differently, so their results can differ: {', '.join(differing)}.")
    if partial := [run.soc for run in report.runs if not _is_whole(run)]:
        return printable(f"Whether the chips round alike is not known: work may be missing on {', '.join(partial)}.")
    return "The chips round alike, but these rules make their values differ slightly from the CPU's."


def undocumented(report: Report, entries: Iterable[Entry]) -> Iterator[str]:
    """A sentence for each chip."""
    doubts = _of_kind(report, entries, "unverified")
    for run in report.runs:
        if ops := sorted({wording.short_op(each.finding.op) for each in doubts if each.soc == run.soc}):
            named = wording.first_few(ops, _MOST_OPERATORS)
            yield printable(f"{run.soc}: no document covers {wording.counted(len(ops), 'operator')}: {named}.")
