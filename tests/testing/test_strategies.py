"""The strategies of npu_emu.testing."""

import math

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

from npu_emu import testing
from support import CHIPS, run_python

EVERY_DTYPE = testing.dtypes("floating", "integer", "bool", "double", "complex")


def test_every_chip_is_drawn():
    assert [find(testing.socs(), lambda name, chip=chip: name == chip) for chip in CHIPS] == CHIPS


@given(testing.dtypes("floating"), testing.dtypes("integer"))
def test_dtypes_keep_to_their_kind(floating, integer):
    assert floating.is_floating_point
    assert torch.iinfo(integer).max > 1


@given(testing.shapes(min_rank=1, max_rank=9, min_side=2, max_side=3))
def test_shapes_keep_to_their_bounds(shape):
    assert 1 <= len(shape) <= 9
    assert set(shape) <= {2, 3}


@given(st.data(), testing.shapes(min_side=1))
def test_elements_share_a_place_only_along_a_zero_stride(data, shape):
    strides = data.draw(testing.strides(shape))
    places = torch.arange(8**4).as_strided(shape, strides)
    assert places.unique().numel() == math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)


@given(st.data(), EVERY_DTYPE)
def test_a_dtype_holds_its_edge_values_exactly(data, dtype):
    value = data.draw(testing.edge_values(dtype))
    assert repr(torch.tensor(value, dtype=dtype).item()) == repr(value)


@given(testing.tensors(EVERY_DTYPE, (70, 3), edges=False, strided=False))
def test_plain_tensors(tensor):
    assert (tensor.shape, tensor.stride(), tensor.storage_offset()) == ((70, 3), (3, 1), 0)
    assert tensor.to(torch.complex128).abs().max() <= 8 * 2**0.5


@given(testing.tensors(torch.int64, elements=st.integers(3, 5)))
def test_elements_replace_the_usual_values(tensor):
    assert set(tensor.flatten().tolist()) <= {3, 4, 5}


@pytest.mark.parametrize(
    "wanted",
    [
        lambda x: x.isnan().any(),
        lambda x: x.numel() == 0,
        lambda x: x.storage_offset() > 0,
        lambda x: x.numel() > 1 and 0 in x.stride(),
        lambda x: x.dim() == 2 and not x.is_contiguous() and x.t().is_contiguous(),
    ],
)
def test_awkward_tensors_turn_up(wanted):
    assert wanted(
        find(testing.tensors(torch.float32, testing.shapes(max_rank=2)), wanted, settings=settings(max_examples=2000))
    )


def test_bad_arguments():
    with pytest.raises(ValueError, match="Unknown kind of dtype 'float'. The kinds are floating"):
        testing.dtypes("float")
    with pytest.raises(ValueError, match="min_rank <= max_rank"):
        testing.shapes(min_rank=5)


def test_without_hypothesis_the_error_names_the_extra():
    code = """
        import sys
        sys.modules["hypothesis"] = None
        import npu_emu.testing._upstream.comparison
        from npu_emu.testing import tensors
    """
    assert "pip install 'npu-emu[testing]'" in run_python(code, check=False, NPU_SOC=None).stderr.splitlines()[-1]
