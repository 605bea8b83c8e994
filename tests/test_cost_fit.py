"""The script that fits the convolutions' cost model."""

import numpy as np

from benchmarks import cost_fit


def test_the_fit_finds_the_prices_that_made_the_times():
    rng, count = np.random.default_rng(0), len(cost_fit.CONSTANTS)
    factors, samples = rng.uniform(0.5, 2, count), []
    for _ in range(2000):
        paid = rng.uniform(0, 1e6, (2, count)) * (rng.random((2, count)) < 0.3)
        rest = rng.uniform(1e5, 1e6, 2)
        ms = (rest + paid @ factors) * 1e-5
        samples.append(cost_fit.Sample("", ms, rest + paid.sum(1), paid))
    fitted = cost_fit.fit(samples)
    np.testing.assert_allclose(fitted, factors, rtol=0.03)
    today = sum(cost_fit.loss(sample, np.ones(count)) for sample in samples)
    assert sum(cost_fit.loss(sample, fitted) for sample in samples) < today


def test_a_case_is_timed_and_costed_in_both_orders():
    sample = next(filter(None, (cost_fit.measure(f"grouped-0-{n}") for n in range(10))))
    assert min(sample.ms) > 0
    assert np.shape(sample.paid) == (2, len(cost_fit.CONSTANTS))
    staging = np.array(sample.paid)[:, cost_fit.CONSTANTS.index("_STAGING")]
    assert staging[0] == 0 < staging[1] < sample.cost[1]
