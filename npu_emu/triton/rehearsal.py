"""Tries the compiler's passes in a forked process first. They run inside the program, which a crash would end."""

from __future__ import annotations

import faulthandler
import gc
import os
import resource
import signal
import tempfile
import warnings
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from npu_emu import findings
from npu_emu.core import session as sessions

_PATIENCE = 20  # the limit is on the processor's time, as in `toolchain`, and the clock only ends a hang


class Outcome(NamedTuple):
    status: int
    """1 after an exception, and minus the number of a signal that ended it."""
    printed: str
    """A pass says why it fails only on stderr."""


def _as_child(work: Callable[[], object], output: int, seconds: int) -> NoReturn:
    try:
        for descriptor in 1, 2:
            os.dup2(output, descriptor)
        gc.disable()  # the parent's garbage may own files
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for timer, number, limit in (
            (signal.ITIMER_PROF, signal.SIGPROF, seconds),
            (signal.ITIMER_REAL, signal.SIGALRM, seconds * _PATIENCE),
        ):
            signal.signal(number, signal.SIG_DFL)
            signal.setitimer(timer, limit)
        with findings.withheld():  # the parent meets them again
            work()
        os._exit(0)
    finally:
        os._exit(1)


def rehearse(work: Callable[[], object], seconds: int) -> Outcome:
    """How the work would end. Nothing that it changes in memory stays."""
    with tempfile.TemporaryFile() as output:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about other threads, which the passes do not need
            child = sessions.fork_with_device()
        if not child:
            _as_child(work, output.fileno(), seconds)
        try:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except ChildProcessError:  # the program ignores SIGCHLD, and `subprocess` too takes that for success
            status = 0
        except BaseException:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            raise
        output.seek(0)
        return Outcome(status, output.read().decode(errors="replace"))
