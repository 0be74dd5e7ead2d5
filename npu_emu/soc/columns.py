"""The columns of each table that a profile names, and the checks of a user's table that need no torch.

A row that a shipped table has too is not checked. A test has done that, and the row may be for another torch.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from itertools import product
from pathlib import Path
from typing import get_args

from msgspec import Struct

from npu_emu.errors import ErrorCode, Stage
from npu_emu.findings import Confidence
from npu_emu.soc import tables
from npu_emu.soc.releases import Version
from npu_emu.soc.tables import Row


class _Columns(Struct, frozen=True):
    shipped: str
    """The pattern of the shipped files."""
    key: tuple[str, ...]
    """Of the rows that agree in these and in their family, one applies."""
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    words: Mapping[str, Collection[str]] = {}
    """The values of each column that takes only a few."""


_BOUNDS = ("since", "until")
"""Any table may have these columns."""
_DEVICES = ("wrapper", "kernel", "nobody", "")
_FACT = ("families", "value", "confidence", "source")
_CONFIDENCE = {"confidence": get_args(Confidence)}
TABLES = {
    "operator_table": _Columns(
        "aten.tsv",
        ("op", "layout"),
        optional=("runs", "devices", "host_args", "moved_args"),
        words={"runs": ("device", "cpu", ""), "devices": _DEVICES},
    ),
    "npu_operator_table": _Columns("custom_ops.tsv", ("schema",), optional=("devices",), words={"devices": _DEVICES}),
    "autocast_table": _Columns(
        "autocast.tsv", ("op",), ("policy",), words={"policy": ("lower", "fp32", "fp32_result", "widest", "banned")}
    ),
    "kernel_table": _Columns(
        "kernels.tsv",
        ("op", "when"),
        ("families", "kernel", "arguments"),
        ("bypass", "refuses", "error", "empty"),
        {"when": ("scalar", "fused", "no_dtype", "filled", "same_size", "")},
    ),
    "dtype_table": _Columns(
        "dtypes.tsv",
        ("kernel", "parameters"),
        ("families", "dtypes", "evidence"),
        ("rank", "source", "disputed", "promotes", "caveat", "subject"),
        {
            "evidence": ("source", "document", "weak"),
            "promotes": ("yes", "no", ""),
            "caveat": ("undocumented", "reported", "absent", ""),
        },
    ),
    "legacy_table": _Columns("legacy_only.tsv", ("op",), optional=("aclop",)),
    "format_table": _Columns(
        "formats.tsv",
        ("op",),
        optional=("takes_internal", "function", "aclop", "keeps_format"),
        words={"takes_internal": ("legacy", "never", "aclnn", ""), "keeps_format": ("yes", "")},
    ),
    "condition_tables": _Columns(
        "conditions/*.tsv",
        ("op", "id"),
        ("families", "holds", "confidence", "source"),
        ("keeps", "breaks", "host", "casts", "gives", "stage", "code", "kernel", "text", "wording", "advice"),
        {
            **_CONFIDENCE,
            "stage": (*get_args(Stage), ""),
            "code": (*ErrorCode.__members__, ""),
            "host": ("refuses", "differs", ""),
        },
    ),
    "fused_tables": _Columns("fused/*.tsv", ("op", "fact"), _FACT, words=_CONFIDENCE),
    "collective_table": _Columns("collectives.tsv", ("fact",), _FACT, words=_CONFIDENCE),
}
"""By profile key."""


@cache
def shipped_files(key: str) -> tuple[Path, ...]:
    return tuple(sorted((tables.SOCS / "tables").glob(TABLES[key].shipped)))


@cache
def extracted_files() -> dict[str, Path]:
    """The generated condition tables, by operator. Each is read at its operator's first call."""
    return {path.stem: path for path in sorted((tables.SOCS / "tables" / "conditions" / "extracted").glob("*.tsv"))}


def extracted_file(op: str) -> Path | None:
    return extracted_files().get(op.removeprefix("aten::").partition(".")[0].strip("_"))


def shipped_rows(key: str) -> list[Row]:
    return [row for path in shipped_files(key) for row in tables.rows(path)]


