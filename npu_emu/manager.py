"""Finds plugins, ranks them, and makes each one answer for its own failures."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import Any

import pluggy

from npu_emu import config, hookspecs
from npu_emu.dvm.plan import Plan
from npu_emu.errors import ConfigError, PluginError, did_you_mean
from npu_emu.fusion import Expression, Operand, Unfused
from npu_emu.rules import Check, GuardRule, Rule
from npu_emu.soc.loader import Catalog

_GROUP = "npu_emu"
_HOOKS = [name for name in vars(hookspecs) if name.startswith("npu_")]
_ANSWERS = {"npu_guard": GuardRule, "npu_fallback_policy": Rule, "npu_op_constraints": Rule, "npu_tile": Plan}
_PLAIN_ANSWERS: dict[str, tuple[Any, str]] = {
    "npu_dvm_supports": (bool | Unfused, "True, False, an Unfused"),
    "npu_dvm_lower": (Expression | Operand, "the result of a method of k, an Operand"),
    "npu_dvm_decompose": (Callable, "a function"),
}


@dataclass(frozen=True)
class PluginInfo:
    name: str
    origin: str
    hooks: tuple[str, ...]


@cache
def _installed() -> dict[str, metadata.EntryPoint]:
    """Entry points by name, built-in ones first. pluggy's own loader would drop a repeated name in silence."""
    found: dict[str, metadata.EntryPoint] = {}
    for point in sorted(
        metadata.entry_points(group=_GROUP), key=lambda point: not _origin(point).startswith("npu-emu ")
    ):
        if (other := found.setdefault(point.name, point)) is not point:
            raise PluginError(
                f"Two plugins are named {point.name!r}: one from {_origin(other)}, one from {_origin(point)}."
            )
    return found


@cache
def _release(distribution: metadata.Distribution) -> str:
    """Each look at the metadata parses the whole README."""
    found = distribution.metadata
    return f"{found['Name']} {found['Version']}"


def _origin(point: metadata.EntryPoint) -> str:
    return _release(point.dist) if point.dist else point.value


def failure(plugin: str | None, place: str, error: Exception) -> PluginError:
    return PluginError(f"Plugin {plugin!r} failed in {place}: {type(error).__name__}: {error}")


def _check_guard(guard: GuardRule) -> None:
    """These go straight to C++, whose complaint would not name the plugin."""
    for name, least in (("device_count", 0), ("streams_per_pool", 1)):
        if (value := getattr(guard, name)) is not None and not (type(value) is int and least <= value <= 1024):
            raise ValueError(f"{name} must be a whole number from {least} to 1024, not {value!r}")
    if not (isinstance(guard.priorities, Sequence | None) and len(guard.priorities or ()) <= 8):
        raise ValueError(f"priorities must be a sequence of up to 8 numbers, not {guard.priorities!r}")
    if not all(watcher is None or callable(watcher) for watcher in guard.watchers.values()):
        raise ValueError("each of watchers must be a function or None")


def _paths(answer: Any) -> list[Any]:
    paths = list(answer) if isinstance(answer, Iterable) and not isinstance(answer, str | Mapping) else None
    if paths is None or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise TypeError(f"it must return a list of paths or None, not {answer!r}")
    return paths


def _signed(answer: Any, plugin: str, hook: str) -> Any:
    if answer is not None and hook == "npu_soc_profiles":
        return _paths(answer)
    if isinstance(answer, Mapping) and hook == "npu_register_ops":
        raise TypeError(f"it must add to `kernels` and return None, not {answer!r}")
    if answer is not None and hook in _PLAIN_ANSWERS:
        kinds, wanted = _PLAIN_ANSWERS[hook]
        if not isinstance(answer, kinds):
            raise TypeError(f"it must return {wanted} or None, not {answer!r}")
        return Unfused(f"plugin {plugin!r} declines it") if answer is False else answer
    expected = _ANSWERS.get(hook)
    if answer is None or expected is None:
        return answer
    if not isinstance(answer, expected):
        raise TypeError(f"it must return a {expected.__name__} or None, not {answer!r}")
    if isinstance(answer, GuardRule):
        _check_guard(answer)
    if isinstance(answer, GuardRule | Plan):
        return replace(answer, plugin=plugin)
    assert isinstance(answer, Rule)
    if hook == "npu_fallback_policy" and answer.where not in ("device", "cpu", "nowhere", "pieces"):
        raise ValueError(f"where must be 'device', 'cpu', 'nowhere' or 'pieces', not {answer.where!r}")
    if not (
        isinstance(answer.checks, Mapping) and all(isinstance(each, Check | None) for each in answer.checks.values())
    ):
        raise TypeError(f"checks must map names to a Check or None, not be {answer.checks!r}")
    checks = {name: check and replace(check, plugin=plugin) for name, check in answer.checks.items()}
    return replace(answer, plugin=plugin, checks=checks)


