"""The profile's two tables as values: which kernel an operator reaches, and what that kernel takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from npu_emu.api import Evidence, Profile, ProfileError, read_table

# Each dtype that CANN knows: its name in the tables, in torch and in CANN's errors.
_NAMES = (
    ("f16", "float16", "DT_FLOAT16"),
    ("bf16", "bfloat16", "DT_BFLOAT16"),
    ("f32", "float32", "DT_FLOAT"),
    ("f64", "float64", "DT_DOUBLE"),
    ("bool", "bool", "DT_BOOL"),
    *((f"i{bits}", f"int{bits}", f"DT_INT{bits}") for bits in (8, 16, 32, 64)),
    *((f"u{bits}", f"uint{bits}", f"DT_UINT{bits}") for bits in (8, 16, 32, 64)),
    *((f"c{bits}", f"complex{bits}", f"DT_COMPLEX{bits}") for bits in (32, 64, 128)),
    ("e4m3", "float8_e4m3fn", "DT_FLOAT8_E4M3FN"),
    ("e5m2", "float8_e5m2", "DT_FLOAT8_E5M2"),
    ("e8m0", "float8_e8m0fnu", "DT_FLOAT8_E8M0"),
)
_TORCH_NAMES = {short: name for short, name, _ in _NAMES}
_CANN_NAMES = {f"torch.{name}": cann for _, name, cann in _NAMES}

Dtypes = tuple[torch.dtype, ...]


@dataclass(frozen=True)
class Support:
    """What one parameter of one kernel takes on one chip."""

    kernel: str
    subject: str
    """How the kernel's error names the parameter."""
    dtypes: Dtypes
    disputed: Dtypes
    binding: bool
    """Whether the evidence is strong enough to refuse on."""
    promotes: bool
    limits_rank: bool
    max_rank: int
    caveat: str
    evidence: Evidence


@dataclass(frozen=True)
class Route:
    """One way from an overload to a kernel. The fields are explained in the kernel table."""

    when: str
    kernel: str
    parameters: Mapping[str, str]
    """The kernel's parameter for each argument that reaches it."""
    supports: Mapping[str, Support]
    """By argument."""
    bypass: Dtypes
    refuses: Dtypes
    error: str


def cann_name(dtype: torch.dtype) -> str | None:
    return _CANN_NAMES.get(str(dtype))


def parse_dtype(name: str, origin: object) -> torch.dtype:
    dtype = getattr(torch, _TORCH_NAMES.get(name, name.removeprefix("torch.")), None)
    if not isinstance(dtype, torch.dtype):
        raise ProfileError(f"{origin}: {name!r} is not a dtype. Use torch's names, such as 'float16' or 'complex64'.")
    return dtype


@cache
def _dtypes(cell: str, origin: Path) -> Dtypes:
    return tuple(parse_dtype(name, origin) for name in cell.split(",") if name)


@cache
def _grouped(path: Path, family: str, *key: str) -> Mapping[str, list[Mapping[str, str]]]:
    """One family's rows by their first key column, in the table's order."""
    groups: dict[str, list[Mapping[str, str]]] = {}
    for row in read_table(path, *key, "families").values():
        if row["families"] == "*" or family in row["families"].split(","):
            groups.setdefault(row[key[0]], []).append(row)
    return groups


def kernel_names(profile: Profile) -> set[str]:
    """The kernels of every family."""
    return {kernel for (kernel,) in read_table(profile.dtype_table, "kernel")}


def _evidence(row: Mapping[str, str]) -> Evidence:
    repository, _, folder = row.get("source", "").partition(":")
    source = f"hicann/ops-{repository}: {folder}" if repository in ("math", "nn", "cv") else row.get("source", "")
    return Evidence(source, "inferred" if row["evidence"] == "weak" else "source")


def supports_of(profile: Profile, kernel: str) -> dict[str, Support]:
    """By parameter. The profile's `kernel_dtypes` replaces the list of the kernel's data, not that of its indices."""
    path, supports = profile.dtype_table, {}
    rows = _grouped(path, profile.dtype_family, "kernel", "parameters").get(kernel, [])
    for row in rows:
        for parameter in row["parameters"].split(","):
            support = Support(
                kernel=kernel,
                subject=row.get("subject") or f"Tensor {parameter}",
                dtypes=_dtypes(row["dtypes"], path),
                disputed=_dtypes(row.get("disputed", ""), path),
                binding=row["evidence"] != "weak",
                promotes=row.get("promotes") == "yes",
                limits_rank=bool(rank := row.get("rank", "")),
                max_rank=min(profile.max_rank, int(rank)) if rank.isdecimal() else profile.max_rank,
                caveat=row.get("caveat", ""),
                evidence=_evidence(row),
            )
            if kernel in profile.kernel_dtypes and row["dtypes"] == rows[0]["dtypes"]:
                support = replace(
                    support,
                    dtypes=tuple(parse_dtype(name, profile.file) for name in profile.kernel_dtypes[kernel]),
                    disputed=(),
                    binding=True,
                    caveat="",
                    evidence=Evidence(f"{profile.file}: kernel_dtypes", "source"),
                )
            supports[parameter] = support
    return supports


def routes_of(profile: Profile, op: str) -> list[Route]:
    """The routes of an overload such as `aten::add.Tensor`, in the order in which to try them."""
    path, routes = profile.kernel_table, []
    for row in _grouped(path, profile.dtype_family, "op", "when").get(op.removeprefix("aten::"), []):
        pairs = (each.partition("=") for each in row["arguments"].split(","))
        parameters = {argument: parameter or argument for argument, _, parameter in pairs}
        supports = supports_of(profile, row["kernel"])
        routes.append(
            Route(
                when=row["when"],
                kernel=row["kernel"],
                parameters=parameters,
                supports={argument: supports[name] for argument, name in parameters.items() if name in supports},
                bypass=_dtypes(row.get("bypass", ""), path),
                refuses=_dtypes(row.get("refuses", ""), path),
                error=row.get("error", ""),
            )
        )
    return routes
