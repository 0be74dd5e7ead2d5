"""Which calls still have to write to which bytes. Thousands may be under way, so a look-up does not visit them all."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator

from torch import Tensor


class Spans:
    """Address ranges in order of their starts, each with the ticket of its call."""

    def __init__(self) -> None:
        self._sorted: list[tuple[int, int, int]] = []
        self._by_ticket: dict[int, list[tuple[int, int, int]]] = {}
        self._longest = 0

    def add(self, ticket: int, tensors: Iterable[Tensor]) -> None:
        spans = self._by_ticket[ticket] = [(each.data_ptr(), each.data_ptr() + each.nbytes, ticket) for each in tensors]
        for span in spans:
            insort(self._sorted, span)
            self._longest = max(self._longest, span[1] - span[0])

    def remove(self, ticket: int) -> None:
        for span in self._by_ticket.pop(ticket):
            del self._sorted[bisect_left(self._sorted, span)]
        if not self._sorted:
            self._longest = 0

    def touching(self, tensor: Tensor) -> Iterator[int]:
        """The tickets of the spans that share a byte with the tensor."""
        begin, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        candidates = slice(bisect_left(self._sorted, (begin - self._longest + 1,)), bisect_left(self._sorted, (end,)))
        return (ticket for start, stop, ticket in self._sorted[candidates] if max(start, begin) < min(stop, end))
