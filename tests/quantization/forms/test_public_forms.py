"""The segment classes, called directly: wrong arrays, odd strides and subclasses."""

from dataclasses import dataclass, fields
from functools import cache

import numpy as np
import pytest
import torch

from featpack.quantization import (
    Affine,
    BadValueError,
    BlockTensor,
    Codec,
    ConfigError,
    DataError,
    PackedShapeError,
    Table,
    Thresholds,
    fit,
    subbyte,
)
from featpack.quantization.base.serialization import from_bytes, to_bytes
from featpack.quantization.forms import Mask, Raw, Segment
from featpack.quantization.forms.padding import Padding
from featpack.quantization.kernels.memory import gather_bytes, row_addresses, scatter_columns, transpose
from featpack.quantization.statistics.summary import Summary
from featpack.quantization.statistics.table import RowCounts
from featpack.reader import Dequantizer
from featpack.reader.forms import Decoder
from featpack.reader.forms.scalar import AffineDecoder
from support.data import normal, same_bits

ROWS, WIDTH = 50, 40
X = normal(ROWS, WIDTH)
BUILDERS = {
    "affine": lambda: fit(X, bits=4).segments[0],
    "affine with thresholds": lambda: fit(X, "int4").segments[0],
    "table": lambda: fit(X, "gigl", bits=2).segments[0],
    "table of 3 bits": lambda: Table.of_levels(np.arange(WIDTH), [np.linspace(-2, 2, 8)] * WIDTH),
    "block": lambda: fit(X, "q4_0").segments[0],
    "rotated": lambda: fit(normal(400, WIDTH), "pca", bits=2).segments[0],
    "raw": lambda: Raw(np.arange(WIDTH)),
    "mask": lambda: Mask(np.arange(WIDTH), np.arange(WIDTH), np.zeros(WIDTH)),
    "padding": lambda: Padding(np.arange(WIDTH), np.arange(WIDTH) // 4, np.zeros(WIDTH)),
}
every_form = pytest.mark.parametrize("name", BUILDERS)


@cache
def build(name):
    return BUILDERS[name]()


def read_only(array):
    array.flags.writeable = False
    return array


def invalid_outs(rows, width, dtype):
    """Invalid values for `out`. The small ones are views of a larger buffer, so an overrun can be detected."""
    buffer = np.zeros((rows + 1) * (width + 1), dtype)
    outs = [buffer[: r * w].reshape(r, w) for r, w in [(rows - 1, width), (rows + 1, width), (rows, width - 1)]]
    outs += [buffer[: rows * width], buffer[: rows * width].reshape(rows, width, 1)]
    outs += [np.zeros((rows, width), other) for other in (np.int8, np.float16, np.float64, ">f4")]
    return buffer, [*outs, read_only(buffer[: rows * width].reshape(rows, width)), [[0] * width] * rows, None]


def strided(rows, width, dtype):
    yield np.zeros((rows, width), dtype, order="F")
    yield np.zeros((rows, width + 3), dtype)[:, 3:]
    yield np.zeros((2 * rows, 2 * width), dtype)[::-2, ::2]


def test_every_form_is_covered():
    built_in = {form for form, cls in Segment._forms.items() if cls.__module__.startswith("featpack.")}
    assert {build(name).form for name in BUILDERS} == built_in


@every_form
def test_an_invalid_out_is_rejected_before_anything_is_written(name):
    segment = build(name)
    packed = np.full((ROWS, segment.size), 0x55, np.uint8)
    for call, source, width, dtype in [
        (segment.decode, row_addresses(packed), WIDTH, np.float32),
        (segment.decode, packed, WIDTH, np.float32),
        (segment.encode, X, segment.size, np.uint8),
        (segment.encode_if_complete, X, segment.size, np.uint8),
    ]:
        buffer, outs = invalid_outs(ROWS, width, dtype)
        for out in outs:
            with pytest.raises(ConfigError, match="out must be"):
                call(source, out)
        assert not buffer.any()


@every_form
def test_input_of_the_wrong_shape_or_type_is_rejected(name):
    segment = build(name)
    packed, floats = np.zeros((ROWS, segment.size), np.uint8), np.zeros((ROWS, WIDTH), np.float32)
    for x in (X[:, 1:], np.c_[X, X], X[0], X.astype(str)):
        with pytest.raises(ConfigError, match="expected a matrix"):
            segment.encode(x, packed)
    addresses = row_addresses(packed)
    for rows in (packed[:, 1:], packed[:, 0], packed.astype(np.int64), addresses.astype(np.int32), list(addresses)):
        with pytest.raises(ConfigError, match="expected packed rows"):
            segment.decode(rows, floats)


@every_form
def test_any_strides_and_number_types_give_the_same_result(name):
    segment, x = build(name), X.copy()
    if segment.holds_nan:
        x[3, 5] = np.nan
    expected = segment.reference_encode(x)
    for source in (x, np.asfortranarray(x), x.astype(np.float64), x.astype(">f4"), np.repeat(x, 2, axis=1)[:, ::2]):
        for out in strided(ROWS, segment.size, np.uint8):
            segment.encode(source, out)
            np.testing.assert_array_equal(out, expected)
    values = segment.reference_decode(expected)
    values = np.where(values, np.float32(np.nan), np.float32(0)) if name == "mask" else values
    values = np.zeros((ROWS, WIDTH), np.float32) if name == "padding" else values
    for source in (expected, np.asfortranarray(expected), np.repeat(row_addresses(packed := expected.copy()), 2)[::2]):
        for out in strided(ROWS, WIDTH, np.float32):
            segment.decode(source, out)
            assert same_bits(out, values)
    np.testing.assert_array_equal(packed, expected)


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in ("raw", "mask", "padding")])
def test_a_missing_value_is_not_given_a_code(name):
    segment, x = build(name), X.copy()
    x[7, 33] = np.nan
    with pytest.raises(BadValueError, match="row 7, column 33: the value is missing"):
        segment.encode(x, np.empty((ROWS, segment.size), np.uint8))


