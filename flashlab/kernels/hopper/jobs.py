"""A job is one tile of *rows*, and a walk through the tiles of *columns* that it sees.

Rows are queries in the forward kernel. The backward kernel is `turned`: its rows are keys, and it
walks from the last query to the first. This is where a window, packed sequences and a mask decide
which tiles are visited, for both.

The loader works each job out, and hands it to the other warps on a card in shared memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashlab.kernels.hopper.compat import record
from flashlab.kernels.hopper.layouts import left_of, picked, row_numbers
from flashlab.kernels.hopper.ring import Ring, arrive, integers, read, ring_of, write
from flashlab.kernels.variants import masks, packed
from flashlab.kernels.variants.band import Band, keys_seen


class Job(NamedTuple):
    steps: Any  # tiles of columns
    ticket: Any
    batch: Any
    head: Any
    sequence: Any  # its number among those that are packed
    start: Any  # of the sequence's rows
    length: Any
    other_start: Any  # and of its columns
    other_length: Any
    row: Any  # the first
    origin: Any  # the column of step 0
    list: Any  # with a mask: the number of its list of tiles,
    whole: Any  # and how many of those, from the first on, are whole


FIELDS = gl.constexpr(len(Job._fields))
# The kernels' arguments for a `Schedule` and a `Tiling`, for whose values nothing is compiled anew.
SIZES = (
    "tickets", "tiles", "paired", "abreast", "spare", "heads", "n_rows", "n_columns", "left",
    "right", "STARTS", "OTHER_STARTS", "count", "batch_step", "head_step", "length",
)  # fmt: skip


@gluon.jit
def own(job):
    return packed.Span(job.batch, job.sequence, job.start, job.length)


@gluon.jit
def other(job):
    return packed.Span(job.batch, job.sequence, job.other_start, job.other_length)


@record
class Tiling:
    heads: gl.tensor
    n_rows: gl.tensor
    n_columns: gl.tensor
    left: Any  # of the band, as the rows see it. The side that a window has may be None.
    right: Any
    STARTS: Any  # these three for packed sequences
    OTHER_STARTS: Any
    count: Any
    lists: Any  # a mask's
    ORDER: Any  # see order.py
    rows: gl.constexpr
    columns: gl.constexpr
    turned: gl.constexpr

    @gluon.jit
    def job(self, schedule, ticket):
        """With `steps` -1 if this ticket stands for no tile."""
        head, rank, real = schedule.tile(ticket)
        batch, head, zero = head // self.heads, head % self.heads, gl.to_tensor(0)
        index, sequence, listed = rank if self.turned else schedule.tiles - 1 - rank, zero, zero
        if self.lists.LISTS is not None:
            listed = batch * self.lists.batch_step + head * self.lists.head_step
        if self.ORDER is not None:
            entry = self.ORDER + 2 * (listed + rank)
            index, sequence = gl.load(entry), gl.load(entry + 1)
        mine, theirs, row = packed.spans(
            batch, sequence, index * self.rows, self.STARTS, self.OTHER_STARTS, self.count,
            self.n_rows, self.n_columns, self.rows,
        )  # fmt: skip

        length, origin, whole = theirs.length, zero, zero
        if self.lists.LISTS is not None:
            listed += index
            whole, steps = masks.counts(masks.numbered(self.lists, listed))
            length = gl.where(steps == 0, 0, length)
        else:
            band = Band(mine.length, length, self.left, self.right)
            origin = keys_seen(row, band)[0]
            stop = keys_seen(gl.minimum(row + self.rows, mine.length) - 1, band)[1]
            if self.turned:  # dQ's sums are in whole tiles, so these walks keep to them
                steps = gl.cdiv(stop, self.columns) - origin // self.columns
                origin = (gl.cdiv(stop, self.columns) - 1) * self.columns
            else:
                steps = gl.cdiv(stop - origin, self.columns)
        steps = gl.maximum(steps, 0 if self.turned else 1)
        return Job(
            gl.where(real & (row >= 0) & (row < mine.length), steps, -1), ticket, batch, head,
            sequence, mine.start, mine.length, theirs.start, length, row, origin, listed, whole,
        )  # fmt: skip

    @gluon.jit
    def column(self, job, t):
        """The first of step `t`."""
        if self.lists.LISTS is not None:
            return masks.tile(masks.numbered(self.lists, job.list), t) * self.columns
        else:
            return job.origin + t * (-self.columns if self.turned else self.columns)

    @gluon.jit
    def seen_by(self, job, rows):
        """`(first, stop)`: the columns that the band shows to each of these rows."""
        return keys_seen(rows, Band(job.length, job.other_length, self.left, self.right))

    @gluon.jit
    def whole_steps(self, job, row):
        """`(first, stop)`: the steps that hide nothing from the 64 rows from `row` on."""
        first, stop = 0, job.whole
        if self.lists.LISTS is None:
            low, high = self.seen_by(job, row + 63)[0], self.seen_by(job, row)[1]
            if self.turned:
                end = job.origin + self.columns
                before, after = 0 if self.right is None else end - high, end - low
                after = gl.where(row + 64 > job.length, 0, after)
            else:
                before, after = 0 if self.left is None else low - job.origin, high - job.origin
            first = gl.minimum(gl.cdiv(gl.maximum(before, 0), self.columns), job.steps)
            stop = gl.minimum(gl.maximum(after // self.columns, first), job.steps)
        return first, stop

    @gluon.jit
    def masked(self, x, job, row, t):
        """Step `t`'s scores for the 64 rows from `row` on, with -inf for those that are hidden."""
        rows, column = row + row_numbers(x), self.column(job, t)
        first, stop = self.seen_by(job, rows)
        if self.turned:  # a key past the end would add to dQ
            first = gl.where(rows < job.length, first, column + self.columns)
        if self.lists.LISTS is not None:
            LIST = masks.numbered(self.lists, job.list)
            at = masks.bits(self.lists, LIST, t, self.rows, self.columns)
            at, words = at + rows % self.rows * (self.columns // 32), ()
            for word in gl.static_range(self.columns // 32):  # the band takes out more bits
                bits = gl.load(at + word)
                if self.right is not None:
                    bits &= lowest(stop - column - 32 * word)
                if self.left is not None:
                    bits &= ~lowest(first - column - 32 * word)
                words += (bits,)
            x = gl.where(picked(x, words), x, float("-inf"))
        else:
            if self.right is not None:
                x = gl.where(left_of(x, stop - column), x, float("-inf"))
            if self.left is not None:
                x = gl.where(left_of(x, first - column), float("-inf"), x)
        return x


@gluon.jit
def plain_until(step, first_whole, whole):
    """Whole steps from this one on get a *plain* loop, with no branch in it, if they are many.

    For a few, a second loop costs more than it saves: it is no longer in the instruction cache.
    """
    return gl.where((first_whole <= step) & (whole >= step + 12), whole, step)


@gluon.jit
def lowest(n):
    """An integer with this many of its lowest bits set."""
    return gl.where(n >= 32, -1, ~(-1 << gl.minimum(gl.maximum(n, 0), 31)))


@record
class Cards:
    """A ring of two jobs. A card with `steps` -1 says that there are no more."""

    ring: Ring
    fields: gl.shared_memory_descriptor

    @gluon.jit
    def post(self, r, job):
        self.ring.claim(r)
        for i in gl.static_range(FIELDS):
            write(self.fields, self.ring.slot(r) * FIELDS + i, job[i])
        arrive(self.ring.full.index(self.ring.slot(r)))

    @gluon.jit
    def post_end(self, r):
        none = gl.to_tensor(-1)
        self.post(r, (none,) * FIELDS)

    @gluon.jit
    def wait(self, r):
        """Whether card `r` has a job on it."""
        self.ring.wait(r)
        return self.job(r).steps >= 0

    @gluon.jit
    def job(self, r):
        """Only the fields that are used are read. Reading again later saves their registers."""
        x = ()
        for i in gl.static_range(FIELDS):
            x += (read(self.fields, self.ring.slot(r) * FIELDS + i),)
        return Job(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12])

    @gluon.jit
    def release(self, r):
        self.ring.release(r)


@gluon.jit
def new_cards(readers: gl.constexpr):
    return Cards(ring_of(integers(2), 1, readers), integers(2 * FIELDS))
