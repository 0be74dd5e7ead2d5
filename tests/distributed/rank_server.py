"""One rank's process: runs the tests that `conftest.py` sends it."""

import pickle
import runpy
import sys
import traceback
from datetime import timedelta
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.distributed as dist

import npu_emu

sys.path[0] = str(Path(__file__).parent.parent)
tests_of = cache(runpy.run_path)


def run(rank, size, chip, store, file, name, arguments):
    test = tests_of(str(file))[name]
    with npu_emu.use(chip), npu_emu.record() as found:
        torch.npu.set_device(rank % torch.npu.device_count())
        torch.manual_seed(0)
        dist.init_process_group("hccl", f"file://{store}", timedelta(seconds=120), size, rank)
        own = {"rank": rank, "found": found}
        try:
            test(**{name: own.get(name, value) for name, value in arguments.items()})
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
    races = [str(finding) for finding in found if finding.kind == "race"]
    assert "found" in arguments or not races, "\n".join(races)


def serve(pipe):
    while True:
        try:
            task = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            run(*task)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


serve(Connection(int(sys.argv[1])))
