"""`flashlab.hf.register()`: models give what they give with eager attention."""

import functools
import sys

import pytest
import torch

import flashlab
from tests.adapters.models import (
    CACHES,
    DECODERS,
    WINDOW,
    assert_close,
    assert_same_generation,
    assert_same_in_pieces,
    assert_same_pass,
    batch,
    build,
    eager,
    transformers,
    using,
)
from tests.attention.harness import DEVICE, SLOW_IF_INTERPRETED


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def pair(kind, backend="auto"):
    return using(eager(kind), flashlab.hf.register(backend=backend)), eager(kind)


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", [*DECODERS, "bert"])
def test_logits_and_gradients(kind, padding):
    assert_same_pass(*pair(kind), batch(padding))


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("padding", ["left", *slow("none", "right")])
@pytest.mark.parametrize("kind", DECODERS)
def test_greedy_generation(kind, padding, cache):
    inputs = batch(padding)
    if padding == "right":
        # The first new token comes from the last padding, which must see some real token.
        inputs = {name: x[:2] for name, x in inputs.items()}
    assert_same_generation(*pair(kind), inputs, cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_generation_that_outgrows_the_window(kind, cache):
    assert_same_generation(*pair(kind), batch("left", length=WINDOW - 1), cache)


@pytest.mark.parametrize("cache", CACHES[1:])
@pytest.mark.parametrize("padding", ["holes", *slow("none", "left")])
@pytest.mark.parametrize("kind", DECODERS)
def test_continuing_from_a_cache(kind, padding, cache):
    assert_same_in_pieces(*pair(kind), batch(padding), cache)


@pytest.mark.parametrize(
    ("kind", "without"),
    [
        ("mistral", {"sliding_window": WINDOW + 1}),
        ("gemma2", {"sliding_window": WINDOW + 1}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 16}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": False}),
    ],
    ids=str,
)
def test_these_models_options_bite(kind, without):
    with pytest.raises(AssertionError, match="logits"):
        assert_same_pass(build(kind, **without), eager(kind), batch())


@pytest.mark.triton
@pytest.mark.parametrize("kind", ["gemma2", pytest.param("bert", marks=SLOW_IF_INTERPRETED)])
def test_the_triton_backend(kind):
    inputs = {name: x[1:2] for name, x in batch("left").items()}
    assert_same_pass(*pair(kind, "triton"), inputs)


@pytest.mark.triton
@pytest.mark.parametrize(
    "cache", [pytest.param(c, marks=SLOW_IF_INTERPRETED) for c in CACHES[1::2]]
)
def test_generation_on_the_triton_backend(cache):
    assert_same_generation(*pair("gemma2", "triton"), batch("left"), cache, new=3)


@pytest.mark.parametrize(
    ("kind", "padding"),
    [("gpt2", "none"), ("llama", "left"), ("gemma2", "left"), ("bert", "right")],
)
def test_nothing_as_big_as_a_square_mask_is_made(kind, padding):
    n = 1536  # on the CPU, where a trace sees every tensor
    reference = build(kind, max_position_embeddings=n, num_hidden_layers=1).cpu()
    inputs = {name: x[1:2].cpu() for name, x in batch(padding, n).items()}

    def largest(model):
        with torch.no_grad():
            return flashlab.trace(lambda: model(**inputs).logits).largest.nbytes

    assert largest(using(reference, flashlab.hf.register())) < n * n <= largest(reference)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_four_dimensional_mask_is_the_whole_pattern(dtype):
    model, reference = pair("mistral")
    ids = batch()["input_ids"]
    seen = (torch.rand(3, 1, 12, 12, device=DEVICE) < 0.5) | torch.eye(12, device=DEVICE).bool()
    bias = (
        torch.zeros_like(seen, dtype=torch.float32)
        if dtype == torch.bool
        else seen * torch.randn(12, device=DEVICE)
    )
    bias = bias.masked_fill(~seen, torch.finfo(torch.float32).min)
    logits = model(ids, attention_mask=seen if dtype == torch.bool else bias).logits
    assert_close(logits, reference(ids, attention_mask=bias).logits)


def test_cross_attention_with_a_padded_encoder():
    reference = build("gpt2", add_cross_attention=True)
    inputs = batch("left") | {
        "encoder_hidden_states": torch.randn(3, 7, 32, device=DEVICE),
        "encoder_attention_mask": batch("right", 7)["attention_mask"],
    }
    assert_same_pass(using(reference, flashlab.hf.register()), reference, inputs)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_decoder_made_bidirectional(kind):
    reference = build(kind, is_causal=False)
    assert_same_pass(using(reference, flashlab.hf.register()), reference, batch("right"))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_asking_for_the_weights_raises(kind):
    with pytest.raises(NotImplementedError, match=r"output_attentions.*eager"):
        pair(kind)[0](**batch(), output_attentions=True)


def test_a_head_mask_raises():
    with pytest.raises(NotImplementedError, match="head_mask"):
        pair("bert")[0](**batch(), head_mask=torch.ones(2, 2, device=DEVICE))


def test_dropout_acts_in_training_only():
    model = using(build("llama", attention_dropout=0.5), flashlab.hf.register())
    expected = eager("llama")(**batch()).logits
    assert_close(model(**batch()).logits, expected)
    assert (model.train()(**batch()).logits - expected).abs().max() > 0.1


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_builds_no_mask_either(reentrant, monkeypatch):
    monkeypatch.delattr("flashlab.hf.masks.LazyMask.build")
    gradients = []
    for name in flashlab.hf.register(), "eager":
        model, inputs = using(eager("mistral"), name).train(), batch("left")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()].sum().backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_close(*gradients, "gradients")


