"""Right answers to lesson 15's exercises, written differently from the solutions."""

import heapq
import itertools
from collections import deque

from flashlab.measure.ring_model import Arrive, Finish, Multiply, Wait, Write


def place_in_bits(n, stages):
    phase = (n // stages) & 1
    return [n % stages, phase, phase ^ 1]


def place_by_walking(n, stages):
    slot, odd = 0, False
    for _ in range(n):
        slot += 1
        if slot == stages:
            slot, odd = 0, not odd
    return slot, odd, not odd


def time_slot_by_slot(loads, computes, latency, stages):
    free, copied, now = deque([0.0] * stages), 0.0, 0.0
    for load, compute in zip(loads, computes, strict=True):
        copied = load + max(copied, free.popleft())
        now = compute + max(now, copied + latency)
        free.append(now)
    return now


def time_tick_by_tick(loads, computes, latency, stages):
    to_copy, to_compute, lands, copied, computed = list(loads), list(computes), [], 0, 0
    for now in itertools.count():
        if computed == len(loads):
            return now
        if copied < min(len(loads), computed + stages):
            to_copy[copied] -= 1
            if not to_copy[copied]:
                lands.append(now + 1 + latency)
                copied += 1
        if computed < copied and lands[computed] <= now:
            to_compute[computed] -= 1
            computed += not to_compute[computed]


def reader_with_a_queue(jobs, stages):
    places = itertools.cycle(itertools.product((0, 1), range(stages)))
    actions = []
    for tiles in jobs:
        held = deque()
        for phase, slot in itertools.islice(places, tiles):
            actions += [Wait("full", slot, phase), Multiply(slot), Finish(1)]
            if held:
                actions.append(Arrive("empty", held.popleft()))
            held.append(slot)
        actions += [Finish(0), Arrive("empty", held.pop())]
    return actions


def reader_that_releases_late(jobs, stages):
    """A job's last tile is released in the next job, and the very last never is."""
    ends = set(itertools.accumulate(jobs))
    for n in range(sum(jobs)):
        yield from (Wait("full", n % stages, n // stages % 2), Multiply(n % stages))
        yield Finish(leave=0 if n + 1 in ends else 1)
        if n:
            yield Arrive("empty", (n - 1) % stages)


def _longest_first(lengths, block):
    tiles = ((i, s) for s, n in enumerate(lengths) for i, _ in enumerate(range(0, n, block)))
    return sorted(tiles, reverse=True)


def schedule_by_heap(lengths, block, programs):
    heap = [(0, program, ()) for program in range(programs)]
    for i, s in _longest_first(lengths, block):
        steps, program, tiles = heap[0]
        heapq.heapreplace(heap, (steps + i + 1, program, ([s, i], *tiles)))
    return tuple(tiles for _, _, tiles in heap)


def schedule_by_first_fit(lengths, block, programs):
    tiles = _longest_first(lengths, block)
    total = sum(i + 1 for i, _ in tiles)
    room = [max(tiles[0][0] + 1, -(-total // programs)) + 1] * programs
    schedule = [[] for _ in room]
    for i, s in tiles:
        first = next(program for program, left in enumerate(room) if left > i)
        room[first] -= i + 1
        schedule[first].append((s, i))
    return schedule


def exchange_a_tile_ahead(tiles, stages):
    def write(n):
        if n >= stages:
            yield Wait("empty", n % stages, (n - stages) // stages % 2)
        yield from (Write(n % stages), Arrive("full", n % stages))

    yield from write(0)
    for n in range(tiles):
        yield from (Wait("full", n % stages, n // stages % 2), Multiply(n % stages))
        if n + 1 < tiles:
            yield from write(n + 1)
        yield from (Finish(), Arrive("empty", n % stages))


def exchange_with_no_empty_barrier(tiles, stages):
    """Publishing only after the last product is over tells the other group both things."""
    for n in range(tiles):
        slot = n % stages
        yield from (Write(slot), Finish(), Arrive("full", slot))
        yield from (Wait("full", slot, n // stages % 2), Multiply(slot))
    yield Finish()


ANSWERS = {
    "ring_place": [place_in_bits, place_by_walking],
    "pipeline_time": [time_slot_by_slot, time_tick_by_tick],
    "fix_ring_reader": [reader_with_a_queue, reader_that_releases_late],
    "balanced_schedule": [schedule_by_heap, schedule_by_first_fit],
    "exchange_tiles": [exchange_a_tile_ahead, exchange_with_no_empty_barrier],
}
