"""Finding the features of which `--goal model` would keep much more than a fitted codec does."""

import numpy as np

from ..base.layout import Layout
from ..base.options import FitOptions
from ..codec import Codec
from ..levels.model_goal import ranked_features
from ..levels.rankscale import RankScale, rank_codebook
from ..statistics.features import FeatureStats
from .scaled import rounding_rules, scaled_error

_MAX_FEATURES_TRIED = 256
# A feature gains much if its error on the rank scale is at least this, and would fall by this factor.
_NOTABLE_ERROR, _FACTOR = 0.02, 3


def features_helped_by_goal(codec: Codec, layout: Layout, options: FitOptions, stats: FeatureStats) -> list[int]:
    """Those features, at their present widths, the most helped first. In a wide table, only some are tried."""
    scalars = np.flatnonzero(ranked_features(layout, options.model_copy(update={"goal": "model"}), stats))
    rules, gains = rounding_rules(codec) if len(scalars) else {}, {}
    for feature in scalars[:: -(-len(scalars) // _MAX_FEATURES_TRIED) or 1].tolist():
        values = stats.distribution(feature)
        scale = RankScale.fit(values)
        if feature in rules and (error := scaled_error(values, rules[feature], scale)) > _NOTABLE_ERROR:
            codebook, _ = rank_codebook(values, scale, len(rules[feature][0]))
            if error > _FACTOR * (new_error := scaled_error(values, (codebook.levels, codebook.edges), scale)):
                gains[feature] = error - new_error
    return sorted(gains, key=lambda feature: -gains[feature])
