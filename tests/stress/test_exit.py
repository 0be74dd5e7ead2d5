"""Leaving the interpreter with work still around."""

import pytest

from support import run_python

PROGRAM = """
    import atexit, multiprocessing, os, sys, threading, torch, npu_emu

    recording = npu_emu.record()
    recording.__enter__()
    stream, event, graph = torch.npu.Stream(), torch.npu.Event(), torch.npu.NPUGraph()
    x = torch.ones(64, device="npu", requires_grad=True)
    pinned, loss = torch.ones(8).pin_memory(), (x * x).sum()
    loss.backward(retain_graph=True)
    event.record(stream)
    with torch.npu.graph(graph):
        doubled = x.detach() * 2
    cycle = [x, loss, event, graph]
    cycle.append(cycle)
    atexit.register(lambda: print("at exit", (x + 1).sum().item()))

    stop, parked = threading.Event(), threading.Event()

    def churn():
        with torch.npu.stream(torch.npu.Stream()):
            while not stop.is_set():
                torch.ones(100, device="npu").add_(1)

    def hold():
        held = torch.ones(8, device="npu") + 1
        parked.set()
        threading.Event().wait()

    def outlast():
        threading.main_thread().join()
        print("after main", (x * 3).sum().item())

    def child(tensors):
        tensors.clear()  # takes the lock that a thread of the parent may have held at the fork
        try:
            torch.ones(1, device="npu")
        except RuntimeError as error:
            sys.exit("forked subprocess" not in str(error))
        sys.exit(2)

    threading.Thread(target=hold, daemon=True).start()
    busy = [threading.Thread(target=churn) for _ in range(2)]
    for thread in busy:
        thread.start()
    for _ in range(8):
        worker = multiprocessing.get_context("fork").Process(target=child, args=([torch.ones(9, device="npu")],))
        worker.start()
        worker.join()
        assert worker.exitcode == 0, worker.exitcode
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
    assert next(batches).npu().item() == 0
    stop.set()
    parked.wait()
    threading.Thread(target=outlast).start()
    with torch.npu.stream(stream):
        (unfinished := torch.npu.NPUGraph()).capture_begin()
        x.detach() + 1
    """


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("raise SystemExit(7)", 7)])
def test_live_tensors_threads_and_forked_workers(ending, status):
    quiet = {"PYTHONWARNINGS": "ignore", "TORCH_NPU_WARNING_DISABLE": "1"}
    done = run_python(PROGRAM + ending, NPU_SOC="ascend910b", check=False, **quiet)
    assert (done.returncode, done.stdout, done.stderr) == (status, "after main 192.0\nat exit 128.0\n", "")
