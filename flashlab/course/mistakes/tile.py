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
        return torch.arange(self.i, min(self.i + self.block_q, self.n_q))[:, None]

    @property
    def keys(self) -> Tensor:
        """The place in the whole sequence of each of its columns."""
        return torch.arange(self.j, min(self.j + self.block_k, self.n_k))

    @property
    def diagonal(self) -> int:
        return self.n_k - self.n_q
