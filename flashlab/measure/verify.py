"""What it means for a result of attention to be right.

Against naive attention in float64, the error may be twice that of naive attention run in the
inputs' own dtype (three times for gradients), plus a floor of

    4 * (eps of the dtype + eps of float32 * largest |score|) * magnitude

where the magnitude is the result's largest entry when it is computed from absolute values. Without
the floor, a case that naive attention happens to get exactly (one key, say) could not be passed.
A score is taken before an additive mask, so that a mask of -1e38 excuses nothing.
float64 inputs are held to 1e-10, relative to the magnitude where that is above 1.

In half precision that floor can exceed the result itself, since a long sum of random terms is far
smaller than the sum of their sizes. So for *ordinary* inputs, there is a second test. In each head,
the error's norm may be twice (or three times) naive attention's, plus eps times the result's norm.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flashlab import inputs
from flashlab.attention import naive
from flashlab.attention.arguments import prepare
from flashlab.attention.naive import Region
from flashlab.options import Options, part_of

_FEW = 32  # with fewer queries or keys, a head's whole dq or dk can cancel by chance


class Reference:
    """The right `o` and `lse` for these inputs and, given `do`, the right gradients.

    It takes `naive_attention`'s options, and draws dropout's seeds as that does. Say `ordinary`
    of inputs that are all standard normal: nothing in them is made to cancel.
    """

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        do: Tensor | None = None,
        dlse: Tensor | None = None,
        *,
        ordinary: bool = False,
        **keywords: Any,
    ) -> None:
        with torch.autocast(q.device.type, enabled=False):
            options = prepare(q, k, v, **keywords)[3]
            self.exact, plain, magnitudes, score = _solve(q, k, v, do, dlse, options)
        self.dtypes = dict.fromkeys(self.exact, q.dtype) | {"lse": inputs.statistics_dtype(q.dtype)}
        if options.mask is not None and "dmask" in self.exact:
            self.dtypes["dmask"] = options.mask.dtype
            self.exact["dmask"] = self.exact["dmask"].view(keywords["mask"].shape)
            plain["dmask"] = plain["dmask"].view(keywords["mask"].shape)
        self.allowed: dict[str, float] = {}
        for name, exact in self.exact.items():
            if q.dtype == torch.float64:
                self.allowed[name] = 1e-10 * max(_largest(magnitudes[name]), 1)
                continue
            magnitude, largest = _largest(magnitudes[name]), score
            if name == "lse":  # an error in a logarithm is already a relative one
                magnitude, largest = 1, max(score, magnitude)
            floor = 4 * (torch.finfo(q.dtype).eps + torch.finfo(torch.float32).eps * largest)
            yardstick = _error(plain[name], exact)
            if not math.isfinite(yardstick):  # that naive attention overflowed excuses nothing
                yardstick = 0
            self.allowed[name] = _leeway(name) * yardstick + floor * magnitude
        self.allowed_norms: Named = {}
        if ordinary and q.element_size() == 2:
            few = min(q.shape[-2], k.shape[-2]) < _FEW
            for name in self.exact.keys() & (("o", "dv") if few else ("o", "dq", "dk", "dv")):
                exact, eps = self.exact[name], torch.finfo(q.dtype).eps
                naives = _norms(plain[name] - exact)
                self.allowed_norms[name] = _leeway(name) * naives + eps * _norms(exact)

    def faults(self, **results: Tensor) -> list[str]:
        """A sentence for each of the named results that is wrong."""
        found = []
        for name, result in results.items():
            exact, allowed, dtype = self.exact[name], self.allowed[name], self.dtypes[name]
            if result.shape != exact.shape:
                found.append(f"{name} has shape {tuple(result.shape)}, not {tuple(exact.shape)}")
            elif result.dtype != dtype:
                found.append(f"{name} is {result.dtype}, not {dtype}")
            elif not (error := _error(result, exact)) <= allowed:
                found.append(f"{name} is off by {error:.3g}, and {allowed:.3g} is allowed")
            elif name in self.allowed_norms:
                errors, most = _norms(result.detach().to(exact) - exact), self.allowed_norms[name]
                if (over := errors > most).any():
                    worst = (errors / most)[over].max()
                    found.append(
                        f"in one head, {name}'s error has {worst:.3g} times the norm allowed"
                    )
        return found

    def check(self, **results: Tensor) -> None:
        if faults := self.faults(**results):
            raise AssertionError("; ".join(faults))


Named = dict[str, Tensor]


def _solve(
    q: Tensor, k: Tensor, v: Tensor, do: Tensor | None, dlse: Tensor | None, options: Options
) -> tuple[Named, Named, Named, float]:
    """The results in float64, in q's dtype and from absolute values, and the largest |score|."""
    shapes = {"o": (*q.shape[:-1], v.shape[-1]), "lse": q.shape[:-1]}
    if do is not None:
        shapes |= {"dq": q.shape, "dk": k.shape, "dv": v.shape}
        if options.mask is not None and options.additive:
            shapes["dmask"] = options.mask.shape
    exact, plain, magnitudes = (
        {name: q.new_zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
        for _ in range(3)
    )
    score = 0.0
    for region in _strips(q, k, options):
        rows, cols = region.rows, region.cols
        by_row, by_col = (..., rows, slice(None)), (..., cols, slice(None))
        at = {"o": by_row, "lse": (..., rows), "dq": by_row, "dk": by_col, "dv": by_col}
        strip = {"q": q[by_row], "k": k[by_col], "v": v[by_col]}
        if do is not None:
            strip["do"] = do[by_row]
            strip["dlse"] = torch.zeros_like(q[..., rows, 0]) if dlse is None else dlse[..., rows]
        wide = {name: x.detach().double() for name, x in strip.items()}
        absolute, largest = _from_absolute_values(wide, region)
        score = max(score, largest)
        parts = _naive(wide, region), _naive(strip, region), absolute
        for total, part in zip((exact, plain, magnitudes), parts, strict=True):
            for name, x in part.items():
                into = (
                    part_of(total[name], rows, cols) if name == "dmask" else total[name][at[name]]
                )
                into += x
    return exact, plain, magnitudes, score


def _strips(q: Tensor, k: Tensor, options: Options) -> Iterator[Region]:
    """Some queries at a time, with the keys that they see."""
    band = options.band(q, k)
    scores_at_once = 2**20 if q.is_cpu else 2**25
    step = max(scores_at_once // max(math.prod(q.shape[:-2]) * band.n_k, 1), 1)
    for i in range(0, band.n_q, step):
        rows = slice(i, min(i + step, band.n_q))
        yield Region(options, band, rows, band.keys(rows))


def _naive(given: Named, region: Region) -> Named:
    """Naive attention with every step in the dtype that it is given."""
    with torch.inference_mode(False), torch.set_grad_enabled("do" in given):
        q, k, v = (given[name].detach().clone().requires_grad_() for name in "qkv")
        keys, values = inputs.repeat_key_heads(q, k, v)
        scores = region.masked(region.scores(q, keys))
        o, lse = region.dropped(naive.weights(scores)) @ values, naive.log_sum_exp(scores)
        results = {"o": o.detach(), "lse": lse.detach()}
        if "do" in given:
            *grads, ds = torch.autograd.grad(
                (o, lse), (q, k, v, scores), (given["do"], given["dlse"])
            )
            results |= zip(("dq", "dk", "dv"), grads, strict=True)
            results |= _dmask(ds, region)
    return results


def _from_absolute_values(given: Named, region: Region) -> tuple[Named, float]:
    """The results with nothing allowed to cancel, and the largest |score| that is seen."""
    q = given["q"]
    k, v = inputs.repeat_key_heads(q, given["k"], given["v"])
    unmasked = region.scores(q, k)
    scores = region.masked(unmasked).detach()
    p = naive.weights(scores)
    results = {
        "o": region.dropped(p) @ v.abs(),
        "lse": naive.log_sum_exp(scores).nan_to_num(neginf=0),
    }
    if "do" in given:
        do = given["do"].abs()
        dp = region.dropped(do @ v.abs().mT)
        delta = (do * results["o"]).sum(-1) + given["dlse"].abs()
        ds = p * (dp + delta[..., None])
        results |= _dmask(ds, region)
        ds = ds * abs(region.options.scale)
        dk, dv = inputs.sum_key_heads(q, given["k"], ds.mT @ q.abs(), region.dropped(p).mT @ do)
        results |= {"dq": ds @ k.abs(), "dk": dk, "dv": dv}
    return results, _largest(unmasked.masked_fill(scores.isneginf(), 0))


def _dmask(ds: Tensor, region: Region) -> Named:
    mask = region.options.mask
    if mask is None or not region.options.additive:
        return {}
    return {"dmask": ds.sum_to_size(part_of(mask, region.rows, region.cols).shape)}


def _leeway(name: str) -> int:
    """How many times naive attention's error is allowed."""
    return 2 if name in ("o", "lse") else 3


def _norms(x: Tensor) -> Tensor:
    """One for each head."""
    return torch.linalg.vector_norm(x, dim=(-2, -1))


def _largest(x: Tensor) -> float:
    return x.abs().max().item() if x.numel() else 0.0


def _error(result: Tensor, exact: Tensor) -> float:
    """The largest difference, NaN if any is. -inf where -inf belongs is no error."""
    result = result.detach().to(exact)
    return _largest((result - exact).masked_fill(result == exact, 0))