def test_thresholds_check_their_arguments():
    thresholds, bits = Thresholds.between([np.arange(255)] * 2), np.array([8, 8])
    x, out = np.array([[3, 300]], np.float32), np.zeros((1, 2), np.uint8)
    for dtype in (np.uint8, np.int32, np.int64):
        thresholds.apply(x, bits.astype(dtype), out)
        assert out.tolist() == [[4, 255]]
    for arguments in [
        (x[0], bits, out),
        (x.astype(np.float64), bits, out),
        (x, bits, out[:, :1]),
        (x, bits, out.view(np.int8)),
        (x, bits, read_only(out.copy())),
        (x, np.array([9, -1]), out),
        (x, bits - 1, out),
    ]:
        with pytest.raises(ValueError, match=r"must be|0 to 8 bits|do not match"):
            thresholds.apply(*arguments)


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Table.of_levels([0], [[2, 1]]), "must ascend"),
        (lambda: Table.of_levels([0], [[1, np.nan]]), "must ascend"),
        (lambda: Table.of_levels([0, 1], [[1, 2, 3], [4]]), "256 levels"),
        (lambda: Thresholds([-np.inf, 0], [0, 256]), "outside the range of uint8"),
        (lambda: Affine([0], 4.5, [0], [1], [0]), "must hold integers"),
        (lambda: Mask([-1], [0], [0]), "count from 0"),
    ],
)
def test_invalid_constructor_arguments_are_rejected(construct, message):
    with pytest.raises(ValueError, match=message):
        construct()


def test_memory_helpers_reject_arrays_that_would_be_overrun():
    packed, floats = np.zeros((4, 8), np.uint8), np.zeros((4, 4), np.float32)
    for call in [
        lambda: row_addresses(packed[::2]),
        lambda: row_addresses(floats),
        lambda: gather_bytes(row_addresses(packed), 8, read_only(packed.copy())),
        lambda: gather_bytes(row_addresses(packed).astype(np.float64), 8),
        lambda: transpose(floats, read_only(floats.copy())),
        lambda: scatter_columns(floats[:, :2], np.array([0, 4]), floats),
        lambda: scatter_columns(floats[:, :2], np.array([0, 1]), floats[:3]),
    ]:
        with pytest.raises(ValueError, match=r"cannot|must be|C-contiguous"):
            call()


def test_masked_array_entries_count_as_missing():
    x = np.ma.masked_equal(np.arange(32), 5)
    with pytest.raises(BadValueError, match="column 5"):
        BlockTensor.quantize(x, "q8_0")
    with pytest.raises(DataError, match=r"\[5\] is NaN"):
        subbyte.cast(x, "int8")


def test_the_torch_path_refuses_rows_of_another_width():
    decode = Dequantizer(fit(X, bits=4))
    with pytest.raises(PackedShapeError):
        decode.decode_in_torch(torch.zeros((2, decode.bytes_per_row + 1), dtype=torch.uint8))


def reloaded(codec):
    return Codec.from_plain(from_bytes(to_bytes(codec.to_plain())))


def as_subclass(subclass, segment):
    copy = subclass(**{field.name: getattr(segment, field.name) for field in fields(segment)})
    return Codec("clip", WIDTH, [copy], np.zeros((2, WIDTH)))


@pytest.mark.parametrize("name", ["affine", "table"])
@pytest.mark.parametrize("repeats_form", [False, True])
def test_a_subclass_is_saved_and_loaded_as_its_parent(name, repeats_form):
    segment = build(name)

    @dataclass(eq=False)
    class Annotated(type(segment)):
        note: str = "not saved"
        if repeats_form:
            form = name

    plain, subclassed = as_subclass(type(segment), segment), as_subclass(Annotated, segment)
    assert subclassed.fit_id == plain.fit_id
    assert type(reloaded(plain).segments[0]) is type(reloaded(subclassed).segments[0]) is type(segment)


def test_a_subclass_that_decodes_differently_cannot_be_saved():
    class Doubling(Affine):
        def decode(self, addresses, out):
            super().decode(addresses, out)
            out *= 2

    with pytest.raises(ConfigError, match=r"Doubling overrides decode.*read back as Affine"):
        as_subclass(Doubling, build("affine")).to_plain()


def test_a_duplicate_form_or_kind_name_is_rejected():
    for parent, key, name in [
        (Table, "form", "affine"),
        (Decoder, "form", "affine"),
        (Summary, "kind", RowCounts.kind),
    ]:
        with pytest.raises(ConfigError, match=f"{name}' belongs to"):
            type("Another", (parent,), {key: name})


def test_subclasses_do_not_replace_registered_summaries_or_decoders():
    type("OtherCounts", (RowCounts,), {})
    type("OtherDecoder", (AffineDecoder,), {})
    assert type(Summary.load(RowCounts(3, np.zeros(0, np.int64)).to_plain())) is RowCounts
    assert type(Decoder.of(build("affine"))) is AffineDecoder


def test_an_unknown_summary_kind_is_named_in_the_error():
    with pytest.raises(DataError, match="kind 'wavelet'"):
        Summary.load({"kind": "wavelet"})
