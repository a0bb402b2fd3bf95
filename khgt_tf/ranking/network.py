"""The ranker's formula and its weights. Fitting and serving both call `RankerNetwork`."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from khgt_tf.common.arrays import Floats
from khgt_tf.common.randomness import create_generator
from khgt_tf.common.variables import create_frozen_variable
from khgt_tf.features.item_statistics import FORECAST_FEATURE
from khgt_tf.ranking.pair_features import PairFeatures

_INITIALIZER_STREAM = "blend"
_HIDDEN_SIZE = 32
_ITEM_HIDDEN_SIZE = 8
_GATING_SCALE = 0.3
_MAX_USER_DEVIATIONS = 4.0
_HIDDEN_KERNELS = ("pair_kernel", "user_kernel", "item_kernel", "score_kernel")
_KERNELS = ("gating_kernel", "item_hidden_kernel", *_HIDDEN_KERNELS, "output_kernel")
_TRAINABLE = ("linear_weights", "pair_weights", "item_hidden_bias", "hidden_bias", *_KERNELS)
_FROZEN = ("user_normalization", "item_normalization", "prior_mean")
# By the start of a feature's name. These rank sensibly on any log; the rest start at 0.
_INITIAL_WEIGHTS = {
    "network/next": 0.2,
    "network/": 0.1,
    "svd_cosine/": 0.15,
    "svd_target/all_targets": 0.1,
    "content/": 0.1,
    "log_user_count": 0.2,
    FORECAST_FEATURE: 0.15,
    "covisitation/": 0.1,
    "own/": 0.3,
}


class FeatureNames(NamedTuple):
    """The ranker's features, in the order of its weights.

    Attributes:
        user: Features of the history alone.
        interaction: Dense user-item features, such as embedding dot products.
        item: Features of the item alone.
        pair: Sparse user-item features.
    """

    user: tuple[str, ...]
    interaction: tuple[str, ...]
    item: tuple[str, ...]
    pair: tuple[str, ...]

    def flatten(self) -> tuple[str, ...]:
        """Returns all names."""
        return tuple(name for group in self for name in group)


class RankerNetwork(tf.Module):  # type: ignore[misc]
    """A linear model whose weights depend on the user, plus a residual MLP on sparse pairs.

    Args:
        weights: From `create_initial_weights` or `get_weights`.
    """

    def __init__(self, weights: Mapping[str, Floats]) -> None:
        super().__init__()
        self._weights = {name: create_frozen_variable(weights[name]) for name in _FROZEN}
        for name in _TRAINABLE:
            self._weights[name] = tf.Variable(weights[name].astype(np.float32))

    def score_dense_pairs(
        self,
        user_features: tf.Tensor,
        linear_scores: tf.Tensor,
        pair_features: tf.Tensor,
        item_features: tf.Tensor,
    ) -> tf.Tensor:
        """Returns the scores of B users with C items each, float32 [B, C].

        Args:
            user_features: float32 [B, user feature count].
            linear_scores: float32 [B, C], each pair's interaction features and item representation,
                summed under `compute_linear_weights`. The caller sums them, so that serving can
                fold the weights into one user vector, and never materializes [B, C, L].
            pair_features: float32 [B, C, pair feature count]; all 0 for a pair that has none.
            item_features: float32 [B, C, item feature count], standardized.
        """
        residual_scores = self._compute_residual_scores(
            self._project_users(user_features)[:, None], linear_scores, pair_features, item_features
        )
        has_features = tf.reduce_max(pair_features, -1) > 0
        return linear_scores + tf.cast(has_features, tf.float32) * residual_scores

    def score_sparse_pairs(
        self,
        user_features: tf.Tensor,
        linear_scores: tf.Tensor,
        pairs: PairFeatures,
        item_features: tf.Tensor,
    ) -> tf.Tensor:
        """The same from the N pairs that have features, and their items' features [N, any]."""
        keys = tf.maximum(pairs.keys, 0)
        users = keys // tf.shape(linear_scores, tf.int64)[1]
        residual_scores = self._compute_residual_scores(
            tf.gather(self._project_users(user_features), users),
            tf.gather(tf.reshape(linear_scores, [-1]), keys),
            pairs.values,
            item_features,
        )
        # A segment sum is several times faster than a scatter, and skips the padding.
        residual_matrix = tf.math.unsorted_segment_sum(
            residual_scores, pairs.keys, tf.size(linear_scores, tf.int64)
        )
        return linear_scores + tf.reshape(residual_matrix, tf.shape(linear_scores))

    def compute_linear_weights(self, user_features: tf.Tensor) -> tf.Tensor:
        """Returns the linear term's weights, float32 [B, L], from user features."""
        gating = tf.matmul(self._standardize_users(user_features), self._weights["gating_kernel"])
        return self._weights["linear_weights"] + _GATING_SCALE * gating

    def standardize_items(self, item_features: tf.Tensor) -> tf.Tensor:
        """Standardizes float32 [N, item feature count]."""
        mean, deviation = tf.unstack(self._weights["item_normalization"])
        return (item_features - mean) / deviation

    def represent_items(self, item_features: tf.Tensor) -> tf.Tensor:
        """Appends a hidden layer's output to standardized features, float32 [..., any]."""
        hidden = _project(item_features, self._weights["item_hidden_kernel"])
        hidden = tf.nn.relu(hidden + self._weights["item_hidden_bias"])
        return tf.concat([item_features, hidden], -1)

    def adapt_user_normalization(self, user_features: Floats) -> None:
        """Sets the standardization of user features from a sample, float [users, feature count]."""
        self._weights["user_normalization"].assign(_compute_normalization(user_features))

    def compute_penalty(self) -> tf.Tensor:
        """Returns the L2 distance from the initial linear model, as a Gaussian prior."""
        weights = self._weights
        linear = tf.concat([weights["linear_weights"], weights["pair_weights"][:, 0]], 0)
        terms = [*(weights[name] for name in _KERNELS), (linear - weights["prior_mean"]) / 2]
        return tf.add_n([tf.reduce_sum(term * term) for term in terms])

    def get_weights(self) -> dict[str, Floats]:
        """Returns the constructor's argument."""
        return {name: variable.numpy() for name, variable in self._weights.items()}

    def _standardize_users(self, user_features: tf.Tensor) -> tf.Tensor:
        mean, deviation = tf.unstack(self._weights["user_normalization"])
        return tf.clip_by_value(
            (user_features - mean) / deviation, -_MAX_USER_DEVIATIONS, _MAX_USER_DEVIATIONS
        )

    def _project_users(self, user_features: tf.Tensor) -> tf.Tensor:
        """Each user's term of the hidden layer, with the bias."""
        kernel, bias = self._weights["user_kernel"], self._weights["hidden_bias"]
        return tf.matmul(self._standardize_users(user_features), kernel) + bias

    def _compute_residual_scores(
        self,
        user_terms: tf.Tensor,
        linear_scores: tf.Tensor,
        pair_features: tf.Tensor,
        item_features: tf.Tensor,
    ) -> tf.Tensor:
        """The nonlinear correction in the shape of `linear_scores`, from [..., any] features."""
        weights = self._weights
        hidden = _project(pair_features, weights["pair_kernel"])
        hidden += _project(item_features, weights["item_kernel"])
        hidden += user_terms + linear_scores[..., None] * (weights["score_kernel"][0] / 4)
        scores = _project(pair_features, weights["pair_weights"])
        return (scores + _project(tf.nn.relu(hidden), weights["output_kernel"]))[..., 0]


