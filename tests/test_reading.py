import gzip
import json
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from khgt_tf import UserError
from khgt_tf.config.input_settings import FileFormat, ItemFiles
from khgt_tf.datasets.items import read_items
from khgt_tf.datasets.reading import read_events, read_pairs
from khgt_tf.datasets.target import resolve_target_spec
from khgt_tf.datasets.writing import write_csv
from tests.helpers import COLUMNS, create_log, list_rows

HEADER = "user_id,item_id,behavior,timestamp\n"
CLEAN = HEADER + "007,NA,buy,1711843200\n007,é 1,view,1711929600\n-5,1e3,buy,1712016000\n"
ROWS = [
    ("-5", "1e3", "buy", 1712016000),
    ("007", "NA", "buy", 1711843200),
    ("007", "é 1", "view", 1711929600),
]


def format_clean_log(time_format):
    text = CLEAN
    for *_, time in ROWS:
        text = text.replace(str(time), pd.Timestamp(time, unit="s").strftime(time_format))
    return text


def write_and_read(tmp_path, content, name="log.csv", **form):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_events(path, FileFormat(**form))


POSITIONS = {"user_column": "1", "item_column": "2", "behavior_column": "3", "time_column": "4"}
SAVED_FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title": "Shop export, March\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n0", "\n\n,,,\n0") + "\n\n",
    "other names": CLEAN.replace(HEADER, "Visitor ID,ProductId,EVENT,Date\n"),
    "letter case": CLEAN.replace("buy", " Buy", 1),
    "guests": CLEAN + ",NA,view,1711843200\n",
    "milliseconds": CLEAN.replace("00\n", "00000\n"),
    "ISO": format_clean_log("%Y-%m-%dT%H:%M:%SZ"),
    "time zone": format_clean_log("%Y-%m-%d 02:00:00+02:00"),
    "named zone": format_clean_log("%Y-%m-%d %H:%M:%S UTC"),
    "day first": format_clean_log("%d/%m/%Y %H:%M"),
    "month first": format_clean_log("%m/%d/%Y %I:%M %p"),
    "month name": format_clean_log("%d %b %Y"),
    "spaces": CLEAN.replace(",", ", "),
    "spreadsheet days": format_clean_log("%d")
    .replace(",31", ",45382")
    .replace(",01", ",45383")
    .replace(",02", ",45384"),
    "compact with minutes": format_clean_log("%Y%m%d%H%M"),
    "compact with hours": format_clean_log("%Y%m%d%H"),
    "weekday first": format_clean_log("%a %b %d 02:00:00 +0200 %Y"),
    "RFC 2822": format_clean_log('"%a, %d %b %Y 02:00:00 +0200"'),
    "Shopify's time zone": format_clean_log("%Y-%m-%d 02:00:00 +0200"),
    "web server log": format_clean_log("%d/%b/%Y:%H:%M:%S +0000"),
    "month first with two-digit years": format_clean_log("%m/%d/%y"),
    "year first": (format_clean_log("%y-%m-%d"), {"date_order": "year_first"}),
    "six digits": (format_clean_log("%y%m%d"), {"date_order": "year_first"}),
    "mixed units": CLEAN.replace("3200\n", "3200000\n").replace("9600\n", "9600000000\n"),
    "date and time": format_clean_log("%d.%m.%Y,%H:%M").replace("timestamp", "Datum,Zeit"),
    "time and date": format_clean_log("%H:%M,%Y%m%d").replace("timestamp", "time,day"),
    "unknown names": CLEAN.replace("behavior,timestamp", "kind,logged_at"),
    "JSON array": json.dumps([dict(zip(COLUMNS, row, strict=True)) for row in ROWS]),
    "indented JSON objects": "".join(
        json.dumps(dict(zip(COLUMNS, row, strict=True)), indent=2) for row in ROWS
    ),
    "compact": format_clean_log("%Y%m%d"),
    "microseconds": CLEAN.replace("00\n", "00000000\n"),
    "two-digit years": format_clean_log("%d.%m.%y"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2) + "\r",
    "a line of spaces": CLEAN.replace("\n-5", "\n   \n-5"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace("00\n", "00,0\n"),
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "a title that names columns": "user and item report\n" + CLEAN,
    "RecBole": CLEAN.replace("_id", "_id:token").replace("stamp", "stamp:float").replace(",", "\t"),
    "JSON lines": "\n".join(json.dumps(dict(zip(COLUMNS, row, strict=True))) for row in ROWS),
    "Latin-1": (CLEAN.encode("latin-1"), {"encoding": "latin-1"}),
    "named by flag": (
        CLEAN.replace("user_id,item_id", "who,what"),
        {"user_column": "Who", "item_column": "what"},
    ),
    "by position": (CLEAN.replace(HEADER, "a,b,c,d\n"), POSITIONS),
    "no header": (CLEAN.replace(HEADER, ""), POSITIONS),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_clean_events(tmp_path, form):
    saved = SAVED_FORMS[form]
    content, flags = saved if isinstance(saved, tuple) else (saved, {})
    assert list_rows(write_and_read(tmp_path, content, **flags).events) == ROWS


def test_gzip_parquet_and_frames_give_the_same_events(tmp_path):
    frame = pd.DataFrame(ROWS, columns=COLUMNS)
    frame["timestamp"] = pd.to_datetime(frame["timestamp"], unit="s", utc=True)
    frame.to_parquet(tmp_path / "log.parquet")
    assert list_rows(read_events(tmp_path / "log.parquet").events) == ROWS
    assert list_rows(read_events(frame).events) == ROWS
    assert (
        list_rows(write_and_read(tmp_path, gzip.compress(CLEAN.encode()), "log[1].csv.gz").events)
        == ROWS
    )


def test_a_directory_a_glob_and_a_zip_give_their_parts_as_one_log(tmp_path):
    first, *others = CLEAN.splitlines()[1:]
    parts = {
        "day-1.csv": HEADER + first,
        "day-2.csv": "Item,Time,User,Event\n"
        + "".join("{1},{3},{0},{2}\n".format(*line.split(",")) for line in others),
        "README.txt": "About this log",
        "_SUCCESS": "",
    }
    (tmp_path / "log").mkdir()
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        for name, text in parts.items():
            (tmp_path / "log" / name).write_text(text)
            archive.writestr(f"inner/{name}", text)
    for source in ("log", "log/day-*.csv", "log.zip", "log.zip/day-?.csv"):
        assert list_rows(read_events(tmp_path / source).events) == ROWS
    for damage, message in [
        (HEADER + "1,2,buy,5\n1,2,buy,x\n", "day-3.csv, row 3: timestamp 'x'"),
        ("", "day-3.csv: the file is empty"),
        ("user,item\n1,2\n", "tables with different columns"),
    ]:
        (tmp_path / "log/day-3.csv").write_text(damage)
        with pytest.raises(UserError, match=message):
            read_events(tmp_path / "log")


@pytest.mark.parametrize("damage", ["", "1,2,buy,5\n"])
def test_a_damaged_part_is_never_skipped_whatever_its_name(tmp_path, damage):
    (tmp_path / "march.csv").write_text(CLEAN)
    (tmp_path / "april.csv").write_text(damage)
    with pytest.raises(UserError, match=r"april\.csv"):
        read_events(tmp_path)


def test_a_directory_of_movielens_files_gives_its_ratings_and_its_movies(tmp_path):
    files = {"ratings": "1::7::5::978300760", "movies": "7::Up::A|B", "users": "1::F::1::10::480"}
    for name, line in files.items():
        (tmp_path / f"{name}.dat").write_text(line + "\n")
    assert list_rows(read_events(tmp_path).events) == [("1", "7", "like", 978300760)]
    assert read_items(ItemFiles(items=tmp_path)).titles.to_dict() == {"7": "Up"}


def test_json_numbers_stay_as_written(tmp_path):
    ids = ["-9223372036854775808", "18446744073709551615", '"007"', "7"]
    log = write_and_read(tmp_path, "".join(f'{{"user": 1, "item": {each}}}\n' for each in ids))
    assert set(log.events.item_ids) == {each.strip('"') for each in ids}


def test_the_flag_that_a_message_names_resolves_the_ambiguity(tmp_path):
    assert (
        write_and_read(tmp_path, HEADER + "1,2,buy,01/02/1970", date_order="day_first").events.times
        == 31 * 86_400
    )
    ratings = "user;item;rating\n1;a;4,0\n1;b;7,5\n1;c;8\n"
    log = write_and_read(tmp_path, ratings, dislike_up_to=4, like_from=8).events
    assert [row[2] for row in sorted(list_rows(log))] == ["dislike", "neutral", "like"]
    by_position = {"user_column": "1", "item_column": "2"}
    with pytest.raises(UserError, match="--header or --noheader"):
        write_and_read(tmp_path, "ann,tea\nbob,jam\n", **by_position)
    assert (
        len(write_and_read(tmp_path, "ann,tea\nbob,jam\n", header=False, **by_position).events) == 2
    )


def test_rounded_ids_are_reported_and_outlier_times_clipped():
    times = 1_500_000_000 + np.arange(200) * 3600
    times[:2] = [-2_140_000_000, 2_120_000_000]
    log = read_events(pd.DataFrame({"user": "1.23E+15", "item": range(200), "time": times}))
    assert (log.events.times.min(), log.events.times.max()) == (times[2], times[-1])
    assert "'1.23E+15', look rounded by a spreadsheet" in log.notes[0]
    assert "Moved 2 outlier times" in log.notes[1]


def test_a_truncated_or_oversized_gzip_is_rejected(tmp_path):
    rows = (HEADER + "".join(f"{n},2,buy,5\n" for n in range(99_999))).encode()
    with pytest.raises(UserError, match=r"log.csv.gz: cannot be read"):
        write_and_read(tmp_path, gzip.compress(rows)[:-9999], "log.csv.gz")
    with pytest.raises(UserError, match="unpacks to more than 64 MiB"):
        write_and_read(
            tmp_path, gzip.compress(HEADER.encode() + b"1,2,buy,5\n" * 7_000_000), "log.csv.gz"
        )


def test_triples_become_attributes_through_their_links(tmp_path):
    (tmp_path / "facts.kg").write_text(
        "e1\tby\tAda\nAda\twrote\te2\ne1\tsequel\te3\nAda\twrote\te1\n"
    )
    with pytest.raises(UserError, match="Give --entity_links"):
        read_items(ItemFiles(triples=tmp_path / "facts.kg"), pd.Index([*"123"]))
    (tmp_path / "facts.link").write_text("item_id\tentity_id\n1\te1\n2\te2\n3\te3\n")
    facts = read_items(ItemFiles(triples=tmp_path / "facts.kg"), pd.Index([*"123"])).attributes
    sharing = facts.groupby(["attribute", "value"])["item_id"].agg("".join)
    assert set(sharing) == {"12", "13"}


def test_a_missing_value_does_not_turn_whole_ids_into_decimals():
    frame = pd.DataFrame({"user": [1, None, 20], "item": [3, 4, 5]})
    assert list(read_events(frame).events.user_ids) == ["1", "20"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "log.csv: the file is empty"),
        (HEADER, "log.csv: the log is empty"),
        ("user_id,thing\n1,2\n", "no item column among 'user_id', 'thing'"),
        ("who,item_id\n1,2\n", "no user column among 'who', 'item_id'"),
        ("user,item,Item\n1,2,3\n", "row 1: two columns have the same name"),
        (CLEAN + "1,,buy,5\n" * 4, "log.csv, row 5: item_id is missing, as in 4 of 7 rows"),
        (CLEAN + "1,2,buy,\n" * 4, "row 5: timestamp is missing.*--time_column=none"),
        (CLEAN + "1,2,buy,soon\n", "row 5: timestamp 'soon' is not a Unix time"),
        (CLEAN + "\n\n1,2,buy,soon\n", "row 7: timestamp 'soon'"),
        (CLEAN + "1,2,buy,17120160000000\n", "row 5: .* another unit"),
        (
            format_clean_log("%Y-%m-%d") + "1,2,buy,2024-02-30\n",
            "row 5: timestamp '2024-02-30' is not a time",
        ),
        (HEADER + "1,2,buy,01/02/2024\n", "could be day first or month first"),
        (HEADER + "1,2,buy,24-03-01\n", "could be day first or year first"),
        (HEADER + "1,2,buy,24.03.01\n1,2,buy,24.03.05\n", "could be day first or year first"),
        ("user,item,rating\n1,2,10\n1,3,-1\n", "row 3: .* --null_values=rating:-1"),
        pytest.param('{"a": ' + "[" * 3000 + "]" * 3000 + "}", "nested too deeply", id="deep"),
        (HEADER + "1,2,buy,240301\n", "--date_order=day_first or year_first"),
        (HEADER + "1,2,buy,20240230\n", "row 2: timestamp '20240230' is not a time"),
        (CLEAN + "1,2,buy,5,6\n", "row 5: 5 cells, where the header has 4"),
        (CLEAN + '1,"2,buy,5\n3,4,buy,6\n', "row 5: a quotation mark is not closed"),
        (CLEAN.encode("latin-1"), "row 3: not UTF-8.*--encoding=latin-1"),
        (b"PK\x03\x04\x14\0\0\0", "not text"),
        (
            "1,2,pv,1511544070\n",
            "--user_column=1 --item_column=2 --behavior_column=3 --time_column=4",
        ),
        ('{"user": 1, "item": 2}\n{"user": 1\n', "row 2: not one whole JSON object"),
        ('{"user": 1, "item": 2}\n\n[1, 2]\n', "row 3: not one whole JSON object"),
        ("user,item,rating\n1,2,1\n1,3,3\n", "no rating is above 3.*--like_from"),
        pytest.param(CLEAN + "1," + "2" * 5000 + ",buy,5", "row 5: .* limit of 4096", id="long id"),
        pytest.param(CLEAN + "1," + "2" * 3_000_000 + ",buy,5", "limit of 2 MB", id="long row"),
        pytest.param("user,item," + ",".join(map(str, range(3000))), "limit of 2000", id="wide"),
        ("user,item,rating\n1,2,4\n1,3,9\n", "row 3: rating '9' is not from 0.5 to 5"),
        ("user,item,type\n" + "".join(f"1,2,{n}\n" for n in range(40)), "40 different values"),
    ],
)
def test_bad_input_names_the_file_row_and_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        write_and_read(tmp_path, content)


