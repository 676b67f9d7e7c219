import pickle
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from featpack.quantization import ConfigError, fit, scheme_names
from featpack.quantization.forms import Segment
from featpack.quantization.scheme import get_scheme
from featpack.reader import Dequantizer, FeatureStore, dequantizer
from featpack.storage import RowIndexError, RowStore, UnknownIdError
from support.data import normal, same_bits

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
ROWS = torch.tensor([[999, 0], [400, 400]])


@pytest.fixture
def store(numbered_outputs):
    return FeatureStore(numbered_outputs["arrow"])


@pytest.mark.parametrize("shards", ["arrow", "parquet", "tfrecord"])
@pytest.mark.parametrize("move", [lambda store: store.to("cpu"), FeatureStore.share_memory_])
def test_a_moved_store_reads_its_own_copy(numbered_outputs, store, shards, move, monkeypatch):
    expected, packed = store[:], store.packed(ROWS)
    moved = move(FeatureStore(numbered_outputs[shards]))
    monkeypatch.setattr(RowStore, "_gather", None)
    assert torch.equal(moved[ROWS], expected[ROWS]) and torch.equal(moved[5], expected[5])
    assert torch.equal(moved.packed(ROWS), packed) and torch.equal(moved.lookup([1007]), expected[7:8])
    for row in -1, 1000:
        with pytest.raises(RowIndexError):
            moved[[row]]


def test_to_leaves_the_original_and_decodes_on_the_device(store):
    moved = store.to("meta", torch.bfloat16)
    assert (store.device.type, store.dtype, moved.device.type) == ("cpu", torch.float32, "meta")
    for values in moved[ROWS], moved[ROWS.to("meta")], moved.lookup([[1000, 5], [1, 2]], missing="mean"):
        assert values.is_meta and values.shape == (2, 2, 6) and values.dtype == torch.bfloat16
    assert moved.packed(3).is_meta and all(buffer.is_meta for buffer in moved.dequantizer().buffers())
    assert pickle.loads(pickle.dumps(moved)).device.type == "meta"
    with pytest.raises(RowIndexError):
        moved[[-1]]


def use_only_torch(monkeypatch):
    """The CPU stands in for an accelerator: the dequantizer treats its memory as one's, and the kernels are gone."""
    monkeypatch.setattr(dequantizer, "_in_plain_memory", lambda packed: False)
    monkeypatch.setattr(Segment, "decode", lambda *_: pytest.fail("a numba kernel decoded the rows"))


def test_the_accelerator_path_gives_the_same_values_and_checks_its_rows(store, monkeypatch):
    selections = [ROWS, slice(3, 9), slice(None), 5, torch.arange(1000) % 3 == 0, ROWS[:0]]
    expected, moved = [store[rows] for rows in selections], store.to("cpu")
    expected_lookup = store.lookup([1003, 5], missing="mean")
    moved._on_cpu = False
    use_only_torch(monkeypatch)
    for rows, values in zip(selections, expected, strict=True):
        assert torch.equal(moved[rows], values)
    assert torch.equal(moved.lookup([1003, 5], missing="mean"), expected_lookup)
    with pytest.raises(RowIndexError, match="row -1"):
        moved[torch.tensor([3, -1])]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is an accelerator")
def test_pinning_without_an_accelerator_warns(store):
    with pytest.warns(UserWarning, match="not pinned"):
        assert store.pin_memory_() is store
    assert not store.is_pinned()


def test_a_private_copy_pickles_as_a_path(store):
    content = pickle.dumps(store.to("cpu"))
    assert len(content) < 1000 < store.nbytes and torch.equal(pickle.loads(content)[ROWS], store[ROWS])


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_read_the_very_memory_that_is_shared(store, start):
    assert store.share_memory_() is store and store.is_shared()
    loader = DataLoader(store, batch_size=500, num_workers=1, persistent_workers=True, multiprocessing_context=start)
    assert torch.equal(torch.cat(list(loader)), store[:])
    store._matrix[0] = store._matrix[7]
    assert next(iter(loader))[0, 0] == 1007


