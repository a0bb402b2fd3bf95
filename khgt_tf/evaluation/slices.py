"""Metrics by kind of user and of item, by list length, and under ablations."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np

from khgt_tf.common.arrays import Bools, Floats
from khgt_tf.datasets.events import EventLog
from khgt_tf.evaluation.evaluator import (
    SAMPLED_LIST_LENGTH,
    Evaluator,
    RankingResult,
    look_up_counts,
)
from khgt_tf.evaluation.metrics import compute_interval
from khgt_tf.evaluation.protocols import compare_with_best_baseline
from khgt_tf.evaluation.records import AblationMetrics, MetricSlice, MetricValues
from khgt_tf.inference.interfaces import Ranker
from khgt_tf.inference.recommender import Recommender
from khgt_tf.retrieval.factory import build_recommender

_ACTIVITY_SLICE_COUNT = 5
_POPULAR_FRACTION = 0.2


def compute_slices(
    evaluator: Evaluator,
    results: Mapping[str, RankingResult],
    log: EventLog,
    baselines: Sequence[str],
) -> dict[str, list[MetricSlice]]:
    """Computes NDCG@10 and HR@10 on non-empty slices.

    Args:
        evaluator: What gave the results.
        results: By method, with "model" among them.
        log: The events in which item popularity is counted.
        baselines: The methods of which each slice's best is compared with the model.
    """
    counts = np.bincount(log.items)
    min_popular_count = np.quantile(counts, 1 - _POPULAR_FRACTION, method="higher")
    pair_counts = look_up_counts(counts, log.item_ids, evaluator.pairs["item_id"])
    slicings = {
        "activity": dict(_iterate_activity_slices(evaluator)),
        "novelty": {
            "New to the user": ~evaluator.has_interaction,
            "Already interacted with": evaluator.has_interaction,
        },
        "item_popularity": {
            f"Popular: {min_popular_count:,} events or more": pair_counts >= min_popular_count,
            "Rare: fewer": pair_counts < min_popular_count,
        },
    }
    return {
        name: [
            _measure_slice(label, mask, results, baselines)
            for label, mask in masks.items()
            if mask.any()
        ]
        for name, masks in slicings.items()
    }


def compute_metrics_by_length(result: RankingResult) -> MetricValues:
    """Computes HR and NDCG at each k from 1 to 10, as in the KHGT paper's Table 3."""
    return {
        name: float(values.mean())
        for k in range(1, SAMPLED_LIST_LENGTH + 1)
        for name, values in (result.compute_metrics(k) | result.compute_sampled_metrics(k)).items()
        if "hr@" in name or "ndcg@" in name
    }


def measure_ablations(
    evaluator: Evaluator, recommender: Recommender, ablations: Iterable[tuple[str, Ranker]]
) -> AblationMetrics:
    """Measures how far NDCG@10 falls under each named variant of the recommender's ranker."""

    def measure(ranker: Ranker) -> Floats:
        variant = build_recommender(ranker, recommender.context)
        return evaluator.rank_test_users(variant, 10).compute_ndcg()

    full = measure(recommender.ranker)
    metrics = AblationMetrics(users=len(full), lost_without={})
    for name, ranker in ablations:
        decreases = full - measure(ranker)
        metrics["lost_without"][name] = {
            "ndcg@10": float(decreases.mean()),
            "interval_95": compute_interval(decreases, minimum=-1.0),
        }
        del ranker  # Frees its tables before the next is built.
    return cast(AblationMetrics, {**metrics, "ndcg@10": float(full.mean())})


def _iterate_activity_slices(evaluator: Evaluator) -> Iterator[tuple[str, Bools]]:
    """As in the KHGT paper, each slice's users have about as many events in total."""
    lengths = evaluator.history_lengths
    user_lengths = np.sort(lengths[~evaluator.pairs["user_id"].duplicated()])
    fractions = np.arange(1, _ACTIVITY_SLICE_COUNT + 1) / _ACTIVITY_SLICE_COUNT
    boundaries = np.searchsorted(np.cumsum(user_lengths), fractions * user_lengths.sum())
    maxima = np.unique(user_lengths[boundaries])
    slice_indices = np.searchsorted(maxima, lengths)
    for index, maximum in enumerate(maxima):
        pair_mask = slice_indices == index
        yield f"{lengths[pair_mask].min():,} to {maximum:,} events", pair_mask


def _measure_slice(
    label: str, pair_mask: Bools, results: Mapping[str, RankingResult], baselines: Sequence[str]
) -> MetricSlice:
    methods, ndcgs = {}, {}
    for method, result in results.items():
        metrics = result.compute_metrics(10, pair_mask)
        ndcgs[method] = metrics["ndcg@10"]
        methods[method] = {
            **{name: float(metrics[name].mean()) for name in ("ndcg@10", "hr@10")},
            "interval_95": compute_interval(metrics["ndcg@10"]),
        }
    counts = MetricSlice(
        label=label,
        pairs=int(pair_mask.sum()),
        users=len(ndcgs["model"]),
        best_baseline=compare_with_best_baseline(ndcgs, baselines),
    )
    return cast(MetricSlice, {**counts, **methods})
