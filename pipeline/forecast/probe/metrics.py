"""The probe's metrics. Each gives a term for every test row, and the terms' mean is the score.

So the standard error of the gap between two models is that of the mean of their terms' differences.
"""

from collections.abc import Callable

import numpy as np

Metric = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the truth `[rows]` and predictions `[rows, classes or 1]` to terms `[rows]`."""


def accuracy_terms(classes: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """1 where the most likely class is right."""
    return (predictions.argmax(axis=1) == classes).astype(np.float64)


def r2_terms(values: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """1 less each row's squared error over the variance."""
    return 1 - np.square(predictions[:, 0] - values) / (values.var() or 1)


def auc_terms(classes: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """The area under the ROC curve, averaged over each class against the rest, with DeLong's influence of each row."""
    present, terms = np.unique(classes), np.zeros(len(classes))
    if len(present) < 2:
        return terms + 0.5
    for label in present:
        scores, positive = predictions[:, label], classes == label
        beats, beaten = (
            _share_below(scores[positive], scores[~positive]),
            1 - _share_below(scores[~positive], scores[positive]),
        )
        auc = beats.mean()
        terms[positive] += auc + (beats - auc) / positive.mean()
        terms[~positive] += auc + (beaten - auc) / (1 - positive.mean())
    return terms / len(present)


def midranks(values: np.ndarray) -> np.ndarray:
    """Each value's rank as a share from 0 to 1. Equal values get the same."""
    return _share_below(values, values)


def _share_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each value, the share of `others` below it. A tie counts half."""
    ordered = np.sort(others)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(ordered))
