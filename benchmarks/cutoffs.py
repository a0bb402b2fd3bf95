"""Evaluates the default export against the best baseline, at four time cutoffs of a log.

  python -m benchmarks.cutoffs log.csv --target=like --seen=any

Each run sees the events before a cutoff. Its export is tested on the next tenth of the log.
"""

import argparse
import tempfile

import numpy as np

import khgt_tf
from khgt_tf.cli import silence_tensorflow
from khgt_tf.datasets.holdout import mask_unseen_targets
from khgt_tf.datasets.items import ItemMetadata
from khgt_tf.datasets.reading import read_events
from khgt_tf.datasets.target import TargetSpec
from khgt_tf.datasets.training_data import HeldOutData, TrainingData

CUTOFFS = (0.6, 0.7, 0.8, 0.9)
BASELINE_NAMES = ("popularity", "trending", "item_knn")


def evaluate_cutoff(log, target_spec, fraction):
    """Returns a table row."""
    from khgt_tf.baselines import evaluate_baselines
    from khgt_tf.evaluation.evaluator import Evaluator
    from khgt_tf.evaluation.protocols import compare_with_best_baseline
    from khgt_tf.serving.saved_model import LoadedVersion

    start, end = np.quantile(log.times, [fraction, min(1, fraction + 0.1)])
    history = log.take(log.times < start)
    is_label = mask_unseen_targets(log, log.times >= start, target_spec) & (log.times <= end)
    evaluator = Evaluator(HeldOutData(history, log.take(is_label)), target_spec, seed=0)
    data = TrainingData(history, ItemMetadata(), target_spec, seed=0)
    results = evaluate_baselines(evaluator, data, history, BASELINE_NAMES)
    with tempfile.TemporaryDirectory() as run_dir:
        flags = {"target": target_spec.target, "seen": target_spec.seen}
        version = khgt_tf.fit(history.to_frame(), run_dir=run_dir, **flags).export
        results["model"] = evaluator.rank_test_users(LoadedVersion(version), 10)
    ndcgs = {name: result.compute_ndcg() for name, result in results.items()}
    comparison = compare_with_best_baseline(ndcgs, BASELINE_NAMES)
    best, (low, high) = comparison["name"], comparison["interval_95"]
    return (
        f"| {fraction:.0%} | {len(evaluator.user_ids):,} | {ndcgs['model'].mean():.4f} "
        f"| {best} {ndcgs[best].mean():.4f} | {low:+.4f} to {high:+.4f} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events")
    parser.add_argument("--target", required=True)
    parser.add_argument("--seen", required=True)
    arguments = parser.parse_args()
    silence_tensorflow()
    log = read_events(arguments.events).events
    target_spec = TargetSpec(tuple(arguments.target.split(",")), arguments.seen)
    print("| Cutoff | Users | Export | Best baseline | Paired difference, 95% |")
    for fraction in CUTOFFS:
        print(evaluate_cutoff(log, target_spec, fraction), flush=True)


if __name__ == "__main__":
    main()
