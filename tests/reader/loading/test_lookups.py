"""`lookups` of a `PackedDataset`."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from torch.utils.data import DataLoader

from featpack.quantization import ConfigError
from featpack.reader import FeatureStore, PackedDataset
from featpack.storage import DuplicateIdError, UnknownIdError
from support.training import ITEM, ITEM_IDS, NODE, USER_IDS, node_table, pack, pack_tables

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ROWS = 60
HISTORY = [[ITEM_IDS[(row + k) % 15] for k in range(row % 5)] if row % 7 else None for row in range(ROWS)]
A, B, C = USER_IDS[:3]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    clicks = {
        "price": np.arange(float(ROWS)),
        "user_id": np.array(USER_IDS)[np.arange(ROWS) * 7 % 40],
        "item_id": pa.array([ITEM_IDS[row % 15] for row in range(ROWS)]).dictionary_encode(),
        "history": pa.array(HISTORY, pa.list_(pa.string())),
        "friends": pa.array([[A, B, C], [C, 0, 0]] * 30, pa.list_(pa.int64(), 3)),
        "referrer": [B, None, 5] * 20,
        "seen": [[B, None, 5, 0], [], None] * 20,
    }
    tables = {"user": node_table(USER_IDS, NODE), "item": node_table(ITEM_IDS, ITEM), "clicks": (clicks, {})}
    tables["twice"] = node_table(USER_IDS * 2, NODE)
    return pack_tables(tmp_path_factory.mktemp("lookups"), tables)


@pytest.fixture(scope="module")
def users(output):
    return FeatureStore(output, "user")


@pytest.fixture(scope="module")
def items(output):
    return FeatureStore(output, "item", dtype=torch.float16)


def clicks(output, *lookup, size=16, **options):
    return PackedDataset(output, size, False, table="clicks", lookups={"it": lookup}, **options)


def first(*arguments, **options):
    return next(iter(clicks(*arguments, **options)))


@pytest.mark.parametrize("stream", [False, True])
def test_a_lookup_is_the_stores_lookup_of_the_batchs_ids(output, users, items, stream):
    lookups = {"user": (users, "user_id"), "item": (items, "item_id")}
    dataset = PackedDataset(output, 16, table="clicks", lookups=lookups, stream=stream, where=pc.field("user_id") != A)
    assert len(dataset) == 4
    for batch in dataset:
        assert list(batch)[-2:] == ["user", "item"] and batch["item"].dtype == torch.float16
        assert torch.equal(batch["user"], users.lookup(batch["user_id"]))
        assert torch.equal(batch["item"], items.lookup(batch["item_id"]))


def test_the_id_column_need_not_be_yielded(output, users):
    batch = first(output, users, "user_id", columns=[])
    assert list(batch) == ["x", "it"] and batch["it"][:3, 0].tolist() == [NODE, NODE + 7, NODE + 14]


@pytest.mark.parametrize("options", [{}, {"length": 2}, {"length": 2, "keep": "last"}, {"length": 6}])
@pytest.mark.parametrize("size", [1, 16])
def test_lists_are_padded_or_ragged(output, items, options, size):
    length = options.get("length", 99)
    cut = slice(-length, None) if "keep" in options else slice(length)
    padded, ragged = (clicks(output, items, "history", options | {"ragged": flag}, size=size) for flag in (False, True))
    for batch, flat in zip(padded, ragged, strict=True):
        lists = [(ids or [])[cut] for ids in batch["history"]]
        assert batch["it"].shape == (len(lists), options.get("length", max(map(len, lists))), 5)
        for ids, values, mask in zip(lists, batch["it"], batch["it_mask"], strict=True):
            assert torch.equal(values[: len(ids)], items.lookup(ids)) and not values[len(ids) :].any()
            assert mask.tolist() == [k < len(ids) for k in range(len(mask))]
        assert torch.equal(flat["it"], batch["it"][batch["it_mask"]]) and flat["it_mask"].all()
        assert flat["it_offsets"].tolist() == np.cumsum([0, *map(len, lists)]).tolist()


def test_a_padding_id_is_no_row(output, users):
    batch = first(output, users, "friends", {"padding_id": 0}, size=2)
    assert torch.equal(batch["it"], users.lookup(batch["friends"], missing="zeros"))
    assert batch["it_mask"].tolist() == [[True, True, True], [True, False, False]]
    batch = first(output, users, "friends", {"padding_id": A, "missing": -1, "ragged": True}, size=2)
    assert batch["it"][:, 0].tolist() == [NODE + 1, NODE + 2, NODE + 2, -1, -1]
    assert batch["it_offsets"].tolist() == [0, 2, 5]


@pytest.mark.parametrize("missing", ["zeros", "mean", "nan", -3])
def test_unknown_and_null_ids_get_the_missing_row_and_padding_gets_zeros(output, users, missing):
    batch = first(output, users, "referrer", {"missing": missing}, size=3)
    expected = users.lookup([B, None, 5], missing=missing)
    torch.testing.assert_close(batch["it"], expected, rtol=0, atol=0, equal_nan=True)
    assert batch["it_mask"].tolist() == [True, False, False]
    batch = first(output, users, "seen", {"missing": missing, "padding_id": 0}, size=3)
    torch.testing.assert_close(batch["it"][0, :3], expected, rtol=0, atol=0, equal_nan=True)
    assert not batch["it"][0, 3].any() and not batch["it"][1:].any() and batch["it_mask"].sum() == 1


@pytest.mark.parametrize(("column", "ids"), [("referrer", "None, 5"), ("seen", "None, 5, 0")])
def test_unknown_and_null_ids_are_errors_by_default(output, users, column, ids):
    with pytest.raises(UnknownIdError, match=f"lookup 'it': no row of .* has id {ids}, from .*'{column}'.*'missing'"):
        first(output, users, column)


def test_packed_lookups_decode_to_the_others(output, users):
    for column in ("user_id", "seen"):
        plain, packed = (first(output, users, column, {"missing": "zeros"}, packed=flag) for flag in (False, True))
        assert packed["it"].dtype == packed["x"].dtype == torch.uint8
        decoded = users.dequantizer()(packed["it"])
        assert torch.equal(torch.where(packed["it_mask"][..., None], decoded, 0), plain["it"])
    batch = first(output, users, "referrer", {"missing": "mean", "packed": False}, packed=True)
    assert batch["x"].dtype == torch.uint8 and torch.equal(batch["it"], users.lookup(batch["referrer"], missing="mean"))


def test_a_stores_columns_are_joined_too(output, users):
    batch = first(output, users, "friends", {"padding_id": 0, "columns": ["label", "train"]}, size=2)
    assert batch["it_label"].tolist() == [[0, 1, 2], [2, 0, 0]]
    assert batch["it_train"].tolist() == [[True, False, True], [True, False, False]]


def test_a_loaded_or_moved_store_serves(output, users):
    expected = first(output, users, "seen", {"missing": "mean"})["it"]
    assert torch.equal(first(output, users.to("cpu"), "seen", {"missing": "mean"})["it"], expected)
    moved = first(output, users.to("meta"), "seen", {"missing": "mean"})["it"]
    assert moved.is_meta and moved.shape == expected.shape


def test_a_store_with_repeated_ids_needs_latest(output):
    twice = FeatureStore(output, "twice")
    with pytest.raises(DuplicateIdError):
        clicks(output, twice, "user_id")
    assert first(output, twice, "user_id", {"duplicates": "latest"})["it"][0, 0] == NODE + 40


def test_uuids_are_found_by_their_text_or_bytes(tmp_path):
    ids = [uuid.UUID(int=number) for number in (7, 8)]
    stored = pa.array([value.bytes for value in ids], pa.uuid())
    columns = {"id": stored, "a": [1.0, 2.0], "other": stored[::-1], "text": [[str(ids[1]), "none"], [str(ids[0])]]}
    output = pack(tmp_path, columns, id="id", raw=["a"])
    store = FeatureStore(output)
    lookups = {"one": (store, "other"), "many": (store, "text", {"padding_id": "none"})}
    (batch,) = PackedDataset(output, shuffle=False, lookups=lookups)
    assert batch["one"].tolist() == [[2], [1]] and batch["many"].tolist() == [[[2], [0]], [[1], [0]]]


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_the_same_batches(output, users, items, context):
    lookups = {"user": (users, "referrer", {"missing": "mean"}), "past": (items, "history", {"packed": True})}
    dataset = PackedDataset(output, 8, table="clicks", columns=[], lookups=lookups).split(0.7, 0.3, by="user_id")[0]
    loader = DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context=context)
    torch.testing.assert_close(list(loader), list(dataset), rtol=0, atol=0)
    assert len(dataset) > 2


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ("userid", {}, "no pass-through column 'userid'. Did you mean 'user_id'"),
        ("price", {}, "no pass-through column 'price'"),
        ("history", {}, "ids are int64, and the column 'history' holds list"),
        ("user_id", {"mising": "zeros"}, "Did you mean 'missing'"),
        ("user_id", {"missing": "skip"}, "missing must be"),
        ("user_id", {"duplicates": "keep"}, "duplicates must be"),
        ("user_id", {"ragged": True}, "for lists of ids"),
        ("user_id", {"missing": "mean", "packed": True}, "packed rows cannot hold"),
        ("user_id", {"columns": "name"}, "'name' does not fit a tensor"),
        ("user_id", {"columns": ["age"]}, "no column 'age'"),
        ("seen", {"length": 0}, "length must be"),
        ("seen", {"keep": "middle"}, "keep must be"),
        ("seen", {"padding_id": "0"}, "padding_id must be one id of the type int64"),
        ("seen", {"padding_id": [0, 1]}, "padding_id must be one id"),
        ("seen", "zeros", r"must be \(FeatureStore, column\)"),
    ],
)
def test_a_bad_lookup_is_named_on_opening(output, users, column, options, message):
    with pytest.raises(ConfigError, match=f"the lookup 'it': .*{message}"):
        clicks(output, users, column, options)


def test_clashing_names_and_stores_without_ids_are_refused(output, users):
    cases = [
        ({"x": (users, "user_id")}, "two entries 'x'"),
        ({"friends": (users, "friends")}, "two entries 'friends'"),
        ({"a": (users, "seen"), "a_mask": (users, "user_id")}, "two entries 'a_mask'"),
        ({"a": (FeatureStore(output, "clicks"), "user_id")}, "without --id"),
        ([(users, "user_id")], "must be a dict"),
    ]
    for lookups, message in cases:
        with pytest.raises(ConfigError, match=message):
            PackedDataset(output, table="clicks", lookups=lookups)
