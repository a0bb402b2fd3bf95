"""Evaluating a run's first model, and writing metrics.json, the report and TensorBoard."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import tensorflow as tf

from khgt_tf.baselines import BASELINES, evaluate_baselines
from khgt_tf.common.progress import show_elapsed_time
from khgt_tf.config.settings import Recipe
from khgt_tf.datasets.events import EventLog
from khgt_tf.datasets.public_sets import get_published_metrics
from khgt_tf.datasets.training_data import HeldOutData
from khgt_tf.datasets.validation import Check
from khgt_tf.evaluation.diagnostics import find_protocol_mismatches
from khgt_tf.evaluation.evaluator import Evaluator, RankingResult
from khgt_tf.evaluation.list_metrics import ListMetrics
from khgt_tf.evaluation.protocols import LIST_LENGTH, compare_with_best_baseline, summarize_results
from khgt_tf.evaluation.records import EvaluationMetrics, RunMetrics, get_method_metrics
from khgt_tf.evaluation.slices import compute_metrics_by_length, compute_slices, measure_ablations
from khgt_tf.inference.interfaces import Evaluable
from khgt_tf.inference.recommender import Recommender
from khgt_tf.pipeline.inputs import RunInputs
from khgt_tf.pipeline.run_directory import RunDirectory
from khgt_tf.ranking.state import RankerState
from khgt_tf.reporting import examples, page, tensorboard
from khgt_tf.reporting.details import PromotionDecision, ReportDetails
from khgt_tf.serving.requests import encode_ids
from khgt_tf.serving.saved_model import LoadedVersion
from khgt_tf.training.interfaces import Model

_MAX_ABLATION_USERS = 500
_MAX_SECONDARY_USERS = 1000  # Of a split's validation part, if the report describes the test part.
_MAX_ABLATIONS = 16
_CHEAP_BASELINES = ("popularity", "recent")  # For a part that the report does not describe.


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's and the baselines' lists on one held-out part."""

    held_out: HeldOutData
    evaluator: Evaluator
    recommender: Evaluable
    results: Mapping[str, RankingResult]


