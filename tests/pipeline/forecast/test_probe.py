from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

from featpack.pipeline.forecast.probe.metrics import auc_terms, r2_terms
from featpack.pipeline.forecast.probe.scoring import Probe, one_blas_thread
from featpack.pipeline.forecast.probe.target import NoProbeError, target_of
from featpack.quantization.base.layout import Column, Layout

ROWS = np.arange(900)
NORMAL = np.random.default_rng(0).normal(size=900)


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    with one_blas_thread():
        yield


def probe_of(x, labels, *, scalars):
    vector = [Column("emb", x.shape[1] - scalars, True)] * (x.shape[1] > scalars)
    layout = Layout((*(Column(f"f{j}") for j in range(scalars)), *vector))
    with ThreadPoolExecutor(1) as pool:
        return Probe(layout, x, target_of(pa.array(labels)), 2 * len(x) // 3, pool)


def test_the_terms_average_to_scikit_learns_scores():
    random = np.random.default_rng(0)
    classes = random.choice(3, 500, p=[0.7, 0.2, 0.1])
    scores = (np.eye(3)[classes] + random.normal(size=(500, 3))).round(1)  # With ties.
    expected = np.mean([metrics.roc_auc_score(classes == label, scores[:, label]) for label in range(3)])
    assert auc_terms(classes, scores).mean() == pytest.approx(expected)
    assert r2_terms(classes, scores[:, :1]).mean() == pytest.approx(metrics.r2_score(classes, scores[:, 0]))


def test_the_auc_terms_give_the_spread_between_test_sets():
    random, aucs, errors = np.random.default_rng(0), [], []
    for _ in range(300):
        classes = (random.random(400) < 0.15).astype(int)
        scores = classes + random.normal(size=400)
        terms = auc_terms(classes, np.c_[-scores, scores])
        aucs.append(terms.mean())
        errors.append(terms.std() / 20)
    assert np.mean(errors) == pytest.approx(np.std(aucs), rel=0.12)


@pytest.mark.parametrize(
    ("labels", "task", "classes", "metric"),
    [
        (ROWS % 2 == 0, None, 2, "AUC"),
        (ROWS % 2 - 0.5, None, 2, "AUC"),
        (np.array(["a", "b", "c"])[ROWS % 3], None, 3, "accuracy"),
        ((ROWS % 10).clip(7), None, 3, "AUC"),  # One class has most rows.
        (ROWS % 45, None, 45, "accuracy"),
        (ROWS % 45, "regression", 0, "R²"),
        (ROWS % 45 + 18, None, 0, "R²"),  # An age.
        (ROWS % 45 + 18, "classification", 45, "accuracy"),
        (np.rint(1e4 * NORMAL), None, 0, "R²"),  # A price in whole dollars.
        (np.exp(3 * NORMAL), None, 0, "rank R²"),
    ],
)
def test_the_task_and_metric_follow_the_label(labels, task, classes, metric):
    target = target_of(pa.array(labels), task)
    assert (target.classes, target.metric_name) == (classes, metric)


def test_missing_labels_and_rare_classes_take_no_part():
    target = target_of(pa.array(["a", "b"] * 200 + [None] * 30 + ["rare"] * 3))
    assert (target.classes, target.rare_rows) == (2, 3)
    assert target.usable.tolist() == [True] * 400 + [False] * 33
    assert target_of(pa.array([*NORMAL, np.nan, np.inf, None])).usable.tolist() == [True] * 900 + [False] * 3


@pytest.mark.parametrize(
    ("labels", "task", "reason"),
    [
        (ROWS[:100] % 2, None, "the sample has 100"),
        ([None] * 900, None, "the sample has 0"),
        (ROWS, None, "like an id"),
        (ROWS.astype(str), None, "like an id"),
        (ROWS * 0, None, "only one value"),
        (ROWS * 0, "regression", "only one value"),
        (ROWS < 3, None, "10 rows"),
        (ROWS.astype("datetime64[s]"), None, "timestamp"),
        ([[1, 0]] * 900, None, "list"),
        (["a", "b"] * 450, "regression", "needs numbers"),
    ],
)
def test_a_label_that_cannot_be_probed(labels, task, reason):
    with pytest.raises(NoProbeError, match=reason):
        target_of(pa.array(labels), task)


def test_a_label_that_the_features_do_not_predict():
    with pytest.raises(NoProbeError, match="no better than chance"):
        probe_of(np.random.default_rng(1).normal(size=(900, 2)).astype("f4"), ROWS % 2, scalars=2)


@pytest.mark.parametrize(
    ("width", "scalars", "signal", "classes", "model"),
    [
        (4, 4, 0, 2, "boosted trees"),
        (4, 0, 0, 0, "boosted trees"),
        (4, 4, 0, 6, "random forest"),
        (50, 0, 0, 3, "logistic regression"),
        (50, 0, 0, 0, "ridge regression"),
        (52, 2, 20, 2, "boosted trees and logistic regression"),
        (52, 2, 0, 6, "random forest and logistic regression"),
    ],
)
def test_only_damage_to_the_feature_that_matters_is_a_loss(width, scalars, signal, classes, model):
    x = np.random.default_rng(0).normal(size=(900, width)).astype("f4")
    labels = np.digitize(x[:, signal], np.linspace(-1.5, 1.5, classes + 1)[1:-1]) if classes else x[:, signal].copy()
    x[:, 1], x[::50, 2] = np.nan, np.inf
    probe = probe_of(x, labels, scalars=scalars)
    assert probe.summary.model == model
    assert probe.loss(x.copy()) == (0, 0)
    harmless, harmful = x.copy(), x.copy()
    harmless[:, 3], harmful[:, signal] = x[:, 3].round(1), 0
    (loss, noise), (no_loss, its_noise) = probe.loss(harmful), probe.loss(harmless)
    assert loss - noise > 30 and abs(no_loss) <= its_noise + 1 < 10


def test_trees_see_the_scalar_that_matters_among_many():
    x = np.random.default_rng(0).standard_cauchy(size=(600, 90)).astype("f4")
    assert probe_of(x, x[:, 80] > 0, scalars=90).summary.float32_score > 0.98


def test_the_noise_covers_a_change_that_loses_nothing():
    random, scores = np.random.default_rng(0), []
    for _ in range(4):
        x = random.normal(size=(900, 3)).astype("f4")
        probe = probe_of(x, x[:, 0] + random.normal(size=900) > 0, scalars=3)
        losses = [probe.loss(x + random.normal(0, 0.003, x.shape).astype("f4")) for _ in range(4)]
        scores += [loss / (noise / 2) for loss, noise in losses]
    assert 0.3 < np.sqrt(np.mean(np.square(scores))) < 1.3
