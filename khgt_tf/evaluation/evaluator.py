"""Ranking for the users of held-out events."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from khgt_tf.common.arrays import Bools, Floats, Ints, contains, encode_pairs, rank_in_group
from khgt_tf.common.batching import map_batches, score_pairs
from khgt_tf.common.randomness import create_generator
from khgt_tf.datasets.target import TargetSpec
from khgt_tf.datasets.training_data import HeldOutData
from khgt_tf.evaluation.candidates import get_relevant_pairs, sample_users
from khgt_tf.evaluation.metrics import compute_user_metrics
from khgt_tf.inference.interfaces import Evaluable
from khgt_tf.inference.recommender import Recommender

SAMPLED_LIST_LENGTH = 10
_TIE_STREAM = "ties"
_MIN_TRACED_USERS = 6000  # For fewer, tracing a graph takes longer than it saves.


@dataclasses.dataclass(frozen=True)
class RankingResult:
    """One recommender's lists for an evaluator's U users, who have P relevant pairs.

    Attributes:
        lists: int [U, list length], item indices, best first and padded with -1.
        item_ids: The recommender's catalogue.
        relevant_users: int [P], rows of `lists`.
        relevant_items: int [P], item indices; -1 for an item outside the catalogue.
        sampled_hits: With sampled candidates: bool [S, SAMPLED_LIST_LENGTH] for the S users who
            have candidates, and int [S], each one's number of relevant candidates.
    """

    lists: Ints
    item_ids: pd.Index
    relevant_users: Ints
    relevant_items: Ints
    sampled_hits: tuple[Bools, Ints] | None

    def compute_metrics(self, k: int, pair_mask: Bools | bool = True) -> dict[str, Floats]:
        """Returns each metric at `k`, for each user with a relevant pair in `pair_mask` [P]."""
        pair_mask = np.broadcast_to(pair_mask, self.relevant_users.shape)
        relevant_keys = encode_pairs(self.relevant_users, self.relevant_items)
        relevant_keys = np.sort(relevant_keys[pair_mask & (self.relevant_items >= 0)])
        lists = self.lists[:, :k]
        listed_keys = encode_pairs(np.arange(len(lists))[:, None], lists)
        hits = (lists >= 0) & contains(relevant_keys, listed_keys)
        counts = np.bincount(self.relevant_users[pair_mask], minlength=len(lists))
        return compute_user_metrics(hits[counts > 0], counts[counts > 0], k)

    def compute_ndcg(self) -> Floats:
        """Returns each user's NDCG@10, the metric by which recommenders are compared."""
        return self.compute_metrics(10)["ndcg@10"]

    def compute_sampled_metrics(self, k: int) -> dict[str, Floats]:
        """Returns the paper's sampled HR and NDCG at `k` for each user, if there are candidates."""
        if self.sampled_hits is None:
            return {}
        metrics = compute_user_metrics(*self.sampled_hits, k)
        return {
            f"sampled_hr@{k}": metrics[f"recall@{k}"],
            f"sampled_ndcg@{k}": metrics[f"ndcg@{k}"],
        }

    def count_exposures(self, k: int) -> Ints:
        """Returns int [item count], the number of top-`k` lists that contain each item."""
        return np.bincount(self.lists[:, :k].ravel() + 1, minlength=len(self.item_ids) + 1)[1:]