def _accountable(function: Callable[..., Any], plugin: str, hook: str) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return _signed(function(*arguments, **keywords), plugin, hook)
        except ConfigError:
            raise  # the user's mistake, not the plugin's
        except Exception as error:
            raise failure(plugin, hook, error) from error

    return call


def _accountable_wrapper(function: Callable[..., Any], plugin: str, hook: str, *, one: bool) -> Callable[..., Any]:
    """A wrapper returns the hook's one answer, or the list of all. Those that it passes on keep their plugin."""

    def checked(answer: Any) -> Any:
        return _signed(answer, getattr(answer, "plugin", None) or plugin, hook)

    def call(*arguments: Any, **keywords: Any) -> Generator[None, Any, Any]:
        try:
            result = yield from function(*arguments, **keywords)
            return checked(result) if one else [checked(answer) for answer in result if answer is not None]
        except (ConfigError, PluginError):
            raise
        except Exception as error:
            raise failure(plugin, hook, error) from error

    return call


def _hold_to_account(caller: pluggy.HookCaller, impl: pluggy.HookImpl, plugin: str) -> None:
    hook = caller.name
    if caller.spec is None:
        if not impl.optionalhook:
            raise PluginError(f"Plugin {plugin!r} implements {hook!r}, which is no hook.{did_you_mean(hook, _HOOKS)}")
    elif impl.hookwrapper:
        raise PluginError(f"Plugin {plugin!r} wraps {hook} in the old style. Use @hookimpl(wrapper=True).")
    elif not impl.wrapper:
        impl.function = _accountable(impl.function, plugin, hook)  # type: ignore[misc]
    elif hook == "npu_register_ops":
        raise PluginError(f"Plugin {plugin!r} cannot wrap {hook}. Its `kernels` already hold those of lower plugins.")
    else:
        one = caller.spec.opts["firstresult"]
        impl.function = _accountable_wrapper(impl.function, plugin, hook, one=one)  # type: ignore[misc]


class Plugins:
    """The installed plugins, less the disabled ones, plus any given. A later one outranks an earlier one."""

    def __init__(self, extra: Iterable[object] = ()) -> None:
        self._manager = pluggy.PluginManager(_GROUP)
        self._manager.add_hookspecs(hookspecs)
        self.hook = self._manager.hook
        self.loaded: list[PluginInfo] = []
        self.disabled = config.disabled_plugins()
        for name in self.disabled - _installed().keys():
            raise ConfigError(
                f"NPU_EMU_DISABLE_PLUGINS names {name!r}, which is not installed.{did_you_mean(name, _installed())} "
                f"Installed: {', '.join(_installed())}."
            )
        for name, point in _installed().items():
            if name not in self.disabled:
                try:
                    plugin = point.load()
                except Exception as error:
                    raise failure(name, f"the import of {point.value}", error) from error
                self._add(plugin, name, _origin(point))
        for plugin in extra:
            name = getattr(plugin, "__name__", type(plugin).__name__)
            self._add(plugin, f"{name}#{len(self.loaded)}" if self._manager.has_plugin(name) else name, "npu_emu.use")

    def _add(self, plugin: object, name: str, origin: str) -> None:
        try:
            self._manager.register(plugin, name)
        except (pluggy.PluginValidationError, ValueError) as error:
            raise PluginError(f"Plugin {name!r} cannot be registered: {error}") from None
        callers = self._manager.get_hookcallers(plugin) or []
        for hook in set(_HOOKS).intersection(dir(plugin)).difference(caller.name for caller in callers):
            if self._manager.parse_hookimpl_opts(plugin, hook) is None and callable(getattr(plugin, hook)):
                raise PluginError(f"Plugin {name!r} defines {hook} without @hookimpl, so it would never be called.")
        for caller in callers:
            for impl in caller.get_hookimpls():
                if impl.plugin is plugin:
                    _hold_to_account(caller, impl, name)
        self.loaded.append(PluginInfo(name, origin, tuple(caller.name for caller in callers)))

    def name_of(self, plugin: object) -> str | None:
        """The name under which a module or an object is loaded, if it is."""
        return self._manager.get_name(plugin)

    def call_lowest_first(self, hook: str, **arguments: Any) -> None:
        for impl in getattr(self.hook, hook).get_hookimpls():
            impl.function(
                *(arguments[name] for name in impl.argnames),
                **{name: arguments[name] for name in impl.kwargnames if name in arguments},
            )

    def implement(self, hook: str) -> bool:
        return any(hook in plugin.hooks for plugin in self.loaded)


def catalog(extra: Iterable[object] = ()) -> Catalog:
    """The named chips. Plugins are loaded only if the shipped ones do not settle a question."""
    return Catalog(lambda: [path for paths in Plugins(extra).hook.npu_soc_profiles() for path in paths])
