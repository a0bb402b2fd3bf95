"""Statistics of each item alone: its popularity, its trend and its conversion rate."""

import numpy as np

from khgt_tf.common.arrays import Bools, Floats, compute_newer_fraction, encode_pairs
from khgt_tf.datasets.events import EventLog
from khgt_tf.datasets.target import TargetSpec
from khgt_tf.features.forecast import forecast_demand

FORECAST_FEATURE = "log_forecast"
_PERIOD_COUNT = 96
# Ages and half-lives are fractions of the log's events, so that no time unit is assumed.
_HALF_LIVES = (0.01, 0.05, 0.25)
_TRENDING_HALF_LIFE = 0.1


def compute_popularity_scores(log: EventLog, target_spec: TargetSpec) -> Floats:
    """Returns float [item count]: dense ranks by target event count, then by event count."""
    target_counts = np.bincount(log.items[target_spec.is_target(log)], minlength=len(log.item_ids))
    keys = encode_pairs(target_counts, np.bincount(log.items))
    return np.unique(keys, return_inverse=True)[1].astype(float)


def compute_trending_scores(log: EventLog, target_spec: TargetSpec) -> Floats:
    """Returns float [item count]: log(1 + decayed count of target events).

    An event's weight halves for every tenth of the target events that is newer.
    """
    rows = np.flatnonzero(target_spec.is_target(log))
    weights = 0.5 ** (compute_newer_fraction(log.times[rows]) / _TRENDING_HALF_LIFE)
    return np.log1p(np.bincount(log.items[rows], weights, minlength=len(log.item_ids)))


def compute_item_features(log: EventLog, target_spec: TargetSpec) -> dict[str, Floats]:
    """Computes the ranker's item features, each float [item count], by name."""
    item_count = len(log.item_ids)

    def count_events(mask: Bools, weights: Floats | None = None) -> Floats:
        kept_weights = None if weights is None else weights[mask]
        return np.bincount(log.items[mask], kept_weights, item_count).astype(float)

    is_target, ages = target_spec.is_target(log), compute_newer_fraction(log.times)
    user_counts = count_events(log.is_first_interaction)
    buyer_counts = count_events(log.deduplicate_pairs(is_target))
    mean_conversion = buyer_counts.sum() / user_counts.sum()
    min_ages, max_ages = np.ones(item_count, np.float32), np.zeros(item_count, np.float32)
    np.minimum.at(min_ages, log.items, ages)
    np.maximum.at(max_ages, log.items, ages)
    features = {
        "log_user_count": np.log(user_counts),
        "log_buyer_count": np.log1p(buyer_counts),
        "log_conversion_rate": np.log((buyer_counts + 5 * mean_conversion) / (user_counts + 5)),
        "log_targets_per_buyer": np.log((count_events(is_target) + 2) / (buyer_counts + 2)),
        "log_events_per_user": np.log((np.bincount(log.items) + 2) / (user_counts + 2)),
        "log_newest_event_age": np.log(min_ages + 0.003),
        "log_oldest_event_age": np.log(max_ages + 0.003),
        FORECAST_FEATURE: np.log(
            forecast_demand(log.items, ages, is_target, log.is_first_interaction)
        ),
    }
    for half_life in _HALF_LIVES:
        weights = np.exp2(-ages / half_life)
        for name, mask in (("user", log.is_first_interaction), ("target", is_target)):
            decayed_counts = count_events(mask, weights)
            features[f"log_decayed_{name}_count/{half_life}"] = np.log(decayed_counts + 0.2)
    return features


def compute_period_popularity(log: EventLog) -> tuple[Floats, Floats]:
    """Computes how much more popular than usual each item is in each period of the log.

    Returns:
        float [P - 1], the times that divide the log into P periods of equally many events, and
        float [P, item count], log ratios of an item's smoothed count to its mean count.
    """
    boundaries = np.quantile(log.times, np.arange(1, _PERIOD_COUNT) / _PERIOD_COUNT)
    item_count = len(log.item_ids)
    if not log.timed:
        return boundaries[:1], np.zeros((2, item_count))
    counts = np.zeros(_PERIOD_COUNT * item_count, np.float32)
    periods = np.searchsorted(boundaries, log.times)
    np.add.at(counts, periods * item_count + log.items, np.float32(1))
    kernel = 0.5 ** np.abs(np.arange(_PERIOD_COUNT)[:, None] - np.arange(_PERIOD_COUNT))
    kernel = (kernel / kernel.sum(axis=1, keepdims=True)).astype(np.float32)
    smoothed = kernel @ counts.reshape(_PERIOD_COUNT, -1)
    return boundaries, np.log((smoothed + 0.1) / (smoothed.mean(axis=0) + 0.1))
