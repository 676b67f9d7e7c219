"""`features`, `normalize`, `fill` and `missing_marks`, from a packed output to serving."""

import json
import pickle
import shutil

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy import stats
from torch_geometric.data import Data

from featpack.pipeline import Config, run
from featpack.quantization import ConfigError, fit, scheme_names
from featpack.quantization.base.serialization import from_bytes
from featpack.quantization.scheme import get_scheme
from featpack.reader import Dequantizer, FeatureStore, PackedFeature, PackedGraph, SubgraphCollator
from featpack.reader.pyg import FillFeatures, stores
from featpack.storage import Fit, load_fit, pack
from support.data import ROOT, normal, same_bits, vectors, write_shards
from support.jobs import command

FIRST_RELEASE = ROOT / "tests/fixtures/format-1"
OPTIONS = {
    "features": ["emb", "price", "a*"],
    "normalize": {"price": "quantile", "*": "standard"},
    "fill": "mean",
    "missing_marks": True,
}


def table(rows=2000, seed=0, shift=0):
    x = normal(rows, 8, seed)
    age, price, emb = 40 + 12 * x[:, 0] + shift, np.exp(x[:, 1]) + shift, 3 * x[:, 2:] + 1
    columns = {"id": np.arange(rows) + 10_000 * seed, "age": pa.array(age, mask=np.arange(rows) % 10 == 0)}
    emb = pa.ListArray.from_arrays(vectors(emb).offsets, emb.reshape(-1), mask=pa.array(np.arange(rows) % 25 == 1))
    return pa.table(columns | {"price": price, "same": np.full(rows, 7.5), "emb": emb})


def job(folder, rows, name="out", **options):
    source = write_shards(folder / f"in-{len(list(folder.iterdir()))}", rows)
    run(Config(input=source, output=folder / name, id="id", workers=1, **options))
    return folder / name


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return job(tmp_path_factory.mktemp("inputs"), table(), scheme="means", bits=8)


def test_features_are_selected_and_ordered_and_the_store_says_where_they_lie(output):
    store, whole = FeatureStore(output, features=["emb", "pr*", "age", "price"]), FeatureStore(output)
    assert same_bits(store[:], whole[:][:, [3, 4, 5, 6, 7, 8, 1, 0]]) and store.shape == (2000, 8)
    assert store.spans == {"emb": slice(0, 6), "price": slice(6, 7), "age": slice(7, 8)}
    assert store.shapes == {"emb": (6,), "price": (), "age": ()}
    assert store.feature_names[5:] == ["emb[5]", "price", "age"]
    columns = store.unflatten(store[torch.tensor([[2, 3, 4]])])
    assert columns["emb"].shape == (1, 3, 6) and torch.equal(columns["age"][0], whole[2:5][:, 0])
    assert same_bits(FeatureStore(output, features="emb[2]")[:], whole[:][:, 5:6])
    nothing = FeatureStore(output, features=[])
    assert nothing[:3].shape == nothing.dequantizer().decode_in_torch(nothing.packed([0, 1, 2])).shape == (3, 0)


def test_standard_uses_the_mean_and_deviation_of_the_input_and_follows_fill(output):
    age = table()["age"].to_numpy().astype(np.float64)
    mean, deviation, plain = np.nanmean(age), np.nanstd(age), FeatureStore(output)[:]
    x = FeatureStore(output, normalize="standard")[:]
    np.testing.assert_allclose(x[:, 0], (plain[:, 0] - mean) / deviation, atol=1e-4)
    assert not x[:, 2].any()
    assert FeatureStore(output, normalize="standard", fill="mean")[0][0] == 0
    assert FeatureStore(output, normalize="standard", fill=0)[0][0] == pytest.approx(-mean / deviation, rel=1e-4)


def test_quantile_gives_a_normal_distribution(output):
    x = FeatureStore(output, normalize="quantile", fill=-1e9)[:].numpy()
    assert stats.kstest(x[:, 1], "norm").statistic < 0.02 and not x[:, 2].any()
    assert x[0, 0] == x[:, 0].min() == pytest.approx(stats.norm.ppf(0.5 / 1800), abs=1e-3)


def test_a_name_goes_before_a_glob(output):
    by_column = {"emb[1]": None, "emb": "quantile", "age": None, "*": "quantile", "[ps]*": "standard"}
    expected = [None, "standard", "standard", "quantile", None, *["quantile"] * 4]
    x, each = FeatureStore(output, normalize=by_column)[:], {m: FeatureStore(output, normalize=m)[:] for m in expected}
    assert same_bits(x, torch.stack([each[method][:, j] for j, method in enumerate(expected)], dim=1))


