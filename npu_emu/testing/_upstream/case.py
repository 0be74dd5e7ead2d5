"""The base class of upstream's tests. Its assertions keep upstream's signatures, which are not unittest's."""

from __future__ import annotations

import os
import random
import sys
import unittest
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import expecttest
import torch

from npu_emu.testing._upstream.comparison import Absolute, Relative, largest_difference
from npu_emu.testing._upstream.inputs import set_npu_device


def run_tests() -> None:
    unittest.main(argv=sys.argv)


def _warnings_of(function: Callable[[], object]) -> list[warnings.WarningMessage]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return caught


class TestCase(expecttest.TestCase):
    precision = 1e-5
    exact_dtype = False
    maxDiff = None
    npu_device: str

    def __init__(self, method_name: str = "runTest", *, methodName: str | None = None) -> None:
        super().__init__(methodName or method_name)

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = set_npu_device()

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", 666))
        torch.manual_seed(seed)
        random.seed(seed)

    def _fail_on(self, problem: str | None, message: str | None) -> None:
        if problem:
            self.fail(f"{problem} : {message}" if message else problem)

    def _precision_and_message(self, prec: float | str | None, message: str | None) -> tuple[float, str | None]:
        if isinstance(prec, str):
            return self.precision, prec
        return self.precision if prec is None else prec, message

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        self._fail_on(Relative(prec, prec16, auto_trans_dtype).mismatch(x, y), message)

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: float | str | None = None,
        message: str | None = "",
        allow_inf: bool | None = False,
        exact_dtype: bool | None = None,
    ) -> None:
        precision, message = self._precision_and_message(prec, message)
        rule = Absolute(precision, bool(allow_inf), self.exact_dtype if exact_dtype is None else exact_dtype)
        self._fail_on(rule.mismatch(x, y), message)

    def assertAlmostEqual(  # type: ignore[override]
        self,
        x: Any,
        y: Any,
        places: int | None = None,
        msg: str | None = None,
        delta: float | None = None,
        allow_inf: bool | None = None,
    ) -> None:
        self.assertEqual(x, y, 10**-places if places else delta, msg, allow_inf)

    def assertNotEqual(self, x: Any, y: Any, prec: float | str | None = None, message: str | None = "") -> None:
        precision, message = self._precision_and_message(prec, message)
        if isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor):
            if x.shape == y.shape and largest_difference(x, y, allow_inf=True) < precision:
                self._fail_on(f"tensors differ by less than {precision}", message)
        else:
            super().assertNotEqual(x, y, message)

    def assertObjectIn(self, obj: object, iterable: Iterable[object]) -> None:
        self.assertTrue(any(obj is each for each in iterable), "object not found in iterable")

    def assertWarns(self, call_fn: Callable[[], object], msg: str = "") -> None:  # type: ignore[override]
        self.assertTrue(_warnings_of(call_fn), msg)

    def assertNotWarn(self, call_fn: Callable[[], object], msg: str = "") -> None:
        self.assertFalse(_warnings_of(call_fn), msg)