class RunEvaluator:
    """Evaluates a run. For a warm start it evaluates the parent, on the events since.

    Attributes:
        has_report: Whether `write_reports` has run in this process.
    """

    def __init__(self, inputs: RunInputs, recipe: Recipe, directory: RunDirectory) -> None:
        self._inputs, self._recipe, self._directory = inputs, recipe, directory
        self._report_users = pd.Index(inputs.settings.report_users, dtype=str)
        self._details = ReportDetails(inputs.sources.items.titles, inputs.summary)
        self._metrics = self._describe_run()
        self.has_report = False

    def evaluate_validation(self, model: Model, state: RankerState) -> Evaluation | None:
        """Evaluates the validation part, if there is one."""
        settings, split = self._inputs.settings, self._inputs.split
        if not split.validation:
            return None
        held_out = HeldOutData(split.train, split.validation)
        max_users = settings.validation_users
        if split.test and settings.validation_events is None:
            max_users = min(max_users, _MAX_SECONDARY_USERS)
        evaluator = Evaluator(
            held_out, self._inputs.target_spec, seed=settings.seed, max_users=max_users
        )
        evaluation, part = self._evaluate(
            model, state, held_out, evaluator, split.train, is_main=not split.test
        )
        part["supplied"] = settings.validation_events is not None
        self._metrics["validation"] = part
        return evaluation

    def evaluate_test(self, model: Model, state: RankerState, baseline_log: EventLog) -> Evaluation:
        """Evaluates the test part, against baselines that are fitted on `baseline_log`."""
        inputs, settings, split = self._inputs, self._inputs.settings, self._inputs.split
        assert split.test is not None
        history = split.get_test_history_of_users(split.test.user_ids.union(self._report_users))
        held_out = HeldOutData(history, split.test)
        evaluator = Evaluator(
            held_out, inputs.target_spec, seed=settings.seed, candidates=inputs.candidates
        )
        evaluation, part = self._evaluate(
            model, state, held_out, evaluator, baseline_log, is_main=True
        )
        part["supplied"] = settings.test_events is not None
        part["users_held_out"] = split.test_users
        self._metrics["test"] = part
        if warnings := find_protocol_mismatches(self._metrics, evaluator, split.train):
            self._metrics["warnings"] = warnings
        return evaluation

    def write_reports(self, model: Model, epochs: int) -> None:
        """Writes what has been evaluated."""
        metrics, details, directory = self._metrics, self._details, self._directory
        metrics["epochs"] = epochs
        with show_elapsed_time("Reporting"):
            blocks = model.compute_attention().items()
            details.attention = {name: block for name, block in blocks if len(block.edge_sets) > 1}
            directory.write_metrics(metrics)
            tensorboard.write_result(
                directory.tensorboard, metrics, self._recipe.to_dict(), details.attention
            )
            page.write_page(directory.report, metrics, details)
        self.has_report = True

    def write_decision(self, checks: Sequence[Check], version: Path | None) -> None:
        """Adds the promotion gate's checks, and the published version if any, to the report."""
        self._details.decision = PromotionDecision(tuple(checks), version.name if version else None)
        page.write_page(self._directory.report, self._metrics, self._details)

    def _describe_run(self) -> RunMetrics:
        inputs, settings = self._inputs, self._inputs.settings
        metrics = RunMetrics(
            model=self._recipe.model,
            recipe=self._recipe.name,
            target=list(inputs.target_spec.target),
            seen=inputs.target_spec.seen,
            split=settings.split,
            seed=settings.seed,
            split_seed=settings.split_seed,
            training_events=len(inputs.split.train),
            epochs=0,
        )
        if published := get_published_metrics(settings.dataset, self._recipe.model):
            metrics["published"] = published
        if inputs.parent:
            metrics["warm_start"] = str(inputs.parent.path)
        return metrics

    def _evaluate(
        self,
        model: Model,
        state: RankerState,
        held_out: HeldOutData,
        evaluator: Evaluator,
        baseline_log: EventLog,
        *,
        is_main: bool,
    ) -> tuple[Evaluation, EvaluationMetrics]:
        """`is_main` is true for the part that the report describes."""
        parent, history = self._inputs.parent, held_out.history
        with show_elapsed_time("Evaluating"):
            recommender: Evaluable = (
                LoadedVersion(parent.path)
                if parent
                else model.build_recommender(
                    history, state, evaluator.user_ids.union(self._report_users)
                )
            )
            results = {"model": evaluator.rank_test_users(recommender, LIST_LENGTH)}
            baseline_data = dataclasses.replace(model.data, log=baseline_log)
            names = BASELINES if is_main else _CHEAP_BASELINES
            results |= evaluate_baselines(evaluator, baseline_data, history, names)
            evaluated = HeldOutData(history, evaluator.labels)
            evaluation = Evaluation(evaluated, evaluator, recommender, results)
            part = summarize_results(evaluator, results)
            if is_main:
                self._add_comparisons(part, evaluation, baseline_log)
                self._add_examples(evaluation, baseline_log)
                self._add_ablations(part, evaluation, model, state)
        return evaluation, part

    def _add_comparisons(
        self, part: EvaluationMetrics, evaluation: Evaluation, baseline_log: EventLog
    ) -> None:
        inputs, results = self._inputs, evaluation.results
        # A recipe that is itself a baseline is compared with the others.
        baselines = [name for name in BASELINES if name != self._recipe.name]
        ndcgs = {name: result.compute_ndcg() for name, result in results.items()}
        part["best_baseline"] = compare_with_best_baseline(ndcgs, baselines)
        part["by_length"] = compute_metrics_by_length(results["model"])
        part["groups"] = compute_slices(
            evaluation.evaluator, results, inputs.split.train, baselines
        )
        list_metrics = ListMetrics(baseline_log, inputs.settings.seed)
        for method, result in results.items():
            get_method_metrics(part, method).update(list_metrics.measure(result, 10))

    def _add_examples(self, evaluation: Evaluation, log: EventLog) -> None:
        details, recommender = self._details, evaluation.recommender
        details.top_exposures = examples.compute_top_exposures(evaluation.results["model"])
        details.bestsellers = examples.build_bestseller_examples(
            log, self._inputs.target_spec, functools.partial(_find_similar_ids, recommender)
        )
        details.users = {
            user_id: examples.build_user_example(recommender, evaluation.held_out.history, user_id)
            for user_id in self._report_users
        }

    def _add_ablations(
        self, part: EvaluationMetrics, evaluation: Evaluation, model: Model, state: RankerState
    ) -> None:
        inputs, recommender = self._inputs, evaluation.recommender
        history = evaluation.held_out.history
        if isinstance(recommender, Recommender):
            evaluator = Evaluator(
                evaluation.held_out,
                inputs.target_spec,
                seed=inputs.settings.seed,
                max_users=_MAX_ABLATION_USERS,
            )
            ablations = model.iterate_ablations(history, state, recommender.ranker)
            part["edge_sets"] = measure_ablations(
                evaluator, recommender, itertools.islice(ablations, _MAX_ABLATIONS)
            )


def _find_similar_ids(recommender: Evaluable, item_ids: pd.Index, k: int) -> list[list[str]]:
    """Returns up to `k` similar item ids for each item, from a model in memory or exported."""
    if isinstance(recommender, LoadedVersion):
        requests = [{"item_id": encode_ids(item_ids)}]
        rows = recommender.call_signature("similar_items", requests)["item_ids"][:, :k]
        return [[item_id.decode() for item_id in row if item_id] for row in rows]
    assert isinstance(recommender, Recommender)
    item_indices = tf.constant(recommender.item_ids.get_indexer(item_ids))
    rows = recommender.find_similar_items(item_indices, k).item_indices.numpy()
    return [list(recommender.item_ids[row[row >= 0]]) for row in rows]
