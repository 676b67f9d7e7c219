"""Error against bytes: the run's own scheme at other sizes, and the other schemes that are quick to predict."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from ...quantization.base.options import FitOptions
from ...quantization.errors import ConfigError, DataError, listing
from ...quantization.forms import Mask, Raw
from ...quantization.quality.score import scaled_table_error
from ...quantization.rotation.groups import SAMPLE
from ...quantization.scheme import get_scheme
from ...quantization.statistics.sample import RowSample
from ...storage import Fit
from ...storage.output.quality import Quality
from ...storage.table.sparse import dense_fit_options
from ..forecast.forecaster import SIZES, WIDTHS, Forecaster, Setting, flags_of, options_for, setting_of
from .stand_ins import choose_stand_ins

# The most coded features for which a kind of fit is repeated. At 384 features, auto takes 10 s of CPU, pca 0.6 s and
# means under a budget up to 2.5 s. A rotation's time grows with the cube of its features.
_MAX_ROTATED, MAX_ROTATED_OWN, _MAX_BUDGETED = 512, 1024, 2048
# Fitting centroids also takes longer on a larger row sample. The 10 s are for 3 million values.
_MAX_SAMPLE_VALUES = 2**23
_ROTATING = ("pca", "trellis", "auto")
_MAX_THREADS = 4
# A codebook's error is predicted on the values that it was fitted to, which flatters it if each level has few.
_MIN_ROWS_PER_LEVEL = 8


@dataclass
class Point:
    """A setting on one of the chart's lines. Its errors are in the scales that the run's features were fitted in."""

    line: str
    setting: Setting
    options: FitOptions
    """All the fit options under that setting."""
    bytes: int
    error: float
    held_out_error: float


@dataclass
class Curve:
    """The predicted points, and a sentence for each thing that is estimated or left out."""

    own_line: str
    points: list[Point] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def own_setting(options: FitOptions) -> Setting:
    """The scheme, goal and size of a fit, with the scheme even if it was implied."""
    return {"scheme": options.scheme} | setting_of(options)


def curve(forecaster: Forecaster, quality: Quality, held_out_error: float | None, reused: bool) -> Curve:
    """Predict the points. If the fit was `reused` from other rows, its own setting is fitted again too."""
    fit, options = forecaster.fit, forecaster.options
    coded = ~fit.layout.select("--raw", options.raw)
    own = own_setting(options)
    result = Curve(_line_of(own))
    if not forecaster.statistics.source_variance[coded].any():
        return result
    predictor = _Predictor(forecaster, quality, coded)
    settings = _own_settings(fit, own, int(coded.sum()))
    if reused:
        settings.append(own)
    elif quality.error is not None and held_out_error is not None:
        result.points.append(
            Point(result.own_line, own, options, fit.codec.bytes_per_row, quality.error, held_out_error)
        )
    if options.goal == "model":
        result.notes.append("Only --goal model is drawn. Other settings keep squared error, which is not its aim.")
    else:
        settings += _other_settings(fit, own)

    left_out: dict[str, list[Setting]] = {}
    for setting in settings:
        if reason := _obstacle(forecaster, setting, own, int(coded.sum())):
            left_out.setdefault(reason, []).append(setting)
    settings = [setting for setting in settings if not any(setting in group for group in left_out.values())]
    forecaster.statistics.features  # noqa: B018  Joined once, before the threads need it.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for setting, future in [(setting, pool.submit(predictor.point, setting)) for setting in settings]:
            try:
                result.points.append(future.result())
            except (ConfigError, DataError) as error:  # The table's options may not suit this setting.
                left_out.setdefault(str(error), []).append(setting)

    result.points.sort(key=lambda point: (point.line != result.own_line, point.line, point.bytes))
    if predictor.sampled and any(_codes_each_feature(setting) for setting in settings):
        result.notes.append(f"clip and means at a fixed width are estimated from {predictor.sampled} of the features.")
    if any(overfits(forecaster, point) for point in result.points):
        result.notes.append("With so few rows, wide codebooks will lose more on new rows than is shown.")
    drawn = {point.line for point in result.points}
    for reason, group in left_out.items():
        names = (flags_of(setting) if _line_of(setting) in drawn else _line_of(setting) for setting in group)
        result.notes.append(f"Left out: {listing(dict.fromkeys(names))}. {reason[0].upper()}{reason[1:]}")
    return result


def overfits(forecaster: Forecaster, point: Point) -> bool:
    """Whether a point may have codebooks with too few rows for each level to trust its error on new rows."""
    fit = forecaster.fit
    coded = int(np.count_nonzero(~fit.layout.select("--raw", forecaster.options.raw)))
    bits = 8 * (point.bytes - _reserved_bytes(fit)) // coded
    has_codebooks = "bytes_per_row" in get_scheme(point.options.scheme).accepts
    return has_codebooks and bool(forecaster.statistics.rows < _MIN_ROWS_PER_LEVEL * 2 ** min(bits, 8))


def _line_of(setting: Setting) -> str:
    if setting.get("goal") == "model":
        return "goal model"
    budgeted = setting["scheme"] == "means" and setting.keys() & {"bytes_per_row", "target_error"}
    return "means, byte budget" if budgeted else setting["scheme"]


def _codes_each_feature(setting: Setting) -> bool:
    """Whether a feature's code depends on no other feature."""
    return _line_of(setting) in ("clip", "means")


