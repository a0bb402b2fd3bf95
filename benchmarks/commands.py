"""Times each command and each function of a loaded model, on one finished run.

  python -m benchmarks.commands runs/shop log.csv next_week.csv

The log is the run's, and the last file has later events. A command's time includes starting
Python and TensorFlow. A function's is that of its first call, and then of its second.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import khgt_tf
from benchmarks.compare import run_timed
from khgt_tf.cli import silence_tensorflow

BATCH_USER_COUNT, PAIRS_PER_USER = 2000, 50


def measure_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_functions(model, users, pairs, later_events):
    user, item = users[0], pairs["item_id"][0]
    functions = {
        "recommend, one user": lambda: model.recommend([user]),
        f"recommend, {len(users):,} users": lambda: model.recommend(users),
        "recommend, the same with events": lambda: model.recommend(users, events=later_events),
        f"score, {len(pairs):,} pairs": lambda: model.score(pairs),
        "similar_items": lambda: model.similar_items([item]),
        "bought_together": lambda: model.bought_together([item]),
        "top_users": lambda: model.top_users(item),
        "explain": lambda: model.explain(user, item),
    }
    for name, function in functions.items():
        first, second = measure_seconds(function), measure_seconds(function)
        print(f"| {name} | {first:.2f}, then {second:.2f} |", flush=True)


def time_commands(arguments, user, item, directory):
    model = f"--model={arguments.run_dir}"
    commands = {
        "inspect": [f"--events={arguments.events}"],
        "recommend": [model, f"--users={user}"],
        "explain": [model, f"--user={user}", f"--item={item}"],
        "evaluate": [model, f"--events={arguments.later_events}", "--skip_known"],
        "publish": [model, f"--export_dir={directory}", "--top_k=50"],
    }
    for name, flags in commands.items():
        _, cost = run_timed(sys.executable, "-m", f"khgt_tf.{name}", *flags)
        print(f"| python -m khgt_tf.{name} | {cost['seconds']:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run_dir", "events", "later_events"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    silence_tensorflow()
    start = time.perf_counter()
    model = khgt_tf.load(arguments.run_dir)
    print(f"| Call | Seconds |\n|---|---|\n| load | {time.perf_counter() - start:.1f} |")
    random = np.random.default_rng(0)
    users = random.permutation(model.user_ids)[:BATCH_USER_COUNT]
    items = random.choice(model.item_ids, len(users) * PAIRS_PER_USER)
    pairs = pd.DataFrame({"user_id": users.repeat(PAIRS_PER_USER), "item_id": items})
    time_functions(model, users, pairs, arguments.later_events)
    with tempfile.TemporaryDirectory() as directory:
        time_commands(arguments, users[0], items[0], directory)


if __name__ == "__main__":
    main()
