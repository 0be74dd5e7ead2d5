"""The options of `npu-emu check`, and their defaults under `[tool.npu-emu]` in pyproject.toml."""

from __future__ import annotations

import difflib
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from npu_emu.errors import ConfigError
from npu_emu.findings import Kind
from npu_emu.report import chips, ignores, parsing
from npu_emu.report.model import FAILING
from npu_emu.soc.profile import Size

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TABLE = "tool.npu-emu"
_LARGEST_FILE = Size(1 << 20)
_MOST_DOTS = 1000  # in one line. The parser's time and memory grow with the square of a dotted key's length.
STDOUT = Path("-")
"""In place of a file to write."""


@dataclass(frozen=True)
class Options:
    """Each but `root` is a key of the table, with hyphens, and each key but `ignore` is a flag too."""

    root: Path
    """The project's folder, from which ignore rules and the baseline spell paths."""
    soc: Sequence[str] = ()
    fail_on: Sequence[Kind] = FAILING
    timeout: float | None = None
    transfer: bool = False
    stop_on_error: bool = False
    baseline: Path | None = None
    json: Path | None = None
    html: Path | None = None
    junit: Path | None = None
    ignore: Sequence[ignores.Rule] = ()


KEYS = [each.name for each in fields(Options) if each.name != "root"]


def parse(key: str, value: Any, folder: Path) -> Any:
    """The value of a key or a flag. Paths start from `folder`."""
    match key:
        case "soc":
            names = [chips.from_folder(folder, name) for name in parsing.words(value)]
            chips.named(names)  # so that the error for an unknown chip says where it was named
            return names
        case "fail_on":
            return parsing.kinds(value)
        case "timeout":
            return parsing.seconds(value)
        case "transfer" | "stop_on_error":
            return parsing.converted(value, bool)
        case "ignore":
            return ignores.parse(value, folder)
    path = parsing.converted(value, str)
    if not path or "\0" in path:
        raise ConfigError(f"Expected the path of a file, not {path!r}.")
    return STDOUT if path == str(STDOUT) else folder / os.path.expanduser(path)


def _document(path: Path) -> dict[str, Any]:
    """A file that does not mention us counts as empty, even if it is broken."""
    content = parsing.read_bytes(path, _LARGEST_FILE)
    if not re.search(rb"\bnpu", content.replace(b"\0", b""), re.IGNORECASE):  # UTF-16 has zeros between the letters
        return {}
    for number, line in enumerate(content.splitlines(), 1):
        if line.count(b".") > _MOST_DOTS:
            raise ConfigError(f"line {number} holds more than {_MOST_DOTS} dots.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise ConfigError(f"TOML must be saved as UTF-8, and byte {error.start} is not.") from None
    except RecursionError:
        raise parsing.too_deep() from None
    except ValueError as error:
        raise ConfigError(f"not valid TOML: {error}.") from None


def _spelling(title: str) -> str:
    return title.lower().replace("_", "-")


def _our_table(document: dict[str, Any]) -> Any:
    """None if there is none. One that is merely misspelt is an error, since its settings would be lost in silence."""
    tables = {
        f"{outer}.{name}": table
        for outer, tools in document.items()
        if isinstance(tools, dict)
        for name, table in tools.items()
    }
    ours = [title for title in tables if _spelling(title) == _TABLE]
    if len(ours) > 1:
        raise ConfigError(f"[{ours[0]}] and [{ours[1]}] are the same table. Merge them.")
    if ours:
        return tables[ours[0]]
    if isinstance(halved := tables.get("tool.npu"), dict) and "emu" in halved:
        raise ConfigError(f"did you mean [{_TABLE}] by [tool.npu.emu]?")
    titles = {_spelling(title): title for title in tables}
    if near := difflib.get_close_matches(_TABLE, titles, n=1, cutoff=0.85):
        raise ConfigError(f"did you mean [{_TABLE}] by [{titles[near[0]]}]?")
    if "npu-emu" in document:
        raise ConfigError(f"did you mean [{_TABLE}] by [npu-emu]?")
    return None


def _options(table: Any, folder: Path) -> Options:
    with parsing.within(f"[{_TABLE}]"):
        given = parsing.with_known_keys(table, KEYS)
    for key, value in given.items():
        with parsing.within(f"[{_TABLE}] {key.replace('_', '-')}"):
            given[key] = parse(key, value, folder)
    return Options(root=folder, **given)


def load(start: Path) -> Options:
    """The nearest table in the folder `start` or above it, within the repository.

    Without one, the project's folder is the nearest with a pyproject.toml, or else the top of the repository.
    """
    roots = []
    for folder in (start, *start.parents):
        if os.path.isfile(path := folder / "pyproject.toml"):
            with parsing.within(path):
                if (table := _our_table(_document(path))) is not None:
                    return _options(table, folder)
            roots.append(folder)
        if os.path.exists(folder / ".git"):
            roots.append(folder)
            break
    return Options(root=roots[0] if roots else start)
