"""The markers that select, skip or expect failure by chip."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pytest

from npu_emu import findings, manager
from npu_emu.errors import ConfigError, PluginError, did_you_mean
from npu_emu.soc import loader
from npu_emu.soc.profile import Facts, Profile
from npu_emu.testing._pytest import MARKERS

_XFAIL_OPTIONS = ("raises", "strict", "run")

_Test = Callable[[Profile], bool]


def _chip_test(name: object, root: Path) -> _Test:
    """A chip's name or alias stands for all its variants."""
    if not isinstance(name, str | int | Path):
        raise ConfigError(f"Give each chip as an argument of its own, not {name!r}.")
    spelling = str(name).strip()
    if spelling in Facts.__struct_fields__:
        raise ConfigError(f"{spelling!r} is a profile key, so it needs a value, as in {spelling}=True.")
    is_path = spelling.lower().endswith((".yaml", ".yml"))
    wanted = manager.catalog().load(root / Path(spelling).expanduser() if is_path else spelling)
    any_variant = is_path or loader._short(spelling) in map(loader._short, (wanted.name, *wanted.aliases))
    return lambda profile: profile.file == wanted.file and (any_variant or profile.device_name == wanted.device_name)


def _key_test(marker: str, key: str, wanted: Any) -> _Test:
    if key not in Facts.__struct_fields__:
        hint = did_you_mean(key, [*Facts.__struct_fields__, "reason"])
        raise ConfigError(f"{key!r} is no profile key.{hint} `npu-emu socs CHIP` lists the keys.")
    if callable(wanted):
        return lambda profile: bool(wanted(getattr(profile, key)))
    try:
        choices = wanted if isinstance(wanted, list | set | frozenset) else [wanted]
        values = [loader._convert(Path(marker), key, each, loader._FACT_TYPES[key]) for each in choices]
    except ConfigError as error:
        raise ConfigError(str(error).removeprefix(f"{marker}: ")) from None
    return lambda profile: getattr(profile, key) in values


class _Condition:
    """A marker holds for a chip that is any of those named and has all of the values given."""

    def __init__(self, mark: pytest.Mark, chip_test: Callable[[object], _Test]) -> None:
        keys = dict(mark.kwargs)
        reason = keys.pop("reason", None)
        self.options = {name: keys.pop(name) for name in _XFAIL_OPTIONS if name in keys and mark.name == "xfail_soc"}
        if not mark.args and not keys:
            raise ConfigError(f"Name a chip or a profile key, as in {mark.name}('310b') or {mark.name}(dvm=True).")
        self._chips = [chip_test(name) for name in mark.args]
        self._keys = [_key_test(mark.name, key, value) for key, value in keys.items()]
        values = (f"{key}={'...' if callable(value) else repr(value)}" for key, value in keys.items())
        self.reason = reason or f"{mark.name}({', '.join([*map(repr, mark.args), *values])})"

    def holds(self, profile: Profile) -> bool:
        named = not self._chips or any(test(profile) for test in self._chips)
        return named and all(test(profile) for test in self._keys)


def _mark(item: pytest.Item, conditions: dict[str, list[_Condition]], own: Profile, chips: Sequence[Profile]) -> bool:
    """Give the item pytest's own markers. Returns whether to keep it."""
    only = conditions["only_soc"]
    if unmet := next((each for each in only if not each.holds(own)), None):
        if any(all(each.holds(chip) for each in only) for chip in chips):
            return False
        item.add_marker(pytest.mark.skip(reason=unmet.reason))  # a test that runs nowhere must stay in sight
    for each in conditions["skip_soc"]:
        if each.holds(own):
            item.add_marker(pytest.mark.skip(reason=each.reason))
    for each in conditions["xfail_soc"]:
        if each.holds(own):
            # Where the run keeps going, the chip's refusal is recorded and the test passes.
            options: dict[str, Any] = each.options | ({"strict": False} if findings.keep_going else {})
            item.add_marker(pytest.mark.xfail(reason=each.reason, **options))
    return True


def apply(
    config: pytest.Config, items: list[pytest.Item], chip_of: Callable[[pytest.Item], Profile], chips: Sequence[Profile]
) -> None:
    """Act on our markers. `chips` are all those of the run."""
    remembered = cache(lambda name: _chip_test(name, config.rootpath))

    def chip_test(name: object) -> _Test:
        return remembered(name) if isinstance(name, str) else _chip_test(name, config.rootpath)

    kept, dropped = list[pytest.Item](), list[pytest.Item]()
    for item in items:
        conditions: dict[str, list[_Condition]] = {name: [] for name in MARKERS}
        for mark in (mark for mark in item.iter_markers() if mark.name in MARKERS):
            try:
                conditions[mark.name].append(_Condition(mark, chip_test))
            except (ConfigError, PluginError) as error:
                complaint = f"{item.nodeid.partition('[')[0]}: marker {mark.name}: {error}"
                if not hasattr(config, "workeroutput"):
                    raise pytest.UsageError(complaint) from None
                config.workeroutput["npu_emu_misuse"] = complaint  # xdist takes an exception here for a crash
                items.clear()
                return
        (kept if _mark(item, conditions, chip_of(item), chips) else dropped).append(item)
    if dropped:
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept
