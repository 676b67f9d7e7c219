"""Tables with categorical columns, and the vocabulary that they should get."""

from collections import Counter

import numpy as np
import pyarrow as pa

COUNTRIES = ["jp", "us", "de", "fr", "NA", "日本", ""]


def clicks(rows=400, seed=0, first_id=0):
    """An id, a float, and categories: skewed strings with nulls, integers, and lists."""
    random = np.random.default_rng(seed)
    countries = random.choice(np.array([*COUNTRIES, None]), rows, p=[0.3, 0.2, 0.15, 0.1, 0.05, 0.05, 0.05, 0.1])
    tags = [[f"t{tag}" for tag in random.integers(0, 5, length)] for length in random.integers(0, 4, rows)]
    columns = {
        "id": np.arange(first_id, first_id + rows),
        "price": random.normal(size=rows),
        "country": pa.array(countries, pa.string()),
        "shop": random.zipf(1.5, rows) % 40 * 1000,
        "tags": pa.array(tags, pa.list_(pa.string())),
    }
    return pa.table(columns)


def by_frequency(values, limit=None, min_count=1):
    """What `list(vocabulary)` should be for these values, or lists of them."""
    flat = [item for value in values for item in (value if isinstance(value, list) else [value])]
    counts = Counter(value for value in flat if value is not None)
    ranked = sorted((value for value in counts if counts[value] >= min_count), key=lambda v: (-counts[v], v))
    return [None, None, *ranked[:limit]]