EVENTS = st.tuples(*map(st.sampled_from, ["abc", "wxyz", ["buy", "view"], [1, 2]]))


@given(st.lists(EVENTS, min_size=1).flatmap(lambda r: st.tuples(st.just(r), st.permutations(r))))
def test_row_order_changes_nothing_even_with_tied_times(orders):
    first, second = (list_rows(create_log(rows)) for rows in orders)
    assert first == second
    assert sorted(first) == sorted(orders[0])


@given(st.lists(st.text("=+-@'1a,\" \n", min_size=1).filter(str.strip), min_size=1))
def test_written_ids_are_no_formulas_and_read_back_as_themselves(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("written") / "pairs.csv"
    write_csv([pd.DataFrame({"user_id": ids, "item_id": "x"})], path)
    assert list(read_pairs(path)["user_id"]) == [each.strip() for each in ids]
    for cell in pd.read_csv(path, dtype=str)["user_id"]:
        assert cell[0] not in "=+-@" or cell[1:].isdigit()


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(1, 1e8) | st.integers(1, 3)), min_size=1))
def test_each_users_events_are_in_order_of_time(rows):
    log = create_log([(user, n, "buy", time) for n, (user, time) in enumerate(rows)])
    order = list(zip(log.users, log.times, strict=True))
    assert order == sorted(order)


