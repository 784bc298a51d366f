"""The choice among frames, and of their steps."""

from types import SimpleNamespace

import numpy as np
import pytest
from tqdm import tqdm

from numpyro_gvi.checking import contest
from numpyro_gvi.checking.sampler import Move

ENERGY = SimpleNamespace(lanes=32, price=100, layout=SimpleNamespace(size=10))


class Scripted:
    """A sampler whose frame lists its step after each adaptation."""

    def __init__(self, energy, frame, random):
        self.energy, self.frame, self.calls, self._steps = energy, frame, 0, list(frame.steps)
        frame.was_tried = True

    def tune(self, count):
        return ()

    def learn(self):
        self.step, self.has_adapted = self._steps.pop(0), not self._steps


@pytest.mark.parametrize(
    ("prices", "steps", "winner", "tried"),
    [
        pytest.param([1, 1], [[1.5], [1.6]], 0, 1, id="long steps end the search"),
        pytest.param([1, 1], [[0.5, 0.3], [0.4]], 0, 2, id="a slight fall keeps the lead"),
        pytest.param([1, 1], [[0.5, 0.1, 0.1], [0.4, 0.3]], 1, 2, id="a loser returns"),
        pytest.param([1, 5e4], [[0.3, 0.3], [1.5]], 0, 1, id="a dear frame is not tried"),
        pytest.param([1, 5e4], [[0.3, 0.05], [1.5]], 1, 2, id="until the cheap one is slow"),
    ],
)
def test_the_cheapest_draws_win(monkeypatch, prices, steps, winner, tried):
    monkeypatch.setattr(contest, "Sampler", Scripted)
    frames = [SimpleNamespace(price=p, steps=s, was_tried=False) for p, s in zip(prices, steps, strict=True)]
    leader = contest.Contest(ENERGY, frames, None).adapted(np.inf, tqdm(disable=True))
    assert leader.frame is frames[winner] and leader.has_adapted
    assert sum(frame.was_tried for frame in frames) == tried


@pytest.mark.parametrize(("rise", "count", "is_rough"), [(30, 3, True), (30, 1, False), (5, 20, False)])
def test_moves_that_a_steep_rise_turns_back_are_rough_though_none_diverges(rise, count, is_rough):
    rates = np.where(np.arange(200) < count, np.exp(-rise), 0.9)
    assert Move(rates, np.zeros(200, bool), np.ones(200), np.ones(200)).are_rough(0.005) == is_rough
