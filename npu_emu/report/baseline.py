"""Known findings, kept in a file so that only new ones fail.

A finding is known by its chip, kind and operator, its file within the project, and the text of its line. So it may
move within the file, and the project may move, but a second copy of the line is new.
"""

from __future__ import annotations

import codecs
import json
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from npu_emu.errors import ConfigError, ProfileError
from npu_emu.report import chips, machine, parsing, wording
from npu_emu.report.model import Report, Sighting, source_line
from npu_emu.report.text import encodable
from npu_emu.soc import loader
from npu_emu.soc.profile import Size

FORMAT = 1
_LARGEST_FILE = Size(64 << 20)
_REQUIRED = ("file", "code", "kind", "op", "socs")


class Key(NamedTuple):
    file: str
    code: str
    kind: str
    op: str
    soc: str


Baseline = dict[Key, list[int]]
"""The lines on which each was seen. Their numbers only tell apart lines of the same text."""


def _key(file: str, code: str, kind: str, op: str, soc: str) -> Key:
    return Key(encodable(file), " ".join(encodable(code).split()), kind, encodable(op), soc.lower())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's parser would keep only the last of a repeated key, as a careless merge leaves it."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f"the key {key!r} is given twice.")
        found[key] = value
    return found


def _document(content: bytes) -> Any:
    if not content.removeprefix(codecs.BOM_UTF8).strip():
        return {"format": FORMAT, "findings": []}
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise parsing.too_deep() from None
    except ConfigError:
        raise
    except ValueError as error:
        hint = " It holds the marks of a merge conflict." if b"\n<<<<<<<" in b"\n" + content else ""
        raise ConfigError(f"not valid JSON: {error}.{hint}") from None


def _check_format(document: dict[str, Any]) -> None:
    """This comes before any other check, since a later format may have other keys."""
    given = next((value for key, value in document.items() if key.strip().lower() == "format"), None)
    if given is None:
        raise ConfigError("it has no 'format', so it is not a baseline. Write one with --update-baseline.")
    with parsing.within("'format'"):
        number = parsing.converted(given, int)
    if number != FORMAT:
        hint = " A newer npu-emu wrote it, so upgrade this one." if number > FORMAT else ""
        raise ConfigError(f"it has format {number}, and this npu-emu reads format {FORMAT}.{hint}")


def _items(document: dict[str, Any]) -> list[Any]:
    _check_format(document)
    if "socs" in document:
        raise ConfigError("this is a report from --json. Write a baseline with --update-baseline.")
    given = parsing.with_known_keys(document, ("format", "findings"))
    with parsing.within("'findings'"):
        return parsing.converted(given.get("findings"), list)


@cache
def _report_name(soc: str) -> str:
    """A shipped chip may be written in any form that `--soc` takes. Other names stay as they are."""
    if not loader.is_path(soc):
        with suppress(ProfileError):
            catalog = loader.Catalog()
            return chips.report_name(catalog.load(soc), catalog)
    return soc


def _add_item(known: Baseline, item: Any) -> None:
    given = parsing.with_known_keys(item, (*_REQUIRED, "line"))
    if missing := [name for name in _REQUIRED if name not in given]:
        raise ConfigError(f"it lacks {', '.join(map(repr, missing))}.")
    file, code, op = (parsing.converted(given[name], str) for name in ("file", "code", "op"))
    line = parsing.converted(given.get("line") or 0, int)
    for kind in parsing.kinds(given["kind"]):
        for soc in parsing.words(given["socs"]):
            known.setdefault(
                _key(file.strip().removeprefix("./"), code, kind, op.strip(), _report_name(soc)), []
            ).append(line)


def read(path: Path) -> Baseline:
    if not os.path.exists(path):
        raise ConfigError(f"There is no baseline at {path}. Add --update-baseline to write it.")
    known = Baseline()
    with parsing.within(path):
        document = parsing.converted(_document(parsing.read_bytes(path, _LARGEST_FILE)), dict[str, Any])
        for number, item in enumerate(_items(document), 1):
            with parsing.within(f"finding {number}"):
                _add_item(known, item)
    return known


def _seen(report: Report, root: Path) -> dict[Key, dict[int, list[Sighting]]]:
    """The sightings that no rule ignores, by key and line."""
    seen: dict[Key, dict[int, list[Sighting]]] = {}
    for each in report.sightings:
        if each.status != "ignored":
            found = each.finding
            file = wording.short_path(found.file, root)
            file = os.path.relpath(file, root) if os.path.isabs(file) else file
            key = _key(file, source_line(found.file, found.line), found.kind, found.op, each.soc)
            seen.setdefault(key, {}).setdefault(found.line, []).append(each)
    return seen


def _finished(report: Report) -> set[str]:
    """The chips on which a finding that did not show is really gone."""
    return {run.soc.lower() for run in report.runs if run.used_npu and not run.failure}


def apply(report: Report, known: Baseline, root: Path) -> None:
    """Mark the report's known findings, and note how many of the baseline's are gone."""
    seen = _seen(report, root)
    for key, by_line in seen.items():
        known_lines = known.get(key, [])
        # If a line has more copies than before, those that have not moved are the known ones.
        unmoved_first = sorted(by_line, key=lambda line: (line not in known_lines, line))
        for line in unmoved_first[: len(known_lines)]:
            for sighting in by_line[line]:
                sighting.status = "baseline"
    finished = _finished(report)
    if gone := {key._replace(soc="") for key in known if key.soc in finished and key not in seen}:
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
        {"file": file, "line": line, "code": code, "kind": kind, "op": op, "socs": sorted(names)}
        for (file, line, code, kind, op), names in sorted(socs.items())
    ]
    return machine.json_text({"format": FORMAT, "findings": items})
