"""What the benchmark's figures rest on: EASE, live events, learning curves and the tables."""

import json

import numpy as np
import pandas as pd
import pytest

import hnb_tf
from benchmarks import compare, peers
from benchmarks.learning_curve import record_curve
from benchmarks.live_events import write_live_split
from khgt_tf.datasets.target import TargetSpec
from tests.helpers import create_log


@pytest.mark.parametrize(("user_count", "item_count"), [(30, 12), (12, 30)])
def test_ease_equals_its_closed_form_for_either_gram_matrix(user_count, item_count):
    users, items = np.random.default_rng(0).integers((user_count, item_count), size=(150, 2)).T
    log = peers.Log(pd.DataFrame({"user_id": users, "item_id": items}), [], "any")
    matrix = log.counts.sign().toarray().astype(float)
    inverse = np.linalg.inv(matrix.T @ matrix + 3 * np.eye(matrix.shape[1]))
    weights = -inverse / inverse.diagonal()
    np.fill_diagonal(weights, 0)
    scores = peers.fit_ease(log, 3)(log, np.arange(len(matrix)))
    np.testing.assert_allclose(scores, matrix @ weights, atol=1e-4)


def test_a_request_has_only_its_users_events_strictly_before_its_label(tmp_path):
    stored = [("ann", "old", "buy", time) for time in range(1, 55)]
    later = [
        ("ann", "a", "view", 100),
        ("ann", "old", "buy", 101),  # Seen, so it is no label.
        ("ann", "b", "view", 102),
        ("ann", "a", "buy", 102),
        ("bob", "a", "buy", 103),
        ("ann", "c", "buy", 104),
    ]
    write_live_split(create_log([*stored, *later]), TargetSpec(("buy",), "target"), tmp_path)
    train, test = (peers.read_csv(tmp_path / f"{name}.csv.gz") for name in ("train", "test"))
    histories = peers.build_request_histories(tmp_path, train).groupby("user_id")["timestamp"]
    times = {name: sorted(values) for name, values in histories}
    actual = sorted((item, times.get(request, [])) for request, item in test.to_numpy())
    stored_times = list(range(1, 55))
    assert actual == [
        ("a", []),
        ("a", [*stored_times, 100, 101]),
        ("c", [*stored_times, 100, 101, 102, 102]),
    ]
    assert list(train["timestamp"]) == stored_times


def test_the_table_names_the_best_peer_and_marks_one_that_has_not_converged():
    results = {
        "one": {"ease": {"ndcg@10": 0.2}, "als": {"ndcg@10": 0.1}, "tuned": {"ndcg@10": 0.3}},
        "two": {"ease": {"ndcg@10": 0.1}, "sasrec": {"ndcg@10": 0.4, "converged": False}},
    }
    expected = "| Best peer | 0.2000 (EASE) | 0.4000 (SASRec, not converged) |"
    assert compare.format_tables(results).splitlines()[-1] == expected


@pytest.mark.exhaustive
def test_a_resumed_learning_curve_ends_at_the_train_commands_metrics(shop, tmp_path):
    events = shop[0].query("behavior == 'buy'")
    is_test = np.arange(len(events)) % 10 == 0
    flags = {"events": events[~is_test], "test_events": events[is_test], "target": "buy", "dim": 8}
    for epochs in (1, 2):
        record_curve(tmp_path, flags | {"model": "hnb", "epochs": epochs}, interval=5)
    records = [*map(json.loads, (tmp_path / "curve.jsonl").read_text().splitlines())]
    flags |= {"recipe": "reference", "split": "none", "epochs": 2, "export": False}
    expected = hnb_tf.fit(run_dir=tmp_path / "run", **flags).metrics["test"]["model"]["ndcg@10"]
    assert [record["epoch"] for record in records] == [1, 2]
    assert records[0]["means"]["ndcg@10"] != pytest.approx(expected)
    assert records[1]["means"]["ndcg@10"] == pytest.approx(expected)
