"""Race detection on the host: accesses to pinned memory that a `non_blocking` copy may still be using."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from npu_emu import findings, frames
from npu_emu.core import places
from npu_emu.device.races.detector import PINNED_ADVICE, Access
from npu_emu.frames import Places
from npu_emu.native import cpp, library

_SOURCE = "Ascend/pytorch: torch_npu/csrc/aten/ops/op_api/CopyKernelOpApi.cpp"


def _report(copy: Access, write: bool, where: Places) -> None:
    now, then = "writes" if write else "reads", "writing" if copy.write else "reading"
    findings.report(
        "race",
        copy.op,
        "The host at {}:{} ".format(*where[0]) + f"{now} pinned memory that {copy} may still be {then}.",
        source=_SOURCE,
        advice=PINNED_ADVICE,
        place=where[0],
        library=where[1],
        condition="early_host_write" if write else "early_host_read",
    )


@library.handler("early_host_access")
def _early_access(copy: Sequence[Any], write: bool, place: int) -> None:
    _report(Access(*copy), write, places.numbered(place))


class _Download(NamedTuple):
    number: int
    """On its stream."""
    copy: Access
    has_event: bool
    """Whether an event has been recorded after it."""


def _pending_download(tensor: Tensor) -> _Download | None:
    if not (findings.listening() and (found := cpp.pending_download(tensor))):
        return None
    number, copy, has_event = found
    return _Download(number, Access(*copy), has_event)


def watch_array(array: object, tensor: Tensor) -> None:
    """An array may be made now and read after a wait. One that is gone before any wait was read too early.

    An array that is made before the copy's event, and outlives its line, may instead have been set aside with that
    event and never used, as in a server's warm-up.
    """
    if download := _pending_download(tensor):
        copy, where = download.copy, frames.current_places()
        message = (
            f"NumPy gets pinned memory that {copy} may still be writing. "
            "Its reads cannot be checked, so the array holds garbage until the host waits."
        )
        findings.report("unverified", copy.op, message, source="npu-emu", advice=PINNED_ADVICE, condition="numpy_reads")

        def check() -> None:
            now = _pending_download(tensor)
            if not now or (now.number, now.copy) != (download.number, copy):
                return
            is_set_aside = now.has_event and not download.has_event and frames.current_places() != where
            if not is_set_aside:
                _report(copy, False, where)

        weakref.finalize(array, check)
