"""A pass on a laptop means that the answer runs on a GPU."""

import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from flashlab.course.catalogue import exercises, find
from flashlab.course.checking.judge import judge
from flashlab.workbench.verifying.attempt import fresh_state, runner, try_case
from tests.course.helpers import answer, other_answers

pytestmark = pytest.mark.triton


def on_the_gpu(x):
    """With its strides and offset, which `.cuda()` does not always keep."""
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).cuda()
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "which"),
    [
        (e.name, which)
        for e in exercises().values()
        if e.triton
        for which in range(1 + len(other_answers(e)))
    ],
)
def test_right_answers_climb_the_whole_ladder_on_a_real_gpu(name, which):
    exercise = find(name)
    run = runner(exercise, [answer(exercise.lesson, name), *other_answers(exercise)][which])
    with fresh_state():
        for rung in exercise.ladder:
            try_case(exercise, rung, lambda *args: run(*tree_map_only(Tensor, on_the_gpu, args)))


@pytest.mark.ci
@pytest.mark.parametrize(
    ("made", "remarked"),
    [
        ("torch.empty(x.shape)", True),
        ("torch.zeros(len(x), 1).to(x.dtype).view(-1)", True),
        ("torch.empty(x.shape, device=x.device)", False),
        ("torch.empty(x.shape, device='cuda')", False),
        ("torch.empty(x.shape).to(x.device)", False),
        ("torch.empty(x.shape).cuda()", False),
    ],
)
def test_a_tensor_with_no_device_passes_with_a_remark(made, remarked):
    fn = answer("07_triton_basics", "scale_and_add", ("torch.empty_like(x)", made))
    verdict = judge(find("scale_and_add"), fn)
    assert verdict.status == "passed", verdict.message
    assert (made in verdict.message) == remarked


@pytest.mark.slow
def test_a_backward_pass_is_seen_too():
    on_cuda = "do = do.contiguous()", "do = do.cuda().contiguous()"
    edits = on_cuda, ("        my_dq[", "        delta = torch.empty(lse.shape)\n        my_dq[")
    verdict = judge(
        find("MyTritonAttention"), answer("09_triton_backward", "MyTritonAttention", *edits)
    )
    assert verdict.status == "passed", verdict.message
    assert "Before it will run on a GPU" in verdict.message
