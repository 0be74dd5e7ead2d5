"""A chip behaves the same after any history of other chips and switches as it does in a process of its own."""

import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import npu_emu
from npu_emu import testing
from support import CHIPS, run_python

# Each of these tells some of the chips, or some of the switches, apart.
PROBES = {
    "name": lambda x: torch.npu.get_device_name(),
    "devices": lambda x: torch.npu.device_count(),
    "overflow": lambda x: (x.half() * 60000 * 2).flatten().tolist(),
    "gelu": lambda x: functional.gelu(x).flatten().tolist(),
    "hf32": lambda x: (x[0] / 3 @ x[0]).tolist(),
    "pooling": lambda x: functional.max_pool2d(x, 2, return_indices=True)[1].dtype,
    "logit": lambda x: torch.logit(x / 5).shape,
    "sinc": lambda x: torch.sinc(x).shape,
    "lstm_cell": lambda x: torch.nn.LSTMCell(2, 2).npu()(x[0])[0].shape,
    "scatter_reduce": lambda x: x.scatter_reduce(0, torch.zeros_like(x, dtype=torch.int64), x, "sum").tolist(),
    "float8": lambda x: x.to(torch.float8_e5m2).dtype,
}
SWITCHES = {
    "none": lambda: None,
    "compatible": lambda: torch.npu.use_compatible_impl(True),
    "jit": lambda: torch.npu.set_compile_mode(jit_compile=True),
    "hf32": lambda: setattr(torch.npu.matmul, "allow_hf32", True),
}


def behaviour():
    x, seen = torch.tensor([[[1.0, 2.0], [3.0, 4.0]]], device="npu"), {}
    for name, probe in PROBES.items():
        with npu_emu.record() as found:
            try:
                result = repr(probe(x))
            except RuntimeError as error:
                result = str(error).splitlines()[0]
        seen[name] = [result, [f"{finding.kind} {finding.op}" for finding in found]]
    return seen


@pytest.fixture(scope="module")
def alone():
    code = f"import json, runpy; print(json.dumps(runpy.run_path({__file__!r})['behaviour']()))"
    tests = os.path.dirname(os.path.dirname(__file__))
    return {chip: json.loads(run_python(code, cwd=tests, NPU_SOC=chip).stdout) for chip in CHIPS}


def test_nothing_is_left_over(alone):
    assert all(alone["ascend910b"][name] != alone["ascend950"][name] for name in ("gelu", "pooling", "lstm_cell"))

    @settings(max_examples=8)
    @given(testing.socs(), testing.socs(), st.sampled_from(list(SWITCHES)))
    def check(outer, inner, switch):
        with npu_emu.use(outer):
            assert behaviour() == alone[outer]
            with npu_emu.use(inner):
                assert behaviour() == alone[inner]
                SWITCHES[switch]()
                behaviour()
            assert behaviour() == alone[outer]

    check()
