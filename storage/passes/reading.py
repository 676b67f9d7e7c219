"""Reading a unit's rows, for either pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa

from ...quantization.errors import BadValueError, DataError
from ..base.batches import bad_value_message
from ..job.plan import Plan
from ..table.fit import Fit
from ..table.packing import RowParser, Rows, batch_rows
from . import progress


class UnitReader:
    """Iterates over a unit's usable rows. `reject` hears of the others, with their place and their values.

    With a `fit` the rows are packed. If that fit is of a `sample`, this is pass 1, and may raise `UnseenValueError`.
    """

    def __init__(
        self,
        plan: Plan,
        unit: int,
        fit: Fit | None,
        reject: Callable[[Callable[[], str], BadValueError, pa.RecordBatch], None],
        sample: bool = False,
    ) -> None:
        self._plan, self._unit, self._fit, self._reject, self._sample = plan, unit, fit, reject, sample
        self.read = self.rejected = 0
        self.empty_rows = Counter[str]()

    def __iter__(self) -> Iterator[Rows]:
        table = self._plan.tables[self._plan.units[self._unit].table]
        spec, source, step = table.spec, table.source, 2 if self._fit and not self._sample else 1
        parser = RowParser(spec, self._fit, skip=table.on_bad_row == "skip", sample=self._sample)
        schema = spec.input_schema if self._fit else spec.fit_schema
        for piece in self._plan.pieces(self._unit):
            row = 0
            for batch in source.read(piece, schema, batch_rows(spec.layout.width)):
                try:
                    rows, rejected = parser.parse(batch.data, batch.problems)
                except BadValueError as bad:
                    raise DataError(bad_value_message(source.row_location(piece, row + bad.row), bad)) from None
                except DataError as error:
                    raise DataError(f"{piece.fragment.path}: {error}") from None
                for problem in rejected:
                    place = partial(source.row_location, piece, row + problem.row)
                    self._reject(place, problem, batch.data.slice(problem.row, 1))
                row += len(batch.data)
                self.read += len(batch.data)
                self.rejected += len(rejected)
                if batch.empty_rows:
                    self.empty_rows[piece.fragment.path] += batch.empty_rows
                if len(rows.data):
                    yield rows
                progress.report(self._plan.job, step, piece.weight * len(batch.data) / piece.rows if piece.rows else 0)
            progress.report(self._plan.job, step, 0 if piece.rows else piece.weight)
