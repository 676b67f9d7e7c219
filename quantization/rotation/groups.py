"""The sets of features that may be rotated together, and what pass 1 gathers for them."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..base.layout import Layout
from ..errors import ConfigError
from ..statistics.covariance import MAX_DIMENSIONS, CovarianceCollector
from ..statistics.sample import RowSample, SampleCollector
from ..statistics.summary import Collector, Summary
from ..statistics.table import Statistics

SAMPLE = "sample"
_Part = TypeVar("_Part", bound=Summary)


@dataclass(eq=False)
class Group:
    """A vector column, or all scalar columns together. `part` names their covariance among the statistics."""

    name: str
    part: str
    features: np.ndarray
    is_vector: bool

    @property
    def too_wide(self) -> bool:
        """Whether the group has too many features for a covariance matrix, and so for a rotation."""
        return len(self.features) > MAX_DIMENSIONS


def groups_of(layout: Layout) -> list[Group]:
    """A group for each vector column, then one for all scalar columns if there are any."""
    groups, scalars = [], []
    for column in layout.columns:
        span = layout.spans[column.name]
        if column.vector:
            name, part = f"the column {column.name!r}", f"covariance_{span.start:05d}"
            groups.append(Group(name, part, np.arange(span.start, span.stop), is_vector=True))
        else:
            scalars.append(span.start)
    if scalars:
        groups.append(Group("the set of scalar columns", "covariance_scalars", np.array(scalars), is_vector=False))
    return groups


def rotation_collectors(layout: Layout) -> dict[str, Collector]:
    """The row sample and covariances. They do not depend on the scheme or options, so one pass serves them all."""
    covariances = {g.part: CovarianceCollector(g.features) for g in groups_of(layout) if not g.too_wide}
    return {SAMPLE: SampleCollector(layout.width), **covariances}


def sampled_rows(statistics: Statistics) -> int:
    """The number of input rows in the statistics' row sample, or 0 if they have none."""
    sample = statistics.parts.get(SAMPLE)
    return len(sample.rows) if isinstance(sample, RowSample) else 0


def require_part(statistics: Statistics, name: str, kind: type[_Part], scheme: str) -> _Part:
    """Return `statistics.parts[name]`, or raise a `ConfigError` saying that `scheme` needs it."""
    part = statistics.parts.get(name)
    if not isinstance(part, kind):
        raise ConfigError(
            f"these statistics have no {kind.kind}, which the {scheme} scheme needs. "
            "Gather them again with --scheme auto, whose statistics serve every scheme."
        )
    return part