@given(st.lists(st.lists(st.integers(0, 9), max_size=12), max_size=4))
def test_a_lists_order_is_its_time_only_on_request(tmp_path_factory, lists):
    lists = [[7], [9, 8], *lists]  # Lines of equal length would be a table.
    text = "".join(f"{user} {' '.join(map(str, items))}\n" for user, items in enumerate(lists))
    directory = tmp_path_factory.mktemp("lists")
    expected = [
        (str(user), str(item), "event", position)
        for user, items in enumerate(lists)
        for position, item in enumerate(items, 1)
    ]
    log = write_and_read(directory, text, "train.txt", time_column="position").events
    assert sorted(list_rows(log)) == sorted(expected)
    for form in ({}, {"time_column": "none"}):
        assert not write_and_read(directory, text, "train.txt", **form).events.timed


def test_ratings_use_the_papers_thresholds_and_set_the_target():
    log = read_events(pd.DataFrame({"user": 1, "item": [*"abcd"], "rating": [2, 2.5, 3.5, 4]}))
    behaviors = [behavior for _, _, behavior in sorted(list_rows(log.events))]
    assert behaviors == ["dislike", "neutral", "neutral", "like"]
    target_spec, _ = resolve_target_spec(log, [], None)
    assert (target_spec.target, target_spec.seen) == (("like",), "any")


