"""The findings of a pytest run. Workers and the processes that tests start leave journals, as under `npu-emu check`."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

import npu_emu
from npu_emu import findings
from npu_emu.config import CHECK_FOLDER
from npu_emu.errors import ConfigError
from npu_emu.report import journal, project, wording
from npu_emu.report.model import Report, Run
from npu_emu.report.runner import Chip

_PREFIX = "npu-emu-pytest-"


def under_check() -> bool:
    folder = os.environ.get(CHECK_FOLDER)
    return bool(folder and os.path.isdir(folder) and not Path(folder).parent.name.startswith(_PREFIX))


@dataclass
class _Tests(Run):
    ran: bool = False
    failed: set[str] = field(default_factory=set)

    @property
    def failure(self) -> str | None:
        return f"had {wording.counted(len(self.failed), 'failing test')}" if self.failed else None


class _Recording:
    """One chip's turn in this process."""

    def __init__(self, chip: Chip, folder: Path) -> None:
        self._chip, self._folder = chip, folder
        self._writers: dict[int, tuple[threading.RLock, journal.Writer]] = {}
        """By process, since a fork must not write to its parent's journal."""

    @contextmanager
    def _journal(self) -> Iterator[journal.Writer]:
        if (process := os.getpid()) not in self._writers:
            self._writers.setdefault(process, (threading.RLock(), journal.Writer(self._folder, time.monotonic())))
        lock, writer = self._writers[process]
        with lock:
            yield writer

    def _is_on(self) -> bool:
        """False while a test has chosen another chip for itself."""
        now, wanted = npu_emu.current_soc(), self._chip.profile
        return now is not None and (now.file, now.device_name) == (wanted.file, wanted.device_name)

    def note(self, finding: findings.Finding) -> None:
        # pytest runs operators of its own to print the tensors of a failure.
        if self._is_on() and not (finding.library_file or finding.file).endswith("saferepr.py"):
            with suppress(OSError), self._journal() as writer:
                writer.finding(finding)

    def look_at_memory(self) -> None:
        import torch

        from npu_emu.core import session as sessions

        if self._is_on() and sessions.is_started():
            devices = range(sessions.current().guard.device_count or 0)
            stats = (torch._C._accelerator_getDeviceStats(device) for device in devices)
            peak = max((each["allocated_bytes"]["all"]["peak"] for each in stats), default=0)
            with suppress(OSError), self._journal() as writer:
                writer.memory(peak, peak, peak)


class Summary:
    def __init__(self, config: pytest.Config, chips: Sequence[Chip]) -> None:
        self._config = config
        self._runs = {chip.name: _Tests(chip.name, chip.profile.device_name, chip.profile.capacity) for chip in chips}
        self._recording: _Recording | None = None
        self._report: Report | None = None
        self._is_worker = hasattr(config, "workerinput")
        if hasattr(config, "workerinput"):
            self._root = Path(config.workerinput["npu_emu"])
            return
        try:
            kinds = config.getoption("npu_fail_on")
            self._fail_on = project.kinds(config.getini("npu_fail_on") if kinds is None else kinds)
        except ConfigError as error:
            raise pytest.UsageError(f"{'npu_fail_on' if kinds is None else '--npu-fail-on'}: {error}") from None
        try:
            self._project = project.load({})
        except ConfigError as error:
            raise pytest.UsageError(f"npu-emu: {error}") from None
        root = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
        config.add_cleanup(root.cleanup)
        self._root = Path(root.name).absolute()
        for chip in chips:
            (folder := self._folder(chip.name)).mkdir()
            journal.Request(chip.profile.name, keep_going=False, began=time.monotonic()).write(folder)

    def _folder(self, name: str) -> Path:
        return self._root / str(list(self._runs).index(name))

    @contextmanager
    def recording(self, chip: Chip) -> Iterator[None]:
        self._recording = recording = _Recording(chip, self._folder(chip.name))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(CHECK_FOLDER, str(self._folder(chip.name)))
            findings.set_listener(recording.note, on=True)
            try:
                yield
            finally:
                findings.set_listener(recording.note, on=False)
                self._recording = None

    def look_at_memory(self) -> None:
        if self._recording:
            self._recording.look_at_memory()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["npu_emu"] = str(self._root)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # xdist makes up the report of a test that kills its worker.
        name = getattr(report, "npu_soc", None) or next(
            (name for name in self._runs if report.nodeid.endswith((f"[{name}]", f"-{name}]"))), ""
        )
        if run := self._runs.get(name):
            run.ran |= report.failed or report.when == "call"
            if report.failed:
                run.failed.add(report.nodeid)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        runs = [run for run in self._runs.values() if run.ran]
        if self._is_worker or not runs:
            return
        for run in runs:
            for each in journal.read(self._folder(run.soc)):
                run.peak = max(run.peak, each.peak)
                for finding, rank in each.findings.values():
                    run.add(finding, rank)
        self._report = Report(runs, self._fail_on)
        project.apply_ignores(self._report, self._project)
        if session.exitstatus == pytest.ExitCode.OK and self._report.exit_code:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report is None:
            return
        from rich.console import Console

        from npu_emu.report import terminal

        writer = self._config.get_terminal_writer()
        text = terminal.render(
            self._report, width=writer.fullwidth if writer.hasmarkup else None, verbose=self._config.option.verbose > 0
        )
        console = Console(force_terminal=writer.hasmarkup, color_system="standard" if writer.hasmarkup else None)
        with console.capture() as captured:
            console.print(text, soft_wrap=True)
        terminalreporter.write_sep("=", "npu-emu findings")
        terminalreporter.write(captured.get())
