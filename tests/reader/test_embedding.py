import copy
import io
import pickle

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from featpack.quantization import ConfigError, PackedShapeError, scheme_names
from featpack.quantization.inputs import bag_pooling
from featpack.quantization.scheme import get_scheme
from featpack.reader import FeatureStore, PackedEmbedding, PackedEmbeddingBag, embedding, threads
from featpack.storage import RowIndexError
from support.data import normal, same_bits, vectors
from support.jobs import pack

ROWS = 300
INPUT = torch.randint(ROWS, (24,), generator=torch.Generator().manual_seed(0)).index_fill_(0, torch.tensor([2, 9]), 5)
OFFSETS, WEIGHTS = torch.tensor([0, 0, 7, 8, 20]), torch.linspace(-1, 2, 24)
OPTIONS = [
    {},
    {"fill": "mean"},
    {"features": ["emb"]},
    {"features": ["emb"], "normalize": "standard", "fill": 1},
    {"features": ["emb[7]", "price"], "normalize": "quantile", "fill": 0, "missing_marks": True},
]


def pack_items(folder, seed=0, rows=ROWS, missing=True, **options):
    x = normal(rows, 42, seed=seed)
    x[::7, 0] = np.nan if missing else 0
    columns = {"price": pa.array(x[:, 0], from_pandas=True), "age": x[:, 1], "emb": vectors(x[:, 2:])}
    pack(folder, pa.table(columns), **{"bits": 4, "num_shards": 2, **options})
    return folder / "out"


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return pack_items(tmp_path_factory.mktemp("items"))


@pytest.fixture(scope="module")
def store(output):
    return FeatureStore(output, fill="mean")


@pytest.fixture(scope="module")
def refitted(tmp_path_factory):
    """A table of the same shape, with other values and longer packed rows."""
    return FeatureStore(pack_items(tmp_path_factory.mktemp("refitted"), seed=1, bits=8, missing=False))


@pytest.fixture(params=["kernels", "torch operations"])
def path(request, monkeypatch):
    if request.param != "kernels":
        monkeypatch.setattr(embedding, "is_eager", lambda tensor: False)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5, equal_nan=True)


def check_bag(store, arguments, **options):
    expected = nn.EmbeddingBag.from_pretrained(store[:], **options)(*arguments)
    close(PackedEmbeddingBag(store, **options)(*arguments), expected)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_layers_equal_torchs_on_the_decoded_rows(output, path, options):
    store = FeatureStore(output, **options)
    layer, oracle = PackedEmbedding(store, padding_idx=5), nn.Embedding.from_pretrained(store[:], padding_idx=5)
    assert (layer.num_embeddings, layer.embedding_dim) == (oracle.num_embeddings, oracle.embedding_dim)
    for rows in (INPUT, INPUT.view(2, 3, 4).int().mT, INPUT[::2], INPUT[0], INPUT[:0]):
        assert same_bits(layer(rows).numpy(), oracle(rows).numpy())
    check_bag(store, (INPUT, OFFSETS))
    check_bag(store, (INPUT.int(), OFFSETS.int(), WEIGHTS), mode="sum", padding_idx=5 - ROWS)
    check_bag(store, (INPUT.view(4, 6).T, None, WEIGHTS.view(4, 6).T), mode="sum", include_last_offset=True)


@pytest.mark.parametrize("features", [None, ["emb"]])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@given(bags=st.lists(st.lists(st.integers(0, 6), max_size=5), min_size=1, max_size=6), data=st.data())
def test_any_bags_equal_torchs(output, features, mode, bags, data):
    store, has_last = FeatureStore(output, fill=2, features=features), data.draw(st.booleans())
    offsets = torch.tensor([0, *map(len, bags)]).cumsum(0)[: len(bags) + has_last]
    rows = torch.tensor([row for bag in bags for row in bag], dtype=torch.int64)
    options = {"mode": mode, "include_last_offset": has_last, "padding_idx": data.draw(st.none() | st.integers(0, 6))}
    with pytest.MonkeyPatch.context() as patch:
        if data.draw(st.booleans()):
            patch.setattr(embedding, "is_eager", lambda tensor: False)
        check_bag(store, (rows, offsets), **options)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", scheme_names())
def test_every_scheme(tmp_path, scheme):
    options = {"bits": max(get_scheme(scheme).bits, key=lambda bits: (bits == 4, bits))}
    options |= {} if get_scheme(scheme).has_mask else {"raw": "price"}
    output = pack_items(tmp_path, scheme=scheme, **options)
    for store in (FeatureStore(output, **options) for options in OPTIONS):
        assert same_bits(PackedEmbedding(store)(INPUT).numpy(), store[INPUT].numpy())
        check_bag(store, (INPUT, OFFSETS), padding_idx=5)
        check_bag(store, (INPUT, OFFSETS, WEIGHTS), mode="sum")


