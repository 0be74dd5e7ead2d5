"""The helpers behind torch_npu.testing. Importing the package itself alters torch's tests, so a child does that."""

import json
import math
import unittest
from collections import OrderedDict

import numpy as np
import pytest
import torch

import npu_emu
from npu_emu.testing._upstream import case, distributed, inputs, parametrize, skips
from support import run_python

CASE = case.TestCase()
NAN, INF = math.nan, math.inf


def passes(assertion, *arguments, **options):
    try:
        assertion(*arguments, **options)
    except AssertionError:
        return False
    return True


def with_outliers(count):
    values = np.ones(20_000, dtype=np.float32)
    values[:count] = 9
    return values


@pytest.mark.parametrize(
    ("x", "y", "options", "expected"),
    [
        (torch.tensor([1000.0]), torch.tensor([1000.05]), {}, True),
        (torch.tensor([0.0]), torch.tensor([5e-5]), {}, True),
        (torch.tensor([1.0]), torch.tensor([1.0005]), {}, False),
        (torch.tensor([1.0]).half(), torch.tensor([1.001]).half(), {}, True),
        (torch.tensor([1.0]).bfloat16(), torch.tensor([1.01]).bfloat16(), {}, False),
        (torch.tensor([1.0]).bfloat16(), torch.tensor([1.01]).bfloat16(), {"prec16": 0.01}, True),
        (torch.ones(1), torch.ones(1).half(), {}, False),
        (torch.ones(1), torch.ones(1).half(), {"auto_trans_dtype": True}, True),
        (torch.ones(1), torch.ones(1, 1), {}, False),
        (torch.tensor([NAN, 1]), [NAN, 1], {}, True),
        (torch.tensor([NAN, 1]), [1, NAN], {}, False),
        (np.array([True]), np.array([False]), {}, False),
        (np.ones(1, np.complex64), np.ones(1, np.complex64), {}, False),
        ([1.0, 2.0], [1.0], {}, True),
        (with_outliers(0), with_outliers(2), {}, True),
        (with_outliers(0), with_outliers(3), {}, False),
    ],
)
def test_assert_rtol_equal(x, y, options, expected):
    assert passes(CASE.assertRtolEqual, x, y, **options) == expected


@pytest.mark.parametrize(
    ("x", "y", "options", "expected"),
    [
        (torch.ones(2), torch.ones(2) + 5e-6, {}, True),
        (torch.ones(2), torch.ones(2) + 5e-5, {}, False),
        (torch.ones(2), torch.ones(2) + 5e-5, {"prec": 1e-4}, True),
        (torch.ones(2), torch.ones(2).long(), {"prec": "a message"}, True),
        (torch.ones(2), torch.ones(2).long(), {"exact_dtype": True}, False),
        (torch.tensor([NAN]), torch.tensor([NAN]), {}, True),
        (torch.tensor([NAN]), torch.tensor([0.0]), {}, False),
        (torch.tensor([INF]), torch.tensor([INF]), {}, False),
        (torch.tensor([INF]), torch.tensor([INF]), {"allow_inf": True}, True),
        (torch.eye(2).to_sparse(), torch.eye(2), {}, False),
        (torch.tensor(3), 3, {}, True),
        (np.array([[True]]), np.array([[False]]), {}, False),
        ({"a": [1.0], "b": None}, {"b": None, "a": (1.000001,)}, {}, True),
        (OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), {}, False),
        ([1, 2], [1], {}, False),
        ("ab", "ac", {}, False),
    ],
)
def test_assert_equal(x, y, options, expected):
    assert passes(CASE.assertEqual, x, y, **options) == expected


def test_the_other_assertions():
    assert passes(CASE.assertNotEqual, torch.ones(2).npu(), torch.tensor([1, 1.1]))
    assert not passes(CASE.assertNotEqual, torch.ones(2).npu(), torch.ones(2))
    assert [passes(CASE.assertAlmostEqual, 1.0, 1.005, places=places) for places in (2, 3)] == [True, False]
    assert (passes(CASE.assertWarns, int), passes(CASE.assertNotWarn, int)) == (False, True)


