"""`means`: a codebook of class means for each feature, of one width or of the widths that suit a budget."""

from ..budgeted import Budgeted
from ..planner import Plan, Planner, sized_plan
from ..scheme import Coding, FitRequest
from ..tabled import Features


class Means(Budgeted):
    name = "means"

    def fit(self, request: FitRequest) -> Coding:
        features = Features(request)
        if request.options.bytes_per_row or request.options.target_error:
            planner = Planner(request, features)
            return sized_plan(request, features, planner.least, planner.plan).coding(request)
        return Plan(features, request.features, features.widths[request.features], {}).coding(request)


SCHEMES = [Means()]
