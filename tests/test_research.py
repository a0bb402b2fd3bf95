"""Studies, tuning, and scoring exports on later events."""

import json
import time

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import khgt_tf
from khgt_tf.research.settings import StudySettings
from khgt_tf.research.trials import Trial
from khgt_tf.research.variants import plan_variants
from tests.helpers import SMALL_SETTINGS_BY_RECIPE, fit, run_module

HNB = {"model": "hnb", "recipe": "reference", "target": "buy", "epochs": 2, "dim": 4}
# Tuning takes over SIGALRM, which the default method uses.
THREAD_TIMEOUT = pytest.mark.timeout(method="thread")
SAME_WORKER = pytest.mark.xdist_group("research")


def test_every_study_of_the_papers_is_planned_as_flags_of_train(shop_file):
    base = Trial("khgt", "paper", {"events": shop_file, "target": "buy", "num_heads": 1})
    variants = plan_variants(StudySettings(recipe="paper"), base)
    changes = {(each.study, each.label): each.changes for each in variants}
    assert changes["ablations", "-Ti"] == {"time_encoding": False}
    assert changes["behaviors", "Target alone"] == {"ignore_behaviors": ("cart", "view")}
    assert changes["slot_days", "7.0"] == changes["dim", "16"] == {}  # These are the full model.
    assert changes["subgraph_nodes", "500"] == {"subgraph_nodes": 500}
    ladder = [each.trial.parse_flags()[1] for each in variants if each.study == "ladder"]
    steps = [(r.order, r.length_decay, r.degree_weights, r.attention, r.walks) for r in ladder]
    assert (steps[0], steps[-1]) == ((1, 0, False, False, 1), (3, 3, True, True, 3))
    assert (np.diff(steps, axis=0) != 0).sum(axis=1).tolist() == [1] * 5


def test_a_study_writes_its_runs_means_and_resumes(shop_file, tmp_path):
    flags = HNB | {"run_dir": tmp_path, "studies": "behaviors", "split": "leave_one_out"}
    khgt_tf.run_study(shop_file, seeds=[0], **flags)
    first = tmp_path / "runs/hnb+ignore_behaviors=view/seed-0/metrics.json"
    written = first.stat().st_mtime_ns
    result = khgt_tf.run_study(shop_file, seeds=[0, 1], **flags)
    assert first.stat().st_mtime_ns == written
    tests = [
        json.loads(path.read_text())["test"] for path in first.parents[1].glob("*/metrics.json")
    ]
    row = pd.read_csv(tmp_path / "table.csv").set_index("flags").loc["ignore_behaviors=view"]
    assert row["ndcg@10"] == pytest.approx(np.mean([test["model"]["ndcg@10"] for test in tests]))
    assert row["ndcg@10_sd"] > 0
    assert result.table["ndcg@10"].nunique() == 3  # Carts add no edge to the views,
    assert (
        tests[0]["popularity"]["hr@20"] == tests[1]["popularity"]["hr@20"]
    )  # and no seed moves the split.
    assert result.by_length["hr"].iloc[-1] == result.table["hr@10"][0]
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(khgt_tf.UserError, match="was run with other --epochs"):
        khgt_tf.run_study(shop_file, **flags | {"epochs": 3})


@THREAD_TIMEOUT
def test_tuning_sees_no_test_and_its_flag_file_gives_the_best_trial(shop_file, tmp_path):
    tuning = khgt_tf.tune_recipe(shop_file, run_dir=tmp_path / "tuning", trials=3, **HNB)
    trials = [
        json.loads(path.read_text()) for path in tmp_path.glob("tuning/trials/*/metrics.json")
    ]
    assert len(set(tuning.scores)) == len(trials) == 3
    assert not any("test" in trial for trial in trials)
    assert "dim" not in tuning.best  # It was given.
    run_module(
        "hnb_tf.train",
        f"--flagfile={tuning.flag_file}",
        f"--run_dir={tmp_path}/best",
        "--noexport",
    )
    metrics = json.loads((tmp_path / "best/metrics.json").read_text())
    assert metrics["validation"]["model"]["ndcg@10"] == max(tuning.scores)


