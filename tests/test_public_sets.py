"""Datasets as they are published: its forms, the authors' pickles, and downloads."""

import hashlib
import http.server
import os
import pickle
import re
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import khgt_tf
from khgt_tf.config.input_settings import InputSettings
from khgt_tf.config.recipes import Tuned
from khgt_tf.config.settings import RunSettings
from khgt_tf.datasets.downloads import fetch_files
from khgt_tf.datasets.public_sets import PUBLIC_SETS
from khgt_tf.datasets.reading import read_events
from khgt_tf.datasets.sources import read_sources
from khgt_tf.pipeline.inputs import read_inputs
from tests.helpers import (
    ROOT,
    mark_exhaustive,
    require_path_variable,
    run_python,
    start_http_server,
)

CONTENT = bytes(range(256)) * 40


def compute_blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


@pytest.fixture
def site(monkeypatch):
    """A loopback server of `files`, which records requests and can truncate its responses."""

    class Site(http.server.BaseHTTPRequestHandler):
        files, requested_paths, missing_bytes = {"data": CONTENT}, [], 0

        def do_GET(self):
            self.requested_paths.append(self.path)
            content = self.files[self.path[1:]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) - self.missing_bytes])

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with start_http_server(Site) as address:
        Site.url = f"http://{address}"
        yield Site


@pytest.mark.parametrize("checksum", [compute_blob_id(CONTENT), hashlib.md5(CONTENT).hexdigest()])
def test_two_runs_at_once_download_once(site, tmp_path, checksum):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: fetch_files(site.url, {"data": checksum}, tmp_path), range(2)))
    assert (site.requested_paths, (tmp_path / "data").read_bytes()) == (["/data"], CONTENT)
    (tmp_path / "data").write_text("changed")
    with pytest.raises(khgt_tf.UserError, match=r"not the published file. Delete it"):
        fetch_files(site.url, {"data": checksum}, tmp_path)


def test_a_truncated_download_or_a_wrong_checksum_leaves_nothing(site, tmp_path):
    with pytest.raises(khgt_tf.UserError, match="its checksum is not 000"):
        fetch_files(site.url, {"data": "0" * 40}, tmp_path)
    site.missing_bytes = 1
    advice = (
        re.escape(f"{site.url}/data")
        + ".*closed early.*save it as "
        + re.escape(f"{tmp_path}/data")
    )
    with pytest.raises(khgt_tf.UserError, match=advice):
        fetch_files(site.url, {"data": ""}, tmp_path)
    assert not list(tmp_path.glob("*data*"))


def generate_rar_volumes(content, count):
    """A RAR 4 archive that stores one file, uncompressed, over several volumes."""

    def pack_block(kind, flags, body=b""):
        rest = struct.pack("<BHH", kind, flags, len(body) + 7) + body
        return struct.pack("<H", zlib.crc32(rest) & 0xFFFF) + rest

    for n, part in enumerate(map(bytes, np.array_split(np.frombuffer(content, "B"), count))):
        more, name = n < count - 1, b"../elsewhere"
        checksum = zlib.crc32(part if more else content)
        sizes = (len(part), len(content), 3, checksum, 0, 29, 0x30, len(name), 0o100644)
        entry = pack_block(
            0x74, 0x8000 | (n > 0) | more << 1, struct.pack("<IIBIIBBHI", *sizes) + name
        )
        start = pack_block(0x73, 0x11 * (count > 1), bytes(6))
        yield b"Rar!\x1a\x07\x00" + start + entry + part + pack_block(0x7B, more)


@pytest.mark.parametrize("count", [1, 6])
def test_rar_volumes_are_unpacked(site, tmp_path, count):
    site.files = {
        f"pv.part0{n}.rar": v for n, v in enumerate(generate_rar_volumes(CONTENT, count), 1)
    }
    fetch_files(
        site.url,
        {name: compute_blob_id(volume) for name, volume in site.files.items()},
        tmp_path / "set",
    )
    assert (tmp_path / "set/pv").read_bytes() == CONTENT
    assert not (tmp_path / "elsewhere").exists()


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for content in (Payload(), np.array([None]), "no matrix"):
        (tmp_path / "trn_buy").write_bytes(pickle.dumps(content, protocol=3))
        with pytest.raises(khgt_tf.UserError, match="trn_buy: cannot be read"):
            read_events(tmp_path)
    assert not (tmp_path / "executed").exists()


