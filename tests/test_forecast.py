"""The demand forecast against the rates that generated its log."""

import numpy as np
from hypothesis import given

from khgt_tf.datasets.target import TargetSpec
from khgt_tf.features.item_statistics import FORECAST_FEATURE, compute_item_features
from tests.helpers import LOGS, create_log

TARGET_SPEC = TargetSpec(("buy",), "target")
PERIOD_COUNT, EVENTS_PER_PERIOD = 100, 300


def compute_forecasts(log):
    return np.exp(compute_item_features(log, TARGET_SPEC)[FORECAST_FEATURE])


def forecast_generated_log(rates):
    """Returns the forecasts, the past counts and the true future counts, from [110, items]."""
    shares = rates / rates.sum(axis=1, keepdims=True)
    counts = np.random.default_rng(0).multinomial(EVENTS_PER_PERIOD, shares[:PERIOD_COUNT])
    periods, items = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1])
    rows = enumerate(zip(items, periods, strict=True))
    log = create_log([(user, item, "buy", 1e9 + 3600 * period) for user, (item, period) in rows])
    indices = log.item_ids.astype(int)
    expected = EVENTS_PER_PERIOD * shares[PERIOD_COUNT:].sum(axis=0)
    return compute_forecasts(log), counts.sum(axis=0)[indices], expected[indices]


def test_constant_demand_is_forecast_at_its_rate():
    rates = np.tile(1 / np.arange(1, 41), (PERIOD_COUNT + 10, 1))
    forecasts, _, expected = forecast_generated_log(rates)
    # The last tenth's count alone has a mean error of about 0.13.
    assert np.abs(forecasts / expected - 1).mean() < 0.1


def test_demand_that_follows_releases_is_forecast_from_recent_events():
    ages = np.arange(PERIOD_COUNT + 10)[:, None] - np.arange(-20, PERIOD_COUNT)
    forecasts, counts, expected = forecast_generated_log((ages >= 0) * 0.9 ** np.abs(ages))
    assert np.corrcoef(forecasts, expected)[0, 1] > 0.85
    assert np.corrcoef(counts, expected)[0, 1] < 0


@given(LOGS.filter(lambda log: "buy" in log.behavior_names))
def test_every_item_of_any_log_has_a_positive_forecast(log):
    forecasts = compute_forecasts(log)
    assert forecasts.shape == (len(log.item_ids),)
    assert (np.isfinite(forecasts) & (forecasts > 0)).all()
