"""`verify` holds any PyTorch function to any reference."""

import functools
from unittest.mock import Mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import flashlab
from flashlab import CheckFailed, naive_attention, verify
from flashlab.errors import Interrupted
from tests.course.helpers import define

LOOP = """
import torch

def loop(a, b, c):
    peak = torch.full((*a.shape[:-1], 1), -torch.inf)
    den, num = 0, 0
    for t in range(0, b.shape[-2], 32):
        logits = a.float() @ b[..., t : t + 32, :].float().mT * a.shape[-1] ** -0.5
        higher = torch.maximum(peak, logits.amax(-1, keepdim=True)).detach()
        fade, e = (peak - higher).exp(), (logits - higher).exp()
        den = fade * den + e.sum(-1, keepdim=True)
        num = fade * num + e @ c[..., t : t + 32, :].float()
        peak = higher
    return num / den
"""


def loop(*edits):
    source = LOOP
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    return define(source, {"__name__": "__main__"})["loop"]


def said(fn, reference=naive_attention, inputs=None):
    with pytest.raises(CheckFailed) as failure:
        verify(fn, reference, inputs=inputs)
    return str(failure.value)


def qkv(*shape, dtype=torch.float32):
    return tuple(torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)).to(dtype))


@pytest.mark.parametrize("fn", [loop(), sdpa, flashlab.flash_attention], ids=range(3))
def test_a_right_function_is_told_what_held(fn, capsys):
    verify(fn, naive_attention)
    told = capsys.readouterr().out
    assert "verified on 15 cases" in told
    assert "with autograd's" in told
    assert "races" not in told


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-3, 1, 6])
@pytest.mark.parametrize("n", [1, 2, 300])
def test_torchs_kernel_passes_at_any_size_and_precision(dtype, size, n, capsys):
    inputs = [tuple((size * x).requires_grad_() for x in qkv(1, 2, n, 32, dtype=dtype))]
    verify(
        lambda q, k, v: sdpa(q, k, v, is_causal=True),
        lambda q, k, v: naive_attention(q, k, v, causal=True),
        inputs=inputs,
    )
    assert "dq, dk and dv agree" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-3, 1])
def test_small_rows_are_held_to_their_own_size(dtype, size):
    def last_row_zeroed(q, k, v):
        return sdpa(q, k, v, is_causal=True) * (torch.arange(512) < 511)[:, None]

    q, k, v = qkv(1, 1, 512, 32, dtype=dtype)
    told = said(last_row_zeroed, lambda *x: naive_attention(*x, causal=True), [(q, k, size * v)])
    assert "o[0, 0, 511," in told


def test_a_wrong_line_is_quoted_on_a_simpler_case():
    inputs = [qkv(2, 3, 200, 16, dtype=torch.float16)]
    told = said(loop("den = fade * den +", "den = den +"), inputs=inputs)
    assert "at: den = den +" in told
    assert "right whenever a.shape[-2] is at most 32" in told
    assert [(x.shape, x.dtype) for x in flashlab.last_case()] == [
        ((1, 1, 64, 16), torch.float32)
    ] * 3


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        (("b.shape[-2], 32)", "b.shape[-2] // 32 * 32, 32)"), "is a multiple of 32 (tried 128 and"),
        (("b[..., t : t + 32, :]", "b[:, :1, t : t + 32, :]"), "a.shape[1] is 1"),
        (("a.float() @", "a.float().view(-1).view(a.shape) @"), "a, b and c are contiguous"),
        (("(peak - higher).exp(), (logits - higher).exp()", "1, logits.exp()"), "in a are small"),
        (("0, b.shape[-2], 32", "0, min(a.shape[-2], b.shape[-2]), 32"), "a.shape[-2] equals b"),
    ],
)
def test_the_difficulty_that_matters_is_named(edits, words):
    conditions = [x for x in said(loop(*edits)).split("\n") if "right whenever" in x]
    assert len(conditions) == 1
    assert words in conditions[0]


def test_nothing_is_said_to_matter_if_nothing_does():
    assert "whenever" not in said(loop("num / den", "num / den + 1"))


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 2.1 * dy


def test_gradients_are_judged_without_being_asked_for():
    told = said(WrongGradient.apply, lambda x: 2 * x, [(torch.randn(5),)])
    assert "The forward pass gives the right values" in told
    assert "dx[" in told


def test_an_input_that_requires_a_gradient_must_get_one(capsys):
    x = torch.randn(5)
    verify(lambda x: 2 * x.detach(), lambda x: 2 * x, inputs=[(x,)])
    assert "not judged" in capsys.readouterr().out
    assert "cannot reach" in said(
        lambda x: 2 * x.detach(), lambda x: 2 * x, [(x.requires_grad_(),)]
    )


def test_a_loop_that_works_in_place_needs_no_gradients(capsys):
    verify(lambda x: x.exp().mul_(2), lambda x: 2 * x.exp(), inputs=[(torch.randn(5),)])
    assert "not judged" in capsys.readouterr().out