def test_threads_split_a_large_gather_also_after_a_fork(numbered_outputs, store, monkeypatch):
    threaded, rows = FeatureStore(numbered_outputs["arrow"], threads=3), torch.arange(300_001) % 1000
    seen, decode = set(), RowStore._gather
    monkeypatch.setattr(RowStore, "_gather", lambda *given: seen.add(threading.get_ident()) or decode(*given))
    values = threaded[rows]
    assert len(seen) > 1 and torch.equal(values, store[rows])
    (forked,) = DataLoader(threaded, sampler=[rows.numpy()], batch_size=None, num_workers=1, timeout=60)
    assert torch.equal(forked, values)
    with pytest.raises(RowIndexError, match="row 1000"):
        threaded[torch.cat([rows, torch.tensor([1000])])]


def test_an_unknown_id_gets_the_chosen_row(store):
    means = np.r_[1499.5, normal(1000, 5).mean(axis=0)]
    for missing, expected in [("zeros", 0.0), ("nan", np.nan), ("mean", means), (-1, -1.0)]:
        values = store.lookup([5, 1003, None], missing=missing)
        assert torch.equal(values[1], store[3])
        np.testing.assert_allclose(values[[0, 2]], np.broadcast_to(expected, (2, 6)), atol=1e-5)
    assert store.lookup(5, missing="zeros").tolist() == [0] * 6
    assert store.to(torch.float16).lookup([5], missing="mean").dtype == torch.float16
    with pytest.raises(UnknownIdError):
        store.lookup([5])
    with pytest.raises(ConfigError, match="'zeros'"):
        store.lookup([1000], missing="skip")


def masked_codec(scheme="clip", seed=0):
    x = normal(300, 12, seed) * 1e5
    x[::7, 2] = np.nan
    codec = fit(x, scheme=scheme, bits=4)
    return codec, torch.from_numpy(codec.encode(x))


@pytest.mark.parametrize("scheme", ["clip", "means", "pca"])
def test_a_dtype_change_leaves_the_dequantizer_exact(scheme):
    codec, packed = masked_codec(scheme)
    expected = Dequantizer(codec).decode_in_torch(packed)
    model = torch.nn.Sequential(Dequantizer(codec)).half().to(torch.bfloat16).type(torch.float16).double()
    assert same_bits(model[0].decode_in_torch(packed), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert same_bits(model[0].decode_in_torch(packed), expected)
    assert model.to("meta")(packed.to("meta")).shape == (300, 12)


@pytest.mark.parametrize("scheme", scheme_names())
def test_torch_operations_decode_as_the_kernels_do(scheme, monkeypatch):
    x = normal(300, 37)
    x[::7, 0] = np.nan
    if get_scheme(scheme).has_mask:
        x[::5, 2] = np.nan
    codec = fit(x, scheme, raw=[0])
    packed = torch.from_numpy(codec.encode(x))
    expected = Dequantizer(codec)(packed)
    use_only_torch(monkeypatch)
    # A rotation's matrix product adds in another order.
    tolerance = 1e-5 * any(segment.form == "rotated" for segment in codec.segments)
    torch.testing.assert_close(Dequantizer(codec)(packed), expected, rtol=0, atol=tolerance, equal_nan=True)


def test_a_checkpoint_carries_the_codec(tmp_path):
    (codec, packed), (other, _) = masked_codec(), masked_codec("means", 1)
    torch.save(Dequantizer(codec, fill=3).half().state_dict(), tmp_path / "state.pt")
    loaded = Dequantizer(other)
    loaded.state_dict()
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    expected = Dequantizer(codec, fill=3)(packed)
    assert same_bits(loaded(packed), expected) and same_bits(loaded.decode_in_torch(packed), expected)
    assert same_bits(Dequantizer.from_recipe(loaded.recipe)(packed), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_dequantizer_compiles_as_one_graph(backend):
    codec, packed = masked_codec()
    compiled = torch.compile(Dequantizer(codec), fullgraph=True, backend=backend)
    for rows in packed, packed[:7]:
        np.testing.assert_allclose(compiled(rows), codec.decode(rows.numpy()), atol=0.1)
