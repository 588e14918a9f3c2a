"""Checks are tight. This tries a seeded sample; `python -m tools.mutants` tries every mutant."""

import random

import pytest

from flashlab.course.catalogue import exercises
from tools.mutants import equivalent, mutants, survives

EVERY = [
    pytest.param(e, id=e.name, marks=[pytest.mark.triton] * e.triton) for e in exercises().values()
]


@pytest.mark.slow
@pytest.mark.parametrize("exercise", EVERY)
def test_a_mutant_fails_unless_it_is_listed_as_equivalent(exercise):
    every, listed = mutants(exercise), equivalent(exercise)
    assert set(listed) <= {mutant.change for mutant in every}
    others = [mutant for mutant in every if mutant.change not in listed]
    sample = random.Random(0).sample(others, min(len(others), 8 if exercise.triton else 40))
    assert sample
    assert [mutant.change for mutant in sample if survives(exercise, mutant)] == []