class Evaluator:
    """Held-out pairs. Every user counts, and an item that a model does not know is a miss.

    Args:
        held_out: The labels, and the history before them.
        target_spec: Selects the relevant events.
        seed: Keys the user sample and the tie-breaking.
        max_users: If given, a sample of so many users is evaluated.
        candidates: For the sampled metrics, rows of user_id and item_id, sorted by user.
            They may cover only some of the users.

    Attributes:
        pairs: The P relevant rows of user_id and item_id.
        is_repeat: bool [P], whether the history has a target event on the pair.
        has_interaction: bool [P], whether it has any event on the pair.
        history_lengths: int [P], the number of events that the pair's user has in it.
    """

    def __init__(
        self,
        held_out: HeldOutData,
        target_spec: TargetSpec,
        *,
        seed: int,
        max_users: int | None = None,
        candidates: pd.DataFrame | None = None,
    ) -> None:
        history = held_out.history
        self.labels = labels = sample_users(held_out.labels, target_spec, max_users, seed)
        self.pairs = get_relevant_pairs(labels, target_spec)
        self.user_ids = pd.Index(self.pairs["user_id"].unique())
        self.candidates = candidates
        self._seed = seed
        is_evaluated = history.mask_users(self.user_ids)
        is_target = is_evaluated & target_spec.is_target(history)
        self.is_repeat = history.contains_pairs(is_target, labels)[self.pairs.index]
        self.has_interaction = history.contains_pairs(is_evaluated, labels)[self.pairs.index]
        self.history_lengths = look_up_counts(
            np.diff(history.user_splits), history.user_ids, self.pairs["user_id"]
        )

    def rank_test_users(self, recommender: Evaluable, list_length: int) -> RankingResult:
        """Requests each user's list, with ties broken at random."""
        users = recommender.user_ids.get_indexer(self.user_ids)

        def rank(user_indices: tf.Tensor, seed: Any) -> tf.Tensor:
            return recommender.rank_for_evaluation(user_indices, list_length, seed).item_indices

        if isinstance(recommender, Recommender) and len(users) >= _MIN_TRACED_USERS:
            signature = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([], tf.int64)]
            rank = tf.function(rank, signature, autograph=False)

        def rank_batch(batch: slice) -> Ints:
            seed = int(create_generator(self._seed, _TIE_STREAM, batch.start).integers(1 << 31))
            items = rank(tf.constant(users[batch]), seed).numpy()
            return np.pad(items, [(0, 0), (0, list_length - items.shape[1])], constant_values=-1)

        batches = map_batches(rank_batch, len(users), len(recommender.item_ids), "Ranking")
        return RankingResult(
            np.vstack([*batches]),
            recommender.item_ids,
            self.user_ids.get_indexer(pd.Index(self.pairs["user_id"])),
            recommender.item_ids.get_indexer(pd.Index(self.pairs["item_id"])),
            None
            if self.candidates is None
            else self._rank_candidates(recommender, self.candidates),
        )

    def _rank_candidates(
        self, recommender: Evaluable, candidates: pd.DataFrame
    ) -> tuple[Bools, Ints]:
        rows = self.user_ids.get_indexer(pd.Index(candidates["user_id"]))
        users = recommender.user_ids.get_indexer(self.user_ids)

        def score_batch(batch_rows: Ints, items: Ints) -> Floats:
            user_indices = tf.constant(users[batch_rows])
            return np.asarray(recommender.score_for_evaluation(user_indices, tf.constant(items)))

        items = recommender.item_ids.get_indexer(pd.Index(candidates["item_id"]))
        scores = score_pairs(score_batch, rows, items, len(recommender.item_ids))
        tie_break_keys = create_generator(self._seed, _TIE_STREAM).random(len(rows))
        order = np.lexsort((tie_break_keys, -scores, rows))
        rows, ranks = rows[order], rank_in_group(rows[order])
        matches = candidates.merge(self.pairs, how="left", indicator=True)
        is_relevant = (matches["_merge"] == "both").to_numpy()[order]
        is_hit = is_relevant & (ranks < SAMPLED_LIST_LENGTH)
        hits = np.zeros((len(self.user_ids), SAMPLED_LIST_LENGTH), bool)
        hits[rows[is_hit], ranks[is_hit]] = True
        relevant_counts = np.bincount(rows[is_relevant], minlength=len(hits))
        return hits[relevant_counts > 0], relevant_counts[relevant_counts > 0]


def look_up_counts(counts: Ints, ids: pd.Index, requested_ids: "pd.Series[str]") -> Ints:
    """Returns the entry of `counts` for each requested id, or 0 for one that `ids` lacks."""
    requested_counts: Ints = np.append(counts, 0)[ids.get_indexer(pd.Index(requested_ids))]
    return requested_counts
