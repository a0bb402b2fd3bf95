"""The parts of the tuned recipe against their definitions, and whole runs on unusual logs."""

import collections
import dataclasses
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import khgt_tf
from benchmarks.shapes import SHAPES, generate
from khgt_tf.config.recipes import Tuned
from khgt_tf.datasets.reading import read_events
from khgt_tf.datasets.training_data import HeldOutData
from khgt_tf.features.covisitation import compute_covisitation
from khgt_tf.features.svd import InteractionMatrix, compute_svd_embeddings
from khgt_tf.inference.history_store import HistoryStore
from khgt_tf.pipeline.stages import Stages
from khgt_tf.ranking.examples import sample_examples, simulate_live_requests
from khgt_tf.ranking.fitting import score_examples
from khgt_tf.ranking.state import RankerState
from khgt_tf.training.interfaces import Model
from khgt_tf.training.warm_start import WEIGHTS_FILE
from tests.helpers import (
    COLUMNS,
    LOGS,
    SMALL_SETTINGS_BY_RECIPE,
    create_log,
    create_model,
    create_training_data,
    mark_exhaustive,
)


@given(LOGS, st.integers(1, 10))
def test_covisitation_keeps_the_top_neighbors_by_their_formulas(log, max_neighbors):
    interactions = log.to_frame().assign(item=log.items).drop_duplicates(["user_id", "item_id"])
    popularity = interactions["item"].value_counts()
    expected = collections.defaultdict(lambda: np.zeros(3))
    for _, own in interactions.groupby("user_id"):
        for m, (a, first_time) in enumerate(zip(own["item"], own["timestamp"], strict=True)):
            for n, (b, second_time) in enumerate(zip(own["item"], own["timestamp"], strict=True)):
                if m != n:
                    window_weight = (1 + abs(second_time - first_time) / 3600) ** -0.25 / abs(n - m)
                    parts = [
                        window_weight / (1 if n > m else 2),
                        (len(own) + 5) ** -0.5,
                        window_weight * (n == m + 1),
                    ]
                    expected[a, b] += parts / np.sqrt((popularity[a] + 2) * (popularity[b] + 2))
    matrix = compute_covisitation(log, max_neighbors)
    for item in range(len(log.item_ids)):
        rows = slice(*matrix.splits[item : item + 2])
        best = sorted((v[:2].sum() for (a, _), v in expected.items() if a == item), reverse=True)
        assert matrix.similarities[rows, :2].sum(axis=1) == pytest.approx(
            best[:max_neighbors], rel=2e-3
        )
        for other, similarities in zip(matrix.items[rows], matrix.similarities[rows], strict=True):
            assert similarities == pytest.approx(expected[item, other], rel=2e-3)


def test_svd_embeddings_span_the_leading_singular_vectors(shop):
    log = read_events(shop[0]).events
    matrix = np.zeros((len(log.user_ids), len(log.item_ids)))
    matrix[log.users, log.items] = 1
    matrix /= np.sqrt(np.outer(matrix.sum(axis=1) + 5, matrix.sum(axis=0) + 5))
    expected = np.linalg.svd(matrix)[2][:8]
    vectors = compute_svd_embeddings(
        InteractionMatrix(log.users, log.items, matrix.shape), 8, seed=0
    )
    cosines = expected @ vectors / np.linalg.norm(vectors, axis=0)
    assert np.abs(np.diag(cosines)) == pytest.approx(1, abs=0.01)