def test_inputs_come_in_pairs(monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "1")
    with npu_emu.use("910b"):
        host, device = inputs.create_common_tensor([np.float16, 2, (3, 4)], 2, 5)
        assert (device.device, device.dtype) == (torch.device("npu:1"), torch.float16)
        assert torch.equal(device.cpu(), host)
        assert 2 <= host.min() <= host.max() <= 5
        host, _ = inputs.create_dtype_tensor((500,), torch.int64, min_value=-1, max_value=2, no_zero=True)
        assert (host.dtype, host.unique().tolist()) == (torch.int32, [-1, 1, 2])
        assert [np.array_equal(*pair) for pair in inputs.test_2args_broadcast(torch.add)] == [True, True]


def test_freeze_rng_state():
    with inputs.freeze_rng_state():
        first = torch.rand(3)
    assert torch.equal(first, torch.rand(3))


def runs(decorator):
    try:
        return decorator(lambda self: True)(None)
    except unittest.SkipTest:
        return False


@pytest.mark.parametrize(
    ("chip", "name"), [("910b", "Ascend910B"), ("310b", "Ascend310B"), ("9391", "Ascend910_93"), ("950", "Ascend950")]
)
def test_skips(chip, name):
    with npu_emu.use(chip):
        assert runs(skips.SupportedDevices([name]))
        assert runs(skips.SupportedDevices(["Ascend910B"])) == (chip == "910b")
        assert runs(skips.skipIfUnsupportMultiNPU(2)) == (chip != "310b")
        assert [runs(skips.SkipIfNotGteCANNVersion(version)) for version in ("8.3.RC1", "99.0.0")] == [True, False]


def test_instantiate_tests():
    @parametrize.instantiate_tests
    class Tests:
        @parametrize.Dtypes(torch.float16, torch.int32)
        @parametrize.Formats(0, 29)
        def test_x(self, npu_format, device, dtype):
            return npu_format, device, dtype

    assert {name for name in vars(Tests) if name.startswith("test")} == {
        f"test_x_{dtype}_{number}" for dtype in ("float16", "int32") for number in (0, 29)
    }
    assert Tests().test_x_float16_29() == (29, "npu", torch.float16)


def test_with_comms_uses_gloo_without_devices(tmp_path, monkeypatch):
    class Rank:
        world_size, rank, file_name = 1, 0, tmp_path / "store"
        destroy_pg = staticmethod(torch.distributed.destroy_process_group)

        @distributed.with_comms
        def test(self):
            self.backend = torch.distributed.get_backend()

    monkeypatch.setattr(distributed, "has_devices", lambda count: False)
    (rank := Rank()).test()
    assert (rank.backend, torch.distributed.is_initialized()) == ("gloo", False)


def test_the_package_points_torchs_generic_tests_at_the_npu(tmp_path):
    disabled = {"test_off_npu (__main__.TestThings)": ["", [""]], "test_on_npu (__main__.TestThings)": ["", ["910A"]]}
    (tmp_path / "disabled.json").write_text(json.dumps(disabled))
    code = """
        import unittest
        import torch_npu.testing.common_distributed, torch_npu.testing.common_utils, torch_npu.testing.decorator
        from torch_npu.testing.testcase import run_tests
        from torch.testing._internal.common_device_type import instantiate_device_type_tests
        from torch.testing._internal.common_utils import TestCase

        class TestThings(TestCase):
            def test_on(self, device):
                print("ran on", device)

            def test_off(self, device):
                self.fail()

        instantiate_device_type_tests(TestThings, globals())
        run_tests()
    """
    done = run_python(code, DISABLED_TESTS_FILE=str(tmp_path / "disabled.json"))
    assert done.stdout.splitlines() == ["ran on npu:0"]
    assert "OK (skipped=1)" in done.stderr
