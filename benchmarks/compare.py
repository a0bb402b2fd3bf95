"""Runs our recipes and their peers on frozen splits, and prints accuracy, time and memory.

  python -m benchmarks.compare DATA --scorer=score.py --peer_python=peers/bin/python
  python -m benchmarks.compare DATA --scorer=score.py --peer_python=peers/bin/python --live

Each method sees only train.csv.gz, and runs in a process of its own. --live splits that file in
time instead, and predicts each test event from the live events before it: see `live_events.py`.

Our results are kept in --results, so the command resumes where it stopped; delete that file after
changing the model. The peers' results are kept in --peer_cache, by their data and flags. A peer's
time includes choosing its settings, and ours includes validation, evaluation and the export.
"""

import argparse
import gzip
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.live_events import write_live_split
from khgt_tf.datasets.reading import read_events
from khgt_tf.datasets.splits import make_split
from khgt_tf.datasets.target import resolve_target_spec
from khgt_tf.datasets.writing import write_csv
from khgt_tf.evaluation.candidates import get_relevant_pairs

HERE = Path(__file__).parent
PEER_REVISION = 1  # Raise it when a peer changes, so that its cached results are not used.
PEERS = {
    "popularity": "Popularity",
    "trending": "Trending",
    "touched": "Own items",
    "als": "ALS",
    "bm25": "BM25",
    "ease": "EASE",
    "sasrec": "SASRec",
}
OWN_METHODS = {
    "tuned": [],
    "network": ["--parts=network"],
    "evidence": ["--parts=evidence"],
    "reference": ["--recipe=reference"],
    "item_knn": ["--recipe=item_knn"],
}
LABELS = PEERS | {method: f"Ours, {method}" for method in OWN_METHODS}


def run_timed(*command, **environment):
    """The command's output, and its elapsed seconds, CPU seconds and peak memory."""
    start = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"Failed: {command}")
    return output, {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "gib": usage.ru_maxrss / 2**20,
    }


def read_training_log(data, flags):
    """Returns the events of train.csv.gz and their target, as the train command resolves it."""
    log = read_events(data / "train.csv.gz")
    target = flags["target"].split(",") if "target" in flags else ()
    return log.events, resolve_target_spec(log, target, flags["seen"])[0]


def run_ours(method, data, flags, work_directory):
    run_dir, output = work_directory / "run", f"--output={work_directory / 'recs.csv'}"
    flags = {**flags, "events": data / "train.csv.gz", "run_dir": run_dir}
    argv = [f"--{name}={value}" for name, value in flags.items()]
    # The table is to show a poor model's accuracy, even if the gate would reject it.
    train = [sys.executable, "-m", "khgt_tf.train", "--force"]
    _, cost = run_timed(*train, *argv, *OWN_METHODS[method])
    if (data / "requests.csv.gz").exists():
        run_timed(
            sys.executable, "-m", "benchmarks.live_events", data, f"--model={run_dir}", output
        )
        return cost
    recommend = [sys.executable, "-m", "khgt_tf.recommend", f"--model={run_dir}"]
    _, list_cost = run_timed(*recommend, "--all_users", "--k=20", output)
    if (candidates := data / "candidates.csv.gz").exists():
        run_timed(*recommend, f"--pairs={candidates}", f"--output={work_directory / 'scores.csv'}")
    return cost | {"all_users_seconds": list_cost["seconds"]}


def run_peer(method, data, flags, work_directory, peer_python):
    log, target_spec = read_training_log(data, flags)
    split = make_split(log, target_spec, method=flags["split"], seed=0)
    write_csv([split.get_test_history().to_frame()], work_directory / "fit.csv")
    write_csv([get_relevant_pairs(split.test, target_spec)], work_directory / "validation.csv")
    argv = [method, data, work_directory, ",".join(target_spec.target), target_spec.seen]
    # implicit runs its own threads, and asks for BLAS to run none.
    environment = {"OPENBLAS_NUM_THREADS": "1"} if method in ("als", "bm25") else {}
    output, cost = run_timed(peer_python, HERE / "peers.py", *argv, **environment)
    return cost | json.loads(output.splitlines()[-1])


def measure_method(method, data, flags, arguments):
    """Runs one method, and returns its cost and the independent scorer's metrics."""
    with tempfile.TemporaryDirectory() as scratch:
        work_directory = Path(scratch)
        if method in OWN_METHODS:
            cost = run_ours(method, data, flags, work_directory)
        else:
            cost = run_peer(method, data, flags, work_directory, arguments.peer_python)
        files = ["--recommendations", work_directory / "recs.csv"]
        if (work_directory / "scores.csv").exists():
            files += ["--scores", work_directory / "scores.csv"]
        scores, _ = run_timed(sys.executable, arguments.scorer, data, *files)
    return cost | json.loads(scores)


def compute_cache_key(data, flags):
    """A digest of everything that a peer's result depends on."""
    settings = [PEER_REVISION, *(flags.get(name) for name in ("target", "seen", "split"))]
    digest = hashlib.sha256(json.dumps(settings).encode())
    for path in sorted(data.glob("*.csv.gz")):
        digest.update(gzip.decompress(path.read_bytes()))
    return digest.hexdigest()[:16]


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1))


