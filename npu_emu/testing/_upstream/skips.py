"""Decorators that skip a test. They decide when the test is called, so importing one does not start the device."""

from __future__ import annotations

import re
import unittest
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

from npu_emu.core import session as sessions

Test = Callable[..., Any]

# Upstream's tests name a chip by its number and its series, which is a single letter or two digits after an underscore.
_ABBREVIATION = re.compile(r"\D*\d*(?:_\d\d|[A-Z](?![A-Z]))?")


def _skipping(test: Test, reason: Callable[[], str | None]) -> Test:
    @wraps(test)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if why := reason():
            raise unittest.SkipTest(why)
        return test(*args, **kwargs)

    return guarded


@dataclass
class SupportedDevices:
    supported_devices: Collection[str]

    def __call__(self, fn: Test) -> Test:
        return _skipping(fn, self._reason)

    def _reason(self) -> str | None:
        name = _ABBREVIATION.findall(torch.get_device_module("npu").get_device_name(0))[0]
        if name in self.supported_devices:
            return None
        return f"Only run on {self.supported_devices!r}, current device is {name}."


@dataclass
class SkipIfNotGteCANNVersion:
    base_version: str
    module: str = "CANN"

    def __call__(self, fn: Test) -> Test:
        return _skipping(fn, self._reason)

    def _reason(self) -> str | None:
        version = sessions.current().profile.cann_version
        if version.at_least(self.base_version):
            return None
        return f"Only run on {self.base_version} or greater, current cann version is {version}."


def has_devices(count: int) -> bool:
    return torch.get_device_module("npu").device_count() >= max(count, 1)


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Test], Test]:
    reason = f"Multi-NPU {npu_number_needed} condition not satisfied"
    return lambda test: _skipping(test, lambda: None if has_devices(npu_number_needed) else reason)
