"""Checks judge behaviour: right answers that are written differently from the solution pass."""

import pytest

from flashlab.course.catalogue import exercises
from flashlab.course.judge import judge
from tests.course.helpers import other_answers

PYTORCH = [pytest.param(e, id=e.name) for e in exercises().values() if not e.triton]
TRITON = [
    pytest.param(e, id=e.name, marks=[pytest.mark.triton, pytest.mark.slow])
    for e in exercises().values()
    if e.triton
]


@pytest.mark.parametrize("exercise", PYTORCH + TRITON)
def test_at_least_two_other_answers_pass_each_on_a_seed_of_its_own(exercise):
    answers = other_answers(exercise)
    assert len(set(answers)) >= 2
    for seed, answer in enumerate(answers):
        verdict = judge(exercise.seeded(seed), answer)
        assert verdict.status == "passed", f"answer {seed}: {verdict.message}"
        assert "GPU" not in verdict.message
