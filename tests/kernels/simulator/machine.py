"""The GPU: threads that run one at a time, barriers, TMA and the tensor cores."""

import math
import random
import threading
from dataclasses import dataclass, field

import torch

draw = random.Random()
here = threading.local()  # the program, and the partition, that this thread is


class Hang(AssertionError):
    pass


@dataclass(eq=False)
class Partition:
    program: int
    programs: int
    ready: object = lambda: True
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    pace: float = field(default_factory=lambda: 10 ** draw.uniform(-1.5, 0))
    products: list = field(default_factory=list)  # in flight, oldest first
    unread: list = field(default_factory=list)  # TMA's copies out, whose source is still in use
    unlanded: list = field(default_factory=list)


class Grid:
    """One launch."""

    def __init__(self):
        self.partitions, self.arriving, self.error = [], [], None
        self.over, self.idle = threading.Event(), 0

    def start(self, function, args, program, programs):
        partition = Partition(program, programs)
        self.partitions.append(partition)

        def work():
            here.grid, here.partition = self, partition
            try:
                self._await_turn()
                function(*args)
                assert not partition.products, "a product was never waited for"
                assert not partition.unread, "shared memory was given up while TMA read it"
                await_copies_out()
                self.partitions.remove(partition)
                self.pass_on()
            except BaseException as error:
                self.error = self.error or error
                for each in self.partitions:
                    each.turn.release()
                self.over.set()

        threading.Thread(target=work, daemon=True).start()
        return partition

    def wait_until(self, ready):
        here.partition.ready = ready
        self.pass_on()
        self._await_turn()

    def _await_turn(self):
        here.partition.turn.acquire()
        if self.error:
            raise self.error

    def pass_on(self):
        while True:
            ready = [x for x in self.partitions if x.ready()]
            if not self.arriving or (ready and draw.random() < 0.7):
                break
            self.arriving.pop(draw.randrange(len(self.arriving)))()
        if ready:
            draw.choices(ready, [x.pace for x in ready])[0].turn.release()
        elif self.partitions:
            raise Hang("every warp is waiting")
        else:
            self.over.set()


def launch(kernel, programs, args):
    grid = Grid()
    for program in range(programs):
        grid.start(kernel, args, program, programs)
    grid.pass_on()
    grid.over.wait()
    if grid.error:
        raise grid.error


def warp_specialize(partitions, warps, registers):
    grid, mine = here.grid, here.partition
    started = [grid.start(*each, mine.program, mine.programs) for each in partitions]
    grid.wait_until(lambda: not any(x in grid.partitions for x in started))


def poll():
    """Let others run, for a loop that waits on global memory."""
    here.grid.idle += 1
    if here.grid.idle > 100_000:
        raise Hang("a warp polls for ever")
    here.grid.wait_until(lambda: True)


class Barrier:
    def __init__(self, count):
        self.count, self.missing, self.bytes, self.phase = count, count, 0, 0

    def arrive(self, arrivals=1, nbytes=0):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + nbytes
        assert self.missing >= 0, "more arrivals than the barrier counts"
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.count, self.phase ^ 1
        here.grid.idle = 0

    def wait(self, parity):
        here.grid.wait_until(lambda: self.phase != parity)


class Shared:
    """A view of shared memory."""

    def __init__(self, data, barriers=None):
        self.data, self.shape, self.dtype = data, list(data.shape), data.dtype
        self.barriers = {} if barriers is None else barriers

    def index(self, i):
        assert 0 <= i < len(self.data)
        return Shared(self.data[i], self.barriers)

    def slice(self, start, length, dim=0):
        return Shared(self.data.narrow(dim, start, length))

    def permute(self, order):
        return Shared(self.data.permute(order))

    def reshape(self, shape):
        return Shared(self.data.view(shape))

    def load(self, layout):
        return self.data.clone()

    def store(self, x):
        assert (x.dtype, list(x.shape)) == (self.dtype, self.shape)
        self.data.copy_(x)

    @property
    def barrier(self):
        return self.barriers[self.data.storage_offset()]


def poison(x):
    x.view(-1).view(torch.uint8).fill_(255)
    return x


def _unchanged(x, before, by):
    assert torch.equal(x.contiguous().view(torch.uint8), before.view(torch.uint8)), (
        f"a tile changed while {by} read it"
    )


def _overlap(descriptor, at):
    """The part of a tile that lies inside its tensor: there, and as an index of the tile."""
    assert len(at) == len(descriptor.block_shape)
    assert all(-(2**31) <= i < 2**31 for i in at)
    low = [max(i, 0) for i in at]
    sizes = zip(at, low, descriptor.block_shape, descriptor.shape, strict=True)
    shape = [max(min(i + block, n) - first, 0) for i, first, block, n in sizes]
    index = tuple(slice(a - i, a - i + n) for i, a, n in zip(at, low, shape, strict=True))
    base, strides = descriptor.base, descriptor.strides
    if not math.prod(shape):
        return base.new_empty(shape), index
    offset = sum(i * step for i, step in zip(low, strides, strict=True)) % 2**64
    strides = [step if n > 1 else 0 for n, step in zip(shape, strides, strict=True)]
    return base.as_strided(shape, strides, base.storage_offset() + offset), index


def read_tile(descriptor, at):
    there, index = _overlap(descriptor, at)
    tile = there.new_zeros(descriptor.block_shape)
    tile[index] = there
    return tile


def write_tile(descriptor, at, tile, add=False):
    there, index = _overlap(descriptor, at)
    there.copy_(there + tile[index] if add else tile[index])


def copy_in(source, at, full, target):
    def land():
        target.store(read_tile(source, at))
        full.barrier.arrive(0, -target.data.nbytes)

    poison(target.data)
    here.grid.arriving.append(land)


def copy_out(target, at, source, add=False):
    here.partition.unread.append((target, at, source.data, source.data.clone(), add))


def store_wait(pending):
    assert pending == 0
    if here.partition.unread:
        here.grid.wait_until(lambda: True)
    for target, at, source, before, add in here.partition.unread:
        _unchanged(source, before, "TMA")
        here.partition.unlanded.append((target, at, before, add))
    here.partition.unread.clear()


def await_copies_out():
    """Until this, or the end, nothing lands. And then in any order."""
    store_wait(0)
    draw.shuffle(here.partition.unlanded)
    while here.partition.unlanded:
        write_tile(*here.partition.unlanded.pop())


@dataclass(eq=False)
class Product:
    value: torch.Tensor
    reading: list


def mma(a, b, acc, *, use_acc=True, is_async=False):
    assert is_async
    reading = [(x.data, x.data.contiguous().clone()) for x in (a, b) if isinstance(x, Shared)]
    a, b = (x.data.double() for x in (a, b))
    acc = acc.value if isinstance(acc, Product) else acc
    assert acc.shape == (len(a), b.shape[1])
    here.partition.products.append(Product((a @ b + (acc if use_acc else 0)).float(), reading))
    return here.partition.products[-1]


def mma_wait(pending, deps):
    products = here.partition.products
    here.grid.wait_until(lambda: True)
    while len(products) > pending:
        for x, before in products.pop(0).reading:
            _unchanged(x, before, "the tensor cores")
    assert not any(x is each for x in deps for each in products), "a product is still running"
    results = tuple(x.value if isinstance(x, Product) else x for x in deps)
    return results if len(results) > 1 else results[0]
