"""The tiled forward pass, and the ways in which it goes wrong."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from flashlab.course.exercise import Mistake
from flashlab.course.mistakes.tile import Tile
from flashlab.inputs import statistics_dtype

State = tuple[Tensor, Tensor, Tensor]  # m and l as columns, (..., rows, 1), and acc


@dataclass(frozen=True, kw_only=True)
class Forward:
    """Called as `(q, k, v, block_q, block_k, causal=False)`, it gives `(o, lse)`."""

    scale: Callable[[Tensor, Tensor], float] = lambda q, v: q.shape[-1] ** -0.5
    first_m: float = -torch.inf
    first_l: float = 0
    visits: Callable[[Tile], bool] = lambda tile: True
    visible: Callable[[Tile], Tensor] = lambda tile: tile.keys <= tile.queries + tile.diagonal
    hidden_score: float = -torch.inf
    padded_score: float | None = None  # of the keys that fill out the last block, if any do
    new_m: Callable[[Tensor, Tensor], Tensor] = lambda m, top: m.maximum(top)
    shift: Callable[[Tensor], Tensor] = lambda m: m.masked_fill(m.isneginf(), 0)
    new_l: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda alpha, l, new: alpha * l + new
    new_acc: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda alpha, acc, new: alpha * acc + new
    kept_m: Callable[[Tensor, Tensor], Tensor] = lambda m, l: m
    o: Callable[[Tensor, Tensor], Tensor] = lambda acc, l: acc / l.masked_fill(l == 0, 1)
    lse: Callable[[Tensor, Tensor], Tensor] = lambda m, l: m + l.log()

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, block_q: int, block_k: int, causal: bool = False
    ) -> tuple[Tensor, Tensor]:
        dtype, n_q, n_k = q.dtype, q.shape[-2], k.shape[-2]
        q, k, v = (x.to(statistics_dtype(dtype)) for x in (q, k, v))
        outputs, lses = [], []
        for i in range(0, n_q, block_q):
            q_tile = q[..., i : i + block_q, :]
            zero = q_tile.new_zeros(*q_tile.shape[:-1], 1)
            m, l, acc = zero + self.first_m, zero + self.first_l, zero * v[..., :1, :]
            for j in range(0, n_k, block_k):
                if self.visits(tile := Tile(i, j, n_q, n_k, block_q, block_k)):
                    k_tile, v_tile = k[..., j : j + block_k, :], v[..., j : j + block_k, :]
                    scores = q_tile @ k_tile.mT * self.scale(q, v)
                    if causal:
                        scores = scores.masked_fill(~self.visible(tile), self.hidden_score)
                    if self.padded_score is not None:
                        spare = j + block_k - min(j + block_k, n_k)
                        scores = pad(scores, (0, spare), value=self.padded_score)
                        v_tile = pad(v_tile, (0, 0, 0, spare))
                    m, l, acc = self.step(scores, v_tile, m, l, acc)
            outputs.append(self.o(acc, l))
            lses.append(self.lse(m, l))
        return torch.cat(outputs, -2).to(dtype), torch.cat(lses, -2)[..., 0]

    def step(self, scores: Tensor, v: Tensor, m: Tensor, l: Tensor, acc: Tensor) -> State:
        m_new = self.new_m(m, scores.amax(-1, keepdim=True))
        alpha, p = (m - self.shift(m_new)).exp(), (scores - self.shift(m_new)).exp()
        l = self.new_l(alpha, l, p.sum(-1, keepdim=True))
        return self.kept_m(m_new, l), l, self.new_acc(alpha, acc, p @ v)


_ONLINE, _TILED = "03_online_softmax", "04_tiled_forward"
_BIGGER = "When a bigger score arrives", _ONLINE
_ROWS = "Each row has its own maximum", _TILED

# Mistakes inside one step.
STEP = [
    Mistake(
        "the scores are not scaled by head_dim ** -0.5",
        Forward(scale=lambda q, v: 1),
        "One tile of scores",
        _TILED,
    ),
    Mistake(
        "l is rescaled as the maximum grows but acc is not",
        Forward(new_acc=lambda alpha, acc, new: acc + new),
        *_ROWS,
    ),
    Mistake(
        "acc is rescaled as the maximum grows but l is not",
        Forward(new_l=lambda alpha, l, new: l + new),
        *_BIGGER,
    ),
    Mistake(
        "the rescale factor multiplies the new tile's term instead of the old acc",
        Forward(new_acc=lambda alpha, acc, new: acc + alpha * new),
        *_ROWS,
    ),
    Mistake(
        "each tile is shifted by its own maximum, not by the largest score so far",
        Forward(new_m=lambda m, top: top),
        *_BIGGER,
    ),
]

# Mistakes in the loop around it.
LOOP = [
    Mistake(
        "one variable serves as both the running maximum and the log of the sum",
        Forward(kept_m=lambda m, l: m + l.log(), lse=lambda m, l: m),
        "Two numbers in one",
        _ONLINE,
    ),
    Mistake(
        "the running maximum starts at 0 instead of -inf",
        Forward(first_m=0, o=lambda acc, l: acc / l),
        *_ROWS,
    ),
    Mistake("acc is never divided by l", Forward(o=lambda acc, l: acc), *_ROWS),
    Mistake(
        "the loop leaves out a short last block of keys",
        Forward(visits=lambda tile: tile.j + tile.block_k <= tile.n_k),
        "Ragged edges",
        _TILED,
    ),
    Mistake(
        "keys past the end are loaded as zeros, and so get a score of 0 instead of -inf",
        Forward(padded_score=0),
        "Ragged edges",
        _TILED,
    ),
]