def test_the_ranker_is_fitted_to_the_score_that_is_served(shop):
    whole_log = read_events(shop[0]).events
    is_early = whole_log.times < np.median(whole_log.times)
    log, later = whole_log.take(is_early), whole_log.take(~is_early)
    model, _ = create_model(Tuned(dim=8, neighbours=5), create_training_data(log))
    state = model.fit_ranker([])
    random_weights = {
        name: np.random.default_rng(0).normal(0, 0.3, state.weights[name].shape)
        for name in ("linear_weights", "pair_weights", "gating_kernel", "output_kernel")
    }
    ranker = model.build_ranker(
        log, dataclasses.replace(state, weights=state.weights | random_weights)
    )
    for row in later.to_frame().query("behavior == 'buy'").drop_duplicates("user_id").index[:8]:
        label = later.take(np.arange(len(later)) == row)
        # After a time cutoff, the fit would correct the forecast by the labels.
        label = dataclasses.replace(label, times=log.times[:1])
        [examples] = sample_examples(ranker, model.data, HeldOutData(log, label))
        user, item = (
            log.user_ids.get_loc(label.user_ids[0]),
            log.item_ids.get_loc(label.item_ids[0]),
        )
        query = HistoryStore(log, log).build_query(tf.constant([user], tf.int64))
        served_score = float(ranker.score_items(query)[0, item])
        fitted_score = float(score_examples(ranker.network, examples)[0, 0])
        assert fitted_score == pytest.approx(served_score, abs=1e-3)


def test_updated_statistics_equal_those_of_a_model_of_the_whole_log(shop):
    log = read_events(shop[0]).events
    recipe, is_early = Tuned(dim=8, parts="evidence"), log.times < np.quantile(log.times, 0.99)
    updated, fresh = (
        create_model(recipe, create_training_data(part))[0] for part in (log.take(is_early), log)
    )
    state, query = fresh.fit_ranker([]), HistoryStore(log, log).build_query(np.arange(20))
    assert updated.update_statistics(log)
    actual, expected = (
        model.build_ranker(log, state).score_items(query).numpy() for model in (updated, fresh)
    )
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("supplied", [True, False])
def test_supplied_test_events_never_refine_the_ranker(shop, tmp_path, monkeypatch, supplied):
    refine_ranker = mock.Mock(return_value=RankerState())
    monkeypatch.setattr(Model, "refine_ranker", refine_ranker)
    monkeypatch.setattr(Stages, "_export", lambda self, epochs: None)
    test_events = pd.DataFrame([("user-0001", "not in the log", "buy", 2e9)], columns=COLUMNS)
    settings = {"test_events": test_events} if supplied else {}
    settings |= {"recipe": "popularity", "target": "buy", "split": "leave_one_out"}
    khgt_tf.fit(shop[0], run_dir=tmp_path, **settings)
    assert refine_ranker.called != supplied


@pytest.mark.exhaustive
@pytest.mark.parametrize("supplied", [True, False])
def test_the_exported_ranker_is_refined_only_on_the_logs_own_test_part(shop, tmp_path, supplied):
    events = shop[0]
    test_events = pd.DataFrame(
        [(events["user_id"][0], "not in the log", "buy", 2e9)], columns=COLUMNS
    )
    settings = {"test_events": test_events} if supplied else {}
    settings |= SMALL_SETTINGS_BY_RECIPE["tuned"] | {
        "split": "leave_one_out",
        "epochs": 1,
        "force": True,
    }
    evaluated, refitted = (
        khgt_tf.fit(events, run_dir=tmp_path / str(refit), refit=refit, **settings)
        for refit in (False, True)
    )
    assert evaluated.metrics == refitted.metrics
    before, after = (
        np.load(run.export / "assets.extra" / WEIGHTS_FILE)["ranker/linear_weights"]
        for run in (evaluated, refitted)
    )
    assert np.array_equal(before, after) == supplied


EARLY_HISTORY = create_log([(0, 0, "buy", 0)])
# This user has one eligible label, so there is always a request.
ELIGIBLE_EVENTS = create_log([("eligible", 0, "view", 1), ("eligible", 1, "buy", 2)])


@given(LOGS)
def test_a_simulated_request_has_live_events_only_before_its_label(log):
    held_out = HeldOutData(EARLY_HISTORY, log.concatenate(ELIGIBLE_EVENTS))
    requests = simulate_live_requests(held_out, create_training_data(log).target_spec, seed=0)
    history, targets = (
        part.to_frame().astype({"user_id": str}) for part in (requests.history, requests.labels)
    )
    assert "eligible" in set(targets["user_id"])
    assert targets["user_id"].is_unique
    for user, item, behavior, time in targets.itertuples(index=False):
        live = history[history["user_id"] == user].query("timestamp > 0")
        assert behavior == "buy"
        assert 0 < live["timestamp"].max() < time
        assert item not in set(live.query("behavior == 'buy'")["item_id"])


