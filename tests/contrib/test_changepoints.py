import itertools
import pickle

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats

from numpyro_gvi import GVIError
from numpyro_gvi.contrib.changepoints import ChangepointDetector, SegmentPrior, detect_changepoints, recursion

PRIOR = SegmentPrior(0.5, 1.3, mean_count=0.1, noise_count=3)
WIDE_PRIOR = SegmentPrior([0.5, -1, 2], [1.3, 0.7, 2], mean_count=0.1, noise_count=3)


def steps(levels, length, seed=0):
    return np.random.default_rng(seed).normal(np.repeat(levels, length, axis=0))


def log_evidence(rows, prior):
    """Of one segment, from its sufficient statistics and with no recursion."""
    rows = rows.reshape(len(rows), -1)
    n, d = rows.shape
    dof, count = prior.noise_count + d - 1, prior.mean_count
    before = prior.noise_count * np.diag(np.ravel(prior.noise) ** 2)
    centred, shift = rows - rows.mean(0), rows.mean(0) - prior.mean
    after = before + centred.T @ centred + count * n / (count + n) * np.outer(shift, shift)
    return (
        special.multigammaln((dof + n) / 2, d)
        - special.multigammaln(dof / 2, d)
        + (dof * np.linalg.slogdet(before)[1] - (dof + n) * np.linalg.slogdet(after)[1]) / 2
        + d / 2 * (np.log(count / (count + n)) - n * np.log(np.pi))
    )


def every_segmentation(n, hazard, score):
    found = {}
    for size in range(n):
        for cuts in itertools.combinations(range(1, n), size):
            found[cuts] = size * np.log(hazard) + (n - 1 - size) * np.log1p(-hazard)
            found[cuts] += sum(score(*ends) for ends in itertools.pairwise((0, *cuts, n)))
    return found


def assert_matches_enumeration(result, hazard, score):
    table = result.run_length_probabilities()
    for t in range(len(table)):
        scores = every_segmentation(t + 1, hazard, score)
        lengths = [t - max(cuts, default=0) for cuts in scores]
        expected = np.bincount(lengths, special.softmax([*scores.values()]), len(table))
        np.testing.assert_allclose(table[t], expected, rtol=1e-7, atol=1e-14)
    assert tuple(result.changepoints) == max(scores, key=scores.get) != ()
    return special.logsumexp([*scores.values()])


@pytest.mark.parametrize(
    ("prior", "levels"), [(PRIOR, [0, 7, -2]), (WIDE_PRIOR, [[0, 0, 0], [7, 3, 0], [0, -6, 5]])]
)
def test_beta_zero_is_the_sum_over_all_segmentations(prior, levels, precision):
    readings = steps(levels, 3)
    result = detect_changepoints(readings, prior, beta=0, hazard=0.2)
    total = assert_matches_enumeration(result, 0.2, lambda a, b: log_evidence(readings[a:b], prior))
    assert result.log_predictive.sum() == pytest.approx(total, rel=1e-11)
    np.testing.assert_allclose(result.weights, 1)
    assert not result.pruned.any()


@pytest.mark.parametrize(("beta", "run_beta"), [(0.5, 0.5), (0.0, 0.3), (0.7, 0.0)])
def test_the_robust_recursion_against_scipy_densities_and_quadrature(beta, run_beta):
    readings = steps([0, 9], 4)

    def integral(law, power):
        return integrate.quad(lambda x: law.pdf(x) ** (1 + power), -np.inf, np.inf, epsabs=1e-11)[0]

    unit, scores = integral(stats.norm(0, 1.3), run_beta), {}
    for start in range(len(readings)):
        mean, count, dof, scatter, total = 0.5, 0.1, 3.0, 3 * 1.3**2, 0.0
        for stop, y in enumerate(readings[start:], start + 1):
            law = stats.t(dof, mean, np.sqrt(scatter / dof * (1 + 1 / count)))
            if run_beta:
                total += (law.pdf(y) ** run_beta / run_beta - integral(law, run_beta) / (1 + run_beta)) / unit
            else:
                total += law.logpdf(y)
            scores[start, stop] = total
            weight = law.pdf(y) ** beta / integral(law, beta) if beta else 1.0
            scatter += beta / (1 + beta) * scatter / dof + count * weight / (count + weight) * (y - mean) ** 2
            mean, count, dof = (count * mean + weight * y) / (count + weight), count + weight, dof + weight
    result = detect_changepoints(readings, PRIOR, beta=beta, run_length_beta=run_beta, hazard=0.3)
    assert_matches_enumeration(result, 0.3, lambda *ends: scores[ends])


def test_a_tiny_beta_is_close_to_none():
    readings = steps([0, 3], 20)
    tables = [detect_changepoints(readings, PRIOR, beta=b).run_length_probabilities() for b in (0, 1e-9)]
    np.testing.assert_allclose(*tables, atol=1e-6)


