"""Known findings, kept in a file so that only new ones fail.

A finding is known by its chip, kind, operator and condition, and by the file and the text of both the user's line and
the library's. So it may move within the file, and the project may move, but a second copy of a line is new. All
gradients share the line of `backward()`, so for them the forward operator's line takes the library's place.
"""

from __future__ import annotations

import codecs
import json
import os
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import astuple, replace

from npu_emu import files
from npu_emu.errors import ConfigError, ProfileError
from npu_emu.findings import Kind, is_rounding
from npu_emu.report import chips, machine, parsing, wording
from npu_emu.report.model import EVERY_TIME, Occurrence, Report, cause, chip_of, is_hosts_limit, source_line
from npu_emu.report.text import encodable
from npu_emu.soc import loader

FORMAT = 1


class Known(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """An entry of the file. Once it has been read, it names one chip."""

    file: str
    line: int = 0
    code: str
    kind: Kind
    op: str
    condition: str | None = None
    """Without one, the entry stands for every condition and every library's line."""
    library_file: str = ""
    library_line: int = 0
    library_code: str = ""
    socs: parsing.Words


class _Header(msgspec.Struct):
    format: int


class _File(_Header, forbid_unknown_fields=True):
    findings: list[Known]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, as a careless merge leaves it. JSON's parser would keep only the last."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return found


@cache
def _report_name(soc: str) -> str:
    """A shipped chip may be written in any form that `--soc` takes. Other names stay as they are."""
    if not loader.is_path(soc):
        with suppress(ProfileError):
            catalog = loader.Catalog()
            return chips.report_name(catalog.load(soc), catalog)
    return soc


def _normalised(entry: Known, soc: str) -> Known:
    paths = {name: encodable(getattr(entry, name)).removeprefix("./") for name in ("file", "library_file")}
    texts = {name: " ".join(encodable(getattr(entry, name)).split()) for name in ("code", "library_code", "op")}
    condition = entry.condition or "" if entry.library_file else entry.condition
    return replace(entry, **paths, **texts, condition=condition, socs=parsing.Words([chip_of(soc).lower()]))


def _identity(entry: Known) -> Known:
    """The entry without its line numbers, which only tell apart lines of the same text."""
    return replace(entry, line=0, library_line=0)


def read(path: Path) -> list[Known]:
    if not os.path.exists(path):
        raise ConfigError(f"There is no baseline at {path}. Add --update-baseline to write it.")
    with files.reading(path, "JSON baseline", most_mib=64) as content:
        if not content.removeprefix(codecs.BOM_UTF8).strip():
            return []
        document = json.loads(content, object_pairs_hook=_without_repeats)
        if (number := parsing.convert(document, _Header).format) != FORMAT:  # a later format may have other keys
            hint = " A newer npu-emu wrote it, so upgrade this one." if number > FORMAT else ""
            raise ValueError(f"it has format {number}, and this npu-emu reads format {FORMAT}.{hint}")
        entries = parsing.convert(document, _File).findings
    return [_normalised(entry, _report_name(soc)) for entry in entries for soc in entry.socs]


def _seen(report: Report, root: Path) -> dict[Known, list[Occurrence]]:
    """The entry that each finding would have, unless a rule ignores it."""

    def spelt(file: str) -> str:
        short = wording.short_path(file, root)
        return os.path.relpath(short, root) if os.path.isabs(short) else short

    seen: dict[Known, list[Occurrence]] = {}
    for each in report.occurrences:
        if each.status != "ignored" and not (is_hosts_limit(found := each.finding) or is_rounding(found)):
            inner = cause(found) if found.forward_file else (found.library_file, found.library_line)
            entry = Known(
                file=spelt(found.file),
                line=found.line,
                code=source_line(found.file, found.line),
                kind=found.kind,
                op=found.op,
                condition=encodable(found.condition),
                library_file=spelt(inner[0]),
                library_line=inner[1],
                library_code=source_line(*inner),
                socs=parsing.Words(),
            )
            seen.setdefault(_normalised(entry, each.soc), []).append(each)
    return seen


def _finished(report: Report) -> set[str]:
    """The chips on which a finding that did not show is really gone."""
    never_fit = {each.soc for each in report.occurrences if each.finding.condition == EVERY_TIME}
    cut_short = (
        run for run in report.runs if run.failure or run.incomplete or run.soc in never_fit or not run.used_npu
    )
    unfinished = {chip_of(soc).lower() for soc in (*(run.soc for run in cut_short), *report.not_run)}
    return {chip_of(run.soc).lower() for run in report.runs} - unfinished


def _counted(entries: list[Known]) -> str:
    return wording.counted(len({replace(_identity(each), socs=()) for each in entries}), "finding")


def apply(report: Report, known: list[Known], root: Path) -> None:
    """Mark the report's known findings, and note how many of the baseline's are gone or name no condition."""
    seen = _seen(report, root)
    for entry, occurrences in list(seen.items()):
        general = replace(entry, condition=None, library_file="", library_line=0, library_code="")
        seen.setdefault(general, []).extend(occurrences)
    unmoved, unclaimed, vague = set(known), Counter(map(_identity, known)), []
    # If a line has more copies than before, those that have not moved are the known ones.
    for entry in sorted(seen, key=lambda entry: (entry not in unmoved, entry.line, entry.library_line)):
        if unclaimed[_identity(entry)]:
            unclaimed[_identity(entry)] -= 1
            for each in seen[entry]:
                each.status = "baseline"
                found = each.finding
                if entry.condition is None and (found.condition or found.library_file or found.forward_file):
                    vague.append(entry)
    finished, showed = _finished(report), set(map(_identity, seen))
    if gone := [each for each in known if each.socs[0] in finished and _identity(each) not in showed]:
        report.notes.append(f"{_counted(gone)} of the baseline no longer showed. --update-baseline drops such entries.")
    if vague:
        report.notes.append(
            f"For {_counted(vague)} the baseline names no condition, and so hides any of that operator on that line. "
            "--update-baseline narrows such entries."
        )


def updated(report: Report, known: list[Known], root: Path) -> list[Known]:
    """This run's findings, and what was known of chips that were not checked to the end."""
    finished, found = _finished(report), list(_seen(report, root))
    kept = [each for each in known if each.socs[0] not in finished]
    missed = Counter(map(_identity, kept)) - Counter(map(_identity, found))
    return [each for each in kept if _identity(each) in missed] + [
        each for each in found if _identity(each) not in missed
    ]


def as_text(known: list[Known]) -> str:
    socs: dict[Known, list[str]] = {}
    for each in sorted(known, key=lambda entry: astuple(replace(entry, condition=entry.condition or ""))):
        socs.setdefault(replace(each, socs=()), []).extend(each.socs)
    entries = [replace(entry, socs=names) for entry, names in socs.items()]
    return machine.json_text(msgspec.to_builtins(_File(FORMAT, entries)))
