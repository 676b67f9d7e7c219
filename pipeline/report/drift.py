"""Rows that were packed under an earlier fit, beside the rows that it was made from. The job has judged the drift."""

from typing import Any

from ...storage.output.manifest import Run
from ...storage.output.quality import Quality
from .features import short

_FIGURES = ("clipped_share", "missing_share", "deviation")


def drift(runs: list[tuple[Run, Quality]]) -> dict[str, Any] | None:
    """Of the last run that had a given fit, from each run's quality. All runs together would dilute a change."""
    compared = [(run, quality) for run, quality in runs if has_baseline(quality)]
    if not compared:
        return None
    run, quality = compared[-1]
    drifted = set(quality.drifted_features())
    features: list[dict[str, Any]] = [
        {
            "name": now.name,
            "drifted": now.name in drifted,
            "drift": short(now.drift),
            "error": [short(then.expected_error), short(now.error)],
            **{key: [short(getattr(then, key)), short(getattr(now, key))] for key in _FIGURES},
        }
        for now, then in quality.with_baselines()
        if then
    ]
    features.sort(key=lambda feature: (-feature["drifted"], -(feature["drift"] or 0)))
    names = [feature["name"] for feature in features if feature["drifted"]]
    return {"run": run.name, "features": features, "drifted": names}


def has_baseline(quality: Quality) -> bool:
    """Whether these rows were packed under a fit that was made from others."""
    return any(baseline for _, baseline in quality.with_baselines())
