"""Documents packed into one row give what each gives alone, and nothing else is split."""

import itertools

import pytest
import torch
import torch._functorch.config

import flashlab
from flashlab.attention import backends
from tests.adapters.models import (
    GROUPED,
    WINDOW,
    assert_close,
    assert_same_pass,
    batch,
    build,
    cache_for,
    cache_keyword,
    eager,
    largest,
    using,
)
from tests.adapters.test_hf_own import plain
from tests.attention.harness import DEVICE, SLOW_IF_INTERPRETED

ROWS = (8, 1, 3), (2, 10), (12,)
HOW = "positions", "positions, no cache", "positions, mask of ones", "lengths", "lengths, mask"


def packed(how="positions", rows=ROWS[:1], start=0):
    ids = batch()["input_ids"][: len(rows)]
    positions = [[start + i for n in row for i in range(n)] for row in rows]
    inputs = {"input_ids": ids, "position_ids": torch.tensor(positions, device=DEVICE)}
    if "no cache" in how:
        inputs["use_cache"] = False
    if "mask" in how:
        inputs["attention_mask"] = torch.ones_like(ids)
    if "lengths" in how:
        lengths = [n for row in rows for n in row]
        starts = torch.tensor([0, *itertools.accumulate(lengths)], device=DEVICE).int()
        inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
        inputs |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
    return inputs


def alone(reference, inputs, rows):
    pieces = (
        zip(ids.split(row), positions.split(row), strict=True)
        for ids, positions, row in zip(
            inputs["input_ids"], inputs["position_ids"], rows, strict=True
        )
    )
    return torch.stack(
        [torch.cat([reference(i[None], position_ids=p[None])[0][0] for i, p in r]) for r in pieces]
    )


def assert_apart(model, reference, how="positions", rows=ROWS[:1], start=0):
    inputs = packed(how, rows, start)
    actual, expected = model(**inputs)[0], alone(reference, inputs, rows)
    assert_close(actual, expected)
    weights = torch.arange(actual.numel(), device=DEVICE).view_as(actual).cos()
    found, wanted = (
        torch.autograd.grad(logits, list(m.parameters()), weights, materialize_grads=True)
        for logits, m in ((actual, model), (expected, reference))
    )
    least = 0.01 * max(map(largest, wanted))
    for grads in zip(found, wanted, strict=True):
        assert_close(*grads, "gradient", least)


def ours(reference, **options):
    return using(reference, flashlab.hf.register(**options))


@pytest.fixture
def calls(monkeypatch):
    """The options of each call that reaches a backend."""
    seen, choose = [], backends.choose
    monkeypatch.setattr(backends, "choose", lambda *args: seen.append(args[3]) or choose(*args))
    monkeypatch.delattr("flashlab.hf.masks.LazyMask.build")
    return seen


def all_packed(calls):
    return calls and all(x.starts_q is not None and x.mask is None for x in calls)


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "bert"])
def test_documents_stay_apart_in_the_packed_kernel(kind, how, calls):
    assert_apart(ours(eager(kind)), eager(kind), how)
    assert all_packed(calls)


@pytest.mark.parametrize("how", HOW)
def test_several_rows_and_positions_that_start_at_two(how, calls):
    assert_apart(ours(eager("mistral")), eager("mistral"), how, ROWS, start=2)
    assert all_packed(calls)


@pytest.mark.triton
@pytest.mark.parametrize("how", [pytest.param(h, marks=SLOW_IF_INTERPRETED) for h in HOW[::3]])
def test_the_triton_backend(how, calls):
    assert_apart(ours(eager("gemma2"), backend="triton"), eager("gemma2"), how, ROWS[:2])
    assert {x.backend for x in calls} == {"triton"}


EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
CHUNKS = GROUPED | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "auto", "settings", "ways"),
    [
        ("gpt_oss", None, GROUPED | EXPERTS | {"sliding_window": WINDOW}, HOW),  # sinks
        # These two do not hand position_ids on to attention.
        ("llama4_text", None, CHUNKS, (HOW[1], *HOW[3:])),
        ("modernbert", "AutoModelForMaskedLM", {"local_attention": 4}, HOW[3:]),
    ],
    ids=["sinks", "chunks", "two-sided window"],
)
def test_other_kinds_of_attention(kind, auto, settings, ways, calls):
    reference = build(kind, auto, **settings)
    for how in ways:
        assert_apart(ours(reference), reference, how, ROWS[:2])
    assert all_packed(calls)


@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_an_own_function_gets_one_document_at_a_time(kind, how):
    assert_apart(ours(eager(kind), attend=plain), eager(kind), how, ROWS)


def test_an_own_function_serves_documents_that_each_fit_the_window():
    model = ours(eager("mistral"), attend=plain)
    assert_apart(model, eager("mistral"), rows=[(WINDOW, WINDOW, 2)])
    with pytest.raises(NotImplementedError, match="sliding window"):
        model(**packed(rows=[(WINDOW + 1, WINDOW + 1)]))


