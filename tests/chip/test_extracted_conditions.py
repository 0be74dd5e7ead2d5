"""The generated condition tables, rows that wait for the CPU's error, and rows that convert dtypes."""

import pytest
import torch
import torch.nn.functional as F

import npu_emu
from npu_emu import findings
from npu_emu.soc import columns, tables
from npu_emu.testing import _probes
from support import CHIPS

FILES = list(columns.extracted_files().values())
COMMON = ("add", "mul", "div", "mean", "sum", "clamp", "where", "cumsum", "gather", "sort")


def npu(values, dtype=None):
    return torch.tensor(values, dtype=dtype).npu()


def problems(chip, files):
    with npu_emu.use(chip) as profile:
        return [problem for probe in _probes.of(profile, files) for problem in _probes.problems(probe)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("chip", CHIPS)
def test_the_probes_of_common_operators(chip):
    assert problems(chip, [columns.extracted_files()[name] for name in COMMON]) == []


@pytest.mark.sweep
@pytest.mark.per_chip
@pytest.mark.filterwarnings("ignore")
def test_every_probe():
    assert problems(npu_emu.current_soc().name, FILES) == []


def test_each_row_has_evidence_and_probes():
    assert [row.place for file in FILES for row in tables.rows(file) if not (row["source"] and row["breaks"])] == []


def test_each_operator_that_was_read_exists():
    rows = [row for file in (tables.SOCS / "tables" / "read").glob("*.tsv") for row in tables.rows(file)]
    known = {row["op"].partition(".")[0] for row in columns.shipped_rows("operator_table")}
    known |= {
        "npu::" + row["schema"].partition("(")[0].partition(".")[0]
        for row in columns.shipped_rows("npu_operator_table")
    }
    assert [
        name
        for row in rows
        for name in row.listed("op")
        if name.partition(".")[0] not in known and not name.startswith("atb::")
    ] == []


def test_a_table_is_read_at_its_operators_first_call(monkeypatch):
    read, records = [], tables._records
    monkeypatch.setattr(tables, "_records", lambda path: read.append(path) or records(path))
    tables.forget()
    with npu_emu.use("ascend910b"):
        npu([1.0]).cumsum(0)
    assert "cumsum" in (names := [path.stem for path in read if path in FILES])
    assert len(names) < 5


@pytest.mark.parametrize("keep_going", [False, True])
def test_the_chips_error_replaces_the_cpus(keep_going, monkeypatch):
    monkeypatch.setattr(findings, "keep_going", keep_going)
    with npu_emu.use("ascend910b"), npu_emu.record() as found:
        with pytest.raises(RuntimeError, match="(?s)aclnnReduceSum failed.*Dim 0 appears multiple times"):
            npu([1.0, 2]).sum((0, -1))
        assert [(each.kind, each.condition) for each in found] == [("error", "dim.repeated")]


def test_shapes_that_do_not_broadcast_meet_torchs_error_unless_the_kernel_is_first_to_see_them():
    with npu_emu.use("ascend910b"):
        with pytest.raises(RuntimeError, match=r"^The size of tensor a \(2\) must match the size of tensor b \(3\)"):
            npu([1.0, 2]) * npu([1.0, 2, 3])
        with pytest.raises(RuntimeError, match="aclnnInplaceMul failed"):
            npu([1.0, 2]).mul_(npu([1.0, 2, 3]))


def test_an_empty_tensor_ends_the_call_before_later_checks():
    with npu_emu.use("ascend910b"):
        assert torch.ones(0).npu().triu().shape == (0,)
        with pytest.raises(RuntimeError, match="aclnnTriu"):
            torch.ones(1).npu().triu()


def test_an_empty_tensor_is_held_to_the_list():
    with npu_emu.use("ascend910b"), pytest.raises(RuntimeError, match="aclnnSoftplus"):
        F.softplus(torch.ones(0, dtype=torch.float64).npu())


def test_a_cpu_scalar_is_refused_where_the_wrapper_does_not_move_it():
    with npu_emu.use("ascend910b"):
        assert (npu([2]) * torch.tensor(3)).item() == 6
        assert (npu([2]) << 1).item() == 4
        with pytest.raises(RuntimeError, match="Expected NPU tensor"):
            npu([2]) << torch.tensor(1)


def test_dtypes_that_only_the_chip_takes():
    with npu_emu.use("ascend910b"):
        mean, out = npu([2, 4]).mean(), npu([0, 0], torch.half)
        assert (mean.dtype, mean.item()) == (torch.int64, 3)
        assert torch.clamp(npu([-1.0, 3.0]), 0, 1, out=out) is out
        assert out.tolist() == [0, 1]
        assert npu([1, 9], torch.int32).clamp_(max=4.0).tolist() == [1, 4]
        assert npu([1], torch.half).clamp(-1e9, 1e9).item() == 1


def test_a_fill_that_overflows_leaves_a_finding():
    with npu_emu.use("ascend910b"), npu_emu.record() as found:
        assert torch.full((1,), -1e9, dtype=torch.half, device="npu").item() == -torch.inf
        assert npu([0], torch.int8).fill_(300).item() == 44
        assert npu([0.0]).fill_(1e9).item() == 1e9
    assert [(each.kind, each.condition) for each in found] == [
        ("numerics", "fill_value.overflow"),
        ("numerics", "value.overflow"),
    ]


@pytest.mark.parametrize(
    ("compute", "before_950", "on_950"),
    [
        (lambda: npu([60000], torch.half) * 1e-8, 0, 6e-4),
        (lambda: npu([60000], torch.half).mul_(1e-8), 0, 6e-4),
        (lambda: npu([250], torch.bfloat16) * 1.003, 251, 251),
        (lambda: npu([1000], torch.half) / 1.0004, 1000, 999.5),
        (lambda: npu([-1], torch.half) + 1.0004, 0, 4e-4),
        (lambda: npu([1], torch.half).sub_(1.0004), 0, -4e-4),
        (lambda: 1.0004 - npu([1], torch.half), 0, 4e-4),
        (lambda: npu([1], torch.half) >= 1.0004, False, True),
        (lambda: npu([1], torch.half).isclose(npu([1e-6], torch.half), rtol=7e4), False, False),
        (lambda: npu([100], torch.int8) > 300, False, True),
        (lambda: npu([0.1], torch.half) == npu(0.1), False, True),
        (lambda: torch.linspace(0, 2**25 + 1, 2, dtype=torch.int64, device="npu")[1], 2**25, 2**25),
        (lambda: npu([2**25 + 1]).div(npu([1]), rounding_mode="trunc"), 2**25, 2**25 + 1),
        (lambda: npu([2**26 + 2], torch.int32).div(2, rounding_mode="trunc"), 2**25, 2**25 + 1),
        (lambda: npu([2**25 + 1]).div(npu([1]), rounding_mode="floor"), 2**25 + 1, 2**25 + 1),
    ],
)
def test_how_a_number_meets_a_tensor(compute, before_950, on_950):
    for chip, expected in (("ascend910b", before_950), ("ascend950", on_950)):
        with npu_emu.use(chip):
            assert compute().item() == (pytest.approx(expected, abs=1e-6) if type(expected) is float else expected)


def test_one_hot_keeps_the_dtype_and_tests_no_label():
    with npu_emu.use("ascend910b"):
        result = F.one_hot(npu([1, 5, -100], torch.int32), 3)
        assert (result.dtype, result.tolist()) == (torch.int32, [[0, 1, 0], [0, 0, 0], [0, 0, 0]])
        assert F.one_hot(npu([0, 2])).tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(("chip", "shared"), [("ascend910b", True), ("ascend950", False), ("ascend310b", False)])
def test_multinomial_shares_its_draws_between_rows_where_the_chip_does(chip, shared):
    weights = torch.zeros(2, 4096).index_fill(1, torch.tensor([7, 9]), 1.0).index_fill(1, torch.tensor([9]), 3.0)
    with npu_emu.use(chip), npu_emu.record() as found:
        torch.manual_seed(0)
        first, second = torch.multinomial(weights.npu(), 4000, replacement=True).cpu()
        assert torch.multinomial(weights.npu(), 2).sort().values.tolist() == [[7, 9]] * 2
    assert first.equal(second) == shared == any(each.kind == "numerics" for each in found)
    assert set(first.tolist()) == {7, 9}
    assert (first == 9).float().mean() == pytest.approx(0.75, abs=0.03)


def test_310b_refuses_what_its_branch_of_the_checks_does():
    with npu_emu.use("ascend310b"), npu_emu.record() as found:
        with pytest.raises(RuntimeError, match="(?s)aclnnAdd.*DT_BFLOAT16"):
            npu([1], torch.bfloat16) + npu([1], torch.bfloat16)
        assert torch.linspace(0, 1, 2, device="npu").tolist() == [0, 1]
        assert "lacks aclnnLinspace" in found[-1].message
        torch.npu.set_compile_mode(jit_compile=False)
        with pytest.raises(RuntimeError, match="aclnnLinspace"):
            torch.linspace(0, 1, 2, device="npu")


def test_310b_has_no_aclnn_kernel_for_max_pooling():
    with npu_emu.use("ascend310b"):
        assert F.max_pool2d(npu([[[1.0, 2], [4, 3]]]), 2).item() == 4
        torch.npu.set_compile_mode(jit_compile=False)
        with pytest.raises(RuntimeError, match="aclnnMaxPool2dWithMask"):
            F.max_pool2d(npu([[[1.0, 2], [4, 3]]]), 2)


def test_a_bilinear_gradient_of_the_same_size_may_be_float64():
    with npu_emu.use("ascend910b"):
        gradient = npu([[[[1, 2]]]], torch.float64)
        backward = torch.ops.aten.upsample_bilinear2d_backward
        assert backward(gradient, [1, 2], [1, 1, 1, 2], False).tolist() == [[[[1, 2]]]]
        with pytest.raises(RuntimeError, match="DT_DOUBLE"):
            backward(gradient, [1, 2], [1, 1, 1, 1], False)
