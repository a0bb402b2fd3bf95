"""The result of a run, in words and tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from khgt_tf.common.errors import escape_control_characters
from khgt_tf.datasets.validation import Check
from khgt_tf.evaluation.records import (
    EvaluationMetrics,
    MetricSlice,
    RunMetrics,
    get_main_part,
    get_method_metrics,
)
from khgt_tf.reporting.definitions import BASELINES, METRICS

_LABELS = {name: term.label for name, term in (METRICS | BASELINES).items()} | {"model": "Model"}
_PUBLISHED_LABELS = _LABELS | {"recall@20": "Recall@20", "precision@20": "Precision@20"}
_SLICE_NAMES = {
    "activity": "Users with {}",
    "novelty": "Items {}",
    "item_popularity": "{} items",
}


class Loss(NamedTuple):
    """A slice on which a baseline has a higher NDCG@10 than the model.

    Attributes:
        name: Describes the slice's users or items.
        pair_fraction: The slice's fraction of the held-out pairs.
        ndcg: The model's NDCG@10.
        baseline: The key of the slice's best baseline.
        baseline_ndcg: That baseline's NDCG@10.
        interval: The paired 95% interval of the difference.
    """

    name: str
    pair_fraction: float
    ndcg: float
    baseline: str
    baseline_ndcg: float
    interval: list[float]

    @property
    def is_clear(self) -> bool:
        """Whether the interval excludes 0."""
        return self.interval[1] < 0


def format_report(metrics: RunMetrics) -> str:
    """Formats what the train command prints."""
    part = get_main_part(metrics)
    if part is None:
        return f"{format_heading(metrics)}\n{format_verdict(part)}"
    table = format_table(part, select_columns(part))
    lines = [format_heading(metrics), format_scope(metrics), "", table, ""]
    remarks = list_remarks(part, metrics)
    return "\n".join([*lines, *remarks, *[""] * bool(remarks), *list_findings(part)])


def get_label(name: str) -> str:
    """Returns the display name of a metric, of a baseline or of "model"."""
    return _LABELS[name]


def select_columns(part: EvaluationMetrics) -> dict[str, str]:
    """Returns the labels of the model, the strongest baseline and popularity, by method."""
    best = part["best_baseline"]["name"] if "best_baseline" in part else "popularity"
    return {method: get_label(method) for method in ("model", best, "popularity")}


def tabulate_metrics(part: EvaluationMetrics, columns: Mapping[str, str]) -> list[list[str]]:
    """Returns a header and a row for each metric. `columns` maps each method to its label."""
    header = ["", *(f"{label} (95% interval)" for label in columns.values())]
    names = [name for name in METRICS if name in part["model"]]
    rows = [[get_label(name), *(_format_cell(part, m, name) for m in columns)] for name in names]
    return [header, *rows]


def format_table(part: EvaluationMetrics, columns: Mapping[str, str]) -> str:
    """Formats `tabulate_metrics` in aligned columns."""
    rows = tabulate_metrics(part, columns)
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def tabulate_checks(checks: Sequence[Check]) -> list[list[str]]:
    """Returns a header and a row for each of the promotion gate's checks."""
    rows = [
        [
            "passed" if check.passed else "FAILED",
            escape_control_characters(check.name),
            _format_number(check.value),
            f"{check.comparison} {_format_number(check.threshold)}",
        ]
        for check in checks
    ]
    return [["Promotion gate", "Check", "Value", "Required"], *rows]


def format_checks(checks: Sequence[Check]) -> str:
    """Formats the promotion gate's checks, each with its value and threshold."""
    rows = tabulate_checks(checks)[1:]
    width = max(len(row[1]) for row in rows)
    lines = [
        f"  {result}  {name:{width}}  {value:>10} {limit}" for result, name, value, limit in rows
    ]
    return "\n".join(["Promotion gate:", *lines])


def list_findings(part: EvaluationMetrics) -> list[str]:
    """Lists the verdicts against the strongest baseline and popularity, and then the losses."""
    lines = list_verdicts(part)
    if "best_baseline" in part:
        lines += [
            f"{loss.name} ({loss.pair_fraction:.0%} of pairs): "
            f"{'worse than' if loss.is_clear else 'not clearly worse than'} "
            f"{_name_baseline(loss.baseline)}, {loss.ndcg:.4f} against {loss.baseline_ndcg:.4f}."
            for loss in list_losses(part)
        ] or ["No baseline is ahead on any slice of the users or items."]
    return lines


def list_verdicts(part: EvaluationMetrics) -> list[str]:
    """Compares the model with the strongest baseline, and with popularity if that is another."""
    if "best_baseline" not in part:
        return [format_verdict(part)]
    verdict = format_best_baseline_verdict(part)
    low, high = part["intervals_95"]["difference"]["ndcg@10"]
    second = f"It is {_interpret_interval(low, high)} popularity ({low:+.4f} to {high:+.4f})."
    return [verdict] if part["best_baseline"]["name"] == "popularity" else [verdict, second]


