"""The options of `npu-emu check`, and their defaults and ignore rules under `[tool.npu-emu]` in pyproject.toml."""

from __future__ import annotations

import difflib
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast

import msgspec

from npu_emu import manager
from npu_emu.errors import ConfigError, did_you_mean
from npu_emu.findings import Kind
from npu_emu.report import wording
from npu_emu.report.model import FAILING, KINDS, Report, Sighting

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_LARGEST_FILE = 1 << 26


@dataclass(frozen=True)
class Ignore:
    """A finding is ignored if it matches every field that is given."""

    kind: Sequence[str] = ()
    op: Sequence[str] = ()
    file: Sequence[str] = ()
    soc: Sequence[str] = ()
    message: str = ""
    reason: str = ""

    def matches(self, sighting: Sighting, root: Path) -> bool:
        finding = sighting.finding
        short = finding.op.rpartition("::")[2]
        ops = finding.op, short, *((finding.op.partition(".")[0], short.partition(".")[0]) * ("::" in finding.op))
        files = [wording.short_path(file, root) for file in (finding.file, finding.library_file) if file]
        return (
            (not self.kind or finding.kind in self.kind)
            and (not self.soc or sighting.soc in self.soc)
            and (not self.op or any(fnmatchcase(op.lower(), each.lower()) for op in ops for each in self.op))
            and (not self.file or any(_is_within(file, each) for file in files for each in self.file))
            and self.message.lower() in finding.message.lower()
        )


def _is_within(file: str, pattern: str) -> bool:
    pattern = pattern.replace("\\", "/").removeprefix("./").rstrip("/")
    return file == pattern or fnmatchcase(file, pattern) or fnmatchcase(file, f"{pattern}/*")


@dataclass(frozen=True)
class Options:
    """Each is a key of the table, with hyphens, and but for `ignore` a flag too."""

    soc: Sequence[str] = ()
    fail_on: Sequence[Kind] = FAILING
    timeout: float | None = None
    transfer: bool = False
    stop_on_error: bool = False
    baseline: Path | None = None
    json: Path | None = None
    html: Path | None = None
    junit: Path | None = None
    ignore: Sequence[Ignore] = ()
    root: Path = field(default_factory=Path.cwd)
    """The project's folder, from which ignore rules and the baseline spell paths."""


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}.") from None
    if len(content) > _LARGEST_FILE:
        raise ConfigError(f"{path}: the file is larger than {wording.size(_LARGEST_FILE)}.")
    return content


def converted(value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{error}.") from None


def words(value: Any) -> list[str]:
    """Of a list, or of a text with commas."""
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
    number = converted(value, float) if not isinstance(value, str) or value.replace(".", "", 1).isdecimal() else 0
    if not 0 < number < math.inf:
        raise ConfigError(f"Expected a number of seconds above zero, not {value!r}.")
    return number


def with_known_keys(table: Any, valid: Iterable[str]) -> dict[str, Any]:
    """Keys are taken in any letter case, and with hyphens or underscores."""
    found: dict[str, Any] = {}
    spelt = [name.replace("_", "-") for name in valid]
    for key, value in converted(table, dict[str, Any]).items():
        if (name := key.strip().lower().replace("_", "-")) not in spelt:
            raise ConfigError(f"unknown key {key!r}.{did_you_mean(key, spelt)} The keys: {', '.join(spelt)}.")
        if (name := name.replace("-", "_")) in found:
            raise ConfigError(f"the key {key!r} is given twice.")
        found[name] = value
    return found


def _chip_names(value: Any, folder: Path) -> list[str]:
    names = [str(folder / word) if word.lower().endswith((".yaml", ".yml")) else word for word in words(value)]
    for name in names:
        if name.lower() != "all":
            manager.catalog().load(name)
    return names


def _rule(table: Any, folder: Path) -> Ignore:
    given = with_known_keys(table, (each.name for each in fields(Ignore)))
    rule: dict[str, Any] = {key: converted(given[key], str) for key in ("message", "reason") if key in given}
    for key in given.keys() & {"op", "file"}:
        rule[key] = converted([given[key]] if isinstance(given[key], str) else given[key], list[str])
    if "kind" in given:
        rule["kind"] = kinds(given["kind"])
    if "soc" in given:
        profiles = map(manager.catalog().load, _chip_names(given["soc"], folder))
        rule["soc"] = [name for profile in profiles for name in (profile.name, profile.device_name)]
    conditions = [value for key, value in rule.items() if key != "reason"]
    if not conditions or not all(conditions):
        raise ConfigError("it needs a kind, op, file, soc or message, and none may be empty.")
    return Ignore(**rule)


def _rules(value: Any, folder: Path) -> list[Ignore]:
    rules = []
    for number, table in enumerate([value] if isinstance(value, dict) else converted(value, list), 1):
        try:
            rules.append(_rule(table, folder))
        except ConfigError as error:
            raise ConfigError(f"rule {number}: {error}") from None
    return rules


def _value(key: str, value: Any, folder: Path) -> Any:
    if key in ("transfer", "stop_on_error"):
        return converted(value, bool)
    if key in ("soc", "ignore"):
        return (_chip_names if key == "soc" else _rules)(value, folder)
    if key in ("fail_on", "timeout"):
        return kinds(value) if key == "fail_on" else seconds(value)
    return folder / Path(converted(value, str)).expanduser()


def _table(path: Path) -> Any:
    """Our table, or None. A file that does not mention us is none of our business, even if it is broken."""
    content = read_bytes(path)
    if not re.search(rb"\bnpu", content.replace(b"\0", b""), re.IGNORECASE):
        return None
    try:
        document = tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: TOML must be saved as UTF-8, and byte {error.start} is not.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}.") from None
    for outer, tools in document.items():
        for name, table in tools.items() if isinstance(tools, dict) else ():
            spelling = f"{outer}.{name}".lower().replace("_", "-")
            if spelling == "tool.npu-emu":
                return table
            if difflib.get_close_matches(spelling, ["tool.npu-emu"], cutoff=0.85):
                raise ConfigError(f"{path}: did you mean [tool.npu-emu] by [{outer}.{name}]?")
    if "npu-emu" in document:
        raise ConfigError(f"{path}: did you mean [tool.npu-emu] by [npu-emu]?")
    return None


def load(flags: Mapping[str, Any]) -> Options:
    """The flags, over the nearest table in this folder or above it within the repository."""
    root = None
    for folder in (Path.cwd(), *Path.cwd().parents):
        path = folder / "pyproject.toml"
        if path.is_file() and (table := _table(path)) is not None:
            return Options(**cast(Any, _defaults(path, table) | dict(flags)), root=folder)
        root = root or (folder if path.is_file() else None)
        if (folder / ".git").exists():
            root = root or folder
            break
    return Options(**flags, root=root or Path.cwd())


def _defaults(path: Path, table: Any) -> dict[str, Any]:
    key = ""
    try:
        given = with_known_keys(table, (each.name for each in fields(Options) if each.name != "root"))
        for key, value in given.items():
            given[key] = _value(key, value, path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: [tool.npu-emu]{' ' * bool(key)}{key.replace('_', '-')}: {error}") from None
    return given


def apply_ignores(report: Report, options: Options) -> None:
    for sighting in report.sightings:
        if any(rule.matches(sighting, options.root) for rule in options.ignore):
            sighting.status = "ignored"