def test_a_mask_can_be_saved_for_training_after_one_was_made_in_inference_mode():
    from flashlab.hf import masks

    sizes = {"batch_size": 1, "q_length": 4, "kv_length": 4, "device": DEVICE}
    with torch.inference_mode():
        masks.describe(**sizes)
    assert not masks.describe(**sizes).is_inference()


def test_autocast_is_as_close_to_float32_as_eager_is():
    (model, reference), inputs = pair("llama"), batch()
    exact = reference(**inputs).logits
    with torch.autocast(DEVICE, torch.float16):
        ours, theirs = ((m(**inputs).logits - exact).abs().mean() for m in (model, reference))
    assert 0 < ours < 2 * theirs


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "padding"), [("gemma2", "left"), ("bert", "right")])
def test_a_whole_model_compiles(kind, padding):
    torch.compiler.reset()
    model, reference = pair(kind)
    model.compile(fullgraph=True, backend="eager")
    for length in 12, 9:
        assert_same_pass(model, reference, batch(padding, length) | {"use_cache": False})


@pytest.mark.slow
@pytest.mark.parametrize("padding", ["left", None])
def test_a_described_mask_crosses_a_graph_break(padding):
    torch.compiler.reset()
    model, reference = pair("mistral")
    model.model.layers[0].mlp.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    model.compile(backend="eager")
    inputs = batch(padding) if padding else {"input_ids": batch()["input_ids"]}
    assert_same_pass(model, reference, inputs | {"use_cache": False})


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_a_model_on_another_attention_still_compiles(whole):
    flashlab.hf.register()
    torch.compiler.reset()
    model = using(eager("mistral"), "sdpa")
    if not whole:
        model.model.layers[0].mlp.register_forward_hook(lambda *args: torch._dynamo.graph_break())
    model.compile(fullgraph=whole, backend="eager")
    assert_same_pass(
        model, eager("mistral"), {"input_ids": batch()["input_ids"], "use_cache": False}
    )


@pytest.mark.slow
def test_layers_compiled_one_by_one_take_a_described_mask():
    torch.compiler.reset()
    model, reference = pair("mistral")
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    for length in 12, 9:
        assert_same_pass(model, reference, batch("left", length) | {"use_cache": False})


@pytest.mark.slow
def test_compiled_steps_with_a_static_cache_are_compiled_once():
    torch.compiler.reset()
    (model, reference), graphs = pair("llama"), []
    plain = model.forward
    step = torch.compile(plain, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)

    @functools.wraps(plain)
    def forward(input_ids, **rest):
        return (step if input_ids.shape[1] == 1 else plain)(input_ids, **rest)

    model.forward = forward
    assert_same_generation(model, reference, batch("left"), "static")
    assert len(graphs) == 1


@pytest.mark.slow
def test_an_exported_model_heeds_padding_that_its_example_lacked():
    (model, reference), inputs = pair("mistral"), batch("left")
    exported = torch.export.export(model, (), batch() | {"use_cache": False}).module()
    real = inputs["attention_mask"].bool()
    assert_close(exported(**inputs, use_cache=False).logits[real], reference(**inputs).logits[real])


def test_the_name_also_works_when_loading(tmp_path):
    eager("gpt2").save_pretrained(tmp_path)
    name = flashlab.hf.register(name="mine", backend="torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=name)
    assert model.config._attn_implementation == name == "mine"
    assert_same_pass(model.to(DEVICE), eager("gpt2"), batch("left"))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"name": "my_flash"}, ValueError, "must not contain 'flash'"),
        ({"name": "sdpa"}, ValueError, "must not contain 'sdpa'"),
        ({"name": "eager"}, ValueError, "must not contain 'eager'"),
        ({"name": "me/mine"}, ValueError, "letters, digits"),
        ({"name": ""}, ValueError, "letters, digits"),
        ({"name": 3}, TypeError, "name must be a string"),
        ({"backend": "cuda"}, ValueError, "backend"),
        ({"attend": "torch"}, TypeError, "attend must be a function"),
        ({"attend": flashlab.naive_attention, "backend": "torch"}, ValueError, "not both"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        flashlab.hf.register(**options)


def test_a_missing_or_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"this is 4\.57\.1.*pip install"):
        flashlab.hf.register()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"not installed.*pip install"):
        flashlab.hf.register()
