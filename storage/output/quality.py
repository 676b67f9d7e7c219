"""`quality.json`: each feature's error and drift, and the warnings. See `docs/format.md`."""

import gzip
import json
from itertools import zip_longest
from typing import Any, Literal

from pydantic import ConfigDict, Field

from ..base.records import Record, SparingRecord


def share_changed(before: float, now: float) -> bool:
    """Whether two shares are a tenth apart, or a hundredth apart with one twice as far from 0, or from 1."""
    gap = abs(now - before)
    return gap > 0.1 or gap > max(0.01, min(before, now, 1 - before, 1 - now))


class _Frozen(Record):
    model_config = ConfigDict(frozen=True)


class _Errors(_Frozen):
    """A squared error over variance: in plain units, on the fitted scale if there is one, and expected on new rows."""

    nmse: float | None = None
    scaled_nmse: float | None = None
    held_out_nmse: float | None = None

    @property
    def error(self) -> float | None:
        """The error that gates judge: on the scale of the fit."""
        return self.nmse if self.scaled_nmse is None else self.scaled_nmse

    @property
    def expected_error(self) -> float | None:
        """What `error` should be on new rows like the fit's."""
        return self.error if self.scaled_nmse is not None or self.held_out_nmse is None else self.held_out_nmse


class _Named(_Frozen):
    name: str


class _FeatureErrors(_Errors, _Named):
    """What dense and sparse features share. `name` is in a base of its own so that it comes first in the JSON."""

    scale: Literal["log", "rank"] | None = None
    drift: float | None = None
    drifted: bool | None = None


class Figures(_Errors):
    """What gates and drift compare of a feature. None where unknown."""

    clipped_share: float | None
    missing_share: float | None
    deviation: float | None

    @classmethod
    def of(cls, feature: "FeatureQuality | SparseQuality") -> "Figures":
        """These figures of a dense or sparse feature."""
        return cls(**{name: getattr(feature, name) for name in cls.model_fields})

    def differs_from(self, feature: "FeatureQuality | SparseQuality") -> bool:
        """A rough test of drift, for a fit that has no profile: by the clipped and missing shares and the deviation."""
        if self.deviation and feature.deviation and not 1 / 3 < feature.deviation / self.deviation < 3:
            return True
        clipped = self.clipped_share or 0, max(self.clipped_share or 0, feature.clipped_share or 0)
        return share_changed(*clipped) or share_changed(self.missing_share or 0, feature.missing_share or 0)


Baseline = list[Figures]
"""Each feature's figures on the rows that the fit was made from."""


class FeatureQuality(_FeatureErrors):
    """One dense feature's statistics and errors."""

    bits: int | None
    count: int
    missing: int
    infinite: int
    zeros: int
    min: float | None
    max: float | None
    mean: float | None
    deviation: float | None
    low: float | None
    high: float | None
    mse: float | None
    cast_nmse: float | None = None
    clipped: int
    clipped_share: float
    missing_share: float
    lost_share: float | None
    outliers: int


class SparseQuality(_FeatureErrors):
    """A sparse feature. It also stores the other keys of `FeatureQuality`, which the first release left out."""

    size: int
    entries: int
    estimated_nmse: float | None
    clipped_share: float | None = None
    missing_share: float | None = None
    deviation: float | None = None
    baseline: Figures | None = None


class CategoryQuality(_Named):
    """A categorical column. The counts are of values, of which a row of lists may have several."""

    size: int
    distinct: int
    count: int
    missing: int
    unknown: int
    missing_share: float
    unknown_share: float
    expected_unknown_share: float
    drift: float | None = None
    drifted: bool | None = None


class QualityWarning(_Frozen):
    """A warning for the user, and the features that it concerns, if any."""

    kind: str
    features: list[str]
    message: str


class Quality(_Errors, SparingRecord):
    """The quality of one run or of a whole table. Errors are estimates unless `measured`."""

    omitted_if_empty = ("categories",)
    measured: bool
    rows: int
    features: list[FeatureQuality]
    cosine_error: dict[str, float]
    sparse: list[SparseQuality]
    categories: list[CategoryQuality] = Field(default_factory=list)
    baseline: Baseline | None
    """Set if the rows were packed under a reused fit."""
    warnings: list[QualityWarning]
    advice: list[str] = Field(default_factory=list)
    """Options that would do better, where nothing is wrong."""
    sampled_rows: int | None = None
    """How many input rows the saved statistics hold exactly. The first release did not record it."""

    def to_bytes(self) -> bytes:
        """The content of `quality.json`."""
        return json.dumps(self.model_dump(), indent=1).encode()

    def to_gzip(self) -> bytes:
        """The content of `quality.json.gz`."""
        return gzip.compress(json.dumps(self.model_dump(), separators=(",", ":")).encode(), 6, mtime=0)

    def baselines(self) -> tuple[Baseline, Baseline]:
        """The dense and the sparse baseline for a job that reuses this output's fit."""
        dense = self.baseline or [Figures.of(feature) for feature in self.features]
        return dense, [feature.baseline or Figures.of(feature) for feature in self.sparse]

    def with_baselines(self) -> list[tuple[FeatureQuality | SparseQuality, Figures | None]]:
        """Each dense and sparse feature, with its baseline if the fit was reused."""
        dense = zip_longest(self.features, self.baseline or ())
        return [*dense, *((feature, feature.baseline) for feature in self.sparse)]

    def drifted_features(self) -> list[str]:
        """The features whose distribution differs from the fit's. The first release's are judged by their figures."""
        return [
            feature.name
            for feature, baseline in self.with_baselines()
            if baseline and (baseline.differs_from(feature) if feature.drifted is None else feature.drifted)
        ] + [column.name for column in self.categories if column.drifted]


def parse_quality(content: bytes) -> dict[str, Any]:
    """The JSON in the content of a `quality.json` or a `quality.json.gz`."""
    tree: dict[str, Any] = json.loads(gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content)
    return tree
