"""A table's fit: its codec with the names of its columns, saved as `fit.json` and `fit.npz`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...quantization.base.layout import Column, Layout
from ...quantization.base.matrices import matrices_of
from ...quantization.base.options import FitOptions
from ...quantization.base.serialization import checked_array, join_arrays, pack_arrays, split_arrays, unpack_arrays
from ...quantization.codec import Codec, digest
from ...quantization.errors import BadValueError, ConfigError, did_you_mean, listing
from ...quantization.fitting import scheme_matrices
from ...quantization.inputs import Fill, Marks, ModelInputs, Names, Normalize, model_inputs
from ...quantization.quality.profile import Profile
from ...quantization.scheme import scheme_names
from ...quantization.statistics.marginals import Marginals
from ...quantization.statistics.table import Statistics
from ..categories.values import read_categories
from ..categories.vocabulary import Vocabulary, code_array
from ..sources.in_memory import conform_batch
from ..sources.options import Roles
from .features import feature_matrix
from .requests import absent_column, request_batch, request_categories, request_rows
from .sparse import SparseFit, dense_fit_options, sparse_stats


@dataclass(eq=False)
class Fit:
    """What is needed to pack and decode a table's rows: its feature layout, codec, sparse fits and vocabularies."""

    layout: Layout
    codec: Codec
    means: np.ndarray
    """float32, one per feature, for readers that fill missing values."""
    options: dict[str, Any] = field(default_factory=dict)
    """The fit options that were set."""
    sparse: list[SparseFit] = field(default_factory=list)
    bfloat16: list[str] = field(default_factory=list)
    """The input columns whose 16-bit integers are bfloat16 numbers."""
    missing_values: list[float] = field(default_factory=list)
    """Input values that mean missing."""
    profiles: list[Profile] = field(default_factory=list)
    """What the fitted rows were like: the dense features, then each sparse one. The first release saved none."""
    recover_marginals: Callable[[], Marginals] | None = field(default=None, repr=False)
    """Reads the marginals from the fit's output, if the fit was saved without them."""
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    """The `Vocabulary` of each categorical column, by name."""
    list_columns: frozenset[str] = frozenset()
    """The passed-through columns that hold lists, if the fit was loaded from an output. A null does not show it."""

    def __post_init__(self) -> None:
        self.means = checked_array("means", self.means, np.float32, self.codec.width)
        if self.layout.width != self.codec.width:
            raise ValueError(f"{self.layout.width} features for a codec of {self.codec.width}")
        self.codec.frame_columns = [self.layout.feature_names, list(self.layout.spans)]
        if self.layout.shapes:  # A fit may come from a user's scheme that is not installed here.
            describe = scheme_matrices if self.codec.scheme in scheme_names() else matrices_of
            self.codec.matrices = describe(self.layout, self.fit_options)

    @cached_property
    def fit_id(self) -> str:
        """The codec's hash, or that of all codecs and vocabularies if there are sparse or categorical features."""
        return self._id_with(self.codec.to_plain(), [feature.to_plain() for feature in self.sparse])

    def _id_with(self, codec: dict[str, Any], sparse: list[Any]) -> str:
        if self.vocabularies:
            categories = [vocabulary.identity() for vocabulary in self.vocabularies.values()]
            return digest({"codec": codec, "sparse": sparse, "categories": categories})
        return digest({"codec": codec, "sparse": sparse} if sparse else codec)

    @property
    def format_version(self) -> int:
        """The lowest version of the stored format that can express a table with this fit."""
        return 2 if self.vocabularies or self.codec.padding else 1

    def vocabulary(self, name: str) -> Vocabulary:
        """The `Vocabulary` of a categorical column. Raises `ConfigError` if there is no such column."""
        if name not in self.vocabularies:
            known = f"There are {listing(self.vocabularies)}." if self.vocabularies else "Name it in --categorical."
            raise ConfigError(
                f"there is no categorical column {name!r}.{did_you_mean(name, self.vocabularies)} {known}"
            )
        return self.vocabularies[name]

    @cached_property
    def fit_options(self) -> FitOptions:
        """`options`, validated and with their defaults."""
        return FitOptions(**self.options)

    @property
    def feature_names(self) -> list[str]:
        """The name of each dense feature, in the codec's order."""
        return self.layout.feature_names

    @property
    def has_marginals(self) -> bool:
        """Whether the fit itself holds the statistics that normalizing needs. Those of earlier releases do not."""
        return bool(self.profiles and self.profiles[0].marginals)

    def marginals(self) -> Marginals:
        """The deviations and quantiles of the fitted rows. Raises `ConfigError` if the fit has no record of them."""
        if self.recover_marginals:
            return self._recovered_marginals
        if not self.profiles or not self.profiles[0].marginals:
            raise ConfigError("this fit has no statistics to normalize with. Load it from its output with load_fit.")
        return self.profiles[0].marginals

    @cached_property
    def _recovered_marginals(self) -> Marginals:
        assert self.recover_marginals
        return self.recover_marginals()

    def inputs(
        self, *, features: Names = None, normalize: Normalize = None, fill: Fill = None, missing_marks: Marks = False
    ) -> ModelInputs:
        """The decoder from packed rows to a model's `x`. It gives what a `FeatureStore` with these options does.

        Args:
            features: The columns to decode, in order: names, globs or single features like "emb[3]". By default all.
            normalize: "standard" for mean 0 and variance 1, "quantile" for a standard normal distribution, or a dict of
                those or None by column name or glob. The statistics are those of the fitted rows.
            fill: What replaces a missing value before it is normalized: "mean", a number, or None to keep NaN.
            missing_marks: The selected columns, by name or glob, that get a column `missing(NAME)` at the end of `x`.
                It is 1 where the value was missing, and else 0. True marks all that can be missing.

        Returns:
            A `ModelInputs`, which decodes in NumPy. `Dequantizer` and `onnx_decoder` take it in place of a codec.

        Raises:
            ConfigError: An option is invalid, or a name matches no feature.
            ManifestError: The fit is of an earlier release, and the statistics in its output are damaged.
        """
        named = [features] if isinstance(features, str) else features if isinstance(features, list | tuple) else ()
        for name in (name for name in self.vocabularies if name in named):
            raise ConfigError(
                f"features: {name!r} is categorical, so it is not part of x. Its codes are an entry of each batch, "
                "which columns= selects, and store.column gives them."
            )
        return model_inputs(
            self.codec,
            self.layout,
            self.means,
            self.marginals,
            features=features,
            normalize=normalize,
            fill=fill,
            missing_marks=missing_marks,
        )

    def profiles_of(self, statistics: Statistics) -> list[Profile]:
        """Compute `profiles` from the statistics that the fit was made from."""
        options = self.fit_options
        dense_options = dense_fit_options(options, [feature.name for feature in self.sparse])
        sparse = (feature.profile(sparse_stats(statistics, k), options) for k, feature in enumerate(self.sparse))
        return [Profile.of(self.codec, self.layout, dense_options, statistics), *sparse]

    def matrix(self, columns: Any) -> np.ndarray:
        """float32 `[rows, features]` from columns found by name, in any form that `encode` takes."""
        if not self.layout.width:
            return np.zeros((request_rows(columns, [each.column for each in self.vocabularies.values()]), 0), "f4")
        roles = Roles(features=tuple(self.layout.spans), fitted_bfloat16=tuple(self.bfloat16))
        batch = conform_batch(request_batch(columns, self.layout), roles, self.layout.widths, (), self.layout.shapes)
        for name in sorted(self.layout.spans.keys() - set(batch.schema.names)):
            raise absent_column(name, set(batch.schema.names) - self.layout.spans.keys())
        x, problems, _ = feature_matrix(batch, self.layout, self.missing_values)
        if problems:
            raise min(problems, key=lambda problem: problem.row)
        return x

    def encode(self, columns: Any) -> np.ndarray:
        """uint8 `[rows, bytes]`: the bytes that the job gives these rows' dense features.

        `columns` is an Arrow table or batch, a pandas or Polars frame, a dict of columns, a dict of one row's values,
        or a list of such dicts. Columns match by name, and others are ignored. Raises `DataError` for an absent
        column or an unusable value.
        """
        x = self.matrix(columns)
        try:
            return self.codec.encode(x)
        except BadValueError as bad:
            raise self.named(bad) from None

    def codes(self, columns: Any) -> dict[str, np.ndarray]:
        """The codes that the job gives these rows' categorical columns, by name, as in a `PackedDataset`'s batches.

        Each is int64 `[rows]`, or for lists `[rows, longest]`, padded with 0. `columns` is as for `encode`, and may
        lack the label. Raises `DataError` for an absent column or an unusable value.
        """
        codes, wanted = {}, [vocabulary.column for vocabulary in self.vocabularies.values()]
        for name, array in request_categories(columns, wanted).items():
            vocabulary = self.vocabularies[name]
            categories, problems = read_categories(array, name, vocabulary.column.kind, vocabulary.column.is_list)
            if problems:
                raise min(problems, key=lambda problem: problem.row)
            codes[name] = code_array(vocabulary.stored(categories, vocabulary.codes(categories.values)))
        return codes

    def named(self, bad: BadValueError) -> BadValueError:
        """A codec's error with the feature's name in place of its index."""
        return BadValueError(bad.row, self.feature_names[int(bad.column)], bad.problem)

    def to_files(self) -> tuple[bytes, bytes]:
        """The content of `fit.json` and of `fit.npz`."""
        plain: dict[str, Any] = {"codec": self.codec.to_plain(), "means": self.means}
        plain |= {key: [part.to_plain() for part in getattr(self, key)] for key in ("sparse", "profiles")}
        for profile in plain["profiles"]:  # Earlier releases refuse a profile with a key that they do not know.
            del profile["marginals"]
        if self.profiles and (self.has_marginals or self.recover_marginals):
            plain["marginals"] = self.marginals().to_plain()
        if self.vocabularies:
            plain["categories"] = [vocabulary.to_plain() for vocabulary in self.vocabularies.values()]
        tree, arrays = split_arrays(plain)
        columns = [replace(column, shape=()).to_plain() for column in self.layout.columns]
        head = {"format_version": self.format_version, "fit_id": self.fit_id, "options": self.options}
        head |= {"columns": columns, "bfloat16": self.bfloat16, "missing_values": self.missing_values}
        if self.layout.shapes:  # Apart from `columns`, where earlier releases refuse a key that they do not know.
            head["shapes"] = self.layout.shapes
        return json.dumps(head | tree, indent=1).encode(), pack_arrays(arrays)

    @classmethod
    def from_files(cls, text: bytes, arrays: bytes) -> "Fit":
        """The inverse of `to_files`. Raises `ValueError` if the codec does not match the stored `fit_id`."""
        tree = json.loads(text)
        parts = {key: tree[key] for key in ("codec", "means", "sparse")} | {"profiles": tree.get("profiles", [])}
        parts |= {"marginals": tree.get("marginals"), "categories": tree.get("categories", [])}
        plain = join_arrays(parts, unpack_arrays(arrays))
        shapes = tree.get("shapes", {})
        layout = Layout(tuple(Column(**column, shape=shapes.get(column["name"], ())) for column in tree["columns"]))
        sparse = [SparseFit.from_plain(part) for part in plain["sparse"]]
        fit = cls(layout, Codec.from_plain(plain["codec"]), plain["means"], tree["options"], sparse)
        fit.bfloat16, fit.missing_values = tree.get("bfloat16", []), tree.get("missing_values", [])
        fit.profiles = [Profile.from_plain(part) for part in plain["profiles"]]
        fit.vocabularies = {part["name"]: Vocabulary.from_plain(part) for part in plain["categories"]}
        if plain["marginals"]:
            fit.profiles[0].marginals = Marginals.from_plain(plain["marginals"])
        # The id is that of the data as written, which a later release's added fields must not change.
        stored = fit._id_with(plain["codec"], plain["sparse"])
        if stored != tree["fit_id"]:
            raise ValueError("the codec does not match its fit_id")
        fit.fit_id = stored
        return fit
