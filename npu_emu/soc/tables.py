"""Tab-separated tables of facts. Lines starting with `#` give their source and explain their columns."""

from __future__ import annotations

import csv
import io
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


@cache
def rows(path: Path, *required: str) -> tuple[Row, ...]:
    try:
        file = io.StringIO(document.read_bytes(path, MAX_BYTES).decode("utf-8-sig"), newline="")
        lines = (line for line in file if line.strip() and not line.startswith("#"))
        reader = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE, restval="")
        table = tuple(reader)
    except UnicodeError:
        raise ProfileError(f"{path}: cannot read the table. Save it as UTF-8 text.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise ProfileError(f"{path}: cannot read the table: {error}") from None
    for column in required:
        if column not in (reader.fieldnames or ()):
            raise ProfileError(f"{path}: the table has no column {column!r}; columns are separated by tabs.")
    return table


@cache
def index(path: Path, *columns: str) -> Mapping[tuple[str, ...], Row]:
    """The rows of a tab-separated table by their values in `columns`. Each file is read once."""
    return {tuple(row[column] for column in columns): row for row in rows(path, *columns)}


class Fact(Struct, frozen=True):
    """One row of a table of facts."""

    name: str
    value: str
    confidence: Confidence
    source: str

    @property
    def items(self) -> list[str]:
        """The members of a value that is a comma-separated list."""
        return [item.strip() for item in self.value.split(",") if item.strip()]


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
                if wanted in row["families"].split(","):
                    fact = _fact(path, row)
                    found |= {(op, fact.name.partition("=")[0]): fact for op in row.get("op", "").split(",")}
    return found