@pytest.mark.parametrize("options", OPTIONS[2:4], ids=str)
def test_a_selected_vector_keeps_the_fastest_kernel(output, monkeypatch, options):
    monkeypatch.delattr(bag_pooling, "_pool_in_chunks")
    check_bag(FeatureStore(output, **options), (INPUT, OFFSETS))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_missing_value_makes_its_feature_nan_unless_it_is_padding(output, path, mode):
    bags = torch.tensor([[7, 1], [1, 7], [1, 2], [14, 1], [14, 14]])
    pooled = PackedEmbeddingBag(FeatureStore(output), mode, padding_idx=14)(bags)
    assert pooled.isnan().nonzero().tolist() == [[0, 0], [1, 0]] and not pooled[4].any()


def test_no_bags_and_bags_of_no_length(store, path):
    layer = PackedEmbeddingBag(store)
    assert layer(INPUT[:0], OFFSETS[:0]).shape == layer(INPUT[:0].view(0, 3)).shape == (0, 42)
    assert torch.equal(layer(INPUT[:0].view(3, 0)), torch.zeros(3, 42))


@pytest.mark.parametrize("features", [None, ["emb"]])
def test_threads_share_the_bags(output, monkeypatch, features):
    monkeypatch.setattr(threads, "_MIN_VALUES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    store = FeatureStore(output, features=features)
    check_bag(store, (INPUT, OFFSETS, WEIGHTS), mode="sum", padding_idx=5)
    close(PackedEmbedding(store)(INPUT), store[INPUT])


def test_the_arguments_are_not_written_to(store):
    rows, offsets, weights = INPUT.clone(), torch.tensor([0, 4, 24]), WEIGHTS.clone()
    PackedEmbeddingBag(store, "sum", include_last_offset=True, padding_idx=5)(rows, offsets, weights)
    assert torch.equal(rows, INPUT) and torch.equal(weights, WEIGHTS) and offsets.tolist() == [0, 4, 24]


def weight_gradient(layer):
    weights = WEIGHTS.clone().requires_grad_()
    layer(INPUT, OFFSETS, weights).square().mean().backward()
    return weights.grad


def test_weights_get_torchs_gradient(store):
    oracle = nn.EmbeddingBag.from_pretrained(store[:], mode="sum", padding_idx=5)
    close(weight_gradient(PackedEmbeddingBag(store, "sum", padding_idx=5)), weight_gradient(oracle))


@pytest.mark.parametrize("kind", [PackedEmbedding, PackedEmbeddingBag])
def test_layers_follow_types_and_devices(store, kind):
    layer, rows = kind(store), INPUT.view(4, 6)
    expected = layer(rows)
    assert torch.equal(kind(store.to(torch.bfloat16))(rows), expected.bfloat16())
    assert torch.equal(nn.Sequential(layer).half()(rows), expected.half())
    assert torch.equal(layer.type(torch.float64)(rows), expected.double())
    assert torch.equal(layer.to(torch.float32).share_memory()(rows), expected) and layer.packed.is_shared()
    for moved in (layer.to("meta", torch.float16), kind(store.to("meta", torch.float16))):
        result = moved(rows.to("meta"))
        assert (result.is_meta, result.shape, result.dtype) == (True, expected.shape, torch.float16)
    with pytest.raises(ConfigError, match="input is on cpu, and the layer on meta"):
        layer(rows)


def test_the_table_is_neither_trained_nor_broadcast(store):
    layer = PackedEmbedding(store).requires_grad_()
    assert not list(layer.parameters()) and all(buffer is not layer.packed for buffer in layer.buffers())


@pytest.mark.parametrize("kind", [PackedEmbedding, PackedEmbeddingBag])
def test_a_state_dict_restores_the_rows_and_their_decoding(output, refitted, kind):
    rows, file, loaded = INPUT.view(4, 6), io.BytesIO(), refitted.to("cpu")
    saved = nn.Sequential(kind(FeatureStore(output, fill=3, normalize="standard")))
    torch.save(saved.state_dict(), file)
    assert file.tell() < ROWS * 42 * 4 / 2
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model = nn.Sequential(kind(loaded))
    assert model[0].packed.data_ptr() == kind(loaded).packed.data_ptr()
    model(rows)
    model.load_state_dict(state)
    assert torch.equal(model(rows), saved(rows)) and torch.equal(loaded[:], refitted[:])
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(model(rows), saved(rows))
    model.to("meta").load_state_dict(state, assign=True)
    assert torch.equal(model(rows), saved(rows))


def test_a_state_dict_that_does_not_fit_changes_nothing(output, store, refitted):
    layer, state = PackedEmbedding(store), PackedEmbedding(refitted).state_dict()
    for bad, error, message in [
        ({"packed": state["packed"]}, ConfigError, "both or neither"),
        ({"dequantizer._extra_state": state["dequantizer._extra_state"]}, ConfigError, "both or neither"),
        ({**state, "packed": state["packed"][1:]}, ConfigError, r"\[299, 42\].*\[300, 42\]"),
        ({**state, "packed": layer.packed}, PackedShapeError, "42 bytes"),
        (PackedEmbedding(FeatureStore(output, features=["emb"])).state_dict(), ConfigError, r"\[300, 40\]"),
    ]:
        with pytest.raises(error, match=message):
            layer.load_state_dict(bad, strict=False)
    assert layer.load_state_dict({}, strict=False).missing_keys == list(state)
    assert torch.equal(layer(INPUT), store[INPUT])


class Model(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.item, self.history = PackedEmbedding(store), PackedEmbeddingBag(store, "sum", padding_idx=5)

    def forward(self, rows, offsets, weights):
        return self.history(rows, offsets, weights) + self.item(offsets) * self.history(rows[None])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_layers_compile_as_one_graph(store, refitted, backend):
    torch.compiler.reset()
    model = Model(store)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for arguments in [(INPUT, OFFSETS, WEIGHTS), (INPUT[:9], OFFSETS[:3], WEIGHTS[:9])]:
        close(compiled(*arguments), model(*arguments))
    close(weight_gradient(compiled), weight_gradient(model))
    with pytest.raises(RowIndexError, match="row -1 "):
        compiled(torch.full((24,), -1), OFFSETS, WEIGHTS)
    model.load_state_dict(Model(refitted).state_dict())
    close(compiled(INPUT, OFFSETS, WEIGHTS), Model(refitted)(INPUT, OFFSETS, WEIGHTS))


def test_copies_share_a_compiled_graph_and_outlive_the_original(output):
    torch.compiler.reset()
    graphs, rows = [], torch.tensor([[7, 8]])
    run = torch.compile(
        lambda layer: layer(rows), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for fill, duplicate in enumerate([copy.deepcopy, copy.copy, lambda layer: pickle.loads(pickle.dumps(layer))]):
        store = FeatureStore(output, fill=fill)
        close(run(duplicate(PackedEmbeddingBag(store))), store[rows].mean(1))
    assert len(graphs) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_only_torch(store, strict):
    model, arguments = Model(store), (INPUT, OFFSETS, WEIGHTS)
    program = torch.export.export(model, arguments, strict=strict)
    assert not any("featpack" in str(node.target) for node in program.graph.nodes)
    close(program.module()(*arguments), model(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_with_padding_export_to_onnx(store, tmp_path, mode):
    layer, rows = PackedEmbeddingBag(store, mode, padding_idx=0).eval(), torch.tensor([[3, 0, 5], [0, 0, 0], [1, 2, 4]])
    path = tmp_path / "bag.onnx"
    torch.onnx.export(layer, (rows[:2],), path, dynamic_shapes=({0: "bags"},), dynamo=True, verbose=False)
    (pooled,) = onnxruntime.InferenceSession(path).run(None, {"input": rows.numpy()})
    close(torch.from_numpy(pooled), layer(rows))


@pytest.mark.parametrize("row", [-1, ROWS, 2**62])
def test_rows_out_of_range(store, row):
    for layer in (PackedEmbedding(store), PackedEmbeddingBag(store, padding_idx=-1)):
        with pytest.raises(RowIndexError, match=f"row {row} is out of range for 300 rows"):
            layer(torch.tensor([[0, row]]))


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("offsets", "has_last", "message"),
    [
        ([1, 2], False, "start at 0"),
        ([0, 9, 3], False, r"offsets\[2\] is 3 after 9"),
        ([0, -(2**63)], False, "must ascend"),
        ([0, 25], False, r"offsets\[1\] is 25, beyond the 24"),
        ([0, 20], True, "end at the 24 entries"),
        ([], True, r"\[bags \+ 1\]"),
        ([], False, "one for each bag"),
        ([[0]], False, r"\[bags\]"),
    ],
)
def test_bad_offsets(store, offsets, has_last, message, needs_gradient):
    layer = PackedEmbeddingBag(store, "sum", include_last_offset=has_last)
    with pytest.raises(ConfigError, match=message):
        layer(INPUT, torch.tensor(offsets, dtype=torch.int64), WEIGHTS.clone().requires_grad_(needs_gradient))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda store: PackedEmbedding("out"), ConfigError, "FeatureStore"),
        (lambda store: PackedEmbedding(store, padding_idx=ROWS), ConfigError, "from -300 to 299"),
        (lambda store: PackedEmbedding(store)(WEIGHTS), RowIndexError, "not torch.float32"),
        (lambda store: PackedEmbedding(store)([1]), RowIndexError, "not list"),
        (lambda store: PackedEmbeddingBag(store, "avg"), ConfigError, "mode must be"),
        (lambda store: PackedEmbeddingBag(store)(INPUT), ConfigError, r"\[24\] without offsets"),
        (lambda store: PackedEmbeddingBag(store)(INPUT[None], OFFSETS), ConfigError, r"\[1, 24\] with offsets"),
        (lambda store: PackedEmbeddingBag(store)(INPUT, OFFSETS.float()), RowIndexError, "offsets must be"),
        (lambda store: PackedEmbeddingBag(store)(INPUT, OFFSETS, WEIGHTS), ConfigError, "need mode='sum'"),
        (lambda store: PackedEmbeddingBag(store, "sum")(INPUT, OFFSETS, WEIGHTS[1:]), ConfigError, r"shape \[24\]"),
    ],
)
def test_bad_arguments(store, call, error, message):
    with pytest.raises(error, match=message):
        call(store)