def test_marks_follow_the_features_and_tell_what_was_filled(output):
    store, rows = FeatureStore(output, **OPTIONS), torch.arange(2000)
    assert store.feature_names[-4:] == ["price", "age", "missing(emb)", "missing(age)"] and store[:].isfinite().all()
    columns = store.unflatten(store[:])
    assert torch.equal(columns["missing(age)"], (rows % 10 == 0).float())
    assert torch.equal(columns["missing(emb)"], (rows % 25 == 1).float())
    named = FeatureStore(output, features=["age", "price"], missing_marks=["price", "age"])
    assert named[0].isnan().tolist() == [True, False, False, False] and named[0][2:].tolist() == [0, 1]


def test_a_vector_with_missing_values_has_a_mark_for_each_and_a_filled_column_has_none(tmp_path):
    x = normal(50, 3)
    x[4, 1] = x[5, 0] = x[6, 2] = np.nan
    pack(pa.table({"v": vectors(x)}), tmp_path / "marked")
    store = FeatureStore(tmp_path / "marked", missing_marks=True)
    assert store.shapes["missing(v)"] == (3,) and np.array_equal(store[:][:, 3:], np.isnan(x))
    pack(pa.table({"v": vectors(x)}), tmp_path / "filled", fill="mean")
    assert FeatureStore(tmp_path / "filled", missing_marks=True).shape == (50, 3)
    with pytest.raises(ConfigError, match="packed with --fill"):
        FeatureStore(tmp_path / "filled", missing_marks=["v"])


def test_every_way_to_read_gives_the_same_rows(output, tmp_path):
    store, rows = FeatureStore(output, **OPTIONS), torch.tensor([0, 1, 1999, 7])
    expected, packed = store[rows], store.packed(rows)
    torch.save(store.dequantizer().state_dict(), tmp_path / "state.pt")
    loaded = Dequantizer(fit(normal(9, 2)))
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert list(loaded.unflatten(expected)) == list(store.spans)
    decoders = [store.dequantizer(), loaded, loaded.decode_in_torch, pickle.loads(pickle.dumps(loaded))]
    decoders += [
        torch.compile(loaded, fullgraph=True, backend="eager"),
        Dequantizer(load_fit(output).inputs(**OPTIONS)),
    ]
    for decode in decoders:
        assert same_bits(decode(packed), expected)
    for other in store.to("cpu"), pickle.loads(pickle.dumps(store)), FeatureStore(output, threads=2, **OPTIONS):
        assert same_bits(other[rows], expected) and same_bits(other.lookup(rows), expected)
    assert same_bits(PackedFeature(packed, store.dequantizer()).to_dense(), expected)
    assert same_bits(loaded.read(store._rows, rows.numpy()), expected)
    assert torch.equal(store.to(torch.float16)[rows], expected.half()) and store.to("meta")[rows].shape == (4, 10)
    assert store.topk(expected[2:], 1, metric="l2")[1].tolist() == [[1999], [7]]
    with pytest.raises(ConfigError, match="packed rows"):
        loaded.finish(FeatureStore(output)[rows])


def test_an_unknown_id_gets_the_normalized_mean_and_its_marks(output):
    store = FeatureStore(output, features=["age", "price"], normalize="standard", missing_marks=True)
    assert store.lookup([-1], missing="mean").tolist() == [[0, 0, 1]]
    assert store.lookup([-1], missing=5).tolist() == [[5, 5, 1]]


