import itertools

import pytest

from flashlab.measure.pipeline_model import IDEAS, UNITS, Costs, Task, cycles_per_step, timeline

COSTS = [Costs(512, 512, 768), Costs(256, 256, 768), Costs(512, 512, 256), Costs(100, 300, 1280)]


@pytest.mark.parametrize("costs", COSTS)
def test_each_idea_takes_the_time_that_the_lesson_derives(costs):
    copy, product, softmax = (2 * cycles for cycles in costs)
    assert [cycles_per_step(costs, idea) for idea in IDEAS] == [
        copy + 2 * product + softmax,
        2 * product + softmax,
        product + max(product, softmax),
        max(copy, 2 * product, softmax),
    ]


@pytest.mark.parametrize("idea", IDEAS)
@pytest.mark.parametrize("costs", [*COSTS, Costs(2000, 100, 100)])
def test_no_task_starts_before_its_inputs_its_slot_and_its_unit_are_ready(costs, idea):
    spans = {span.task: span for span in timeline(costs, idea, 6)}
    assert len(spans) == 6 * (8 if idea == IDEAS[-1] else 5)
    for (name, n, g), span in spans.items():
        needs = {
            "K": [Task("S", n - 2, 0), Task("S", n - 2, 1)],
            "V": [Task("O", n - 2, 0), Task("O", n - 2, 1)],
            "S": [Task("K", n)],
            "P": [Task("S", n, g), Task("P", n - 1, g)],
            "O": [Task("V", n), Task("P", n, g), Task("O", n - 1, g)],
        }[name]
        assert all(spans[task].end <= span.start for task in needs if task in spans)
    for unit in UNITS:
        own = sorted(span[2:] for span in spans.values() if span.unit == unit)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(own))


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="idea must be one of"):
        timeline(COSTS[0], "magic", 4)
    with pytest.raises(ValueError, match="must be positive"):
        timeline(Costs(1, 0, 1), IDEAS[0], 4)
