"""`auto`: codebooks or a rotation for each vector column and for the scalar columns, whichever loses less.

Codebooks can do all that `clip` does, and `trellis` tries `pca`'s design among its own, so those two are the rivals.
"""

from ..budgeted import Budgeted, rotations_of
from ..groups import rotation_collectors
from ..layout import Layout
from ..options import FitOptions
from ..planner import Plan, Planner, sized_plan
from ..rotation import Rotation
from ..scheme import Coding, FitRequest
from ..summary import Collector
from ..tabled import Features

# Codebooks keep zeros and flags exact and are quick, so a rotation must lower its own features' error to this share.
_WORTHWHILE = 0.98


class Auto(Budgeted):
    name = "auto"
    accepts = Budgeted.accepts | {"effort"}

    def collectors(self, layout: Layout, options: FitOptions) -> dict[str, Collector]:
        return rotation_collectors(layout)

    def fit(self, request: FitRequest) -> Coding:
        features = Features(request)
        logged = _protect_counts(request, features)
        rotations = rotations_of(request, features)
        least = Planner(request, features).least
        plan = sized_plan(request, features, least, lambda size: _best_plan(request, features, rotations, size))
        coding = plan.coding(request)
        coding.params = {"log_scale": [request.layout.feature_names[feature] for feature in logged]}
        return coding


def _protect_counts(request: FitRequest, features: Features) -> list[int]:
    """Put counts on a log scale if they would collapse at the widths that `means` gives them. Returns those."""
    counts = {j for j in request.features.tolist() if not features.settings[j].log_scale and features.holds_counts(j)}
    if not counts:
        return []
    planner = Planner(request, features)
    plan = sized_plan(request, features, planner.least, planner.plan, or_widest=True)
    widths = zip(plan.columns.tolist(), plan.widths.tolist(), strict=True)
    collapsing = [feature for feature, bits in widths if feature in counts and features.collapses(feature, bits)]
    for feature in collapsing:
        features.use_log_scale(feature)
    return collapsing


def _best_plan(request: FitRequest, features: Features, rotations: list[Rotation], size: int) -> Plan:
    """Starts from the better of rotating nothing and everything, then tries the other choice for each group."""

    def plan(chosen: list[Rotation]) -> list[Plan]:
        planner = Planner(request, features, chosen, trellis=True)
        return [planner.plan(size)] if planner.least <= size else []

    def cost(plan: Plan) -> float:
        rotated = sum(rotation.weighted(trial) for rotation, (trial, _) in plan.rotated.items())
        return plan.error + rotated * (1 / _WORTHWHILE - 1)

    best = min(plan([]) + plan(rotations), key=cost)
    for changed in rotations if len(rotations) > 1 else []:
        best = min([best, *plan([r for r in rotations if (r in best.rotated) != (r is changed)])], key=cost)
    return best


SCHEMES = [Auto()]