@pytest.mark.parametrize(("times", "seen"), [((1, 2), "none"), ((1, 1), "target")])
def test_repeat_purchases_set_the_seen_rule(times, seen):
    log = read_events(pd.DataFrame({"user": 1, "item": 1, "time": times}))
    assert resolve_target_spec(log, [], None)[0].seen == seen


def test_compressed_batches_with_categorical_ids_read_back_as_one_file(tmp_path):
    frame = pd.DataFrame({"user_id": ["=1+1", "'=1+1", "u"], "item_id": "x"}, dtype="category")
    write_csv([frame[:1], frame[1:]], tmp_path / "pairs.csv.gz")
    assert list(pd.read_csv(tmp_path / "pairs.csv.gz")["user_id"]) == ["'=1+1", "''=1+1", "u"]
    assert list(read_pairs(tmp_path / "pairs.csv.gz")["user_id"]) == list(frame["user_id"])


def test_writing_follows_a_link_and_never_replaces_what_is_not_a_file(tmp_path):
    frame = pd.DataFrame({"a": [1]})
    (tmp_path / "link.csv").symlink_to(tmp_path / "real.csv")
    write_csv([frame], tmp_path / "link.csv")
    assert (tmp_path / "real.csv").read_text() == "a\n1\n"
    with pytest.raises(UserError, match="not a file"):
        write_csv([frame], tmp_path)


@pytest.mark.parametrize(
    ("date", "flag", "expected"),
    [
        ("31/03/2024", "", "day_first"),
        ("03/31/2024 14:05", "", "month_first"),
        ("01/02/2024", "month_first", "month_first"),
        ("2024-03-31", "day_first", ""),
        ("1711843200", "", ""),
    ],
)
def test_the_date_order_is_reported_only_where_it_matters(tmp_path, date, flag, expected):
    assert (
        write_and_read(tmp_path, f"{HEADER}1,2,buy,{date}", date_order=flag).date_order == expected
    )


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([2023, 2024], [1_672_531_200, 1_704_067_200]),
        ([202403, 202404], [1_709_251_200, 1_711_929_600]),
    ],
)
def test_bare_years_and_months_are_dates(times, expected):
    frame = pd.DataFrame({"user": "u", "item": ["a", "b"], "date": times})
    assert list(read_events(frame).events.times) == expected
