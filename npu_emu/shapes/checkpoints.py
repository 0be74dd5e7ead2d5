"""Tells a user's real checkpoints from other files, so that a run with shapes only spares them."""

from __future__ import annotations

import io
import os
import time
from contextlib import suppress
from fnmatch import fnmatch
from typing import Any

from npu_emu.shapes import stand_ins

STUB = b"npu-emu computed only shapes in the run that wrote this file, so it holds no weights.\n"
SUFFIX = ".shapes-only"

_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".distcp", ".gguf", ".onnx", ".npy", ".npz", ".pkl", ".h5")
_MAGIC = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # of torch.save and pickle
_COMPANIONS = (
    "*config.json",
    "*.index.json",
    "*token*",
    "vocab.*",
    "merges.txt",
    "*_state.json",
    ".metadata",
)
_POINTERS = "latest*"  # names the folder beside it to resume from
_UNFINISHED = ".incomplete"  # a download that the Hub's client will resume
_BEGAN = time.time()

_made: set[str] = set()
"""The files that this process has created."""


def _is_weights(path: str) -> bool:
    if path in _made or not os.path.isfile(path) or path.endswith((SUFFIX, _UNFINISHED)):
        return False
    with suppress(OSError), io.FileIO(path) as file:
        start = file.read(len(STUB))
        is_safetensors = start[4:10] == b'\0\0\0\0{"'
        return start != STUB and (path.endswith(_WEIGHTS) or start.startswith(_MAGIC) or is_safetensors)
    return False


def _has_weights(folder: str) -> bool:
    names = os.listdir(folder) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ()
    return any(_is_weights(os.path.join(folder, name)) for name in names if name.endswith(_WEIGHTS))


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path)) if isinstance(path, str | bytes | os.PathLike) else ""


def is_kept(path: Any) -> bool:
    """Whether it is saved weights, a file that says how to load those beside it, or a folder with weights below."""
    if not (path := _absolute(path)) or path in _made:
        return False
    if os.path.isdir(path):
        return any(_has_weights(folder) for folder, _, _ in os.walk(path))
    folder, name = os.path.split(path)
    if fnmatch(name, _POINTERS) and os.path.exists(path) and is_kept(folder):
        return True
    return _is_weights(path) or (any(fnmatch(name, each) for each in _COMPANIONS) and _has_weights(folder))


def stays(path: Any) -> bool:
    """Whether it may not be moved. A download that has just ended may, since it is given its name that way."""
    if not os.path.exists(_absolute(path)) or not is_kept(path):
        return False
    return os.path.isdir(path) or os.lstat(path).st_mtime < _BEGAN or os.fsdecode(path).endswith(_WEIGHTS)


def spared(path: Any) -> None:
    stand_ins.tell(
        "checkpoint", "checkpoint_kept", f"{os.fsdecode(path)} is part of a real checkpoint, and was left as it is."
    )


def for_writing(path: Any) -> Any:
    """The path itself, or one beside it if a real checkpoint is there."""
    if not os.path.isdir(_absolute(path)) and is_kept(path):
        spared(path)
        return os.fsdecode(path) + SUFFIX
    if (absolute := _absolute(path)) and not os.path.lexists(absolute):
        _made.add(absolute)
    return path


def moved(source: Any, target: Any) -> None:
    """What this process has made stays its own under another name."""
    source, target = _absolute(source), _absolute(target)
    _made.update([target + each[len(source) :] for each in _made if (each + os.sep).startswith(source + os.sep)])
