"""`flashlab.scaled_dot_product_attention`, against torch's own in float64."""

import inspect
import itertools
import random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import flashlab
from tests.attention.harness import DEVICE, qkv, randn

ours = flashlab.scaled_dot_product_attention
F64, EXACT = torch.float64, {"rtol": 0, "atol": 1e-10}


def theirs(q, k, v, attn_mask=None, is_causal=False, **options):
    """torch's plain formula. Its fused kernels take a mask with `is_causal`, so this does too."""
    if is_causal and attn_mask is not None:
        earlier = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=DEVICE).tril()
        hidden = False if attn_mask.dtype == torch.bool else -torch.inf
        attn_mask, is_causal = torch.where(earlier, attn_mask, hidden), False
    with sdpa_kernel(SDPBackend.MATH):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, attn_mask, is_causal=is_causal, **options)


def results(attend, tensors, **options):
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    o = attend(*tensors, **options)
    sources = [x for x in tensors if x.requires_grad]
    return o, *torch.autograd.grad(o, sources, randn(*o.shape, dtype=F64, seed=99).to(o.dtype))


def draw(seed):
    """A call that torch accepts."""
    rng = random.Random(seed)
    n_q, n_k, d, d_v = (rng.choice(sizes) for sizes in [(1, 2, 7, 20)] * 2 + [(1, 5, 16)] * 2)
    grouped = rng.random() < 0.4
    lead = (*rng.choices((1, 2, 3), k=rng.randrange(3)), 6)

    def broadcastable(shape, keep=0):
        shape = shape[rng.randrange(len(shape) + 1 - keep) :] if rng.random() < 0.3 else shape
        return [1 if rng.random() < 0.25 else n for n in shape]

    leads = [broadcastable(lead, keep=grouped) for _ in "qkv"]
    if grouped:
        leads[0][-1], leads[1][-1], leads[2][-1] = 6, *rng.choices((1, 2, 3, 6), k=2)
    shapes = (*leads[0], n_q, d), (*leads[1], n_k, d), (*leads[2], n_k, d_v)
    tensors = [randn(*shape, dtype=F64, seed=4 * seed + i) for i, shape in enumerate(shapes)]
    if kind := rng.choice((None, "boolean", "additive")):
        scores = torch.broadcast_shapes(leads[0], (*leads[1][:-1], 1) if grouped else leads[1])
        mask = randn(*broadcastable((*scores, n_q, n_k)), dtype=F64, seed=4 * seed + 3)
        tensors.append(
            mask > -0.5 if kind == "boolean" else mask.masked_fill(mask < -1, -torch.inf)
        )
    scale = rng.choice((None, 0.7, -0.3, 0))
    return tensors, {"is_causal": rng.random() < 0.5, "scale": scale, "enable_gqa": grouped}


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_calls_give_torchs_values_and_gradients(first):
    for seed in range(first, first + 100):
        tensors, options = draw(seed)
        actual, expected = (results(f, tensors, **options) for f in (ours, theirs))
        case = f"seed {seed}, {[tuple(x.shape) for x in tensors]}, {options}"
        assert_close(actual, expected, **EXACT, msg=lambda m, case=case: f"{case}: {m}")


@pytest.mark.gpu
@pytest.mark.triton
@pytest.mark.parametrize(("n_q", "n_k"), [(70, 200), (200, 70)])
def test_causal_in_float32_on_the_kernels(n_q, n_k):
    tensors = qkv(n_q, n_k, lead=(2, 4), lead_k=(1, 2))
    options = {"is_causal": True, "enable_gqa": True}
    expected = results(theirs, [x.double() for x in tensors], **options)
    assert_close(results(ours, tensors, **options), expected, rtol=0, atol=1e-4, check_dtype=False)


def test_the_signature_is_torchs():
    (schema,) = torch._C._jit_get_schemas_for_operator("aten::scaled_dot_product_attention")
    parameters = inspect.signature(ours).parameters.values()
    assert [
        (p.name, p.kind == p.KEYWORD_ONLY, None if p.default is p.empty else p.default)
        for p in parameters
    ] == [(a.name, a.kwarg_only, a.default_value) for a in schema.arguments]


@pytest.mark.parametrize(("n_q", "n_k"), [(3, 9), (9, 3)])
def test_the_first_query_sees_only_the_first_key(n_q, n_k):
    q, k, v = qkv(n_q, n_k, dtype=F64)
    assert_close(ours(q, k, v, is_causal=True)[..., 0, :], v[..., 0, :], **EXACT)


