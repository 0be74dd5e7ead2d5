"""Points torch's own device-generic tests at the npu."""

from __future__ import annotations

import json
import os
import unittest
import warnings
from functools import cache

from torch.testing._internal import common_device_type, common_utils

_OTHER_GENERATION = "910A"  # an entry for this platform concerns only first-generation chips


@cache
def _disabled(file: str) -> list[tuple[str, str]]:
    """Method and class of each entry of a file like `{"test_x (__main__.TestY)": ["reason", ["platform"]]}`."""
    if not os.path.isfile(file):
        warnings.warn(f"Attempted to load json file {file} but it does not exist.", stacklevel=1)
        return []
    with open(file, encoding="utf-8") as stream:
        entries = json.load(stream)
    titles = (title for title, entry in entries.items() if len(entry) > 1 and _OTHER_GENERATION not in (entry[1] or ()))
    return [
        (method, _one_spelling(owner.rstrip(")").rpartition(".")[2]))
        for method, _, owner in (title.rpartition(" (") for title in titles)
    ]


def _one_spelling(class_name: str) -> str:
    return class_name.replace("PRIVATEUSE1", "NPU")


def _skip_if_disabled(test: unittest.TestCase) -> None:
    if not (file := os.environ.get("DISABLED_TESTS_FILE")):
        return
    names = test._testMethodName, common_utils.remove_device_and_dtype_suffixes(test._testMethodName)
    class_name = _one_spelling(type(test).__name__)
    if any(method in names and class_name.startswith(owner) for method, owner in _disabled(file)):
        raise unittest.SkipTest("this test is disabled now")


def target_npu() -> None:
    os.environ["PYTORCH_TESTING_DEVICE_FOR_CUSTOM"] = "privateuse1"
    os.environ["PYTORCH_TESTING_DEVICE_EXCEPT_FOR"] = "cuda,cpu"
    if os.environ.get("DISABLED_TESTS_FILE"):
        common_utils.disabled_tests_dict.clear()  # torch has read the file too, and does not know its platforms
    torchs_check = common_utils.check_if_enable

    def check_if_enable(test: unittest.TestCase) -> None:
        _skip_if_disabled(test)
        torchs_check(test)

    vars(common_device_type).update(onlyCUDA=common_device_type.onlyPRIVATEUSE1)
    vars(common_utils).update(TEST_CUDA=common_utils.TEST_PRIVATEUSE1, check_if_enable=check_if_enable)
