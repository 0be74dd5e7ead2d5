"""One rank's end of a group: its streams, and the calls that are under way on them.

As on the chip, launching a call does not wait for other ranks. Its inputs are copied then, a thread moves them, and
the outputs are written when the program waits or makes a later call on the group, so a missing wait gives old values.
"""

from __future__ import annotations

import itertools
import os
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from npu_emu.distributed import calls, deadlocks, protocol, routes
from npu_emu.distributed.calls import Request
from npu_emu.distributed.options import Options
from npu_emu.distributed.reports import Reporter
from npu_emu.distributed.spans import Spans
from npu_emu.distributed.wire import Wire, Worker
from npu_emu.native import library
from npu_emu.rules import RuntimeEvent
from npu_emu.runtime import signals, streams

DESTROYED = "This hccl process group has been destroyed."

_DEVICE = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
_PAIRED = ("send", "recv")
_GRACE = 1.0  # seconds that a closing group gives to receives that nobody waited for
_numbers = itertools.count()
_launching = threading.local()  # carries the lane into `_kernel` and the job out, which its schema cannot
_lock = threading.RLock()

groups: dict[int, Group] = {}
"""The open groups, by number."""

_awaited: dict[int, Job] = {}
"""By ticket, the jobs that are still to be delivered or that have failed."""


class Receipt(NamedTuple):
    """What `work_of` in backend.cpp takes."""

    ticket: int
    device: int
    stream: int
    drains_device: bool


@dataclass(eq=False)
class Job:
    """A call from its launch until it is delivered, which is when its outputs are written."""

    group: Group
    request: Request
    description: str
    future: futures.Future[protocol.Outcome]
    need: deadlocks.Need
    lane: Lane | None = None
    """None while a graph is replayed."""
    ticket: int = field(default_factory=lambda: next(_numbers))
    error: Exception | None = None


@dataclass(eq=False)
class Lane:
    """One of the group's streams, and its jobs in the order in which the chip would run them."""

    stream: torch.Stream
    jobs: deque[Job] = field(default_factory=deque)
    unwritten: Spans = field(default_factory=Spans)
    """The outputs of those jobs."""

    def add(self, job: Job, outputs: Sequence[Tensor]) -> None:
        self.jobs.append(job)
        self.unwritten.add(job.ticket, outputs)

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)
        self.unwritten.remove(job.ticket)

    def until(self, job: Job) -> list[Job]:
        with _lock:
            return list(itertools.islice(self.jobs, self.jobs.index(job) + 1)) if job in self.jobs else []


