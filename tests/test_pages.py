"""`query`, `bought_together` and `top_users`, against brute-force answers."""

import collections
import operator
import re

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import khgt_tf
from khgt_tf.datasets.items import ItemMetadata
from khgt_tf.inference.attribute_index import AttributeIndex, build_attribute_tables
from khgt_tf.serving import requests
from tests.helpers import COLUMNS, run_module

pytestmark = pytest.mark.xdist_group("pages")

TOP_K = 8
ITEM_IDS = [f"i{number:02d}" for number in range(70)]
USER_IDS = [f"u{number}" for number in range(30)]
VALUES = {
    "brand": ["acme", "bolt", "café", "two words"],
    "tags": list("abcdef"),
    "price": ["0.5", "3", "7.25", "20", "100", "on request"],
    "size": ["-1", "38", "40", "44"],
}
MAX_VALUE_COUNTS = {"brand": 1, "tags": 3, "price": 1, "size": 2}
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
NEUTRAL_ROW = {
    "user_id": "u1",
    "events": [],
    "exclude_item_ids": [],
    "filters": [],
    "candidate_item_ids": [],
    "boosts": [],
    "max_per": "",
    "seen": "",
}


def generate_attributes():
    """Each item's values by column. Some have none in a column, and some several."""
    random = np.random.default_rng(0)
    return {
        item: {
            name: set(random.choice(values, MAX_VALUE_COUNTS[name] * (random.random() < 0.9)))
            for name, values in VALUES.items()
        }
        for item in ITEM_IDS
    }


def generate_events():
    """Random views and orders, without the last two items. i00 always comes with i01."""
    random, rows = np.random.default_rng(1), [("guest:1", "i00", "buy", 1_700_000_000)]
    for user in USER_IDS:
        for day in range(6):
            time = 1_700_000_000 + day * 86_400
            order = [*random.choice(ITEM_IDS[2:-2], 2)]
            order += ["i00", "i01"] * (user == "u7" or (day == 0 and user < "u2"))
            rows += [(user, item, "buy", time) for item in order]
            rows.append((user, random.choice(ITEM_IDS[2:-2]), "view", time - 60))
    return pd.DataFrame(rows, columns=COLUMNS)


ATTRIBUTES, EVENTS = generate_attributes(), generate_events()
ITEMS = pd.DataFrame(
    {"item_id": item, "title": f"=Item {item}"}
    | {name: "|".join(sorted(values)) for name, values in columns.items()}
    for item, columns in ATTRIBUTES.items()
)


def train(directory, **flags):
    flags = {"recipe": "item_knn", "target": "buy", "seen": "target", "force": True} | flags
    flags["items_feature_columns"] = "brand,tags"  # Filters also read the other columns.
    return khgt_tf.fit(EVENTS, items=ITEMS, run_dir=directory, top_k=TOP_K, **flags).export


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return khgt_tf.load(train(tmp_path_factory.mktemp("pages")))


def pad_rows(rows, padding, dtype):
    width = max(map(len, rows))
    return tf.constant([[*row, *[padding] * (width - len(row))] for row in rows], dtype)


def call_lists(client, signature, inputs):
    """Returns each row's pairs of item id and score, without the padding."""
    outputs = client._graph.call_signature(signature, [inputs])
    assert np.isfinite(outputs["scores"]).all()
    assert ((outputs["item_ids"] == b"") == (outputs["scores"] == np.float32(-1e30))).all()
    return [
        [(item.decode(), score) for item, score in zip(*row, strict=True) if item]
        for row in zip(outputs["item_ids"], outputs["scores"], strict=True)
    ]


