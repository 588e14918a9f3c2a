"""Other right answers for lesson 00."""

import torch


def shares_by_einsum(x):
    return torch.einsum("...j,...->...j", x, 1 / x.sum(-1))


def shares_row_by_row(x):
    return torch.stack([row / sum(row) for row in x.reshape(-1, x.shape[-1])]).view_as(x)


ANSWERS = {"row_shares": [shares_by_einsum, shares_row_by_row]}
