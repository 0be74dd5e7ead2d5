"""Tab-separated tables of facts. Lines starting with `#` give their source and explain their columns."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import cast, get_args

from msgspec import Struct

from npu_emu.errors import ProfileError
from npu_emu.findings import Confidence
from npu_emu.soc import document

Row = Mapping[str, str]

MAX_BYTES = 8 << 20

_PACKAGE = Path(__file__).parent.parent
SOCS = _PACKAGE / "socs" if (_PACKAGE / "socs").is_dir() else _PACKAGE.parent / "socs"
"""The shipped profiles: inside the package when installed, beside it in a checkout."""


def _cells(path: Path) -> list[list[str]]:
    """The header and the rows. A spreadsheet puts quotes around a cell that holds a comma, even in a comment."""
    try:
        text = document.read_bytes(path, MAX_BYTES).decode("utf-8-sig")
        lines = (line for line in io.StringIO(text, newline="") if line.strip() and not line.startswith(("#", '"#')))
        return [list(map(str.strip, cells)) for cells in csv.reader(lines, delimiter="\t", strict=True)]
    except UnicodeError:
        raise ProfileError(f"{path}: cannot read the table. Save it as UTF-8 text.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise ProfileError(f"{path}: cannot read the table: {error}") from None


@cache
def _table(path: Path) -> tuple[list[str], tuple[Row, ...]]:
    titles, *body = _cells(path) or [[]]
    header = [title.lower() for title in titles]
    blanks = [""] * len(header)  # a row may leave its last cells out
    return header, tuple(dict(zip(header, cells + blanks, strict=False)) for cells in body)


def rows(path: Path, *required: str) -> tuple[Row, ...]:
    header, table = _table(path)
    for column in required:
        if column not in header:
            raise ProfileError(f"{path}: the table has no column {column!r}; columns are separated by tabs.")
    return table


@cache
def index(path: str | os.PathLike[str], *columns: str) -> Mapping[tuple[str, ...], Row]:
    """The rows of a tab-separated table by their values in `columns`. Each file is read once in a process.

    Column names are in lower case.
    """
    return {tuple(row[column] for column in columns): row for row in rows(Path(path), *columns)}


def _items(cell: str) -> list[str]:
    return [item.strip() for item in cell.split(",") if item.strip()]


class Fact(Struct, frozen=True):
    """One row of a table of facts."""

    name: str
    value: str
    confidence: Confidence
    source: str

    @property
    def items(self) -> list[str]:
        """The members of a value that is a comma-separated list."""
        return _items(self.value)


def _fact(path: Path, row: Row) -> Fact:
    if row["confidence"] not in get_args(Confidence):
        raise ProfileError(
            f"{path}: the fact {row['fact']!r} has the confidence {row['confidence']!r}. "
            f"Valid values: {', '.join(get_args(Confidence))}."
        )
    return Fact(row["fact"], row["value"], cast(Confidence, row["confidence"]), row["source"])


@cache
def facts(paths: tuple[Path, ...], family: str, *further_columns: str) -> Mapping[tuple[str, str], Fact]:
    """One family's facts by operator and name. The operator is "" in a table without an `op` column.

    A row that names the family outranks one for `*`. A fact named `a=b` is found as `a`.
    """
    found: dict[tuple[str, str], Fact] = {}
    for path in paths:
        table = rows(path, *further_columns, "fact", "families", "value", "confidence", "source")
        for wanted in ("*", family):
            for row in table:
                if wanted in _items(row["families"]):
                    fact = _fact(path, row)
                    found |= {(op, fact.name.partition("=")[0]): fact for op in _items(row.get("op", "")) or [""]}
    return found
