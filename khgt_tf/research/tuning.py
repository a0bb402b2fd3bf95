"""Searching a recipe's settings on the validation events, within a time budget."""

import contextlib
import dataclasses
import logging
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import optuna

from khgt_tf.common.errors import DivergedError, UserError
from khgt_tf.common.storage import write_text
from khgt_tf.pipeline.run_directory import format_flag_file
from khgt_tf.research.settings import TuneSettings
from khgt_tf.research.trials import Trial

_LOGGER = logging.getLogger(__name__)
_RANDOM_TRIALS = 5


@dataclasses.dataclass(frozen=True)
class TuningResult:
    """`best` holds the searched settings of the best trial, and `flag_file` all of its flags."""

    model: str
    flag_file: Path
    best: dict[str, Any]
    scores: list[float]  # Validation NDCG@10 of each trial. The first has the defaults.

    def __str__(self) -> str:
        if len(self.scores) == 1:
            return (
                f"\nOnly the defaults were tried, with a validation NDCG@10 of {self.scores[0]:.4f}"
                f", so {self.flag_file} has them. The same command continues the search."
            )
        return (
            f"\nThe best of {len(self.scores)} trials has a validation NDCG@10 of "
            f"{max(self.scores):.4f}, against {self.scores[0]:.4f} with the defaults. It was "
            "chosen on those events, so that value is optimistic. To test and export it:\n\n"
            f"  python -m {self.model}_tf.train --flagfile={self.flag_file}"
        )


class _DeadlineError(Exception):
    pass


def search_settings(search: TuneSettings, flags: dict[str, Any]) -> TuningResult:
    """Searches with Optuna's TPE sampler, and writes best.flags after each trial."""
    deadline = time.monotonic() + 60 * search.minutes
    base = Trial(search.model, search.recipe, flags | {"test_users": 0})
    directory, (settings, recipe) = base.get_output_directory("tuning"), base.parse_flags()
    split = settings.split or (settings.dataset and recipe.authors_split)
    if split == "none" and settings.validation_events is None:
        raise UserError("Tuning needs validation events. Give a --split that holds some out.")
    space = {
        name: sorted({*values, getattr(recipe, name)})
        for name, values in recipe.search.items()
        if name not in flags
    }
    if "dim" in space:
        space["dim"] = [dim for dim in space["dim"] if dim % flags.get("num_heads", 1) == 0]
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    # With a fixed seed, a second call proposes the same trials, and finds them done.
    sampler = optuna.samplers.TPESampler(seed=settings.seed, n_startup_trials=_RANDOM_TRIALS)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.enqueue_trial({name: each.index(getattr(recipe, name)) for name, each in space.items()})
    scores: dict[tuple[Any, ...], float] = {}
    result = None
    with contextlib.suppress(_DeadlineError), _interrupt_at(deadline):
        # Proposals that repeat cost no run. Many of them mean that the search has converged.
        while len(scores) != search.trials and len(study.trials) < 10 * (len(scores) + 1):
            if time.monotonic() > deadline:
                break
            proposal = study.ask()
            chosen = {
                k: each[proposal.suggest_int(k, 0, len(each) - 1)] for k, each in space.items()
            }
            if (key := tuple(chosen.values())) not in scores:
                _LOGGER.info(
                    "\nTrial %d: %s", len(scores) + 1, " ".join(format_flag_file(chosen).split())
                )
                scores[key] = _score_trial(
                    base.with_flags(**chosen), directory / "trials" / str(len(scores) + 1)
                )
                _LOGGER.info("Its validation NDCG@10 is %.4f.", scores[key])
                best = dict(zip(space, max(scores, key=scores.__getitem__), strict=True))
                kept = {name: value for name, value in flags.items() if name != "run_dir"}
                write_text(
                    directory / "best.flags",
                    format_flag_file({"recipe": search.recipe} | kept | best),
                )
                result = TuningResult(
                    search.model, directory / "best.flags", best, list(scores.values())
                )
            study.tell(proposal, scores[key])
    if result is None:
        raise UserError(
            f"No trial finished in --minutes={search.minutes:g}. The same command resumes."
        )
    return result


def _score_trial(trial: Trial, directory: Path) -> float:
    try:
        return float(trial.run(directory)[0]["validation"]["model"]["ndcg@10"])
    except DivergedError:
        return 0.0


@contextlib.contextmanager
def _interrupt_at(deadline: float) -> Iterator[None]:
    """Interrupts a trial at `deadline`. Outside the main thread, the last trial completes."""

    def raise_deadline_error(number: int, frame: object) -> NoReturn:
        raise _DeadlineError

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGALRM, raise_deadline_error)
    signal.setitimer(signal.ITIMER_REAL, max(0.001, deadline - time.monotonic()), 5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
