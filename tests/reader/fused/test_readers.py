"""`Dequantizer` and `FeatureStore` with the kernel."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from featpack.quantization import fit
from featpack.reader import Dequantizer, FeatureStore
from featpack.storage import RowIndexError, RowStore, pack
from support.codecs import codec_of, random_rows, rotated_codec, scalar_codec, table
from support.data import normal, same_bits
from support.matrices import histories
from support.model_inputs import CODECS, finite_rows, random_inputs

pytestmark = pytest.mark.filterwarnings("error:featpack decodes")
SMALL = codec_of(table(np.random.default_rng(0), [2, 0, 1], [3, 2, 7]))
ROWS = torch.tensor([[999, 0, 7], [400, 400, 8]])


def on_device(codec, device, count=12):
    packed = random_rows(codec, count)
    return torch.from_numpy(packed).to(device), codec.reference_decode(packed)


def moved_store(folder, device, **options):
    store = FeatureStore(folder, **options).to(device)
    store._on_cpu = False  # For the interpreter, whose device is the CPU.
    return store


def reference_rows(folder):
    rows = RowStore(folder)
    return torch.from_numpy(rows.codec.reference_decode(rows.packed(slice(None))))


def test_any_shape_and_strides_take_one_launch(device, launches):
    decoder, (packed, expected) = Dequantizer(SMALL).to(device), on_device(SMALL, device)
    decoder(packed)
    views = [
        (packed[5], expected[5]),
        (packed.view(3, 4, -1).transpose(0, 1), expected.reshape(3, 4, -1).swapaxes(0, 1)),
        (packed[1::3], expected[1::3]),
        (packed.T.contiguous().T, expected),
        (torch.cat([packed, packed], dim=1)[:, SMALL.bytes_per_row :], expected),
        (packed[2].expand(5, -1), expected[[2] * 5]),
    ]
    for view, values in views:
        launches.clear()
        assert same_bits(decoder(view).cpu(), values) and len(launches) == 1
    assert decoder(packed[:0].view(4, 0, SMALL.bytes_per_row)).shape == (4, 0, 3)


@pytest.mark.parametrize("build", [rotated_codec, pytest.param(scalar_codec, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
def test_fill_and_dtype_pass_the_self_check(device, launches, build, dtype):
    codec = build()
    packed, expected = on_device(codec, device)
    values = Dequantizer(codec, dtype=dtype, fill=7).to(device)(packed)
    torch.testing.assert_close(values.cpu(), torch.from_numpy(np.where(np.isnan(expected), 7, expected)).to(dtype))
    assert launches


def test_other_codecs_use_torch_without_a_warning(device, launches):
    blocks, no_bytes = fit(normal(50, 33), "q8_0", raw=[0]), codec_of(table(np.random.default_rng(0), [0], [0]))
    for codec in blocks, no_bytes:
        packed, expected = on_device(codec, device)
        assert same_bits(Dequantizer(codec).to(device)(packed).cpu(), expected)
    assert not launches


def test_a_copy_or_a_checkpoint_holds_nothing_of_the_kernel(device, launches):
    decoder, (packed, expected) = Dequantizer(SMALL).to(device), on_device(SMALL, device)
    decoder(packed)
    assert b"fused" not in pickle.dumps(decoder) and list(decoder.state_dict()) == ["_extra_state"]
    other = codec_of(table(np.random.default_rng(1), [0, 1, 2], [4, 4, 4]))
    loaded = Dequantizer(other, fill=1).to(device)
    loaded(packed)
    loaded.load_state_dict(decoder.state_dict())
    for module in pickle.loads(pickle.dumps(decoder)), copy.deepcopy(decoder), loaded:
        launches.clear()
        assert same_bits(module(packed).cpu(), expected) and len(launches) > 1


RECORDERS = {
    "compile": lambda module, packed: torch.compile(module, fullgraph=True, backend="eager"),
    "export": lambda module, packed: torch.export.export(module, (packed,)).module(),
    "make_fx": lambda module, packed: make_fx(module)(packed),
    "vmap": lambda module, packed: torch.vmap(module),
}


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_recorded_graph_has_torch_operations(device, launches, recorder):
    decoder, (packed, expected) = Dequantizer(SMALL).to(device), on_device(SMALL, device)
    decoder(packed)
    launches.clear()
    recorded = RECORDERS[recorder](decoder, torch.zeros_like(packed))
    assert same_bits(recorded(packed).cpu(), expected) and not launches


def test_a_store_gathers_and_decodes_in_one_launch(device, launches, numbered_outputs, monkeypatch):
    store, expected = moved_store(numbered_outputs["arrow"], device), reference_rows(numbered_outputs["arrow"])
    monkeypatch.setattr(FeatureStore, "packed", None)
    there = ROWS.to(device)
    selections = [there, there.int(), there.T, there[0, ::2], there[0, 0], there[:0], ROWS.numpy(), ROWS.tolist(), 5]
    for rows in [*selections, slice(3, 9), torch.arange(1000, device=device) % 300 == 0]:
        store[rows]
        launches.clear()
        values = store[rows]
        assert values.device == device and len(launches) == 1
        assert torch.equal(values.cpu(), expected[rows.cpu() if torch.is_tensor(rows) else np.s_[rows, ...]])
    assert torch.equal(store.gather(there, non_blocking=True).cpu(), expected[ROWS])
    assert torch.equal(store.lookup([1003, 5], missing="zeros").cpu(), torch.stack([expected[3], torch.zeros(6)]))
    assert torch.equal(store.gather(there, device.type).cpu(), expected[ROWS])


@pytest.mark.parametrize("row", [-1, 1000, 2**32])
def test_a_store_names_a_row_out_of_range(device, numbered_outputs, row):
    store = moved_store(numbered_outputs["arrow"], device, dtype=torch.float16, fill="mean")
    for rows in torch.tensor([[3, row]], device=device), [3, row]:
        with pytest.raises(RowIndexError, match=f"row {row} is out of range"):
            store[rows]
    expected = reference_rows(numbered_outputs["arrow"])[ROWS].half()
    assert torch.equal(store[ROWS.to(device)].cpu(), expected)


def test_a_non_blocking_gather_asserts_the_range(interpreter, numbered_outputs):
    """On a GPU the assertion would end the process's use of the device."""
    with pytest.raises(RuntimeError, match="out of range for the FeatureStore"):
        moved_store(numbered_outputs["arrow"], interpreter).gather(torch.tensor([3, 1000]), non_blocking=True)


