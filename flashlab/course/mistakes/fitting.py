"""Finding the largest size that fits in a memory, and the ways in which that goes wrong."""

import bisect
import operator
from collections.abc import Callable
from dataclasses import dataclass

from flashlab.course.exercise import Mistake


@dataclass(frozen=True, kw_only=True)
class Search:
    """It gives the largest multiple n of `step` for which `square * n**2 + thin * n` fits."""

    fits: Callable[[float, int], bool] = operator.le
    overshoot: float = 0  # in steps

    def __call__(self, square: int, thin: int, room: int, step: int) -> int:
        def too_big(steps: int) -> bool:
            n = (steps - self.overshoot) * step
            return not self.fits(square * n * n + thin * n, room)

        return step * bisect.bisect_left(range(1, room + 2), True, key=too_big)


_NOT_BYTES = "it counts numbers, not bytes"
_SEARCHES = {
    "it returns the first size that does not fit, not the last that does": Search(overshoot=1),
    "the size is rounded up, not down": Search(overshoot=1, fits=operator.lt),
    "the size is rounded to the nearest, not down": Search(overshoot=0.5),
    "a size that takes the very last byte is turned away": Search(fits=operator.lt),
}


@dataclass(frozen=True, kw_only=True)
class Longest:
    squares: int = 2  # S and P
    thin: int = 4  # Q, K, V and O
    each: Callable[[int, int], int] = lambda heads, size: heads * size  # bytes for one entry
    search: Search = Search()

    def __call__(self, room: int, heads: int, head_dim: int, size: int) -> int:
        each = self.each(heads, size)
        return self.search(self.squares * each, self.thin * head_dim * each, room, 1)


LONGEST = [
    Mistake("only one of S and P is counted", Longest(squares=1), "Where the memory goes"),
    Mistake("Q, K, V and O are left out", Longest(thin=0), "Where the memory goes"),
    Mistake("only three of Q, K, V and O are counted", Longest(thin=3), "Where the memory goes"),
    Mistake("it counts only one head", Longest(each=lambda heads, size: size)),
    Mistake(_NOT_BYTES, Longest(each=lambda heads, size: heads)),
    *(Mistake(when, Longest(search=search)) for when, search in _SEARCHES.items()),
]


@dataclass(frozen=True, kw_only=True)
class LargestTile:
    """Its first three fields give the bytes for one entry, from those of an input's element."""

    qkv: Callable[[int], int] = lambda size: 3 * size
    scores: Callable[[int], int] = lambda size: 4
    o: Callable[[int], int] = lambda size: 4
    step: int = 16
    search: Search = Search()

    def __call__(self, room: int, head_dim: int, size: int) -> int:
        thin = (self.qkv(size) + self.o(size)) * head_dim
        return self.search(self.scores(size), thin, room, self.step)


LARGEST_TILE = [
    Mistake("only the scores are counted", LargestTile(qkv=lambda size: 0, o=lambda size: 0)),
    Mistake("the tile of scores is left out", LargestTile(scores=lambda size: 0)),
    Mistake("the block of O is left out", LargestTile(o=lambda size: 0)),
    Mistake(
        "the scores and O take the inputs' bytes_per_element, though both are in float32",
        LargestTile(scores=lambda size: size, o=lambda size: size),
    ),
    Mistake(
        "O takes the inputs' bytes_per_element, though it is in float32",
        LargestTile(o=lambda size: size),
    ),
    Mistake(
        "Q, K and V are taken to be in float32, whatever bytes_per_element is",
        LargestTile(qkv=lambda size: 12),
    ),
    Mistake("the block may be any whole number, not only a multiple of 16", LargestTile(step=1)),
    *(Mistake(when, LargestTile(search=search)) for when, search in _SEARCHES.items()),
]