@contextmanager
def _unseen() -> Iterator[None]:
    """Our own work on CPU tensors is no business of the program's modes or of autograd."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
        yield


def _is_ready(job: Job) -> bool:
    """A send has its own copy of the data, so it holds nothing up."""
    return job.future.done() or job.request.method == "send"


def _write(outcome: protocol.Outcome) -> None:
    with _unseen():
        for target, elements in outcome.writes:
            if target.untyped_storage().nbytes():  # or the program has freed it meanwhile
                target.data.copy_(elements.view(target.shape))  # autograd does not hear of HCCL's writes


def _deliver(job: Job) -> None:
    """Wait for the other ranks, and then write the outputs or raise."""
    sending = job.request.method == "send"
    failure = None if sending else job.group.await_peers(job)
    with _lock:
        if job.lane:
            if job not in job.lane.jobs:  # another thread was quicker
                return
            job.lane.remove(job)
        if failure:
            job.error = job.group.explain(job, failure)
            raise job.error
        try:
            if not sending:
                _write(outcome := job.future.result())
                job.group.remark(job.request, outcome)
        finally:
            _awaited.pop(job.ticket, None)  # only now: a thread that does not find it goes on to read the outputs


def finish(ticket: int) -> None:
    """Deliver a job and all before it on its stream."""
    if (job := _awaited.get(ticket)) and job.lane:
        for each in job.lane.until(job):
            _deliver(each)
        if job.error:
            raise job.error


def poll(ticket: int) -> bool:
    job = _awaited.get(ticket)
    if job and job.lane and not all(map(_is_ready, job.lane.until(job))):
        return False
    finish(ticket)
    return True


def _on_host_wait(event: RuntimeEvent) -> None:
    """Deliver the jobs of the stream or the device that the host waits for."""
    whole_device = event.kind == "synchronize_device"
    for job in list(_awaited.values()):
        if job.lane and not job.error:
            stream = job.lane.stream
            if stream.device_index == event.device and (whole_device or stream.stream_id == event.stream):
                finish(job.ticket)


def _kernel(outputs: list[Tensor], inputs: list[Tensor], group: int, request: str) -> None:
    lane: Lane | None = vars(_launching).pop("lane", None)
    if group not in groups:
        raise dist.DistBackendError(DESTROYED)
    _launching.job = groups[group].start(Request.loads(request), outputs, inputs, lane)
    if lane is None:  # a graph is being replayed, and its next step needs the values
        _deliver(vars(_launching).pop("job"))


@cache
def _operator(title: str) -> torch._C._DispatchOperatorHandle:
    """A launch passes through the native layer as an operator, so that race detection and graph capture see it."""
    operators = library.permanent_library("hccl", "FRAGMENT")
    operators.define(f"{title}(Tensor(a!)[] outputs, Tensor[] inputs, int group, str request) -> ()")
    operators.impl(title, "CompositeExplicitAutograd", _kernel)
    library.call("claim", f"hccl::{title}", "", "PrivateUse1", "CPU", "host")
    return torch._C._dispatch_find_schema_or_throw(f"hccl::{title}", "")


class Group:
    def __init__(self, store: dist.Store, rank: int, size: int, options: Options) -> None:
        self.rank, self.size, self.options = rank, size, options
        self.members: list[int] = options.global_ranks_in_group or list(range(size))
        self.number, self.calls = next(_numbers), 0
        self.device: int | None = None
        """Where the last collective ran."""
        with _unseen():
            self._wire = Wire(store, rank, size, options._timeout)
        self._ledger = deadlocks.Ledger(options.group_id, self.members, rank)
        self._workers: defaultdict[object, Worker] = defaultdict(Worker)
        self._lanes: dict[tuple[int, int | None], Lane] = {}
        self._sends: deque[Job] = deque()
        self._batch: dict[int, Receipt] | None = None  # by ticket, while calls are being coalesced
        self._reporter = Reporter(self.members, rank)
        groups[self.number] = self
        signals.watch(_on_host_wait, ["synchronize_device", "synchronize_stream"])

    def lane(self, device: int, peer: int | None = None) -> Lane:
        """Collectives and batches share a stream. Each peer of plain sends and receives has another."""
        with _lock:
            if (device, peer) not in self._lanes:
                self._lanes[device, peer] = Lane(streams.Stream(device))
            return self._lanes[device, peer]

    def launch(self, request: Request, outputs: list[Tensor], inputs: list[Tensor]) -> Receipt:
        self._collect()
        if request.method in ("broadcast", "reduce"):  # these write on one side only
            writes = (self.rank == request.peer) == (request.method == "reduce")
            outputs = outputs if writes else []
        tensors = outputs + inputs
        device = tensors[0].device.index if tensors else self.device
        device = library.call("current_device") if device is None else device
        paired = request.method in _PAIRED
        lane = self.lane(device, request.peer if paired and self._batch is None else None)
        if not paired:
            self.device = device
        lane.stream.wait_stream(streams.current_stream(device))
        with streams.StreamContext(lane.stream):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                for tensor in tensors:
                    tensor.record_stream(lane.stream)
            operator, _launching.lane = _operator(calls.METHODS[request.method].title), lane
            try:
                operator.redispatch_boxed(_DEVICE, outputs, inputs, self.number, request.dumps())
            finally:
                vars(_launching).pop("lane", None)
        self.calls += 1
        job = vars(_launching).pop("job")
        receipt = Receipt(job.ticket, device, lane.stream.stream_id, request.method == "barrier")
        if self._batch is not None:
            self._batch[job.ticket] = receipt
        return receipt

    def start(self, request: Request, outputs: list[Tensor], inputs: list[Tensor], lane: Lane | None) -> Job:
        """Copy the inputs and hand them to a thread. The tensors are CPU tensors over the device's bytes."""
        if lane:
            self._deliver_writers_of(inputs, lane)
        with _unseen():
            description = calls.describe(request, outputs, inputs)
            task = self._task(request, outputs, inputs, description)
            # Messages to and from each peer go their own ways, so that one that waits holds up no other.
            queue = (request.method, request.peer) if request.method in _PAIRED else "collectives"
            with _lock:
                future = self._workers[queue].submit(task)
                job = Job(self, request, description, future, self._ledger.enter(request), lane)
                if lane:
                    lane.add(job, outputs)
                    _awaited[job.ticket] = job
                if request.method == "send":
                    self._sends.append(job)
        return job

    def _deliver_writers_of(self, inputs: Sequence[Tensor], lane: Lane) -> None:
        """A call reads what earlier ones on its stream have written. Those of its own batch run beside it."""
        with _lock, _unseen():
            writers = {ticket for tensor in inputs for ticket in lane.unwritten.touching(tensor)}
        for ticket in sorted(writers):
            if ticket not in (self._batch or ()):
                finish(ticket)

    def _task(
        self, request: Request, outputs: list[Tensor], inputs: list[Tensor], description: str
    ) -> Callable[[], protocol.Outcome]:
        if request.method == "send":
            elements = routes.snapshot(routes.in_memory_order(inputs[0]))
            return partial(protocol.send, self._wire, request, elements, description)
        if request.method == "recv":
            return partial(protocol.receive, self._wire, request, routes.in_memory_order(outputs[0]), description)
        exchanges = routes.exchanges(request, outputs, inputs, self.rank, self.size)
        return partial(protocol.collective, self._wire, request, exchanges, description, self._seat())

    def _seat(self) -> str:
        """Names this rank's device in the whole job, where one computer may play several nodes."""
        machine = [os.environ.get(name) for name in ("GROUP_RANK", "ASCEND_RT_VISIBLE_DEVICES")]
        return f"{socket.gethostname()} {machine} {self.device}"

    def _collect(self) -> None:
        """Let go of what has finished though nobody has waited for it, and raise if a send has failed."""
        with _lock:
            for lane in self._lanes.values():
                while lane.jobs and (first := lane.jobs[0]).future.done() and not first.future.exception():
                    _deliver(first)
            while self._sends and self._sends[0].future.done():
                if failure := (job := self._sends.popleft()).future.exception():
                    raise self.explain(job, failure)

    def await_peers(self, job: Job) -> BaseException | None:
        failure = deadlocks.wait(job.future, job.need, job.description)
        if isinstance(failure, deadlocks.DeadlockError):
            with _unseen():
                self._wire.hang_up()
        return failure

    def explain(self, job: Job, failure: BaseException) -> Exception:
        return self._reporter.error_for(job.request, job.description, failure)

    def remark(self, request: Request, outcome: protocol.Outcome) -> None:
        self._reporter.remark(request, outcome, self.device)

    def start_batch(self) -> None:
        self._batch = {}

    def end_batch(self) -> Receipt | None:
        """The last job stands for the batch, since it is delivered after the others."""
        batch, self._batch = self._batch, None
        if not batch:
            return None
        undelivered = [ticket for ticket in batch if ticket in _awaited]
        return batch[max(undelivered or batch)]

    def count_calls(self) -> int:
        return self.calls

    def set_timeout(self, seconds: float) -> None:
        self.options._timeout = self._wire.timeout = timedelta(seconds=seconds)

    def close(self) -> None:
        """Finish what other ranks may be waiting for, and leave. A receive that nobody waited for is dropped."""
        with _lock:
            jobs = [*(job for lane in self._lanes.values() for job in lane.jobs), *self._sends]
        try:
            for job in jobs:
                if job.request.method != "recv" and (failure := self.await_peers(job)):
                    raise self.explain(job, failure)
            futures.wait([job.future for job in jobs], _GRACE)
            self._collect()
        finally:
            self.abort()

    def abort(self) -> None:
        if groups.pop(self.number, None) is None:
            return
        with _unseen():
            self._wire.hang_up()
        for worker in self._workers.values():
            worker.stop()
        self._ledger.retire()
        with _lock:
            for lane in self._lanes.values():
                for job in list(lane.jobs):
                    lane.remove(job)
                    job.error = dist.DistBackendError(DESTROYED)
        self._wire.release()
        if not groups:
            signals.watch(_on_host_wait, [])
