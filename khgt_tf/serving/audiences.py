"""Ranking users for an item, by scores that compare across users.

A model's scores only order one user's items, so they enter as the item's rank among that user's
items. The rank gives the item a share of the user's purchases, which adds to the user's own orders
of the item. Users who order often then count more.

The constants were chosen on the validation period of benchmarks/pages.py.
"""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from khgt_tf.common.arrays import Bools, Floats, Ints, split_into_blocks
from khgt_tf.common.batching import map_batches
from khgt_tf.datasets.ids import is_anonymous
from khgt_tf.export.purchases import PurchaseCounts
from khgt_tf.export.variables import report_damage
from khgt_tf.serving.requests import encode_ids
from khgt_tf.serving.saved_model import LoadedVersion

_RANK_OFFSET_FRACTION = 0.03  # Of the catalogue. A share falls as 1 / (rank + offset).
_MAX_RANK_OFFSET = 100
_SHARE_WEIGHT = 0.5
_ORDER_COUNT_EXPONENT = 0.4
_PRIOR_COUNT = 0.1  # The model still orders the users who have bought nothing.
_MAX_REFERENCE_ITEMS = 256
_ITEMS_PER_PASS = 128
_MIN_USERS_PER_ROUND = 256


class AudienceRanker:
    """Finds the users of a version with the highest scores for some items."""

    def __init__(self, graph: LoadedVersion) -> None:
        self._graph = graph
        with report_damage(graph.version):
            purchases = self._purchases = PurchaseCounts.read(graph.version)
        self._line_counts = np.bincount(
            purchases.users, purchases.pair_counts, len(purchases.order_counts)
        )
        self._activity = (purchases.order_counts + _PRIOR_COUNT) ** _ORDER_COUNT_EXPONENT
        self._is_reachable = ~is_anonymous(graph.stored_user_ids)
        # Ranks are estimated from a sample of items, which is densest among the bestsellers.
        by_buyer_count = np.argsort(-np.diff(purchases.item_splits), kind="stable")
        item_count = len(by_buyer_count)
        bounds = np.unique(
            np.geomspace(1, item_count + 1, _MAX_REFERENCE_ITEMS).round().astype(int)
        )
        self._reference_items = by_buyer_count[bounds[:-1] - 1]
        self._reference_weights = np.diff(bounds).astype(np.float32)
        self._rank_offset = np.clip(_RANK_OFFSET_FRACTION * item_count, 1, _MAX_RANK_OFFSET)
        self._share_sum = np.log1p(item_count / self._rank_offset)

    def find_top_users(self, items: Ints, k: int, seen: str) -> Iterator[tuple[Ints, Floats]]:
        """Yields up to `k` user indices and their scores, best first, for each of `items`.

        Args:
            items: int [N], item indices.
            k: The list length.
            seen: A seen rule, or "only" for past buyers. Guests are always left out.
        """
        for block in split_into_blocks(len(items), _ITEMS_PER_PASS):
            for scores in self._score_best_users(items[block], k, seen):
                users = np.flatnonzero(scores)
                users = users[np.argsort(-scores[users], kind="stable")[:k]]
                yield users, scores[users]

    def _score_best_users(self, items: Ints, k: int, seen: str) -> Floats:
        """Returns float32 [N, user count]; 0 for a user who cannot be among an item's best `k`.

        A rank of 0 bounds a user's score, so the model need not run for most users.
        """
        bounds = np.stack(
            [
                self._compute_scores(item, slice(None), 0)
                * (self._is_reachable & self._mask_eligible(item, seen))
                for item in items
            ]
        )
        scores, position = np.zeros_like(bounds), min(k, bounds.shape[1])
        pending = np.argsort(-bounds.max(axis=0), kind="stable")
        user_count = max(k, _MIN_USERS_PER_ROUND)
        while True:
            thresholds = np.partition(scores, -position)[:, -position, None]
            pending_bounds = bounds[:, pending]
            can_enter = (pending_bounds >= thresholds) & (pending_bounds > 0)
            pending = pending[can_enter.any(axis=0)]
            if not len(pending):
                return scores
            users, pending = np.split(pending, [user_count])
            for row, ranks in enumerate(self._estimate_ranks(users, items).T):
                is_eligible = bounds[row, users] > 0
                scores[row, users] = self._compute_scores(items[row], users, ranks) * is_eligible
            user_count *= 2

    def _compute_scores(self, item: int, users: Ints | slice, ranks: Floats | float) -> Floats:
        """Returns float32, the scores of `users`, who have the item at `ranks`."""
        shares = 1 / (np.asarray(ranks, float) + self._rank_offset) / self._share_sum
        expected_counts = _SHARE_WEIGHT * shares * (self._line_counts[users] + _PRIOR_COUNT)
        counts = self._purchases.get_user_counts(item)[users] + expected_counts
        scores: Floats = (counts * self._activity[users]).astype(np.float32)
        return scores

    def _mask_eligible(self, item: int, seen: str) -> Bools:
        """Returns bool [user count]."""
        if seen == "only":
            return self._graph.mask_users_who_saw(item, "target")
        return ~self._graph.mask_users_who_saw(item, seen)

    def _estimate_ranks(self, user_indices: Ints, items: Ints) -> Floats:
        """Returns float32 [U, N], each item's rank among each user's items."""
        user_ids = self._graph.stored_user_ids[user_indices]
        columns = np.append(items, self._reference_items)
        item_ids = encode_ids(self._graph.stored_item_ids[columns])[None]

        def rank_batch(batch: slice) -> Floats:
            users = encode_ids(user_ids[batch])
            request = {"user_id": users, "item_ids": tf.tile(item_ids, [len(users), 1])}
            scores = self._graph.call_signature("score", [request])["scores"]
            signs = np.sign(scores[:, None, len(items) :] - scores[:, : len(items), None])
            ranks: Floats = (signs + 1) / 2 @ self._reference_weights  # A tie counts half.
            return ranks

        item_count = len(self._graph.stored_item_ids)
        return np.vstack([*map_batches(rank_batch, len(user_ids), item_count, "Scoring")])
