"""How the backward kernel's results leave: through shared memory, by a warp that does nothing else.

dQ's sums are in *shares* of 64 by 64, and TMA adds to them. As a rule it does so in whatever order
the programs come, and the last bits of dQ can differ from run to run.

With TURNS, the tiles of keys take turns at each share, first to last, and the bits never vary. The
first writes, so nothing has to be cleared. Nobody waits for ever: tickets are drawn in that order
too, so whoever is waited for has begun.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from flashlab.kernels.hopper.compat import add_out, await_copies_out, copy_out, record, viewed
from flashlab.kernels.hopper.jobs import own
from flashlab.kernels.hopper.layouts import as_held, pieces
from flashlab.kernels.hopper.ring import Ring, matrix, ring_of
from flashlab.kernels.variants.packed import corner

SLOT = gl.constexpr(64 * 64 * 4)  # bytes
SHARE = gl.constexpr([16, 256])  # as TMA sees one: it takes no more than 256 in a row
PLAIN = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2))


@record
class Outbox:
    """A slot for each warp group. Each side counts how many things have been `sent` through it."""

    ring: Ring

    @gluon.jit
    def share(self, g: gl.constexpr):
        return viewed(self.ring.slots, gl.float32, [2, 16, 256], PLAIN).index(g)

    @gluon.jit
    def piece(self, X, g: gl.constexpr):
        fitting: gl.constexpr = SLOT // X.block_type.nbytes
        shape: gl.constexpr = [2 * fitting] + X.block_type.shape  # noqa: RUF005
        return viewed(self.ring.slots, X.dtype, shape, X.layout).index(g * fitting)

    @gluon.jit
    def put_share(self, dq, sent, g: gl.constexpr):
        self.ring.claim(2 * sent + g)
        self.share(g).store(as_held(dq).reshape(SHARE))
        self.ring.publish(2 * sent + g)
        return sent + 1

    @gluon.jit
    def put(self, parts, X, sent, g: gl.constexpr):
        """dK or dV, whose `parts` lie side by side."""
        for part in gl.static_range(len(parts)):
            each = pieces(parts[part].to(X.dtype), X.block_shape[-1])
            for piece in gl.static_range(len(each)):
                self.ring.claim(2 * sent + g)
                matrix(self.piece(X, g)).store(each[piece])
                self.ring.publish(2 * sent + g)
                sent += 1
        return sent

    @gluon.jit
    def wait(self, sent, g: gl.constexpr):
        self.ring.wait(2 * sent + g)

    @gluon.jit
    def release(self, sent, g: gl.constexpr):
        tma.store_wait(0)  # until TMA has read the slot
        self.ring.release(2 * sent + g)
        return sent + 1


@gluon.jit
def new_outbox(dtype: gl.constexpr):
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, 2)
    return Outbox(ring_of(gl.allocate_shared_memory(dtype, [2, 64, 128], swizzled), 1, 1))


@gluon.jit
def send_shares(problem, outbox, SUMS, TURNS, job, member, i, sent, g: gl.constexpr):
    """Warp group `g` makes every second share of the tile of queries at `i`."""
    shares: gl.constexpr = problem.plan.shares
    block, first = problem.block(job, member, i), False
    if TURNS is not None:  # it holds the key after the last that was added
        first = (job.row == 0) | (i >= problem.tiling.seen_by(job, job.row - 1)[1])
        if not first:
            while gl.atomic_add(TURNS + 2 * block + g, 0, sem="acquire") != job.row:
                pass
    for share in gl.static_range(g, shares, 2):
        at = (block * shares + share) * SHARE[0], 0
        outbox.wait(sent, g)
        if first:
            copy_out(SUMS, at, outbox.share(g))
        else:
            add_out(SUMS, at, outbox.share(g))
        sent = outbox.release(sent, g)
    if TURNS is not None:
        await_copies_out()
        gl.atomic_xchg(TURNS + 2 * block + g, job.row + problem.plan.block_k, sem="release")
    return sent


@gluon.jit
def send_pieces(outbox, X, job, row, width: gl.constexpr, sent, g: gl.constexpr):
    step: gl.constexpr = X.block_shape[-1]
    for column in gl.static_range(0, width, step):
        outbox.wait(sent, g)
        copy_out(X, corner(X, own(job), job.head, row, column), outbox.piece(X, g))
        sent = outbox.release(sent, g)
    return sent


@gluon.jit
def sender(problem, shared, SUMS, TURNS, DK, DV, g: gl.constexpr):
    """One warp, which sends on all that warp group `g` puts in the outbox."""
    plan: gl.constexpr = problem.plan
    done, sent = 0, 0
    while shared.cards.wait(done):
        job = shared.cards.job(done)
        for t in range(job.steps):
            i = problem.tiling.column(job, t)
            for member in range(problem.group):
                sent = send_shares(problem, shared.outbox, SUMS, TURNS, job, member, i, sent, g)
        job = shared.cards.job(done)
        row = job.row if plan.wide else job.row + 64 * g
        if not plan.wide or g == 0:
            sent = send_pieces(shared.outbox, DV, job, row, plan.d_v, sent, g)
        if not plan.wide or g == 1:
            sent = send_pieces(shared.outbox, DK, job, row, plan.d, sent, g)
        shared.cards.release(done)
        done += 1
