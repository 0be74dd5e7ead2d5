"""The forms of the report that programs read: JSON, JUnit XML and GitHub's annotations."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from importlib import metadata
from operator import attrgetter
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from npu_emu.findings import is_rounding
from npu_emu.report import details, timing, usage_text, wording
from npu_emu.report.model import Entry, Occurrence, Report, Run, source_line
from npu_emu.report.text import encodable, ending, printable, printable_lines

FORMAT = 1
_LAST_LINES = 50
_LAST_LINES_IN_ANNOTATION = 10
_JUNIT_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def json_text(document: dict[str, Any]) -> str:
    """JSON that can be written as UTF-8, even if a path in it cannot."""
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    return re.sub("[\ud800-\udfff]+", lambda match: encodable(match[0]).replace("\\", "\\\\"), text)


def _json_finding(occurrence: Occurrence) -> dict[str, Any]:
    """Each key is spelt out, since the format must not follow a change to `Finding`."""
    finding, reach = occurrence.finding, occurrence.reach
    return {
        "kind": finding.kind,
        "op": finding.op,
        "condition": finding.condition,
        "message": finding.message,
        "file": finding.file,
        "line": finding.line,
        "code": source_line(finding.file, finding.line),
        "count": finding.count,
        "confidence": finding.confidence,
        "source": finding.source,
        "plugin": finding.plugin,
        "advice": finding.advice,
        "library_file": finding.library_file,
        "library_line": finding.library_line,
        "operands": finding.operands,
        "ranks": sorted(reach.ranks),
        "status": occurrence.status,
        "weight": finding.weight,
        "modules": finding.modules,
        "forward_file": finding.forward_file,
        "forward_line": finding.forward_line,
        "clamped": [
            {"module": each.module, "elements": each.elements, "of": each.of, "largest": each.largest}
            for each in finding.clamped
        ],
        "tests": wording.distinct(reach.tests),
        "caught": [{**catch._asdict(), "count": count} for catch, count in reach.catches.items()],
    }


def _json_findings(report: Report, run: Run, entries: list[Entry]) -> Iterator[dict[str, Any]]:
    site = attrgetter("finding.kind", "finding.op", "finding.file", "finding.line", "status")
    socs: dict[object, dict[str, None]] = {}
    for each in report.occurrences:
        socs.setdefault(site(each), {})[each.soc] = None
    for number, entry in enumerate(entries):
        shared = {"entry": number, "recourse": details.recourse(report, entry) or None}
        for each in entry.on(run.soc):
            yield _json_finding(each) | {"socs": list(socs[site(each)]), **shared}


def _json_run(report: Report, run: Run, new: list[Entry], suppressed: list[Entry]) -> dict[str, Any]:
    return {
        "exit_code": run.exit_code,
        "peak_memory_bytes": run.peak,
        "findings": list(_json_findings(report, run, new)),
        "suppressed": list(_json_findings(report, run, suppressed)),
        "verdict": report.verdict(run),
        "shapes_only": run.shapes_only,
        "incomplete": run.incomplete,
        "stopped": run.stopped,
        "device_name": run.device_name,
        "torch_npu": run.torch_npu,
        "cann": run.cann,
        "capacity_bytes": run.capacity,
        "peak_reserved_bytes": run.peak_reserved,
        "memory_timeline": [(point.seconds, point.size) for point in run.timeline],
        "memory_progress": [point.allocations for point in run.timeline],
        "memory": usage_text.as_json(run),
        "processes": run.processes,
        "estimate": timing.as_json(run),
        "host_seconds": round(run.seconds, 2),
        "last_lines": ending(run.output, _LAST_LINES),
    }


def as_json(report: Report) -> str:
    new, suppressed = report.entries(), report.suppressed()
    document = {
        "format": FORMAT,
        "npu_emu_version": metadata.version("npu-emu"),
        "command": report.command,
        "folder": os.getcwd(),
        "exit_code": report.exit_code,
        "fail_on": list(report.fail_on),
        "not_run": report.not_run,
        "notes": report.notes,
        "socs": {run.soc: _json_run(report, run, new, suppressed) for run in report.runs},
    }
    return json_text(document)


def _suite(report: Report, run: Run, entries: list[Entry]) -> Element:
    soc = printable(run.soc)
    suite = Element("testsuite", name=soc, time=f"{run.seconds:.2f}")
    properties = SubElement(suite, "properties")
    facts = {
        "peak_memory_bytes": run.peak,
        "capacity_bytes": run.capacity,
        "torch_npu": run.torch_npu,
        "cann": run.cann,
    }
    for name, value in facts.items():
        SubElement(properties, "property", name=name, value=str(value))
    command = SubElement(suite, "testcase", classname=soc, name="command", time=f"{run.seconds:.2f}")
    if run.failure:
        error = SubElement(command, "error", message=printable(wording.failure(run)))
        error.text = "\n".join(ending(run.output, _LAST_LINES))
    elif text := wording.unchecked(run):
        SubElement(command, "error", type="incomplete" if run.incomplete else "unused", message=text)
    for entry in entries:
        if not (own := entry.on(run.soc)) or is_rounding(own[0].finding):
            continue
        name = f"{entry.kind}: {printable(entry.op)} at {wording.place(entry.file, entry.line)}"
        case = SubElement(suite, "testcase", classname=soc, name=name)
        if entry.status != "new":
            SubElement(case, "skipped", message=entry.status)
        elif report.fails(entry, run.soc):
            message = " ".join(printable_lines(own[0].finding.message))
            SubElement(case, "failure", type=entry.kind, message=message).text = details.plain(report, entry)
        else:
            SubElement(case, "system-out").text = details.plain(report, entry)
    return suite


def _suite_not_run(soc: str) -> Element:
    suite = Element("testsuite", name=printable(soc))
    SubElement(SubElement(suite, "testcase", classname=printable(soc), name="command"), "skipped", message="not run")
    return suite


def as_junit(report: Report) -> str:
    """A suite for each chip, with a case for the command and one for each entry. It follows Jenkins's junit-10.xsd."""
    entries = report.entries() + report.suppressed()
    root = Element("testsuites", name="npu-emu check")
    root.extend([*(_suite(report, run, entries) for run in report.runs), *map(_suite_not_run, report.not_run)])
    for element in (root, *root):
        for name, tag in _JUNIT_TOTALS.items():
            element.set(name, str(len(element.findall(f".//{tag}"))))
    del root.attrib["skipped"]
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _command(level: str, message: str, **properties: str) -> str:
    def escaped(text: str, special: str) -> str:
        return text.translate({ord(character): f"%{ord(character):02X}" for character in "%\r\n" + special})

    listed = ",".join(f"{name}={escaped(printable(value), ':,')}" for name, value in properties.items())
    return f"::{level} {listed}::{escaped(message, '')}"


def as_annotations(report: Report) -> Iterator[str]:
    """GitHub's workflow commands. It shows only ten of a level, so what is merely unverified is left out."""
    root = os.environ.get("GITHUB_WORKSPACE") or "."
    for entry in report.entries():
        if not report.is_minor(entry):
            text, (file, line) = details.plain(report, entry), (entry.file, entry.line)
            if details.library_of(file) and (callers := details.callers(entry)):  # GitHub has only the user's files
                text, (file, line) = f"library: {wording.place(file, line)}\n{text}", callers[0]
            where = {"file": wording.short_path(file, root), "line": str(line)} if file else {}
            level = "error" if report.fails(entry) else "warning"
            yield _command(level, text, **where, title=f"npu-emu {wording.label(entry)}: {entry.op}")
    for run in report.runs:
        if run.failure:
            text = "\n".join([printable(wording.failure(run)), *ending(run.output, _LAST_LINES_IN_ANNOTATION)])
            yield _command("error", text, title="npu-emu check")
        elif text := wording.unchecked(run):
            yield _command("error", text, title="npu-emu check")
    for note in report.notes:
        yield _command("warning", printable(note), title="npu-emu check")
