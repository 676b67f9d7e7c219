"""Trying each setting on sampled rows that its codec has not seen: the probe's loss, and each vector's recall."""

from concurrent.futures import Executor
from dataclasses import dataclass, field, replace

import numpy as np

from ...quantization.base.layout import Layout
from ...quantization.errors import ConfigError, DataError, listing
from ...quantization.scheme import get_scheme
from ...quantization.statistics.summary import Collector
from ...quantization.statistics.table import Statistics, StatisticsCollector
from .forecaster import Forecast, Forecaster, flags_of, options_for
from .probe.scoring import Probe, ProbeSummary
from .probe.target import NoProbeError, Task, target_of
from .recall import NeighborSearch
from .sampling import Sample

_MAX_TRAIN_ROWS = 20_000


@dataclass
class HeldOutSummary:
    """What the settings were measured with, and notes on what could not be measured."""

    probe: ProbeSummary | None = None
    searched_rows: dict[str, int] = field(default_factory=dict)
    """By vector column, the number of vectors that its recall was measured among."""
    notes: list[str] = field(default_factory=list)


def searchable_columns(layout: Layout) -> list[str]:
    """The vector columns that have a recall."""
    return [column.name for column in layout.columns if column.width > 1]


def measure(
    forecasts: list[Forecast], forecaster: Forecaster, sample: Sample, task: Task | None, pool: Executor
) -> HeldOutSummary:
    """Fill in the probe's loss and the recall of each forecast.

    The codec that a job would use has seen the sample, and a rotation has less error on rows that it has seen. So each
    setting is fitted again on the training part of the sample.
    """
    layout, summary = forecaster.fit.layout, HeldOutSummary()
    sample, train_rows = split(sample)
    probe = _probe(forecaster, sample, train_rows, task, pool, summary.notes)
    searches = {}
    for name in searchable_columns(layout):
        if (search := NeighborSearch(sample.x[train_rows:, layout.spans[name]])).usable:
            searches[name], summary.searched_rows[name] = search, len(search.rows)
        else:
            summary.notes.append(f"No recall for {name}: too few vectors could be held out.")
    if not (probe or searches):
        return summary
    summary.probe = probe.summary if probe else None
    trainer = replace(forecaster, statistics=_statistics(sample.x[:train_rows], forecaster, forecasts))
    x = sample.x if probe else sample.x[train_rows:]

    def try_setting(forecast: Forecast) -> str | None:
        try:
            codec = trainer.codec(forecast.setting)
            decoded = codec.decode(codec.encode(x))
        except (ConfigError, DataError) as error:
            return f"No probe or recall for {flags_of(forecast.setting)}: {error}"
        held_out = decoded[train_rows:] if probe else decoded
        forecast.recall = {name: search.recall(held_out[:, layout.spans[name]]) for name, search in searches.items()}
        if probe:
            forecast.probe_loss, forecast.probe_noise = probe.loss(decoded)
        return None

    summary.notes += filter(None, pool.map(try_setting, forecasts))
    return summary


def split(sample: Sample) -> tuple[Sample, int]:
    """The sample with its training rows first, and their number: two thirds, up to a limit.

    A codec can mark a missing value only where it has seen one, so a feature's first one is always a training row.
    """
    rows = len(sample.x)
    is_train, missing = np.arange(rows) < min(2 * rows // 3, _MAX_TRAIN_ROWS), np.isnan(sample.x)
    is_train[missing.argmax(axis=0)[missing.any(axis=0)]] = True
    return sample.take(np.argsort(~is_train, kind="stable")), int(is_train.sum())


def _probe(
    forecaster: Forecaster, sample: Sample, train_rows: int, task: Task | None, pool: Executor, notes: list[str]
) -> Probe | None:
    if sample.labels is None:
        return None
    try:
        target = target_of(sample.labels, task)
        probe = Probe(forecaster.fit.layout, sample.x, target, train_rows, pool)
    except NoProbeError as reason:
        notes.append(f"No probe: {reason}.")
        return None
    if target.rare_rows:
        notes.append(f"The probe leaves out {target.rare_rows:,} sampled rows of the rarest classes.")
    if sparse := [feature.name for feature in forecaster.fit.sparse]:
        notes.append(f"The probe does not see the sparse features ({listing(sparse)}).")
    if categorical := [name for name, each in forecaster.fit.vocabularies.items() if not each.column.is_label]:
        notes.append(f"The probe does not see the categorical columns ({listing(categorical)}).")
    return probe


def _statistics(x: np.ndarray, forecaster: Forecaster, forecasts: list[Forecast]) -> Statistics:
    """The statistics of `x`, with those parts of the table's own that the settings use."""
    layout, extras = forecaster.fit.layout, dict[str, Collector]()
    for forecast in forecasts:
        options = options_for(forecaster.options, forecast.setting)
        extras |= get_scheme(options.scheme).collectors(layout, options)
    known = {name: collector for name, collector in extras.items() if name in forecaster.statistics.parts}
    collector = StatisticsCollector(layout, known)
    collector.add(x)
    statistics = collector.result()
    statistics.features  # noqa: B018  Joined once, before the threads need it.
    return statistics