def query(client, *rows):
    rows = [NEUTRAL_ROW | row for row in rows]
    inputs = {
        name: tf.constant([row[name] for row in rows]) for name in ("user_id", "max_per", "seen")
    }
    for name in ("exclude_item_ids", "filters", "candidate_item_ids"):
        inputs[name] = pad_rows([row[name] for row in rows], "", tf.string)
    for name, key, field, padding, dtype in [
        ("event_item_ids", "events", 0, "", tf.string),
        ("event_behaviors", "events", 1, "", tf.string),
        ("boosts", "boosts", 0, "", tf.string),
        ("boost_weights", "boosts", 1, 0, tf.float32),
    ]:
        inputs[name] = pad_rows([[x[field] for x in row[key]] for row in rows], padding, dtype)
    inputs["event_times"] = tf.fill(inputs["event_item_ids"].shape, np.int64(1_701_000_000))
    return call_lists(client, "query", inputs)


def split_condition(expression):
    return re.fullmatch(r"(\w+)([<>!]?=?)(.+)", expression).groups()


def matches_condition(item, expression):
    name, comparison, value = split_condition(expression)
    values = ATTRIBUTES[item][name]
    if comparison in COMPARISONS:
        numbers = [float(each) for each in values if not re.search("[a-z]", each)]
        return any(COMPARISONS[comparison](number, float(value)) for number in numbers)
    return (value in values) == (comparison == "=")


def passes_filters(item, filters):
    clauses = collections.defaultdict(list)
    for expression in filters:
        name, comparison, _ = split_condition(expression)
        clauses[name if comparison == "=" else expression].append(expression)
    return all(any(matches_condition(item, each) for each in clause) for clause in clauses.values())


def score_catalogue(client, row):
    """Every item's score after the row's events, from requests with few enough candidates."""
    base = {"user_id": row["user_id"], "events": row["events"], "seen": "none"}
    blocks = [ITEM_IDS[start : start + TOP_K] for start in range(0, len(ITEM_IDS), TOP_K)]
    lists = query(client, *(base | {"candidate_item_ids": block} for block in blocks))
    return {item: score for pairs in lists for item, score in pairs}


def compute_expected_list(client, row):
    stored = EVENTS.loc[EVENTS["user_id"] == row["user_id"], ["item_id", "behavior"]]
    events = [*stored.itertuples(index=False), *row["events"]]
    bought = {item for item, behavior in events if behavior == "buy"}
    removed = {
        "": bought,
        "target": bought,
        "any": {item for item, _ in events},
        "none": set(),
        "only": set(ITEM_IDS) - bought,
    }[row["seen"]] | set(row["exclude_item_ids"])
    scores = score_catalogue(client, row)
    assert len(scores) == len(ITEM_IDS)
    for item in scores:
        scores[item] += np.float32(
            sum(w for each, w in row["boosts"] if matches_condition(item, each))
        )
    column, _, limit = row["max_per"].partition(":")
    counts, result = collections.Counter(), []
    for item in sorted(scores, key=lambda item: (-scores[item], client.item_ids.get_loc(item))):
        values = ATTRIBUTES[item].get(column, ())
        if (
            item in (row["candidate_item_ids"] or ITEM_IDS)
            and item not in removed
            and passes_filters(item, row["filters"])
            and all(counts[value] < int(limit) for value in values)
        ):
            counts.update(values)
            result.append((item, scores[item]))
    return result[:TOP_K]


LOOKUPS = [
    f"{name}{comparison}{value}"
    for name, values in VALUES.items()
    for comparison in ("=", "!=")
    for value in [*values, "other"]
]
CONDITIONS = st.sampled_from(LOOKUPS) | st.builds(
    "{}{}{}".format,
    st.sampled_from(["price", "size"]),
    st.sampled_from(list(COMPARISONS)),
    st.sampled_from([-1, 0, 0.1 + 0.2, 3, 7.25, 20, 39, 40, 1e20]),
)
SOME_ITEMS = st.sampled_from([*ITEM_IDS, "unknown"])
ROWS = st.fixed_dictionaries(
    {"user_id": st.sampled_from([*USER_IDS[:4], "unknown"])},
    optional={
        "events": st.lists(st.tuples(SOME_ITEMS, st.sampled_from(["buy", "view"])), max_size=3),
        "exclude_item_ids": st.lists(SOME_ITEMS, max_size=3),
        "filters": st.lists(CONDITIONS, min_size=1, max_size=4),
        "candidate_item_ids": st.lists(SOME_ITEMS, max_size=40),
        "boosts": st.lists(st.tuples(CONDITIONS, st.sampled_from([-4, 0, 0.25, 8])), max_size=3),
        "max_per": st.builds("{}:{}".format, st.sampled_from(list(VALUES)), st.integers(1, 3)),
        "seen": st.sampled_from(["any", "target", "none", "only"]),
    },
)


