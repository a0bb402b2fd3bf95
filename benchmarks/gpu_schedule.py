"""Runs the whole training schedule of a published recipe on a GPU, through JAX.

  python -m benchmarks.gpu_schedule export runs/yelp khgt --dataset=yelp --recipe=reference
  python -m benchmarks.gpu_schedule train runs/yelp --snapshot_epochs 10 30 60
  python -m benchmarks.gpu_schedule evaluate runs/yelp

`export` needs TensorFlow, and takes the flags of the model's train command as --name=value. It
writes the package's forward and backward pass as StableHLO, its batch sampler and learning rates,
and the results of its first steps on the CPU. `train` needs JAX, NumPy, SciPy, pandas and this
checkout. It applies Adam to that program's gradients, fails unless its first steps agree with the
CPU's, and writes snapshots of the weights as float16. `evaluate` needs TensorFlow again, and scores
each snapshot on the test events with the package's evaluator.
"""

import abc
import argparse
import concurrent.futures
import contextlib
import copy
import dataclasses
import gzip
import importlib.abc
import importlib.machinery
import json
import pickle
import sys
import time
import types
from pathlib import Path

import numpy as np

from benchmarks.gpu_step import (
    compile_program,
    compute_relative_error,
    read_arrays,
    subsample_values,
    write_program,
)
from benchmarks.learning_curve import build_evaluation, build_model, parse_flags

_CHECKED_STEP_COUNT = 5
_LOSS_TOLERANCE = 1e-3  # A GPU multiplies float32 matrices with 10 mantissa bits of each factor.
# Adam normalizes each element, which amplifies the rounding error of a gradient near zero.
_UPDATE_TOLERANCE = 5e-2
_SAMPLER_THREAD_COUNT = 8
_STUBBED_PACKAGES = ("duckdb", "python_calamine", "tensorflow", "tensorflow_gnn", "tf_keras")


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Everything that `train` needs beside the program and its captured arguments.

    Attributes:
        sample_batch: From a step, a replica index and a replica count to the program's batch.
        steps_per_epoch: The number of steps in an epoch.
        learning_rates: float32 [step count].
        adam: The optimizer's beta_1, beta_2 and epsilon.
        loss_names: The program's first outputs. The gradients follow them.
        weight_indices: Each trainable weight's index among the captured arguments.
        table_config: For HNB, the arguments of `Hnb`, whose table is the only captured argument.
        expected_losses: float [_CHECKED_STEP_COUNT, loss count], from the CPU.
        expected_updates: A subsample of each weight's change over those steps.
    """

    sample_batch: object
    steps_per_epoch: int
    learning_rates: np.ndarray
    adam: tuple[float, float, float]
    loss_names: list[str]
    weight_indices: list[int]
    table_config: dict | None
    expected_losses: np.ndarray
    expected_updates: list[np.ndarray]


def read_flags(directory):
    """Returns the flags that `export` was given."""
    return json.loads((directory / "flags.json").read_text())


def build_whole_graph_gradients(task):
    """Returns KHGT's compiled pass as a function of the examples alone.

    The last layer runs over all nodes, rather than the examples' nodes. The loss is the same, and
    the program's shapes and graph arguments are then the same in every step.
    """
    import tensorflow as tf

    from khgt_tf.graph.neighborhoods import gather_neighborhood
    from khgt_tf.model.published.subgraphs import Subgraph
    from khgt_tf.model.published.task import Batch
    from khgt_tf.training.step import build_gradient_function

    if task.graph is None:
        raise SystemExit("Subgraph sampling is not supported: raise --memory_gib.")
    neighborhoods = {
        name: gather_neighborhood(task.adjacency, name, np.arange(size), task.row_widths)
        for name, size in task.adjacency.sizes.items()
    }
    neighborhoods = tf.nest.map_structure(tf.constant, neighborhoods)
    subgraph = Subgraph({}, neighborhoods, neighborhoods)
    compute_gradients = build_gradient_function(task, compiled=False)
    return tf.function(
        lambda examples: compute_gradients(Batch(examples, subgraph)),
        jit_compile=True,
        autograph=False,
    )


def detach_sampler(task):
    """Returns HNB's `sample_batch`, bound to a copy of `task` that can be pickled."""
    detached = copy.copy(task)
    detached.network = detached.optimizer = None
    detached.data = types.SimpleNamespace(seed=task.data.seed)
    return detached.sample_batch


