"""Finds ranks that wait for each other in calls that never meet: a collective and a receive, or calls on two groups.

A rank that has been blocked for a moment posts what it waits for in the job's store, with a count of all that it has
launched. It waits for a rank whose count is too low, and a ring of such ranks can never move.
"""

from __future__ import annotations

import json
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from npu_emu.distributed.calls import Request
from npu_emu.distributed.protocol import MismatchError

_INTERVAL = 0.5  # seconds
_SIGHTINGS = 3  # enough for every rank of the ring to see it before the first gives up

_launchers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()
_lost_stores: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class DeadlockError(MismatchError):
    """Its sides have ranks in the whole job."""


class Need(NamedTuple):
    """A call can end once each of `ranks` has launched `count` calls on `channel`."""

    ranks: Sequence[int]
    channel: str
    count: int  # type: ignore[assignment]


class Ledger:
    """What this rank has launched on one group. A group without a name cannot be told from others."""

    def __init__(self, name: str, members: Sequence[int], rank: int) -> None:
        self._name, self._members, self._me = name, members, members[rank]
        self.counts: Counter[str] = Counter()
        _ledgers.add(self)

    def enter(self, request: Request) -> Need:
        _launchers.add(threading.current_thread())
        if counterpart := {"send": "recv", "recv": "send"}.get(request.method):
            ranks = [self._members[request.peer]]
            own, theirs = f"{self._name} {request.method} {ranks[0]}", f"{self._name} {counterpart} {self._me}"
        else:
            ranks, own, theirs = list(self._members), self._name, self._name
        self.counts[own] += 1
        return Need(ranks if self._name else [], theirs, self.counts[own])

    def retire(self) -> None:
        """A later group may take the name."""
        _ledgers.discard(self)


def _nobody_else_may_launch() -> bool:
    """Autograd's threads work only while the program waits in `backward()`, so they count as one with it."""

    def is_autograd(thread: threading.Thread) -> bool:
        return isinstance(thread, threading._DummyThread)

    current = threading.current_thread()
    itself = threading.main_thread() if is_autograd(current) else current
    others = (thread for thread in threading.enumerate() if thread is not itself and not is_autograd(thread))
    return not any(thread in _launchers or not thread.daemon for thread in others)


class _Board:
    """The notices of blocked ranks."""

    def __init__(self) -> None:
        self._store, self._me = dist.PrefixStore("npu-emu", dist.distributed_c10d._get_default_store()), dist.get_rank()

    def post(self, notice: dict[str, Any] | None) -> None:
        self._store.set(str(self._me), json.dumps(notice))

    def ring(self) -> list[tuple[int, str]]:
        """A shortest ring of blocked ranks through this one, with their calls."""
        notices: dict[int, Any] = {}

        def notice_of(rank: int) -> Any:
            if rank not in notices:
                notices[rank] = json.loads(self._store.get(str(rank))) if self._store.check([str(rank)]) else None
            return notices[rank]

        def holds_up(rank: int, need: Need) -> bool:
            notice = notice_of(rank)
            return notice is not None and notice["counts"].get(need.channel, 0) < need.count

        paths, reached = [[self._me]], set()
        for path in paths:  # it grows meanwhile: a breadth-first search
            need = Need(*notice_of(path[-1])["need"])
            for rank in need.ranks:
                if rank in reached or not holds_up(rank, need):
                    continue
                if rank == self._me:
                    return sorted((each, notices[each]["call"]) for each in path)
                reached.add(rank)
                paths.append([*path, rank])
        return []


def _watch(future: futures.Future[Any], need: Need, description: str) -> list[tuple[int, str]]:
    """The ring that this rank is in, or was in until another of its ranks gave up."""
    counts = sum((ledger.counts for ledger in _ledgers), Counter[str]())
    board, sightings = _Board(), 0
    ring: list[tuple[int, str]] = []
    try:
        board.post({"need": need, "call": description, "counts": counts})
        while sightings < _SIGHTINGS and not future.done():
            now = board.ring()
            sightings = sightings + 1 if now and now == ring else 0
            ring = now or ring
            futures.wait([future], _INTERVAL)
        board.post(None)
    except RuntimeError:  # the store's host has left
        _lost_stores.add(dist.distributed_c10d._get_default_group())
    except BaseException:
        with suppress(RuntimeError):
            board.post(None)
        raise
    stuck = future.exception() is not None if future.done() else sightings == _SIGHTINGS
    return ring if stuck else []


def wait(future: futures.Future[Any], need: Need, description: str) -> BaseException | None:
    """Wait for a call and return its failure, if any. After a `DeadlockError` the call may still be under way."""
    with suppress(futures.TimeoutError):
        return future.exception(_INTERVAL)
    can_compare = dist.is_initialized() and dist.group.WORLD not in _lost_stores and _nobody_else_may_launch()
    if can_compare and (ring := _watch(future, need, description)):
        return DeadlockError(*ring)
    return future.exception()
