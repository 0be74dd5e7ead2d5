"""Race detection: judges the conflicts that the native clocks turn up, and names both lines."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from npu_emu import findings
from npu_emu.core import session as sessions
from npu_emu.native import library
from npu_emu.runtime import signals, streams

_SOURCE = "Ascend/pytorch: torch_npu/npu/_stream_check.py"
_MOST_ELEMENTS = 1 << 22  # of two strided views that are compared element by element


class Access(NamedTuple):
    """`describe` in order.cpp."""

    op: str
    device: int
    stream: int
    write: bool
    stale: bool
    offset: int
    item_size: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    frames: tuple[tuple[str, int, str], ...]

    @property
    def place(self) -> findings.Place | None:
        return findings.users_place(frame[:2] for frame in self.frames)

    def __str__(self) -> str:
        stream = f"stream {self.stream}" if self.stream else "the default stream"
        place = "in the backward pass" if self.place is None else "at {}:{}".format(*self.place)
        return f"{self.op} {place} on {stream} of npu:{self.device}"

    def is_dense(self) -> bool:
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return span == math.prod(size for size, stride in zip(self.sizes, self.strides, strict=True) if stride)

    def byte_offsets(self) -> torch.Tensor:
        """Where each element starts, in ascending order."""
        offsets = torch.tensor(self.offset, device="cpu")
        for size, stride in zip(self.sizes, self.strides, strict=True):
            if stride:
                offsets = offsets[..., None] + torch.arange(size, device="cpu") * stride * self.item_size
        return offsets.flatten().sort().values


def _share_bytes(first: Access, second: Access) -> bool:
    """Their byte ranges overlap, but interleaved views such as two columns still share nothing."""
    same_view = (first.offset, first.sizes, first.strides) == (second.offset, second.sizes, second.strides)
    if first.stale or same_view or (first.is_dense() and second.is_dense()):
        return True
    if max(math.prod(first.sizes), math.prod(second.sizes)) > _MOST_ELEMENTS:
        return False  # undecided, and a missed race costs less than a false one
    ours, theirs = first.byte_offsets(), second.byte_offsets()
    starting_before_its_end = torch.searchsorted(theirs, ours + first.item_size)
    ending_by_its_start = torch.searchsorted(theirs + second.item_size, ours, right=True)
    return bool((starting_before_its_end > ending_by_its_start).any())


class MissingRecordStreamError(Exception):
    """A stream uses memory that another stream is free to hand out again."""

    def __init__(self, owner: int, use: Access) -> None:
        super().__init__(f"Missing record_stream: {use} uses memory that was allocated on another stream.")
        self.allocation_stream = streams.handle_of(use.device, owner)
        self.usage_stream = streams.handle_of(use.device, use.stream)


class Sanitizer:
    """torch_npu's stream sanitizer: a missing wait raises, and a missing `record_stream` is printed."""

    def __init__(self) -> None:
        self._enabled = False
        self.dispatch = None
        self.event_handler: Sanitizer | None = None

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        self._enabled = value
        update_tracking()

    def enable(self) -> None:
        self.event_handler = self
        self.enabled = True

    @property
    def record_stream_errors(self) -> list[MissingRecordStreamError]:
        """For tensors that have been freed."""
        return self._unprotected(live=False)

    def flush_record_stream_warnings(self) -> list[MissingRecordStreamError]:
        """Print and return an error for each live tensor that could not be freed safely now."""
        errors = self._unprotected(live=True)
        for error in errors:
            print(error, file=sys.stderr)
        return errors

    @staticmethod
    def _unprotected(*, live: bool) -> list[MissingRecordStreamError]:
        return [MissingRecordStreamError(owner, Access(*use)) for owner, use in library.call("unprotected_uses", live)]


sanitizer = Sanitizer()


def _sanitizer_error(message: str) -> Exception:
    from torch.cuda._sanitizer import CUDASanitizerErrors, SynchronizationError

    class Errors(CUDASanitizerErrors):
        def __str__(self) -> str:
            return f"detected a possible data race: {message}"

    return Errors([SynchronizationError(message)])


@library.handler("conflict")
def _conflict(first: Sequence[Any], second: Sequence[Any]) -> None:
    earlier, later = Access(*first), Access(*second)
    if not _share_bytes(earlier, later):
        return
    if earlier.stale:
        message = f"{later} overwrites the memory of a freed tensor that {earlier} may still be using."
        advice = "Call `tensor.record_stream(stream)` on a tensor that another stream uses, or wait before freeing it."
    else:
        now, then = "writes" if later.write else "reads", "writing" if earlier.write else "reading"
        message = f"{later} {now} a tensor that {earlier} may still be {then}."
        advice = "Make the later stream wait first: `later.wait_stream(earlier)`, or wait for an event."
    findings.report("race", later.op, message, source=_SOURCE, advice=advice, place=later.place)
    if sanitizer.enabled:
        print(f"NPU sanitizer: {message} {advice}", file=sys.stderr)
        if not earlier.stale:
            raise _sanitizer_error(message)


def update_tracking() -> None:
    library.call("track_order", findings.listening() or sanitizer.enabled)
    signals.watch(streams.note_host_time, ["time_events"] if findings.listening() else [])


def assume_all_finished() -> None:
    """Put everything so far before everything to come."""
    library.call("track_order", False)
    update_tracking()


_enabled_by_variable = False


def _follow_variable(session: object = None) -> None:
    global _enabled_by_variable
    wanted = os.environ.get("TORCH_NPU_SANITIZER", "0") != "0"
    if wanted and not sanitizer.enabled:
        _enabled_by_variable = True
        sanitizer.enable()
    elif _enabled_by_variable and not wanted:
        _enabled_by_variable = sanitizer.enabled = False


def install() -> None:
    findings.on_listening_change.append(update_tracking)
    sessions.on_start.append(_follow_variable)
    _follow_variable()
    if findings.listening():  # as under `npu-emu check`
        update_tracking()
