"""The host and `non_blocking` copies, and what a query tells it."""

import copy
import io

import pytest
import torch

import npu_emu
from support import kinds, this_line


@pytest.fixture(autouse=True)
def found():
    with npu_emu.use("ascend910b"), npu_emu.record() as findings:
        yield findings


def twos():
    return torch.full((4,), 2.0, device="npu")


def polled(what):
    while not what.query():
        pass


READS = {
    "operator": lambda host: host.sum(),
    "in a list": lambda host: torch.cat([torch.ones(1), host]),
    "item": lambda host: host[1].item(),
    "tolist": lambda host: host.tolist(),
    "numpy": lambda host: host.numpy().sum(),
    "print": lambda host: str(host),
    "cast": lambda host: host.double(),
    "copy": copy.deepcopy,
    "save": lambda host: torch.save(host, io.BytesIO()),
    "operand": lambda host: twos() * host[0],
}
WAITS = {
    "device": torch.npu.synchronize,
    "empty_cache": torch.npu.empty_cache,
    "the accelerator's empty_cache": torch.accelerator.empty_cache,
    "event": lambda: torch.npu.current_stream().record_event().synchronize(),
    "poll": lambda: polled(torch.npu.current_stream().record_event()),
    "item": lambda: twos()[0].item(),
    "pageable upload": lambda: torch.ones(1).npu(non_blocking=True),
}


@pytest.mark.parametrize("read", READS)
def test_reading_a_download_too_early_is_a_race(found, read):
    host, line = twos().to("cpu", non_blocking=True), this_line()
    READS[read](host)
    races = [each for each in found if each.kind == "race"]
    assert races and all(f"{__file__}:{line}" in each.message for each in races)
    assert {each.line for each in races} <= {READS[read].__code__.co_firstlineno, line + 1}


@pytest.mark.parametrize("wait", WAITS)
def test_any_read_may_follow_any_wait(found, wait):
    host = twos().to("cpu", non_blocking=True)
    WAITS[wait]()
    for read in READS.values():
        read(host)
    assert (host.tolist(), found) == ([2] * 4, [])


def test_what_reads_no_byte_of_the_copy_is_no_race(found):
    host, pageable, source = torch.zeros(2, 4).pin_memory(), torch.zeros(4), torch.ones(4).pin_memory()
    pageable.copy_(twos(), non_blocking=True)
    host[0].copy_(twos(), non_blocking=True)
    source.npu(non_blocking=True)
    host[1].add_(pageable + source), host.view(8).detach().contiguous().cpu(), torch.zeros_like(host), host.is_pinned()
    assert host[0].npu(non_blocking=True).tolist() == [2] * 4
    assert (host.tolist(), found) == ([[2] * 4, [3] * 4], [])


def test_an_array_holds_garbage_until_the_host_waits(found):
    host = torch.zeros(4).pin_memory()
    old = host.numpy()
    new = host.copy_(twos(), non_blocking=True).numpy()
    assert not (old == 2).any()
    torch.npu.synchronize()
    assert old.tolist() == new.tolist() == [2] * 4
    del new
    assert kinds(found) == ["unverified"]


@pytest.mark.parametrize(("with_event", "expected"), [(False, ["unverified", "race"]), (True, ["unverified"])])
def test_an_array_that_is_dropped_beside_its_event_need_not_have_been_read(found, with_event, expected):
    array = twos().to("cpu", non_blocking=True).numpy()
    if with_event:
        torch.npu.Event().record()
    del array
    assert kinds(found) == expected


@pytest.mark.parametrize(("waits", "expected"), [(False, ["unverified", "race"]), (True, [])])
def test_an_array_that_is_made_after_the_copys_event_needs_its_wait(found, waits, expected):
    host, event = twos().to("cpu", non_blocking=True), torch.npu.Event()
    event.record()
    if waits:
        event.synchronize()
    array = host.numpy()
    assert (array == 2).all() == waits
    del array
    assert kinds(found) == expected


def test_arrays_may_be_set_aside_with_one_event_on_a_stream_for_copies(found):
    side = torch.npu.Stream()
    for _ in range(3):
        sources = [twos(), twos().view(2, 2).T, twos().int()]
        with torch.npu.stream(side):
            side.wait_stream(torch.npu.default_stream())
            arrays = [each.to("cpu", non_blocking=True, copy=True).numpy() for each in sources]
            torch.Event(blocking=True).record(side)
        del arrays
    assert set(kinds(found)) == {"unverified"}


@pytest.mark.parametrize(("fate", "expected"), [("dropped", []), ("kept", ["race"]), ("uploaded", ["race"])])
def test_the_source_of_a_download_may_be_overwritten_once_nobody_can_read_its_target(found, fate, expected):
    x, side = twos(), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        held = [x.to("cpu", non_blocking=True)]
        if fate == "uploaded":
            held = [held[0].npu(non_blocking=True)]
    if fate == "dropped":
        held.clear()
    del x
    twos()
    assert kinds(found) == expected


@pytest.mark.parametrize("through_numpy", [False, True])
@pytest.mark.parametrize("waits", [False, True])
def test_the_source_of_an_upload_must_stay_as_it_is(found, through_numpy, waits):
    host, x = torch.zeros(4).pin_memory(), twos()
    buffer = host.numpy() if through_numpy else host
    for step in range(3):
        buffer[:] = step
        x.copy_(host, non_blocking=True)
        if waits:
            torch.npu.synchronize()
    assert kinds(found) == ([] if waits else ["race"])


def test_a_prefetching_loader_and_offloaded_activations_raise_no_alarm(found):
    model, side, batch = torch.nn.Linear(4, 4).npu(), torch.npu.Stream(), twos()[None]
    offload = lambda each: each.to("cpu", non_blocking=True), lambda each: each.npu(non_blocking=True)
    for pinned in torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=2, pin_memory=True):
        torch.npu.current_stream().wait_stream(side)
        batch.record_stream(torch.npu.current_stream())
        with torch.autograd.graph.saved_tensors_hooks(*offload):
            model(batch).sum().backward()
        with torch.npu.stream(side):
            batch = pinned.npu(non_blocking=True)
    assert (model.weight.grad.tolist(), found) == ([[8] * 4] * 4, [])


def test_streams_that_share_pinned_memory_need_an_order(found):
    host = twos().to("cpu", non_blocking=True)
    with torch.npu.stream(torch.npu.Stream()):
        host.npu(non_blocking=True)
    assert kinds(found) == ["race"]


def test_a_replay_s_download_needs_a_wait_too(found):
    host, x, graph = torch.zeros(4).pin_memory(), twos(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        host.copy_(x, non_blocking=True)
    graph.replay()
    host.sum()
    assert kinds(found) == ["race"]


@pytest.mark.parametrize("of_event", [False, True])
@pytest.mark.parametrize(
    ("ask", "expected"),
    [
        (lambda what: what.query(), ["race"]),
        (lambda what: [what.query(), what.query()], ["race"]),
        (lambda what: [what.query() for _ in range(10)], ["unverified"]),
        (lambda what: what.query() or what.synchronize(), []),
        (lambda what: (polled(what), what.query()), []),
    ],
)
def test_only_a_query_that_was_waited_for_is_a_wait(found, of_event, ask, expected):
    with torch.npu.stream(side := torch.npu.Stream()):
        x = twos()
    ask(side.record_event() if of_event else side)
    x * 2
    assert kinds(found) == expected


def test_a_loop_that_keeps_its_stream_busy_still_ends():
    x = twos()
    while not torch.npu.current_stream().query():
        x += 1
    assert x[0].item() < 100