@given(st.lists(ROWS, min_size=1, max_size=4))
@settings(max_examples=100)
def test_each_row_of_a_query_equals_the_brute_force_list(client, rows):
    expected = [compute_expected_list(client, NEUTRAL_ROW | row) for row in rows]
    assert query(client, *rows) == expected


@given(st.text() | st.binary() | st.from_regex(r"(price|brand) ?[<>!=:]{1,2}[-+.e0-9]{0,40}"))
def test_any_text_affects_only_its_own_row(client, text):
    row = {"filters": ["price<50"], "max_per": "brand:1"}
    others = [{"filters": [text]}, {"boosts": [(text, 1)]}, {"max_per": text}, {"seen": text}]
    assert query(client, row, *others)[0] == query(client, row)[0] != []


def test_an_invalid_rule_empties_its_row_and_an_invalid_boost_is_ignored(client):
    filters = [
        "colour=red",
        "colour!=red",
        "brand",
        "brand=",
        "=acme",
        "price<cheap",
        "price<1e999",
    ]
    rows = [{"filters": ["brand=acme", each]} for each in filters]
    rows += [{"max_per": each} for each in ("brand", "brand:0", "colour:1", "brand:" + "9" * 30)]
    assert not any(query(client, *rows, {"seen": "all"}))
    ignored = [("colour!=red", 5), ("brand", 5), ("brand=acme", np.nan)]
    assert query(client, {"boosts": ignored}) == query(client, {})


def test_an_infinite_boost_restores_no_filtered_item(client):
    row = {"filters": ["brand=bolt"], "boosts": [("price>0", np.inf), ("tags=a", -np.inf)] * 3}
    [pairs] = query(client, row | {"seen": "none"})
    assert [ATTRIBUTES[item]["brand"] for item, _ in pairs] == [{"bolt"}] * TOP_K


@pytest.mark.parametrize(
    ("expression", "stored", "other"),
    [
        (" Shop Name = İSTANBUL ", "istanbul", "ankara"),
        ("shop name=ΟΔΟΣ", "οδοσ", "οδο"),
        ("shop name=2.50", "2.5", "25"),
        ("shop name=10", "10.0", "010"),
        ("shop name=2053013555631882655", "2053013555631882655", "2053013555631882656"),
        ("shop name=a=b", "a=b", "a"),
        ("shop name>1000", "$1,299.00", "999.99 usd"),
        ("shop name<3", "2,55 €", "size 2"),
        ("shop name>=1700000001", "1700000001", "1700000000"),
    ],
)
def test_a_condition_matches_other_spellings_of_a_value(expression, stored, other):
    rows = pd.DataFrame({"item_id": ["a", "b"], "attribute": "shop name", "value": [other, stored]})
    index = AttributeIndex(build_attribute_tables(ItemMetadata(rows), pd.Index(["a", "b"])))
    conditions = index.parse_conditions(tf.constant([expression]))
    _, items = index.get_items(tf.range(conditions.starts[0], conditions.ends[0]))
    assert list(items) == [1]