def format_best_baseline_verdict(part: EvaluationMetrics) -> str:
    """Interprets the paired difference in NDCG@10 from the strongest baseline."""
    name, (low, high) = part["best_baseline"]["name"], part["best_baseline"]["interval_95"]
    return (
        f"By NDCG@10 the model is {_interpret_interval(low, high)} {_name_baseline(name)}, the "
        f"strongest baseline: {_get_ndcg(part, 'model'):.4f} against {_get_ndcg(part, name):.4f} "
        f"({low:+.4f} to {high:+.4f})."
    )


def list_losses(part: EvaluationMetrics) -> list[Loss]:
    """Lists the slices on which the model is behind the slice's best baseline, clear ones first."""
    losses = [
        Loss(
            name=_SLICE_NAMES[slicing].format(each["label"].partition(":")[0]).capitalize(),
            pair_fraction=each["pairs"] / part["pairs"],
            ndcg=_get_ndcg(each, "model"),
            baseline=best["name"],
            baseline_ndcg=_get_ndcg(each, best["name"]),
            interval=best["interval_95"],
        )
        for slicing, slices in part["groups"].items()
        for each in slices
        if (best := each["best_baseline"])["difference"] < 0
    ]
    return sorted(losses, key=lambda loss: not loss.is_clear)


def format_heading(metrics: RunMetrics) -> str:
    """Names the model and the protocol."""
    epochs = f", trained to epoch {metrics['epochs']}" if metrics["epochs"] else ""
    return (
        f"{metrics['model'].upper()}, recipe {metrics['recipe']}, split {metrics['split']}, "
        f"seen {metrics['seen']}, target {','.join(metrics['target'])}{epochs}."
    )


def format_scope(metrics: RunMetrics) -> str:
    """Says which events the main part's metrics are from."""
    part = get_main_part(metrics)
    assert part is not None
    name = "Test" if "test" in metrics else "Validation (which the model was tuned on)"
    if "warm_start" in metrics:
        name = f"The parent, {metrics['warm_start']}, on the events since"
    return f"{name}{', your own events' if part['supplied'] else ''}: {format_sizes(part)}"


def format_sizes(part: EvaluationMetrics) -> str:
    """States the numbers of users, pairs and items."""
    held_out_count = part.get("users_held_out", 0)
    sample = f" (a sample of the {held_out_count:,})" if held_out_count > part["users"] else ""
    return (
        f"{part['users']:,} users{sample} and {part['pairs']:,} pairs, "
        f"ranked over all {part['catalogue_items']:,} items."
    )


def list_remarks(part: EvaluationMetrics, metrics: RunMetrics | None = None) -> list[str]:
    """Lists the caveats of a part, and a run's warnings and published metrics."""
    lines = []
    if "candidates_per_user" in part:
        count = part.get("users_with_candidates", part["users"])
        users = f"each of {count:,} random users" if count < part["users"] else "each user"
        lines.append(
            f"Sampled metrics rank only {part['candidates_per_user']:.0f} candidates for {users}."
        )
    if part["unknown_users"]:
        lines.append(f"{part['unknown_users']:,} users were new, and got what is popular now.")
    if part["pairs_with_unknown_item"]:
        lines.append(
            f"Pairs with an unknown item, which are misses: {part['pairs_with_unknown_item']:,}."
        )
    if metrics:
        for name, published in metrics.get("published", {}).items():
            label, value = _PUBLISHED_LABELS[name], part["model"][name]
            lines.append(f"{label} is {value:.4f} here, and {published:.4f} in the paper.")
        lines += metrics.get("warnings", [])
    return lines


def format_verdict(part: EvaluationMetrics | None, baseline: str = "popularity") -> str:
    """Interprets the paired difference in NDCG@10 from `baseline`."""
    if part is None:
        return "Nothing was held out, so the model is not evaluated."
    low, high = part["intervals_95"]["difference"]["ndcg@10"]
    words = _interpret_interval(low, high)
    return f"By NDCG@10 the model is {words} {baseline} ({low:+.4f} to {high:+.4f})."


def _interpret_interval(low: float, high: float) -> str:
    return "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"


def _name_baseline(name: str) -> str:
    label = get_label(name)
    return label[0].lower() + label[1:]


def _get_ndcg(part: EvaluationMetrics | MetricSlice, method: str) -> float:
    return get_method_metrics(part, method)["ndcg@10"]


def _format_cell(part: EvaluationMetrics, method: str, name: str) -> str:
    bounds = part["intervals_95"][method].get(name)
    interval = f" ({bounds[0]:.4f}-{bounds[1]:.4f})" if bounds else ""
    return f"{get_method_metrics(part, method)[name]:.4f}{interval}"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or value.is_integer() else f"{value:.4f}"
