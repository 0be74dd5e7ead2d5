"""A test that takes `rank` runs on every rank of a fresh hccl group, in processes that all such tests share.

`size` and `chip` may be parametrised. A test fails if it leaves a race finding, unless it takes `found`.
"""

import inspect
import os
import pickle
import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path

import pytest


class Ranks:
    def __init__(self):
        self.started = []

    def _start(self):
        ours, theirs = Pipe()
        command = [sys.executable, Path(__file__).with_name("rank_server.py"), str(theirs.fileno())]
        self.started.append((subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours))
        theirs.close()

    def run(self, size, *task):
        while len(self.started) < size:
            self._start()
        for rank, (_, pipe) in enumerate(self.started[:size]):
            pipe.send_bytes(pickle.dumps((rank, size, *task)))
        failures = []
        for rank, (_, pipe) in enumerate(self.started[:size]):
            try:
                failure = pipe.recv() if pipe.poll(400) else "No answer."
            except EOFError:
                failure = "The process died."
            failures += [f"Rank {rank}: {failure}"] if failure else []
        if failures:
            self.stop()
            pytest.fail("\n".join(failures), pytrace=False)

    def stop(self):
        for process, pipe in self.started:
            process.kill()
            process.wait()
            pipe.close()
        self.started = []


@pytest.fixture(scope="session", autouse=True)
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        yield


@pytest.fixture(scope="session")
def ranks(loopback):
    pool = Ranks()
    yield pool
    pool.stop()


@pytest.fixture
def rank(ranks, tmp_path, size, chip):
    """Stands in for the number, which only the rank's own process knows."""


@pytest.fixture
def found():
    """The rank's findings so far."""


@pytest.fixture
def size():
    return 2


@pytest.fixture
def chip():
    return os.environ["NPU_SOC"]


def pytest_pyfunc_call(pyfuncitem):
    wanted, given = inspect.signature(pyfuncitem.obj).parameters, pyfuncitem.funcargs
    if "rank" not in wanted:
        return None
    arguments = {name: given[name] for name in wanted}
    store = given["tmp_path"] / "store"
    given["ranks"].run(given["size"], given["chip"], store, pyfuncitem.path, pyfuncitem.originalname, arguments)
    return True
