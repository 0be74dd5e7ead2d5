"""Runs a command on one chip, and gathers what its processes found."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from npu_emu import config, manager
from npu_emu.errors import BuildError
from npu_emu.report import journal, process
from npu_emu.report.model import Run
from npu_emu.report.project import Options
from npu_emu.soc.loader import Catalog
from npu_emu.soc.profile import Profile

NO_NUMPY = "Failed to initialize NumPy"
"""torch's warning in a new environment. The emulator needs no NumPy."""
_BUILD = """
from npu_emu.errors import BuildError
from npu_emu.native import build
try:
    print(build.library_path())
except BuildError as error:
    raise SystemExit(str(error))
"""
# What torch says when a program asks for CUDA on a machine without it.
_NO_CUDA = re.compile(
    "not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|doesn't have NCCL|only supported with GPUs"
    "|has no attribute '_cuda_|from the 'CUDA' backend|not linked with support for cuda|without ATen_cuda"
    "|deserialize object on a CUDA device"
)
_ADD_TRANSFER = "add --transfer, which sends 'cuda' to the npu as torch_npu's transfer_to_npu does."
_MISSED_BY_TRANSFER = (
    "the command reached CUDA despite --transfer, which rewrites only the functions that torch_npu's transfer_to_npu "
    "does. Name the device 'npu' in the call that failed."
)


@dataclass(frozen=True)
class Chip:
    name: str
    """In the report: the profile's, or the variant's if it is not the usual one."""
    spelling: str
    """For `NPU_SOC`."""
    profile: Profile


def chips(names: Sequence[str]) -> list[Chip]:
    """Without names, the shipped chips. `all` adds those of plugins."""
    catalog = manager.catalog()
    spelt = [each for name in names for each in (catalog.names() if name.lower() == "all" else [name])]
    found: dict[str, Chip] = {}
    for spelling in spelt or sorted(Catalog().names(), key=lambda name: catalog.load(name).soc_version):
        profile = catalog.load(spelling)
        if Path(os.path.abspath(os.path.expanduser(spelling))) == profile.file:
            spelling = str(profile.file)  # the command may change folder
        usual = catalog.load(profile.file)
        name = profile.name if profile.device_name == usual.device_name else profile.device_name
        if name in found and found[name].profile.file != profile.file:
            name = spelling
        found.setdefault(name, Chip(name, spelling, profile))
    return list(found.values())


def build_native_layer() -> None:
    """Before any time limit runs. A note in the cache saves importing torch only to learn that it is built."""
    sources = sorted((Path(config.__file__).parent / "native" / "src").iterdir())
    about = metadata.version("torch"), sys.prefix, os.environ.get("NPU_EMU_CXXFLAGS")
    digest = hashlib.sha256(repr(about).encode() + b"".join(map(Path.read_bytes, sources))).hexdigest()
    note = config.cache_dir() / f"built-{digest[:16]}"
    with suppress(OSError, ValueError):
        if os.path.isfile(note.read_bytes()):
            return
    done = subprocess.run([sys.executable, "-W", f"ignore:{NO_NUMPY}", "-c", _BUILD], stdout=subprocess.PIPE)
    if done.returncode:
        raise BuildError("The native layer could not be built, so nothing was run.")
    with suppress(OSError):
        note.write_bytes(done.stdout.strip())


def _fullest(timelines: Sequence[Sequence[tuple[float, int]]]) -> list[tuple[float, int]]:
    """At each moment, the most that any living process holds on one device."""
    events = sorted(
        (seconds, owner, size, position == len(timeline) - 1)
        for owner, timeline in enumerate(timelines)
        for position, (seconds, size) in enumerate(timeline)
    )
    held: dict[int, int] = {}
    points = []
    for seconds, owner, size, last in events:
        held[owner] = size
        points.append((seconds, max(held.values())))
        if last:
            del held[owner]
    step = len(points) // journal.MOST_POINTS + 1
    return [max(points[start : start + step], key=lambda point: point[1]) for start in range(0, len(points), step)]


def run_on(
    chip: Chip,
    command: Sequence[str],
    options: Options,
    interrupted: Sequence[int],
    watch: Callable[[bytes], None],
    *,
    every_doubt: bool,
) -> Run:
    with tempfile.TemporaryDirectory(prefix="npu-emu-check-", ignore_cleanup_errors=True) as name:
        folder, began = Path(name).absolute(), time.monotonic()
        journal.Request(chip.profile.name, not options.stop_on_error, began, every_doubt).write(folder)
        variables = {"PYTHONUNBUFFERED": "1", **os.environ, "NPU_SOC": chip.spelling, config.CHECK_FOLDER: str(folder)}
        if options.transfer:
            variables["TORCH_TRANSFER_TO_NPU"] = "1"
        outcome = process.run(command, variables, options.timeout, interrupted, watch)
        journals = list(journal.read(folder))
    run = Run(
        chip.name,
        chip.profile.device_name,
        chip.profile.capacity,
        outcome.exit_code,
        outcome.stopped,
        time.monotonic() - began,
        processes=len(journals),
        other_chips={other for each in journals for other in each.other_chips},
        peak=max((each.peak for each in journals), default=0),
        peak_reserved=max((each.peak_reserved for each in journals), default=0),
        timeline=_fullest([each.timeline for each in journals]),
        output=outcome.output.decode(errors="backslashreplace"),
    )
    for each in journals:
        for finding, rank in each.findings.values():
            run.add(finding, rank)
    return run


def explain_unused(runs: Sequence[Run], *, transfer: bool) -> list[str]:
    """Why runs say nothing about their chip."""
    notes: dict[str, list[str]] = {}
    for run in runs:
        if run.other_chips:
            note = (
                f"the command chose {', '.join(sorted(run.other_chips))} for itself, and what ran there is left out. "
                "Remove its own NPU_SOC, npu_emu.activate() or npu_emu.use()."
            )
        elif run.exit_code and not run.stopped and _NO_CUDA.search(run.output):
            note = _MISSED_BY_TRANSFER if transfer else f"the command asked for CUDA, so {_ADD_TRANSFER}"
        elif run.used_npu or run.stopped:
            continue
        elif run.failure:
            note = "the command failed before it put a tensor on the npu. See whether it also fails without `check`."
        elif not run.processes:
            note = (
                "no process of the command imported torch with the emulator on. Its Python needs npu-emu installed, "
                f"and a launcher such as tox must pass on NPU_SOC and {config.CHECK_FOLDER}."
            )
        elif transfer:
            note = "the command never put a tensor on the npu. It must ask for the device 'npu' or 'cuda'."
        else:
            note = (
                f"the command never put a tensor on the npu. If it was written for CUDA, {_ADD_TRANSFER} "
                "If for the CPU, give it the device 'npu'."
            )
        notes.setdefault(note, []).append(run.soc)
    return [
        f"On {'every chip' if len(socs) == len(runs) > 1 else ', '.join(socs)}, {note}" for note, socs in notes.items()
    ]
