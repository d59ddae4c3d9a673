"""Sets of byte positions."""

from __future__ import annotations

from bisect import bisect_left, bisect_right


class Intervals:
    def __init__(self) -> None:
        self._edges: list[int] = []  # a start, its end, the next start...
        self.size = 0

    def add(self, start: int, stop: int) -> int:
        """How many of those positions are new."""
        if start >= stop:
            return 0
        edges = self._edges
        first, last = bisect_left(edges, start), bisect_right(edges, stop)
        first, last = first - first % 2, last + last % 2
        joined = edges[first:last]
        edges[first:last] = start, stop = min([start, *joined[:1]]), max([stop, *joined[-1:]])
        new = stop - start - (sum(joined[1::2]) - sum(joined[::2]))
        self.size += new
        return new

    def at_or_after(self, position: int) -> range:
        """The interval that holds it, or else the next; empty if there is none."""
        at = bisect_right(self._edges, position) // 2 * 2
        return range(*self._edges[at : at + 2]) if at < len(self._edges) else range(0)
