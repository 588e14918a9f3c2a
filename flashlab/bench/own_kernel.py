"""Lesson 18's ladders, one change at a time, and a kernel of your own timed among their rungs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashlab.attention.verified import Reference
from flashlab.bench import contenders, rounds
from flashlab.bench.contenders import Contender
from flashlab.bench.meters import CudaMeter, Meter
from flashlab.kernels import runtime
from flashlab.measure import faster
from flashlab.measure.faster import Times
from flashlab.measure.results import CUDNN, DIRECTIONS, FA2, Direction, Shape

Pass = Callable[..., Any]


def forward_passes(changes: faster.Changes = faster.FORWARD) -> dict[str, Pass]:
    """Each rung as a function `(q, k, v, causal) -> (o, lse)`, from the lowest."""
    runtime.require()
    from flashlab.kernels.ladder import Rung, ladder_forward

    def run(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Any:
        return ladder_forward(q, k, v, causal, Rung(**_switches(changes, name, q.shape[-1])))

    return {name: functools.partial(run, name) for name in changes}


def backward_passes() -> dict[str, Pass]:
    """Each rung as a function `(q, k, v, o, lse, do, causal) -> (dq, dk, dv)`, from the lowest."""
    runtime.require()
    from flashlab.kernels.ladder_backward import BackwardRung, ladder_backward

    def run(name: str, q: Tensor, *rest: Any) -> Any:
        switches = _switches(faster.BACKWARD, name, q.shape[-1])
        return ladder_backward(q, *rest, rung=BackwardRung(**switches))  # type: ignore[misc]

    return {name: functools.partial(run, name) for name in faster.BACKWARD}


def _switches(changes: faster.Changes, last: str, head_dim: int) -> dict[str, Any]:
    """All the changes up to `last`. One that is a table is looked up by head dimension."""
    from flashlab.kernels.launch import Tiles

    made = list(changes.values())[: list(changes).index(last) + 1]
    return {
        name: Tiles(*x[64 if head_dim <= 64 else 128]) if isinstance(x, dict) else x
        for change in made
        for name, x in change.items()
    }


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Pass, backward: Pass, *arguments: Any) -> Tensor:
        *qkv, ctx.causal = arguments
        o, lse = forward(*arguments)
        ctx.save_for_backward(*qkv, o, lse)
        ctx.gradients = backward
        return o

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(*ctx.saved_tensors, do, ctx.causal), None


def contender(name: str, fn: Any, slack: float = 1) -> Contender:
    """`fn` is an `autograd.Function`, or a function that returns `o` or `(o, lse)`."""

    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Any:
        result = getattr(fn, "apply", fn)(q, k, v, causal)
        return result[0] if isinstance(result, tuple | list) else result

    return Contender(name, attend, slack=slack)


def joined(name: str, backward: Pass) -> Contender:
    """A backward pass, behind lesson 08's forward pass."""
    forward = forward_passes()[faster.LESSON_08]
    return contender(name, functools.partial(_Joined.apply, forward, backward))


def rungs(direction: Direction) -> list[Contender]:
    if direction == "forward":
        return [contender(name, fn) for name, fn in forward_passes().items()]
    return [joined(name, fn) for name, fn in backward_passes().items()]


def peers() -> list[Contender]:
    return [each for each in contenders.on_gpu() if each.name in (FA2, CUDNN)]


class Timer:
    """Checks contenders and times them in turn. It keeps each shape's inputs and right results."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.notes: dict[str, str] = {}  # on each contender that was left out
        has_bfloat16 = runtime.target().capability >= 80
        self.dtype = torch.bfloat16 if has_bfloat16 else torch.float16
        self._problem = functools.cache(self._new_problem)

    def _new_problem(self, shape: Shape) -> tuple[rounds.Tensors, Tensor, Reference]:
        generator = torch.Generator(self.meter.device).manual_seed(0)
        size = 4, shape.batch, shape.heads, shape.length, shape.head_dim
        q, k, v, do = torch.randn(
            size, dtype=self.dtype, device=self.meter.device, generator=generator
        )
        return (q, k, v), do, Reference(*(x[-1, -1] for x in (q, k, v, do)), causal=shape.causal)

    def times(
        self,
        each: Sequence[Contender],
        direction: Direction,
        shapes: Sequence[Shape],
        turns: int = 4,
    ) -> Times:
        """The times of those that were right on every shape."""
        found: Times = {x.name: {} for x in each}
        for number, shape in enumerate(shapes):
            qkv, do, reference = self._problem(shape)
            entries = [
                rounds.Entry(
                    x.name, functools.partial(x.attend, causal=shape.causal), qkv,
                    rounds.last_head(reference.times(x.slack)), context=x.context, do=do,
                )
                for x in each
            ]  # fmt: skip
            order = range(number * turns, (number + 1) * turns)
            for (name, _), its in rounds.compare(entries, [direction], self.meter, order).items():
                if its.ms:
                    found[name][shape] = its.ms
                else:
                    self.notes[name] = f"{its.status} on {shape}: {its.note}"
        return {name: times for name, times in found.items() if len(times) == len(shapes)}


def on_the_ladder(
    fn: Any, direction: Direction = "forward", shapes: Sequence[Shape] = (faster.EXAMPLE,)
) -> Times:
    """Time `fn(q, k, v, causal)` on this GPU, with the lesson's rungs and torch's kernels.

    Its results are checked first, and it is not timed if they are wrong.
    """
    if direction not in DIRECTIONS:
        raise ValueError(f'direction must be "forward" or "backward", got {direction!r}')
    if obstacle := contenders.triton_obstacle():
        raise RuntimeError(f"A kernel is timed on a GPU, and here {obstacle}.")
    timer = Timer(CudaMeter())
    ladder = [x for x in rungs(direction) if x.name != faster.WIDENED]  # which is slow to compile
    # Some right kernels round once more than ours, as when they scale q before the loop.
    yours = contender(faster.YOURS, fn, slack=3)
    if not timer.times([yours], direction, shapes, turns=1):  # before the wait for the rungs
        raise RuntimeError(f"Your kernel was not timed: {timer.notes[faster.YOURS]}")
    return timer.times([*ladder, yours, *peers()], direction, shapes)
