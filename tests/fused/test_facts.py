"""A user's own table of facts about the fused operators."""

import pytest
import torch
import torch_npu

import npu_emu
from fused.support.formulas import ones


@pytest.fixture
def chip_with(tmp_path):
    def use(op, fact, value):
        with npu_emu.use("ascend910b") as shipped:
            tables = [*map(str, shipped.fused_tables), "mine.tsv"]
        header = "op\tfact\tfamilies\tvalue\tconfidence\tsource\n"
        (tmp_path / "mine.tsv").write_text(f"{header}{op}\t{fact}\t*\t{value}\tsource\tmy log\n")
        (tmp_path / "mine.yaml").write_text(f"extends: ascend910b\nfused_tables: {tables}\n")
        return npu_emu.use(tmp_path / "mine.yaml")

    return use


def test_no_turns_a_shipped_yes_off(chip_with):
    def rotate():
        return torch_npu.npu_rotary_mul(ones(2, 3, 2, 4), ones(2, 3, 1, 4), ones(2, 3, 1, 4), "interleave")

    with npu_emu.use("ascend910b"), pytest.raises(RuntimeError, match="cos and sin is not supported"):
        rotate()
    with chip_with("npu_rotary_mul", "few_layouts", "no"):
        assert rotate()[0, 0, 0].tolist() == [0, 2, 0, 2]


def test_a_limit_can_be_changed(chip_with):
    weight = ones(8, 16, dtype=torch.int8)
    with chip_with("npu_weight_quant_batchmatmul", "max_inner_axis", 8), pytest.raises(RuntimeError, match=r"\[1, 8\]"):
        torch_npu.npu_weight_quant_batchmatmul(ones(2, 8), weight, ones(16))


def test_a_malformed_value_names_its_fact(chip_with):
    text = "'max_width' of npu::npu_gelu_mul must be a whole number, but is '1k'"
    with chip_with("npu_gelu_mul", "max_width", "1k"), pytest.raises(RuntimeError, match=text):
        torch_npu.npu_gelu_mul(ones(2, 8))
