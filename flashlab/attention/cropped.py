"""Attention whose band ends left of the diagonal, so that no query sees the last keys.

That is torch's `is_causal` with more keys than queries. Without those keys it is `causal`.
"""

from torch import Tensor
from torch.nn.functional import pad

from flashlab.attention import backends
from flashlab.options import Gradients, Options, Saved


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Saved:
    """For options whose `right` is negative, with no `left`, slopes or starts."""
    k, v, options = _crop(k, v, options)
    return backends.choose(q, k, v, options)[0].forward(q, k, v, options)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    saved: Saved,
    do: Tensor,
    dlse: Tensor | None,
    options: Options,
    with_dmask: bool,
) -> Gradients:
    whole = [options.empty(x, x.shape[3]) for x in (k, v)]
    n_k = k.shape[2]
    k, v, options = _crop(k, v, options)
    backend, _ = backends.choose(q, k, v, options)
    seen = k.shape[2]
    # A mask cropped to one key would be taken for one that is broadcast. Its gradient is 0.
    by_key = with_dmask and seen > 1
    dq, dk, dv, dmask, dsinks = backend.backward(q, k, v, saved, do, dlse, options, by_key)
    for out, part in zip(whole, (dk, dv), strict=True):
        out[:, :, :seen], out[:, :, seen:] = part, 0
    if with_dmask:
        dmask = q.new_zeros((*q.shape[:3], seen)) if dmask is None else dmask
        dmask = pad(dmask, (0, n_k - seen))
    return Gradients(dq, whole[0], whole[1], dmask, dsinks)


def _crop(k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Options]:
    assert options.right is not None
    seen = k.shape[2] + options.right
    mask = None if options.mask is None else options.mask[..., : max(seen, 1)]
    return k[:, :, :seen], v[:, :, :seen], options._replace(mask=mask, right=0)
