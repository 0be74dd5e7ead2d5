"""Known findings, kept in a file so that only new ones fail.

A finding is known by its chip, kind and operator, its file within the project, and the text of its line. So it may
move within the file, and the project may move, but a second copy of the line is new.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from npu_emu.errors import ConfigError
from npu_emu.report import machine, project, wording
from npu_emu.report.model import Report, Sighting, source_line

FORMAT = 1


class Key(NamedTuple):
    file: str
    code: str
    kind: str
    op: str
    soc: str


Baseline = dict[Key, list[int]]
"""The lines on which each was seen. Their numbers only tell apart lines of the same text."""


def _key(file: str, code: str, kind: str, op: str, soc: str) -> Key:
    return Key(wording.encodable(file), " ".join(wording.encodable(code).split()), kind, wording.encodable(op), soc)


def _item(item: Any) -> Iterable[tuple[Key, int]]:
    given = project.with_known_keys(item, ("file", "line", "code", "kind", "op", "socs"))
    if missing := [name for name in ("file", "code", "kind", "op", "socs") if name not in given]:
        raise ConfigError(f"it lacks {', '.join(map(repr, missing))}.")
    file, code, op = (project.converted(given[name], str) for name in ("file", "code", "op"))
    line = project.converted(given.get("line") or 0, int)
    return [
        (_key(file.strip(), code, kind, op.strip(), soc.lower()), line)
        for kind in project.kinds(given["kind"])
        for soc in project.words(given["socs"])
    ]


def read(path: Path) -> Baseline:
    if not path.exists():
        raise ConfigError(f"There is no baseline at {path}. Add --update-baseline to write it.")
    content, known, within = project.read_bytes(path), Baseline(), ""
    try:
        document = json.loads(content) if content.strip() else {"format": FORMAT, "findings": []}
        if isinstance(document, dict) and "socs" in document:
            raise ConfigError("this is a report from --json. Write a baseline with --update-baseline.")
        given = project.with_known_keys(document, ("format", "findings"))
        if str(given.get("format")) != str(FORMAT):
            raise ConfigError(f"its 'format' is {given.get('format')!r}, and this npu-emu reads format {FORMAT}.")
        within = "'findings': "
        for number, item in enumerate(project.converted(given.get("findings"), list), 1):
            within = f"finding {number}: "
            for key, line in _item(item):
                known.setdefault(key, []).append(line)
    except ConfigError as error:
        raise ConfigError(f"{path}: {within}{error}") from None
    except (ValueError, RecursionError) as error:
        hint = " It holds the marks of a merge conflict." * (b"\n<<<<<<<" in content)
        raise ConfigError(f"{path}: not valid JSON: {error}.{hint}") from None
    return known


def _seen(report: Report, root: Path) -> dict[Key, dict[int, list[Sighting]]]:
    seen: dict[Key, dict[int, list[Sighting]]] = {}
    for each in report.sightings:
        if each.status != "ignored":
            found = each.finding
            file = wording.short_path(found.file, root)
            file = os.path.relpath(file, root) if os.path.isabs(file) else file
            key = _key(file, source_line(found.file, found.line), found.kind, found.op, each.soc.lower())
            seen.setdefault(key, {}).setdefault(found.line, []).append(each)
    return seen


def _finished(report: Report) -> set[str]:
    """The chips on which a finding that did not show is really gone."""
    return {run.soc.lower() for run in report.runs if run.used_npu and not run.failure}


def apply(report: Report, known: Baseline, root: Path) -> None:
    seen = _seen(report, root)
    for key, by_line in seen.items():
        lines = known.get(key, [])
        for line in sorted(by_line, key=lambda line: (line not in lines, line))[: len(lines)]:
            for sighting in by_line[line]:
                sighting.status = "baseline"
    finished = _finished(report)
    if gone := {key[:-1] for key in known if key.soc in finished and key not in seen}:
        number = wording.counted(len(gone), "finding")
        report.notes.append(f"{number} of the baseline no longer showed. --update-baseline drops such entries.")


def updated(report: Report, known: Baseline, root: Path) -> Baseline:
    """What was known of chips that did not run to the end is kept."""
    finished = _finished(report)
    result = {key: lines for key, lines in known.items() if key.soc not in finished}
    for key, by_line in _seen(report, root).items():
        result[key] = max(sorted(by_line), result.get(key, []), key=len)
    return result


def as_text(known: Baseline) -> str:
    socs: dict[tuple[str, int, str, str, str], list[str]] = {}
    for key, lines in known.items():
        for line in lines:
            socs.setdefault((key.file, line, key.code, key.kind, key.op), []).append(key.soc)
    items = [
        dict(zip(("file", "line", "code", "kind", "op"), site, strict=True), socs=sorted(names))
        for site, names in sorted(socs.items())
    ]
    return machine.json_text({"format": FORMAT, "findings": items})