def test_a_dataset_is_fetched_trained_on_its_split_and_shown_beside_the_paper(
    site, shop, tmp_path, monkeypatch
):
    events = shop[0].drop_duplicates(["user_id", "item_id", "behavior"])
    events = events.assign(
        u=pd.factorize(events["user_id"])[0], i=pd.factorize(events["item_id"])[0]
    )
    test = events.query("behavior == 'buy'").drop_duplicates("u", keep="last")
    files = {
        "tst_int": [dict(zip(test["u"], test["i"], strict=True)).get(user) for user in range(200)],
        "trn_catDict": {
            name: set(rows) for name, rows in events.groupby(events["item_id"].str[:4])["i"]
        },
        "iiMats": [([[0, 1], [2, 3], [4, 999]], np.ones(3), (160, 160))],
    }
    for behavior, name in (("buy", "pos"), ("view", "tip")):
        rows = events.drop(test.index).query(f"behavior == '{behavior}'")
        files[f"trn_{name}"] = scipy.sparse.csr_matrix((rows["timestamp"], (rows["u"], rows["i"])))
    site.files = {name: pickle.dumps(content, protocol=3) for name, content in files.items()}
    monkeypatch.setitem(
        PUBLIC_SETS["yelp"], "pins", {n: compute_blob_id(c) for n, c in site.files.items()}
    )
    settings = {"recipe": "reference", "epochs": 1, "num_layers": 1, "dim": 4, "export": False}
    result = khgt_tf.fit(
        dataset="yelp", mirror=site.url, cache_dir=tmp_path, run_dir=tmp_path / "run", **settings
    )
    assert (result.metrics["split"], result.metrics["test"]["users"]) == ("none", len(test))
    assert re.search(r"Sampled HR@10 is 0\.\d+ here, and 0\.8800 in the paper", str(result))


def test_each_dataset_has_a_flag_file():
    choices = InputSettings.__dataclass_fields__["dataset"].metadata["choices"]
    files = {path.stem: path.read_text() for path in (ROOT / "datasets").glob("*.flags")}
    assert set(choices) == set(PUBLIC_SETS) == set(files)
    assert all(f"\n--dataset={name}\n" in text for name, text in files.items())
    assert (ROOT / "yelp.flags").read_text() == files["yelp"]


@pytest.mark.parametrize(
    ("files", "events", "described"),
    [
        ({"events": "gowalla-ngcf.test.txt"}, 217_242, 0),
        ({"events": "ml-latest-small.zip", "items": "ml-latest-small.zip"}, 100_836, 9742),
        ({"events": "ml-100k-recbole", "triples": "ml-100k-recbole/ml-100k.kg"}, 100_000, 1598),
        ({"events": "ml-1m-first-half.ratings.dat.gz", "items": "ml-1m.movies.dat"}, 487_650, 3883),
    ],
)
def test_published_forms_are_read_as_they_are(files, events, described):
    directory = (
        require_path_variable("KHGT_DATA", "the directory of frozen splits") / "as-published"
    )
    paths = {flag: directory / name for flag, name in files.items()}
    encoding = "latin-1" if "movies.dat" in files.get("items", "") else ""
    sources = read_sources(InputSettings(encoding=encoding, **paths))
    assert len(sources.log.events) == events
    assert sources.items.attributes["item_id"].nunique() == described


def copy_cached_dataset(name, cache_dir):
    source = require_path_variable("KHGT_DATA", "the directory of frozen splits") / "cache" / name
    shutil.copytree(source, cache_dir / name, copy_function=shutil.copyfile).chmod(0o755)


@pytest.mark.parametrize(
    ("name", "user_count", "event_count"),
    [
        ("yelp", 19_800, 1_400_002),
        ("retail", 147_894, 7_658_926),  # Its views are in a RAR archive of six volumes.
        pytest.param("ml10m", 67_788, 9_922_036, marks=pytest.mark.exhaustive),
    ],
)
def test_the_authors_files_are_read_and_match_the_seen_rule(
    tmp_path, name, user_count, event_count
):
    copy_cached_dataset(name, tmp_path)
    sources = read_sources(RunSettings(dataset=name, cache_dir=tmp_path, mirror=tmp_path.as_uri()))
    log, test = sources.log.events, read_events(sources.settings.test_events).events
    assert len(log) == event_count
    assert len(log.user_ids.union(test.user_ids)) == user_count
    assert not log.contains_pairs(np.ones(len(log), bool), test).any()
    assert sources.settings.seen == "any"


@pytest.mark.parametrize("name", ["gowalla", mark_exhaustive("amazon-book")])
def test_ngcfs_validation_item_is_the_last_of_its_line(tmp_path, name):
    copy_cached_dataset(name, tmp_path)
    settings = RunSettings(dataset=name, cache_dir=tmp_path, mirror=tmp_path.as_uri())
    validation = read_inputs(settings, Tuned(), None).split.validation.to_frame()
    lines = map(str.split, (tmp_path / name / "train.txt").read_text().splitlines())
    expected = {words[0]: words[-1] for words in lines}
    assert dict(zip(validation["user_id"], validation["item_id"], strict=True)) == expected


def test_offline_the_message_says_which_file_to_fetch(tmp_path):
    flags = ["--flagfile=yelp.flags", f"--cache_dir={tmp_path}", f"--mirror={tmp_path.as_uri()}"]
    done = run_python("-m", "khgt_tf.train", *flags, check=False)
    assert f"fetch that file yourself and save it as {tmp_path}/yelp/iiMats" in done.stderr