@pytest.mark.parametrize("normalize", ["*=standard,price=quantile", "{'*': standard, price: quantile}"])
def test_serving_gives_the_training_time_answer(output, tmp_path, capsys, normalize):
    expected, fitted = FeatureStore(output, **OPTIONS)[:30], load_fit(output)
    packed = fitted.encode(table()[:30].to_pylist())
    assert same_bits(fitted.inputs(**OPTIONS).decode(packed), expected)
    flags = ["--features", "emb,price,a*", "--normalize", normalize, "--fill", "mean", "--missing-marks"]
    outcome = command(capsys, "export-onnx", output, "--output", tmp_path / "x.onnx", *flags)
    session = onnxruntime.InferenceSession(tmp_path / "x.onnx")
    assert "[rows, 10]" in outcome.out and np.array_equal(session.run(None, {"packed": packed})[0], expected)
    columns = json.loads(session.get_modelmeta().custom_metadata_map["columns"])
    assert (columns["emb"], columns["age"]) == ({"start": 0, "shape": [6]}, {"start": 7, "shape": []})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["agee"]}, "Did you mean 'age'"),
        ({"features": [0]}, "list of column names"),
        ({"features": {"age", "price"}}, "list of column names"),
        ({"features": ["emb", "emb[1]"]}, "both alone and with its column"),
        ({"normalize": "standart"}, "Did you mean 'standard'"),
        ({"normalize": True}, "normalize must be"),
        ({"normalize": ["age"]}, "normalize must be"),
        ({"normalize": {"id": "standard"}}, "no feature 'id'"),
        ({"features": ["price"], "missing_marks": ["age"]}, "no selected column 'age'"),
        ({"features": ["price"], "fill": [1, 2]}, "a number or 1 numbers"),
    ],
)
def test_bad_options_are_refused(output, options, message):
    with pytest.raises(ConfigError, match=message):
        FeatureStore(output, **options)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", scheme_names())
def test_every_scheme(scheme, tmp_path):
    x = 2 * normal(400, 41) + 1
    x[::9, 0] = np.nan
    bits = {"bits": 4} if 4 in get_scheme(scheme).bits else {}
    pack(pa.table({"raw": x[:, 0], "a": x[:, 1], "v": vectors(x[:, 2:])}), tmp_path, scheme=scheme, raw=["raw"], **bits)
    order, marginals = [*range(2, 41), 0], load_fit(tmp_path).marginals()
    plain = FeatureStore(tmp_path, fill=0.5)[:].numpy()
    curves = zip(plain.T, marginals.knots, marginals.scores, strict=True)
    expected = {
        "standard": (plain - np.nanmean(x, axis=0)) / np.nanstd(x, axis=0),
        "quantile": np.stack([np.interp(*curve) for curve in curves], axis=1),
    }
    for method, values in expected.items():
        store = FeatureStore(tmp_path, features=["v", "raw"], normalize=method, fill=0.5)
        np.testing.assert_allclose(store[:], values[:, order], atol=1e-4)
        assert same_bits(store.dequantizer()(store.packed(slice(None))), store[:])


def normalized(folder, name=None, rows=slice(40)):
    return torch.cat([FeatureStore(folder, name, normalize=method)[rows] for method in ("standard", "quantile")], 1)


def write_no_marginals(patch):
    """As the release before them did."""
    patch.setattr(Fit, "has_marginals", False)
    patch.setattr(Fit, "recover_marginals", property(lambda _: None, lambda *_: None))


@pytest.mark.parametrize("lean", [False, True])
@pytest.mark.parametrize("is_old", [False, True])
def test_the_statistics_stay_those_of_the_fit(tmp_path, monkeypatch, lean, is_old):
    with monkeypatch.context() as patch:
        if is_old:
            write_no_marginals(patch)
        folder = job(tmp_path, table(), lean=lean, scheme="means", bits=8)
    assert load_fit(folder).has_marginals is not is_old
    before, price = normalized(folder), normalized(folder, rows=slice(None))[:, [1, 10]].numpy()
    assert abs(price[:, 0].std() - 1) < 0.01 and stats.kstest(price[:, 1], "norm").statistic < 0.04
    job(tmp_path, table(500, seed=1, shift=30), append=True)
    other = job(tmp_path, table()[:40], "other", fit=folder, lean=True)
    assert len(FeatureStore(folder)) == 2500
    assert same_bits(normalized(folder), before) and same_bits(normalized(other), before)


