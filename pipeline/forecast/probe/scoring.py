"""What the probe loses on decoded rows against float32, and the noise of that figure."""

from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import xxhash

from ....quantization.base.layout import Layout
from .target import MIN_ROWS, NoProbeError, Target

# Any change to its input sends a tree down another path. To measure how far that alone moves the score, the float32
# model is trained several times, and every training leaves out another few rows. A linear model has one best
# fit, and is trained once on all rows.
_REFERENCE_RUNS = 5
_TRAINED_SHARE = 0.98
_POINTS = 100
# The noise is this many standard errors, and the float32 model must lead chance by this many.
_NOISE_ERRORS, _LEAD_ERRORS = 2, 3


@dataclass
class ProbeSummary:
    """The probe, and how it does on float32."""

    model: str
    metric: str
    classes: int | None
    """None for regression."""
    float32_score: float
    chance_score: float
    """The score of a model that ignores the features."""
    train_rows: int
    test_rows: int


def one_blas_thread() -> AbstractContextManager[object]:
    """Settings are probed in parallel, and a linear model is very slow when BLAS's threads have to share cores."""
    if find_spec("sklearn") is None:
        return nullcontext()
    from .models import ThreadpoolController  # After scikit-learn, which loads a BLAS of its own.

    return ThreadpoolController().limit(limits=1, user_api="blas")


class Probe:
    """Trains on the first `train_rows` rows of `x`, and scores the others. Raises `NoProbeError` if that is futile."""

    def __init__(self, layout: Layout, x: np.ndarray, target: Target, train_rows: int, pool: Executor) -> None:
        if find_spec("sklearn") is None:
            raise NoProbeError("it needs scikit-learn. Install it with: pip install 'featpack[probe]'")
        from .models import Model

        labelled = np.flatnonzero(target.usable)
        self._x, self._target = x, target
        self._gaps: dict[bytes, tuple[float, float]] = {}
        self._train, self._test = labelled[labelled < train_rows], labelled[labelled >= train_rows]
        if min(len(self._train), len(self._test)) < MIN_ROWS // 6:
            raise NoProbeError("too few labelled rows could be held out")
        self._model = Model(layout, x[self._train], target, self._train)
        seeds = range(1, 1 + (_REFERENCE_RUNS if self._model.has_trees else 1))
        runs = np.array(list(pool.map(lambda seed: self._terms(x, seed), seeds)))
        self._reference = runs.mean(axis=0)
        self._refit_variance = runs.mean(axis=1).var(ddof=1) * (1 + 1 / len(runs)) if len(runs) > 1 else 0.0
        prior = np.tile(target.columns(self._train).mean(axis=0), (len(self._test), 1))
        chance = target.metric(target.values[self._test], prior)
        self.summary = ProbeSummary(
            model=self._model.name,
            metric=target.metric_name,
            classes=target.classes or None,
            float32_score=float(self._reference.mean()),
            chance_score=float(chance.mean()),
            train_rows=len(self._train),
            test_rows=len(self._test),
        )
        lead, error = self._gap(chance)
        if lead <= _LEAD_ERRORS * error:
            raise NoProbeError(
                f"on float32 it is no better than chance ({target.metric_name} {self.summary.float32_score:.3f} "
                f"against {self.summary.chance_score:.3f}), so it has nothing to lose"
            )

    def loss(self, decoded: np.ndarray) -> tuple[float, float]:
        """The points of its metric that a model trained and scored on the `decoded` sample loses, and their noise."""
        if np.array_equal(decoded, self._x, equal_nan=True):
            return 0.0, 0.0
        digest = xxhash.xxh3_128_digest(decoded.tobytes())  # In a narrow table, many settings give the same rows.
        if digest not in self._gaps:
            self._gaps[digest] = self._gap(self._terms(decoded, seed=0))
        gap, error = self._gaps[digest]
        return _POINTS * gap, _POINTS * _NOISE_ERRORS * error

    def _terms(self, x: np.ndarray, seed: int) -> np.ndarray:
        rows = self._train
        if self._model.has_trees:
            rows = rows[np.random.default_rng(seed).random(len(rows)) < _TRAINED_SHARE]
        predictions = self._model.fit_predict(x[rows], self._target.values[rows], x[self._test], seed)
        return self._target.metric(self._target.values[self._test], predictions)

    def _gap(self, terms: np.ndarray) -> tuple[float, float]:
        """The lead of float32 over a model with these terms, and its standard error from test rows and training."""
        differences = self._reference - terms
        variance = differences.var(ddof=1) / len(differences) + self._refit_variance
        one_row = 1 / len(differences)  # Models that agree on every test row may yet differ on the next.
        return float(differences.mean()), max(float(np.sqrt(variance)), one_row)
