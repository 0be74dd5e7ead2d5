"""Reads the values that people type into flags, pyproject.toml and baselines. Each fault is a `ConfigError`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from npu_emu.errors import ConfigError, did_you_mean
from npu_emu.findings import Kind
from npu_emu.report.model import KINDS
from npu_emu.soc.profile import Size


@contextmanager
def within(place: object) -> Iterator[None]:
    """Begin any `ConfigError` of the block with the file, flag or key that it concerns."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None


def read_bytes(path: Path, limit: Size) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{error.strerror}.") from None
    if len(content) > limit:
        raise ConfigError(f"the file is larger than {limit}.")
    return content


def too_deep() -> ConfigError:
    """For a `RecursionError` of the TOML or the JSON parser. Neither raises one within the depth that this states."""
    return ConfigError("it is nested more than 100 levels deep.")


def converted(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{error}.") from None


def words(value: Any) -> list[str]:
    """The words of a list, or of a text with commas."""
    items = [str(value)] if isinstance(value, str | int) else converted(value, list[str | int])
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]


def kinds(value: Any) -> tuple[Kind, ...]:
    given = [word.lower() for word in words(value)]
    for word in given:
        if word not in (*KINDS, "all", "none"):
            hint = did_you_mean(word, KINDS)
            raise ConfigError(f"{word!r} is no kind of finding.{hint} The kinds: {', '.join(KINDS)}; all; none.")
    return tuple(kind for kind in KINDS if kind in given or "all" in given)


def seconds(value: Any) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise ConfigError(f"Expected a number of seconds above zero, not {value!r}.")
    return number


def with_known_keys(table: Any, valid: Iterable[str]) -> dict[str, Any]:
    """The table under the `valid` names. Keys are taken in any letter case, and with hyphens or underscores."""
    names = {name.replace("_", "-"): name for name in valid}
    found: dict[str, Any] = {}
    for key, value in converted(table, dict[str, Any]).items():
        name = names.get(key.strip().lower().replace("_", "-"))
        if name is None:
            raise ConfigError(f"unknown key {key!r}.{did_you_mean(key, names)} The keys: {', '.join(names)}.")
        if name in found:
            raise ConfigError(f"the key {key!r} is given twice.")
        found[name] = value
    return found
