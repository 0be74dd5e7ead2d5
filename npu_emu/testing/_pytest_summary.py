"""The findings of a pytest run. Workers and the processes that tests start leave journals, as under `npu-emu check`."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from npu_emu.config import CHECK_FOLDER
from npu_emu.errors import ConfigError, PluginError
from npu_emu.report import chips, ignores, journal, parsing, project, terminal, wording
from npu_emu.report.chips import Chip
from npu_emu.report.model import Report, Run

_PREFIX = "npu-emu-pytest-"


def under_check() -> bool:
    """Whether `npu-emu check` started this process. The plugin sets the same variable for its tests' processes."""
    folder = os.environ.get(CHECK_FOLDER)
    return bool(folder and os.path.isdir(folder) and not Path(folder).parent.name.startswith(_PREFIX))


@contextmanager
def usage_errors(setting: str) -> Iterator[None]:
    try:
        yield
    except (ConfigError, PluginError) as error:
        raise pytest.UsageError(f"{setting}: {error}") from None
    except SystemExit as error:  # the search for a chip loads plugins, and so torch, which exits on a bad NPU_SOC
        raise pytest.UsageError(error.code) from None


def _options(config: pytest.Config) -> project.Options:
    """The project's ignore rules, with pytest's own choice of the kinds that fail."""
    flag = config.getoption("npu_fail_on")
    with usage_errors("npu_fail_on" if flag is None else "--npu-fail-on"):
        fail_on = parsing.kinds(config.getini("npu_fail_on") if flag is None else flag)
    folder = config.invocation_params.dir
    with usage_errors("npu-emu"):
        options = project.load(folder if folder.is_relative_to(config.rootpath) else config.rootpath)
    return replace(options, fail_on=fail_on)


@dataclass
class _Tests(Run):
    ran: bool = False
    failed: set[str] = field(default_factory=set)

    @property
    def failure(self) -> str | None:
        return f"had {wording.counted(len(self.failed), 'failing test')}" if self.failed else None


class Summary:
    """Records findings while a chip has its turn, and reports them at the end. Under xdist, the controller reports."""

    def __init__(self, config: pytest.Config, chosen: Sequence[Chip]) -> None:
        self._config, self._chips = config, chosen
        self._runs = {chip.name: _Tests(chip.name, chip.profile.device_name, chip.profile.capacity) for chip in chosen}
        self._report: Report | None = None
        if hasattr(config, "workerinput"):
            self._root = Path(config.workerinput["npu_emu_folder"])
            return
        self._options = _options(config)
        root = tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True)
        config.add_cleanup(root.cleanup)
        self._root = Path(root.name).absolute()
        for chip in chosen:
            (folder := self._folder(chip.name)).mkdir()
            journal.Request(chip.profile.name, chip.profile.device_name).write(folder)

    def _folder(self, name: str) -> Path:
        return self._root / str(list(self._runs).index(name))

    @contextmanager
    def recording(self, chip: Chip) -> Iterator[None]:
        # This imports torch, which would begin a second recording if the variable were already set.
        from npu_emu.report import recorder

        folder = self._folder(chip.name)
        with ExitStack() as stack:
            stack.enter_context(pytest.MonkeyPatch.context()).setenv(CHECK_FOLDER, str(folder))
            if folder.is_dir():  # an xdist worker on another machine does not have it
                stack.enter_context(recorder.recording(folder))
            yield

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["npu_emu_folder"] = str(self._root)

    def _run_of(self, report: pytest.TestReport) -> _Tests | None:
        if len(self._chips) == 1:
            return self._runs[self._chips[0].name]
        if name := getattr(report, "npu_soc", None):
            return self._runs[name]
        # xdist makes up the report of a test that kills its worker, so only the id tells its chip.
        ids = ((run, (f"[{name}]", f"-{name}]")) for name, run in self._runs.items())
        return next((run for run, endings in ids if report.nodeid.endswith(endings)), None)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if run := self._run_of(report):
            run.ran |= report.failed or report.when == "call"
            if report.failed:
                run.failed.add(report.nodeid)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        runs = [run for run in self._runs.values() if run.ran]
        if hasattr(self._config, "workerinput") or not runs:
            return
        for run in runs:
            journal.gather(self._folder(run.soc), run)
        self._report = Report(runs, self._options.fail_on)
        ignores.apply(self._report, self._options.ignore, self._chips, self._options.root)
        if session.exitstatus == pytest.ExitCode.OK and self._report.exit_code:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report is None:
            return
        writer = self._config.get_terminal_writer()
        text = terminal.render(
            self._report, width=writer.fullwidth if writer.hasmarkup else None, verbose=self._config.option.verbose > 0
        )
        console = Console(force_terminal=writer.hasmarkup, color_system="standard" if writer.hasmarkup else None)
        with console.capture() as captured:
            console.print(text, soft_wrap=True)
        terminalreporter.write_sep("=", "npu-emu findings")
        terminalreporter.write(captured.get())


class OneChipSummary(Summary):
    """For `NPU_SOC` with kinds to fail on: the tests stay as they are, and the one turn lasts for all of them."""

    def __init__(self, config: pytest.Config, soc: str) -> None:
        with usage_errors("NPU_SOC"):
            super().__init__(config, chips.named([soc]))
            chips.check_environment()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        if self._config.pluginmanager.has_plugin("dsession"):  # xdist's controller runs no test
            return (yield)
        with self.recording(self._chips[0]):
            return (yield)
