"""Where a warp group of the backward kernel leaves a result, for its sender to send on."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from flashlab.kernels.hopper.compat import record, viewed
from flashlab.kernels.hopper.layouts import as_held
from flashlab.kernels.hopper.ring import Ring, matrix, ring_of
from flashlab.kernels.hopper.sums import SHARE

SLOT = gl.constexpr(64 * 64 * 4)  # bytes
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
    def put_piece(self, x, X, sent, g: gl.constexpr):
        self.ring.claim(2 * sent + g)
        matrix(self.piece(X, g)).store(x.to(X.dtype))
        self.ring.publish(2 * sent + g)
        return sent + 1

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
