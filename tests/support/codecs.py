"""Codecs with random parameters, in layouts that no one scheme makes. Any bytes are a valid row of them."""

import numpy as np

from featpack.quantization import Codec
from featpack.quantization.forms import Affine, Mask, Raw, Table
from featpack.quantization.forms.rotated import Rotated
from featpack.quantization.forms.thresholds import Thresholds


def _any_thresholds(bits):
    return Thresholds.nearest([np.arange(2**width, dtype=np.float32) for width in bits])


def affine(random, columns, bits, order="high", signed=False):
    count = len(columns)
    zero, (step, offset) = random.integers(0, 2**bits, count), random.standard_normal((2, count))
    return Affine(columns, bits, zero, step, offset, order, signed, _any_thresholds([bits] * count))


def table(random, columns, bits, order="high"):
    """Every third column's last level marks a missing value."""
    levels = [random.standard_normal(2**width) for width in bits]
    for column in levels[1::3]:
        column[-1] = np.nan
    return Table(columns, np.array(bits), np.concatenate(levels), _any_thresholds(bits), order)


def rotated(random, columns, bits, centroids=1, gains=1, window=0):
    width, axes, size = len(columns), len(bits), 2 ** max(window, 8)
    return Rotated(
        columns,
        low=random.uniform(-4, -2, width),
        high=random.uniform(2, 4, width),
        offset=random.standard_normal(width),
        scale=random.uniform(0.5, 2, width),
        centroids=random.standard_normal((centroids, width)),
        gains=np.linspace(0.5, 1, gains),
        basis=np.linalg.qr(random.standard_normal((width, width)))[0][:axes],
        bits=np.array(bits, np.int64),
        spread=random.uniform(0.5, 1, axes),
        window=window,
        starts=random.integers(0, 9, axes),
        values=random.standard_normal(size + 8),
        held_out_error=np.zeros(width),
    )


def mask(random, columns, slots):
    return Mask(columns, random.permutation(len(columns)) % slots, np.zeros(len(columns)))


def codec_of(*segments):
    width = sum(len(segment.columns) for segment in segments if not isinstance(segment, Mask))
    return Codec("test", width, list(segments), np.zeros((2, width)))


def scalar_codec(seed=0):
    """140 shuffled features of every form but the rotated and the block. Raw values start at an odd byte."""
    random = np.random.default_rng(seed)
    parts = np.split(random.permutation(140), [3, 8, 19, 26, 31, 36, 42])
    return codec_of(
        affine(random, parts[0], 8),
        Raw(parts[1]),
        affine(random, parts[2], 1),
        affine(random, parts[3], 2, "low"),
        affine(random, parts[4], 4, "low", signed=True),
        affine(random, parts[5], 8, signed=True),
        table(random, parts[6], [4] * 6, "low"),
        table(random, parts[7], random.integers(0, 9, 98).tolist()),
        mask(random, random.permutation(140)[:40], 11),
    )


def rotated_codec(seed=0):
    """Shuffled features in a trellis code, a plain rotation and centroids alone, beside other forms."""
    random = np.random.default_rng(seed)
    parts = np.split(random.permutation(30), [3, 15, 22, 26, 28])
    return codec_of(
        table(random, parts[0], [3, 2, 5]),
        rotated(random, parts[1], [3, 8, 1, 5, 7, 2, 6, 4], centroids=300, gains=8, window=14),
        rotated(random, parts[2], [7, 6, 5, 3]),
        rotated(random, parts[3], [], centroids=5),
        affine(random, parts[4], 4),
        Raw(parts[5]),
        mask(random, random.permutation(30)[:12], 9),
    )


def random_rows(codec, count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, codec.bytes_per_row), np.uint8)
