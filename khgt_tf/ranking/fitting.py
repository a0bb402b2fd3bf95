"""Fitting the ranker's weights with a sampled softmax."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
import tf_keras

from khgt_tf.common.arrays import Ints
from khgt_tf.common.randomness import create_generator
from khgt_tf.common.threads import map_in_threads
from khgt_tf.layers.losses import compute_sampled_softmax_loss
from khgt_tf.ranking.examples import POSITIVE_COUNT, RankerExamples
from khgt_tf.ranking.network import RankerNetwork

_BATCH_STREAM = "blend steps"
_BATCH_SIZE = 128
# The item features are correlated, so with fewer steps their weights do not converge.
_MIN_STEPS, _MAX_STEPS = 250, 1000
_LEARNING_RATE = 0.01
_PRIOR_WEIGHT = 6.0
# With fewer users than this the prior's weight rises in proportion, up to a limit.
_PRIOR_USER_COUNT, _MAX_PRIOR_FACTOR = 3000, 16
_MAX_LOSS = 40.0


def score_examples(network: RankerNetwork, examples: RankerExamples) -> tf.Tensor:
    """Returns float32 [U, C], the scores that serving gives these pairs."""
    representations = network.represent_items(examples.item_features)
    linear_features = tf.concat([examples.interaction_features, representations], 2)
    linear_weights = network.compute_linear_weights(examples.user_features)
    linear_scores = tf.linalg.matvec(linear_features, linear_weights)
    return network.score_dense_pairs(
        examples.user_features, linear_scores, examples.pair_features, examples.item_features
    )


def fit_network(network: RankerNetwork, batches: Sequence[RankerExamples], seed: int) -> None:
    """Fits `network` in place, by Adam under a prior that counts less the more users there are.

    Args:
        network: The ranker's weights.
        batches: From `sample_examples`.
        seed: Keys the minibatches.
    """
    examples = RankerExamples._make(
        np.concatenate(column, dtype=np.float32) for column in zip(*batches, strict=True)
    )
    network.adapt_user_normalization(examples.user_features)
    user_count, weights = len(examples.user_features), network.trainable_variables
    step_count = int(np.clip(user_count, _MIN_STEPS, _MAX_STEPS))
    prior_factor = float(np.clip(_PRIOR_USER_COUNT / user_count, 1, _MAX_PRIOR_FACTOR))
    penalty_weight = _PRIOR_WEIGHT * prior_factor / user_count
    schedule = tf_keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, step_count)
    optimizer = tf_keras.optimizers.legacy.Adam(schedule)

    @tf.function(jit_compile=True, autograph=False)  # type: ignore[untyped-decorator]
    def train_step(batch: RankerExamples) -> None:
        with tf.GradientTape() as tape:
            loss = _compute_loss(score_examples(network, batch), batch)
            loss += penalty_weight * network.compute_penalty()
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    def gather_batch(rows: Ints) -> RankerExamples:
        return RankerExamples(*(tf.constant(column[rows]) for column in examples))

    random = create_generator(seed, _BATCH_STREAM)
    step_rows = random.integers(user_count, size=(step_count, _BATCH_SIZE))
    for batch in map_in_threads(gather_batch, step_rows, thread_count=1):
        train_step(batch)


def _compute_loss(scores: tf.Tensor, batch: RankerExamples) -> tf.Tensor:
    losses = compute_sampled_softmax_loss(
        scores[:, :POSITIVE_COUNT],
        scores[:, POSITIVE_COUNT:] - batch.log_expected_counts,
        max_loss=_MAX_LOSS,
    )
    return tf.reduce_mean(tf.reduce_sum(batch.positive_weights * losses, 1))
