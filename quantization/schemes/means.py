"""`means`: a codebook of class means for each feature, of one width or of the widths that suit a budget."""

from ..budget.budgeted_scheme import BudgetedScheme
from ..budget.row_split import RowSplit, RowSplitter, split_for_options
from ..levels.feature_costs import FeatureCosts
from ..scheme import Coding, FitRequest


class Means(BudgetedScheme):
    """One-dimensional k-means per feature."""

    name = "means"
    accepts = BudgetedScheme.accepts | {"goal"}

    def fit(self, request: FitRequest) -> Coding:
        costs = FeatureCosts(request)
        if request.options.bytes_per_row or request.options.target_error or request.options.goal == "model":
            splitter = RowSplitter(request, costs)
            return split_for_options(request, costs, splitter.min_bytes, splitter.split).coding(request)
        return RowSplit(costs, request.features, costs.widths[request.features], {}).coding(request)


SCHEMES = [Means()]
