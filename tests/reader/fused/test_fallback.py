"""A kernel that is absent, fails or disagrees gives one warning and the right values."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from featpack.reader import Dequantizer, FeatureStore, dequantizer, fused
from featpack.reader.fused import launch
from featpack.reader.fused.launch import FusedDecoder
from featpack.reader.fused.selfcheck import self_check
from featpack.storage import RowIndexError
from support.codecs import affine, codec_of, random_rows, rotated
from support.data import same_bits

pytestmark = pytest.mark.filterwarnings("error:featpack decodes")
CODEC = codec_of(affine(np.random.default_rng(0), range(5), 4))
PACKED = random_rows(CODEC, 4)


def assert_falls_back(message, device, codec=CODEC, packed=PACKED):
    decoder, rows = Dequantizer(codec).to(device), torch.from_numpy(packed).to(device)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        results = decoder(rows), decoder(rows)
    assert sum("FEATPACK_TRITON=0" in str(warning.message) for warning in caught) == 1
    for values in results:
        assert same_bits(values.cpu(), decoder.decode_in_torch(rows).cpu())


def corrupt_table(monkeypatch, name, change):
    build = launch.feature_tables

    def corrupted(*arguments):
        tables = build(*arguments)
        change(tables.arrays[name])
        return tables

    monkeypatch.setattr(launch, "feature_tables", corrupted)


def test_without_triton(monkeypatch):
    monkeypatch.setattr(fused, "runs_on", lambda device: True)
    monkeypatch.setattr(dequantizer, "_in_plain_memory", lambda packed: False)
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "featpack.reader.fused.kernels", raising=False)
    monkeypatch.delattr(fused, "kernels", raising=False)
    assert_falls_back("Triton is not installed", torch.device("cpu"))


def test_a_kernel_that_does_not_compile(interpreter, monkeypatch):
    from support.triton_stand_ins import compiled_for

    monkeypatch.setattr(launch, "_ROWS_PER_THREAD", 3)  # A tile's sides must be powers of two.
    with compiled_for(80):
        assert_falls_back(r"(?s)failed the self-check.*Triton \d.*power of 2", interpreter)


def test_an_error_of_one_ulp_in_a_code_that_the_call_lacks(device, monkeypatch):
    def nudge_step(parameters):
        parameters[1, 3] = np.nextafter(parameters[1, 3], np.float32(np.inf))

    corrupt_table(monkeypatch, "affine", nudge_step)
    at_zero = CODEC.segments[0].layout.reference_pack(CODEC.segments[0].zero[None].astype(np.uint8))
    assert_falls_back("values differ from torch's. The first is in feature 3", device, packed=at_zero)


def test_a_wrong_rotation(device, monkeypatch):
    codec = codec_of(rotated(np.random.default_rng(0), range(4), [4, 4]))
    corrupt_table(monkeypatch, "ranges", lambda ranges: np.add(ranges[1], 0.05, out=ranges[1]))
    assert_falls_back("values differ", device, codec, random_rows(codec, 4))


def test_an_error_that_only_the_calls_own_memory_shows(device, monkeypatch):
    call = FusedDecoder.__call__

    def ignore_stride(self, packed, *others):
        return call(self, packed.as_strided(packed.shape, (packed.shape[1], 1)), *others)

    monkeypatch.setattr(FusedDecoder, "__call__", ignore_stride)
    with pytest.warns(RuntimeWarning, match="values differ"):
        values = Dequantizer(CODEC).to(device)(torch.from_numpy(PACKED).to(device)[::2])
    assert same_bits(values.cpu(), CODEC.reference_decode(PACKED[::2]))


def test_a_range_check_that_misses(device, numbered_outputs, monkeypatch):
    call, store = FusedDecoder.__call__, FeatureStore(numbered_outputs["arrow"]).to(device)
    store._on_cpu = False
    monkeypatch.setattr(FusedDecoder, "__call__", lambda *arguments: call(*arguments[:4]))
    with pytest.warns(RuntimeWarning, match="check of the row numbers"), pytest.raises(RowIndexError):
        store[torch.tensor([1000], device=device)]
    assert store[torch.tensor([7], device=device)][0, 0] == 1007


def test_running_out_of_memory_does_not_turn_the_kernel_off(device, launches, monkeypatch):
    def exhausted(*_):
        raise torch.cuda.OutOfMemoryError

    decoder, packed = Dequantizer(CODEC).to(device), torch.from_numpy(PACKED).to(device)
    with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError):
        patch.setattr(FusedDecoder, "_empty", exhausted)
        decoder(packed)
    assert same_bits(decoder(packed).cpu(), CODEC.reference_decode(PACKED)) and launches


def test_each_dtype_is_checked_once_and_draws_no_global_random_numbers(device, launches):
    decoder, packed = Dequantizer(CODEC).to(device), torch.from_numpy(PACKED).to(device)
    state, counts = torch.get_rng_state(), []
    for decoder.dtype in torch.float32, torch.float32, torch.float16, torch.float32:
        launches.clear()
        assert decoder.to(device)(packed).dtype == decoder.dtype
        counts.append(len(launches))
    assert counts == [3, 1, 3, 1] and torch.equal(torch.get_rng_state(), state)


def test_rows_outside_the_device_are_checked_with_a_pinned_probe(interpreter, monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: pinned.append(tensor) or tensor)
    decoder = FusedDecoder(CODEC, None, torch.device("cpu", 0))  # Unequal to the device of any tensor.
    reference = Dequantizer(CODEC).decode_in_torch
    self_check(decoder, CODEC, reference, torch.from_numpy(PACKED), torch.arange(4), torch.float32, True)
    assert len(pinned) == 1


def test_the_environment_can_turn_the_kernel_off(monkeypatch):
    monkeypatch.delenv("FEATPACK_TRITON", raising=False)
    assert fused.runs_on(torch.device("cuda")) and not fused.runs_on(torch.device("mps"))
    monkeypatch.setenv("FEATPACK_TRITON", "0")
    assert not fused.runs_on(torch.device("cuda"))


@pytest.mark.slow
def test_reading_on_the_cpu_does_not_import_triton(numbered_outputs):
    program = (
        "import sys; from featpack.reader import FeatureStore; store = FeatureStore(sys.argv[1]); "
        "store.dequantizer()(store.packed([1])), store.gather([1]); assert 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, numbered_outputs["arrow"]], check=True)