def _own_settings(fit: Fit, own: Setting, coded: int) -> list[Setting]:
    """The run's scheme at other sizes: twice and half its codes' bytes, or else its other widths."""
    scheme = get_scheme(own["scheme"])
    unsized = {key: value for key, value in own.items() if key not in SIZES}
    if "bytes_per_row" not in scheme.accepts or _codes_each_feature(own):
        widths = [bits for bits in WIDTHS.get(scheme.name, scheme.bits) if bits != own.get("bits", 8)]
        return [unsized | {"bits": bits} for bits in widths] if len(scheme.bits) > 1 else []
    reserved = _reserved_bytes(fit)
    codes = fit.codec.bytes_per_row - reserved
    sizes = [min(2 * codes, coded), codes // 2]
    return [unsized | {"bytes_per_row": reserved + size} for size in dict.fromkeys(sizes) if size not in (0, codes)]


def _other_settings(fit: Fit, own: Setting) -> list[Setting]:
    """The usual widths of the other schemes, and the byte budgets that could beat the run at its own size."""
    widths = {"clip": WIDTHS["clip"], "means": WIDTHS["means"], "pca": (1, 2, 4)}
    settings: list[Setting] = [{"scheme": name, "bits": bits} for name in widths for bits in widths[name]]
    if own["scheme"] != "auto":
        settings += [{"scheme": name, "bytes_per_row": fit.codec.bytes_per_row} for name in ("means", "auto")]
    return [setting for setting in settings if _line_of(setting) != _line_of(own)]


def _obstacle(forecaster: Forecaster, setting: Setting, own: Setting, coded: int) -> str | None:
    """Why a setting is not predicted, if it is not."""
    fit, is_own = forecaster.fit, _line_of(setting) == _line_of(own)
    only_scalars_by_rank = setting.get("goal") == "model" and not len(fit.layout.vectors)
    if setting["scheme"] in _ROTATING and not only_scalars_by_rank:
        sample = forecaster.statistics.parts.get(SAMPLE)
        if not isinstance(sample, RowSample):
            return (
                "Rotations often lose far less, but predicting them takes a row sample, which this output lacks. "
                "featpack plan with --input takes one."
            )
        is_own_larger = is_own and setting.get("bytes_per_row", 0) > fit.codec.bytes_per_row
        if sample.rows.size > _MAX_SAMPLE_VALUES and setting["scheme"] != "pca" and not is_own_larger:
            return f"That is slow to fit on a sample of {len(sample.rows):,} rows. featpack plan can try it."
        limit = MAX_ROTATED_OWN if is_own_larger else _MAX_ROTATED
    elif "bytes_per_row" in get_scheme(setting["scheme"]).accepts and not _codes_each_feature(setting):
        limit = _MAX_BUDGETED
    else:
        return None
    return f"That is slow to fit for {coded:,} features. featpack plan can try it." if coded > limit else None


def _reserved_bytes(fit: Fit) -> int:
    return sum(segment.size for segment in fit.codec.segments if isinstance(segment, Mask | Raw))


class _Predictor:
    """Predicts settings so that their errors compare with the run's: each feature stays in the run's scale for it."""

    def __init__(self, forecaster: Forecaster, quality: Quality, coded: np.ndarray) -> None:
        fit, options = forecaster.fit, forecaster.options
        self._forecaster, self._coded = forecaster, coded
        self._scaled = np.array([feature.scale is not None for feature in quality.features])
        logged_by_auto = fit.codec.params.get("log_scale", []) if options.scheme == "auto" else []
        self._other_options = options
        if logged_by_auto:
            self._other_options = options.replace(log_scale=[*options.log_scale, *logged_by_auto])
        sparse = [feature.name for feature in fit.sparse]
        settings = dense_fit_options(self._other_options, sparse).settings(fit.layout)
        self._stand_ins = choose_stand_ins([feature.error or 0 for feature in quality.features], settings, coded)
        chosen = np.unique(self._stand_ins[coded])
        self.sampled = len(chosen) if len(chosen) < coded.sum() else None
        """How many features stand for all, if not all."""

    def point(self, setting: Setting) -> Point:
        """Raises `ConfigError` or `DataError` if the setting cannot be fitted or its error is unknown."""
        forecaster, fit = self._forecaster, self._forecaster.fit
        options = forecaster.options if setting["scheme"] == forecaster.options.scheme else self._other_options
        variance = forecaster.statistics.source_variance
        if self.sampled and _codes_each_feature(setting):
            source = self._stand_ins
            skipped = np.setdiff1d(np.arange(fit.layout.width), source[self._coded])
            partial = options.replace(raw=[fit.feature_names[feature] for feature in skipped])
            prediction = replace(forecaster, options=partial).predict(setting)
            bits = [0 if levels is None else len(levels).bit_length() - 1 for levels in prediction.codec.levels()]
            size = _reserved_bytes(fit) + -(-int(np.array(bits)[source].sum()) // 8)
            ratio = variance / np.where(variance > 0, variance, np.inf)[source]
        else:
            prediction = replace(forecaster, options=options).predict(setting)
            source, size, ratio = np.arange(fit.layout.width), prediction.codec.bytes_per_row, np.ones_like(variance)
        scaled = np.where(self._scaled, prediction.scaled_errors[source], np.nan)
        error, held_out_error = (
            scaled_table_error(fit.layout, variance, errors[source] * ratio, scaled)
            for errors in (prediction.errors, prediction.held_out_errors)
        )
        if error is None or held_out_error is None:
            raise DataError("its error cannot be predicted from the statistics.")
        return Point(_line_of(setting), setting, options_for(options, setting), size, error, held_out_error)
