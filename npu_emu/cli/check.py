"""`npu-emu check`: runs a command once for each chip, and reports what differs."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.text import Text

from npu_emu import _finder
from npu_emu.cli.output import console
from npu_emu.config import Settings
from npu_emu.errors import ConfigError
from npu_emu.report import baseline, machine, page, process, project, runner, terminal, wording
from npu_emu.report.model import Report, Run
from npu_emu.report.project import Options

_STDOUT = Path("-")
_FORMS: dict[str, Callable[[Report], str]] = {"json": machine.as_json, "html": page.as_html, "junit": machine.as_junit}
_FLAGS: dict[str, Callable[[Any], Any]] = {
    "soc": project.words,
    "fail_on": project.kinds,
    "timeout": project.seconds,
    **dict.fromkeys(("transfer", "stop_on_error"), bool),
    **dict.fromkeys(("baseline", *_FORMS), lambda text: Path(text).expanduser()),
}


def _options(flags: Namespace) -> Options:
    given = {}
    for name, parse in _FLAGS.items():
        try:
            if (value := getattr(flags, name)) is not None:
                if value == "" or (name in ("soc", "fail_on") and not project.words(value)):
                    raise ConfigError("The value is empty.")
                given[name] = parse(value)
        except ConfigError as error:
            raise ConfigError(f"--{name.replace('_', '-')}: {error}") from None
    return project.load(given)


def _command(words: Sequence[str]) -> list[str]:
    command = list(words[1:] if words[:1] == ["--"] else words)
    if not command:
        raise ConfigError("Name a command to check, as in `npu-emu check -- python train.py`.")
    if not shutil.which(command[0]):
        hint = ""
        if command[0].partition("=")[0].isidentifier() and "=" in command[0]:
            hint = f" Set variables before `npu-emu`, or write `npu-emu check -- env {command[0]} ...`."
        elif command[0].endswith(".py"):
            hint = f" Did you mean `npu-emu check -- python {command[0]}`?"
        elif " " in command[0]:
            hint = " Give the command without quotes, or as `sh -c '...'`."
        raise ConfigError(f"There is no program {command[0]!r} to run.{hint}")
    return command


def _check_outputs(outputs: dict[str, Path], inputs: Sequence[Path | str]) -> None:
    """Before the run, since it may take an hour."""
    taken = {os.path.realpath(path): f"{path}, an input of the check" for path in inputs}
    for flag, path in outputs.items():
        if (real := os.path.realpath(path)) in taken and real != os.devnull:
            raise ConfigError(f"--{flag} {path} would overwrite {taken[real]}.")
        taken[real] = f"the output of --{flag}"
        if path == _STDOUT:
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            existed = path.exists()
            if not path.is_fifo():
                path.open("a").close()
            if not existed:
                os.unlink(real)
        except OSError as error:
            raise ConfigError(f"--{flag}: cannot write {path}: {error.strerror}.") from None


@contextmanager
def _progress(label: str, *, show_output: bool) -> Iterator[Callable[[bytes], None]]:
    """Yields what watches the command's output."""
    errors = console(stderr=True)
    if show_output or not errors.is_terminal:
        errors.print(f"{label} ...", soft_wrap=True)

        def forward(chunk: bytes) -> None:
            if show_output and chunk:
                sys.stderr.buffer.write(chunk)
                sys.stderr.buffer.flush()

        yield forward
        return
    began, recent, drawn = time.monotonic(), b"", 0.0
    with errors.status(Text(label), refresh_per_second=5) as status:

        def draw(chunk: bytes) -> None:
            nonlocal recent, drawn
            recent = (recent + chunk)[-1000:]
            if time.monotonic() > drawn + 0.2:
                drawn = time.monotonic()
                last = "".join(wording.last_lines(recent.decode(errors="replace"), 1))
                text = Text.assemble(f"{label} {drawn - began:.0f} s  ", (last, "dim"))
                text.truncate(errors.width - 3, overflow="ellipsis")
                status.update(text)

        yield draw


