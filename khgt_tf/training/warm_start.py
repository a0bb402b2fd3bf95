"""Storing a model's weights in a version, and loading them into a model of a later log."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import NDArray

from khgt_tf.common.arrays import Floats, Ints
from khgt_tf.common.errors import UserError
from khgt_tf.common.variables import read_values
from khgt_tf.datasets.ids import canonicalize_ids
from khgt_tf.ranking.state import RankerState
from khgt_tf.training.interfaces import TrainingTask

WEIGHTS_FILE = "weights.npz"
MIN_HALF_PRECISION_SIZE = 1 << 22  # In values.
_RIDGE_WEIGHT = 1.0
# Format 3 stores the ranker under "calibration/", and HNB's under these names where they differ.
# KHGT's is never read, since its recipe has another revision.
_FORMAT3_RANKER_NAMES = {
    "even": "mean_pooling",
    "stranger": "cold_start_pooling",
    "own": "user_embedding",
    "recent": "recency_pooling",
    "targets": "target_pooling",
    "trend": "trending",
    "smoothing": "neighbor_smoothing",
    "flatten": "whitening_exponent",
}


def collect_weights(task: TrainingTask[Any], state: RankerState) -> dict[str, NDArray[Any]]:
    """Returns the arrays of `WEIGHTS_FILE`: weights and their rows' ids by name, and the ranker."""
    weights = task.network.get_unsharded_weights()
    return {
        **{f"weight/{name}": _read_compactly(weight) for name, weight in weights.items()},
        # As JSON, since NumPy would pad every id to the longest.
        **{
            f"ids/{name}": np.array(json.dumps(list(ids)).encode())
            for name, ids in _get_row_ids(task).items()
        },
        **{f"ranker/{name}": values for name, values in state.weights.items()},
        "ranker/behavior_names": np.array(state.behavior_names, str),
        "ranker/feature_names": np.array(state.feature_names, str),
    }


def load_warm_start_weights(task: TrainingTask[Any], directory: Path) -> RankerState:
    """Assigns the stored weights to `task`'s network, and returns the stored ranker.

    Embedding rows are matched by id, so nothing remains of a user or item that the log lacks.

    Raises:
        UserError: If `WEIGHTS_FILE` in `directory` is damaged, or does not fit the network.
    """
    try:
        with np.load(directory / WEIGHTS_FILE) as stored:
            assign_weights(task, stored)
            return _read_ranker_state(stored)
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{directory / WEIGHTS_FILE} is damaged or does not fit this model. "
            "Train without --warm_start."
        ) from error


def assign_weights(task: TrainingTask[Any], stored: Mapping[str, NDArray[Any]]) -> None:
    """Assigns the weights of `collect_weights` to the network of a task on another log."""
    row_ids, is_format3 = _get_row_ids(task), "weight/0" in stored
    for position, (name, weight) in enumerate(task.network.get_unsharded_weights().items()):
        key = position if is_format3 else name
        values = stored[f"weight/{key}"].astype(np.float32, copy=False)
        if name in row_ids:
            stored_ids = pd.Index(json.loads(stored[f"ids/{key}"].item()))
            stored_rows = _match_rows(stored_ids, row_ids[name], is_format3=is_format3)
            values = _align_embeddings(values, stored_rows, read_values(weight))
        weight.assign(values)


def _read_compactly(weight: tf.Variable) -> Floats:
    """A large table is rounded to float16, an error that further training outweighs."""
    values = read_values(weight)
    fits = values.size >= MIN_HALF_PRECISION_SIZE and max(values.max(), -values.min()) < 1e4
    return values.astype(np.float16) if fits else values


def _match_rows(stored_ids: pd.Index, ids: pd.Index, *, is_format3: bool) -> Ints:
    """Each id's stored row, or -1."""
    rows = stored_ids.get_indexer(ids)
    if is_format3:
        # It kept ids as they were written. HNB's have a one-letter prefix.
        prefixed = stored_ids.str[:1] + canonicalize_ids(stored_ids.str[1:])
        for spellings in (canonicalize_ids(stored_ids), prefixed):
            first_rows = np.flatnonzero(~spellings.duplicated())
            matches = spellings[first_rows].get_indexer(ids)
            rows = np.where((rows < 0) & (matches >= 0), first_rows[matches], rows)
    return rows


def _read_ranker_state(stored: Mapping[str, NDArray[Any]]) -> RankerState:
    arrays = {}
    for key in stored:
        group, _, name = key.partition("/")
        if group == "ranker":
            arrays[name] = stored[key]
        elif group == "calibration":
            arrays[_FORMAT3_RANKER_NAMES.get(name, name)] = stored[key]
    behavior_names, feature_names = (
        tuple(map(str, arrays.pop(name, ()))) for name in ("behavior_names", "feature_names")
    )
    return RankerState(arrays, behavior_names, feature_names)


def _align_embeddings(stored: Floats, stored_rows: Ints, initial: Floats) -> Floats:
    """Takes the stored rows, and maps new ids' rows into their basis by ridge regression."""
    is_stored = stored_rows >= 0
    inputs, targets = initial[is_stored], stored[stored_rows[is_stored]]
    prior = _RIDGE_WEIGHT * np.eye(initial.shape[1])  # Toward the identity.
    transform = np.linalg.solve(inputs.T @ inputs + prior, inputs.T @ targets + prior)
    aligned: Floats = initial @ transform.astype(np.float32)
    aligned[is_stored] = targets
    return aligned


def _get_row_ids(task: TrainingTask[Any]) -> dict[str, pd.Index]:
    names = {id(weight): name for name, weight in task.network.get_unsharded_weights().items()}
    return {names[id(table)]: ids for table, ids in task.get_embedding_ids()}