@cache
def _is_shipped(path: Path) -> bool:
    return path.is_relative_to(tables.SOCS)


def own_files(paths: Path | Iterable[Path]) -> list[Path]:
    return [path for path in ([paths] if isinstance(paths, Path) else paths) if not _is_shipped(path)]


def misplaced_files(key: str, paths: Path | Iterable[Path]) -> list[Path]:
    given = [paths] if isinstance(paths, Path) else list(paths)
    return [path for path in given if path not in (*shipped_files(key), *own_files(given))]


def _content(row: Row) -> frozenset[tuple[str, str]]:
    return frozenset(item for item in row.items() if item[1])


def own_rows(key: str, path: Path) -> list[Row]:
    shipped = set(map(_content, shipped_rows(key)))
    return [row for row in tables.rows(path) if _content(row) not in shipped]


def _check_header(columns: _Columns, path: Path) -> None:
    """A column of the user's own, such as `notes`, is let be."""
    header, known = tables.header(path), (*columns.key, *columns.required, *columns.optional, *_BOUNDS)
    missing = [column for column in known if column not in header]
    for title in header:
        if title not in known and difflib.get_close_matches(title, missing, cutoff=0.75):
            header.require("column", title, missing)
    tables.rows(path, *columns.key, *columns.required)


def _check_cells(columns: _Columns, row: Row) -> None:
    if row.surplus and not row.surplus.startswith("#"):
        raise row.error("the row has more cells than the table has columns. Look for a stray tab.")
    for column in (*columns.key, "families"):
        if column in row and not row.listed(column) and column not in columns.words:
            raise row.error(f"the cell {column!r} is empty. Cells are separated by tabs, not by spaces or commas.")
    for column in filter(row.get, _BOUNDS):
        try:
            Version.parse(row[column])
        except ValueError as error:
            raise row.error(f"the cell {column!r}: {error}.") from None
    for column in columns.words.keys() & row.keys():
        row.require(column, row[column], columns.words[column])


def _subjects(columns: _Columns, row: Row) -> Iterator[tuple[str, ...]]:
    """What a row gives a value for. The family comes first."""
    cells = {column: row.listed(column) or [""] for column in columns.key}
    if "schema" in cells:
        cells["schema"] = [row["schema"].partition("(")[0]]
    if "fact" in cells:
        cells["fact"] = [row["fact"].partition("=")[0]]
    return product(row.listed("families") or ["*"], *cells.values())


def _outranked(columns: _Columns, path: Path) -> Iterator[tuple[Row, Row]]:
    """Each row that others hide wholly, with one of those. The last row wins, but of routes the first."""
    are_routes = "when" in columns.key
    winners: dict[tuple[str, ...], Row] = {}

    def winner(family: str, *key: str) -> Row | None:
        families = (family,) if "fact" in columns.key else (family, "*")  # a family's own fact outranks one for all
        keys = (key, (*key[:-1], "")) if are_routes else (key,)  # a route without a condition always fits
        return next(filter(None, (winners.get((each, *rest)) for each in families for rest in keys)), None)

    for row in tables.rows(path)[:: 1 if are_routes else -1]:
        subjects = list(_subjects(columns, row))
        rivals = [winner(*subject) for subject in subjects]
        if all(rivals) and (rival := rivals[0]) and rival != row:
            yield row, rival
        for subject in () if any(map(row.get, _BOUNDS)) else subjects:  # it leaves the other releases to others
            winners.setdefault(subject, row)


def check(key: str, path: Path, check_family: Callable[[Row, str], None]) -> None:
    """Raise for the first row of a user's table that is malformed, is for no chip, or is hidden by another."""
    columns = TABLES[key]
    _check_header(columns, path)
    own = {row.line: row for row in own_rows(key, path)}
    for row in own.values():
        _check_cells(columns, row)
        for family in row.listed("families"):
            check_family(row, family)
    for row, rival in _outranked(columns, path):
        if row.line in own:
            raise row.error(f"this row never applies, because the one on line {rival.line} outranks it. Keep one.")
