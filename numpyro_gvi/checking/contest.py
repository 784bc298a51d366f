"""Choosing the frame in which chains cost least, and adapting them to it."""

from collections.abc import Iterable, Iterator

import numpy as np
from tqdm import tqdm

from numpyro_gvi.checking.framing import Frame
from numpyro_gvi.checking.sampler import Sampler
from numpyro_gvi.energy.energy import Energy

# The moves between two adaptations. The first of them that leaves little to learn is the last.
_FIRST_WINDOW, _WINDOWS = 12, (16, 24, 24, 32, 32, 48, 64, 96)
# No other frame is tried while steps are this long. One that is untried may be hoped to allow them.
_LONG_STEP = 0.8
# Steps shrink in any frame as its chains spread, so one that lost returns only at this share of the price.
_COMEBACK = 0.25
# A call costs about as much as so many rows and coordinates, beside those that it holds.
_CALL = 20_000


def price_of_a_call(energy: Energy, frame: Frame) -> float:
    return _CALL + energy.lanes * (energy.price + 4 * energy.layout.size + frame.price)


def _price_of_a_draw(sampler: Sampler) -> float:
    """Short steps also need long paths."""
    return price_of_a_call(sampler.energy, sampler.frame) / sampler.step**2


class Contest:
    """Chains may reach a place that their frame does not suit. Another then takes over, if it is cheaper."""

    def __init__(self, energy: Energy, frames: Iterable[Frame], random: np.random.Generator) -> None:
        self._energy, self._unseen, self._random = energy, iter(frames), random
        self._too_dear: list[Frame] = []
        self._windows: dict[Sampler, Iterator[int]] = {}
        self._leader = self._begun(next(self._unseen))

    @property
    def spent(self) -> float:
        return sum(own.calls * price_of_a_call(own.energy, own.frame) for own in self._windows)

    def _begun(self, frame: Frame) -> Sampler:
        sampler = Sampler(self._energy, frame, self._random)
        sampler.learn(*sampler.tune(_FIRST_WINDOW))
        self._windows[sampler] = iter(_WINDOWS)
        return sampler

    def _challenge(self) -> None:
        cheapest = min(self._windows, key=_price_of_a_draw)
        if _price_of_a_draw(cheapest) < _COMEBACK * _price_of_a_draw(self._leader):
            self._leader = cheapest
        waiting, self._too_dear = self._too_dear, []
        while self._leader.step <= _LONG_STEP and (
            frame := waiting.pop(0) if waiting else next(self._unseen, None)
        ):
            if price_of_a_call(self._energy, frame) / _LONG_STEP**2 < 2 * _price_of_a_draw(self._leader):
                self._leader = min(self._leader, self._begun(frame), key=_price_of_a_draw)
            else:
                self._too_dear.append(frame)
        self._too_dear += waiting

    def adapted(self, budget: float, bar: tqdm) -> Sampler:
        """The leader, once it has little to learn or the ``budget`` is spent."""
        self._challenge()
        while not self._leader.has_adapted and self.spent < budget:
            if (count := next(self._windows[self._leader], None)) is None:
                break
            self._leader.learn(*self._leader.tune(count))
            bar.update(count)
            self._challenge()
        return self._leader
