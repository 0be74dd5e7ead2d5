"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
import shlex
from pathlib import Path
from typing import Any

from npu_emu.report import wording
from npu_emu.report.model import Report

_WIDTH, _HEIGHT = 880, 200
_UNITS = (3, "GiB"), (2, "MiB"), (1, "KiB"), (0, "B")


def _ticks(largest: float) -> list[float]:
    """A few round numbers from 0, the last of them no less than `largest`."""
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= largest)
    return [step * number for number in range(math.ceil(largest / step) + 1)]


def _from_first_use(timeline: list[tuple[float, int]]) -> list[tuple[float, int]]:
    """Start-up takes a different time in each run, which would shift the chips' curves apart."""
    first = next((seconds for seconds, size in timeline if size), timeline[0][0])
    return [(0, 0), *((seconds - first, size) for seconds, size in timeline if seconds >= first)]


def _chart(report: Report) -> dict[str, Any] | None:
    if not (peak := max((run.peak for run in report.runs if run.timeline), default=0)):
        return None
    unit, name = next((1 << 10 * power, name) for power, name in _UNITS if peak >= 1 << 10 * power)
    sizes = _ticks(1.05 * peak / unit)
    timelines = {number: _from_first_use(run.timeline) for number, run in enumerate(report.runs) if run.timeline}
    times = _ticks(max(0.1, *(timeline[-1][0] for timeline in timelines.values())))

    def x(seconds: float) -> float:
        return round(_WIDTH * seconds / times[-1], 1)

    def y(size: float) -> float:
        return round(_HEIGHT * (1 - size / (unit * sizes[-1])), 1)

    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "x_ticks": [(x(tick), f"{tick:g} s") for tick in times],
        "y_ticks": [(y(tick * unit), f"{tick:g} {name}") for tick in sizes],
        "lines": [
            {
                "run": run,
                "colour": number,
                "points": " ".join(f"{x(at)},{y(size)}" for at, size in timelines[number]),
                "limit": y(run.capacity) if run.capacity <= unit * sizes[-1] else None,
            }
            for number, run in enumerate(report.runs)
            if run.timeline
        ],
    }


def as_html(report: Report) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: wording.printable(value) if type(value) is str else value,
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    entries = report.entries()
    doubts = [entry for entry in entries if entry.kind == "unverified" and not report.fails(entry)]
    return template.render(
        report=report,
        wording=wording,
        command=shlex.join(report.command),
        entries=entries[: len(entries) - len(doubts)],
        doubts=doubts,
        suppressed=report.entries("baseline") + report.entries("ignored"),
        chart=_chart(report),
    )
