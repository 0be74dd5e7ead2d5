"""The mode holds for a whole process, so each test starts one."""

import json
import pickle
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from npu_emu.cli.main import main
from npu_emu.shapes.checkpoints import STUB
from npu_emu.versions import TORCHSCRIPT
from support import run_python


def shapes_only(code, **variables):
    return run_python(code, NPU_EMU_SHAPES_ONLY="1", **variables)


def test_both_modes_give_the_same_shapes_strides_findings_and_peaks():
    code = f"import runpy; runpy.run_path({str(Path(__file__).with_name('programs.py'))!r}, run_name='__main__')"
    ordinary, hollow = (
        [json.loads(line) for line in run_python(code, NPU_EMU_SHAPES_ONLY=mode).stdout.splitlines()] for mode in "01"
    )
    assert [each[:-1] for each in hollow] == [each[:-1] for each in ordinary]
    assert len(ordinary) == 150 and {each[-1] for each in hollow} == {0, 1, 2}


def test_small_values_stay_true_and_each_read_of_a_stand_in_is_listed():
    shapes_only("""
        import psutil, resource, sys, torch, npu_emu
        weight = torch.randn(100_000, 100_000)  # 37 GiB
        x = torch.ones(4096, 100_000, dtype=torch.bfloat16).npu() @ weight.bfloat16().npu()
        assert psutil.Process().memory_info().rss < 2 << 30
        ids = torch.arange(100_000).npu()
        scores = x[:, :8].float()
        with npu_emu.record() as found:
            assert (ids[-2:] * 2).tolist() == [199_996, 199_998] and x[ids[:4096] < 3].shape == (3, 100_000)
            assert not found
            first = sys._getframe().f_lineno
            assert x.mean().item() == 1
            assert x.isfinite().all() and not x.isnan().any()
            assert (x[0, :2].cpu().float() * 2).numpy().tolist() == [2, 2]
            assert scores.topk(2).indices.flatten().bincount().tolist() == [1024] * 8
            assert x[x > 0].shape == (x.numel(),)
            assert (x[0, :2] - x[0, :2]).log().float().cpu().isfinite().all()
        assert {each.line - first for each in found if each.condition == "stand_in"} == {1, 2, 3, 4, 5, 6}
        assert [x[:rows].relu().mul_(2).shape[0] for rows in (64, 64, 128, 64)] == [64, 64, 128, 64]
        assert [len(x[ids[:4096] < rows]) for rows in (64, 128)] == [64, 128]

        # Batches reach a program through shared memory, and large ids keep their values on the way.
        def collate(_):
            image = torch.rand(3, 224, 224)
            return torch.arange(1 << 18), torch.utils.data.default_collate([image, image]), image.mean()

        [(numbers, images, _)] = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, timeout=300)
        assert numbers[-1] == (1 << 18) - 1 and images.shape == (2, 3, 224, 224)
        assert torch.empty(1 << 40, dtype=torch.uint8, pin_memory=True).is_pinned()
        assert torch.compile(lambda x: (x * 2).sin() + 1)(weight[:10_000].npu()).shape == (10_000, 100_000)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << (30 if sys.platform == "darwin" else 20)
        try:
            x @ x
        except RuntimeError:
            sys.exit()
        raise AssertionError
    """)


