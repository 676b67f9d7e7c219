"""Random `ModelInputs` over codecs of every form, and what they should give, computed the slow way in float64."""

import numpy as np

from featpack.quantization.forms import Raw
from featpack.quantization.forms.block import Block
from featpack.quantization.inputs import ModelInputs
from featpack.quantization.inputs.normalization import Normalization
from featpack.quantization.statistics.marginals import KNOTS
from support.codecs import affine, codec_of, mask, random_rows, rotated_codec, scalar_codec, table


def long_codec(seed=0):
    """Segments in feature order that are long enough to be split into runs."""
    random = np.random.default_rng(seed)
    parts = np.split(np.arange(480), [101, 200, 290, 380, 470, 474])
    return codec_of(
        affine(random, parts[0], 4),
        affine(random, parts[1], 2, "low", signed=True),
        affine(random, parts[2], 8),
        table(random, parts[3], [1] * 90),
        table(random, parts[4], [4] * 90, "low"),
        table(random, parts[5], [0] * 4),
        Raw(parts[6]),
        mask(random, np.arange(50, 250), 30),
    )


def block_codec(seed=0):
    parts = np.split(np.arange(250), [100, 140, 180])
    blocks = map(Block, parts, ["q4_0", "q8_0", "q8_1", "q2_0_t"])
    return codec_of(*blocks, mask(np.random.default_rng(seed), np.arange(90, 120), 3))


CODECS = {"scalar": scalar_codec, "long": long_codec, "rotated": rotated_codec, "block": block_codec}


def finite_rows(codec, count, seed=0):
    """Random packed rows. Their raw values and block scales are moderate, and every fifth raw value is missing."""
    packed, random = random_rows(codec, count, seed), np.random.default_rng(seed)
    for segment, span in zip(codec.segments, codec.spans, strict=True):
        if segment.form in ("raw", "block"):
            x = random.standard_normal((count, len(segment.columns))).astype(np.float32)
            if segment.form == "raw":
                x.reshape(-1)[::5] = np.nan
            packed[:, span] = segment.reference_encode(x)
    return packed


def _random_runs(random, width):
    """A bool mask of a few long runs, or of many short ones."""
    return np.cumsum(random.random(width) < random.choice([0.02, 0.1, 0.5])) % 2 == random.integers(2)


def random_inputs(codec, seed, methods=("standard", "quantile"), marks=True):
    random = np.random.default_rng(seed)
    features = np.flatnonzero(_random_runs(random, codec.width) | (seed % 4 == 0) | (np.arange(codec.width) == 7))
    features = random.permutation(features) if seed % 3 == 1 else np.roll(features, seed % 3)
    count = len(features)
    is_ranked = _random_runs(random, count) & ("quantile" in methods)
    is_scaled = ~is_ranked & (random.random(count) < 0.8) & ("standard" in methods)
    knots, scores = np.sort(2 * random.standard_normal((2, is_ranked.sum(), KNOTS)))
    knots[::2, 20:], scores[::2, 20:] = knots[::2, 19:20], scores[::2, 19:20]
    shift, scale = random.standard_normal(count) * is_scaled, random.uniform(0.5, 3, count) ** is_scaled
    normalization = Normalization(shift, scale, np.flatnonzero(is_ranked), knots, scores)
    fill = random.standard_normal(count) if seed % 2 else None
    marked = random.integers(0, count, 5 * (marks and seed % 5 < 2))
    return ModelInputs(codec, features, normalization, fill, marked, ())


def expected_inputs(inputs, packed):
    x = inputs.codec.reference_decode(packed)[:, inputs.features].astype(np.float64)
    missing, normalization = np.isnan(x), inputs.normalization
    if inputs.fill is not None:
        x = np.where(missing, inputs.fill, x)
    x = (x - normalization.shift) / normalization.scale
    for feature, knots, scores in zip(normalization.ranked, normalization.knots, normalization.scores, strict=True):
        x[:, feature] = np.interp(x[:, feature], knots, scores)
    return np.c_[x, missing[:, inputs.marked]]
