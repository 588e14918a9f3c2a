"""Attention on whole rows of scores, and the ways in which it goes wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from flashlab.course.exercise import Answer, Mistake, through
from flashlab.course.mistakes.weights import UNSTABLE


@dataclass(frozen=True, kw_only=True)
class Attention:
    """Called as `(q, k, v)`, it gives `o`."""

    scale: Callable[[Tensor, Tensor], float] = lambda q, v: q.shape[-1] ** -0.5
    weights: Callable[[Tensor], Tensor] = lambda scores: scores.softmax(-1)
    divisor: Callable[[Tensor, Tensor, Tensor], Tensor | float] = lambda p, q, k: 1

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        p = self.weights(q @ k.mT * self.scale(q, v))
        return p @ v / self.divisor(p, q, k)


_LESSON = "01_naive_attention"
_SCALE = "Why the scale", _LESSON
_ONE_QUERY = "One query", _LESSON
_MANY_QUERIES = "Many queries", _LESSON
_HEADS = "Heads and batches", _LESSON

_A_LENGTH = "the scale comes from a length, not from the width of q and k"
_OVER_QUERIES = "the softmax runs over the queries, not over the keys"

_WRONG_POWER = [
    Mistake("the scores are not scaled", Attention(scale=lambda q, v: 1), *_SCALE),
    Mistake(
        "the scores are divided by their width d, not by its square root",
        Attention(scale=lambda q, v: 1 / q.shape[-1]),
        *_SCALE,
    ),
    Mistake(
        "the scores are multiplied by the square root of their width d, not divided by it",
        Attention(scale=lambda q, v: q.shape[-1] ** 0.5),
        *_SCALE,
    ),
]

ATTENTION = [
    *_WRONG_POWER,
    Mistake(
        "the scale comes from the width of v, not from that of q and k",
        Attention(scale=lambda q, v: v.shape[-1] ** -0.5),
        *_SCALE,
    ),
    Mistake(_A_LENGTH, Attention(scale=lambda q, v: q.shape[-2] ** -0.5), *_SCALE),
    Mistake(_A_LENGTH, Attention(scale=lambda q, v: v.shape[-2] ** -0.5), *_SCALE),
    Mistake(
        "the scale is applied after the softmax, not before it",
        Attention(scale=lambda q, v: 1, divisor=lambda p, q, k: q.shape[-1] ** 0.5),
        *_SCALE,
    ),
    Mistake(
        "the scores themselves serve as the weights, with no softmax",
        Attention(weights=lambda scores: scores),
        *_ONE_QUERY,
    ),
    Mistake(_OVER_QUERIES, Attention(weights=lambda scores: scores.softmax(-2)), *_MANY_QUERIES),
    Mistake(_OVER_QUERIES, Attention(weights=lambda scores: scores.softmax(0)), *_MANY_QUERIES),
    Mistake(
        "the softmax runs over dimension 1, which holds the keys only when there is no batch",
        Attention(weights=lambda scores: scores.softmax(1)),
        *_HEADS,
    ),
    *(replace(m, answer=Attention(weights=m.answer)) for m in UNSTABLE),
]


LINEAR = Attention(
    scale=lambda q, v: 1,
    weights=lambda scores: scores,
    divisor=lambda p, q, k: p.sum(-1, keepdim=True),
)

WITHOUT_SOFTMAX = [
    Mistake(
        "the top of the fraction is never divided by the bottom",
        replace(LINEAR, divisor=lambda p, q, k: 1),
        *_ONE_QUERY,
    ),
    Mistake(
        "the bottom of the fraction adds up the keys alone, and leaves the query out",
        replace(LINEAR, divisor=lambda p, q, k: k.sum((-2, -1), keepdim=True)),
        *_ONE_QUERY,
    ),
    Mistake(
        "the scale is applied to the top of the fraction and not to the bottom",
        replace(LINEAR, divisor=lambda p, q, k: p.sum(-1, keepdim=True) * q.shape[-1] ** 0.5),
        *_ONE_QUERY,
    ),
    Mistake(
        "one sum of scores serves for all the queries",
        replace(LINEAR, divisor=lambda p, q, k: p.sum((-2, -1), keepdim=True)),
        *_MANY_QUERIES,
    ),
    Mistake(
        "the queries' sums lie in a row, so column j of the output is divided by query j's sum",
        replace(LINEAR, divisor=lambda p, q, k: p.sum(-1)),
        *_HEADS,
    ),
]


@dataclass(frozen=True, kw_only=True)
class MultiHead:
    """Called as `(q, k, v, heads)`, with the heads side by side, it gives `o` likewise."""

    split: Callable[[Tensor, int], Tensor] = lambda x, heads: x.unflatten(2, (heads, -1)).swapaxes(
        1, 2
    )
    attention: Answer = Attention()
    join: Callable[[Tensor], Tensor] = lambda o: o.swapaxes(1, 2)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        o = self.attention(*(self.split(x, heads) for x in (q, k, v)))
        return self.join(o).reshape(v.shape)


def _in_order(x: Tensor, heads: int) -> Tensor:
    return x.reshape(len(x), heads, x.shape[1], -1)


MULTI_HEAD = [
    Mistake(
        "a head gets a run of tokens, chopped up, in place of its own columns of every token",
        MultiHead(split=_in_order, join=lambda o: o),
    ),
    Mistake(
        "the heads are mixed up with the tokens on the way in, though not on the way out",
        MultiHead(split=_in_order),
    ),
    Mistake(
        "the heads are mixed up with the tokens on the way out, though not on the way in",
        MultiHead(join=lambda o: o),
    ),
    Mistake(
        "the heads of each token attend to one another, where the tokens of each head should",
        MultiHead(split=lambda x, heads: x.unflatten(2, (heads, -1)), join=lambda o: o),
    ),
    Mistake(
        "the columns are dealt out to the heads in turn, where each should get one run of them",
        MultiHead(
            split=lambda x, heads: x.unflatten(2, (-1, heads)).movedim(3, 1),
            join=lambda o: o.movedim(1, 3),
        ),
    ),
    Mistake(
        "all the columns are treated as one wide head",
        MultiHead(split=lambda x, heads: x[:, None]),
    ),
    Mistake(
        "each head's scores are scaled as if its dot products ran over the columns of every head",
        MultiHead(attention=Attention(scale=lambda q, v: (q.shape[1] * q.shape[3]) ** -0.5)),
        *_SCALE,
    ),
    *(replace(m, answer=MultiHead(attention=m.answer)) for m in _WRONG_POWER),
]


@dataclass(frozen=True, kw_only=True)
class ByRows:
    """Called as `(q, k, v, block_q)`, it gives `o`, with 0 in any row that it never reaches."""

    end: Callable[[int, int, int], int] = lambda n_q, n_k, block_q: n_q
    keys: Callable[[slice], slice] = lambda rows: slice(None)
    attention: Answer = Attention()

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, block_q: int) -> Tensor:
        o = q.new_zeros(*q.shape[:-1], v.shape[-1])
        for i in range(0, self.end(q.shape[-2], k.shape[-2], block_q), block_q):
            rows = slice(i, i + block_q)
            keys = self.keys(rows)
            o[..., rows, :] = self.attention(q[..., rows, :], k[..., keys, :], v[..., keys, :])
        return o


BY_ROWS = [
    Mistake(
        "k and v are cut along with q, so each query sees only the keys of its own block",
        ByRows(keys=lambda rows: rows),
    ),
    Mistake(
        "the loop leaves out a short last block of queries",
        ByRows(end=lambda n_q, n_k, block_q: n_q - n_q % block_q),
    ),
    Mistake(
        "the loop over the queries stops at the number of keys",
        ByRows(end=lambda n_q, n_k, block_q: min(n_q, n_k)),
    ),
    *through(lambda attention, *arguments: ByRows(attention=attention)(*arguments), ATTENTION),
]
