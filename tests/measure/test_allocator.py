import pytest
import torch

import flashlab
from flashlab.algorithms.naive import attention
from flashlab.measure.allocator import Allocator


def block(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8)


def readings(gpu):
    return gpu.memory_allocated(), gpu.max_memory_allocated(), gpu.memory_reserved()


def test_a_tensor_counts_until_its_last_view_is_gone():
    gpu = Allocator(held=10)
    view = gpu.run(lambda: block(100).zero_()[:5])
    assert readings(gpu) == (110, 110, 110)
    del view
    assert readings(gpu) == (10, 110, 110)
    gpu.reset_peak_memory_stats()
    gpu.empty_cache()
    assert readings(gpu) == (10, 10, 10)


def test_a_freed_block_serves_only_what_fits_in_it():
    gpu = Allocator()
    for nbytes in (100, 100, 60, 101, 0):
        gpu.run(block, nbytes)
    assert (gpu.mallocs, gpu.memory_reserved()) == (2, 201)


def test_the_cache_is_emptied_before_memory_runs_out():
    gpu = Allocator(capacity=150)
    gpu.run(block, 100)
    kept = gpu.run(block, 120)
    assert gpu.memory_reserved() == kept.nbytes
    with pytest.raises(torch.OutOfMemoryError, match="120 of those are from before"):
        gpu.run(block, 31)


def test_its_peak_is_that_of_a_trace():
    gpu, x = Allocator(), torch.randn(3, 2, 50, 8)
    gpu.run(attention, *x)
    assert gpu.max_memory_allocated() == flashlab.trace(attention, *x).peak_bytes


def test_more_held_than_fits_is_refused():
    with pytest.raises(ValueError, match="held must be"):
        Allocator(capacity=5, held=6)


@pytest.mark.gpu
def test_torch_too_cannot_reuse_blocks_for_a_growing_tensor():
    gpu, sizes = Allocator(), [mib * 2**20 for mib in range(16, 48, 2)]
    pool = torch.cuda.MemPool()  # apart from whatever other tests have left in the cache
    before = torch.cuda.memory_reserved()
    with torch.cuda.use_mem_pool(pool):
        for nbytes in sizes:
            gpu.run(lambda n=nbytes: torch.empty(n, dtype=torch.uint8, device="cuda"))
    assert torch.cuda.memory_reserved() - before == gpu.memory_reserved() == sum(sizes)
