import functools

import pytest

from flashlab.measure import parallel_model as model
from flashlab.viz import many_gpus as figures

LAYER, CLUSTER = model.Layer(), model.h100_cluster()
IN_ORDER, ZIGZAG, BOTH = figures.speed_ups(LAYER, CLUSTER, 1, 1)
gains = functools.partial(figures.speed_ups, LAYER, CLUSTER)


def test_the_steps_follow_the_number_of_gpus():
    widget, drawn = figures.ring_widget(), []
    still = figures.ring(0, 2)
    still.png = lambda: b""
    widget.draw = lambda step, gpus: drawn.append((step, gpus)) or still
    step, gpus = widget.controls.values()
    for count in (6, 2, 5):
        gpus.value = count
        step.index = len(step.options) - 1
        assert drawn[-1] == (count - 1, count)
    assert all(step < gpus for step, gpus in drawn)


def test_the_owners_are_the_lessons():
    assert figures.owners(3, zigzag=False) == [0, 0, 1, 1, 2, 2]
    assert figures.owners(3, zigzag=True) == [0, 1, 2, 2, 1, 0]


@pytest.mark.parametrize(("step", "busiest"), [(0, "half a"), (1, "a whole"), (3, "a whole")])
def test_the_bars_are_the_area_of_each_gpus_squares(step, busiest):
    picture = figures.balance(step, 4)
    assert f"{busiest} block in order, and half a block by zigzag" in picture.get_suptitle()
    for matrix, bars in zip(picture.axes[:2], picture.axes[2:], strict=True):
        inside = [t for t in matrix.texts if all(0 < x < 8 for x in t.get_position())]
        squares = [text.get_text() for text in inside]
        on_the_diagonal = 0 if step else 1  # two half squares, which have no label
        areas = [(squares.count(str(rank)) + on_the_diagonal) / 4 for rank in range(4)]
        assert [bar.get_height() for bar in bars.patches] == areas


def test_the_titles_give_the_models_numbers():
    cluster = model.Cluster(900e12)
    assert "keeps 1 of its 4" in figures.trade(4).get_suptitle()
    assert "met 3 of the 5" in figures.ring(2, 5).get_suptitle()
    title = figures.crossing(LAYER, cluster).get_suptitle()
    assert "1,000 tokens inside a node, and 9,000 between nodes (model)" in title
    title = figures.timeline(LAYER, cluster, 65536, 8, zigzag=False).get_suptitle()
    assert "8,192 tokens each, the GPUs compute for 53%" in title
    assert "at most 100 times" in figures.scaling(LAYER, cluster, 900_000).get_suptitle()


def test_what_the_lesson_and_its_solutions_say_of_the_model():
    inside, between = (model.break_even(gpus, LAYER, CLUSTER) for gpus in (8, 16))
    assert inside < 1000
    assert round(between, -3) == 7000
    alone, shared = (
        32 * model.forward_pass(2**20, n, LAYER, CLUSTER, zigzag=n > 1).seconds for n in (1, 64)
    )
    assert round(alone / 60) == 7
    assert 6 < shared < 7
    assert gains(2**17, 16)[ZIGZAG] == pytest.approx(16)
    assert gains(2**14, 16)[ZIGZAG] < gains(2**14, 8)[ZIGZAG]
    assert gains(2**16, 8)[ZIGZAG] == pytest.approx(8)
    assert gains(2**16, 8)[IN_ORDER] / 8 == pytest.approx(0.53, abs=0.005)
    assert gains(2**17, 64)[BOTH] > 3 * gains(2**17, 64)[ZIGZAG]
    for length in (2**19, 2**20):
        assert gains(length, 256)[ZIGZAG] == pytest.approx(length / between, rel=0.01)
