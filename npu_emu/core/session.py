"""The active chip, with its settings and plugins, and the lazy start of the device."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from npu_emu import errors, findings, host
from npu_emu.config import Settings
from npu_emu.findings import Finding
from npu_emu.manager import Plugins
from npu_emu.native import cpp, library
from npu_emu.rules import GuardRule, Kernel, Operator, Rule, merge
from npu_emu.soc.profile import Profile


class Session:
    """One chip's turn at driving the device. All that depends on the chip hangs here, so a switch drops it."""

    def __init__(
        self, profile: Profile, extra_plugins: tuple[object, ...], steps: Sequence[Callable[[Session], object]]
    ) -> None:
        self.profile = profile
        self.rules: dict[Operator, Rule] = {}
        self.kernels: dict[str, Kernel] = {}
        self.plugin_kernels: dict[str, str] = {}
        """The plugin behind each kernel that is not the emulator's own."""
        self.warned: set[str] = set()
        self._extra_plugins, self._steps = extra_plugins, steps
        self._environment = self.settings = Settings.from_environment()
        self._switches: dict[str, Any] = {}
        self._guard: GuardRule | None = None
        self._configured = False

    @cached_property
    def plugins(self) -> Plugins:
        return Plugins(self._extra_plugins, self.profile)

    def ask(self, hook: str, **arguments: Any) -> Any:
        return getattr(self.plugins.hook, hook)(profile=self.profile, settings=self.settings, **arguments)

    def refresh(self) -> None:
        """Read the environment again. Programs may set variables after `import torch`, until the device starts."""
        if not self._configured and (environment := Settings.from_environment()) != self._environment:
            self._environment, self._guard = environment, None
            self.change()

    def change(self, **switches: Any) -> None:
        """Apply a switch that a program sets, such as `use_compatible_impl`."""
        self._switches |= switches
        self.settings = replace(self._environment, **self._switches)
        self.rules.clear()
        if self is _active and _started:
            cpp.forget_rules()

    @property
    def guard(self) -> GuardRule:
        self.refresh()
        if self._guard is None:
            guard = merge(GuardRule, self.ask("npu_guard"))
            if missing := [each.name for each in fields(guard) if getattr(guard, each.name) is None]:
                why = f"'guard' is {self.plugins.off.get('guard', 'overruled')}"
                raise errors.PluginError(f"No plugin answers npu_guard with {', '.join(missing)}: {why}.")
            if not 0 <= (guard.device_count or 0) <= self.profile.max_devices:
                raise errors.ConfigError(
                    f"{self.profile.name} takes at most {self.profile.max_devices} devices, but NPU_EMU_DEVICES "
                    f"or a plugin asks for {guard.device_count}."
                )
            self._guard = guard
        return self._guard

    def warn(self, text: str, *, once: bool = True) -> None:
        """Print a warning as torch_npu's C++ does: once, on file descriptor 2, unseen by the `warnings` module."""
        with _lock:
            first = text not in self.warned or not once
            self.warned.add(text)
        if first and self.settings.print_warnings:
            stamp = f"{time.strftime('%m%d %H:%M:%S')}.{time.time_ns() % 10**9:09}"
            with suppress(OSError):  # a closed stderr must not fail the operator
                os.write(2, f"[W{stamp} npu-emu] Warning: {text}\n".encode())

    def observe(self, finding: Finding) -> None:
        self.plugins.hook.npu_observe(event=finding)

    def _take_over(self) -> None:
        self.refresh()
        for step in self._steps:
            step(self)
        self.rules.clear()  # a step may have used the device before the kernels were there
        self._configured = True
        cpp.forget_rules()
        cpp.set_started(True)
        findings.set_listener(self.observe, on=self.plugins.implement("npu_observe"))
        self.ask("npu_configure")


_deferred: list[Callable[[], object]] = []
_lock = threading.RLock()
_active: Session | None = None
_started = False
_ever_started = False
_starting = False
_bad_fork = False
_forking = threading.local()


def active() -> Session | None:
    return _active


def current() -> Session:
    if _active is None:
        raise RuntimeError(
            "No NPU is being emulated here. Set NPU_SOC, call npu_emu.activate() or enter npu_emu.use()."
        )
    return _active


def switch(session: Session | None) -> None:
    """Hand the device to another session. It starts at once if the device is already in use."""
    global _active, _started
    with _lock:
        previous, was_started = _active, _started
        if previous:
            findings.set_listener(previous.observe, on=False)
        _active, _started = session, False
        cpp.set_started(False)
        cpp.forget_rules()
        try:
            if session and was_started:
                start()
        except BaseException:
            switch(previous)
            start()
            raise


def is_started() -> bool:
    return _started


def current_device() -> int:
    """-1 before the start."""
    return cpp.current_device() if _started else -1


def in_bad_fork() -> bool:
    return _bad_fork


@library.handler("start")
def start() -> None:
    """Start the device unless it has started."""
    global _started, _ever_started, _starting
    if _started:
        return
    with _lock:
        if _started or _starting:  # a step of the start is using the device
            return
        if _bad_fork:
            message = (
                "Cannot re-initialize NPU in forked subprocess. To use NPU with "
                "multiprocessing, you must use the 'spawn' start method"
            )
            advice = 'Start workers with `multiprocessing.get_context("spawn")`, or fork before the npu is first used.'
            source = "Ascend/pytorch: torch_npu/npu/__init__.py"
            raise findings.refusal("torch.npu.init", RuntimeError(message), source, advice)
        _starting = True
        try:
            with host.without_collecting():
                current()._take_over()
            _started = _ever_started = True
        finally:
            _starting = False
            cpp.set_started(_started)
        while _deferred:
            _deferred.pop(0)()


def ready() -> Session:
    """The active session, once it can make rules. Another thread may still be starting it."""
    if (session := _active) is not None and session._configured and not _bad_fork:
        return session
    with _lock:
        start()
        return current()


def call_when_started(callback: Callable[[], object]) -> None:
    with _lock:
        if not _started:
            _deferred.append(callback)
            return
    callback()


def fork_with_device() -> int:
    """`os.fork` for work that the program takes to be in its own process, and that may ask about the device."""
    _forking.keeps_device = True
    try:
        return os.fork()
    finally:
        del _forking.keeps_device


def after_fork() -> None:
    global _lock, _started, _starting, _bad_fork
    _lock = threading.RLock()
    if (_ever_started or _starting) and not vars(_forking):
        _started, _starting, _bad_fork = False, False, True
        cpp.set_started(False)
        cpp.watch(0)


def before_exit() -> None:
    """Destructors run while Python is going away, and must not call it."""
    cpp.watch(0)
    cpp.track_order(False)
    if _started:
        _let_autograd_settle()


def _autograd_is_busy() -> bool:
    for stat in Path("/proc/self/task").glob("*/stat"):
        with suppress(OSError):
            name, _, rest = stat.read_text(errors="replace").partition("(")[2].rpartition(") ")
            if name.startswith("pt_autograd") and not rest.startswith("S"):
                return True
    return False


def _let_autograd_settle() -> None:
    """A device's worker thread wakes the caller of `backward()` first, and frees the pass's Python objects after.

    If Python has begun to finalise by then, taking the GIL kills the worker inside a destructor and the process aborts.
    """
    for _ in range(1000):
        time.sleep(0.002)  # a worker that waits for the GIL gets it now
        if not _autograd_is_busy():
            return