def export_schedule(directory):
    """Writes program.mlir.xz, captures.npz and schedule.pickle.gz."""
    _, recipe, _, task = build_model(read_flags(directory))
    import tensorflow as tf

    from khgt_tf.training.step import build_gradient_function, build_step_function

    if recipe.model == "khgt":
        compute_gradients, sample_batch = build_whole_graph_gradients(task), task.sampler.sample
        table_config = None
    else:
        compute_gradients, sample_batch = build_gradient_function(task), detach_sampler(task)
        table_config = task.network.get_config()
    batch, weights = sample_batch(0, 0, 1), task.network.trainable_weights
    arguments = write_program(directory / "program.mlir.xz", compute_gradients, batch)
    captures = arguments[len(tf.nest.flatten(batch)) :]
    # HNB's initial table is large and incompressible, so `train` generates it from its seed.
    np.savez_compressed(directory / "captures", *([] if table_config else captures))

    initial_values = [subsample_values(weight) for weight in weights]
    run_step = build_step_function(task, tf.distribute.get_strategy())
    losses = [run_step(step) for step in range(_CHECKED_STEP_COUNT)]
    loss_names, config = sorted(losses[0]), task.optimizer.get_config()
    capture_indices = {id(capture): index for index, capture in enumerate(captures)}
    steps = tf.range(recipe.epochs * task.steps_per_epoch)
    schedule = Schedule(
        sample_batch=sample_batch,
        steps_per_epoch=task.steps_per_epoch,
        learning_rates=task.optimizer.learning_rate(steps).numpy(),
        adam=tuple(float(config[name]) for name in ("beta_1", "beta_2", "epsilon")),
        loss_names=loss_names,
        weight_indices=[capture_indices.get(id(weight)) for weight in weights],
        table_config=table_config,
        expected_losses=np.array([[terms[name] for name in loss_names] for terms in losses]),
        expected_updates=[
            subsample_values(weight) - initial
            for weight, initial in zip(weights, initial_values, strict=True)
        ],
    )
    with gzip.open(directory / "schedule.pickle.gz", "wb", compresslevel=1) as file:
        pickle.dump(schedule, file)


class _StubType(abc.ABCMeta):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Stub


class _Stub(metaclass=_StubType):
    """Any attribute of a stubbed package: it can be subclassed or called, and does nothing."""

    def __init__(self, *args, **kwargs):
        pass

    def __call__(self, *args, **kwargs):
        return self

    def __getattr__(self, name):
        return getattr(_Stub, name)


class _StubImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stubs `_STUBBED_PACKAGES`, which the samplers' modules import but the samplers never call."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in _STUBBED_PACKAGES:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(_Stub, name)


@contextlib.contextmanager
def stub_packages():
    """Stubs the imports of `_STUBBED_PACKAGES`, and hides the stubs from JAX afterwards."""
    importer = _StubImporter()
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        for name in [name for name in sys.modules if importer.find_spec(name, None)]:
            del sys.modules[name]


def read_schedule(directory):
    """Returns the `Schedule` and the program's captured arguments, without TensorFlow."""
    captures = read_arrays(directory / "captures.npz")
    with stub_packages(), gzip.open(directory / "schedule.pickle.gz") as file:
        schedule = pickle.load(file)
        if schedule.table_config:
            from hnb_tf.model import Hnb

            Hnb(**schedule.table_config, initializer=captures.append)
    return schedule, captures


def build_adam(beta_1, beta_2, epsilon, *, is_sparse):
    """Returns a compiled function from the state, gradients, rate and step to the next state.

    The state is a list of (weight, first moment, second moment). With `is_sparse` it follows
    `LazyAdam` on one table, and otherwise Keras's legacy Adam, which has TensorFlow 1's form.
    """
    import jax
    import jax.numpy as jnp

    def update_moments(first, second, gradient):
        return (
            beta_1 * first + (1 - beta_1) * gradient,
            beta_2 * second + (1 - beta_2) * gradient**2,
        )

    def update_dense(state, gradient, rate):
        first, second = update_moments(*state[1:], gradient)
        return state[0] - rate * first / (jnp.sqrt(second) + epsilon), first, second

    def update_rows(state, values, indices, rate):
        gradient = jnp.zeros_like(state[0]).at[indices].add(values)
        has_gradient = jnp.zeros((len(gradient), 1), bool).at[indices].set(True)
        first, second = update_moments(*state[1:], gradient)
        updated = state[0] - rate * first * jax.lax.rsqrt(second + epsilon**2), first, second
        return tuple(jnp.where(has_gradient, *pair) for pair in zip(updated, state, strict=True))

    def apply_gradients(states, gradients, learning_rate, step):
        correction = jnp.sqrt(1 - beta_2 ** (step + 1.0)) / (1 - beta_1 ** (step + 1.0))
        rate = (learning_rate * correction).astype(jnp.float32)
        if is_sparse:
            return [update_rows(states[0], *gradients[:2], rate)]
        return [update_dense(*pair, rate) for pair in zip(states, gradients, strict=True)]

    return jax.jit(apply_gradients)


def check_first_steps(schedule, losses, initial_weights, weights):
    """Returns the relative errors of the losses and the weight updates, or exits if too large."""
    updates = [
        subsample_values(weight) - subsample_values(initial)
        for weight, initial in zip(weights, initial_weights, strict=True)
    ]
    errors = {
        "loss_error": float(np.abs(np.array(losses) / schedule.expected_losses - 1).max()),
        "update_error": compute_relative_error(
            np.concatenate(updates), np.concatenate(schedule.expected_updates)
        ),
    }
    if not (errors["loss_error"] < _LOSS_TOLERANCE and errors["update_error"] < _UPDATE_TOLERANCE):
        raise SystemExit(f"The first {len(losses)} steps differ from the CPU's: {errors}.")
    return errors


