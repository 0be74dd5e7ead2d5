"""npu_emu.testing.check finds disagreements, tells their kinds apart and shrinks them."""

import itertools
import pickle
from collections import UserDict
from dataclasses import make_dataclass

import pytest
import torch
from hypothesis import strategies as st

import npu_emu
from npu_emu import findings, testing
from support import CHIPS

FLOATS = testing.tensors(torch.float32, edges=False)


def failure(function, *arguments, socs="910b", **options):
    with pytest.raises(testing.Disagreement) as caught:
        testing.check(function, *arguments, socs=socs, **options)
    return caught.value


def test_agreement_is_counted_on_every_chip():
    before = npu_emu.current_soc()
    counts = testing.check(lambda x, k: {"a": [x * k, x.shape], "b": x.sum().item()}, FLOATS, 2, examples=10)
    assert counts == {chip: {"agrees": 10} for chip in CHIPS}
    assert npu_emu.current_soc() is before


def test_a_difference_is_shrunk():
    def planted(x):
        return x + (x.device.type == "npu" and x.numel() > 2 and bool(x.max() > 4))

    outcome = failure(planted, testing.tensors(torch.int64, edges=False)).outcomes["910b"]
    assert outcome.verdict == "differs"
    assert outcome.inputs[0].tolist() == [5, 5, 5]
    assert "cpu: torch.tensor([" in str(outcome)


def test_a_refusal_is_reported_once_for_the_chips_that_share_it():
    def dilated(x, dilation):
        return torch.nn.functional.max_pool2d(x, 2, dilation=dilation)

    arguments = testing.tensors(torch.float32, (1, 4, 4), edges=False), st.integers(1, 3)
    error = failure(dilated, *arguments, socs=["910b", "9391", "950"])
    assert {soc: (each.verdict, each.inputs[1]) for soc, each in error.outcomes.items()} == dict.fromkeys(
        ["910b", "9391"], ("refused", 2)
    )
    report = str(pickle.loads(pickle.dumps(error)))
    assert report.startswith("dilated disagrees with the CPU on 2 of 3 chips.\n\n910b, 9391: the chip refuses")
    assert all(text in report for text in ("dilation only support 1", f"{__file__}:", "advice: ", "found on 950."))
    assert testing.check(dilated, *arguments, socs="910b", allow="refused", examples=20)["910b"].keys() == {
        "agrees",
        "refused",
    }


def test_a_difference_with_a_numerics_finding_is_told_apart():
    assert failure(torch.Tensor.double, FLOATS).outcomes["910b"].verdict == "numerics"
    assert testing.check(torch.Tensor.double, FLOATS, socs="910b", allow=["numerics"], examples=5)["910b"] == {
        "numerics": 5
    }


@pytest.mark.parametrize(("error", "verdict"), [(KeyError("k"), "crashed"), (npu_emu.NotEmulatedError("x"), "gap")])
def test_other_errors_are_no_refusals(error, verdict):
    def function(x):
        if x.is_npu:
            with pytest.raises(RuntimeError):
                x.to(memory_format=torch.channels_last)  # a refusal that was handled explains nothing
            raise error

    assert failure(function, torch.ones(2, 2, 2, 2), allow="refused").outcomes["910b"].verdict == verdict


def test_writes_to_arguments_are_compared_and_do_not_reach_the_originals():
    x = torch.zeros(2)
    assert "arguments[0] afterwards" in str(failure(lambda x: x.add_(1 + x.is_npu) is None, x))
    assert x.tolist() == [0, 0]


def test_arguments_that_share_a_storage_share_its_copy():
    seen, whole = [], torch.zeros(4)

    def fill(part, rest):
        part.fill_(1)
        seen.append(rest.tolist())

    testing.check(fill, whole[:2], whole[1:], socs="910b")
    assert seen == [[1, 0, 0]] * 2


def test_strides_modules_and_gradients_reach_the_device():
    def function(layer, x):
        return x.stride(), x.storage_offset(), torch.autograd.grad(layer(x).sum(), x)

    inputs = testing.tensors(torch.float32, (2, 3), edges=False).map(torch.Tensor.requires_grad_)
    assert testing.check(function, torch.nn.Linear(3, 2), inputs, socs="950", examples=20) == {"950": {"agrees": 20}}


