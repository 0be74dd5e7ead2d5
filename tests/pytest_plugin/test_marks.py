import pytest

MARKED = """
    import pytest, torch
    from pytest import mark

    @mark.only_soc("910b")
    def test_family(): pass

    @mark.only_soc("Ascend910B4", 950)
    def test_variant(): pass

    @mark.only_soc(dvm=True, memory=lambda size: size > 2**35)
    def test_keys(): pass

    @mark.only_soc("a3", reason="only for A3")
    def test_nowhere(): pass

    @mark.skip_soc(overflow=["saturate", "inf_nan"])
    @mark.skip_soc("910b", memory="32 GiB")
    def test_skipped(): pass

    @mark.xfail_soc(graph_capture=False, raises=ZeroDivisionError, strict=True)
    def test_expected(soc):
        1 / soc.graph_capture

    @mark.parametrize("number", [pytest.param(1, marks=mark.only_soc("310b"))])
    def test_parameter(number): pass
"""


def test_markers_choose_by_chip_and_by_capability(suite):
    result = suite("--npu-soc=910b,910b4,310b,950", files={"test_a.py": MARKED})
    passing = {
        "family": ["ascend910b", "Ascend910B4"],
        "variant": ["Ascend910B4", "ascend950"],
        "keys": ["ascend910b", "ascend950"],
        "skipped": ["ascend910b"],
        "expected": ["ascend910b", "Ascend910B4", "ascend950"],
        "parameter": ["1-ascend310b"],
    }
    wanted = {f"test_{name}[{chip}]": "PASSED" for name, chips in passing.items() for chip in chips}
    assert result.outcomes == wanted | {"test_expected[ascend310b]": "XFAIL"}
    assert "7 skipped, 9 deselected" in result.text
    assert "only for A3" in result.text and "skip_soc('910b', memory='32 GiB')" in result.text


def test_with_the_variable_alone_markers_use_that_chip(suite):
    result = suite(files={"test_a.py": MARKED}, soc="310b")
    assert result.outcomes == {"test_expected": "XFAIL", "test_parameter[1]": "PASSED"}


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("only_soc('ascend905')", "Unknown SoC 'ascend905'. Did you mean 'ascend950'?"),
        ("skip_soc(dmv=False)", "'dmv' is no profile key. Did you mean 'dvm'?"),
        ("skip_soc('950', resaon='x')", "'resaon' is no profile key. Did you mean 'reason'?"),
        ("xfail_soc(overflow='saturated')", "key 'overflow': Invalid enum value 'saturated'. Did you mean 'saturate'?"),
        ("only_soc('dvm')", "'dvm' is a profile key, so it needs a value"),
        ("only_soc(['950'])", "Give each chip as an argument of its own"),
        ("only_soc", "Name a chip or a profile key"),
    ],
)
def test_a_misspelt_marker_is_a_usage_error(suite, marker, message):
    files = {"test_a.py": f"import pytest\n@pytest.mark.{marker}\ndef test_it(): pass"}
    text = suite("--npu-soc=950", files=files, status=pytest.ExitCode.USAGE_ERROR).text
    assert f"test_a.py::test_it: marker {marker.partition('(')[0]}: {message}" in text