def test_a_long_run_finds_the_minimum_of_the_beta_loss():
    # Evenly spread quantiles, in the golden ratio's order, leave next to no sampling error.
    readings = stats.norm.ppf(np.arange(1, 10_001) * (5**0.5 - 1) / 2 % 1, 1, 1.3)
    readings[5::10] = 15

    def loss(point):
        mean, sd = point
        return (
            -2 * np.sqrt(stats.norm.pdf(readings, mean, sd)).mean() + (2 * np.pi * sd**2) ** -0.25 / 1.5**1.5
        )

    best = optimize.minimize(loss, [1, 1], method="Nelder-Mead").x
    found = detect_changepoints(readings, PRIOR, hazard=1e-12).segments()
    assert best[1] > 1.34, "this must tell the β-loss's sd from the clean one"
    np.testing.assert_allclose(found[["mean", "sd"]], [best], atol=0.01)


def test_the_robust_sd_is_right_on_clean_correlated_columns():
    sd = np.array([1.0, 0.5, 3.0])
    covariance = np.outer(sd, sd) * (0.4 * np.eye(3) + 0.6)
    readings = np.random.default_rng(0).multivariate_normal(np.zeros(3), covariance, 10_000)
    found = detect_changepoints(readings, WIDE_PRIOR, hazard=1e-12).segments()
    np.testing.assert_allclose(found.filter(like="sd"), [sd], rtol=0.04)


@pytest.mark.parametrize("size", [12, 1e6, -3e38])
@pytest.mark.parametrize(("prior", "levels"), [(PRIOR, [0, 6]), (WIDE_PRIOR, [[0, 0, 0], [6, -4, 0]])])
def test_outliers_fool_only_the_standard_detector(prior, levels, size):
    readings = steps(levels, 100)
    readings[[40, 150, 151]] += size
    robust, standard = (detect_changepoints(readings, prior, beta=beta) for beta in (0.5, 0))
    assert robust.changepoints.tolist() == [100]
    assert robust.weights[[40, 150, 151]].max() < 0.1 < np.median(robust.weights)
    assert {40, 41, 150, 152} <= set(standard.changepoints)


@pytest.mark.parametrize("jump", [50, 1e3, 1e8])
def test_a_lasting_jump_far_outside_the_prior_is_no_outlier(jump):
    assert detect_changepoints(steps([0, jump], 100), PRIOR).changepoints.tolist() == [100]


@pytest.mark.parametrize("beta", [0, 0.5])
def test_a_change_of_correlation_alone_is_found(beta):
    readings = steps([[0, 0, 0]], 400)
    readings[:, 1] = np.repeat([0.95, -0.95], 200) * readings[:, 0] + 0.31 * readings[:, 1]
    (found,) = detect_changepoints(readings, beta=beta).changepoints
    assert abs(found - 200) <= 5


def test_pruning_keeps_long_runs_and_reports_its_loss():
    readings = steps([0, 4, 0], 80)
    exact, pruned = (detect_changepoints(readings, PRIOR, beta=0, max_runs=runs) for runs in (240, 50))
    assert exact.changepoints.tolist() == pruned.changepoints.tolist()
    assert len(exact.changepoints) == 2
    tables = [result.run_length_probabilities(240) for result in (exact, pruned)]
    assert np.abs(tables[0] - tables[1]).sum(1).max() / 2 < 0.05
    assert pruned.pruned[50] == pytest.approx(tables[0][49, :50].min())
    assert not exact.pruned.any()


def test_units_do_not_matter():
    readings = steps([[0, 0, 0], [4, 0, 2]], 40)
    first, second = (
        detect_changepoints(readings),
        detect_changepoints(readings * [1e-9, -1, 1e9] + [0, 1e4, 0]),
    )
    np.testing.assert_allclose(first.run_length_probabilities(), second.run_length_probabilities(), atol=1e-8)


def test_streaming_in_any_pieces_equals_the_whole_series():
    readings = steps([0, 5, 1], 200)
    whole, detector = detect_changepoints(readings, PRIOR), ChangepointDetector(PRIOR)
    table = whole.run_length_probabilities()
    for reading in readings[:220]:
        now = detector.update(reading)
        np.testing.assert_allclose(now.probabilities, table[now.position, now.lengths], rtol=1e-9)
        assert now.probabilities.sum() == pytest.approx(1)
    assert now.start == 200
    detector = pickle.loads(pickle.dumps(detector))
    assert detector.extend(readings[220:]).position == 599
    np.testing.assert_allclose(detector.result().run_length_probabilities(), table, rtol=1e-9)
    assert detector.result().changepoints.tolist() == whole.changepoints.tolist() == [200, 400]


def test_neither_the_state_nor_the_program_grows():
    detector = ChangepointDetector(PRIOR, keep_history=False)
    detector.extend(steps([0], 300))
    size, programs = len(pickle.dumps(detector)), recursion.advance._cache_size()
    detector.extend(steps([0, 5], 2000))
    detect_changepoints(steps([0], 77), beta=0.1, hazard=0.3)
    assert (len(pickle.dumps(detector)), recursion.advance._cache_size()) == (size, programs)
    with pytest.raises(GVIError, match="keep_history"):
        detector.result()


