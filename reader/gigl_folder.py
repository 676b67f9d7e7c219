"""The nodes or edges that GiGL's preprocessor wrote, as batches of float features."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..quantization.errors import BadValueError, ConfigError, DataError, did_you_mean, listing
from ..quantization.layout import Column, Layout
from ..quantization.schemes.gigl import METADATA_FILE
from ..storage import files
from ..storage.columns import is_fractional, to_matrix
from ..storage.gigl_output import ENTRY_FILE, SCHEMA_FILE
from ..storage.inputs import Batch, InputOptions, Roles, find_files, place_of, read_piece, survey
from ..storage.shapes import regular_shapes
from ..storage.shards import packed_matrix
from .gigl import GiglDequantizer
from .tensors import column_values, whole_number

_RECORDS = re.compile(r"-of-[^/]*\.tfrecord(\.gz|\.deflate)?$")
Path = str | os.PathLike[str]


class GiglDataset(IterableDataset[dict[str, Any]]):
    """Yields `{"x": float32 [rows, features], plus the other columns}` in file order. Workers share the pieces.

    `metadata` and `schema` are GiGL's `feature_quantization_metadata.json` and `schema.pbtxt`, by default those below
    the folder. Neither has the order of the features, so if some are not quantized, pass the `feature_keys` of GiGL's
    `PreprocessedMetadata`.
    """

    def __init__(
        self,
        folder: Path,
        feature_keys: Sequence[str] | None = None,
        *,
        metadata: Path | None = None,
        schema: Path | None = None,
        batch_size: int = 1024,
    ) -> None:
        from ..storage.inputs.tfrecord import read_schema

        self.folder, self.batch_size = files.absolute(folder), whole_number("batch_size", batch_size, 1)
        paths = [file.path for file in files.filesystem(self.folder).walk(self.folder)]
        records = [path for path in paths if _RECORDS.search(path)]
        if len(places := {path.rpartition("/")[0] for path in records}) != 1:
            found = f"has them in several folders ({listing(sorted(places), 3)})" if places else "has none"
            raise ConfigError(f"one type of node or edge is one folder of *-of-*.tfrecord files. {folder} {found}.")
        content = _read_json(_locate(METADATA_FILE, metadata, paths, "metadata"))
        if feature_keys is None and (entry := f"{places.pop()}/{ENTRY_FILE}") in paths:
            listed = _read_json(entry)
            feature_keys = listed.get("main_edge_info", listed).get("feature_keys")
        self._key = str(content.get("packed_feature_key"))
        self._options = InputOptions(
            input_format="tfrecord", input_schema=_locate(SCHEMA_FILE, schema, paths, "schema")
        )
        source = survey(find_files(records), self._options, Roles(binary=(self._key,)))
        if source.pieces and self._key not in source.schema.names:
            raise DataError(f"the records in {folder} have no key {self._key!r}, which the metadata names.")
        self._pieces, indices = source.pieces, content.get("quantized_feature_indices")
        quantized = {index for index in indices if isinstance(index, int)} if isinstance(indices, list) else set()
        if feature_keys is None:
            self.feature_names, self._raw = [f"{self._key}[{j}]" for j in range(len(quantized))], Layout(())
        else:
            layout = _layout(feature_keys, read_schema(str(self._options.input_schema)))
            self.feature_names, self._raw = layout.feature_names, _raw_part(layout, quantized)
        floats = [field.name for field in source.schema if is_fractional(field.type)]
        coded = set(floats if feature_keys is None else feature_keys) - self._raw.spans.keys()
        if clash := self._stored(source.schema, coded):
            advice = "Pass feature_keys in the order of GiGL's PreprocessedMetadata, which its other files lack."
            raise ConfigError(f"the records hold {listing(clash)} as floats, not quantized. {advice}")
        kept = {field.name: field.type for field in source.schema if field.name not in coded}
        self._schema, self._decoder = pa.schema(kept), GiglDequantizer(content, len(self.feature_names))
        self._passed = [name for name in self._schema.names if name != self._key and name not in self._raw.spans]
        if "x" in self._passed:
            raise ConfigError("the records have a column 'x' that is no feature, and batches need that key.")

    def _stored(self, schema: pa.Schema, names: set[str]) -> list[str]:
        """Those of the columns that the first records hold."""
        chosen = pa.schema([field for field in schema if field.name in names])
        for piece in self._pieces[:1]:
            for batch in read_piece(piece, chosen, self._options, 1024):
                return [name for name in chosen.names if batch.data[name].null_count < len(batch.data)]
        return []

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        for piece in self._pieces[worker.id :: worker.num_workers] if worker else self._pieces:
            row = 0
            for batch in read_piece(piece, self._schema, self._options, self.batch_size):
                try:
                    decoded = self._decode(batch)
                except BadValueError as bad:
                    place = place_of(piece, row + bad.row, self._options)
                    raise DataError(f"{place}, column {bad.column!r}: {bad.problem}") from None
                row += len(batch.data)
                yield decoded

    def _decode(self, batch: Batch) -> dict[str, Any]:
        data, size = batch.data, self._decoder.codec.segments[0].size
        raw, problems = to_matrix([data[name] for name in self._raw.spans], self._raw, len(data))
        packed = data[self._key].cast(pa.binary())
        for row in np.flatnonzero(pc.binary_length(packed).fill_null(0).to_numpy() != size)[:1].tolist():
            problems.append(
                BadValueError(row, self._key, f"it does not have the {size} bytes that the metadata implies.")
            )
        if problems := [*batch.problems, *problems]:
            raise min(problems, key=lambda problem: problem.row)
        codes = packed_matrix(pa.record_batch({self._key: packed.cast(pa.binary(size))}), self._key)
        x = self._decoder(torch.tensor(codes), torch.tensor(raw) if self._raw.width else None)
        shapes = regular_shapes(data.select(self._passed))
        return {"x": x} | {name: column_values(data[name], shapes.get(name)) for name in self._passed}


def _locate(name: str, given: Path | None, paths: list[str], argument: str) -> str:
    if given is not None:
        return files.absolute(given)
    found = [path for path in paths if path.endswith(f"/{name}")]
    # TensorFlow Transform saves the schemas of both its input and its output, and featpack one for each job.
    found = [path for path in found if path.endswith(f"/transformed_metadata/{name}")] or found
    nearest = [path for path in found if path.count("/") == min(other.count("/") for other in found)]
    if len(nearest) != 1:
        raise ConfigError(f"the folder has {'several files named' if found else 'no'} {name}. Pass it as `{argument}`.")
    return nearest[0]


def _read_json(path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.read_bytes(path)))
    except (ValueError, TypeError) as error:
        raise DataError(f"{path} is not one JSON object ({error}).") from None


def _layout(feature_keys: Sequence[str], stated: dict[str, tuple[int, int | None]]) -> Layout:
    for key in feature_keys:
        if key not in stated:
            raise ConfigError(f"feature_keys: the schema has no feature {key!r}.{did_you_mean(key, stated)}")
    widths = {key: stated[key][1] or 1 for key in feature_keys}
    return Layout(tuple(Column(key, width, width > 1) for key, width in widths.items()))


def _raw_part(layout: Layout, quantized: set[int]) -> Layout:
    raw = []
    for column, span in zip(layout.columns, layout.spans.values(), strict=True):
        covered = len(quantized.intersection(range(span.start, span.stop)))
        if 0 < covered < column.width:
            raise ConfigError(f"the metadata quantizes only part of {column.name!r}. Check the order of feature_keys.")
        raw += [column] * (not covered)
    return Layout(tuple(raw))
