"""Choosing one of a table's forecasts, by what the probe loses if there is one, and otherwise by error."""

import numpy as np

from .forecaster import SIZES, Forecast, Setting, flags_of
from .probe.scoring import ProbeSummary

GOOD_ERROR = 0.01
GOOD_RECALL = 0.95
# The probe may lose this many points, but at most this share of its lead over chance.
_GOOD_LOSS, _GOOD_SHARE_OF_LEAD = 0.5, 0.02

_Choice = tuple[Forecast | None, str]


def recommend(forecasts: list[Forecast], request: Setting, probe: ProbeSummary | None = None) -> _Choice:
    """The recommended forecast and the reason for it. `forecasts` are in order of size."""
    matching = [forecast for forecast in forecasts if request.items() <= forecast.setting.items()]
    candidates = [f for f in matching or forecasts if f.bytes_per_row <= request.get("bytes_per_row", np.inf)]
    probed = [forecast for forecast in candidates if forecast.probe_loss is not None]
    if matching and request.keys() & set(SIZES):
        if len(matching) == 1:
            return matching[0], "it is what you asked for"
        if probed:
            return _best_for_probe(probed), f"no setting under {flags_of(request)} loses clearly less on the probe"
        return min(matching, key=lambda forecast: forecast.loss), f"the least error under {flags_of(request)}"
    among = f" of {request.get('scheme') or flags_of(request)}" if request and matching else ""
    if probe and probed and "target_error" not in request:
        return _smallest_for_probe(probed, probe, among)
    return _smallest_for_error(candidates, request, among)


def _smallest_for_error(forecasts: list[Forecast], request: Setting, among: str) -> _Choice:
    def error(forecast: Forecast) -> float:
        # Without a probe or the user's word, nothing says that a model's scale is the one to judge by.
        return forecast.loss if "goal" in forecast.setting and "goal" not in request else _fitted_error(forecast)

    target = request.get("target_error", GOOD_ERROR)
    for forecast in forecasts:
        if error(forecast) <= target:
            return forecast, f"the smallest setting{among} with {_error_within(forecast, target)}"
    return min(forecasts, key=error, default=None), f"the least error{among} in the table"


def _error_within(forecast: Forecast, limit: float) -> str:
    scale = "" if forecast.loss <= limit else " in the scale that it was fitted in"
    return f"an error of at most {limit:g}{scale}"


def _fitted_error(forecast: Forecast) -> float:
    """The error on new rows, with each feature in the scale that it was fitted in."""
    return forecast.loss if forecast.scaled_error is None else max(forecast.scaled_error, forecast.sparse_error or 0)


def _loss(forecast: Forecast) -> tuple[float, float]:
    return forecast.probe_loss or 0.0, forecast.probe_noise or 0.0


def _smallest_for_probe(forecasts: list[Forecast], probe: ProbeSummary, among: str) -> _Choice:
    limit = min(_GOOD_LOSS, 100 * _GOOD_SHARE_OF_LEAD * (probe.float32_score - probe.chance_score))
    good = [forecast for forecast in forecasts if _is_good(forecast, limit)]
    if not good:
        return _best_for_probe(forecasts), f"no setting{among} in the table loses clearly less on the probe"
    best = _best_for_probe([forecast for forecast in good if forecast.packed_bytes == good[0].packed_bytes])
    if sum(_loss(best)) <= limit:
        reason = f"the smallest setting{among} that loses at most {limit:.2g} points of {probe.metric}, noise included"
        if best.recall:
            reason += f", and has a recall of at least {GOOD_RECALL:g} or an error of at most {GOOD_ERROR:g}"
        if best.sparse_error is not None:
            reason += f", with a sparse error of at most {GOOD_ERROR:g}"
        return best, reason
    return best, (
        f"the smallest setting{among} with {_error_within(best, GOOD_ERROR)}. The probe does not rule it out, "
        f"but is too noisy to show that it loses at most {limit:.2g} points"
    )


def _is_good(forecast: Forecast, limit: float) -> bool:
    """The probe decides where its noise allows, and the error decides elsewhere.

    Among twenty noisy figures one is low by luck, so a low figure is not enough: it must be low with its noise added.
    """
    (loss, noise), small_error = _loss(forecast), _fitted_error(forecast) <= GOOD_ERROR
    if loss + noise > limit:
        return small_error and loss <= max(limit, noise)
    # The probe says nothing of sparse features, or of a search among the vectors.
    keeps_neighbors = min(forecast.recall.values(), default=1) >= GOOD_RECALL
    return small_error or (keeps_neighbors and (forecast.sparse_error or 0) <= GOOD_ERROR)


def _best_for_probe(forecasts: list[Forecast]) -> Forecast:
    """Of those within noise of the least loss: `--goal model`, which is made for models, or else the least error."""
    least, its_noise = min(map(_loss, forecasts))
    tied = [forecast for forecast in forecasts if _loss(forecast)[0] - least <= max(_loss(forecast)[1], its_noise)]
    return min(tied, key=lambda f: (f.loss > 0, "goal" not in f.setting, _fitted_error(f), f.packed_bytes))
