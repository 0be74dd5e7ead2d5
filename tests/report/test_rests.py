"""An operator that only repeats its doubt about a dtype is left alone for a while."""

import pytest
import torch

import npu_emu
from npu_emu import findings
from npu_emu.api import Check, Rule, hookimpl
from npu_emu.core import rests

CALLS = rests.PATIENCE + 50


class Doubting:
    @hookimpl
    def npu_op_constraints(self, op):
        def doubt(call):
            call.note("unverified", str(call["self"].dtype))

        check = Check(doubt, when_outside={"self": [torch.float32]}, only_notes=True, repeatable=True)
        return Rule(checks={"doubt": check}) if op.name == "aten::neg" else None


@pytest.fixture
def heard(fresh_chip, monkeypatch):
    found = []
    monkeypatch.setattr(findings, "_listeners", [])
    monkeypatch.setattr(rests, "tolerated_by", found.append)
    with npu_emu.use("910b", plugins=[Doubting()]):
        findings.set_listener(found.append, on=True)
        yield found
        findings.set_listener(found.append, on=False)


def negate(dtype, times):
    x = torch.ones(1, dtype=dtype, device="npu")
    for _ in range(times):
        x.neg()


def test_only_the_repeated_dtype_rests_and_only_for_a_while(heard, monkeypatch):
    monkeypatch.setattr(rests, "SECONDS", 1000)
    negate(torch.float16, CALLS)
    rests.end_if_due()
    negate(torch.float16, 1)
    negate(torch.int32, 1)
    assert [each.message for each in heard] == ["torch.float16"] * rests.PATIENCE + ["torch.int32"]
    monkeypatch.setattr(rests, "SECONDS", -1)
    rests.end_if_due()
    negate(torch.float16, 1)
    assert heard[-1].message == "torch.float16"


def test_another_listener_hears_every_call(heard):
    negate(torch.float16, CALLS)
    with npu_emu.record() as found:
        negate(torch.float16, CALLS)
    assert [each.count for each in found] == [CALLS]


@pytest.mark.parametrize(
    ("flags", "complete"),
    [((), False), (("-v",), True), (("--fail-on", "unverified"), True), (("--update-baseline",), True)],
)
def test_doubts_are_complete_where_they_count(check, flags, complete):
    check(*flags, code=f"from pretend import *\nassert journal.Request.read(folder).every_doubt is {complete}")
