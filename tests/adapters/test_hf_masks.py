"""A described mask is eager attention's mask to any model that reads it."""

import random

import pytest
import torch

import flashlab
from tests.attention.harness import DEVICE, qkv

theirs = pytest.importorskip("transformers.masking_utils")

from flashlab.hf.attention import forward  # noqa: E402
from flashlab.hf.masks import describe  # noqa: E402


def draw(seed):
    rng = random.Random(seed)
    n_q, size, kv_offset = rng.choice((1, 2, 5)), rng.choice((1, 2, 4, 30)), rng.choice((0, 3))
    before, spare = rng.choice((0, 1, 6)), rng.choice((0, 0, 4, -1))
    padded = torch.tensor([rng.choices((True, False), k=kv_offset + before + n_q) for _ in "ab"])
    start = torch.zeros(2, dtype=torch.long, device=DEVICE)
    function, size = rng.choice(
        [
            (theirs.causal_mask_function, None),
            (theirs.bidirectional_mask_function, None),
            (theirs.sliding_window_causal_mask_function(size), size),
            (theirs.sliding_window_causal_mask_function(size + 1), size),
            (theirs.sliding_window_bidirectional_mask_function(size), size),
            (theirs.chunked_causal_mask_function(size, start), size),
        ]
    )
    return {
        "batch_size": 2,
        "q_length": n_q,
        "kv_length": max(before + n_q + spare, 1),
        "q_offset": rng.choice((int, torch.tensor))(kv_offset + before),
        "kv_offset": kv_offset,
        "mask_function": function,
        "attention_mask": rng.choice((None, padded.to(DEVICE))),
        "local_size": size,
        "allow_is_causal_skip": rng.random() < 0.8,
        "dtype": rng.choice((torch.float16, torch.float32)),
        "device": DEVICE,
    }


def test_random_masks_build_to_eager_attentions():
    for seed in range(500):
        request = draw(seed)
        torch.testing.assert_close(
            describe(**request) + 0, theirs.eager_mask(**request), rtol=0, atol=0, msg=str(request)
        )


REQUEST = {"batch_size": 2, "q_length": 4, "kv_length": 4, "device": DEVICE}


@pytest.mark.parametrize(
    "read",
    [
        lambda mask: mask[:, :, 1:],
        lambda mask: mask[..., -2:, :],
        lambda mask: mask[:, :, -9:, 1:],
        lambda mask: mask[1:, :, 3:],
        lambda mask: mask[:, :, 1:3],
        lambda mask: mask.mT,
        lambda mask: mask.data,
        lambda mask: mask.to(torch.float64),
        lambda mask: mask.contiguous().clone(),
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: torch.add(torch.ones(4, device=DEVICE), other=mask),
    ],
)
def test_each_way_of_reading_it(read):
    assert torch.equal(read(describe(**REQUEST)), read(theirs.eager_mask(**REQUEST)))


def test_asking_its_shape_or_moving_it_does_not_build_it():
    real = torch.arange(8, device=DEVICE).view(2, 4) > 0
    mask = describe(**REQUEST, attention_mask=real)
    assert (mask.shape, mask.ndim, mask.size(-1), mask.dtype) == ((2, 1, 4, 4), 4, 4, torch.float32)
    moved = mask.detach().contiguous().to("meta")
    assert (mask.built, moved.built) == (None, None)
    assert moved.is_meta
    assert moved.visible.mask.is_meta


def test_its_last_rows_are_a_view_of_it():
    mask = describe(**REQUEST)
    rows = mask[:, :, -2:]
    assert (rows.shape, rows.built, mask.built) == ((2, 1, 2, 4), None, None)
    rows.fill_(1)
    assert (mask[:, :, 2:] == 1).all()


def test_a_change_made_in_place_reaches_attention():
    mask, (q, k, v) = describe(**REQUEST), qkv(4, 4, lead=(2, 1))
    mask[..., :2] = 0
    o, _ = forward(flashlab.flash_attention, torch.nn.Module(), q, k, v, mask)
    seen = torch.ones(4, 4, dtype=torch.bool, device=DEVICE).tril()
    seen[:, :2] = True
    torch.testing.assert_close(o.transpose(1, 2), flashlab.naive_attention(q, k, v, mask=seen))