def test_a_profile_alone_places_zeros_flags_and_counts(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    x = np.c_[random.random(3000) < 0.3, random.poisson(1.5, 3000), normal(3000, 1) * (random.random((3000, 1)) < 0.5)]
    with monkeypatch.context() as patch:
        write_no_marginals(patch)
        pack(np.c_[x, np.zeros(3000), np.ones(3000)].astype(np.float32), tmp_path, lean=True)
    scores = FeatureStore(tmp_path, normalize="quantile")[:].numpy()
    errors = scores[:, :3] - stats.norm.ppf((stats.rankdata(x, axis=0) - 0.5) / 3000)
    assert (np.sqrt(np.mean(errors**2, axis=0)) < 0.15).all() and not scores[:, 3:].any()


@pytest.mark.parametrize("name", ["clip", "means", "int4", "q4_0", "trellis", "gigl"])
def test_outputs_of_the_first_release(name):
    folder = FIRST_RELEASE / "output"
    x = load_fit(folder, name).matrix(pq.read_table(FIRST_RELEASE / "input.parquet")).astype(np.float64)
    plain, (standard, quantile) = FeatureStore(folder, name)[:].numpy(), normalized(folder, name).chunk(2, dim=1)
    np.testing.assert_allclose(standard, (plain - np.nanmean(x, axis=0)) / np.nanstd(x, axis=0), atol=1e-5)
    for decoded, scores, values in zip(plain.T, quantile.T, x.T, strict=True):
        values = np.sort(values[~np.isnan(values)])
        expected = np.interp(decoded, values, stats.norm.ppf((stats.rankdata(values) - 0.5) / len(values)))
        np.testing.assert_allclose(scores, expected, atol=0.1)


def test_an_append_to_the_first_release_keeps_its_statistics(tmp_path):
    folder = shutil.copytree(FIRST_RELEASE / "output", tmp_path / "out")
    before, rows = normalized(folder, "clip"), pq.read_table(FIRST_RELEASE / "input.parquet")[:5]
    more = rows.set_column(rows.schema.get_field_index("id"), "id", pa.array(list("vwxyz")))
    run(
        Config(tables={"clip": {"input": write_shards(tmp_path / "more", more)}}, output=folder, append=True, workers=1)
    )
    assert len(FeatureStore(folder, "clip")) == 45 and same_bits(normalized(folder, "clip"), before)


def test_a_reused_fit_of_the_first_release_has_deviations_but_no_quantiles(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        write_no_marginals(patch)
        patch.setattr(Fit, "profiles_of", lambda *_: [])
        origin = job(tmp_path, table())
        other = job(tmp_path, table()[:40], "other", fit=origin)
    assert same_bits(*(FeatureStore(folder, normalize="standard")[:40] for folder in (origin, other)))
    with pytest.raises(ConfigError, match="pack again with --fit"):
        FeatureStore(other, normalize="quantile")


def test_state_dicts_and_pickles_from_before_these_options_load():
    saved = torch.load(ROOT / "tests/fixtures/pickles/dequantizer.pt", weights_only=False)
    store = FeatureStore(FIRST_RELEASE / "output", "clip", fill=3, dtype=torch.float64)
    loaded = FeatureStore(FIRST_RELEASE / "output", "clip", normalize="standard", dtype=torch.float64).dequantizer()
    assert "codec" not in from_bytes(loaded.recipe) and "codec" in from_bytes(store.dequantizer().recipe)
    loaded.load_state_dict(saved["state_dict"])
    for decode in loaded, saved["module"], saved["module"].decode_in_torch:
        assert torch.equal(decode(store.packed(slice(None))), store[:])
    assert saved["module"].state_dict().keys() == saved["state_dict"].keys()
    (unpickled := FeatureStore.__new__(FeatureStore)).__setstate__(store.__getstate__()[:5])
    assert torch.equal(unpickled[:], store[:])


def test_graph_batches_and_pyg_follow_each_table_s_options(homogeneous):
    last = FeatureStore(homogeneous, "user").feature_names[-1]
    graph = PackedGraph(homogeneous, features={"user": [last]}, normalize="standard")
    nodes = FeatureStore(homogeneous, "user", normalize="standard")[:][:, -1:]
    edges = FeatureStore(homogeneous, "follows", normalize="standard")[:]
    batch = SubgraphCollator(graph)([0, 5]).to_pyg()
    assert torch.equal(batch.x, nodes[batch.n_id]) and torch.equal(batch.edge_attr, edges[batch.e_id])
    assert torch.equal(stores(graph)[0].get_tensor(None, "x", batch.n_id), batch.x)
    packed = FillFeatures(graph, packed=True)(Data(n_id=batch.n_id))
    assert packed.x.dtype == torch.uint8 and torch.equal(FillFeatures(graph)(packed).x, batch.x)
    bare = PackedGraph(homogeneous, features={"follows": []})
    assert SubgraphCollator(bare)([0]).edge_features is None
    for options in {"features": [last]}, {"normalize": {"users": "standard"}}:
        with pytest.raises(ConfigError, match="user"):
            PackedGraph(homogeneous, **options)
