"""What the probe predicts: a label column as classes or as numbers, and the metric that suits it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from ....storage.base.columns import is_numeric, is_vector, to_labels
from .metrics import Metric, accuracy_terms, auc_terms, midranks, r2_terms

Task = Literal["classification", "regression"]

MIN_ROWS = 300
_MIN_CLASS_ROWS, _MAX_CLASSES = 10, 256
# Whole numbers are classes if there are at most this many, or if they count up from 0 or 1 without a gap.
_FEW_VALUES = 20
# Above this kurtosis a few rows would decide R², so the probe predicts ranks. A normal distribution has 3.
_HEAVY_TAILS = 20


class NoProbeError(Exception):
    """The probe would say nothing about these rows. The message is the reason, as a clause."""


@dataclass
class Target:
    """The label of each sampled row."""

    values: np.ndarray
    """Class numbers from 0, or standardized float64 values. Meaningless where not `usable`."""
    usable: np.ndarray
    """False for a row with no label, or of a class that is too rare."""
    classes: int
    """0 for regression."""
    metric_name: str
    metric: Metric
    rare_rows: int = 0
    """How many rows were left out for their class."""

    def columns(self, rows: np.ndarray) -> np.ndarray:
        """float32 `[rows, classes or 1]`: these rows' classes one-hot, or their values."""
        values = self.values[rows, None]
        return (values == np.arange(self.classes) if self.classes else values).astype(np.float32)


def target_of(labels: pa.Array, task: Task | None = None) -> Target:
    """The target for a label column. The task is judged from the values unless given. Raises `NoProbeError`."""
    numbers = None
    if is_numeric(labels.type) and not is_vector(labels.type):
        numbers = labels.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        _require_rows(int(np.isfinite(numbers).sum()))
        task = task or _task_of(numbers[np.isfinite(numbers)], pa.types.is_integer(labels.type))
    if task != "regression":
        return _class_target(labels, numbers)
    if numbers is None:
        raise NoProbeError(f"regression needs numbers, and the label holds {labels.type}")
    return _number_target(numbers)


def _require_rows(labelled: int) -> None:
    if labelled < MIN_ROWS:
        raise NoProbeError(f"it needs {MIN_ROWS} labelled rows, and the sample has {labelled}")


def _task_of(numbers: np.ndarray, integer_type: bool) -> Task:
    distinct = np.unique(numbers)
    if len(distinct) <= 2:
        return "classification"
    if (distinct != np.rint(distinct)).any():
        return "regression"
    if integer_type and len(distinct) == len(numbers):
        raise NoProbeError("every row has another label, like an id. If it is a quantity, add --probe-task regression")
    counts_up = distinct[0] in (0, 1) and distinct[-1] - distinct[0] + 1 == len(distinct)
    return "classification" if len(distinct) <= _FEW_VALUES or counts_up else "regression"


def _number_target(numbers: np.ndarray) -> Target:
    usable = np.isfinite(numbers)
    present, name = numbers[usable], "R²"
    if present.min() == present.max():
        raise NoProbeError("the label has only one value in the sample")
    if np.mean(_standardized(present) ** 4) > _HEAVY_TAILS:
        present, name = midranks(present), "rank R²"
    values = np.zeros(len(numbers))
    values[usable] = _standardized(present)
    return Target(values, usable, 0, name, r2_terms)


def _standardized(values: np.ndarray) -> np.ndarray:
    values = values / np.abs(values).max()  # So that squares cannot overflow.
    return (values - values.mean()) / values.std()


def _class_target(labels: pa.Array, numbers: np.ndarray | None) -> Target:
    if numbers is not None and not pa.types.is_integer(labels.type):
        members = np.where(np.isfinite(numbers), np.unique(numbers, return_inverse=True)[1], -1)
    elif (encoded := to_labels(labels)).refusal:
        raise NoProbeError(f"the label holds {labels.type}, which is neither classes nor numbers")
    else:
        members = encoded.members
    counts = np.bincount(members[members >= 0])
    _require_rows(int(counts.sum()))
    if len(counts) == 1:
        raise NoProbeError("the label has only one value in the sample")
    if len(counts) > counts.sum() / 2:
        raise NoProbeError("most rows have a label of their own, like an id")
    largest = np.argsort(-counts, kind="stable")[:_MAX_CLASSES]
    kept = largest[counts[largest] >= _MIN_CLASS_ROWS]
    if len(kept) < 2 or counts[kept].sum() < MIN_ROWS:
        raise NoProbeError(
            f"too few sampled rows are in classes of {_MIN_CLASS_ROWS} rows or more, or only one class is"
        )
    renumbered = np.full(len(counts) + 1, -1)  # The last entry serves the rows with no label.
    renumbered[kept] = np.arange(len(kept))
    values, rare_rows = renumbered[members], int(counts.sum() - counts[kept].sum())
    # Where one class has most rows, accuracy hardly moves whatever becomes of the others.
    if len(kept) == 2 or counts[kept[0]] > counts[kept].sum() / 2:
        return Target(values, values >= 0, len(kept), "AUC", auc_terms, rare_rows)
    return Target(values, values >= 0, len(kept), "accuracy", accuracy_terms, rare_rows)