def test_a_store_on_the_host_gathers_to_any_device(numbered_outputs):
    store = FeatureStore(numbered_outputs["arrow"], dtype=torch.float16)
    for source in store, store.to("cpu"):
        assert torch.equal(source.gather(ROWS), store[ROWS]) and torch.equal(source.gather(ROWS, "cpu"), store[ROWS])
        values = source.gather(ROWS, "meta")
        assert values.is_meta and values.shape == (2, 3, 6) and values.dtype == torch.float16
        with pytest.raises(RowIndexError):
            source.gather([1000], "meta")


def test_the_device_reads_a_pinned_store(cuda, numbered_outputs, monkeypatch):
    store, expected = FeatureStore(numbered_outputs["arrow"]), reference_rows(numbered_outputs["arrow"])[ROWS]
    assert torch.equal(store.gather(ROWS, "cuda").cpu(), expected)
    assert store.pin_memory_().packed(ROWS).is_pinned() and torch.equal(store[ROWS], expected)
    monkeypatch.setattr(FeatureStore, "packed", None)
    for rows in ROWS, ROWS.to(cuda):
        values = store.gather(rows, "cuda")
        assert values.device == cuda and torch.equal(values.cpu(), expected)
        with pytest.raises(RowIndexError, match="row 1000"):
            store.gather(rows + 1, "cuda")


def test_a_non_blocking_gather_does_not_synchronize(cuda, numbered_outputs):
    store, rows = FeatureStore(numbered_outputs["arrow"]).to(cuda), ROWS.to(cuda)
    store.gather(rows, non_blocking=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        store.gather(rows, non_blocking=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("checked", [False, True])
def test_a_cuda_graph_replays_the_decoder(cuda, launches, checked):
    decoder, (packed, expected) = Dequantizer(SMALL).to(cuda), on_device(SMALL, cuda)
    static, graph = torch.zeros_like(packed), torch.cuda.CUDAGraph()
    (decoder if checked else decoder.decode_in_torch)(static)
    launches.clear()
    with torch.cuda.graph(graph):
        values = decoder(static)
    static.copy_(packed)
    graph.replay()
    assert same_bits(values.cpu(), expected) and len(launches) == checked


def test_a_store_decodes_on_a_device_that_is_not_the_current_one(cuda, numbered_outputs):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one CUDA device")
    other = torch.device("cuda", (cuda.index + 1) % torch.cuda.device_count())
    values = FeatureStore(numbered_outputs["arrow"]).to(other)[ROWS.to(other)]
    assert values.device == other and torch.equal(values.cpu(), reference_rows(numbered_outputs["arrow"])[ROWS])


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("rotated", 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("scalar", 3), ("long", 5)]),
    ],
)
@pytest.mark.parametrize("is_folded", [True, False])
def test_selection_and_normalization_go_through_the_kernel(device, launches, name, seed, is_folded):
    codec = CODECS[name]()
    inputs = random_inputs(codec, seed, ["standard"] if is_folded else ["standard", "quantile"], marks=not is_folded)
    if is_folded:  # Raw features have no table or affine map to fold into.
        inputs = replace(inputs, normalization=inputs.normalization.only(~inputs.remaining.is_scaled))
    packed = finite_rows(codec, 12)
    values = Dequantizer(inputs).to(device)(torch.from_numpy(packed).to(device))
    assert launches[-1] == 12 and inputs.is_folded == is_folded
    np.testing.assert_allclose(values.cpu(), inputs.decode(packed), rtol=0, atol=1e-3 * (name == "rotated"))


def test_a_store_gathers_selected_and_marked_features(device, launches, numbered_outputs):
    last = FeatureStore(numbered_outputs["arrow"]).feature_names[-1]
    options = {"features": [last], "normalize": "quantile", "missing_marks": [last], "dtype": torch.float16}
    values = moved_store(numbered_outputs["arrow"], device, **options)[ROWS.to(device)]
    assert launches[-1] == 6 and torch.equal(values.cpu(), FeatureStore(numbered_outputs["arrow"], **options)[ROWS])


@pytest.mark.parametrize("options", [{}, {"normalize": "standard", "fill": "mean", "missing_marks": True}], ids=str)
def test_padding_stays_zero(device, launches, tmp_path, options):
    x, is_padding = histories(40)
    x[1], is_padding[1] = np.nan, False
    pack({"h": x}, tmp_path, bits=4)
    store = moved_store(tmp_path, device, **options)
    values = store[torch.arange(8)].cpu()
    assert launches and not store.unflatten(values)["h"][is_padding[:8]].any()
    torch.testing.assert_close(values, FeatureStore(tmp_path, **options)[:8], equal_nan=True)