def train_schedule(directory, snapshot_epochs, time_limit):
    """Trains or resumes, and writes weights-<epoch>.npz at `snapshot_epochs` and the last epoch.

    After `time_limit` seconds it ends the epoch and writes checkpoint.npz.
    """
    deadline, checkpoint = time.monotonic() + time_limit, directory / "checkpoint.npz"
    schedule, captures = read_schedule(directory)
    import jax

    program = compile_program(directory / "program.mlir.xz")
    apply_gradients = build_adam(*schedule.adam, is_sparse=bool(schedule.table_config))
    # A weight that the loss never reads is not an argument, and its gradient is zero.
    initial_weights = [
        np.zeros(len(update), np.float32) if index is None else captures[index]
        for index, update in zip(schedule.weight_indices, schedule.expected_updates, strict=True)
    ]
    states, completed_epochs = [(w, 0 * w, 0 * w) for w in initial_weights], 0
    if checkpoint.exists():
        completed_epochs, *arrays = read_arrays(checkpoint)
        states = jax.tree.unflatten(jax.tree.structure(states), arrays)
    states, captures = jax.device_put((states, captures), jax.devices()[0])
    loss_count, epoch_steps = len(schedule.loss_names), schedule.steps_per_epoch
    epoch_count = len(schedule.learning_rates) // epoch_steps
    sampler = concurrent.futures.ThreadPoolExecutor(_SAMPLER_THREAD_COUNT)

    def sample_arrays(step):
        return jax.device_put(jax.tree.leaves(schedule.sample_batch(step, 0, 1)))

    def log_record(record):
        print(json.dumps(record), flush=True)
        with (directory / "training.jsonl").open("a") as file:
            print(json.dumps(record), file=file)

    for epoch in range(completed_epochs + 1, epoch_count + 1):
        start, losses = time.monotonic(), []
        steps = range((epoch - 1) * epoch_steps, epoch * epoch_steps)
        for step, batch in zip(steps, sampler.map(sample_arrays, steps), strict=True):
            for index, state in zip(schedule.weight_indices, states, strict=True):
                if index is not None:
                    captures[index] = state[0]
            outputs = program.execute([*batch, *captures])
            losses.append(outputs[:loss_count])
            rate = schedule.learning_rates[step]
            states = apply_gradients(states, outputs[loss_count:], rate, step)
            if step + 1 == _CHECKED_STEP_COUNT:
                weights = [state[0] for state in states]
                errors = check_first_steps(schedule, losses, initial_weights, weights)
                log_record({"device": jax.devices()[0].device_kind, **errors})
        mean_losses = np.mean(jax.device_get(losses), axis=0).tolist()
        log_record(
            {"epoch": epoch, "seconds": round(time.monotonic() - start, 3)}
            | dict(zip(schedule.loss_names, mean_losses, strict=True))
        )
        if epoch in (*snapshot_epochs, epoch_count):
            weights = [np.asarray(state[0]).astype(np.float16) for state in states]
            np.savez_compressed(directory / f"weights-{epoch:03}", *weights)
        if epoch < epoch_count and time.monotonic() > deadline:
            np.savez(checkpoint, epoch, *jax.tree.leaves(states))
            raise SystemExit(f"Stopped after epoch {epoch}. The same command resumes.")


def evaluate_snapshots(directory):
    """Prints each snapshot's test metrics, and writes them to curve.jsonl."""
    if not (paths := sorted(directory.glob("weights-*.npz"))):
        raise SystemExit(f"{directory} has no weights-*.npz: run the train command first.")
    inputs, recipe, model, task = build_model(read_flags(directory))
    evaluate, lines = build_evaluation(inputs, recipe, model), []
    for path in paths:
        for weight, values in zip(task.network.trainable_weights, read_arrays(path), strict=True):
            weight.assign(values.astype(np.float32))
        lines += evaluate(int(path.stem.removeprefix("weights-")))
    (directory / "curve.jsonl").write_text("".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    export, train, evaluate = map(commands.add_parser, ("export", "train", "evaluate"))
    for command in (export, train, evaluate):
        command.add_argument("directory", type=Path)
    export.add_argument("model", choices=("khgt", "hnb"))
    export.add_argument("flags", nargs=argparse.REMAINDER)
    train.add_argument("--snapshot_epochs", type=int, nargs="+", default=())
    train.add_argument("--time_limit", type=float, default=float("inf"), help="in seconds")
    arguments = parser.parse_args()
    directory = arguments.directory
    if arguments.command == "export":
        directory.mkdir(parents=True)
        flags = parse_flags(arguments.flags) | {"model": arguments.model}
        (directory / "flags.json").write_text(json.dumps(flags))
        export_schedule(directory)
    elif arguments.command == "train":
        train_schedule(directory, arguments.snapshot_epochs, arguments.time_limit)
    else:
        evaluate_snapshots(directory)


if __name__ == "__main__":
    main()
