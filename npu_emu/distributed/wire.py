"""Bytes between the ranks of one group, over gloo's send and receive, on threads of our own."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_LENGTH_BYTES = torch.int64.itemsize
COLLECTIVES, _MESSAGES, _NOBODY = range(3)  # gloo's tags


class PeerLostError(Exception):
    """A rank has gone or stayed silent. The text completes a sentence that starts with the rank."""

    def __init__(self, rank: int, why: str) -> None:
        super().__init__(why)
        self.rank = rank


def room(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


class Wire:
    """Both ends must agree on a length beforehand, since gloo aborts the process if they do not."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size, self.timeout = rank, size, timeout
        self._to_self: queue.SimpleQueue[Tensor | None] = queue.SimpleQueue()
        self._gloo: Any = None
        if size > 1:
            self._connect(store)

    def _connect(self, store: dist.Store) -> None:
        """gloo fails on a rank that is still connecting when another hangs up, so none goes on before all are done."""
        others = [peer for peer in range(self.size) if peer != self.rank]
        try:
            self._gloo = dist.ProcessGroupGloo(store, self.rank, self.size, self.timeout)
            self.trade({peer: room(1).zero_() for peer in others}, dict.fromkeys(others, 1), COLLECTIVES)
        except (RuntimeError, PeerLostError) as error:
            raise dist.DistBackendError(
                f"hccl: rank {self.rank} of a group of {self.size} could not connect to the others. "
                "Every member must make the group, and GLOO_SOCKET_IFNAME chooses the network interface.\n"
                f"{error.__cause__ or error}"
            ) from error

    def trade(self, outgoing: Mapping[int, Tensor], lengths: Mapping[int, int], tag: int) -> dict[int, Tensor]:
        """Send bytes to other ranks, and receive so many bytes from each of those in `lengths`."""
        incoming = {peer: room(length) for peer, length in lengths.items()}
        timeout, start, posted = self.timeout, time.monotonic(), []
        peer = self.rank  # after a failure, the loops below leave the rank to blame here
        try:
            for direction, buffers in (("recv", incoming), ("send", outgoing)):
                for peer, buffer in buffers.items():
                    if len(buffer):
                        posted.append((peer, getattr(self._gloo, direction)([buffer], peer, tag)))
            for peer, work in posted:  # noqa: B007
                work.wait(timeout)
        except RuntimeError as error:
            self.hang_up()
            late = time.monotonic() - start >= timeout.total_seconds()
            why = self._silence() if late else "has exited, failed or left the group"
            raise PeerLostError(peer, why) from error
        return incoming

    def _silence(self) -> str:
        return f"did not make a matching call before the timeout of {self.timeout.total_seconds():g} s"

    def send(self, peer: int, data: Tensor) -> None:
        if peer == self.rank:
            self._to_self.put(data)
        else:
            for part in (torch.tensor([len(data)], device="cpu").view(torch.uint8), data):
                self.trade({peer: part}, {}, _MESSAGES)

    def receive(self, peer: int) -> Tensor:
        if peer != self.rank:
            length = self.trade({}, {peer: _LENGTH_BYTES}, _MESSAGES)[peer].view(torch.int64)
            return self.trade({}, {peer: int(length)}, _MESSAGES)[peer]
        with suppress(queue.Empty):
            if (data := self._to_self.get(timeout=self.timeout.total_seconds())) is not None:
                return data
        self._to_self.put(None)
        raise PeerLostError(peer, self._silence())

    def hang_up(self) -> None:
        """End every wait, here and on the other ranks. gloo closes its connections when any wait times out."""
        self._to_self.put(None)
        for peer in range(self.size):
            if peer != self.rank and self._gloo:
                with suppress(RuntimeError):
                    self._gloo.recv([room(1)], peer, _NOBODY).wait(timedelta(milliseconds=1))

    def release(self) -> None:
        self._gloo = None


class Worker:
    """A thread that runs tasks in order. Unlike an executor's, it does not keep a failed program from exiting."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="hccl", daemon=True)
        self._thread.start()

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((task, future))
        return future

    def stop(self) -> None:
        self._tasks.put(None)
        self._thread.join()

    def _serve(self) -> None:
        with torch.inference_mode():
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        """A function of its own, so that an idle thread holds on to no buffer."""
        if (item := self._tasks.get()) is None:
            return False
        task, future = item
        try:
            future.set_result(task())
        except Exception as error:
            future.set_exception(error)
        return True
