"""The settings that `featpack plan` lists for a table, and their forecasts."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field

import numpy as np

from ...quantization.errors import ConfigError, DataError
from ...quantization.rotation.groups import SAMPLE
from ...quantization.scheme import get_scheme
from .forecaster import SIZES, WIDTHS, Forecast, Forecaster, Setting, flags_of, widest_rotation

_GOAL_WIDTHS = (2, 3, 4, 6, 8)
_ROTATING = ("pca", "trellis")
# Beyond this many features, the slow settings are tried only when asked for: rotations, whose fit grows with the cube
# of their features, and most widths of codebooks, which at 8 bits fit five times slower than clip.
_WIDE = 1024
_CODEBOOK_WIDTHS_WHEN_WIDE = (2, 4)


@dataclass
class Candidates:
    """Forecasts in order of size, and notes on settings that were left out."""

    forecasts: list[Forecast] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, forecaster: Forecaster, settings: Iterable[Setting], pool: Executor) -> None:
        """Forecast more settings. One that cannot be fitted becomes a note."""
        distinct = {frozenset(setting.items()): setting for setting in settings}.values()
        refusals: dict[str, str] = {}
        for setting, future in [(setting, pool.submit(forecaster.forecast, setting)) for setting in distinct]:
            try:
                self.forecasts.append(future.result())
            except (ConfigError, DataError) as error:
                refusals.setdefault(str(error), flags_of(setting))
        self.notes += [f"No forecast for {flags}: {message}" for message, flags in refusals.items()]
        self.forecasts.sort(key=lambda forecast: (forecast.packed_bytes, forecast.loss))
        best_loss = np.inf
        for forecast in self.forecasts:
            forecast.unbeaten = forecast.loss < best_loss
            best_loss = min(forecast.loss, best_loss)

    def useful(self, widths: Iterable[int]) -> list[int]:
        """Once a width loses nothing, no wider setting can be worth its bytes."""
        exact = [f.setting["bits"] for f in self.forecasts if not f.loss and "bits" in f.setting]
        return [bits for bits in widths if bits < min(exact, default=9)]


def forecast_candidates(forecaster: Forecaster, request: Setting, pool: Executor) -> Candidates:
    """Forecast the usual settings, and those that `request` asks for."""
    candidates, layout = Candidates(), forecaster.fit.layout
    if not (layout.width or forecaster.fit.sparse):
        return candidates
    forecaster.statistics.features  # noqa: B018  Joined once, before the threads need it.
    pending = [] if "goal" in request else _requested_settings(request)
    widths = WIDTHS | ({"means": _CODEBOOK_WIDTHS_WHEN_WIDE} if layout.width > _WIDE else {})
    for scheme in _schemes(forecaster, request, candidates.notes):
        usual = [{"scheme": scheme, "bits": bits} for bits in candidates.useful(widths[scheme])]
        candidates.add(forecaster, usual + [setting for setting in pending if setting["scheme"] == scheme], pool)
        pending = [setting for setting in pending if setting["scheme"] != scheme]
    remaining = [setting for setting in pending if "scheme" in request or setting["scheme"] == "auto"]
    candidates.add(forecaster, remaining + _goal_settings(forecaster, request, candidates), pool)
    return candidates


def _schemes(forecaster: Forecaster, request: Setting, notes: list[str]) -> list[str]:
    if not forecaster.fit.layout.width:
        return ["clip"]
    asked = [scheme for scheme in _ROTATING if scheme == request.get("scheme")]
    if SAMPLE not in forecaster.statistics.parts:
        notes.append("pca and trellis need a row sample, which these statistics lack. Plan from --input for them.")
        return ["clip", "means"]
    if (widest := widest_rotation(forecaster.fit)) > _WIDE:
        if not asked:
            notes.append(f"Rotating {widest:,} features is slow to fit. To try it, add --scheme pca or trellis.")
        return ["clip", "means", *asked]
    return list(WIDTHS)


def _requested_settings(request: Setting) -> list[Setting]:
    """The settings that match the user's scheme or size."""
    if request.keys() == {"bits"}:
        return [{"scheme": name, **request} for name in WIDTHS if request["bits"] in get_scheme(name).bits]
    if request.keys() == {"scheme"}:
        allowed = get_scheme(request["scheme"]).bits
        return [{**request, "bits": bits} for bits in WIDTHS["clip"] if bits in allowed] or [request]
    return [{"scheme": "auto", **request}] if request else []


def _goal_settings(forecaster: Forecaster, request: Setting, candidates: Candidates) -> list[Setting]:
    """The settings of `--goal model`, which differs from the others only on scalar features."""
    layout, options, asked = forecaster.fit.layout, forecaster.options, "goal" in request
    raw = layout.select("--raw", options.raw)
    has_scalars = any(not column.vector and not raw[layout.spans[column.name].start] for column in layout.columns)
    if not asked and (not has_scalars or "goal" in options.model_fields_set):  # The user may have said --goal error.
        return []
    scheme = request.get("scheme")
    if scheme not in ("auto", "means"):
        scheme = "means" if widest_rotation(forecaster.fit) > _WIDE else "auto"
    widths = _CODEBOOK_WIDTHS_WHEN_WIDE if layout.width > _WIDE else _GOAL_WIDTHS
    sizes = [{"bits": bits} for bits in (widths if asked else candidates.useful(widths))]
    sizes += [{key: request[key]} for key in SIZES if key in request and key != "target_error"]
    return [{"scheme": scheme, "goal": "model", **size} for size in sizes]