@THREAD_TIMEOUT
def test_the_time_limit_interrupts_a_trial(shop_file, tmp_path):
    endless, started = HNB | {"epochs": 10**6, "patience": 10**6}, time.monotonic()
    with pytest.raises(khgt_tf.UserError, match="No trial finished"):
        khgt_tf.tune_recipe(shop_file, run_dir=tmp_path, minutes=0.03, **endless)
    assert time.monotonic() - started > 1.8


@pytest.fixture(scope="module")
def early_runs(shop, tmp_path_factory):
    """Two runs on the early events; those events; and the later events."""
    early = shop[0]["timestamp"] < shop[0]["timestamp"].quantile(0.7)
    heavy_user = pd.DataFrame({"user_id": "heavy", "item_id": "toys-000", "timestamp": range(300)})
    heavy_user = heavy_user.assign(
        behavior="view", timestamp=heavy_user["timestamp"] + 1_700_000_000
    )
    settings = SMALL_SETTINGS_BY_RECIPE["hnb"] | {"recipe": "reference", "split": "none"}
    log = pd.concat([shop[0][early], heavy_user])
    runs = [
        fit(log, run_dir=tmp_path_factory.mktemp("early"), **settings | {"epochs": epochs}).run_dir
        for epochs in (12, 1)
    ]
    return *runs, log, shop[0][~early]


@SAME_WORKER
def test_two_exports_are_compared_user_by_user(early_runs):
    trained, undertrained, _, later = early_runs
    labels = later.query("behavior == 'buy'")
    ideal_gains = (
        labels.groupby("user_id").size().map(lambda n: (1 / np.log2(np.arange(n) + 2))[:10].sum())
    )
    ndcg = []
    for run in (trained, undertrained):
        hits = khgt_tf.load(run).recommend(ideal_gains.index).merge(labels)
        gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits["user_id"]).sum()
        ndcg.append((gains / ideal_gains).fillna(0))
    comparison = khgt_tf.evaluate_model(trained, later, against=undertrained)
    actual = [comparison.metrics[name]["ndcg@10"] for name in ("model", "against")]
    assert actual == pytest.approx([each.mean() for each in ndcg])
    assert comparison.metrics["p_value"] == pytest.approx(scipy.stats.ttest_rel(*ndcg).pvalue)
    assert "is better than the --against model" in str(comparison)
    assert khgt_tf.evaluate_model(trained, later, against=trained).metrics["p_value"] == 1


@SAME_WORKER
def test_an_export_is_compared_with_the_strongest_baseline(early_runs):
    _, undertrained, _, later = early_runs
    comparison = khgt_tf.evaluate_model(undertrained, later)
    ndcgs = {name: comparison.metrics[name]["ndcg@10"] for name in ("popularity", "item_knn")}
    assert ndcgs["item_knn"] > ndcgs["popularity"]
    assert "worse than item-kNN, the strongest baseline" in str(comparison)
    assert f"against {ndcgs['item_knn']:.4f}" in str(comparison)


@SAME_WORKER
def test_trained_events_are_rejected_or_skipped(early_runs):
    model, _, log, later = early_runs
    whole_log = pd.concat([log, later])
    with pytest.raises(khgt_tf.UserError, match=f"{len(log):,} of its .* were trained on"):
        khgt_tf.evaluate_model(model, whole_log)
    with pytest.raises(khgt_tf.UserError, match="were trained on"):
        khgt_tf.evaluate_model(model, log[:5].drop(columns="timestamp"))
    skipped = khgt_tf.evaluate_model(model, whole_log, skip_known=True).metrics
    assert skipped["model"] == khgt_tf.evaluate_model(model, later).metrics["model"]
