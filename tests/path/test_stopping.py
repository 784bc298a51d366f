"""The stopping rule, on iterates whose law is known."""

import numpy as np
import pytest
from scipy.signal import lfilter

from numpyro_gvi.fitting.chunks import BLOCK
from numpyro_gvi.fitting.course import Course, Round
from numpyro_gvi.fitting.stationarity import assess_window, has_no_width, is_falling
from numpyro_gvi.problem.monitor import Reading


def readings(mean):
    return Reading(mean, np.ones_like(mean), np.zeros((len(mean), 0)))


def test_noise_is_seldom_a_fall_and_a_trend_always_is():
    noise = np.random.default_rng(0).standard_t(3, (200, 512))
    assert np.mean([is_falling(row) for row in noise]) < 0.03
    assert all(is_falling(row - np.linspace(0, 2, 512)) for row in noise)
    assert is_falling(1e6 * 0.9 ** np.arange(512)) and not is_falling(np.ones(512))


def test_the_error_of_an_autoregression_is_not_understated():
    series = lfilter([0.6], [1, -0.8], np.random.default_rng(0).normal(size=(400, 200)), axis=0)
    judged = assess_window(readings(0.1 * series), np.zeros(512))
    # Its sd is 0.1 and its autocorrelation time 9. The unit is two sds of the guide.
    assert judged.stationary and judged.scatter == pytest.approx(0.05, rel=0.15)
    assert 1 < np.mean(judged.errors[:200]) / (0.05 * np.sqrt(9 / 400)) < 1.25


def test_a_slow_drift_is_not_stationary():
    assert not assess_window(readings(np.linspace(0, 0.01, 32)[:, None]), np.zeros(512)).stationary


def test_a_width_below_the_floats_resolution():
    def at(sd):
        return has_no_width(Reading(np.float32([[1e4]]), np.float32([[sd]]), None))

    assert at(1e-4) and not at(1e-1)


@pytest.mark.parametrize("bias", [0.0, 0.3])
def test_a_course_lowers_the_rate_until_its_bias_is_gone(bias):
    """The iterates scatter as the rate's root, around a point that is off in proportion to the rate."""
    course, random = Course(5.0, 0), np.random.default_rng(0)
    while not course.converged:
        first, steps = course.taken, course.next_round
        iterates = 3 + bias * course.rate + 0.05 * np.sqrt(course.rate) * random.normal(size=(steps, 1))
        course.losses = np.append(course.losses, random.normal(size=steps))
        done = Round(first, steps, [iterates.sum(0)], readings(iterates[::BLOCK]))
        course.record(done, last=False, shortest=0)
        assert course.taken < 20_000
    assert abs(course.average()[0][0] - 3) < 0.04 and (course.rate < 0.1) == bool(bias)


def test_a_long_fall_that_has_ended_does_not_keep_the_rate_high():
    """The iterates drift for ever, as a network's do, and the objective is level from step 8,000."""
    course, random = Course(5.0, 0), np.random.default_rng(0)
    while course.rate > 1 and course.taken < 50_000:
        first, steps = course.taken, course.next_round
        at = first + np.arange(steps)
        course.losses = np.append(course.losses, random.normal(np.maximum(8000 - at, 0) / 10))
        course.record(
            Round(first, steps, [at.sum()], readings(at[::BLOCK, None] / 1e3)), last=False, shortest=0
        )
    assert 8000 < course.taken < 20_000