def test_a_row_masked_out_gives_zeros_and_a_row_at_the_lowest_float_gives_the_mean():
    tensors = qkv(3, 9, dtype=F64)
    mask = torch.zeros(3, 9, dtype=F64, device=DEVICE)
    mask[0], mask[1] = -torch.inf, torch.finfo(F64).min
    actual = results(ours, [*tensors, mask])
    assert not actual[0][..., 0, :].any()
    assert_close(actual[0][..., 1, :], tensors[2].mean(-2), **EXACT)
    assert_close(actual, results(theirs, [*tensors, mask]), **EXACT)


@pytest.mark.parametrize("variant", ["causal_lower_right", "causal_upper_left"])
def test_torchs_causal_biases(variant):
    from torch.nn.attention import bias

    q, k, v = qkv(3, 9, dtype=F64)
    seen = torch.ones(3, 9, dtype=torch.bool, device=DEVICE).tril(6 if "right" in variant else 0)
    assert_close(ours(q, k, v, getattr(bias, variant)(3, 9)), theirs(q, k, v, seen), **EXACT)
    with pytest.raises(ValueError, match="for 3 queries and 8 keys"):
        ours(q, k, v, getattr(bias, variant)(3, 8))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("lead", "n_q", "n_k"), [((0, 2), 3, 4), ((2, 0), 3, 4), ((1, 2), 0, 4), ((1, 2), 3, 0)]
)
def test_empty_tensors(lead, n_q, n_k, is_causal):
    tensors = qkv(n_q, n_k, lead=lead, lead_k=(1, 1), dtype=F64)
    assert_close(ours(*tensors, is_causal=is_causal), theirs(*tensors, is_causal=is_causal))


def test_dropout_is_unbiased_and_each_broadcast_entry_has_its_own():
    q, k, v = qkv(1, 8, lead=(1, 1), dtype=F64)
    torch.manual_seed(0)
    o = ours(q, k, v.expand(4000, 1, 8, 16), None, 0.25)
    assert o.std(0).min() > 0
    assert ((o.mean(0) - theirs(q, k, v)[0]).abs() < 5 * o.std(0) / 4000**0.5).all()


@pytest.mark.parametrize("sizes", [(1, 1), (1, 2), (2, 1)])
def test_is_causal_makes_no_mask(sizes):
    n = 1536  # on the CPU, where a trace sees every tensor
    tensors = [x.cpu() for x in qkv(n * sizes[0], n * sizes[1])]
    assert flashlab.trace(lambda: ours(*tensors, is_causal=True)).largest.nbytes < n * n


