"""A codec's decoder as an ONNX model, for serving without Python.

The model takes the stored bytes as plain uint8 and unpacks them with standard operators. So it needs no sub-byte
tensor type, which ONNX Runtime accepts only through IO binding, and it also serves rows that mix several forms.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...quantization import Codec, ConfigError
from ...quantization.forms import Affine, Mask, Raw, Table
from ...quantization.forms.bitpack import BitLayout
from ...quantization.forms.block import BLOCK, Block
from ...quantization.forms.rotated import Rotated
from ...quantization.inputs import ModelInputs
from ...quantization.inputs.normalization import Normalization
from ...quantization.statistics.marginals import KNOTS

INPUT, OUTPUT = "packed", "features"
_OPSET, _IR_VERSION = 18, 8  # The first with BitwiseAnd.


def onnx_decoder(
    codec: Codec | ModelInputs, feature_names: Sequence[str] | None = None, fit_id: str | None = None
) -> Any:
    """Build an ONNX model from uint8 `packed [rows, bytes_per_row]` to float32 `features [rows, width]`.

    Args:
        codec: The codec that packed the rows, or a `ModelInputs` to also select, fill, normalize and mark.
        feature_names: The names for the model's metadata. By default those of a `ModelInputs`.
        fit_id: The id for its metadata. By default the codec's.

    Returns:
        An `onnx.ModelProto`.

    Raises:
        ConfigError: The onnx package is not installed, a form has no ONNX decoder, or there is no feature to decode.
    """
    inputs = codec if isinstance(codec, ModelInputs) else ModelInputs.of_codec(codec)
    if not inputs.width:
        raise ConfigError("there is no dense feature to decode, so there is no ONNX model to write.")
    graph = _Graph()
    values = _finish(graph, inputs, _decode(graph, inputs.folded))
    facts = {"fit_id": fit_id or inputs.codec.fit_id, "scheme": inputs.codec.scheme}
    if feature_names is not None or inputs.columns:
        facts["feature_names"] = json.dumps(list(inputs.feature_names if feature_names is None else feature_names))
    if inputs.columns:
        places = {name: {"start": span.start, "shape": inputs.shapes[name]} for name, span in inputs.spans.items()}
        facts["columns"] = json.dumps(places)
    return graph.model(values, inputs, facts)


class _Graph:
    """Collects nodes. A tensor is its name, an array becomes a constant, and every matrix has a row per packed row."""

    def __init__(self) -> None:
        try:
            import onnx
        except ImportError:
            raise ConfigError("exporting to ONNX needs the onnx package: pip install 'featpack[onnx]'") from None
        self._onnx = onnx
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names, output = [self.name(item) for item in inputs], f"{operator.lower()}_{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def name(self, item: Any) -> str:
        if isinstance(item, str):
            return item
        self._constants.append(self._onnx.numpy_helper.from_array(np.asarray(item), f"constant_{len(self._constants)}"))
        return self._constants[-1].name

    def cast(self, tensor: str, dtype: type) -> str:
        return self.add("Cast", tensor, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, matrix: str, indices: np.ndarray) -> str:
        indices = indices.astype(np.int64)
        if (np.diff(indices) == 1).all():
            return self.add("Slice", matrix, indices[:1], indices[-1:] + 1, np.ones(1, np.int64))
        return self.add("Gather", matrix, indices, axis=1)

    def word(self, *places: np.ndarray) -> str:
        """uint32 from the row's bytes at these places, the most significant first."""
        word = self.cast(self.columns(INPUT, places[0]), np.uint32)
        for place in places[1:]:
            shifted = self.add("BitShift", word, np.uint32(8), direction="LEFT")
            word = self.add("BitwiseOr", shifted, self.cast(self.columns(INPUT, place), np.uint32))
        return word

    def field(self, word: str, shift: Any, bits: Any) -> str:
        """int32 from some bits of each word."""
        if np.any(shift):
            word = self.add("BitShift", word, np.asarray(shift, np.uint32), direction="RIGHT")
        return self.cast(self.add("BitwiseAnd", word, np.asarray((1 << bits) - 1, np.uint32)), np.int32)

    def codes(self, layout: BitLayout, start: int) -> str:
        first, second, shift = layout.positions
        if layout.uniform:
            return self.field(self.word(start + first), shift - 8, layout.uniform)
        start = start if layout.size else 0  # Codes of no bits may read any byte that exists.
        return self.field(self.word(start + first, start + second), shift, layout.bits)

    def counted_from(self, codes: str, flip: int, zero: Any) -> str:
        """float32 `(codes ^ flip) - zero`."""
        codes = self.add("BitwiseXor", codes, np.int32(flip)) if flip else codes
        return self.add("Sub", self.cast(codes, np.float32), np.asarray(zero, np.float32))

    def floats(self, starts: np.ndarray, dtype: type[np.floating]) -> str:
        """float32 from stored little-endian floats, by exact arithmetic: this opset cannot reinterpret bits."""
        info = np.finfo(dtype)
        word = self.word(*(starts + byte for byte in reversed(range(info.bits // 8))))
        exponents = np.arange(2**info.nexp)
        powers = np.r_[2.0 ** (np.maximum(exponents[:-1], 1) - info.maxexp + 1), np.inf].astype(np.float32)
        top = self.field(word, info.nmant, info.nexp + 1)
        fraction = self.add("Mul", self.cast(self.field(word, 0, info.nmant), np.float32), np.float32(info.eps))
        digits = self.add("Add", fraction, self.add("Gather", np.tile(exponents > 0, 2).astype(np.float32), top))
        is_nan = self.add("Greater", self.field(word, 0, info.bits - 1), np.int32(exponents[-1] << info.nmant))
        values = self.add("Mul", digits, self.add("Gather", np.r_[powers, -powers], top))
        return self.nan_where(self.cast(is_nan, np.int32), values)

    def nan_where(self, flags: str, values: str) -> str:
        """A product, which unlike ONNX Runtime's Where keeps the sign of zero."""
        return self.add("Mul", values, self.add("Gather", np.array([1, np.nan], np.float32), flags))

    def model(self, values: str, inputs: ModelInputs, facts: dict[str, str]) -> Any:
        helper, kinds = self._onnx.helper, self._onnx.TensorProto
        graph = helper.make_graph(
            [*self._nodes, helper.make_node("Identity", [values], [OUTPUT])],
            "featpack_decoder",
            [helper.make_tensor_value_info(INPUT, kinds.UINT8, ["rows", inputs.bytes_per_row])],
            [helper.make_tensor_value_info(OUTPUT, kinds.FLOAT, ["rows", inputs.width])],
            self._constants,
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="featpack")
        helper.set_model_props(model, facts)
        return model


def _decode(graph: _Graph, codec: Codec) -> str:
    for segment in codec.segments:
        if segment.form not in _FORMS:
            raise ConfigError(f"this {codec.scheme} fit uses the form {segment.form!r}, which has no ONNX decoder.")
    parts = [_FORMS[s.form](graph, s, span.start) for s, span in zip(codec.segments, codec.spans, strict=True)]
    flags = parts.pop() if codec.mask else None
    stored = np.concatenate([segment.columns for segment in codec.segments if segment is not codec.mask])
    values = graph.columns(graph.add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0], np.argsort(stored))
    if codec.mask and flags:
        # A feature without a mask bit reads the first one, and drops it.
        slots, masked = np.zeros((2, codec.width), np.int32)
        slots[codec.mask.columns], masked[codec.mask.columns] = codec.mask.slots, 1
        values = graph.nan_where(graph.add("Mul", graph.columns(flags, slots), masked), values)
    return values


def _finish(graph: _Graph, inputs: ModelInputs, values: str) -> str:
    """The steps of `inputs` that follow its folded codec."""
    if inputs.is_folded and inputs.filler is None:
        return values
    remaining, sources = inputs.remaining, np.arange(len(inputs.features))
    decoded, values = values, graph.columns(values, sources)
    missing = graph.add("IsNaN", values)
    if remaining.is_scaled.any():
        values = graph.add("Div", graph.add("Sub", values, remaining.shift), remaining.scale)
    if len(remaining.ranked):
        scores = _interpolate(graph, remaining, graph.columns(values, remaining.ranked))
        sources[remaining.ranked] = len(sources) + np.arange(len(remaining.ranked))
        values = graph.columns(graph.add("Concat", values, scores, axis=1), sources)
        values = graph.nan_where(graph.cast(missing, np.int32), values)  # Runtimes differ on whether Max keeps NaN.
    if inputs.padded.size:
        flags, has_flag = inputs.padding_flags
        is_padding = graph.add("And", graph.add("Equal", graph.columns(decoded, flags), np.float32(1)), has_flag)
        values = graph.add("Where", is_padding, np.float32(0), values)
    if inputs.filler is not None:
        values = graph.add("Where", missing, inputs.filler, values)
    if len(inputs.marked):
        values = graph.add("Concat", values, graph.cast(graph.columns(missing, inputs.marked), np.float32), axis=1)
    return values


def _interpolate(graph: _Graph, normalization: Normalization, values: str) -> str:
    """Find each value's piece of its curve by binary search, and follow that piece."""
    values = graph.add("Min", graph.add("Max", values, normalization.knots[:, 0]), normalization.knots[:, -1])
    knots, runs, scores, rises = (graph.name(column) for column in normalization.pieces.reshape(-1, 4).T)
    at = graph.name(KNOTS * np.arange(len(normalization.ranked), dtype=np.int32))
    for power in reversed(range(KNOTS.bit_length() - 1)):
        further = graph.add("Add", at, np.int32(2**power))
        at = graph.add("Where", graph.add("GreaterOrEqual", values, graph.add("Gather", knots, further)), further, at)
    for operator, table in ("Sub", knots), ("Div", runs), ("Mul", rises), ("Add", scores):
        values = graph.add(operator, values, graph.add("Gather", table, at))
    return values


def _affine(graph: _Graph, segment: Affine, start: int) -> str:
    steps = graph.counted_from(graph.codes(segment.layout, start), segment.flip, segment.zero + segment.flip)
    return graph.add("Add", graph.add("Mul", steps, segment.step), segment.offset)


def _table(graph: _Graph, segment: Table, start: int) -> str:
    entries = graph.add("Add", graph.codes(segment.layout, start), segment.starts.astype(np.int32))
    return graph.add("Gather", segment.values, entries)


def _block(graph: _Graph, segment: Block, start: int) -> str:
    spec, (byte, shift) = segment.spec, segment.spec.positions
    starts = start + spec.size * np.arange(segment.blocks)
    block, place = np.divmod(np.arange(len(segment.columns)), BLOCK)
    codes = graph.field(graph.word(starts[block] + byte[place]), shift[place], spec.bits)
    scales = graph.columns(graph.floats(starts, np.float16), block)
    return graph.add("Mul", graph.counted_from(codes, spec.flip, spec.zero), scales)


def _rotated(graph: _Graph, segment: Rotated, start: int) -> str:
    first, second, third, shift, mask = segment.fields
    index = graph.field(
        graph.word(start + first, start + second, start + third), shift, np.bitwise_count(mask).astype(int)
    )
    centroid = graph.add("Min", graph.add("Gather", index, np.int64(0), axis=1), np.int32(len(segment.centroids) - 1))
    y = graph.add("Gather", segment.centroids.astype(np.float32), centroid)
    if len(segment.bits):
        entries = graph.add("Add", graph.columns(index, np.arange(2, len(mask))), segment.starts.astype(np.int32))
        gain = graph.add("Gather", segment.gains, graph.columns(index, np.array([1])))
        axes = graph.add("Mul", graph.add("Mul", graph.add("Gather", segment.values, entries), segment.spread), gain)
        y = graph.add("Add", graph.add("MatMul", axes, segment.basis), y)
    values = graph.add("Add", graph.add("Mul", y, segment.scale), segment.offset)
    return graph.add("Min", graph.add("Max", values, segment.low), segment.high)


def _raw(graph: _Graph, segment: Raw, start: int) -> str:
    return graph.floats(start + 4 * np.arange(len(segment.columns)), np.float32)


def _mask(graph: _Graph, segment: Mask, start: int) -> str:
    """Every bit of the mask, as 0 or 1."""
    return graph.codes(BitLayout(np.ones(8 * segment.size, np.int64)), start)


_FORMS: dict[str, Callable[[_Graph, Any, int], str]] = {
    "affine": _affine,
    "table": _table,
    "block": _block,
    "rotated": _rotated,
    "raw": _raw,
    "mask": _mask,
}
