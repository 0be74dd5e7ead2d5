"""CANN's folder, and the packages that a server has beside torch_npu."""

import importlib
import os
import platform
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_npu

import npu_emu
from npu_emu.machine import toolkit
from npu_emu.patches import compiled_operators


def test_the_toolkit_has_the_chips_release(monkeypatch):
    monkeypatch.setenv("NPU_EMU_CANN", "8.5.0")
    before = os.environ["ASCEND_HOME_PATH"]
    with npu_emu.use("ascend910b"):
        info = Path(os.environ["ASCEND_HOME_PATH"], f"{platform.machine()}-linux", "ascend_toolkit_install.info")
        assert "version=8.5.0" in info.read_text().splitlines()
    assert os.environ["ASCEND_HOME_PATH"] == before


@pytest.mark.parametrize("variables", [{"PATH": "/bin"}, {"PATH": "/bin", "ASCEND_HOME_PATH": "/opt/cann"}])
def test_a_real_toolkit_stays_and_nothing_of_ours(variables, soc):
    changed = dict(variables)
    toolkit.follow(soc, changed)
    assert changed["PATH"].endswith(":/bin")
    assert changed["ASCEND_HOME_PATH"] == variables.get("ASCEND_HOME_PATH", os.environ["ASCEND_HOME_PATH"])
    toolkit.follow(None, changed)
    assert changed == variables


def test_plain_cpp_links_against_both_libraries(tmp_path):
    folders = Path(os.environ["ASCEND_HOME_PATH"], "lib64"), Path(torch_npu.__file__).with_name("lib")
    command = ["g++", "-shared", "-x", "c++", "-", *(f"-L{each}" for each in folders), "-lascendcl", "-ltorch_npu"]
    subprocess.run([*command, "-o", tmp_path / "op.so"], input=b"int f() { return 0; }", check=True)


def test_acl_answers_queries_and_names_its_gaps():
    import acl
    from acl.rt import memcpy

    assert acl.get_soc_name() == torch.npu.get_device_name()
    assert acl.rt.get_device_count() == (torch.npu.device_count(), 0) and acl.rt.set_device(99) == 107001
    assert acl.rt.get_mem_info(0) == (*torch.npu.mem_get_info(), 0)
    for function, name in (memcpy, "acl.rt.memcpy"), (acl.mdl.execute, "acl.mdl.execute"):
        with pytest.raises(npu_emu.NotEmulatedError, match=name):
            function()


def test_packages_need_a_chip_and_yield_to_installed_ones(monkeypatch, tmp_path):
    for name in ("acl", "torchair", "npugraph_ex"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    assert find_spec("fla_npu") is None
    monkeypatch.setitem(sys.modules, "vllm_ascend", mock.Mock())
    names = "acl", "fla_npu", "torchair", "npugraph_ex"
    assert all(map(find_spec, names))
    with mock.patch.dict(os.environ, NPU_SOC=""):
        assert not any(map(find_spec, names))
    (tmp_path / "acl.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert find_spec("acl").origin == str(tmp_path / "acl.py")


@pytest.mark.parametrize("name", ["npugraph_ex", "torchair"])
def test_a_graph_compiler_runs_the_graph_and_says_that_it_is_unfused(name):
    package = importlib.import_module(name)
    assert package is importlib.import_module(f"torch_npu.dynamo.{name}")
    config = importlib.import_module(f"{name}.configs.compiler_config").CompilerConfig()
    config.debug.run_eagerly = True
    compiled = torch.compile(lambda x: x * 2 + 1, backend=package.get_npu_backend(compiler_config=config))
    with npu_emu.record() as found:
        assert compiled(torch.arange(3.0).npu()).tolist() == [1, 3, 5]
    assert [name in each.message for each in found if each.condition == "other_backend"] == [True]
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"{name}.invented")


def test_vllm_ascends_own_operators_are_gaps_or_fallbacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm_ascend", mock.Mock(__path__=[], __spec__=None))
    compiled_operators._name_missing_operators.apply()
    with npu_emu.record() as found:
        with pytest.raises(ImportError, match="gap in npu-emu"):
            importlib.import_module("vllm_ascend.vllm_ascend_C")
        assert not hasattr(torch.ops._C_ascend, "fast_concat")
        with pytest.raises(npu_emu.NotEmulatedError, match="_C_ascend::swap_blocks"):
            torch.ops._C_ascend.swap_blocks()
    assert [(each.kind, each.op) for each in found] == [
        ("unverified", "vllm_ascend.vllm_ascend_C"),
        ("unverified", "_C_ascend::fast_concat"),
        ("gap", "_C_ascend::swap_blocks"),
    ]


def test_they_are_so_in_compiled_code_too():
    compiled_operators._name_missing_operators.apply()

    @torch.compile(backend="eager", fullgraph=True)
    def layer(x, optional):
        if optional and not hasattr(torch.ops._C_ascend, "fused"):
            return x + 1
        return torch.ops._C_ascend.fused(x)

    with npu_emu.record() as found:
        assert layer(torch.ones(1, device="npu"), True).item() == 2
    assert {(each.kind, each.op) for each in found} == {("unverified", "_C_ascend::fused")}
    with npu_emu.record() as found, pytest.raises(Exception, match="_C_ascend::fused"):
        layer(torch.ones(1, device="npu"), False)
    assert {(each.kind, each.op) for each in found} == {("gap", "_C_ascend::fused")}


def test_looking_for_canns_operator_packages_is_reported():
    with npu_emu.record() as found:
        assert find_spec("cann_ops_transformer") is None
    assert [(each.op, each.condition) for each in found] == [("cann_ops_transformer", "fallback_path")]


@pytest.mark.parametrize(("module", "name"), [(torch_npu, "npu_rms_norm"), (torch_npu.npu, "set_dump")])
def test_a_deleted_name_stays_away(module, name):
    original = getattr(module, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(module, name)
        assert not hasattr(module, name) and name not in dir(module)
    assert getattr(module, name) is original


def test_a_name_survives_being_mocked_before_its_first_use():
    with mock.patch("torch_npu.npu_yolo_boxes_encode", create=True):
        pass
    assert torch_npu.npu_yolo_boxes_encode is torch.ops.npu.npu_yolo_boxes_encode