def laid_out(x, order):
    """The same values, with these dimensions in memory from the outermost in."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def steps(x):
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1]


ORDERS = [(*order, 3) for order in itertools.permutations(range(3))]


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize(("n_q", "n_k"), [(5, 5), (5, 9)])
@pytest.mark.parametrize("masked", [False, True])
def test_the_output_is_laid_out_like_the_query(order, n_q, n_k, masked):
    tensors = [laid_out(x, order) for x in qkv(n_q, n_k, lead=(3, 4), lead_k=(3, 2))]
    options = {"is_causal": True, "enable_gqa": True}
    if masked:
        options["attn_mask"] = randn(3, 1, n_q, n_k) > -1
    actual = results(ours, tensors, **options)
    assert actual[0].stride() == tensors[0].stride()
    assert_close(actual, results(theirs, tensors, **options), rtol=0, atol=1e-4)
    if order in ORDERS[:2] or (order == (2, 0, 1, 3) and not masked):
        assert [x.stride() for x in actual[1:]] == [x.stride() for x in tensors]


def test_on_a_cpu_the_layout_is_torchs_whichever_kernel_it_takes():
    for seed in range(400):
        rng = random.Random(seed)
        lead = rng.choice([(2, 3), (2, 3), (2, 3), (1, 3), (2, 1), (3,), (2, 2, 3)])
        shapes = [(*lead, n, d) for n, d in ((5, 8), (7, 8), (7, rng.choice((8, 8, 8, 4))))]
        order = rng.sample(range(len(lead) + 1), len(lead) + 1)
        order.insert(len(order) if rng.random() < 0.8 else 0, len(lead) + 1)
        q, k, v = (laid_out(torch.randn(shape), order) for shape in shapes)
        q = rng.choice([q, q, q[..., 1:, :], q[:1].expand_as(q)])
        k, v = (k, v) if rng.random() < 0.9 else (k[:1], v[:1])
        mask = rng.choice([None, None, torch.randn(1, 7), torch.randn(1, 1, 7)])
        args = q, k, v, mask, rng.choice((0, 0, 0, 0.1))
        expected = torch.nn.functional.scaled_dot_product_attention(*args)
        assert steps(ours(*args)) == steps(expected), f"seed {seed}"


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3)])
def test_the_usual_layouts_cost_no_copy(order):
    tensors = [x.cpu() for x in qkv(2048, 4, 64, lead=(8, 8))]
    peaks = [
        flashlab.trace(lambda args=args: ours(*args)).peak_bytes
        for args in (tensors, [laid_out(x, order) for x in tensors])
    ]
    assert peaks[1] < peaks[0] + tensors[0].nbytes / 4


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (2, 0, 1, 3), (1, 2, 0, 3)])
def test_the_layout_holds_when_compiled(order):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    tensors = [laid_out(x, order) for x in qkv(5, 7, lead=(2, 3))]
    assert compiled(*tensors).stride() == tensors[0].stride()


@pytest.mark.parametrize("expanded", [False, True])
def test_autocast_casts_the_mask_too(expanded):
    tensors, mask = qkv(3, 9, lead=(2, 2)), 300 + randn(3, 9)  # float16 has steps of 0.25 there
    mask[1] = torch.finfo(torch.float32).min
    mask = mask.expand(2, 2, 3, 9) if expanded else mask
    with torch.autocast(DEVICE, torch.float16):
        o = ours(*tensors, mask)
    assert not o[:, :, 1].any()
    expected = theirs(*(x.half().double() for x in (*tensors, mask)))
    assert_close(o.double(), expected, rtol=0, atol=4e-3)


def test_under_autocast_a_mask_gets_a_gradient_of_its_own_dtype():
    with torch.autocast(DEVICE, torch.float16):
        actual = results(ours, tensors := [*qkv(3, 9), randn(3, 9)])
    assert_close(actual[4], results(theirs, tensors)[4], rtol=0, atol=2e-2)


def test_numbers_may_come_as_tensors():
    tensors = qkv(3, 9)
    assert torch.equal(
        ours(*tensors, None, torch.tensor(0.0), scale=torch.tensor(0.5)), ours(*tensors, scale=0.5)
    )


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_it_compiles_whole(dynamic):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for n_q, n_k in [(9, 5), (12, 7), (5, 9), (7, 7)]:
        tensors = qkv(n_q, n_k, lead=(2, 4), lead_k=(1, 2), dtype=F64)
        tensors.append(randn(n_q, n_k, dtype=F64))
        actual, expected = (
            results(f, tensors, is_causal=True, enable_gqa=True) for f in (compiled, theirs)
        )
        assert_close(actual, expected, **EXACT)


Q, K = (2, 4, 3, 8), (2, 4, 5, 8)


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        ([Q, (2, 2, 5, 8), (2, 2, 5, 8)], {}, "unless enable_gqa"),
        ([Q, (2, 3, 5, 8), K], {"enable_gqa": True}, "must divide query's"),
        ([(2, 1, 3, 8), K, K], {"enable_gqa": True}, "must divide query's"),
        ([Q, (5, 8), (5, 8)], {"enable_gqa": True}, "key must have shape .* with enable_gqa"),
        ([Q, (3, 4, 5, 8), K], {}, "batch dimensions must broadcast"),
        ([Q, K, (2, 4, 6, 8)], {"is_causal": True}, "the same length"),
        ([Q, (2, 4, 5, 7), K], {}, "the same head_dim"),
        ([(8,), K, K], {}, "query must have shape"),
        ([Q, K, K, (3, 4)], {}, "attn_mask must broadcast"),
        ([Q, K, K, (1, 2, 4, 3, 5)], {}, "attn_mask must broadcast"),
        ([Q, K, K], {"attn_mask": torch.ones(3, 5, dtype=torch.long)}, "attn_mask must be boolean"),
        ([Q, K, K], {"dropout_p": 2.0}, "dropout_p"),
        ([Q, K, K], {"is_causal": 1}, "is_causal must be True or False"),
    ],
    ids=str,
)
def test_what_torch_refuses_is_refused_by_name(shapes, options, words):
    tensors = [randn(*shape) for shape in shapes]
    with pytest.raises((RuntimeError, IndexError, TypeError)):
        theirs(*tensors, **options)
    with pytest.raises((ValueError, TypeError), match=words):
        ours(*tensors, **options)


def test_a_mask_too_narrow_is_refused_though_is_causal_would_hide_the_difference():
    with pytest.raises(ValueError, match="attn_mask must broadcast"):
        ours(*qkv(3, 5), randn(3, 4), is_causal=True)