def _project(features: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Applies `kernel` to the last axis. One matrix product is faster than a batch of them."""
    if features.shape.rank == 2:
        return tf.matmul(features, kernel)
    products = tf.matmul(tf.reshape(features, [-1, kernel.shape[0]]), kernel)
    shape = tf.shape(features)
    return tf.reshape(products, [shape[0], shape[1], kernel.shape[1]])


def create_initial_weights(
    names: FeatureNames, item_features: Floats, seed: int
) -> dict[str, Floats]:
    """Creates the weights of an unfitted ranker.

    Args:
        names: The features.
        item_features: float32 [item count, item feature count], for their standardization.
        seed: Keys the hidden layers.
    """
    random = create_generator(seed, _INITIALIZER_STREAM)
    linear_weights = np.pad(
        _get_initial_weights(names.interaction + names.item), (0, _ITEM_HIDDEN_SIZE)
    )
    pair_weights = _get_initial_weights(names.pair)
    item_size = len(names.item)
    input_ends = np.cumsum([len(names.pair), len(names.user), item_size, 1])
    hidden_kernel = random.normal(0, input_ends[-1] ** -0.5, (input_ends[-1], _HIDDEN_SIZE))
    return {
        "user_normalization": np.ones((2, len(names.user))),
        "item_normalization": _compute_normalization(item_features),
        "prior_mean": np.concatenate([linear_weights, pair_weights]),
        "linear_weights": linear_weights,
        "pair_weights": pair_weights[:, None],
        "gating_kernel": np.zeros((len(names.user), len(linear_weights))),
        **dict(zip(_HIDDEN_KERNELS, np.split(hidden_kernel, input_ends[:-1]), strict=True)),
        "item_hidden_kernel": random.normal(0, item_size**-0.5, (item_size, _ITEM_HIDDEN_SIZE)),
        "item_hidden_bias": np.zeros(_ITEM_HIDDEN_SIZE),
        "hidden_bias": np.zeros(_HIDDEN_SIZE),
        "output_kernel": np.zeros((_HIDDEN_SIZE, 1)),
    }


def zero_interaction_weights(
    weights: Mapping[str, Floats], names: FeatureNames, prefix: str
) -> dict[str, Floats]:
    """Returns weights that ignore the interaction features whose names start with `prefix`."""
    mask = np.ones_like(weights["linear_weights"])
    mask[: len(names.interaction)] = [not name.startswith(prefix) for name in names.interaction]
    return {**weights, **{key: weights[key] * mask for key in ("linear_weights", "gating_kernel")}}


def _get_initial_weights(names: tuple[str, ...]) -> Floats:
    return np.array(
        [
            next(
                (value for start, value in _INITIAL_WEIGHTS.items() if name.startswith(start)), 0.0
            )
            for name in names
        ]
    )


def _compute_normalization(features: Floats) -> Floats:
    """[2, feature count]: the means, and standard deviations that are bounded away from 0."""
    return np.array([features.mean(axis=0), features.std(axis=0) + 0.05], np.float32)