@pytest.mark.parametrize("attend", [None, plain])
@pytest.mark.parametrize("how", ["positions", "lengths"])
@pytest.mark.parametrize("kind", ["llama", "bert"])
@pytest.mark.parametrize("hidden", [[0, 1], [10, 11], [4]], ids=["left", "right", "inside"])
def test_packed_and_padded(hidden, kind, how, attend):
    inputs, real = packed(how, [(2, 5, 3, 2)]), torch.ones(1, 12, dtype=torch.bool, device=DEVICE)
    real[0, hidden] = False
    logits = ours(eager(kind), attend=attend)(**inputs, attention_mask=real).logits
    for part in slice(2, 7), slice(7, 10):
        expected = eager(kind)(inputs["input_ids"][:, part], attention_mask=real[:, part]).logits
        assert_close(logits[:, part][real[:, part]], expected[real[:, part]])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_a_packed_prompt_into_a_given_cache(cache):
    model, inputs = ours(eager("llama")), packed()
    logits = model(**inputs, **{cache_keyword(model): cache_for(model, cache)}).logits
    assert_close(logits, alone(eager("llama"), inputs, ROWS[:1]))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("how", HOW[2:4])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, how, calls):
    model, reference, inputs = ours(eager("mistral")).train(), build("mistral"), packed(how)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**inputs).logits.sum().backward()
    alone(reference, inputs, ROWS[:1]).sum().backward()
    assert_close(*(m.get_input_embeddings().weight.grad for m in (model, reference)), "gradients")
    assert all_packed(calls)


@pytest.mark.parametrize("how", HOW[:4])
def test_the_packing_is_read_once_for_all_layers(how, monkeypatch):
    reads = []
    for name in "numpy", "tolist":
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor,
            name,
            # The "torch" backend reads int32 starts for itself.
            lambda x, read=read: reads.append(x.ndim == 2 or x.dtype == torch.int64) or read(x),
        )

    def count(layers):
        model = build("llama", None, flashlab.hf.register(), num_hidden_layers=layers)
        inputs = {k: x.long() if torch.is_tensor(x) else x for k, x in packed(how).items()}
        reads.clear()
        with torch.inference_mode():
            model(**inputs)
        return sum(reads)

    assert 0 < count(1) == count(3)


@pytest.mark.parametrize("how", HOW[::3])
def test_dropout_differs_between_equal_documents_and_is_the_same_backward(how):
    model = ours(build("llama", attention_dropout=0.5, num_hidden_layers=1)).train()
    inputs, attention, kept = packed(how, [(6, 6)]), model.model.layers[0].self_attn, []
    inputs["input_ids"] = inputs["input_ids"][:, :6].repeat(1, 2)
    attention.o_proj.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
    model(**inputs)
    assert (kept[0][:, :6] - kept[0][:, 6:]).abs().max() > 0.1
    (grad,) = torch.autograd.grad(kept[0].sum(), attention.v_proj.weight)
    assert_close((grad * attention.v_proj.weight).sum(), kept[0].sum(), least=1)  # it is linear


def test_lengths_that_are_not_these_tokens_are_named():
    starts = torch.tensor([0, 5, 13], device=DEVICE)
    with pytest.raises(ValueError, match=r"cu_seq_lens_. must be running totals from 0 to 12"):
        ours(eager("llama"))(**packed(), cu_seq_lens_q=starts)


@pytest.mark.parametrize("attend", [None, plain])
@pytest.mark.parametrize("kind", ["llama", "bert"])
@pytest.mark.parametrize("padding", ["left", "right", "holes"])
@pytest.mark.parametrize("filler", [0, 1])
def test_the_positions_of_padding_split_nothing(filler, padding, kind, attend):
    inputs = batch(padding)
    real = inputs["attention_mask"]
    inputs["position_ids"] = (real.cumsum(-1) - 1).masked_fill(real == 0, filler)
    assert_same_pass(ours(eager(kind), attend=attend), eager(kind), inputs)


@pytest.mark.parametrize("steps", [[0, 1, 2, 9, 10, 11], [0, 1, 1, 1, 2, 3], [0, 1, 2, 3, 2, 3]])
def test_positions_that_never_return_to_the_first_split_nothing(steps, calls):
    inputs = {"input_ids": batch()["input_ids"][:1, :6]}
    inputs["position_ids"] = torch.tensor([steps], device=DEVICE)
    assert_same_pass(ours(eager("llama")), eager("llama"), inputs)
    assert all(x.starts_q is None and x.mask is None for x in calls)


@torch.no_grad()
def test_tokens_that_follow_a_cache_see_it():
    logits = []
    for model in ours(eager("llama")), eager("llama"):
        held = {cache_keyword(model): cache_for(model, "dynamic")}
        model(batch()["input_ids"][1:2], **held)
        logits.append(model(**packed(), **held).logits)
    assert_close(*logits)