def update_results(results, name, data, flags, arguments):
    """Runs the requested methods that have no result yet, and adds all cached peers."""
    row, key = results.setdefault(name, {}), compute_cache_key(data, flags)
    for method in LABELS:
        is_requested = method in arguments.methods
        if method in PEERS:
            path = arguments.peer_cache / f"{name}-{method}-{key}.json"
            if is_requested and not path.exists():
                write_json(path, measure_method(method, data, flags, arguments))
            row.pop(method, None)
            if path.exists():
                row[method] = json.loads(path.read_text())
        elif is_requested and method not in row:
            row[method] = measure_method(method, data, flags, arguments)
        write_json(arguments.results, results)


def get_label(method, result):
    return LABELS[method] + ("" if result.get("converged", True) else ", not converged")


def format_best_peer(row):
    best = max((m for m in PEERS if m in row), key=lambda m: row[m]["ndcg@10"], default=None)
    return f"{row[best]['ndcg@10']:.4f} ({get_label(best, row[best])})" if best else ""


def format_tables(results):
    """Markdown tables with a column for each dataset. The first names each one's best peer."""
    formats = {
        "NDCG@10": ("ndcg@10", ".4f"),
        "Sampled HR@10": ("sampled_hr@10", ".3f"),
        "Sampled NDCG@10": ("sampled_ndcg@10", ".3f"),
        "Recall@20": ("recall@20", ".4f"),
        "CPU seconds": ("cpu_seconds", ".0f"),
        "Elapsed seconds": ("seconds", ".0f"),
        "Peak GiB": ("gib", ".1f"),
    }
    tables = []
    for title, (key, spec) in formats.items():
        rows = {
            label: [
                format(row[method][key], spec) if key in row.get(method, ()) else ""
                for row in results.values()
            ]
            for method, label in LABELS.items()
        }
        if key == "ndcg@10":
            rows["Best peer"] = [format_best_peer(row) for row in results.values()]
        lines = [f"| {label} | {' | '.join(row)} |" for label, row in rows.items() if any(row)]
        header = [f"| {title} | {' | '.join(results)} |", f"|{'---|' * (len(results) + 1)}"]
        tables += ["\n".join([*header, *lines])] if lines else []
    return "\n\n".join(tables)


def plot_accuracy_against_time(results, path):
    """Draws a panel for each dataset, with a point for each method."""
    from matplotlib.figure import Figure

    column_count = min(4, len(results))
    row_count = -(-len(results) // column_count)
    figure = Figure((3.2 * column_count + 1.8, 2.8 * row_count + 0.2), layout="constrained")
    legend = {}
    for panel, (name, row) in enumerate(results.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel, title=name, xscale="log")
        for index, (method, label) in enumerate(LABELS.items()):
            if method in row:
                legend[label] = axes.scatter(
                    row[method]["cpu_seconds"],
                    row[method]["ndcg@10"],
                    s=50 if method in PEERS else 140,
                    c=f"C{index % len(PEERS)}",
                    marker="ov^sDPX"[index] if method in PEERS else "*",
                )
        axes.margins(0.1)
        axes.set(xlabel="CPU seconds", ylabel="NDCG@10", ylim=(0, None))
        axes.tick_params(which="minor", labelbottom=False)
        axes.grid(alpha=0.3)
    labels = [label for label in LABELS.values() if label in legend]
    figure.legend([legend[label] for label in labels], labels, loc="outside right upper")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="holds a directory for each set")
    parser.add_argument("--scorer", type=Path, required=True, help="the independent score.py")
    parser.add_argument("--peer_python", default=sys.executable)
    parser.add_argument("--flags", type=Path, default=HERE / "sets.json", help="each set's flags")
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--methods", nargs="+", default=list(LABELS), choices=LABELS)
    parser.add_argument("--live", action="store_true", help="use the protocol with live events")
    parser.add_argument("--results", type=Path, default=Path("runs/compare.json"))
    parser.add_argument("--peer_cache", type=Path, default=Path("runs/peer_cache"))
    arguments = parser.parse_args()
    sets = json.loads(arguments.flags.read_text())
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for name in arguments.sets or sets:
        data, flags = arguments.data / name, dict(sets[name])
        if "items" in flags:
            flags["items"] = arguments.data / flags["items"]
        if not arguments.live:
            update_results(results, name, data, flags, arguments)
            continue
        log, target_spec = read_training_log(data, flags)
        if not log.timed:
            print(f"Skipped {name}, which has no times.", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            write_live_split(log, target_spec, Path(scratch))
            live_flags = flags | {"split": "time"}
            update_results(results, f"{name}-live", Path(scratch), live_flags, arguments)
    if results:
        print(format_tables(results))
        plot_accuracy_against_time(results, arguments.results.with_suffix(".png"))
        print(f"\nAccuracy against CPU time: {arguments.results.with_suffix('.png')}")


if __name__ == "__main__":
    main()
