"""What the folder of a job would take on disk under a setting."""

from ...quantization.base.serialization import split_arrays
from ...quantization.scheme import get_scheme
from ...quantization.statistics.covariance import Covariance
from ...quantization.statistics.sample import RowSample
from ...quantization.statistics.table import Statistics
from ...storage.base.columns import item_type
from ...storage.output.summaries import stored_size, without_extra_rows
from ...storage.table.sparse import dense_fit_options
from .forecaster import Forecast, Forecaster, options_for

# Measured: a feature's entry in quality.json, and in quality.json.gz.
_QUALITY_BYTES, _LEAN_QUALITY_BYTES = 630, 90
_MEAN_BYTES = 8
# Measured: the manifest, the job's plan, and the headers of the fit's arrays.
_FIXED_BYTES = 10_000


class FolderForecaster:
    """Adds a job's other files to a forecast. It leaves out the columns that pass through, whose size is unknown."""

    def __init__(self, forecaster: Forecaster, lean: bool) -> None:
        self._forecaster, self._lean = forecaster, lean
        self._statistics_bytes: dict[bool, int] = {}
        fit = forecaster.fit
        profiles = split_arrays([profile.to_plain() for profile in fit.profiles])[1].values()
        self._record_bytes = _FIXED_BYTES + fit.means.nbytes + sum(array.nbytes for array in profiles)
        self._record_bytes += fit.layout.width * (_LEAN_QUALITY_BYTES if lean else _QUALITY_BYTES)
        for vocabulary in fit.vocabularies.values():
            code_bytes = int(vocabulary.counts.sum()) * item_type(vocabulary.field.type).byte_width
            offset_bytes = 4 * forecaster.statistics.rows * vocabulary.column.is_list
            self._record_bytes += vocabulary.values.nbytes + vocabulary.counts.nbytes + code_bytes + offset_bytes

    def sizes(self, forecast: Forecast) -> dict[str, int]:
        """`statistics_bytes`, which `--lean` leaves out, and `folder_bytes`."""
        statistics = 0 if self._lean else self._statistics(self._gathers_sample(forecast))
        total = forecast.packed_bytes + forecast.codec_bytes + self._record_bytes + statistics
        return {"statistics_bytes": statistics, "folder_bytes": total}

    def _gathers_sample(self, forecast: Forecast) -> bool:
        fit, options = self._forecaster.fit, options_for(self._forecaster.options, forecast.setting)
        options = dense_fit_options(options, [feature.name for feature in fit.sparse])
        return bool(fit.layout.width and get_scheme(options.scheme).collectors(fit.layout, options))

    def _statistics(self, with_sample: bool) -> int:
        if with_sample not in self._statistics_bytes:
            statistics = self._forecaster.statistics
            unused = () if with_sample else (RowSample, Covariance)
            parts = {name: part for name, part in statistics.parts.items() if not isinstance(part, unused)}
            means = _MEAN_BYTES * statistics.classes.sums.size if statistics.classes else 0
            self._statistics_bytes[with_sample] = stored_size(without_extra_rows(Statistics(parts))) + means
        return self._statistics_bytes[with_sample]
