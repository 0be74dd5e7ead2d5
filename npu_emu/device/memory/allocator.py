"""Sets the native heap model up for a chip and for the program's options."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from npu_emu.core import session as sessions
from npu_emu.device.memory import allocator_options, statistics
from npu_emu.device.memory.allocator_options import GIB, MIB, POWERS_OF_TWO, Options
from npu_emu.errors import ErrorCode, c_integer
from npu_emu.native import cpp
from npu_emu.soc.profile import MOST_DEVICES, Profile

_UNLIMITED = 2**63 - 1


@dataclass
class _Choices:
    """What a program has asked of the allocator while one chip is active."""

    options: Options
    fractions: dict[int, float] = field(default_factory=dict)
    """By device. They outrank the option `per_process_memory_fraction`."""


_choices: WeakKeyDictionary[sessions.Session, _Choices] = WeakKeyDictionary()
_padding_announced = False
_shared_file: int | None = None


class Sizes(NamedTuple):
    """`Sizes` in heap_model.h."""

    capacity: int
    padding: int
    min_block: int
    small_request: int
    small_segment: int
    medium_request: int
    medium_segment: int
    large_rounding: int
    max_split: int
    max_unsplit_waste: int
    small_page: int
    large_page: int
    collect_permille: int
    caching: int


def _padding(profile: Profile) -> int:
    unpadded = profile.unpadded_from_cann and profile.cann_version.at_least(profile.unpadded_from_cann)
    return 0 if unpadded else profile.allocation_padding


def _apply(profile: Profile, options: Options) -> None:
    def megabytes(key: str, default: int) -> int:
        return options[key] * MIB if key in options else default

    medium = megabytes("large_segment_size_mb", profile.medium_segment)
    allocator_options.check(options, medium // MIB)
    # The older `segment_size_mb` sizes only the pages of expandable segments, and yields to the newer option.
    page = medium if medium != profile.medium_segment else megabytes("segment_size_mb", medium)
    huge_pages, expandable = "page_size" in options, options.get("expandable_segments")
    sizes = Sizes(
        capacity=profile.capacity,
        padding=_padding(profile),
        min_block=profile.min_block,
        small_request=profile.small_request,
        small_segment=profile.small_segment,
        medium_request=profile.medium_request,
        medium_segment=GIB if huge_pages else medium,
        large_rounding=GIB if huge_pages else profile.large_rounding,
        max_split=megabytes("max_split_size_mb", _UNLIMITED),
        max_unsplit_waste=megabytes("max_non_split_rounding_mb", medium),
        small_page=profile.small_segment if expandable else 0,
        large_page=(GIB if huge_pages else page) if expandable else 0,
        collect_permille=round(1000 * options.get("garbage_collection_threshold", 0)),
        caching=not c_integer("PYTORCH_NO_NPU_MEMORY_CACHING"),
    )
    divisions: Sequence[int] = options.get("roundup_power2_divisions", [0] * POWERS_OF_TWO)
    cpp.heap_configure((*map(int, sizes), *divisions))


def _announce_padding(session: sessions.Session) -> None:
    """Once in a process, however many chips take turns."""
    global _padding_announced
    if (padding := _padding(session.profile)) and not _padding_announced:
        _padding_announced = True
        session.warn(
            f"The current CANN and Soc versions require processing for {padding:d} padding size, "
            "with memory allocation."
        )


def configure(session: sessions.Session) -> None:
    if session not in _choices:
        _choices[session] = _Choices(allocator_options.from_environment())
    choices = _choices[session]
    _apply(session.profile, choices.options)
    if "segment_size_mb" in choices.options:
        session.warn("`segment_size_mb` is deprecated, please use `large_segment_size_mb` instead.")
    _announce_padding(session)
    cpp.heap_empty_cache()  # another chip's segments
    usual_fraction: float = choices.options.get("per_process_memory_fraction", 1.0)
    for device in range(MOST_DEVICES):
        cpp.heap_set_fraction(device, choices.fractions.get(device, usual_fraction))


def share_devices(file: Path, session: sessions.Session) -> None:
    """Share each device's capacity with the other processes that name this file."""
    global _shared_file
    stop_sharing()
    count, listing = session.guard.device_count or 0, session.settings.visible_devices
    ids = range(count) if listing is None else map(int, re.findall("[0-9]+", listing)[:count])
    _shared_file = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    cpp.heap_share(_shared_file, tuple(ids))


def stop_sharing() -> None:
    global _shared_file
    if _shared_file is not None:
        cpp.heap_share(-1, ())
        os.close(_shared_file)
        _shared_file = None


def _current_choices() -> _Choices:
    sessions.start()
    return _choices[sessions.current()]


def option(key: str) -> object:
    """An option's value, or None if the program has not given it."""
    return _current_choices().options.get(key)


def set_allocator_settings(settings: str) -> None:
    choices = _current_choices()
    changed = allocator_options.changed(choices.options, settings)
    _apply(sessions.current().profile, changed)
    choices.options = changed
    # A device has read the fraction already, when it started. Only `throw_on_npumalloc_oom` looks at it again.
    if changed.get("throw_on_npumalloc_oom") and (fraction := changed.get("per_process_memory_fraction")):
        for device in range(MOST_DEVICES):
            cpp.heap_set_fraction(device, min(fraction, choices.fractions.get(device, 1.0)))


def set_per_process_memory_fraction(fraction: float, device: statistics.DeviceLike = None) -> None:
    """Let this process reserve no more than a fraction of a device's memory."""
    index = statistics.started_index(device)
    if not isinstance(fraction, float):
        raise ErrorCode.TYPE.error("Invalid type for fraction argument, must be `float`", TypeError)
    if not 0 <= fraction <= 1:
        raise ErrorCode.VALUE.error(f"Invalid fraction value: {fraction}. Allowed range: 0~1", ValueError)
    _current_choices().fractions[index] = fraction
    cpp.heap_set_fraction(index, fraction)


def get_per_process_memory_fraction(device: statistics.DeviceLike = None) -> float:
    return cpp.heap_fraction(statistics.started_index(device))
