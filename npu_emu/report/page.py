"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from npu_emu.report import details, quiet, text, timing, usage_text, wording
from npu_emu.report.model import Report, Run, source_line
from npu_emu.report.usage import PARTS, Phase

_WIDTH, _HEIGHT = 880, 200
_UNITS = (1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"), (1, "B")
_COLOURS = 8
"""The classes c0 to c7 of the page."""


def _ticks(largest: float) -> list[float]:
    """A few round numbers from 0, the last of them no less than `largest`."""
    power = 10 ** math.floor(math.log10(largest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= largest)
    return [step * number for number in range(math.ceil(largest / step) + 1)]


class _Scale:
    """A chart's vertical axis, from 0 to a round number of bytes above the peak."""

    def __init__(self, peak: int) -> None:
        unit, name = next((unit, name) for unit, name in _UNITS if peak >= unit)
        ticks = _ticks(1.05 * peak / unit)
        self.top = unit * ticks[-1]
        self.ticks = [(self.y(tick * unit), f"{tick:g} {name}") for tick in ticks]

    def y(self, size: float) -> float:
        return round(_HEIGHT * (1 - size / self.top), 1)


def _progress(run: Run, runs: Sequence[Run]) -> list[tuple[float, int]]:
    """Each point's share of the program. Chips differ in a few allocations, so each whole run counts its own."""
    whole = run.timeline[-1].allocations
    if run.failure:
        whole = max(each.timeline[-1].allocations for each in runs if each.timeline)
    return [(0, 0), *((point.allocations / whole, point.size) for point in run.timeline)]


def _chart(report: Report) -> dict[str, Any] | None:
    if not (peak := max((run.peak for run in report.runs if run.timeline and not run.usage), default=0)):
        return None
    scale = _Scale(peak)
    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "x_ticks": [(_WIDTH * tick / 100, f"{tick:g}%") for tick in _ticks(100)],
        "y_ticks": scale.ticks,
        "lines": [
            {
                "run": run,
                "colour": number % _COLOURS,
                "points": " ".join(f"{_WIDTH * at:.1f},{scale.y(size)}" for at, size in _progress(run, report.runs)),
                "limit": scale.y(run.capacity) if run.capacity <= scale.top else None,
            }
            for number, run in enumerate(report.runs)
            if run.timeline
        ],
    }


def _step_chart(run: Run) -> dict[str, Any]:
    """The parts of a step's memory, stacked, over a band of its phases."""
    assert run.usage
    points, peak = run.usage.step, run.usage.peak
    scale, width = _Scale(peak), _WIDTH / len(points)
    tops = [list(accumulate(point.parts[part] for part in PARTS)) for point in points]
    areas = {
        part: f"M0,{_HEIGHT}" + "".join(f"V{scale.y(top[at])}h{width:.3f}" for top in tops) + f"V{_HEIGHT}z"
        for at, part in enumerate(PARTS)
        if any(point.parts[part] for point in points)
    }
    merged: dict[Phase, Phase] = {"recompute": "backward"}
    bands, start = [], 0.0
    for phase, stretch in groupby(merged.get(point.phase, point.phase) for point in points):
        bands.append((phase, round(start, 1), round(length := width * len(list(stretch)), 1)))
        start += length
    return {
        "width": _WIDTH,
        "height": _HEIGHT,
        "y_ticks": scale.ticks,
        "areas": areas,
        "bands": bands,
        "peak": (round(width * ([top[-1] for top in tops].index(peak) + 0.5), 1), scale.y(peak)),
        "limits": [(scale.y(fit.capacity), fit) for fit in run.fits if fit.capacity <= scale.top][:1],
    }


def as_html(report: Report) -> str:
    import jinja2  # most checks write no page

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        # What the template's own macros return is a subclass of str, and already safe.
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    template = environment.get_template("page.html")
    entries = report.entries()
    minor = [entry for entry in entries if report.is_minor(entry) and not entry.is_in_notes]
    return template.render(
        report=report,
        wording=wording,
        last_lines=text.last_lines,
        command=shlex.join(report.command),
        entries=[entry for entry in entries if not report.is_minor(entry)],
        doubts=[entry for entry in minor if wording.label(entry) == "unverified"],
        undocumented=[entry for entry in minor if wording.label(entry) == "undocumented"],
        roundings=quiet.roundings(report, minor),
        details=details.details,
        quiet=quiet,
        suppressed=report.suppressed(),
        chart=_chart(report),
        timing=timing,
        usage_text=usage_text,
        source_line=source_line,
        step_chart=_step_chart,
    )
