"""Sparse user-item features: co-visitation with the history, and the user's own events."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from khgt_tf.common.arrays import Ints, concatenate_ranges, split_into_blocks
from khgt_tf.common.quantization import compress_table
from khgt_tf.common.tensors import expand_ranges, find_positions, find_unique_keys, pad_to_multiple
from khgt_tf.common.variables import create_frozen_variable
from khgt_tf.datasets.events import EventLog
from khgt_tf.features.covisitation import CovisitationMatrix, compute_covisitation
from khgt_tf.ranking.user_features import HOUR, History

# For each column of the co-visitation matrix, the event weighting schemes that it is summed under.
_COVISITATION_SCHEMES = {
    "window": (
        *("uniform", "reciprocal_rank", "last_few", "last"),
        *("last_session", "targets", "near_last_target"),
    ),
    "shared_users": (
        *("uniform", "reciprocal_rank", "last"),
        *("last_session", "targets", "near_last_target"),
    ),
    "next_item": ("reciprocal_rank", "last"),
}
_OWN_EVENT_SCHEMES = ("last", "last_session", "targets", "near_last_target")
_DECAY_HOURS = (1, 6, 24, 7 * 24, 60 * 24)
_TOP_SIMILARITY = 20  # What an item's best neighbor is scaled to on average, on any log.
_PAIR_PADDING = 512  # oneDNN compiles a matrix product for each new shape.
MAX_ENTRY_COUNT = 1 << 25  # Of the co-visitation matrix, which would dominate a large export.
_SIMILARITY_EXPONENT = 4  # Similarities span several orders of magnitude.


class PairFeatures(NamedTuple):
    """The N pairs of a user and an item that have pair features, in a [B, C] score matrix.

    Attributes:
        keys: int64 [N], indices into the flattened matrix; -1 for padding.
        values: float32 [N, pair feature count].
    """

    keys: tf.Tensor
    values: tf.Tensor


class _FlatEvents(NamedTuple):
    """The M events of a batch, without padding. Each tensor is [M]."""

    rows: tf.Tensor
    ranks: tf.Tensor
    items: tf.Tensor
    behaviors: tf.Tensor
    ages: tf.Tensor  # Seconds before the request.
    history_lengths: tf.Tensor
    weights: dict[str, tf.Tensor]

    def stack_weights(self, schemes: Sequence[str]) -> tf.Tensor:
        return tf.stack([self.weights[scheme] for scheme in schemes], 1)


class ExpandedHistory(NamedTuple):
    """The M events of a batch, and the N entries of the co-visitation matrix that they reach.

    Attributes:
        batch_size: int64 scalar.
        events: The events.
        event_ids: int64 [N], each entry's event.
        entries: int64 [N], positions in the matrix.
        keys: int64 [M + N], `row * item count + item` of each event and then of each entry.
    """

    batch_size: tf.Tensor
    events: _FlatEvents
    event_ids: tf.Tensor
    entries: tf.Tensor
    keys: tf.Tensor


class PairFeatureExtractor(tf.Module):  # type: ignore[misc]
    """Computes pair features at a cost that follows the histories, not the catalogue.

    Args:
        log: The events to compute the co-visitation matrix from.
        behavior_names: The behaviors that get features of their own, in order.
        neighbor_count: The number of co-visitation neighbors to keep for each item.

    Attributes:
        feature_names: The columns of `PairFeatures.values`.
        covisitation_feature_count: The first so many columns are log(1 + an item-kNN score).
    """

    covisitation_feature_count = sum(map(len, _COVISITATION_SCHEMES.values()))

    def __init__(self, log: EventLog, behavior_names: Sequence[str], neighbor_count: int) -> None:
        super().__init__()
        matrix = _limit_entries(compute_covisitation(log, neighbor_count), np.bincount(log.items))
        self._item_count, self._neighbor_count = len(log.item_ids), neighbor_count
        self._row_splits = create_frozen_variable(matrix.splits)
        self._neighbors = create_frozen_variable(matrix.items)
        self._similarities = compress_table(matrix.similarities, exponent=_SIMILARITY_EXPONENT)
        top_entries = matrix.splits[:-1][np.diff(matrix.splits) > 0]
        top_sums = matrix.similarities[top_entries].astype(np.float32).sum(axis=0)
        mean_top = top_sums / max(1, len(top_entries))
        self._similarity_scales = create_frozen_variable(_TOP_SIMILARITY / (mean_top + 1e-9))
        one_hot = np.equal.outer(list(log.behavior_names), list(behavior_names))
        self._behavior_one_hot = create_frozen_variable(one_hot.astype(float))
        self.feature_names = (
            *(
                f"covisitation/{column}/{scheme}"
                for column, schemes in _COVISITATION_SCHEMES.items()
                for scheme in schemes
            ),
            *(f"own/count/{name}" for name in behavior_names),
            *(f"own/reciprocal_rank/{name}" for name in behavior_names),
            *(f"own/{scheme}" for scheme in _OWN_EVENT_SCHEMES),
            *(f"own/decayed/{hours}h" for hours in _DECAY_HOURS),
        )

    def expand_history(
        self, history: History, event_weights: Mapping[str, tf.Tensor]
    ) -> ExpandedHistory:
        """Looks up the neighbors of B users' events; `compute_event_weights` gives the weights."""
        events = _flatten_events(history, event_weights)
        event_ids, entries = self._expand_neighbors(events)
        row_keys = events.rows * self._item_count
        neighbors = tf.cast(tf.gather(self._neighbors, entries), tf.int64)
        keys = [
            row_keys + tf.cast(events.items, tf.int64),
            tf.gather(row_keys, event_ids) + neighbors,
        ]
        batch_size = tf.shape(history.mask, tf.int64)[0]
        return ExpandedHistory(batch_size, events, event_ids, entries, tf.concat(keys, 0))

    def compute_features(self, expanded: ExpandedHistory) -> PairFeatures:
        """Computes the features of all pairs that have any, in a [B, item count] matrix."""
        keys, pair_ids = find_unique_keys(expanded.keys, expanded.batch_size * self._item_count)
        keys = pad_to_multiple(keys, _PAIR_PADDING, padding_value=-1)
        return PairFeatures(keys, self._sum_features(expanded, pair_ids, tf.size(keys, tf.int64)))

    def compute_candidate_features(
        self, expanded: ExpandedHistory, item_indices: tf.Tensor
    ) -> tf.Tensor:
        """Returns float32 [B, C, pair feature count] for items int64 [B, C]; all 0 for none."""
        row_keys = tf.range(expanded.batch_size)[:, None] * self._item_count
        candidate_keys = tf.reshape(row_keys + item_indices, [-1])
        cell_count = tf.size(candidate_keys)
        # An item that occurs twice in a row is summed once, at its last position.
        positions = find_positions(
            candidate_keys,
            tf.concat([candidate_keys, expanded.keys], 0),
            expanded.batch_size * self._item_count,
        )
        candidate_ids, own_ids, neighbor_ids = tf.split(
            positions, [cell_count, tf.size(expanded.events.rows), -1]
        )
        kept = tf.where(neighbor_ids >= 0)[:, 0]
        values = self._sum_features(
            expanded._replace(
                event_ids=tf.gather(expanded.event_ids, kept),
                entries=tf.gather(expanded.entries, kept),
            ),
            tf.concat([own_ids, tf.gather(neighbor_ids, kept)], 0),
            tf.cast(cell_count, tf.int64),
        )
        return tf.gather(values, tf.reshape(candidate_ids, tf.shape(item_indices)))

    def compute_affinities(
        self, expanded: ExpandedHistory, weights: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Lists the terms of a weighted sum of all item-kNN scores, without computing each score.

        Args:
            expanded: B users.
            weights: float32 [`covisitation_feature_count`].

        Returns:
            Each entry's key, int64 [N], and its term, float32 [N].
        """
        events, scheme_lists = expanded.events, _COVISITATION_SCHEMES.values()
        column_weights = tf.split(weights, [len(schemes) for schemes in scheme_lists])
        event_weights = [
            tf.linalg.matvec(events.stack_weights(schemes), scheme_weights)
            for schemes, scheme_weights in zip(scheme_lists, column_weights, strict=True)
        ]
        entry_weights = tf.gather(tf.stack(event_weights, 1), expanded.event_ids)
        products = self._gather_similarities(expanded.entries) * entry_weights
        terms = tf.linalg.matvec(products, self._similarity_scales)
        return expanded.keys[tf.size(events.rows) :], terms

    def get_neighbors(self, item_indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Lists the N co-visitation neighbors of items int64 [B].

        Returns:
            int64 [N, 2], a position in `item_indices` and a neighbor; and float32 [N], their mean
            scaled similarity.
        """
        rows, entries = expand_ranges(
            tf.gather(self._row_splits, item_indices), tf.gather(self._row_splits, item_indices + 1)
        )
        neighbors = tf.cast(tf.gather(self._neighbors, entries), tf.int64)
        similarities = self._gather_similarities(entries) * self._similarity_scales
        return tf.stack([rows, neighbors], 1), tf.reduce_mean(similarities, 1)

    def _sum_features(
        self, expanded: ExpandedHistory, pair_ids: tf.Tensor, pair_count: tf.Tensor
    ) -> tf.Tensor:
        """[pair_count, pair feature count], from int32 [M + N] pair ids; an event's may be < 0."""
        events = expanded.events
        own_ids, neighbor_ids = tf.split(pair_ids, [tf.size(events.rows), -1])
        covisitation_sums = self._sum_covisitation(
            events, expanded.event_ids, expanded.entries, neighbor_ids, pair_count
        )
        own_values = self._compute_own_event_values(events)
        own_sums = tf.math.unsorted_segment_sum(own_values, own_ids, pair_count)
        return tf.concat([tf.math.log(1 + covisitation_sums), tf.math.sqrt(own_sums)], 1)

    def _compute_own_event_values(self, events: _FlatEvents) -> tf.Tensor:
        """[M, own feature count]: what each event adds to the pair of its user and item."""
        behaviors = tf.gather(self._behavior_one_hot, events.behaviors)
        columns = [
            behaviors,
            behaviors * events.weights["reciprocal_rank"][:, None],
            events.stack_weights(_OWN_EVENT_SCHEMES),
            tf.exp(-events.ages[:, None] / [hours * HOUR for hours in _DECAY_HOURS]),
        ]
        return tf.concat(columns, 1)

    def _expand_neighbors(self, events: _FlatEvents) -> tuple[tf.Tensor, tf.Tensor]:
        """Pairs events with entries of the co-visitation matrix, as two int64 [N] tensors."""
        # Newer events and shorter histories get more neighbors, which bounds the total per user.
        fractions = tf.minimum(1.0, 3.0 / (1 + events.ranks) + 10.0 / events.history_lengths)
        starts = tf.gather(self._row_splits, events.items)
        limits = starts + tf.cast(fractions * self._neighbor_count + 1, tf.int64)
        return expand_ranges(
            starts, tf.minimum(tf.gather(self._row_splits, events.items + 1), limits)
        )

    def _sum_covisitation(
        self,
        events: _FlatEvents,
        event_ids: tf.Tensor,
        entries: tf.Tensor,
        pair_ids: tf.Tensor,
        pair_count: tf.Tensor,
    ) -> tf.Tensor:
        """Item-kNN scores [pair_count, co-visitation feature count]: similarities times weights."""
        cells = tf.stack([tf.cast(pair_ids, tf.int64), event_ids], 1)
        shape = tf.stack([pair_count, tf.size(events.rows, tf.int64)])
        similarities = tf.unstack(self._gather_similarities(entries), axis=1)
        sums = [
            tf.sparse.sparse_dense_matmul(
                tf.SparseTensor(cells, similarities[column], shape),
                events.stack_weights(schemes) * self._similarity_scales[column],
            )
            for column, schemes in enumerate(_COVISITATION_SCHEMES.values())
        ]
        return tf.concat(sums, 1)

    def _gather_similarities(self, entries: tf.Tensor) -> tf.Tensor:
        return self._similarities.gather(entries)


def _limit_entries(matrix: CovisitationMatrix, event_counts: Ints) -> CovisitationMatrix:
    """Truncates the rows to `MAX_ENTRY_COUNT` entries. Rare items, seldom read, lose most."""
    if len(matrix.items) <= MAX_ENTRY_COUNT:
        return matrix
    lengths, shares = np.diff(matrix.splits), np.sqrt(event_counts)
    low, high = 0.0, float(lengths.max())
    while high - low > 0.01:
        middle = (low + high) / 2
        fits = np.minimum(lengths, middle * shares).sum() <= MAX_ENTRY_COUNT
        low, high = (middle, high) if fits else (low, middle)
    lengths = np.minimum(lengths, (low * shares).astype(np.int64))
    splits = np.append(0, np.cumsum(lengths))
    items = np.empty(splits[-1], matrix.items.dtype)
    similarities = np.empty((splits[-1], matrix.similarities.shape[1]), matrix.similarities.dtype)
    for rows in split_into_blocks(len(lengths)):
        kept = concatenate_ranges(matrix.splits[rows], matrix.splits[rows] + lengths[rows])
        entries = slice(splits[rows.start], splits[rows.stop])
        items[entries], similarities[entries] = matrix.items[kept], matrix.similarities[kept]
    return CovisitationMatrix(splits, items, similarities)


def _flatten_events(history: History, event_weights: Mapping[str, tf.Tensor]) -> _FlatEvents:
    events = history.query.events
    cells = tf.where(events.mask)
    rows = cells[:, 0]
    weights = tf.gather_nd(tf.stack(list(event_weights.values()), -1), cells)
    return _FlatEvents(
        rows=rows,
        ranks=tf.cast(cells[:, 1], tf.float32),
        items=tf.gather_nd(events.items, cells),
        behaviors=tf.gather_nd(events.behaviors, cells),
        ages=tf.gather_nd(history.ages + history.idle_seconds[:, None], cells),
        history_lengths=tf.gather(history.count_events(), rows),
        weights=dict(zip(event_weights, tf.unstack(weights, axis=1), strict=True)),
    )
