"""Recovers the marginals and profiles of a fit that was saved without them, from the other files of its output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ...quantization.quality.profile import Profile
from ...quantization.statistics.marginals import Marginals
from ..table.fit import Fit
from .manifest import Run

if TYPE_CHECKING:
    from .folder import OutputTable


def recover_marginals(table: "OutputTable", profile: Profile | None) -> Marginals:
    """The marginals of the rows that the table's fit was made from, whatever was appended since.

    The deviations are in `quality.json`, also under a reused fit. The quantiles come from the statistics of the run
    that made the fit. Without those, they come from the few cuts in the fit's `profile`, if it has one.
    """
    source = table.entry.runs[0] if table.entry.runs else None
    quality = table.read_quality(source)
    deviations = np.array([figures.deviation or 0 for figures in quality.baselines()[0]])
    if quality.baseline is None and not (source or table.entry).lean:
        statistics = table.output.summaries((source or table.entry).summaries)
        return replace(Marginals.of(statistics.features), deviations=deviations)
    if profile:
        return Marginals.of_points(deviations, [profile.cumulative(feature) for feature in range(len(deviations))])
    return Marginals(deviations, np.zeros((len(deviations), 0)), np.zeros((len(deviations), 0)))


def recover_profiles(origin: "OutputTable", fit: Fit) -> list[Profile]:
    """The profiles of a first-release fit, if the output still has the statistics of the rows that it was made from.

    They have no scales, since that fit's baseline is in plain units.
    """
    runs: Sequence[Run | None] = origin.entry.runs or [None]
    for run in runs:
        if not (run or origin.entry).lean and not any(
            baseline for _, baseline in origin.read_quality(run).with_baselines()
        ):
            statistics = origin.output.summaries((run or origin.entry).summaries)
            return [profile.without_scales() for profile in fit.profiles_of(statistics)]
    return []