def test_arguments_may_change_only_as_the_reference_changes_them(capsys):
    def append(cache, x):
        cache[-1] = x

    inputs = [(torch.zeros(3, 2), torch.ones(2))]
    verify(append, append, inputs=inputs)
    assert "new_cache agrees" in capsys.readouterr().out
    assert not inputs[0][0].any()
    assert "new_cache[2, 0] is off by 1" in said(lambda cache, x: None, append, inputs)
    assert "changed its argument x" in said(lambda x: x.mul_(2), lambda x: 2 * x, [qkv(4)[:1]])


def test_a_wrong_integer_is_shown_and_not_its_distance():
    inputs = [(torch.tensor([[0.0, 5, -1]]),)]
    assert "[0] is 2, which is off by 1" in said(
        lambda x: x.argmin(1), lambda x: x.argmax(1), inputs
    )


def test_whole_numbers_must_be_exact_and_others_need_not(capsys):
    inputs = [(torch.rand(5_000),)]
    verify(lambda x: x.cumsum(0)[-1].item() + 1e-2, lambda x: x.sum().item(), inputs=inputs)
    assert "verified" in capsys.readouterr().out
    message = said(lambda x: 10**6 + x.argmax(), lambda x: 10**6 + 1 + x.argmax(), inputs)
    assert "off by 1" in message
    assert "wrong places" not in message


def test_a_function_and_its_reference_draw_the_same_random_numbers(capsys):
    verify(
        lambda q, k, v: flashlab.flash_attention(q, k, v, dropout_p=0.2),
        lambda q, k, v: naive_attention(q, k, v, dropout_p=0.2),
        inputs=[qkv(1, 2, 20, 16)],
    )
    assert "dq, dk and dv agree" in capsys.readouterr().out


def test_a_backward_pass_may_ask_for_cuda_too(capsys):
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, dy: torch.tensor(2.0).to("cuda") * dy)

    verify(Doubled.apply, lambda x: 2 * x, inputs=[(torch.randn(5),)])
    assert "dx agrees" in capsys.readouterr().out


def test_a_shape_that_does_not_fit_is_traced_to_where_it_was_made():
    told = said(loop("(*a.shape[:-1], 1)", "(64, 1)"))
    assert "\n    peak = torch.full((64, 1)" in told.partition("Those come from:")[2]


@pytest.mark.gpu
def test_what_is_given_on_a_gpu_is_run_there_too(capsys):
    inputs = [tuple(x.cuda() for x in qkv(1, 2, 100, 64, dtype=torch.bfloat16))]
    verify(flashlab.flash_attention, naive_attention, inputs=inputs)
    assert "  GPU " in capsys.readouterr().out
    told = said(lambda q, k, v: sdpa(q, k, v) + (q.device.type == "cuda"), inputs=inputs)
    assert "on the GPU wrong" in told


def test_a_right_line_is_not_blamed_for_being_unlike_the_reference():
    def spoiled(x):
        e = (x - x.amax(-1, keepdim=True)).exp()
        return e.cumsum(-1).sqrt() / e.sum(-1, keepdim=True)

    assert "may only be your way" in said(spoiled, lambda x: x.softmax(-1), [qkv(4, 7)[:1]])


def test_results_take_the_references_names():
    def both(x):
        total, top = x.sum(-1), x.amax(-1)
        return total, top

    assert "total is right" in said(lambda x: (x.sum(-1), x.amin(-1)), both, [qkv(4, 4)[:1]])


def test_cases_that_the_reference_cannot_do_are_left_out_and_named(capsys):
    def square_only(q, k, v):
        return naive_attention(q, k, v, mask=torch.ones(q.shape[-2], q.shape[-2]).tril().bool())

    verify(lambda q, k, v: sdpa(q, k, v, is_causal=q.shape[-2] > 1), square_only)
    assert "no answer: more keys than queries; more queries" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("reference", "inputs", "error", "words"),
    [
        (None, None, TypeError, "reference must be a function"),
        (torch.neg, qkv(2), TypeError, "list of argument tuples"),
        (torch.neg, [], TypeError, "list of argument tuples"),
        (torch.neg, [qkv(2), qkv(2)[:1]], ValueError, "they have 1 and 3"),
        (lambda x: x, None, ValueError, "Pass its arguments as inputs"),
        (lambda x: x @ torch.eye(2), [qkv(2)[:1]], ValueError, r"no answer for inputs\[0\], in f"),
        (lambda x: x * torch.nan, [qkv(2)[:1]], ValueError, "all NaN"),
        (lambda x: {"o": x}, [qkv(2)[:1]], TypeError, "a tensor, a number, or a tuple"),
        (lambda x: None, [qkv(2)[:1]], ValueError, "nothing to compare"),
    ],
)
def test_a_bad_call_is_refused(reference, inputs, error, words):
    with pytest.raises(error, match=words):
        verify(torch.neg, reference, inputs=inputs)


