"""Compiles the C++ sources for the installed torch, once, into a cache that concurrent processes share.

This does not import torch, so that `npu-emu check` can build without that cost.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from npu_emu import config, versions
from npu_emu.errors import BuildError


class Target(NamedTuple):
    """One shared library."""

    title: str
    sources: Path
    units: int
    """Parsing torch's headers is half of the work, so the sources are compiled in few, large units."""
    flags: tuple[str, ...] = ()


DEVICE = Target("the native layer", Path(__file__).parent / "src", 2)
HCCL = Target("the hccl backend", Path(__file__).parent / "hccl", 1, ("-O0",))  # it only forwards calls

_FLAGS = (
    "-O2",
    "--param=inline-unit-growth=100",  # g++ otherwise stops inlining torch's accessors in units this large
    "-DNDEBUG",
    "-std=c++20",
    "-fPIC",
    "-fopenmp-simd",
    "-fno-plt",
    "-fvisibility=hidden",
    "-D_GLIBCXX_USE_CXX11_ABI=1",
)


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} cannot be split into words: {error}.") from None


def _extra_flags() -> list[str]:
    return _words("NPU_EMU_CXXFLAGS")


def compiler() -> list[str]:
    """The command that runs the C++ compiler."""
    chosen = _words("CXX")
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return command
    problem = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise BuildError(
        f"npu-emu needs a C++20 compiler to build its native layer, and {problem}. Install g++ 11 or later, "
        "as with `apt-get install g++`, `dnf install gcc-c++` or `conda install cxx-compiler`, or point CXX at one."
    )


def _fingerprint(target: Target) -> str:
    flags = _FLAGS + target.flags
    digest = hashlib.sha256(repr((versions.COMMIT, platform.machine(), flags, _extra_flags())).encode())
    for source in sorted([*target.sources.glob("*.cpp"), *target.sources.glob("*.h")]):
        digest.update(source.read_bytes())
    return f"torch-{versions.VERSION}-{digest.hexdigest()[:16]}"


def _built(folder: Path, fingerprint: str) -> Path | None:
    """A finished library. Its name ends in its checksum, since loading a truncated one would crash."""
    with suppress(OSError):  # somebody else's folder, or one that is being cleared
        for library in folder.glob(f"{fingerprint}-*.so"):
            if config.is_private(folder) and config.is_private(library) and library.stem.endswith(_checksum(library)):
                return library
    return None


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def _run(command: list[str], source: str | None = None) -> None:
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
    if done.returncode:
        output = "\n".join(done.stderr.splitlines()[:60])
        raise BuildError(
            f"npu-emu could not build its native layer, which needs a C++20 compiler.{versions.untested()}\n"
            f"$ {shlex.join(command)}\n{output}"
        )


def _compile(target: Target, command: list[str], scratch: Path) -> Path:
    names = sorted(source.name for source in target.sources.glob("*.cpp"))
    objects = [str(scratch / f"{unit}.o") for unit in range(target.units)]

    def compile_unit(unit: int) -> None:
        includes = "".join(f'#include "{name}"\n' for name in names[unit :: target.units])
        paths = ["-iquote", str(target.sources), "-isystem", str(versions.FOLDER / "include")]
        flags = *_FLAGS, *target.flags, *_extra_flags()
        _run([*command, *flags, *paths, "-x", "c++", "-c", "-", "-o", objects[unit]], includes)

    with ThreadPoolExecutor(target.units) as pool:
        list(pool.map(compile_unit, range(target.units)))
    library = scratch / "library.so"
    _run(
        [
            *command,
            "-shared",
            *_extra_flags(),
            *objects,
            f"-L{versions.FOLDER / 'lib'}",
            "-lc10",
            "-ltorch_cpu",
            "-o",
            str(library),
        ]
    )
    library.chmod(0o755)
    return library


def library_path(target: Target = DEVICE) -> Path:
    """The built library, compiled now if need be."""
    try:
        fingerprint, folders = _fingerprint(target), (config.cache_dir(), config.spare_cache_dir())
        for folder in folders:
            if library := _built(folder, fingerprint):
                return library
        return _build(target, fingerprint, folders)
    except OSError as error:  # a full disk, say
        raise BuildError(f"npu-emu could not build {target.title}: {error}.") from None


def _build(target: Target, fingerprint: str, folders: tuple[Path, Path]) -> Path:
    from filelock import FileLock

    command = compiler()
    if not (usable := config.writable_cache_dir()):
        raise BuildError(
            f"npu-emu needs a folder that only you can write to, and {folders[0]} is none. Set NPU_EMU_CACHE_DIR."
        )
    with FileLock(usable / f"{fingerprint}.lock"):
        if library := _built(usable, fingerprint):
            return library
        instead = "" if usable == folders[0] else f", since {folders[0]} is read-only or open to others"
        print(
            f"npu-emu: building {target.title} for torch {versions.VERSION} in {usable}{instead}. "
            "This happens once and takes under a minute.",
            file=sys.stderr,
            flush=True,
        )
        for abandoned in usable.glob(f"{fingerprint}.build*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{fingerprint}.build", dir=usable) as scratch:
            library = _compile(target, command, Path(scratch))
            return library.replace(usable / f"{fingerprint}-{_checksum(library)}.so")