@given(st.lists(SOME_ITEMS, max_size=4), st.lists(CONDITIONS, max_size=3))
def test_bought_together_filters_before_it_truncates(client, cart, filters):
    titles = [[f"title==item {item}"] for item in ITEM_IDS]
    inputs = {
        "item_ids": pad_rows([cart] * (len(titles) + 1), "", tf.string),
        "filters": pad_rows([filters, *titles], "", tf.string),
    }
    result, *singles = call_lists(client, "bought_together", inputs)
    scores = dict(pair for pairs in singles for pair in pairs)
    assert set(scores) == (set(ITEM_IDS) - set(cart) if set(cart) - {"unknown"} else set())
    ranked = sorted(scores.items(), key=lambda pair: (-pair[1], client.item_ids.get_loc(pair[0])))
    assert result == [pair for pair in ranked if passes_filters(pair[0], filters)][:TOP_K]


def test_bought_together_finds_the_item_of_the_same_orders(client):
    frame = client.bought_together(["i00", "unknown"], k=3, titles=True)
    assert list(frame) == ["rank", "item_id", "score", "title"]
    assert list(frame.loc[0, ["item_id", "title"]]) == ["i01", "=Item i01"]
    with pytest.raises(khgt_tf.UserError, match="knows no item 'unknown'"):
        client.bought_together("unknown")


def test_top_users_follows_the_seen_rule_and_puts_the_repeat_buyer_first(client):
    def list_users(item, seen=None):
        return list(client.top_users(item, k=100, seen=seen)["user_id"])

    assert list_users("i00", "none")[0] == "u7"
    assert sorted(list_users("i00", "none")) == sorted(USER_IDS)  # Without the guest.
    events = EVENTS.query("item_id == 'i11'")
    buyers = set(events.query("behavior == 'buy'")["user_id"])
    assert set() < buyers < set(events["user_id"])
    assert set(list_users("i11", "only")) == buyers
    assert set(list_users("i11")) == set(USER_IDS) - buyers
    assert set(list_users("i11", "any")) == set(USER_IDS) - set(events["user_id"])


@pytest.mark.parametrize("seen", ["none", "any"])
def test_top_users_that_skips_users_equals_the_head_of_the_whole_ranking(client, monkeypatch, seen):
    items = client.item_ids[:6]
    whole = client.top_users(items, k=len(client.user_ids), seen=seen)
    monkeypatch.setattr("khgt_tf.serving.audiences._MIN_USERS_PER_ROUND", 1)
    for group in (items, items[:1], items[5:]):
        expected = whole[whole["item_id"].isin(group) & (whole["rank"] <= 2)]
        actual = client.top_users(group, k=2, seen=seen)
        assert list(actual["user_id"]) == list(expected["user_id"])
        assert list(actual["score"]) == pytest.approx(list(expected["score"]))


def test_top_users_prefers_the_users_for_whom_the_model_ranks_the_item_high(client):
    users = client.top_users("i11", k=100, seen="any")["user_id"]
    scores = client.score(pd.merge(users, pd.Series(ITEM_IDS, name="item_id"), "cross"))
    ranks = scores.groupby("user_id")["score"].rank(ascending=False)[scores["item_id"] == "i11"]
    assert np.corrcoef(np.arange(len(users)), ranks)[0, 1] > 0.7


def test_python_gives_the_lists_of_the_signature_in_requests_of_bounded_size(client, monkeypatch):
    row = {"filters": ["price<50"], "candidate_item_ids": ITEM_IDS[:40], "max_per": "brand:2"}
    rows = [row | {"user_id": user, "boosts": [("tags=a", 2)], "seen": "any"} for user in USER_IDS]
    expected = [pair for pairs in query(client, *rows) for pair in pairs]
    monkeypatch.setattr(requests, "_MAX_REQUEST_CELLS", 400)
    frame = client.recommend(USER_IDS, boosts=["tags=a"], boost_weights=[2], seen="any", **row)
    assert list(zip(frame["item_id"], frame["score"], strict=True)) == expected
    batches = requests.LiveEvents(None).build_requests(pd.Index(USER_IDS), wide=tf.zeros(100))
    assert max(len(batch["wide"]) for batch in batches) == 4
    assert client.recommend("u1", candidate_item_ids=[]).empty


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"filters": ["colour=red"]}, "--filters has 'colour=red'.* columns are 'brand', 'price'"),
        ({"filters": "price<cheap"}, "--filters has 'price<cheap'"),
        ({"boosts": ["brand"], "boost_weights": [1]}, "--boosts has 'brand'"),
        ({"boosts": ["brand=acme"]}, "each condition needs one"),
        ({"boosts": ["brand=acme"], "boost_weights": ["much"]}, "each must be a number"),
        ({"max_per": "colour:2"}, "--max_per is 'colour:2'"),
        ({"seen": "all"}, "--seen is 'all'"),
    ],
)
def test_python_rejects_an_invalid_rule(client, rules, message):
    with pytest.raises(khgt_tf.UserError, match=message):
        client.recommend("u1", **rules)


