"""The fitted default recipe: its network, the log's statistics, and the ranker over both."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from khgt_tf.common.errors import UserError
from khgt_tf.common.progress import show_elapsed_time
from khgt_tf.config.recipes import Tuned
from khgt_tf.datasets.events import EventLog
from khgt_tf.datasets.training_data import HeldOutData, TrainingData
from khgt_tf.features.item_statistics import compute_trending_scores
from khgt_tf.graph import schema
from khgt_tf.inference.history_store import HistoryStore
from khgt_tf.inference.interfaces import Ranker
from khgt_tf.layers.base import Attention
from khgt_tf.model.tuned.fold_in import fold_in_items
from khgt_tf.model.tuned.task import TunedTask
from khgt_tf.ranking.examples import MAX_USERS, sample_examples
from khgt_tf.ranking.fitting import fit_network
from khgt_tf.ranking.network import RankerNetwork, create_initial_weights, zero_interaction_weights
from khgt_tf.ranking.ranker import EncoderRanker, FeatureRanker, TwoTowerEncoder
from khgt_tf.ranking.state import RankerState
from khgt_tf.ranking.statistics import LogStatistics
from khgt_tf.training.interfaces import Model, Trainer
from khgt_tf.training.sampling import sample_nodes


def fit_tuned(recipe: Tuned, data: TrainingData, train: Trainer) -> "TunedModel":
    """The `FitFunction` of the `tuned` recipe."""
    return TunedModel(recipe, train(lambda: TunedTask(recipe, data)))


class TunedModel(Model):
    """A trained `TunedTask`, which `FeatureRanker` combines with the log's statistics."""

    def __init__(self, recipe: Tuned, task: TunedTask) -> None:
        super().__init__(task.data)
        self._recipe, self._task = recipe, task
        self._svd_embeddings, self._content_features = task.svd_embeddings, task.content_features
        self._statistics: LogStatistics | None = None

    def fit_ranker(self, held_out: Sequence[HeldOutData]) -> RankerState:
        """See `Model`. Without held-out events, the ranker keeps its initial weights."""
        if self._recipe.parts == "network":
            return RankerState()
        return self._fit_ranker(self._create_initial_state(), held_out)

    def refine_ranker(self, state: RankerState, held_out: Sequence[HeldOutData]) -> RankerState:
        """See `Model`. It gains where the first part has few users."""
        labels = held_out[0].labels
        user_count = len(np.unique(labels.users[self.data.target_spec.is_target(labels)]))
        if not state.weights or user_count >= MAX_USERS // 2:
            return state
        # A fitted ranker proposes harder negatives than the initial one did.
        return self._fit_ranker(state, held_out)

    def update_statistics(self, log: EventLog) -> bool:
        """See `Model`. Items that the network was not trained on are folded in."""
        is_known = log.is_behavior(list(self.data.log.behavior_names))
        log = log if is_known.all() else log.take(is_known)
        self._statistics = None
        if not log.item_ids.equals(self.data.log.item_ids):
            self._content_features = self._task.compute_content_features(log)
        # Even a few newer events may be most of a new release's.
        self._svd_embeddings = self._task.compute_svd_embeddings(log)
        self.data = dataclasses.replace(self.data, log=log)
        return True

    def build_ranker(self, history: EventLog, state: RankerState) -> Ranker:
        """See `Model`."""
        return self._build_ranker(state)

    def iterate_ablations(
        self, history: EventLog, state: RankerState, ranker: Ranker
    ) -> Iterator[tuple[str, Ranker]]:
        """See `Model`."""
        yield from super().iterate_ablations(history, state, ranker)
        if self._task.network.item_tower.feature_table is not None:
            name = schema.get_relation_edge_set("item features")
            yield name, self._build_ranker(state, use_features=False)

    def compute_attention(self) -> dict[str, Attention]:
        """See `Model`."""
        network, log = self._task.get_local_network(), self._task.data.log
        users = sample_nodes(log.users)
        query = HistoryStore(log, log, log.user_ids[users]).build_query(users.astype(np.int64))
        graph = self._task.build_query_graph(query, network.item_tower(query.events.items))
        encoder = network.encoder
        return {
            "users' behaviors": encoder.block.compute_attention_weights(encoder.run_block(graph))
        }

    def _create_initial_state(self) -> RankerState:
        behavior_names = tuple(self.data.log.behavior_names)
        statistics = self._get_statistics(behavior_names)
        names = statistics.get_feature_names()
        weights = create_initial_weights(names, statistics.item_features, self.data.seed)
        return RankerState(RankerNetwork(weights).get_weights(), behavior_names, names.flatten())

    def _fit_ranker(self, proposal: RankerState, held_out: Sequence[HeldOutData]) -> RankerState:
        """Fits from the initial weights, on negatives that the `proposal` ranker samples."""
        ranker, state = self._build_feature_ranker(proposal), self._create_initial_state()
        batches = [batch for part in held_out for batch in sample_examples(ranker, self.data, part)]
        network = RankerNetwork(state.weights)
        if batches:
            fit_network(network, batches, self.data.seed)
        return RankerState(network.get_weights(), state.behavior_names, state.feature_names)

    def _build_ranker(self, state: RankerState, *, use_features: bool = True) -> Ranker:
        if state.weights:
            return self._build_feature_ranker(state, use_features=use_features)
        return EncoderRanker(self._build_encoder(use_features=use_features))

    def _build_feature_ranker(
        self, state: RankerState, *, use_features: bool = True
    ) -> FeatureRanker:
        statistics = self._get_statistics(state.behavior_names)
        if state.feature_names not in ((), statistics.get_feature_names().flatten()):
            raise UserError("The stored ranker has other features. Train without --warm_start.")
        encoder, weights = self._build_encoder(use_features=use_features), state.weights
        if not use_features:
            weights = zero_interaction_weights(weights, statistics.get_feature_names(), "content/")
        return FeatureRanker(encoder, statistics, RankerNetwork(weights))

    def _build_encoder(self, *, use_features: bool) -> TwoTowerEncoder:
        encoder, log = self._task.build_encoder(use_features=use_features), self.data.log
        trained_log = self._task.data.log
        if log is trained_log:
            return encoder
        if not log.item_ids.equals(trained_log.item_ids):
            embeddings = fold_in_items(
                encoder.item_embeddings, trained_log.item_ids, log, self._svd_embeddings
            )
            encoder = encoder._replace(item_embeddings=embeddings)
        return encoder._replace(fallback_scores=compute_trending_scores(log, self.data.target_spec))

    def _get_statistics(self, behavior_names: Sequence[str]) -> LogStatistics:
        if self._statistics is None:
            with show_elapsed_time("Computing statistics"):
                self._statistics = LogStatistics(
                    self.data.log,
                    self.data.target_spec,
                    svd_embeddings=self._svd_embeddings,
                    content_features=self._content_features,
                    seed=self.data.seed,
                    behavior_names=behavior_names,
                    neighbor_count=self._recipe.neighbours,
                )
        return self._statistics
