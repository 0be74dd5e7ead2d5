"""Runs a command to its end, a time limit or an interruption, and leaves none of its processes behind."""

from __future__ import annotations

import ctypes
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal

import psutil

from npu_emu.errors import ConfigError

_KEPT_BYTES = 1 << 16
_GRACE = 3.0
_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Outcome:
    exit_code: int = 0
    stopped: Literal["timed out", "interrupted"] | None = None
    output: bytes = b""
    """The end of stdout and stderr together."""


@contextmanager
def interruptions() -> Iterator[list[int]]:
    """Within the block, Ctrl-C and a request to terminate are only added to the list."""
    received: list[int] = []
    wanted = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) * (threading.current_thread() is threading.main_thread())
    before = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in wanted
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Family:
    """The processes that start within the block. Orphans come to us, even those in a session of their own."""

    def __enter__(self) -> _Family:
        self._strangers = set(psutil.Process().children())
        self._adopt_orphans(True)
        return self

    def __exit__(self, *failure: object) -> None:
        self._adopt_orphans(False)

    @staticmethod
    def _adopt_orphans(on: bool) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (on, 0, 0, 0)))

    def living(self, command: subprocess.Popen[bytes]) -> list[psutil.Process]:
        """Those that have not ended. Orphans that have are reaped on the way."""
        found = []
        command.poll()
        for child in set(psutil.Process().children()) - self._strangers:
            with suppress(psutil.Error, ChildProcessError):
                if child.pid == command.pid or not os.waitpid(child.pid, os.WNOHANG)[0]:
                    found += [child, *child.children(recursive=True)]
        return found

    def end(self, command: subprocess.Popen[bytes], pause: Callable[[], object]) -> None:
        began = time.monotonic()
        asked: set[psutil.Process] = set()
        # An orphan may arrive just as its parent is reaped, so it takes two looks to know that nobody is left.
        while (living := self.living(command) or self.living(command)) and time.monotonic() < began + 3 * _GRACE:
            for process in living:
                with suppress(psutil.Error):
                    if time.monotonic() > began + _GRACE:
                        process.kill()
                    elif process not in asked:
                        process.terminate()
            asked.update(living)
            pause()


def run(
    command: Sequence[str],
    variables: Mapping[str, str],
    timeout: float | None,
    interrupted: Sequence[int],
    watch: Callable[[bytes], None],
) -> Outcome:
    """`watch` is called several times a second, with any new output."""
    outcome = Outcome()
    with _Family() as family:
        try:
            child = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise ConfigError(f"Cannot run {command[0]!r}: {error.strerror}.") from None
        assert child.stdout is not None
        pipe = child.stdout.fileno()

        def read(patience: float = 0.05) -> bool:
            ready = select.select([pipe], [], [], patience)[0]
            chunk = os.read(pipe, _KEPT_BYTES) if ready else b""
            if ready and not chunk:  # closed, perhaps long before the end
                time.sleep(min(patience, 0.01))
            outcome.output = (outcome.output + chunk)[-_KEPT_BYTES:]
            watch(chunk)
            return bool(chunk)

        began = reaped = time.monotonic()
        try:
            while child.poll() is None and not interrupted:
                if timeout and time.monotonic() > began + timeout:
                    outcome.stopped = "timed out"
                    break
                if time.monotonic() > reaped + 1:
                    family.living(child)
                    reaped = time.monotonic()
                read()
        except BaseException:
            family.end(child, lambda: time.sleep(0.05))
            raise
        if interrupted:
            outcome.stopped = "interrupted"
        family.end(child, read)
        for _ in range(64):  # a pipe holds no more, and a process that we may not kill could write for ever
            if not read(0):
                break
        child.stdout.close()
    outcome.exit_code = child.returncode if child.returncode is not None else -signal.SIGKILL
    return outcome
