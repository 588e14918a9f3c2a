"""Exercises for lesson 09."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flashlab.course.common import cases
from flashlab.course.common.cases import Arguments
from flashlab.course.common.kernel_cases import (
    HELPERS,
    case,
    large_scores,
    large_totals,
    long_heads,
    ragged,
    several_heads,
    under_a_mask,
    whole_tiles,
)
from flashlab.course.common.kernel_rules import (
    in_tiles,
    launcher_only_prepares,
    no_quadratic_buffer,
    skips_hidden_tiles,
)
from flashlab.course.common.rules import BOTH_PASSES
from flashlab.course.exercise import Exercise, Mistake, Rule, Rung, Wrong
from flashlab.tracing.torch_trace import tensors_in
from flashlab.tracing.trace import trace
from flashlab.workbench.mistakes import see
from flashlab.workbench.spec import Answer

_TWO, _TILE, _AUTOGRAD = "Two kernels", "One tile", "Joining the passes"
_OWNERS = "Who owns each gradient?"
_KNOWN = ("q", "k", "v", "lse", "do", "delta")


def _known(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, do: Tensor | None = None
) -> tuple[Any, ...]:
    """`(q, k, v, lse, do, delta, causal)`, with the two statistics as exact as float32 allows."""
    o, lse = cases.forward(q.double(), k.double(), v.double(), causal)
    do = torch.randn_like(q) if do is None else do
    return q, k, v, lse.float(), do, (do * o).sum(-1).float(), causal


def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, _, do, _, causal, *_ = arguments
    return cases.backward(q, k, v, do, causal)


def _both_passes(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, do: Tensor | None = None
) -> tuple[Any, ...]:
    return q, k, v, torch.randn_like(q) if do is None else do, causal


def _no_gradient(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
    """A right backward pass may round its scaled scores, and so be too coarse for large ones."""
    return q, k, v, torch.zeros_like(q), causal


def _from_a_sum(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
    return q, k, v, torch.ones(()).expand(q.shape), causal


def _ladder(pose: Callable[..., tuple[Any, ...]], bounds_section: str = _OWNERS) -> list[Rung]:
    """`pose` is a `Pose` that can also be given `do`."""
    return [
        *whole_tiles(pose),
        large_totals(lambda q, k, v, do: (*pose(q, k, v, False, do), 16, 16)),
        *ragged(pose, _TILE),
        *several_heads(pose, _OWNERS, layout_section=_AUTOGRAD),
        *under_a_mask(pose, _TILE, bounds_section=bounds_section),
    ]


def _four_tiles(pose: Callable[..., tuple[Any, ...]]) -> Arguments:
    """A case for rules that is plain enough for an answer that is only partly right."""
    return case(pose, 32, 32)


def _rows(n_q: int, *, d: int = 16, size: int = 1, **options: Any) -> Arguments:
    def pose(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
        return size * q, size * v

    return case(pose, n_q, n_q, d=d, blocks=(16,), **options)


def _split(n_q: int, n_k: int, splits: int, **options: Any) -> Arguments:
    def pose(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Any, ...]:
        return *(x[0, 0] for x in _known(q, k, v, causal)[:-1]), splits

    return case(pose, n_q, n_k, blocks=(16,), **options)


def _stores_once(make: Arguments) -> Rule:
    """Each result is added up on the chip and stored once, with no atomics. `make` is float32."""

    def rule(answer: Answer) -> None:
        run = trace(answer, *make())
        for launch in run.launches:
            if added := [a.argument for a in launch.accesses if a.kind == "atomic"]:
                raise Wrong(
                    f"It adds to {added[0]} with atomics, so on a GPU its last bits could change "
                    "from run to run. Give each element one owner, which adds up all its terms."
                )
        if run.bytes_stored > (size := sum(x.nbytes for x in tensors_in(run.result))):
            raise Wrong(
                f"It stores {run.bytes_stored:,} bytes to make results of {size:,}. Keep each "
                "running sum on the chip, and store it once, when it is complete."
            )

    return rule


def _still_split(answer: Answer) -> None:
    """The keys of one block of queries are still shared out among programs that run at once."""
    work: Counter[Any] = Counter()
    for launch in trace(answer, *_split(16, 128, 4)()).launches:
        shares: Counter[Any] = Counter()
        for dot in launch.dots:
            shares[dot.program] += dot.flops
        # Launches run one after another, and each takes as long as its busiest program.
        work.update(total=shares.total(), waited=max(shares.values(), default=0))
    if not work["total"] or work["waited"] > 0.3 * work["total"]:
        raise Wrong(
            "With 16 queries, 128 keys and splits = 4, four programs of one launch should each do "
            "a quarter of the products. Remove the race, and keep the programs side by side."
        )


def _biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    scores = q @ k.mT * q.shape[-1] ** -0.5 + bias
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def _with_bias(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, do: Tensor | None = None
) -> tuple[Any, ...]:
    bias = torch.randn(*q.shape[1:3], k.shape[2]).to(q.dtype)
    do = torch.randn_like(q) if do is None else do
    o, lse = _biased(q.double(), k.double(), v.double(), bias.double())
    return q, k, v, bias, lse.float(), do, (do * o).sum(-1).float()


def _blocks_as_a_batch(*inputs: Tensor) -> tuple[Any, ...]:
    q, k, v, do = (x.view(3, 1, 16, 16) for x in inputs)
    return *_with_bias(q, k, v, False, do), 16, 16


def _dbias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, _: Tensor, do: Tensor, *rest: Any) -> Any:
    bias = bias.detach().requires_grad_()
    return torch.autograd.grad(_biased(q, k, v, bias)[0], bias, do)[0]


_BIAS_TILES = case(_with_bias, 64, 128, heads=(2, 1), blocks=(32, 64))


def _ds(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, lse: Tensor, do: Tensor, *rest: Any) -> Any:
    p = (q.float() @ k.float().mT * q.shape[-1] ** -0.5 + bias - lse[..., None]).exp()
    return p * (do.float() @ v.float().mT - rest[0][..., None])


def _one_share(split: int, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    *known, splits, block = rest
    own = torch.arange(len(k)) // block % splits == split % splits
    return _ds(q, k, v, own.log(), *known) @ k * q.shape[-1] ** -0.5


_exercise = partial(Exercise, lesson="09_triton_backward", triton=True)

EXERCISES = (
    _exercise(
        name="triton_delta",
        section="Warm-up: delta",
        points=2,
        parameters=("o", "do", "block_q"),
        returns=("delta",),
        reference=lambda o, do, block_q: (do * o).sum(-1),
        may_call=HELPERS,
        ladder=[
            Rung("one block", _rows(16)),
            Rung("two blocks", _rows(32)),
            Rung("a short last block", _rows(20, d=32)),
            Rung("a batch of heads", _rows(9, heads=(2, 3))),
            Rung("large numbers in float16", _rows(16, size=300, dtype=torch.float16)),
        ],
        rules=[launcher_only_prepares(_rows(16))],
        mistakes=[
            Mistake(
                "the products are formed in float16, and overflow before they are converted",
                lambda o, do, block_q: (do * o).float().sum(-1),
                *see.HALF,
            ),
            Mistake("the tile is summed down its columns", lambda o, do, block_q: (do * o).sum(-2)),
        ],
        hints=(
            "Every kernel has the same outline: offsets, load, compute, store. Which rows are this "
            "program's, and how many numbers does it store for each?",
            "Convert both tiles with .to(tl.float32) before you multiply them, then tl.sum along "
            "axis 1. The store needs a mask.",
        ),
    ),
    _exercise(
        name="triton_dk_dv",
        section=_OWNERS,
        points=3,
        parameters=(*_KNOWN, "causal", "block_q", "block_k"),
        returns=("dk", "dv"),
        reference=lambda *arguments: _gradients(*arguments)[1:],
        may_call=HELPERS,
        ladder=_ladder(_known),
        rules=[
            in_tiles(_four_tiles(_known), 2, "block of keys"),
            _stores_once(_four_tiles(_known)),
            in_tiles(long_heads(_known), 4, "block of keys of each head"),
            _stores_once(long_heads(_known)),
            skips_hidden_tiles(_known),
        ],
        hints=(
            "Load the keys and values once, before the loop. Inside it, load a block each of q, "
            "do, lse and delta, rebuild p and ds, and add one product to each running sum.",
            "p and ds are (block_q, block_k), and both gradients are (block_k, d), so both "
            "products take a transposed tile. Keep both sums in float32, and multiply dk "
            "by the scale once, at the end.",
            "Under the causal mask, the first query to see key j is j - (n_k - n_q), or 0 if that "
            "is negative. Start the loop there, or at the start of its block.",
        ),
    ),
    _exercise(
        name="triton_dq",
        section=_TWO,
        points=3,
        parameters=(*_KNOWN, "causal", "block_q", "block_k"),
        returns=("dq",),
        reference=lambda *arguments: _gradients(*arguments)[0],
        may_call=HELPERS,
        ladder=_ladder(_known, bounds_section=_TWO),
        rules=[
            in_tiles(_four_tiles(_known), 2, "block of queries"),
            _stores_once(_four_tiles(_known)),
            in_tiles(long_heads(_known), 6, "block of queries of each head"),
            _stores_once(long_heads(_known)),
            skips_hidden_tiles(_known),
        ],
        hints=(
            "This kernel has the forward kernel's grid and loop bounds, and no running maximum. "
            "Its running sum is float32, whatever the inputs are.",
            "Load q, do, lse and delta once. In the loop, overwrite the hidden entries of p with "
            "tl.where, those of keys past the end too, before p is used.",
        ),
    ),
    _exercise(
        name="fix_split_dq",
        section="A race",
        points=4,
        parameters=(*_KNOWN, "splits", "block"),
        returns=("dq",),
        reference=lambda q, k, v, lse, do, *rest: cases.backward(q, k, v, do)[0],
        may_call=HELPERS,
        ladder=[
            Rung("one split", _split(16, 32, 1)),
            Rung("two splits", _split(16, 32, 2)),
            Rung("short last blocks", _split(20, 40, 2, d=32)),
            Rung("more queries than keys", _split(40, 20, 2)),
            Rung("more splits than blocks of keys", _split(5, 20, 3)),
        ],
        rules=[_still_split],
        mistakes=[
            *(Mistake("only one split's share reaches dq", partial(_one_share, n)) for n in (0, -1))
        ],
        head_start=1,
        tiles={"dq": ("block",)},
        hints=(
            "Look at run.races. Then write down an order of loads and stores that a GPU could "
            "choose, and that loses a share.",
            "An atomic add mends the splits that add. But what if split 0 is the last to run?",
            "Let every split do the same thing: add atomically to memory that the launcher has "
            "zeroed, or store to a buffer of its own, which the launcher then sums.",
        ),
    ),
    _exercise(
        name="triton_dbias",
        section=_OWNERS,
        points=6,
        parameters=("q", "k", "v", "bias", "lse", "do", "delta", "block_q", "block_k"),
        returns=("dbias",),
        reference=_dbias,
        may_call=HELPERS,
        ladder=[
            Rung("one tile", case(_with_bias, 16, 16)),
            Rung(
                "six tiles, and every size different",
                case(_with_bias, 96, 32, d=64, blocks=(32, 16)),
            ),
            Rung("a batch of three", case(_with_bias, 16, 16, heads=(3, 1))),
            Rung("a batch of heads", case(_with_bias, 16, 16, heads=(2, 3))),
            Rung("short last blocks", case(_with_bias, 20, 23, heads=(1, 2))),
            Rung("scores near -120", case(_with_bias, 5, 7, heads=(2, 1), near=-120)),
            Rung("float16", case(_with_bias, 5, 7, heads=(2, 2), dtype=torch.float16)),
            large_totals(_blocks_as_a_batch),
        ],
        rules=[
            in_tiles(_four_tiles(_with_bias), 4, "tile of the bias"),
            _stores_once(_BIAS_TILES),
            in_tiles(_BIAS_TILES, 4, "tile of the bias"),
        ],
        mistakes=[
            Mistake(
                "the weights are rebuilt without the bias, which lse was made with",
                lambda q, k, v, bias, *rest: _ds(q, k, v, 0 * bias, *rest).sum(0),
                _TILE,
            ),
            Mistake(
                "dbias is multiplied by the scale, though the bias never was",
                lambda q, *rest: _ds(q, *rest).sum(0) * q.shape[-1] ** -0.5,
                _TILE,
            ),
            *(
                Mistake(
                    "only one entry of the batch counts, though all of them used the bias", answer
                )
                for answer in (lambda *x: _ds(*x)[0], lambda *x: _ds(*x)[-1])
            ),
        ],
        tiles={"dbias": ("block_q", "block_k")},
        hints=(
            "Nudge one entry of the bias. Which scores move, and by how much? Take a batch of one "
            "first, and then a batch of two.",
            "One entry of dbias is a sum of entries of ds, which differ in neither query nor key. "
            "So what should a program own, and what should its loop run over? Sum in float32.",
            "The grid is (blocks of queries, blocks of keys, heads). Each turn of the loop loads "
            "a block of q, k, v, do, lse and delta from head number b * heads + h.",
        ),
    ),
    _exercise(
        name="MyTritonAttention",
        section=_AUTOGRAD,
        points=12,
        **BOTH_PASSES,
        ladder=[
            *_ladder(_both_passes),
            Rung("the gradient of o.sum()", case(_from_a_sum, 5, 7, causal=True)),
            large_scores(case, _no_gradient, 16, 16),
        ],
        rules=[
            in_tiles(_four_tiles(_both_passes), 2, "block"),
            in_tiles(long_heads(_both_passes), 4, "block of each head"),
            no_quadratic_buffer(long_heads(_both_passes)),
            skips_hidden_tiles(_both_passes),
        ],
        hints=(
            "Write helpers to load a tile, store a tile and make the mask. Then the forward "
            "kernel. Leave backward as it is: the check tries o on every case without it.",
            "Backward is three launches: delta; dk and dv, from programs that own keys; and dq, "
            "from programs that own queries. One helper can rebuild p and ds for the last two.",
            "Make q, k and v contiguous before you save them, and do when it arrives. backward "
            "returns six things, and the last three are None.",
        ),
    ),
)