def test_no_request_is_simulated_unless_the_labels_follow_the_history():
    history = create_log([(0, 0, "buy", 9)])
    held_out = HeldOutData(history, create_log([(1, 0, "view", 1), (1, 1, "buy", 2)]))
    assert (
        simulate_live_requests(held_out, create_training_data(history).target_spec, seed=0) is None
    )


@pytest.mark.exhaustive
def test_the_defaults_beat_repeat_purchases_on_generated_groceries(tmp_path):
    events = generate(**SHAPES["groceries"])
    result = khgt_tf.fit(events, run_dir=tmp_path, write_split=True, export=False)
    assert result.metrics["seen"] == "none"
    assert "Repeat recall@10" in str(result)

    parts = [
        pd.read_csv(tmp_path / f"split/{name}.csv.gz") for name in ("train", "validation", "test")
    ]
    history = pd.concat(parts[:2]).groupby(["user_id", "item_id"])["timestamp"].agg(["size", "max"])
    top_repeats = history.sort_values(["size", "max"], ascending=False).groupby("user_id").head(10)
    is_hit = parts[2].set_index(["user_id", "item_id"]).index.isin(top_repeats.index)
    recall = pd.Series(is_hit).groupby(parts[2]["user_id"]).mean().mean()
    metrics = result.metrics["test"]["model"]
    assert metrics["recall@10"] > recall
    assert metrics["repeat_recall@10"] > metrics["new_recall@10"] > 0


@pytest.mark.exhaustive
def test_the_ranker_matches_a_true_rank_svd_on_a_generated_dense_log(tmp_path):
    events = generate(users=800, items=150, events_per_user=60, timed=False)
    result = khgt_tf.fit(events, run_dir=tmp_path, write_split=True, export=False, epochs=1)
    train, validation, test = (
        pd.read_csv(tmp_path / f"split/{name}.csv.gz") for name in ("train", "validation", "test")
    )
    matrix = np.zeros((800, 150))
    matrix[train["user_id"], train["item_id"]] = 1
    axes = np.linalg.svd(matrix, full_matrices=False)[2][:9]  # Eight factors, and popularity.
    matrix[validation["user_id"], validation["item_id"]] = 1
    best = np.argsort(9 * matrix - matrix @ axes.T @ axes)[:, :10]
    is_hit = (best[test["user_id"]] == test[["item_id"]].to_numpy()).any(axis=1)
    recall = pd.Series(is_hit).groupby(test["user_id"]).mean().mean()
    assert result.metrics["test"]["model"]["recall@10"] > 0.96 * recall


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("a", "x"), ("b", "y")], "y"),
        mark_exhaustive(
            [(u, i, "buy", t) for u in "bcd" for i, t in (("x", 5), ("y", -2e9))]
            + [("a", "x", "buy", 9)],
            "y",
        ),
    ],
    ids=["one event each and no times", "absurd times"],
)
def test_the_smallest_logs_give_a_model(tmp_path, rows, expected):
    khgt_tf.fit(
        create_log(rows).to_frame(), run_dir=tmp_path, split="none", seen="any", epochs=1, dim=4
    )
    assert list(khgt_tf.load(tmp_path).recommend(["a"])["item_id"]) == [expected]


@pytest.mark.exhaustive
@pytest.mark.parametrize("parts", ["network", "evidence"])
def test_each_part_alone_learns_the_generated_preferences(shop, tmp_path, parts):
    result = khgt_tf.fit(
        shop[0], run_dir=tmp_path, target="buy", parts=parts, epochs=1, export=False
    )
    assert result.metrics["test"]["intervals_95"]["difference"]["ndcg@10"][0] > 0