def test_a_four_dimensional_mask_overrules_the_positions():
    inputs = packed() | {"attention_mask": torch.zeros(1, 1, 12, 12, device=DEVICE)}
    assert_same_pass(ours(eager("llama")), eager("llama"), inputs)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_cross_attention_over_as_many_keys_is_not_split(kind):
    reference = build(kind, "AutoModel", add_cross_attention=True, is_decoder=True)
    inputs, states = packed(rows=[(8, 4)]), torch.randn(1, 12, 32, device=DEVICE)
    parts = [reference(x, encoder_hidden_states=states)[0] for x in inputs["input_ids"].split(8, 1)]
    assert_close(ours(reference)(**inputs, encoder_hidden_states=states)[0], torch.cat(parts, 1))


@pytest.mark.parametrize(("starts", "split"), [([0, 9, 12], False), ([0, 2, 5], True)])
def test_a_vision_tower_heeds_only_lengths_that_are_its_own(starts, split):
    reference = build("vit", "AutoModel", image_size=8, patch_size=4)
    model, image = ours(reference), torch.randn(1, 3, 8, 8, device=DEVICE)
    del model.config.vocab_size
    found = model(image, cu_seq_lens_q=torch.tensor(starts, device=DEVICE))[0]
    assert (largest(found - reference(image)[0]) > 1e-2) == split


@pytest.mark.parametrize("attend", [None, plain])
def test_per_sample_gradients(attend):
    model, inputs = ours(eager("llama"), attend=attend), packed()
    weights = dict(model.named_parameters())
    found = torch.func.grad(lambda w: torch.func.functional_call(model, w, (), inputs)[0].sum())
    expected = torch.autograd.grad(model(**inputs)[0].sum(), weights["model.embed_tokens.weight"])
    assert_close(found(weights)["model.embed_tokens.weight"], expected[0])


@pytest.mark.slow
@pytest.mark.parametrize("how", HOW[:4])
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "layers"])
def test_one_compiled_graph_serves_any_packing(whole, how, calls):
    torch.compiler.reset()
    reference = eager("gemma2")
    model = ours(reference)
    for part in [model] if whole else model.model.layers:
        part.compile(fullgraph=True, backend="aot_eager")
    assert_apart(model, reference, how, [(8, 1, 3)])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_apart(model, reference, how, [(2, 2, 8)])
    assert all_packed(calls)
    if "lengths" not in how:
        calls.clear()
        assert_apart(model, reference, how, [(12,)])
        assert all(x.starts_q is None and x.mask is None for x in calls)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_compiled_with_checkpointing(calls):
    torch.compiler.reset()
    reference = build("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model = ours(reference).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.compile(fullgraph=True, backend="aot_eager_decomp_partition")
    assert_apart(model, reference, "positions, no cache, mask of ones")
    assert all_packed(calls)


@pytest.mark.slow
def test_an_own_function_in_a_compiled_model():
    torch.compiler.reset()
    model = ours(eager("llama"), attend=plain)
    model.compile(backend="eager")
    for row in (8, 1, 3), (12,):
        assert_apart(model, eager("llama"), rows=[row])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["positions, no cache", "lengths, no cache"])
def test_an_exported_model(how):
    exported = torch.export.export(ours(eager("llama")), (), packed(how)).module()
    inputs = packed(how, [(2, 2, 8)])
    assert_close(exported(**inputs).logits, alone(eager("llama"), inputs, [(2, 2, 8)]))


@pytest.mark.slow
def test_inductor_with_a_memory_budget(calls):
    torch.compiler.reset()
    reference = build("llama", num_hidden_layers=1)
    model = ours(reference)
    model.compile(fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=0.5):
        for row in (8, 1, 3), (5, 7):
            assert_apart(model, reference, rows=[row])
    assert all_packed(calls)


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["positions", "lengths"])
@torch.no_grad()
def test_a_cuda_graph_follows_the_packing_that_it_is_replayed_with(how):
    model, inputs = ours(eager("llama")), packed(how)
    model(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(**inputs).logits
    for name, x in packed(how, [(2, 2, 8)]).items():
        if torch.is_tensor(x):
            inputs[name].copy_(x)
    graph.replay()
    assert_close(logits, alone(eager("llama"), inputs, [(2, 2, 8)]))


@pytest.mark.gpu
@pytest.mark.slow
@torch.no_grad()
def test_cuda_graphs_made_by_the_compiler():
    torch.compiler.reset()
    model = ours(eager("llama"))
    model.compile(fullgraph=True, mode="reduce-overhead")
    for row in (8, 1, 3), (12,), (5, 7), (2, 2, 8):
        inputs = packed("positions, no cache", [row])
        assert_close(model(**inputs).logits.clone(), alone(eager("llama"), inputs, [row]))