@pytest.mark.parametrize(("prior", "levels"), [(PRIOR, [0, 6]), (WIDE_PRIOR, [[0, 0, 0], [6, -4, 0]])])
def test_missing_readings_are_skipped_and_keep_their_place(prior, levels):
    readings, gaps = steps(levels, 30), [0, 1, 12, 29, 30, 59]
    readings.reshape(60, -1)[gaps, 0] = np.nan
    present = np.delete(np.arange(60), gaps)
    holed, closed = detect_changepoints(readings, prior), detect_changepoints(readings[present], prior)
    assert holed.changepoints.tolist() == present[closed.changepoints].tolist() == [31]
    np.testing.assert_array_equal(holed.log_predictive[present], closed.log_predictive)
    assert np.isnan(holed.weights[gaps]).all() and np.isnan(holed.log_predictive[gaps]).all()
    table = holed.run_length_probabilities()
    np.testing.assert_array_equal(table[12, 1:], table[11, :-1])
    np.testing.assert_allclose(table.sum(1), np.arange(60) >= 2)


def test_every_way_to_be_missing():
    expected = detect_changepoints([1, np.nan, 2], PRIOR).log_predictive
    masked = np.ma.array([1, 99, 2], mask=[0, 1, 0])
    for readings in ([1, None, 2], [1, pd.NA, 2], pd.Series([1, None, 2], dtype="Int64"), masked):
        np.testing.assert_array_equal(detect_changepoints(readings, PRIOR).log_predictive, expected)
    detector = ChangepointDetector(WIDE_PRIOR)
    now = detector.update(None)
    assert now.start is None and not len(now.lengths) and detector.result().segments().empty


@pytest.mark.parametrize("bad", [np.inf, -np.inf, 1.7e308])
def test_an_infinite_reading_is_refused_and_does_no_harm(bad):
    readings, detector = steps([0, 6], 20), ChangepointDetector(PRIOR)
    detector.extend(readings[:25])
    with pytest.raises(GVIError, match="position 25"):
        detector.update(bad)
    with pytest.raises(GVIError, match="position 27"):
        detector.extend([1, 2, bad])
    detector.extend(readings[25:])
    results = detector.result(), detect_changepoints(readings, PRIOR)
    np.testing.assert_array_equal(*(result.run_length_probabilities() for result in results))


def test_the_default_prior_sees_through_changes_and_outliers():
    readings = 3 * steps([0, 20, 10], 1000)
    readings[::200], readings[7] = 1e9, np.nan
    prior = SegmentPrior.from_readings(readings)
    assert prior.noise == pytest.approx(3, rel=0.1) and prior.mean == pytest.approx(30, abs=1)
    assert prior.mean_count**-0.5 == pytest.approx(11, rel=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: detect_changepoints([1, 2, 4], beta=-1), "beta"),
        (lambda: detect_changepoints([1, 2, 4], hazard=100), "below 1"),
        (lambda: detect_changepoints([1, 2, 4], max_runs=1), "2 or more"),
        (lambda: detect_changepoints([1, 2, 4], (0, 1)), "SegmentPrior"),
        (lambda: detect_changepoints([1, 2, np.inf]), "infinite"),
        (lambda: detect_changepoints([1, 1, 1, 1, 2]), "repeat"),
        (lambda: detect_changepoints([1, np.nan]), "too few"),
        (lambda: detect_changepoints([], PRIOR), "no readings"),
        (lambda: detect_changepoints(["a", "b"]), "real numbers"),
        (lambda: detect_changepoints([[1, 2], [3]]), "array of numbers"),
        (lambda: detect_changepoints(np.ones((3, 9)), WIDE_PRIOR), "first axis"),
        (
            lambda: detect_changepoints(np.zeros(99), SegmentPrior(0, 1, noise_count=1e-9), beta=1e306),
            "overflows",
        ),
        (lambda: jax.jit(detect_changepoints)(np.ones(3)), "outside jit"),
        (lambda: ChangepointDetector(PRIOR).update([1, 2]), "one reading"),
        (lambda: ChangepointDetector(PRIOR).result(), "no readings"),
        (lambda: SegmentPrior(0, 0), "positive"),
        (lambda: SegmentPrior([0, 0], [1, 1, 1]), "one length"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(GVIError, match=message):
        call()


def test_the_plot_shows_the_changes_and_all_the_probability():
    result = detect_changepoints(steps([0, 6, 0], 700), PRIOR)
    top, bottom = result.plot()
    assert [line[0, 0] for line in top.collections[-1].get_segments()] == [699.5, 1399.5]
    np.testing.assert_allclose(bottom.collections[0].get_array().sum(0), 1, atol=0.005)
    top.figure.canvas.draw()
    with pytest.raises(GVIError, match="two axes"):
        result.plot(top)
    plt.close(top.figure)
    assert "2 in 2,100 readings" in repr(result)
    np.testing.assert_allclose(result.run_length_probabilities(5).sum(1), 1)
