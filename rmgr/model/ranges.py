"""Sets of integers kept as ranges, and the indices of an array."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

from rmgr.model.errors import invalid, quoted

MAX_INDEX = 2**53


class RangeSet:
    """`bounds` is start, stop, start, stop..., rising, with each stop excluded."""

    __slots__ = ("bounds",)

    def __init__(self, bounds: Iterable[int] = ()) -> None:
        self.bounds = list(bounds)

    @classmethod
    def of(cls, number: int) -> RangeSet:
        return cls((number, number + 1))

    def __bool__(self) -> bool:
        return bool(self.bounds)

    def __len__(self) -> int:
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    def __contains__(self, number: int) -> bool:
        return bisect_right(self.bounds, number) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        for start, stop in self.spans():
            yield from range(start, stop)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RangeSet) and self.bounds == other.bounds

    def __repr__(self) -> str:
        return f"RangeSet({self.bounds})"

    def spans(self) -> Iterator[tuple[int, int]]:
        return zip(self.bounds[::2], self.bounds[1::2], strict=True)

    def _paint(self, start: int, stop: int, inside: bool) -> None:
        low, high = bisect_left(self.bounds, start), bisect_right(self.bounds, stop)
        self.bounds[low:high] = [start] * (low % 2 != inside) + [stop] * (high % 2 != inside)

    # Arrays mostly go in order, so these two mostly move one bound.

    def add(self, number: int) -> None:
        if self.bounds and self.bounds[-1] == number:
            self.bounds[-1] += 1
        else:
            self._paint(number, number + 1, True)

    def discard(self, number: int) -> None:
        if self.bounds and self.bounds[0] == number < self.bounds[1] - 1:
            self.bounds[0] += 1
        else:
            self._paint(number, number + 1, False)

    def update(self, other: RangeSet) -> None:
        for start, stop in other.spans():
            self._paint(start, stop, True)

    def remove(self, other: RangeSet) -> None:
        for start, stop in other.spans():
            self._paint(start, stop, False)

    def __or__(self, other: RangeSet) -> RangeSet:
        result = RangeSet(self.bounds)
        result.update(other)
        return result

    def __sub__(self, other: RangeSet) -> RangeSet:
        result = RangeSet(self.bounds)
        result.remove(other)
        return result

    def __and__(self, other: RangeSet) -> RangeSet:
        """Costs by the smaller set's spans, so that one number is looked up in a large set quickly."""
        small, large = (self, other) if len(self.bounds) < len(other.bounds) else (other, self)
        bounds: list[int] = []
        for start, stop in small.spans():
            low, high = bisect_right(large.bounds, start), bisect_left(large.bounds, stop)
            bounds += [start] * (low % 2) + large.bounds[low:high] + [stop] * (high % 2)
        return RangeSet(bounds)


class ArrayIndices:
    """An array's indices in rising order. An element's position among them counts from 0."""

    __slots__ = ("_firsts", "_offsets", "limit", "ranges", "size")

    def __init__(self, text: str) -> None:
        """Reads `1-100:2,200%10`."""
        # A space between two digits stays, so that "1 2" is refused and not read as 12.
        listed, percent, limit = re.sub(r" ?([-:,%]) ?", r"\1", " ".join(text.split())).partition("%")
        if percent and not (re.fullmatch("[0-9]{1,9}", limit) and int(limit)):
            raise invalid(f"the array's limit {quoted(limit)} is not a number from 1 up")
        self.limit = int(limit) if percent else None
        self.ranges = sorted(map(_read_range, listed.split(",")), key=lambda indices: indices.start)
        for earlier, later in pairwise(self.ranges):
            if later.start <= earlier[-1]:
                raise invalid(f"the array's ranges overlap at {later.start}")
        self._firsts = [indices.start for indices in self.ranges]
        self._offsets = [0, *accumulate(map(len, self.ranges))]
        self.size = self._offsets[-1]

    def index_at(self, position: int) -> int:
        which = bisect_right(self._offsets, position) - 1
        return self.ranges[which][position - self._offsets[which]]

    def position_of(self, index: int) -> int | None:
        which = bisect_right(self._firsts, index) - 1
        if which < 0 or index not in self.ranges[which]:
            return None
        return self._offsets[which] + self.ranges[which].index(index)

    def describe(self, positions: RangeSet) -> str:
        """The indices at those positions, as they would be typed."""
        pieces = []
        for offset, indices in zip(self._offsets, self.ranges, strict=False):
            for start, stop in (positions & RangeSet((offset, offset + len(indices)))).spans():
                piece = indices[start - offset : stop - offset]
                step = f":{piece.step}" if piece.step > 1 else ""
                pieces.append(f"{piece[0]}-{piece[-1]}{step}" if len(piece) > 1 else str(piece[0]))
        return ",".join(pieces)


def _read_range(text: str) -> range:
    match = re.fullmatch("([0-9]{1,30})(?:-([0-9]{1,30})(?::([0-9]{1,9}))?)?", text)
    if not match:
        raise invalid(f"{quoted(text)} is not an array range; write it like 1-100, 1-100:2 or 1,5,9%2")
    first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
    if last < first or not step:
        raise invalid(f"the array range {text} holds no index")
    if last > MAX_INDEX:
        raise invalid(f"the array index {last} is over {MAX_INDEX}")
    return range(first, last + 1, step)
