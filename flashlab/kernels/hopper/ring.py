"""A ring of tiles in shared memory, and the barrier protocol that all warps follow.

A barrier counts arrivals. When it has all that it expects, it flips its *phase*, one bit, and
starts again. `mbarrier.wait(barrier, phase)` returns once the phase of that parity is over.

Each slot of a ring has two barriers. The writer and the readers never talk otherwise: each counts
the tiles for itself, and tile `n` lies in slot `n % stages`, on lap `n // stages`.

    writer                                   each reader
    claim(n):    wait until `empty`          wait(n):     wait until `full`
    publish(n):  arrive at `full`            release(n):  arrive at `empty`

On the first lap there is nothing to wait for, and the writer asks for the phase *before* the
first, which a new barrier counts as over. One bit is enough because nobody can get a whole lap
ahead. When the writer is TMA, `full` also counts the bytes as they land.

Matrix products read shared memory after the instruction has been issued. So a reader releases a
tile only once it has waited for the last product that reads it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from flashlab.kernels.hopper.compat import copy_in, copy_out, record, sync_warps


@gluon.jit
def barriers(n: gl.constexpr, arrivals: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [n, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(n):
        mbarrier.init(made.index(i), count=arrivals)
    return made


@gluon.jit
def retire(made):
    """End some barriers' life, once all warps have finished. Every barrier needs this, used or not.

    Otherwise the compiler gives an unused one's memory to a tile. The GPU still counts it as a
    barrier, and writes it back over the tile whenever the GPU switches to another process.
    """
    n: gl.constexpr = made.shape[0]
    for i in gl.static_range(n):
        mbarrier.invalidate(made.index(i))


@gluon.jit
def arrive(barrier):
    """One thread arrives for its whole partition, whose other warps must have got here."""
    sync_warps()
    mbarrier.arrive(barrier)


@record
class Ring:
    slots: gl.shared_memory_descriptor  # (stages * across, ...)
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    stages: gl.constexpr
    across: gl.constexpr  # a tile may be several panels side by side, since 192 is no power of 2

    @gluon.jit
    def slot(self, n):
        return (n.to(gl.uint32) % self.stages).to(gl.int32)

    @gluon.jit
    def phase(self, n):
        return (n.to(gl.uint32) // self.stages % 2).to(gl.int32)

    @gluon.jit
    def tile(self, n):
        """Tile `n` as a matrix, with no waiting."""
        return self.panels(n)[0]

    @gluon.jit
    def panels(self, n):
        return self.panels_in(self.slot(n))

    @gluon.jit
    def panels_in(self, slot):
        found = ()
        for panel in gl.static_range(self.across):
            found += (matrix(self.slots.index(slot * self.across + panel)),)
        return found

    @gluon.jit
    def claim(self, n):
        mbarrier.wait(self.empty.index(self.slot(n)), self.phase(n) ^ 1)

    @gluon.jit
    def publish(self, n):
        fence_async_shared()  # the tensor cores see ordinary stores only after this
        arrive(self.full.index(self.slot(n)))

    @gluon.jit
    def fetch(self, n, source, at):
        """Claim tile `n`, and have TMA write it and publish it."""
        self.claim(n)
        full = self.full.index(self.slot(n))
        mbarrier.expect(full, self.across * source.block_type.nbytes)
        for panel in gl.static_range(self.across):
            copy_in(source, at, full, self.slots.index(self.slot(n) * self.across + panel))
            at = at[:-1] + (at[-1] + source.block_shape[-1],)  # noqa: RUF005

    @gluon.jit
    def wait(self, n):
        mbarrier.wait(self.full.index(self.slot(n)), self.phase(n))
        return self.tile(n)

    @gluon.jit
    def release(self, n):
        arrive(self.empty.index(self.slot(n)))

    @gluon.jit
    def skip(self, n):
        """A reader with no use for a tile still waits for it, or it could get a lap ahead."""
        self.wait(n)
        self.release(n)

    @gluon.jit
    def close(self):
        retire(self.full)
        retire(self.empty)

    @gluon.jit
    def beside(self, source):
        """A ring of other tiles that come and go with these. Each such ring is one more writer."""
        return Ring(buffers(source, self.stages), self.full, self.empty, self.stages, 1)


@gluon.jit
def ring_of(slots, writers: gl.constexpr, readers: gl.constexpr, across: gl.constexpr = 1):
    stages: gl.constexpr = slots.shape[0] // across
    return Ring(slots, barriers(stages, writers), barriers(stages, readers), stages, across)


@gluon.jit
def ring_for(
    source, stages: gl.constexpr, writers: gl.constexpr, readers: gl.constexpr,
    across: gl.constexpr = 1,
):  # fmt: skip
    """A ring of a descriptor's tiles."""
    return ring_of(buffers(source, stages * across), writers, readers, across)


@gluon.jit
def buffers(source, n: gl.constexpr):
    """Room for `n` of a descriptor's tiles."""
    shape: gl.constexpr = [n] + source.block_type.shape  # noqa: RUF005  (Triton 3.6 has no *)
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def send(x, buffer, target, at):
    """Write `x` to global memory by way of `buffer`, and do not wait for it to get there."""
    tma.store_wait(0)  # for the last tile to leave the buffer
    sync_warps()
    matrix(buffer).store(x)
    fence_async_shared()
    sync_warps()
    copy_out(target, at, buffer)


@gluon.jit
def matrix(tile):
    """A tile of one head is `(1, ..., 1, rows, head_dim)` to TMA."""
    if len(tile.shape) > 2:
        return tile.reshape([tile.shape[-2], tile.shape[-1]])
    else:
        return tile


@gluon.jit
def integers(n: gl.constexpr):
    """Room for `n` of them, to `write` and to `read` one at a time."""
    return gl.allocate_shared_memory(gl.int32, [n, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write(room, i, number):
    room.index(i).store(gl.full([1], number, gl.int32, _one_number(gl.num_warps())))


@gluon.jit
def read(room, i):
    return room.index(i).load(_one_number(gl.num_warps())).item()


@gluon.constexpr_function
def _one_number(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])