def test_a_real_checkpoint_is_neither_replaced_nor_removed(tmp_path):
    (kept := tmp_path / "checkpoint-1").mkdir()
    torch.save(torch.ones(2), kept / "optimizer.pt")
    torch.save(torch.ones(2), kept / "bare")
    save_file({"weight": torch.ones(2)}, kept / "model.safetensors")
    (kept / "config.json").write_text("{}")
    (tmp_path / "latest").write_text("checkpoint-1")
    before = {each: each.read_bytes() for each in kept.iterdir()}
    (tmp_path / "blob.incomplete").write_bytes(before[kept / "bare"][:200])
    save_file({"large": torch.ones(512, 512), "small": torch.full([2], 5.0)}, whole := tmp_path / "whole")
    (tmp_path / "header").write_bytes(whole.read_bytes()[: -(512 * 512 + 2) * 4])
    shapes_only(f"""
        from shutil import rmtree  # bound before torch, which the next line's module imports
        from safetensors.torch import load_file, save_file
        import numpy, os, pathlib, pickle, shutil, torch
        os.chdir({str(kept)!r})
        hollow = {{"weight": torch.randn(4096, 4096).npu()}}
        for name in ("optimizer.pt", "bare", "../new.pt"):
            torch.save(hollow, name)
            with open(name, "wb") as file:
                torch.save(hollow, file)
        torch.save(torch.zeros(2), "optimizer.pt")
        torch.save(hollow["weight"].sum(), "../small.pt")
        torch.save(torch.arange(1 << 18).npu(), "../true.pt")
        torch.save(hollow | {{"ids": torch.arange(3).npu(), "epoch": 7}}, "../new.pt")
        again = torch.load("../new.pt", map_location="cpu")
        assert (again["weight"].shape, again["ids"].tolist(), again["epoch"]) == ((4096, 4096), [0, 1, 2], 7)
        assert again["weight"].is_cpu and torch.load("../new.pt")["weight"].is_npu
        save_file(hollow, "../new.safetensors")
        assert load_file("../new.safetensors", "npu")["weight"].shape == (4096, 4096)
        assert load_file("../whole")["small"].tolist() == [5, 5]
        assert load_file("../header")["small"].tolist() == [1, 1]
        assert load_file("../header")["large"].shape == (512, 512)
        numpy.savez("../arrays", weight=hollow["weight"].cpu().numpy().T)
        if {bool(TORCHSCRIPT)}:
            torch.jit.save(torch.jit.script(torch.nn.Linear(512, 512)), "../scripted.pt")
        for _ in range(2):
            os.replace("optimizer.pt", "../previous.pt")
            torch.save(hollow, "optimizer.pt")
        shutil.move("../checkpoint-1", "../old")
        shutil.rmtree("../old")
        pathlib.Path("../latest").write_text("checkpoint-2")
        pathlib.Path("../pickled").write_bytes(pickle.dumps(hollow["weight"].cpu()))
        save_file(hollow, "model.safetensors")
        save_file(hollow, "../temporary")
        os.replace("../temporary", "model.safetensors")
        shutil.copy("../new.pt", "optimizer.pt")
        pathlib.Path("config.json").write_text("other")
        pathlib.Path("model.safetensors.index.json").write_text("other")
        pathlib.Path("model.safetensors").unlink()
        with open("../blob.incomplete", "ab") as file:  # as huggingface_hub resumes a download
            file.write(pathlib.Path("bare").read_bytes()[file.tell():])
        shutil.move("../blob.incomplete", "../blob")
        os.mkdir("../checkpoint-2")
        torch.save(hollow, "../checkpoint-2/model.pt")
        for name in ("../checkpoint-1", "../checkpoint-2"):
            rmtree(name)
    """)
    assert {each: each.read_bytes() for each in kept.iterdir() if each.suffix != ".shapes-only"} == before
    assert (tmp_path / "latest").read_text() == "checkpoint-1"
    assert (tmp_path / "blob").read_bytes() == before[kept / "bare"]
    for name in ("new.pt", "small.pt", "new.safetensors", "arrays.npz", *["scripted.pt"] * bool(TORCHSCRIPT)):
        assert (written := (tmp_path / name).read_bytes()).startswith(STUB) and len(written) < 200
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "new.pt")
    with pytest.raises(SafetensorError):
        load_file(tmp_path / "new.safetensors")
    assert STUB in (tmp_path / "pickled").read_bytes() and (tmp_path / "pickled").stat().st_size < 1000
    assert torch.equal(torch.load(tmp_path / "true.pt", map_location="cpu"), torch.arange(1 << 18))
    assert not (tmp_path / "checkpoint-2").exists()


def check(tmp_path, code, *words):
    (script := tmp_path / "train.py").write_text(textwrap.dedent(code))
    report = tmp_path / "report.json"
    status = main(["check", "--soc", "910b", "--json", str(report), *words, str(script)])
    return status, json.loads(report.read_text())


def test_one_rank_stands_for_all(tmp_path, capsys):
    code = """
        import os, torch, torch.distributed as dist
        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("hccl")
        assert (dist.get_rank(), dist.get_world_size(), torch.npu.current_device()) == (11, 64, 3)
        count, shard, whole = torch.tensor([2, 3]).npu(), torch.ones(1 << 24).npu(), torch.empty(1 << 30, device="npu")
        dist.all_reduce(count)
        dist.broadcast(count, 0)
        assert count.tolist() == [128, 192]
        dist.all_gather_into_tensor(whole, shard)
        print(whole.sum().item())
        dist.all_gather_object(names := [None] * 64, "name" * 10_000)
        assert names == ["name" * 10_000] * 64
        dist.broadcast_object_list(names)
        dist.barrier(dist.new_group(backend="gloo"))
        dist.all_reduce(count, group=dist.new_group(list(range(8, 16))))
        assert count.tolist() == [1024, 1536]
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "8", "--nproc-per-node=8"]
    status, report = check(tmp_path, code, "--shapes-only", "--cards", "64", "--rank", "11", "--", *torchrun)
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert "PASS (shapes only)" in printed and "rank 11 of 64" in printed and "train.py:11." in printed
    assert report["socs"]["ascend910b"]["shapes_only"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--cards 8 -- python", "needs --shapes-only"),
        ("--shapes-only --cards 8 --rank 8 -- python", "--rank 8"),
        ("--shapes-only --cards 0 -- python", ">= 1"),
    ],
)
def test_misuse_names_its_cause(words, message, capsys):
    assert main(["check", *words.replace("python", sys.executable).split()]) == 2
    assert message in capsys.readouterr().err
