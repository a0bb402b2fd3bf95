"""The promotion gate: the checks that a log and a model must pass to be published."""

import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from khgt_tf.common.arrays import Bools, Floats
from khgt_tf.common.errors import UserError
from khgt_tf.config.settings import Recipe
from khgt_tf.datasets.holdout import mask_unseen_targets, sample_promotion_holdout
from khgt_tf.datasets.splits import get_default_method, make_split
from khgt_tf.datasets.training_data import HeldOutData
from khgt_tf.datasets.validation import Check, compare_events, compare_profiles
from khgt_tf.evaluation.metrics import compute_interval
from khgt_tf.pipeline.inputs import RunInputs
from khgt_tf.pipeline.lineage import PriorVersion
from khgt_tf.reporting.text import format_checks

if TYPE_CHECKING:
    from khgt_tf.evaluation.evaluator import RankingResult
    from khgt_tf.inference.interfaces import Evaluable

_LOGGER = logging.getLogger(__name__)
# A model fails if it is below this share of its reference with this confidence. A plain
# significance test would reject an equally good model on one night in forty.
_MIN_NDCG_RATIO = 0.9
_CONFIDENCE = 0.99
_MIN_NEW_USERS = 40  # With new target events, for those to be the held-out ones.
_MAX_COMPARED_USERS = 2000
_MAX_REPORTED_CAUSES = 3


class RejectionError(UserError):
    """A check of the promotion gate has failed."""


class PromotionGate:
    """Collects the checks of one run. Each method raises as soon as a check has failed.

    Args:
        inputs: The run's inputs.
        recipe: Names the baselines.
        served: The version that the run would replace.

    Attributes:
        checks: All so far.

    Raises:
        RejectionError: From any `check_` method, unless `--force` is given.
    """

    def __init__(self, inputs: RunInputs, recipe: Recipe, served: PriorVersion | None) -> None:
        self._inputs, self._recipe = inputs, recipe
        self.served = served
        self.checks: list[Check] = []

    def check_log(self, served: PriorVersion | None) -> None:
        """Compares the log with that of `served`, which becomes the version to replace."""
        inputs, self.served = self._inputs, served
        if not served:
            return
        assert inputs.metadata.log_profile is not None
        log = inputs.events
        if inputs.settings.validation_events is not None and inputs.split.validation:
            log = log.concatenate(inputs.split.validation)  # --norefit stores those too.
        self._add(
            [
                *compare_profiles(inputs.metadata.log_profile, served.log_profile),
                *compare_events(log, served.sample_history(), inputs.target_spec),
            ]
        )

    def check_testable(self, has_held_out_events: bool) -> None:
        """Keeps a model that cannot be evaluated from replacing a served version."""
        if self.served and not has_held_out_events:
            detail = (
                "no event is held out, so the model cannot be checked; give a --split other "
                "than none, or a larger log"
            )
            self._add([Check.at_least("held-out events", 0, 1, detail)])

    def check_against_baselines(self, subject: str, results: Mapping[str, "RankingResult"]) -> None:
        """Compares the result "model" with the best of the recipe's baselines among `results`."""
        ndcgs = {name: results[name].compute_ndcg() for name in self._recipe.gate_baselines}
        if ndcgs:
            best = max(ndcgs, key=lambda name: ndcgs[name].mean())
            self._add([_compare(subject, results["model"].compute_ndcg(), best, ndcgs[best])])

    def check_against_served(self, candidate: "Evaluable", held_out: HeldOutData) -> None:
        """Compares a model with the served version, on the labels that are new to that version.

        There is no comparison if no label is, or if the target or the seen rule differs.
        """
        from khgt_tf.evaluation.evaluator import Evaluator
        from khgt_tf.serving.saved_model import LoadedVersion

        served, target_spec = self.served, self._inputs.target_spec
        if not served or not self._has_same_objective(served):
            return
        is_new = served.mask_new_events(held_out.labels) & target_spec.is_target(held_out.labels)
        if not is_new.any():
            return
        evaluator = Evaluator(
            HeldOutData(held_out.history, held_out.labels.take(is_new)),
            target_spec,
            seed=self._inputs.settings.seed,
            max_users=_MAX_COMPARED_USERS,
        )
        ndcgs, served_ndcgs = (
            evaluator.rank_test_users(recommender, 10).compute_ndcg()
            for recommender in (candidate, LoadedVersion(served.path))
        )
        self._add([_compare("exported model", ndcgs, "the served version", served_ndcgs)])

    def sample_holdout(self) -> Bools:
        """Selects the events that a model of the whole log is checked on instead of trained on.

        They come from the events that are new to the served version or the parent, if enough
        users have a target event among those, and otherwise from the split's test part.

        Returns:
            bool [event count]; all false if the log is too small.
        """
        inputs = self._inputs
        log, target_spec, seed = inputs.events, inputs.target_spec, inputs.settings.seed
        if predecessor := self.served or inputs.parent:
            is_new = predecessor.mask_new_events(log)
            new_users = np.unique(log.users[mask_unseen_targets(log, is_new, target_spec)])
            if len(new_users) >= _MIN_NEW_USERS:
                is_held_out = sample_promotion_holdout(log, is_new, target_spec, seed)
                if is_held_out.any():
                    return is_held_out
        test = inputs.split.test if inputs.settings.test_events is None else None
        if test is None:
            method = inputs.settings.split
            method = get_default_method(log) if method in (None, "none") else method
            try:
                test = make_split(log, target_spec, method=method, seed=seed).test
            except UserError:
                return np.zeros(len(log), bool)
        assert test is not None
        return sample_promotion_holdout(log, test.contains_events(log), target_spec, seed)

    def _has_same_objective(self, served: PriorVersion) -> bool:
        metadata = self._inputs.metadata
        return (served.metadata.target, served.metadata.seen) == (metadata.target, metadata.seen)

    def _add(self, checks: Iterable[Check]) -> None:
        self.checks += checks
        causes = [check.detail for check in self.checks if not check.passed]
        if causes and not self._inputs.settings.force:
            _LOGGER.info("\n%s\n", format_checks(self.checks))
            kept = f" {self.served.path} stays the newest version." if self.served else ""
            raise RejectionError(
                f"Not published: {'; '.join(causes[:_MAX_REPORTED_CAUSES])}.{kept} "
                "Add --force to publish it all the same."
            )


def _compare(subject: str, ndcgs: Floats, reference: str, reference_ndcgs: Floats) -> Check:
    """A paired non-inferiority test of two float [user count] arrays."""
    differences = ndcgs - _MIN_NDCG_RATIO * reference_ndcgs
    upper_bound = compute_interval(differences, minimum=-1.0, confidence=_CONFIDENCE)[1]
    value = float(ndcgs.mean())
    detail = (
        f"the {subject} is clearly worse than {reference} (NDCG@10 {value:.4f} against "
        f"{reference_ndcgs.mean():.4f}, on {len(ndcgs):,} users)"
    )
    name = f"{subject}'s NDCG@10 against {reference} ({reference_ndcgs.mean():.4f})"
    return Check.at_least(name, value, max(0.0, value - upper_bound), detail)
