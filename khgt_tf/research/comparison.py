"""Scoring exports on events that came after them."""

import dataclasses
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np
import scipy.stats

from khgt_tf.baselines import BASELINES, evaluate_baselines
from khgt_tf.common.arrays import Floats
from khgt_tf.common.errors import UserError, format_names
from khgt_tf.common.storage import write_record
from khgt_tf.datasets.items import ItemMetadata
from khgt_tf.datasets.reading import read_events
from khgt_tf.datasets.target import TargetSpec
from khgt_tf.datasets.training_data import HeldOutData, TrainingData
from khgt_tf.datasets.validation import compute_end_time
from khgt_tf.evaluation.evaluator import Evaluator
from khgt_tf.evaluation.protocols import LIST_LENGTH, compare_with_best_baseline, summarize_results
from khgt_tf.evaluation.records import EvaluationMetrics
from khgt_tf.export.variables import StoredVariables, mask_trained_events
from khgt_tf.reporting import page, text
from khgt_tf.research.settings import EvaluateSettings
from khgt_tf.serving.saved_model import LoadedVersion

_BASELINE_LABELS = {"popularity": "popularity", "against": "the --against model"}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`metrics` is like a part of metrics.json, with a "p_value". Printing it gives the report."""

    metrics: EvaluationMetrics

    def __str__(self) -> str:
        table = text.format_table(self.metrics, self._select_columns())
        return "\n".join([text.format_sizes(self.metrics), "", table, "", *self._list_remarks()])

    def _repr_html_(self) -> str:
        table = text.tabulate_metrics(self.metrics, self._select_columns())
        sizes = text.format_sizes(self.metrics)
        return page.render_notebook_output([sizes], table, self._list_remarks())

    def _select_columns(self) -> dict[str, str]:
        if "against" in self.metrics:
            return {"model": "Model", "against": "Against"}
        return text.select_columns(self.metrics)

    def _list_remarks(self) -> list[str]:
        part, baseline = self.metrics, _select_reference(self.metrics)
        lines = text.list_remarks(part)
        if part["known_events"]:
            lines.append(f"Left out {part['known_events']:,} events that were known already.")
        if part["earlier_events"]:
            lines.append(
                f"{part['earlier_events']:,} target events are not later than the model's log. It "
                "has seen what followed them, which inflates its metrics."
            )
        if part["best_baseline"]["name"] != baseline:
            lines.append(text.format_best_baseline_verdict(part))
        verdict = text.format_verdict(part, _BASELINE_LABELS[baseline])
        test = f"A paired t-test over the users gives p = {part['p_value']:.2g}."
        return [*lines, f"{verdict} {test}"]


def compare_versions(versions: Mapping[str, Path], settings: EvaluateSettings) -> Comparison:
    """Evaluates the version "model" against the version "against", or else against popularity.

    Raises:
        UserError: If the versions' objectives differ, or the events are known or irrelevant.
    """
    assert settings.events is not None
    stored = [StoredVariables(version) for version in versions.values()]
    if len({(*each.metadata.target, each.metadata.seen) for each in stored}) > 1:
        raise UserError("The two models differ in --target or --seen, so no test is fair to both.")
    metadata = stored[0].metadata
    target_spec = TargetSpec(tuple(metadata.target), metadata.seen)
    log = read_events(settings.events, metadata.complete_file_format(settings), metadata.target[0])
    events, histories = log.events, [each.read_history() for each in stored]

    is_known = np.any([mask_trained_events(history, events) for history in histories], axis=0)
    if is_known.any() and not settings.skip_known:
        user_id, item_id = events.to_frame().iloc[int(is_known.argmax())][["user_id", "item_id"]]
        raise UserError(
            f"{log.name}: {is_known.sum():,} of its {len(events):,} events were trained on, such "
            f"as user {format_names([user_id])} on item {format_names([item_id])}. --skip_known "
            "leaves them out."
        )
    is_seen = np.any(
        [history.contains_pairs(target_spec.marks_seen(history), events) for history in histories],
        axis=0,
    )
    is_label = target_spec.is_target(events) & ~is_known & ~is_seen
    if not is_label.any():
        raise UserError(
            f"{log.name} has no new event of the target {format_names(target_spec.target)}."
        )

    history, seed = histories[0], settings.seed
    held_out = HeldOutData(history, events.take(is_label))
    evaluator = Evaluator(held_out, target_spec, seed=seed, max_users=settings.test_users)
    results = {
        name: evaluator.rank_test_users(LoadedVersion(version), LIST_LENGTH)
        for name, version in versions.items()
    }
    baseline_data = TrainingData(history, ItemMetadata(), target_spec, seed)
    results |= evaluate_baselines(evaluator, baseline_data, history)
    baseline = _select_reference(versions)
    ndcgs = {name: result.compute_ndcg() for name, result in results.items()}
    end_times = [compute_end_time(each.times) for each in histories if each.timed and events.timed]
    metrics = summarize_results(evaluator, results, baseline)
    metrics["p_value"] = _compute_p_value(ndcgs["model"] - ndcgs[baseline])
    metrics["best_baseline"] = compare_with_best_baseline(ndcgs, list(BASELINES))
    metrics["users_held_out"] = len(np.unique(events.users[is_label]))
    metrics["known_events"] = int(is_known.sum())
    metrics["earlier_events"] = int(
        (events.times[is_label] <= max(end_times, default=-np.inf)).sum()
    )
    if settings.output:
        write_record(Path(settings.output).expanduser(), metrics)
    return Comparison(metrics)


def _select_reference(methods: Container[str]) -> str:
    """The method that the paired differences and the p-value refer to."""
    return "against" if "against" in methods else "popularity"


def _compute_p_value(differences: Floats) -> float:
    if len(differences) < 2 or not differences.any():
        return 1.0
    if np.ptp(differences) < 1e-9:  # Without variance, only the sign test applies.
        return float(0.5 ** (len(differences) - 1))
    return float(scipy.stats.ttest_1samp(differences, 0).pvalue)
