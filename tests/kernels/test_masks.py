"""A boolean mask's lists of tiles, and the portable kernels that follow them."""

import random
from unittest import mock

import pytest
import torch

import flashlab
from flashlab.options import Options
from tests.attention.harness import TRITON, qkv, verify
from tests.attention.random_calls import patchwork

pytestmark = pytest.mark.triton


@pytest.fixture
def masks(monkeypatch):
    from flashlab.kernels.variants import masks

    monkeypatch.setattr(masks, "LISTED_FROM", 0)
    return masks


@pytest.mark.parametrize("seed", range(12))
def test_a_list_has_each_tile_with_a_score_and_calls_only_full_ones_whole(masks, seed):
    draw = random.Random(seed)
    n_q, n_k, turned = draw.randint(1, 200), draw.randint(1, 200), draw.random() < 0.5
    mask = patchwork([draw.choice([1, n, n]) for n in (2, 2, n_q, n_k)], 2 * seed + 1)
    options = Options(mask, left=draw.choice([None, 50]), right=draw.choice([None, 0, 40]))
    place = torch.arange(n_k) - torch.arange(n_q)[:, None] - (n_k - n_q)
    seen = mask.cpu() & (place >= -(options.left or n_k))
    seen &= place <= (n_q if options.right is None else options.right)
    seen, given = (x.mT if turned else x for x in (seen, mask.cpu().expand_as(seen)))

    found = masks.lists(options, n_q, n_k, 16, 32, turned).LISTS.cpu()
    for batch, head, i in torch.cartesian_prod(*map(torch.arange, found.shape[:3])).tolist():
        whole, listed, _, _, *tiles = found[batch, head, i].tolist()
        rows = batch, head, slice(16 * i, 16 * i + 16)
        needed = {j for j, tile in enumerate(seen[rows].split(32, 1)) if tile.any()}
        allowed = {j for j, tile in enumerate(given[rows].split(32, 1)) if tile.any()}
        assert needed <= set(tiles[:listed]) <= allowed
        assert len(set(tiles[:listed])) == listed
        assert all(seen[rows][:, 32 * j :][:, :32].all() for j in tiles[:whole])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 200, 300), {}),
        ((2, 2, 200, 300), {"window": (150, 20)}),
        ((2, 1, 1, 300), {"causal": True}),
        ((1, 2, 200, 1), {}),
    ],
    ids=str,
)
def test_kernels_that_follow_lists_are_right(masks, shape, options):
    q, k, v = qkv(200, 300, lead=(2, 2), lead_k=(2, 1))
    verify(TRITON, q, k, v, mask=patchwork(shape, 1), **options)


def attend_by_lists(q, mask):
    with mock.patch("flashlab.kernels.variants.masks.LISTED_FROM", 0):
        # A softcap, so that the tiles are the same with a mask and without.
        return flashlab.flash_attention(q, q, q, mask=mask, softcap=9, backend="triton")


def test_empty_tiles_are_not_visited_and_whole_ones_not_read():
    q = torch.zeros(1, 2, 512, 64, dtype=torch.float16)
    document = torch.arange(512) // 128

    def loaded(mask):
        return flashlab.trace(attend_by_lists, q, mask)

    everything, one_read = loaded(None).bytes_loaded, 512 * 512
    assert loaded(document[:, None] >= document * 0).bytes_loaded < everything + 1.1 * one_read
    assert loaded(document[:, None] == document).bytes_loaded < 0.4 * everything + one_read
