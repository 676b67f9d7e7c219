"""The probe's models, from scikit-learn: trees for a table's columns, and a linear model for wide vectors."""

from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.feature_selection import r_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold
from threadpoolctl import ThreadpoolController

from ....quantization.base.layout import Layout
from ....quantization.levels.allocation import units
from .metrics import midranks
from .target import Target

_MAX_TREE_FEATURES = 48
# Boosting grows a tree for each class in each round. A forest's trees serve all classes at once.
_MAX_BOOSTED_CLASSES = 4
_BOOSTING = {"max_iter": 60, "learning_rate": 0.15, "l2_regularization": 1, "early_stopping": False}
_FOREST = {"n_estimators": 30, "min_samples_leaf": 5, "max_samples": 0.5}
# Logistic regression's C, times the width. From 4 to 16, accuracy on banking77, Cora and PubMed moves under a point.
_INVERSE_PENALTY = 8
_MAX_DEVIATIONS = 100
# Trees add neighbouring values to find a threshold, which must not overflow.
_LARGEST = 1e30


class Model:
    """A model whose design is settled on `x`, the float32 features of the sample's `rows`, and serves every setting.

    A narrow table gets trees. A wide one gets a linear model of all features, and if it has scalar columns, trees on
    those and on the linear model's predictions.
    """

    def __init__(self, layout: Layout, x: np.ndarray, target: Target, rows: np.ndarray) -> None:
        self._target, self._threads = target, ThreadpoolController()
        finite = np.ma.masked_invalid(x.astype(np.float64))
        self._center = finite.mean(axis=0).filled(0)
        self._scale = np.sqrt(units(layout, finite.var(axis=0).filled(0), [None] * layout.width))
        self._is_wide, self._tree_features = layout.width > _MAX_TREE_FEATURES, np.arange(layout.width)
        if self._is_wide:
            scalars = np.array([layout.spans[c.name].start for c in layout.columns if not c.vector], np.int64)
            self._tree_features = _most_related(x, scalars, target.columns(rows))

    @property
    def has_trees(self) -> bool:
        """False for a linear model alone."""
        return bool(len(self._tree_features))

    @property
    def name(self) -> str:
        """What kind of model it is, for the user."""
        trees = "boosted trees" if self._target.classes <= _MAX_BOOSTED_CLASSES else "random forest"
        linear = "logistic regression" if self._target.classes else "ridge regression"
        return " and ".join([trees] * self.has_trees + [linear] * self._is_wide)

    def fit_predict(self, train: np.ndarray, y: np.ndarray, test: np.ndarray, seed: int) -> np.ndarray:
        """Train on `train` and its target values `y`. Returns predictions `[len(test), classes or 1]`."""
        # Settings are probed in parallel, and OpenMP is very slow when its threads have to share cores.
        with self._threads.limit(limits=1, user_api="openmp"):
            tree_train, tree_test = (x[:, self._tree_features].clip(-_LARGEST, _LARGEST) for x in (train, test))
            if self._is_wide:
                train = self._standardized(train)
                predictions = self._predict(self._linear(), train, y, self._standardized(test))
                if not self.has_trees:
                    return predictions
                folds = KFold(2).split(train)  # The trees must not learn from predictions of rows that were fitted.
                unseen = [
                    self._predict(self._linear(), train[fitted], y[fitted], train[rest]) for fitted, rest in folds
                ]
                tree_train, tree_test = np.c_[tree_train, np.concatenate(unseen)], np.c_[tree_test, predictions]
            empty = np.isnan(tree_train).all(axis=0)  # Boosting cannot bin a column without values.
            tree_train[:, empty] = tree_test[:, empty] = 0
            return self._predict(self._trees(seed), tree_train, y, tree_test)

    def _linear(self) -> Any:
        width = len(self._scale)
        if not self._target.classes:
            return Ridge(alpha=width)
        return LogisticRegression(C=_INVERSE_PENALTY / width, tol=1e-3, max_iter=1000)

    def _trees(self, seed: int) -> Any:
        if not self._target.classes:
            return HistGradientBoostingRegressor(**_BOOSTING, random_state=seed)
        if self._target.classes <= _MAX_BOOSTED_CLASSES:
            return HistGradientBoostingClassifier(**_BOOSTING, random_state=seed)
        return RandomForestClassifier(**_FOREST, random_state=seed)

    def _predict(self, estimator: Any, train: np.ndarray, y: np.ndarray, test: np.ndarray) -> np.ndarray:
        if not self._target.classes:
            return estimator.fit(train, y).predict(test)[:, None]
        predictions, seen = np.zeros((len(test), self._target.classes)), np.unique(y)
        predictions[:, seen] = estimator.fit(train, y).predict_proba(test) if len(seen) > 1 else 1
        return predictions

    def _standardized(self, x: np.ndarray) -> np.ndarray:
        deviations = ((x - self._center) / self._scale).clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        return np.nan_to_num(deviations.astype(np.float32), copy=False)


def _most_related(x: np.ndarray, features: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Those of `features` that trees have time for, by their ranks' correlation with any column of `y`."""
    if len(features) <= _MAX_TREE_FEATURES:
        return features
    ranks = np.column_stack([midranks(x[:, feature]) for feature in features])
    strength = np.abs([r_regression(ranks, column) for column in y.T]).max(axis=0)
    return np.sort(features[np.argsort(-strength, kind="stable")[:_MAX_TREE_FEATURES]])