def test_a_print_is_shown_for_the_failing_case_alone(capsys):
    printing = "        peak = higher", "        peak = higher\n        print('at key', t)"
    verify(loop(*printing), naive_attention, inputs=[qkv(1, 1, 40, 16)])
    told = capsys.readouterr().out
    assert "print left in it" in told
    assert "at: print('at key', t)" in told
    assert "at key 0" not in told
    told = said(loop(*printing, "num / den", "num"), inputs=[qkv(1, 1, 5, 16)])
    assert told.count("at key 0") == 1
    assert not capsys.readouterr().out


def test_an_interrupt_says_which_loop_was_running():
    endless = "        peak = higher", "        while t < 1:\n            raise KeyboardInterrupt"
    with pytest.raises(Interrupted) as stopped:
        verify(loop(*endless), naive_attention)
    assert stopped.value._render_traceback_()[:2] == [
        "loop: interrupted. It was going round this loop:",
        "    at: while t < 1:",
    ]


def test_a_gradient_that_is_missing_is_not_passed_over(capsys):
    def frozen_keys(q, k, v):
        return naive_attention(q, k.detach(), v)

    assert "dq is right; dk[" in said(frozen_keys)
    verify(frozen_keys, naive_attention, inputs=[qkv(8, 4)])
    assert "not judged for k," in capsys.readouterr().out


def test_a_module_can_be_its_own_reference(capsys):
    layer = torch.nn.Linear(4, 3)
    verify(layer, layer, inputs=[(torch.randn(5, 4),)])
    assert "not judged for the module's parameters" in capsys.readouterr().out
    assert layer.weight.dtype == torch.float32


def test_mixed_precision_is_judged_alike_in_any_order():
    w, x = qkv(5, 70)[0], qkv(5, 70)[1].half()
    verify(lambda w, x: (w * x).half(), torch.mul, inputs=[(w, x)])
    verify(lambda x, w: (w * x).half(), torch.mul, inputs=[(x, w)])


@pytest.mark.parametrize("filler", [-1e4, -1e9, -1e30])
def test_a_filler_in_a_result_does_not_excuse_the_other_entries(filler):
    def scores(q, k, v, scale=1):
        return scale * q @ k.mT + torch.full((8, 8), filler).triu(1)

    verify(scores, scores, inputs=[qkv(8, 4)])
    told = said(functools.partial(scores, scale=1.01), scores, [qkv(8, 4)])
    assert told.startswith("scores: wrong")


def test_heads_that_follow_the_length_are_not_lengthened():
    heads = set()

    def first_keys(q, k, v):
        heads.add(k.shape[2])
        return tokens_first(q, k[:, :32], v[:, :32])

    def tokens_first(*inputs):
        return naive_attention(*(x.transpose(1, 2) for x in inputs))

    assert "shape[-3] is at most 32" in said(first_keys, tokens_first, [qkv(1, 50, 2, 4)])
    assert max(heads) == 2


STATEFUL = """
import functools
import torch

GAIN, SEEN, turns = torch.ones(4), {}, 1

@functools.cache
def ones(n):
    return torch.ones(n)

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.ones(4))
        self.last = 1.0

    def forward(self, q, k, v):
        global turns
        if q.ndim != k.ndim:
            raise SystemExit
        turns = turns * 1
        GAIN[:] = GAIN * 1
        self.gain *= 1
        self.last = self.last * 1
        SEEN[q.shape[-1] + 1] = True
        unit = ones(4)
        unit *= 1
        p = (q @ k.mT).sigmoid().cumsum(-1)
        return p @ v * GAIN * self.gain * self.last * turns * unit
"""


@pytest.mark.parametrize(("runs", "ending"), [(10_000, CheckFailed), (60, Interrupted)])
def test_changed_copies_leave_no_mark_on_what_a_function_keeps(runs, ending):
    space = define(STATEFUL, {"__name__": "__main__"})
    layer, inputs = space["Layer"](), qkv(6, 4)
    before, code = layer(*inputs), layer.forward.__code__
    hook = Mock(side_effect=[*[None] * runs, KeyboardInterrupt])
    layer.register_forward_hook(hook)
    with pytest.raises(ending):
        verify(layer, naive_attention, inputs=[inputs])
    assert hook.call_count > 60
    assert layer.forward.__code__ is code
    assert space["SEEN"] == {5: True}
    assert torch.equal(layer.forward(*inputs), before)


def test_a_fault_with_a_stride_of_0_is_not_also_laid_to_the_dtype():
    def as_if_dense(x):
        return x + (0 in x.stride())

    with pytest.raises(CheckFailed, match=r"it is right whenever x is contiguous\.\n"):
        verify(as_if_dense, torch.clone, inputs=[(torch.randn(1, 40).half().expand(40, 40),)])