def test_tolerances_apply_to_floats_only():
    def off_by_one(x):
        return x + x.is_npu

    assert testing.check(off_by_one, torch.ones(1), socs="910b", rtol=0, atol=1) == {"910b": {"agrees": 1}}
    assert failure(off_by_one, torch.ones(1, dtype=torch.int64), rtol=0, atol=1).outcomes["910b"].verdict == "differs"


@pytest.mark.parametrize(
    "wrap", [make_dataclass("Result", ["x"]), lambda x: UserDict(x=x), lambda x: x.cpu().numpy()[::-1]]
)
def test_tolerances_reach_into_dataclasses_mappings_and_arrays(wrap):
    def function(x, error):
        return wrap(x + error * x.is_npu)

    x = torch.tensor([1, torch.nan])
    assert testing.check(function, x, 1e-6, socs="910b") == {"910b": {"agrees": 1}}
    assert failure(function, x, 1e-2).outcomes["910b"].verdict == "differs"


def test_a_result_that_cannot_be_compared_is_no_disagreement():
    with pytest.raises(TypeError, match="object, which cannot be compared"):
        testing.check(object, socs="910b")
    assert failure(lambda x: torch.half if x.is_npu else x.dtype, torch.ones(1)).outcomes["910b"].verdict == "differs"


def test_a_disagreement_that_does_not_repeat_is_still_reported():
    calls = itertools.count()
    error = failure(lambda x: x + (x.is_npu and next(calls) == 0), FLOATS)
    assert "does not always disagree" in error.outcomes["910b"].detail


def test_running_out_of_memory_is_a_refusal():
    def large(x):
        return x.new_empty(2**40 if x.is_npu else 1).dim()

    assert testing.check(large, torch.ones(1), socs="910b", allow="refused") == {"910b": {"refused": 1}}


def test_a_refusal_counts_where_the_run_keeps_going(monkeypatch):
    monkeypatch.setattr(findings, "keep_going", True)
    assert failure(torch.abs, torch.ones([1] * 9)).outcomes["910b"].verdict == "refused"
    assert findings.keep_going


def test_a_function_that_never_works_does_not_pass():
    with pytest.raises(ValueError, match="nothing was compared") as caught:
        testing.check(lambda x: x.no_such_method(), FLOATS, socs="910b", examples=3)
    assert isinstance(caught.value.__cause__, AttributeError)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow": "differs"}, "allow takes"),
        ({"rtol": 1}, "both"),
        ({"socs": []}, "one chip"),
        ({"socs": "91b"}, "91b"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        testing.check(torch.neg, FLOATS, **options)


def test_saturation_explains_a_difference_only_where_there_is_something_to_saturate():
    assert failure(torch.exp, torch.tensor(torch.inf), socs="310b").outcomes["310b"].verdict == "numerics"
    assert failure(lambda x: x + x.is_npu, torch.ones(()), socs="310b").outcomes["310b"].verdict == "differs"


def test_one_rule_may_round_to_another_width_on_each_chip(tmp_path):
    (coarse := tmp_path / "coarse.yaml").write_text("extends: ascend910b\nhf32_mantissa_bits: 7\n")
    x = torch.linspace(-3.1, 1, 8).view(1, 1, 8)
    (outcome,) = failure(lambda x: torch.conv1d(x, x[..., :1]), x, socs=coarse, against="910b").outcomes.values()
    assert (outcome.verdict, [each.condition for each in outcome.causes]) == ("numerics", ["hf32", "hf32"])


def test_one_chip_is_held_against_another_and_the_rule_that_differs_is_named():
    def layer(x):
        return torch.nn.functional.gelu(torch.conv1d(x, x[..., :1]))

    x = torch.linspace(-3.1, 1, 8).view(1, 1, 8)
    assert testing.check(layer, x, socs="9391", against="910b") == {"9391": {"agrees": 1}}
    for soc, against in (("910b", "950"), ("950", "910b")):
        error = failure(layer, x, socs=soc, against=against)
        assert [(each.soc, each.condition) for each in error.outcomes[soc].causes] == [("910b", "tanh_gelu")]
        assert f"disagrees with {against}" in str(error) and "rule tanh_gelu" in str(error)
    with pytest.raises(npu_emu.ProfileError, match="905"):
        testing.check(layer, x, against="905")
