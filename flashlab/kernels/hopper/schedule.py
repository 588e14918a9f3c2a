"""Which tiles each program of a persistent grid takes.

There is one program for each SM. Tiles are numbered by *tickets*, a few heads at a time, so that
programs which run together find those heads in the L2 cache. There are two ways to share them out:

    dealt    in turn, where the host knows what each tile costs. Under a causal mask they go in
             pairs, the longest that is left and the shortest, so that all pairs cost the same.
    drawn    from a counter, longest first, by whichever program is free
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashlab.kernels.hopper.compat import record


class Sizes(NamedTuple):
    """The numbers of a `Schedule`, on the host."""

    tickets: int
    tiles: int
    paired: int = 0
    abreast: int = 1
    spare: int = 0


def dealt(heads: int, tiles: int, paired: bool) -> Sizes:
    return Sizes(heads * (tiles + (tiles & paired)), tiles, int(paired))


def drawn(heads: int, tiles: int, section: int) -> Sizes:
    """Heads go abreast, in sections of about this many tickets. In a large one, short tiles can
    fill the gaps that long ones leave. A small one takes less of the L2 cache."""
    sections = min(max(heads * tiles // max(section, 1), 1), heads)
    abreast = -(-heads // sections)
    spare = -heads % abreast
    return Sizes((heads + spare) * tiles, tiles, 0, abreast, spare)


@record
class Schedule:
    # If tickets are drawn: the counter, and then for each ticket the next that its program drew.
    DRAWN: Any
    tickets: gl.tensor  # in the whole grid
    tiles: gl.tensor  # in each head
    paired: gl.tensor  # 1 or 0
    abreast: gl.tensor  # heads
    spare: gl.tensor  # heads that do not exist, and make up the number of the first to go abreast

    @gluon.jit
    def first(self):
        return gl.program_id(0) << self.paired

    @gluon.jit
    def after(self, ticket, again: gl.constexpr):
        """This program's next ticket. Going through them `again`, it gets the same ones."""
        if self.DRAWN is None:
            others = (gl.num_programs(0) - 1) << self.paired
            following = ticket + 1 + gl.where((ticket & self.paired) == self.paired, others, 0)
        elif again:
            following = gl.load(self.DRAWN + 1 + ticket, volatile=True)
        else:
            following = gl.num_programs(0) + gl.atomic_add(self.DRAWN, 1, sem="relaxed")
            gl.store(self.DRAWN + 1 + ticket, following)
        return following

    @gluon.jit
    def tile(self, ticket):
        """`(head, rank, real)`. Heads are those of the whole batch, and rank 0 is the longest."""
        if self.DRAWN is None:
            pair, per_head = ticket >> self.paired, (self.tiles + self.paired) >> self.paired
            head = pair // per_head
            # Shifted by one each time round, or the same programs could get every middle tile.
            rank = (pair + head * per_head // gl.num_programs(0)) % per_head
            second, partner = (ticket & self.paired) != 0, self.tiles - 1 - rank
            return head, gl.where(second, partner, rank), ~(second & (partner == rank))
        else:
            level = ticket // self.abreast
            head = level // self.tiles * self.abreast + ticket % self.abreast - self.spare
            return gl.maximum(head, 0), level % self.tiles, head >= 0
