import pytest

from featpack.pipeline.forecast.forecaster import Forecast
from featpack.pipeline.forecast.probe.scoring import ProbeSummary
from featpack.pipeline.forecast.recommendation import recommend


def line(bits, error, loss=None, noise=None, scheme="means", **more):
    setting = {"scheme": "auto", "goal": "model"} if scheme == "goal" else {"scheme": scheme}
    return Forecast(
        setting | {"bits": bits}, bits, bits, held_out_error=error, probe_loss=loss, probe_noise=noise, **more
    )


def choice(lines, score=0.9, **request):
    probe = ProbeSummary("trees", "AUC", 2, score, 0.5, 1000, 1000) if lines[0].probe_loss is not None else None
    return lines.index(recommend(lines, request, probe)[0])


SAFE = line(8, 1e-4, 0.0, 0.1)


@pytest.mark.parametrize(
    ("small", "is_chosen"),
    [
        (line(4, 0.003, 2.0, 0.3), False),  # A low error does not excuse a clear loss.
        (line(4, 0.3, 0.2, 0.2, "goal"), True),  # A high error does not outweigh a low loss.
        (line(4, 0.3, -0.3, 1.5), False),  # Low by luck, perhaps.
        (line(4, 0.003, 0.9, 1.5), True),  # High by luck, perhaps.
        (line(4, 0.3, 0.4, 0.4, "goal", scaled_error=0.005), True),
        (line(4, 0.3, 0.1, 0.1, recall={"a": 0.99, "b": 0.8}), False),
        (line(4, 0.3, 0.1, 0.1, recall={"a": 0.97}), True),
        (line(4, 0.003, 0.1, 0.1, sparse_error=0.2), False),
    ],
)
def test_the_smallest_setting_that_is_good_enough(small, is_chosen):
    assert choice([small, SAFE]) == (0 if is_chosen else 1)


def test_a_weak_model_has_less_to_lose():
    lines = [line(4, 0.3, 0.3, 0.1), SAFE]
    assert (choice(lines, score=0.9), choice(lines, score=0.56)) == (0, 1)


def test_within_a_size_only_a_clear_lead_counts():
    trellis, means = line(4, 0.003, 1.1, 0.3, "trellis"), line(4, 0.008, 1.0, 0.3)
    assert choice([trellis, means], bits=4) == 0
    assert choice([trellis, line(4, 0.008, 0.5, 0.3)], bits=4) == 1
    assert choice([trellis, means, line(4, 0.2, 1.2, 0.3, "goal")], bits=4) == 2
    assert choice([trellis, means, line(4, 0.2, 2.0, 0.3, "goal")], bits=4) == 0


def test_the_least_loss_if_none_is_good_enough():
    assert choice([line(4, 0.003, 5.0, 0.3), line(8, 0.1, 1.0, 0.3), line(9, 1e-4, 3.0, 0.3)]) == 1


def test_without_a_probe_the_goal_must_be_asked_for():
    lines = [line(bits, 0.2, scheme="goal", scaled_error=error) for bits, error in ((2, 0.1), (4, 0.008))]
    lines += [line(6, 0.001), line(8, 0.05, scheme="goal", scaled_error=1e-4)]
    assert (choice(lines), choice(lines, goal="model")) == (2, 1)
