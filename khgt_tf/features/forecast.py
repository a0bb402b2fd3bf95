"""A forecast of each item's demand, fitted over rolling time cutoffs of the log itself.

The ranker is fitted at one cutoff, where few items change much. This forecast has seen many.
"""

import numpy as np

from khgt_tf.common.arrays import Bools, Floats, Ints

# A bin holds an equal share of the events, and the lengths below are in bins.
_BIN_COUNT = 100
_CUTOFFS = range(40, 91, 5)
_HORIZON = 10
_HALF_LIVES = np.array([0.5, 2, 6, 20, np.inf])
_MAX_FITTED_ITEMS = 20_000
_ITERATION_COUNT = 60


def forecast_demand(
    items: Ints, ages: Floats, is_target: Bools, is_first_interaction: Bools
) -> Floats:
    """Estimates each item's target events in the next tenth of a log's length.

    As in a Hawkes process, the rate is a non-negative sum of exponentially decayed counts, so it
    cannot extrapolate beyond them. Its weights maximize a Poisson likelihood.

    Args:
        items: int [event count], with every item index.
        ages: float [event count], the fraction of the events that are newer.
        is_target: bool [event count].
        is_first_interaction: bool [event count].

    Returns:
        float [item count], positive.
    """
    item_count = int(items.max()) + 1
    bins = _BIN_COUNT - 1 - np.minimum(ages * _BIN_COUNT, _BIN_COUNT - 1).astype(np.int8)
    samples, terms = [], []
    for mask in (is_target, is_first_interaction):
        counts = np.zeros((_BIN_COUNT, item_count), np.float32)
        np.add.at(counts, (bins[mask], items[mask]), np.float32(1))
        samples.append(counts[:, :: 1 + item_count // _MAX_FITTED_ITEMS].copy())
        terms.append(_compute_decayed_means(counts))

    past_terms = [
        _stack_terms(*(_compute_decayed_means(sample[:cutoff]) for sample in samples))
        for cutoff in _CUTOFFS
    ]
    labels = [samples[0][cutoff : cutoff + _HORIZON].sum(0) for cutoff in _CUTOFFS]
    weights = _fit_poisson_weights(np.hstack(past_terms), np.hstack(labels))
    forecasts: Floats = np.einsum("t,ti->i", weights, _stack_terms(*terms))
    return forecasts


def _compute_decayed_means(counts: Floats) -> Floats:
    """[half-life count, items], from counts [bins, items] whose last bin is the newest."""
    decays = np.exp2(-np.arange(len(counts))[::-1] / _HALF_LIVES[:, None])
    means: Floats = (decays / decays.sum(1, keepdims=True)).astype(np.float32) @ counts
    return means


def _stack_terms(target_means: Floats, user_means: Floats) -> Floats:
    """The last term is the base rate's: 1 for an item that has had an event."""
    return np.vstack([target_means, user_means, user_means[-1] > 0])


def _fit_poisson_weights(terms: Floats, labels: Floats) -> Floats:
    """Expectation maximization for labels [N] at the rates `weights @ terms`.

    Each term has one pseudo-event, which keeps its weight positive.
    """
    exposures: Floats = terms.sum(1) + 1
    is_used = (labels > 0) & (terms[-1] > 0)
    terms, labels, weights = terms[:, is_used], labels[is_used], 1 / exposures
    for _ in range(_ITERATION_COUNT):
        ratios = labels / np.einsum("t,tn->n", weights, terms)
        weights = (weights * np.einsum("tn,n->t", terms, ratios) + 1) / exposures
    return weights
