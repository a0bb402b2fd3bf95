"""The ranker's training examples: held-out items with hard negatives, and their features."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf

from khgt_tf.common.arrays import Floats, Ints, decode_pairs, encode_pairs, rank_in_group
from khgt_tf.common.batching import map_batches
from khgt_tf.common.randomness import create_generator
from khgt_tf.datasets.item_sets import ItemSets
from khgt_tf.datasets.target import TargetSpec
from khgt_tf.datasets.training_data import HeldOutData, TrainingData
from khgt_tf.features.item_statistics import FORECAST_FEATURE
from khgt_tf.inference.history_store import HistoryStore
from khgt_tf.inference.interfaces import Search
from khgt_tf.ranking.ranker import FeatureRanker
from khgt_tf.retrieval.two_stage import CANDIDATE_COUNT, MAX_EXACT_ITEMS, estimate_scores

MAX_USERS = 10_000
POSITIVE_COUNT = 3
_NEGATIVE_COUNT = 157
_MAX_LIVE_USERS = 4000
_MAX_DISCOVERY_FRACTION = 0.7
_DEMAND_PRIOR_COUNT = 2.0  # The shape of a gamma prior on an item's demand over its forecast.
_PROPOSAL_EXPONENT = 0.8  # Flattens the softmax, so that negatives cover its head and its tail.
_USER_STREAM, _NEGATIVE_STREAM = "calibration users", "calibration negatives"
_LIVE_STREAM = "visits"


class RankerExamples(NamedTuple):
    """U users with C items each: first `POSITIVE_COUNT` positives, then the sampled negatives.

    Attributes:
        user_features: float32 [U, user feature count].
        interaction_features: float32 [U, C, interaction feature count].
        item_features: float32 [U, C, item feature count], standardized.
        pair_features: float32 [U, C, pair feature count]; all 0 for a pair that has none.
        positive_weights: float32 [U, POSITIVE_COUNT]; 0 for padding.
        log_expected_counts: float32 [U, C - POSITIVE_COUNT], for the logQ correction.
        item_indices: int [U, C].
    """

    user_features: Floats
    interaction_features: Floats
    item_features: Floats
    pair_features: Floats
    positive_weights: Floats
    log_expected_counts: Floats
    item_indices: Ints


def sample_examples(
    ranker: FeatureRanker, data: TrainingData, held_out: HeldOutData
) -> list[RankerExamples]:
    """Samples batches of examples, of requests without live events and, if possible, with them.

    Args:
        ranker: Computes the features, and its scores propose the negatives.
        data: Its log defines the ranker's item and behavior indices.
        held_out: Labels that neither the network nor the statistics have seen.
    """
    batches = _sample_batches(ranker, data, held_out, has_live_events=False)
    if live := simulate_live_requests(held_out, data.target_spec, data.seed):
        batches += _sample_batches(ranker, data, live, has_live_events=True)
    if discovery := _select_discovery_labels(held_out, data.target_spec):
        target_spec = dataclasses.replace(data.target_spec, seen="any")
        data = dataclasses.replace(data, target_spec=target_spec)
        batches += _sample_batches(ranker, data, discovery, has_live_events=False)
    return _reveal_demand(batches, ranker, data, held_out) if held_out.is_temporal() else batches


def _reveal_demand(
    batches: list[RankerExamples], ranker: FeatureRanker, data: TrainingData, held_out: HeldOutData
) -> list[RankerExamples]:
    """Replaces the forecast feature with its posterior mean, given all other users' labels.

    After one time cutoff, all users share each item's change in demand, so a few items that took
    off would decide the item features' weights. This leaves those features nothing to explain. The
    ranker learns the weight of true demand, and a request applies that to the forecast.
    """
    statistics, labels = ranker.statistics, held_out.labels
    items = data.log.item_ids.get_indexer(labels.item_ids)[labels.items]
    is_counted = labels.deduplicate_pairs(data.target_spec.is_target(labels)) & (items >= 0)
    counts = np.bincount(items[is_counted], minlength=len(data.log.item_ids))
    column = statistics.get_feature_names().item.index(FORECAST_FEATURE)
    forecasts = np.exp(statistics.item_features[:, column])
    expected_counts = forecasts * counts.sum() / forecasts.sum()
    own_counts = np.arange(POSITIVE_COUNT + _NEGATIVE_COUNT) < POSITIVE_COUNT

    def update_batch(batch: RankerExamples) -> RankerExamples:
        features = statistics.item_features[batch.item_indices]
        other_counts = np.maximum(counts[batch.item_indices] - own_counts, 0)
        features[..., column] += np.log(
            (other_counts + _DEMAND_PRIOR_COUNT)
            / (expected_counts[batch.item_indices] + _DEMAND_PRIOR_COUNT)
        )
        return batch._replace(item_features=ranker.network.standardize_items(features))

    return [*map(update_batch, batches)]


def _select_discovery_labels(held_out: HeldOutData, target_spec: TargetSpec) -> HeldOutData | None:
    """The labels that are new to their user, where known items would dominate the fit.

    A request with `seen="any"` ranks only such items.
    """
    history, labels = held_out.history, held_out.labels
    is_target = target_spec.is_target(labels)
    is_new = is_target & ~history.contains_pairs(history.is_first_interaction, labels)
    if not 0 < is_new.sum() < _MAX_DISCOVERY_FRACTION * is_target.sum():
        return None
    return HeldOutData(history, labels.take(is_new))


def simulate_live_requests(
    held_out: HeldOutData, target_spec: TargetSpec, seed: int
) -> HeldOutData | None:
    """Moves users' held-out events into their histories, up to one random target event each.

    Returns:
        The extended histories, and that target event as the label. None unless the held-out
        events follow the history in time, as live events do.
    """
    history, labels = held_out.history, held_out.labels
    if not held_out.is_temporal():
        return None
    row_indices = np.arange(len(labels))
    previous_rows = np.maximum(row_indices - 1, labels.user_splits[labels.users])
    marks_seen = pd.Series(target_spec.marks_seen(labels))
    was_seen = (marks_seen.groupby(labels.get_pair_keys()).cumsum() - marks_seen).to_numpy() > 0
    has_earlier_event = labels.times > labels.times[previous_rows]
    rows = np.flatnonzero(target_spec.is_target(labels) & has_earlier_event & ~was_seen)
    rows = create_generator(seed, _LIVE_STREAM).permutation(rows)
    rows = rows[~pd.Index(labels.users[rows]).duplicated()][:_MAX_LIVE_USERS]
    if not len(rows):
        return None
    label_rows = np.full(len(labels.user_ids), -1)
    label_rows[labels.users[rows]] = rows
    live = labels.take(row_indices < label_rows[labels.users])
    is_own = history.mask_users(live.user_ids)
    return HeldOutData(
        history.take(is_own).concatenate(live) if is_own.any() else live,
        labels.take(row_indices == label_rows[labels.users]),
    )


def _sample_batches(
    ranker: FeatureRanker, data: TrainingData, held_out: HeldOutData, *, has_live_events: bool
) -> list[RankerExamples]:
    history, item_count = held_out.history, len(data.log.item_ids)
    label_users, label_items = _index_labels(held_out, data)
    random = create_generator(data.seed, _USER_STREAM)
    users = random.permutation(np.unique(label_users))[:MAX_USERS]
    user_ids = history.user_ids[users]

    positives = np.full((len(history.user_ids), POSITIVE_COUNT), -1)
    ranks = rank_in_group(label_users)
    is_kept = ranks < POSITIVE_COUNT
    positives[label_users[is_kept], ranks[is_kept]] = label_items[is_kept]
    is_seen = data.target_spec.marks_seen(history) & history.mask_users(user_ids)
    seen_items = data.log.item_ids.get_indexer(history.item_ids)[history.items[is_seen]]
    non_negatives = ItemSets(
        np.concatenate([label_users, history.users[is_seen]]),
        np.concatenate([label_items, seen_items]),
        num_users=len(history.user_ids),
        num_items=item_count,
    )
    history_store = HistoryStore(history, data.log, user_ids)

    def sample_batch(batch: slice) -> RankerExamples:
        query = history_store.build_query(tf.constant(users[batch], tf.int64))
        if has_live_events:
            query = query._replace(
                request_times=query.events.times[:, 0], has_live_events=query.events.mask[:, 0]
            )
        features = ranker.compute_features(query)
        negatives, log_expected_counts = _sample_negatives(
            _compute_proposal_scores(ranker.build_search(features), query.events.items.numpy()),
            non_negatives,
            users[batch],
            create_generator(data.seed, _NEGATIVE_STREAM, batch.start),
        )
        is_positive = positives[users[batch]] >= 0
        items = np.hstack([np.maximum(positives[users[batch]], 0), negatives])
        weights = is_positive / is_positive.sum(axis=1, keepdims=True)
        return RankerExamples(
            features.user,
            *ranker.gather_dense_features(features, tf.constant(items, tf.int64)),
            weights * query.events.mask.numpy()[:, :1],
            log_expected_counts,
            items,
        )

    return [*map_batches(sample_batch, len(users), item_count, "Sampling ranker examples")]


def _index_labels(held_out: HeldOutData, data: TrainingData) -> tuple[Ints, Ints]:
    """The distinct target pairs of known users and trained items, by user and then by time."""
    labels = held_out.labels
    users = held_out.history.user_ids.get_indexer(labels.user_ids)[labels.users]
    items = data.log.item_ids.get_indexer(labels.item_ids)[labels.items]
    is_usable = data.target_spec.is_target(labels) & (users >= 0) & (items >= 0)
    return decode_pairs(pd.unique(encode_pairs(users, items)[is_usable]))


def _compute_proposal_scores(search: Search, own_items: Ints) -> Floats:
    """[B, item count]: the ranker's scores for the candidates, and estimates for the long tail.

    As in a request, the candidates include `own_items` [B, E], whose estimates are far too low.
    """
    estimates = estimate_scores(search)
    item_count = estimates.shape[1]
    count = item_count if item_count <= MAX_EXACT_ITEMS else CANDIDATE_COUNT
    scores: Floats = estimates.numpy()
    items = np.hstack([np.argpartition(scores, -count, axis=1)[:, -count:], own_items])
    np.put_along_axis(scores, items, search.score_candidates(tf.constant(items)).numpy(), 1)
    return scores


def _sample_negatives(
    scores: Floats, non_negatives: ItemSets, users: Ints, random: np.random.Generator
) -> tuple[Ints, Floats]:
    """Systematic sampling from a softmax of scores [B, items]: items and log expected counts."""
    rows = np.repeat(np.arange(len(users)), non_negatives.sizes[users])
    scores[rows, non_negatives.get_members(users[rows], rank_in_group(rows))] = -1e9
    weights = np.exp((scores - scores.max(axis=1, keepdims=True)) * _PROPOSAL_EXPONENT)
    cumulative = np.cumsum(weights, axis=1)
    totals = cumulative[:, -1:]
    quantiles = (np.arange(_NEGATIVE_COUNT) + random.random((len(users), 1))) / _NEGATIVE_COUNT
    points = (quantiles * totals).astype(np.float32)
    items = np.stack([np.searchsorted(*row) for row in zip(cumulative, points, strict=True)])
    expected_counts = np.take_along_axis(weights, items, 1) * _NEGATIVE_COUNT / totals
    return items, np.log(expected_counts + 1e-12)