def test_python_warns_of_a_value_that_no_item_has(client, caplog):
    assert client.recommend("u1", filters=["brand=acmee"], titles=True).empty
    assert "'brand=acmee'" in caplog.text


def test_the_command_gives_what_python_gives(client, tmp_path, monkeypatch):
    monkeypatch.setattr("khgt_tf.api.load", lambda _: client)
    rules = {"filters": "brand=acme,brand=bolt", "boosts": "tags=a", "boost_weights": "-1.5"}
    rules |= {"max_per": "brand:3", "seen": "none"}
    for flags, expected in [
        (
            [f"--{name}={value}" for name, value in rules.items()]
            + ["--users=u1,u2", f"--candidate_item_ids={','.join(ITEM_IDS[:30])}"],
            client.recommend(["u1", "u2"], candidate_item_ids=ITEM_IDS[:30], **rules),
        ),
        (
            ["--bought_together=i00,i05", "--filters=price>3"],
            client.bought_together(["i00", "i05"], filters=["price>3"]),
        ),
        (["--top_users=i00,i05", "--seen=only"], client.top_users(["i00", "i05"], seen="only")),
    ]:
        output = tmp_path / "lists.csv"
        run_module("khgt_tf.recommend", "--model=.", f"--output={output}", "--titles", *flags)
        expected["title"] = "'=Item " + expected["item_id"]
        pd.testing.assert_frame_equal(pd.read_csv(output), expected, check_dtype=False)


def assert_has_published_columns(version):
    model = khgt_tf.load(version)
    assert list(model.recommend("u1", filters=["colour=red"])["item_id"]) == ["kite"]
    assert list(model.bought_together("i00", filters=["colour=red"])["item_id"]) == ["kite"]
    assert len(model.top_users("kite")) == 10
    assert len(model.recommend("unknown", k=5, filters=["size>0"])) == 5
    listed = set(model.recommend("unknown", k=100, filters=["brand=acme"])["item_id"])
    assert listed == {"kite", *(i for i in ITEM_IDS[2:] if matches_condition(i, "brand=acme"))}
    assert "i01" not in set(model.bought_together("i00")["item_id"])


def publish_kite(client, export_dir):
    kite = pd.DataFrame({"item_id": ["kite"], "brand": "Acme", "colour": "Red"})
    blocked = pd.DataFrame({"item_id": ITEM_IDS[:2]})
    flags = {"items": kite, "blocked_items": blocked, "top_k": 100}
    flags["items_feature_columns"] = "brand"
    return khgt_tf.republish(client.version, export_dir=export_dir, **flags)


def test_publish_keeps_the_columns_and_adds_those_of_new_items(client, tmp_path):
    assert_has_published_columns(publish_kite(client, tmp_path))


@pytest.mark.exhaustive
def test_a_nightly_run_keeps_the_columns_of_published_items(client, tmp_path):
    publish_kite(client, tmp_path / "models")
    version = train(tmp_path / "night", export_dir=tmp_path / "models")
    assert_has_published_columns(khgt_tf.republish(version, top_k=100))
