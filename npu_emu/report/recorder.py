"""The part of `npu-emu check` that runs inside each process of the command."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import threading
from pathlib import Path

import torch

from npu_emu import findings
from npu_emu.core import rests
from npu_emu.core import session as sessions
from npu_emu.errors import c_integer
from npu_emu.report.journal import Request, Writer

_LONGEST_PAUSE = 0.2


def _rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return c_integer("RANK") if "RANK" in os.environ else None


class _Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._request = folder, Request.read(folder)
        self._devices = 0
        self._wanted = True
        """False while the program has chosen another chip for itself."""
        self.begin_process()
        self._journal()  # shows that the emulator was on, even if the npu is never used
        findings.keep_going = self._request.keep_going
        rests.tolerated_by = None if self._request.every_doubt else self.note

    def begin_process(self) -> None:
        self._lock = threading.RLock()
        self._writer: Writer | None = None  # most forks are data loaders, which have nothing to say
        self._watcher: threading.Thread | None = None
        self._ending = threading.Event()

    def _journal(self) -> Writer:
        self._writer = self._writer or Writer(self._folder, self._request.began)
        return self._writer

    def note(self, finding: findings.Finding) -> None:
        if self._wanted:
            with self._lock:
                news = self._journal().finding(finding, _rank)
            if news:
                self.look_at_memory()  # the process may be about to die of it
                rests.end()  # the program has reached new code

    def on_start(self, session: sessions.Session) -> None:
        self._wanted = session.profile.name == self._request.soc
        findings.keep_going = self._wanted and self._request.keep_going
        self._devices = session.guard.device_count or 0
        with self._lock:
            if not self._wanted:
                self._journal().other_chip(session.profile.name)
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="npu-emu check", daemon=True)
            self._watcher.start()
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)  # a forked worker skips atexit

    def look_at_memory(self) -> None:
        if not (self._wanted and self._devices and sessions.is_started()):
            return
        devices = [torch._C._accelerator_getDeviceStats(device) for device in range(self._devices)]
        figures = ("allocated_bytes", "current"), ("allocated_bytes", "peak"), ("reserved_bytes", "peak")
        fullest = [max(stats[counter]["all"][column] for stats in devices) for counter, column in figures]
        with self._lock:
            self._journal().memory(*fullest)

    def _watch(self) -> None:
        while not self._ending.wait(min(self._writer.seconds_per_point if self._writer else 0.02, _LONGEST_PAUSE)):
            self.look_at_memory()
            rests.end_if_due()

    def finish(self) -> None:
        if self._watcher and not self._ending.is_set():
            self._ending.set()
            self._watcher.join()
            self.look_at_memory()


def install(folder: Path) -> None:
    try:
        recorder = _Recorder(folder)
    except OSError:  # the check that set the variable is over
        return
    findings.set_listener(recorder.note, on=True)
    sessions.on_start.append(recorder.on_start)
    os.register_at_fork(after_in_child=recorder.begin_process)
    atexit.register(recorder.finish)

    reset = torch._C._accelerator_resetPeakStats

    def look_then_reset(device: int) -> None:
        recorder.look_at_memory()
        reset(device)

    vars(torch._C)["_accelerator_resetPeakStats"] = look_then_reset
