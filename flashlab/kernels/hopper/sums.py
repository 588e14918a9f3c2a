"""dQ's float32 sums in global memory, which all programs add to. They are in *shares* of 64 by 64.

As a rule programs add in whatever order they come, and the last bits of dQ can differ from run to
run. The sums must then start at 0. Clearing them all beforehand would take a tenth as long as a
short backward pass. So the jobs of each section of the schedule clear the sums of the next.

If the plan is `ordered`, tiles of keys take turns at each share, first to last, and the bits never
vary. The first writes, so nothing is cleared.

Either way a job waits only for one with an earlier ticket, which has begun. So none waits for ever.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashlab.kernels.hopper.compat import (
    add_out,
    await_copies_out,
    copy_out,
    fence_async_global,
    record,
    sync_warps,
)
from flashlab.kernels.hopper.schedule import Schedule

SHARE = gl.constexpr([16, 256])  # as TMA sees one: it takes no more than 256 in a row


@record
class Sums:
    SUMS: gl.tensor
    # Two for each tile of queries: the key after the last that was added, if they are ordered.
    # Or else one for each section: how many warps have done their part to clear it.
    FLAGS: gl.tensor
    schedule: Schedule
    per_head: gl.tensor  # shares

    @gluon.jit
    def clear(self, ticket, g: gl.constexpr):
        """Half of this ticket's part of the next section."""
        abreast, tickets = self.schedule.abreast, self.schedule.abreast * self.schedule.tiles
        section, shares = ticket // tickets + 1, abreast * self.per_head
        if section * tickets < self.schedule.tickets:
            first = (section * abreast - self.schedule.spare) * self.per_head
            places = gl.arange(0, 512, gl.BlockedLayout([4], [32], [1], [0]))
            for share in range(first + 2 * (ticket % tickets) + g, first + shares, 2 * tickets):
                for start in range(0, 64 * 64, 512):
                    gl.store(self.SUMS + share.to(gl.int64) * 64 * 64 + start + places, 0.0)
            sync_warps()
            gl.atomic_add(self.FLAGS + section, 1, sem="release")

    @gluon.jit
    def await_clearing(self, ticket):
        """The first section was cleared by the kernel before."""
        tickets = self.schedule.abreast * self.schedule.tiles
        if ticket >= tickets:
            self.await_flag(ticket // tickets, 2 * tickets)

    @gluon.jit
    def await_flag(self, flag, value):
        while gl.atomic_add(self.FLAGS + flag, 0, sem="acquire") != value:
            pass
        fence_async_global()

    @gluon.jit
    def add(self, problem, outbox, SHARES, job, member, i, sent, g: gl.constexpr):
        """What warp group `g` makes of the tile of queries at `i`: every second share."""
        shares: gl.constexpr = problem.plan.shares
        block, first = problem.block(job, member, i), False
        if problem.plan.ordered:
            first = (job.row == 0) | (i >= problem.tiling.seen_by(job, job.row - 1)[1])
            if not first:
                self.await_flag(2 * block + g, job.row)
        for share in gl.static_range(g, shares, 2):
            at = (block * shares + share) * SHARE[0], 0
            outbox.wait(sent, g)
            if first:
                copy_out(SHARES, at, outbox.share(g))
            else:
                add_out(SHARES, at, outbox.share(g))
            sent = outbox.release(sent, g)
        if problem.plan.ordered:
            await_copies_out()
            gl.atomic_xchg(
                self.FLAGS + 2 * block + g, job.row + problem.plan.block_k, sem="release"
            )
        return sent
