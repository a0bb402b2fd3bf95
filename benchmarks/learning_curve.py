"""Trains a published recipe on a paper's dataset, and records its test metrics as it learns.

  python -m benchmarks.learning_curve runs/yelp khgt --dataset=yelp
  python -m benchmarks.learning_curve --interval=5 runs/book hnb --dataset=amazon-book --l2=0.001

Flags after the model's name are those of its train command, as --name=value. The steps are that
command's with --split=none. The same command resumes, also with a larger --epochs. The metrics go
to curve.jsonl, and nothing is chosen by them.
"""

import argparse
import contextlib
import dataclasses
import json
import time
from pathlib import Path

from benchmarks.gpu_step import create_untrained_model, get_recipes


def parse_flags(words):
    """Parses --name=value words. A value is JSON if it can be, and otherwise a string."""
    flags = {}
    for word in words:
        name, _, flags[name] = word.removeprefix("--").partition("=")
        with contextlib.suppress(json.JSONDecodeError):
            flags[name] = json.loads(flags[name])
    return flags


def build_model(flags):
    """Returns the run inputs, the recipe, the untrained model and its task.

    Args:
        flags: "model", and the flags of its train command.
    """
    from khgt_tf.cli import silence_tensorflow
    from khgt_tf.config.settings import parse_training_flags
    from khgt_tf.datasets.training_data import TrainingData
    from khgt_tf.pipeline.inputs import read_inputs

    silence_tensorflow()
    flags = flags | {"split": "none"}
    recipes, recipe_name = get_recipes(flags.pop("model")), flags.pop("recipe", "reference")
    if recipe_name not in ("reference", "paper"):
        raise SystemExit(f"--recipe must be reference or paper; got {recipe_name}.")
    settings, recipe = parse_training_flags(recipes, recipe_name, flags)
    inputs = read_inputs(settings, recipe, None)
    if not inputs.split.test:
        raise SystemExit("No test events: pass --test_events, or a --dataset that has them.")
    data = TrainingData(
        inputs.split.train,
        inputs.sources.items,
        inputs.target_spec,
        settings.seed,
        inputs.sources.relations,
    )
    return inputs, recipe, *create_untrained_model(recipe, data)


def sample_authors_candidates(inputs):
    """Samples lists whose negatives are any items without the user's target behavior."""
    from khgt_tf.datasets.splits import Split
    from khgt_tf.evaluation.candidates import sample_candidates

    log, target_spec = inputs.split.train, inputs.target_spec
    is_target = target_spec.is_target(log)
    # Unlike `EventLog.take`, this keeps the items that have no target event.
    columns = ("users", "items", "behaviors", "times")
    targets = dataclasses.replace(log, **{name: getattr(log, name)[is_target] for name in columns})
    split = Split(targets, None, inputs.split.test)
    return sample_candidates(split, target_spec, inputs.settings.split_seed)


def build_evaluation(inputs, recipe, model):
    """Returns a function from an epoch to JSON lines, with the model's current test metrics.

    KHGT has a line for each of two protocols. "any" excludes every item that the user interacted
    with from the lists and the negatives. "target" excludes only the user's target items, as the
    authors' code does.
    """
    from khgt_tf.datasets.training_data import HeldOutData
    from khgt_tf.evaluation.evaluator import Evaluator
    from khgt_tf.evaluation.metrics import compute_interval
    from khgt_tf.evaluation.protocols import LIST_LENGTH, collect_user_metrics
    from khgt_tf.inference.context import RecommenderContext
    from khgt_tf.ranking.state import RankerState
    from khgt_tf.retrieval.exact import build_exact_recommender

    log, protocols = inputs.split.train, {}
    candidates_by_seen = {"target": None}
    if recipe.model == "khgt":
        candidates_by_seen = {"target": sample_authors_candidates(inputs), "any": inputs.candidates}
    for seen, candidates in candidates_by_seen.items():
        target_spec = dataclasses.replace(inputs.target_spec, seen=seen)
        held_out, seed = HeldOutData(log, inputs.split.test), inputs.settings.seed
        evaluator = Evaluator(held_out, target_spec, seed=seed, candidates=candidates)
        protocols[seen] = evaluator, RecommenderContext(log, log, target_spec)

    def evaluate(epoch):
        ranker, lines = model.build_ranker(log, RankerState()), []
        for seen, (evaluator, context) in protocols.items():
            recommender = build_exact_recommender(ranker, context)
            result = evaluator.rank_test_users(recommender, LIST_LENGTH)
            metrics = collect_user_metrics(evaluator, result)
            record = {"epoch": epoch, "seen": seen}
            record["means"] = {name: float(values.mean()) for name, values in metrics.items()}
            print(json.dumps(record), flush=True)
            intervals = {name: compute_interval(values) for name, values in metrics.items()}
            lines.append(json.dumps(record | {"intervals_95": intervals}) + "\n")
        return lines

    return evaluate


def record_curve(directory, flags, interval):
    """Trains or resumes, and appends to curve.jsonl every `interval` epochs and after the last."""
    inputs, recipe, model, task = build_model(flags)
    import tensorflow as tf

    from khgt_tf.training.checkpoints import Checkpoints
    from khgt_tf.training.step import build_multi_step_function

    evaluate, epoch_steps = build_evaluation(inputs, recipe, model), task.steps_per_epoch
    task.plan_training(recipe.epochs)
    task.optimizer._create_all_weights(task.network.trainable_weights)
    checkpoints = Checkpoints(task, directory / "checkpoints")
    progress = checkpoints.restore()
    take_steps = build_multi_step_function(task, tf.distribute.get_strategy())
    for epoch in range(progress.step // epoch_steps + 1, recipe.epochs + 1):
        start = time.process_time()
        losses = take_steps(range(progress.step, progress.step + epoch_steps))
        print(f"Epoch {epoch}: {losses}, {time.process_time() - start:.0f} CPU s", flush=True)
        if epoch % interval == 0 or epoch == recipe.epochs:
            with (directory / "curve.jsonl").open("a") as file:
                file.writelines(evaluate(epoch))
        progress.step += epoch_steps
        checkpoints.save(progress)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interval", type=int, default=5, help="epochs between evaluations")
    parser.add_argument("directory", type=Path)
    parser.add_argument("model", choices=("khgt", "hnb"))
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    flags = parse_flags(arguments.flags) | {"model": arguments.model}
    record_curve(arguments.directory, flags, arguments.interval)


if __name__ == "__main__":
    main()
