"""A small Llama through transformers, on flashlab's attention and on "sdpa"."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from flashlab import hf
from flashlab.bench.peers import Unsupported
from flashlab.bench.rounds import Comparison, Entry
from flashlab.bench.suite import DOCUMENTS, TOKENS
from flashlab.measure.results import FLASHLAB, SDPA

PROMPT, NEW = 1024, 32  # tokens, in each of four sequences


def llama(device: torch.device, dtype: torch.dtype, shrink: int = 1) -> Iterator[Comparison]:
    """4 layers, 2,048 wide, with 16 heads on 4. `shrink` divides the widths and the lengths."""
    try:
        names = {FLASHLAB: hf.register(), SDPA: "sdpa"}
    except hf.TransformersMissing as error:
        raise Unsupported(str(error)) from None
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=8192 // shrink, hidden_size=2048 // shrink, intermediate_size=5632 // shrink,
        num_hidden_layers=4, num_attention_heads=16, num_key_value_heads=4,
        head_dim=max(128 // shrink, 8), max_position_embeddings=TOKENS, eos_token_id=None,
    )  # fmt: skip
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        model = LlamaForCausalLM(config).to(dtype)
        ids = torch.randint(config.vocab_size, (4, TOKENS // 4 // shrink))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)  # the weights stay
    ends = [0, *(end // shrink for end in accumulate(DOCUMENTS))]
    positions = torch.cat([torch.arange(b - a) for a, b in pairwise(ends)])[None].to(device)

    def step(ids: Tensor, **more: Tensor) -> Tensor:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(True):
            output = model(ids, labels=ids, use_cache=False, **more)
            output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return output.logits[:, ::64].detach()

    def generate() -> Tensor:
        output = model.generate(
            ids[:, : PROMPT // shrink], max_new_tokens=NEW, do_sample=False, output_logits=True,
            logits_processor=[lambda ids, scores: scores * 0],  # so that both take the same tokens
            return_dict_in_generate=True,
        )  # fmt: skip
        return output.logits[-1]

    def on(implementation: str, run: Callable[[], Tensor]) -> Tensor:
        model.config._attn_implementation = implementation
        return run()

    runs: dict[str, Callable[[], Tensor]] = {
        "training step": partial(step, ids),
        "step on packed documents": partial(step, ids.view(1, -1), position_ids=positions),
        "generate": generate,
    }
    for case, run in runs.items():
        faults = partial(_faults, on("sdpa", run), dtype)
        each = [Entry(who, partial(on, name, run), (), faults) for who, name in names.items()]
        yield Comparison(case, "forward", each)


def _faults(expected: Tensor, dtype: torch.dtype, do: Any, o: Tensor) -> list[str]:
    """Two attentions that are right differ by the rounding of all that follows them."""
    off = ((o - expected).float().norm() / expected.float().norm()).item()
    if off < 8 * max(torch.finfo(dtype).eps, 1e-5):
        return []
    return [f'the logits are {off:.1%} from those with "sdpa"']
