"""Writes the papers' datasets as frozen splits, on which `compare.py` runs the peers.

  python -m benchmarks.papers runs/papers
  python -m benchmarks.compare runs/papers --flags=runs/papers/sets.json --methods als bm25 ...

The sampled negatives are those that `python -m khgt_tf.train --dataset=NAME` uses.
"""

import argparse
import json
from pathlib import Path

from khgt_tf.config.recipes import Tuned
from khgt_tf.config.settings import RunSettings
from khgt_tf.datasets.writing import write_csv
from khgt_tf.evaluation.candidates import get_relevant_pairs
from khgt_tf.pipeline.inputs import read_inputs

# Whether each dataset's paper reports sampled metrics.
DATASETS = {"yelp": True, "ml10m": True, "retail": True, "gowalla": False, "amazon-book": False}


def write_dataset(name, directory, cache_dir):
    """Writes the dataset's files, and returns its flags."""
    settings = RunSettings(dataset=name, **({"cache_dir": cache_dir} if cache_dir else {}))
    inputs = read_inputs(settings, Tuned(), None)
    target_spec = inputs.target_spec
    write_csv([inputs.events.to_frame()], directory / "train.csv.gz")
    write_csv([get_relevant_pairs(inputs.split.test, target_spec)], directory / "test.csv.gz")
    if DATASETS[name]:
        write_csv([inputs.candidates], directory / "candidates.csv.gz")
    target = ",".join(target_spec.target)
    return {"target": target, "seen": target_spec.seen, "split": inputs.settings.split}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", default=list(DATASETS), choices=DATASETS)
    parser.add_argument("--cache_dir")
    arguments = parser.parse_args()
    directory = arguments.directory
    sets = {
        name: write_dataset(name, directory / name, arguments.cache_dir) for name in arguments.sets
    }
    (directory / "sets.json").write_text(json.dumps(sets, indent=1))


if __name__ == "__main__":
    main()
