"""The default recipe's rankers: the network alone, and the network with the log's statistics."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from khgt_tf.common.arrays import Floats
from khgt_tf.common.tensors import batch_matmul, gather_cells
from khgt_tf.common.variables import create_frozen_variable
from khgt_tf.graph.queries import Query
from khgt_tf.inference.interfaces import Affinities, Ranker, Search
from khgt_tf.inference.item_table import ItemTable
from khgt_tf.ranking.estimates import EstimateWeights, fit_estimate_weights
from khgt_tf.ranking.network import RankerNetwork
from khgt_tf.ranking.pair_features import ExpandedHistory
from khgt_tf.ranking.statistics import NETWORK_FEATURE_NAMES, LogStatistics
from khgt_tf.ranking.svd_features import SVD_FEATURE_NAMES
from khgt_tf.ranking.user_features import compute_event_weights, compute_user_features
from khgt_tf.retrieval.dot_product import (
    build_dot_product_search,
    compute_cosine_vectors,
    score_shared_items,
)
from khgt_tf.retrieval.two_stage import MAX_EXACT_ITEMS, sum_affinities

_COVISITATION_SIMILARITY_WEIGHT = 0.25
_FIT_BATCH_SIZE = 32
_FIT_ITEM_COUNT = 800  # The estimates are fitted to the head of each sampled user's list.
# Of each of `NETWORK_FEATURE_NAMES`, where no fitted ranker weights them.
_QUERY_WEIGHTS = (0.7, 0.3, 0.0)
# From a query and its events' item embeddings, float32 [B, E, dim], to query embeddings.
QueryEncoder = Callable[[Query, tf.Tensor], tf.Tensor]


class TwoTowerEncoder(NamedTuple):
    """A trained network, as a query tower and precomputed item embeddings.

    Attributes:
        encode_queries: Gives float32 [B, len(NETWORK_FEATURE_NAMES), dim + 1].
        weights: The variables that `encode_queries` reads, which an export must hold.
        item_embeddings: float32 [item count, dim + 1]. The last column is popularity.
        fallback_scores: float32 [item count], for a user without events.
    """

    encode_queries: QueryEncoder
    weights: Sequence[tf.Variable]
    item_embeddings: Floats
    fallback_scores: Floats


class _ItemTableRanker(Ranker):
    """Holds all item columns in one table, so that the catalogue takes one matrix product."""

    item_table: ItemTable

    def __init__(
        self,
        encoder: TwoTowerEncoder,
        embeddings: Sequence[Floats] = (),
        features: Sequence[Floats] = (),
    ) -> None:
        super().__init__()
        # The wrapper keeps the function from being saved on its own.
        self._encode_queries = functools.partial(encoder.encode_queries)
        self._encoder_weights = list(encoder.weights)
        self.item_table = ItemTable(
            [encoder.item_embeddings, *embeddings], [*features, encoder.fallback_scores]
        )
        self._dim = encoder.item_embeddings.shape[1] - 1

    def compute_similarities(self, item_indices: tf.Tensor) -> tf.Tensor:
        """See `Ranker`."""
        vectors = compute_cosine_vectors(self.item_table, item_indices[:, None], self._dim)
        return self.item_table.multiply(vectors)

    def prepare_similarity_search(self, item_indices: tf.Tensor) -> Search:
        """See `Ranker`."""
        vectors = compute_cosine_vectors(self.item_table, item_indices, self._dim)
        return build_dot_product_search(self.item_table, vectors)

    def get_embeddings(self, item_indices: tf.Tensor) -> tf.Tensor:
        """See `Ranker`."""
        return self.item_table.gather(item_indices)[..., : self._dim]


class EncoderRanker(_ItemTableRanker):
    """Ranks by the network alone. Early stopping measures it."""

    def score_items(self, query: Query, item_indices: tf.Tensor | None = None) -> tf.Tensor:
        """See `Ranker`."""
        return score_shared_items(self.item_table, self._compute_vectors(query), item_indices)

    def prepare_search(self, query: Query) -> Search:
        """See `Ranker`."""
        return build_dot_product_search(self.item_table, self._compute_vectors(query))

    def _compute_vectors(self, query: Query) -> tf.Tensor:
        is_empty = tf.cast(~query.events.mask[:, :1], tf.float32)
        embeddings = self._encode_queries(query, self.get_embeddings(query.events.items))
        return tf.concat([tf.tensordot(embeddings, _QUERY_WEIGHTS, [1, 0]), is_empty], 1)


class QueryFeatures(NamedTuple):
    """All that `FeatureRanker` computes from B queries alone.

    Attributes:
        query: The queries.
        user: float32 [B, user feature count].
        query_embeddings: float32 [B, len(NETWORK_FEATURE_NAMES), dim + 1].
        svd_profiles: float32 [B, len(SVD_FEATURE_NAMES), T].
        history: What the pair features are computed from.
        vectors: float32 [B, item table width], the linear term but for the period's popularity.
        period_weights: float32 [B, 1], the weight of that popularity.
    """

    query: Query
    user: tf.Tensor
    query_embeddings: tf.Tensor
    svd_profiles: tf.Tensor
    history: ExpandedHistory
    vectors: tf.Tensor
    period_weights: tf.Tensor


class FeatureRanker(_ItemTableRanker):
    """Ranks by a `RankerNetwork` over the encoder's scores and the log's statistics."""

    is_two_stage = True
    scores_are_logits = True

    def __init__(
        self, encoder: TwoTowerEncoder, statistics: LogStatistics, network: RankerNetwork
    ) -> None:
        item_features = network.standardize_items(statistics.item_features)
        representations = network.represent_items(item_features).numpy()
        super().__init__(encoder, [statistics.svd_truncations], [representations])
        self.network = network
        self.statistics = statistics
        self._column_counts = (self._dim + 1, statistics.svd_truncations.shape[1], -1)
        self._item_feature_count = item_features.shape[1]
        self._estimate_coefficients, self._affinity_weights = map(
            create_frozen_variable, self._fit_estimate_weights()
        )

    def score_items(self, query: Query, item_indices: tf.Tensor | None = None) -> tf.Tensor:
        """See `Ranker`."""
        features = self.compute_features(query)
        if item_indices is not None:
            item_indices = tf.tile(item_indices[None], [tf.size(query.user_indices), 1])
        return self._score_features(features, item_indices)

    def score_candidates(self, query: Query, item_indices: tf.Tensor) -> tf.Tensor:
        """See `Ranker`."""
        return self._score_features(self.compute_features(query), item_indices)

    def prepare_search(self, query: Query) -> Search:
        """See `Ranker`."""
        return self.build_search(self.compute_features(query))

    def compute_similarities(self, item_indices: tf.Tensor) -> tf.Tensor:
        """Adds co-visitation to the cosine of the network's embeddings."""
        cells, residuals = self._compute_neighbor_residuals(item_indices)
        cosines = super().compute_similarities(item_indices)
        return tf.tensor_scatter_nd_add(cosines, cells, residuals)

    def prepare_similarity_search(self, item_indices: tf.Tensor) -> Search:
        """See `Ranker`. The similarities are those of `compute_similarities`."""
        search = super().prepare_similarity_search(item_indices)
        item_count, group_size = self.item_table.item_count, item_indices.shape[1]
        row_keys = tf.range(tf.shape(item_indices, tf.int64)[0])[:, None] * item_count
        sources, _, counts = tf.unique_with_counts(tf.reshape(row_keys + item_indices, [-1]))
        cells, residuals = self._compute_neighbor_residuals(sources % item_count)
        keys = tf.gather(sources - sources % item_count, cells[:, 0]) + cells[:, 1]
        terms = residuals * tf.gather(tf.cast(counts, tf.float32), cells[:, 0]) / group_size
        # The residuals are small, so log(1 + residual) estimates them.
        search = search._replace(affinities=Affinities(keys, terms, tf.constant([0.0, 0.0, 1.0])))

        def score_candidates(items: tf.Tensor) -> tf.Tensor:
            sums = sum_affinities(search, item_count)
            return search.compute_linear_scores(items) + gather_cells(sums, items, 0.0)

        return search._replace(score_candidates=score_candidates)

    def compute_features(self, query: Query) -> QueryFeatures:
        """Computes the features of B queries."""
        statistics, events = self.statistics, query.events
        history = statistics.describe_history(query)
        event_weights = compute_event_weights(history)
        event_embeddings, event_truncations, _ = self._gather_item_columns(events.items)
        user_features = compute_user_features(history)
        query_embeddings = self._encode_queries(query, event_embeddings[..., :-1])
        svd_profiles = statistics.svd_profiler.compute_profiles(event_weights, event_truncations)

        has_events = history.mask[:, :1]
        network_weights, svd_weights, period_weights, item_weights = tf.split(
            self.network.compute_linear_weights(user_features) * has_events,
            [len(NETWORK_FEATURE_NAMES), len(SVD_FEATURE_NAMES), 1, -1],
            axis=1,
        )
        vector_columns = [
            batch_matmul(network_weights[:, None], query_embeddings)[:, 0],
            batch_matmul(svd_weights[:, None], svd_profiles)[:, 0],
            item_weights,
            1 - has_events,  # Selects the fallback scores.
        ]
        return QueryFeatures(
            query=query,
            user=user_features,
            query_embeddings=query_embeddings,
            svd_profiles=svd_profiles,
            history=statistics.pair_extractor.expand_history(history, event_weights),
            vectors=tf.concat(vector_columns, 1),
            period_weights=period_weights,
        )

    def build_search(self, features: QueryFeatures) -> Search:
        """Computes `prepare_search` from the queries' features."""
        keys, terms = self.statistics.pair_extractor.compute_affinities(
            features.history, self._affinity_weights
        )
        return Search(
            vectors=features.vectors,
            compute_linear_scores=functools.partial(self._compute_linear_scores, features),
            score_candidates=functools.partial(self._score_features, features),
            affinities=Affinities(keys, terms, self._estimate_coefficients),
            scores_are_logits=self.scores_are_logits,
        )

    def gather_dense_features(
        self, features: QueryFeatures, item_indices: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Materializes the network's inputs for each user's own items, int64 [B, C].

        Returns:
            Interaction features, standardized item features and pair features, float32
            [B, C, any] each.
        """
        statistics = self.statistics
        embeddings, truncations, _ = self._gather_item_columns(item_indices)
        interactions = [
            tf.matmul(embeddings, features.query_embeddings, transpose_b=True),
            tf.matmul(truncations, features.svd_profiles, transpose_b=True),
            statistics.get_period_popularity(features.query, item_indices)[..., None],
        ]
        return (
            tf.concat(interactions, -1),
            self._gather_item_features(item_indices),
            statistics.pair_extractor.compute_candidate_features(features.history, item_indices),
        )

    def _compute_neighbor_residuals(self, item_indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The cells of `get_neighbors`, and what each adds to the cosine, float32 [N]."""
        cells, similarities = self.statistics.pair_extractor.get_neighbors(item_indices)
        return cells, _COVISITATION_SIMILARITY_WEIGHT * tf.math.log1p(similarities)

    def _fit_estimate_weights(self) -> EstimateWeights:
        """Distills the scores of sampled users' neighbor items. It reads no labels."""
        extractor, item_count = self.statistics.pair_extractor, self.item_table.item_count
        knn_count, sample = extractor.covisitation_feature_count, self.statistics.query_sample
        if item_count <= MAX_EXACT_ITEMS:
            return EstimateWeights.create_initial(knn_count)
        batches = []
        for query in sample.iterate_batches(_FIT_BATCH_SIZE):
            features = self.compute_features(query)
            scores, items = tf.math.top_k(
                self._score_features(features, None), _FIT_ITEM_COUNT, index_type=tf.int64
            )
            values = extractor.compute_candidate_features(features.history, items).numpy()
            knn_values, own_values = np.split(values, [knn_count], axis=2)
            # The history's own items are always candidates, so they need no estimate.
            is_kept = knn_values.any(axis=2) & ~own_values.any(axis=2)
            columns = (
                np.expm1(knn_values),
                self._compute_linear_scores(features, items).numpy(),
                scores.numpy(),
            )
            batches.append([column[is_kept] for column in columns])
        return fit_estimate_weights(*map(np.concatenate, zip(*batches, strict=True)))

    def _compute_linear_scores(
        self, features: QueryFeatures, item_indices: tf.Tensor | None
    ) -> tf.Tensor:
        """float32 [B, C], for items int64 [B, C] or for all items."""
        scores = self.item_table.multiply(features.vectors, item_indices)
        popularity = self.statistics.get_period_popularity(features.query, item_indices)
        return scores + features.period_weights * popularity

    def _score_features(self, features: QueryFeatures, item_indices: tf.Tensor | None) -> tf.Tensor:
        """float32 [B, C], for items int64 [B, C] or for all items."""
        extractor = self.statistics.pair_extractor
        linear_scores = self._compute_linear_scores(features, item_indices)
        if item_indices is None:
            pairs = extractor.compute_features(features.history)
            items = tf.maximum(pairs.keys, 0) % self.item_table.item_count
            return self.network.score_sparse_pairs(
                features.user, linear_scores, pairs, self._gather_item_features(items)
            )
        return self.network.score_dense_pairs(
            features.user,
            linear_scores,
            extractor.compute_candidate_features(features.history, item_indices),
            self._gather_item_features(item_indices),
        )

    def _gather_item_features(self, item_indices: tf.Tensor) -> tf.Tensor:
        """The standardized features, with which an item's representation starts."""
        return self.item_table.gather_features(item_indices)[..., : self._item_feature_count]

    def _gather_item_columns(self, item_indices: tf.Tensor) -> list[tf.Tensor]:
        """Network embeddings, SVD truncations and the remaining columns, for items [B, any]."""
        rows = self.item_table.gather(item_indices)
        return list(tf.split(rows, list(self._column_counts), 2))
