"""One tile of the score matrix, as the steps of either pass see it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tile:
    i: int  # its first query
    j: int  # its first key
    n_q: int
    n_k: int
    block_q: int
    block_k: int

    @property
    def queries(self) -> Tensor:
        """The place in the whole sequence of each of its rows, as a column."""
        return torch.arange(self.i, self.query_stop)[:, None]

    @property
    def keys(self) -> Tensor:
        """The place in the whole sequence of each of its columns."""
        return torch.arange(self.j, min(self.j + self.block_k, self.n_k))

    @property
    def diagonal(self) -> int:
        return self.n_k - self.n_q

    @property
    def query_stop(self) -> int:
        """One past its last query."""
        return min(self.i + self.block_q, self.n_q)

    @property
    def whole(self) -> bool:
        """Whether a causal mask hides none of it, so that an answer may leave the mask off."""
        return self.j + self.block_k - 1 <= self.i + self.diagonal

    @property
    def padding(self) -> Tensor:
        """Which of its columns lie past the last key, if it is filled out to `block_k` of them."""
        return self.j + torch.arange(self.block_k) >= self.n_k