def _run_all(
    chips: Sequence[runner.Chip], command: list[str], options: Options, flags: Namespace, interrupted: Sequence[int]
) -> Report:
    runs: list[Run] = []
    every_doubt = flags.verbose or flags.update_baseline or bool(options.baseline) or "unverified" in options.fail_on
    for number, chip in enumerate(chips, 1):
        if interrupted:
            break
        label = wording.printable(f"[{number}/{len(chips)}] {chip.name}")
        with _progress(label, show_output=flags.show_output) as watch:
            runs.append(runner.run_on(chip, command, options, interrupted, watch, every_doubt=every_doubt))
        so_far = wording.summary(Report(runs[-1:]), runs[-1])
        if not (runs[-1].used_npu or runs[-1].failure):
            so_far = "the npu was not used"
        console(stderr=True).print(f"{label}: {so_far} ({runs[-1].seconds:.1f} s)", style="dim", soft_wrap=True)
    report = Report(runs, options.fail_on, command)
    report.not_run = [chip.name for chip in chips[len(runs) :]]
    report.notes += runner.explain_unused(runs, transfer=options.transfer)
    return report


@contextmanager
def _no_workflow_commands(github: bool) -> Iterator[None]:
    """GitHub obeys lines of a log that look like its commands, and a path or a message might."""
    token = secrets.token_hex(16)
    if github:
        print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        if github:
            print(f"::{token}::", flush=True)


def _write(flag: str, path: Path, text: str) -> bool:
    try:
        if path == _STDOUT:
            sys.stdout.buffer.write(text.encode())
            sys.stdout.buffer.flush()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8")
    except OSError as error:
        print(wording.printable(f"npu-emu: --{flag}: cannot write {path}: {error.strerror}."), file=sys.stderr)
        return False
    return True


def run(flags: Namespace) -> int:
    options, command = _options(flags), _command(flags.words)
    chips = runner.chips(options.soc)
    Settings.from_environment()
    if real := _finder.real_torch_npu():
        raise ConfigError(f"A real torch_npu is installed at {real}, so npu-emu would stay off.")

    outputs = {name: path for name in _FORMS if (path := getattr(options, name))}
    known_file = options.baseline or (options.root / "npu-emu-baseline.json" if flags.update_baseline else None)
    inputs: list[Path | str] = [word for word in command if os.path.isfile(word)]
    known = baseline.read(known_file) if known_file and (known_file.exists() or not flags.update_baseline) else {}
    if known_file and flags.update_baseline:
        outputs["baseline"] = known_file
    elif known_file:
        inputs.append(known_file)
    _check_outputs(outputs, [*inputs, options.root / "pyproject.toml"])
    if (stdout_taken := _STDOUT in outputs.values()) and flags.github:
        raise ConfigError("--github prints to standard output, which `-` has taken. Write that form to a file.")
    runner.build_native_layer()

    github = (os.environ.get("GITHUB_ACTIONS") == "true" and not stdout_taken) if flags.github is None else flags.github
    with process.interruptions() as interrupted, _no_workflow_commands(github):
        report = _run_all(chips, command, options, flags, interrupted)
        project.apply_ignores(report, options)
        if flags.update_baseline:
            known = baseline.updated(report, known, options.root)
            if not options.baseline:
                report.notes.append(f"To use the baseline, pass --baseline {known_file} or set it in [tool.npu-emu].")
        baseline.apply(report, known, options.root)

        # Files first: they must not depend on whoever reads the terminal's pipe.
        written = {
            name: _write(name, path, _FORMS[name](report) if name in _FORMS else baseline.as_text(known))
            for name, path in outputs.items()
        }
        screen = console(stderr=stdout_taken)
        text = terminal.render(report, width=screen.width if screen.is_terminal else None, verbose=flags.verbose)
        console(stderr=True).print()
        screen.print(text, soft_wrap=True)
        for name, path in outputs.items():
            if written[name] and path != _STDOUT:
                screen.print(wording.printable(f"Wrote {path}"), style="dim", soft_wrap=True)
    for annotation in machine.as_annotations(report) if github else ():
        print(annotation)
    return report.exit_code if all(written.values()) else 2
