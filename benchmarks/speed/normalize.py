"""What `normalize` and `features` cost a gather."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from featpack.pipeline import Config, run
from featpack.reader import FeatureStore

from .inputs import FOLDER, dataset
from .kernels import BATCH, SHARDS
from .measure import Figure, race

# A scheme, its bits, and the methods that fold into its tables or affine maps.
_SETTINGS = [
    *((scheme, bits, ("standard", "quantile")) for scheme in ("clip", "means") for bits in (2, 4, 8)),
    ("float4e2m1", 4, ("standard", "quantile")),
    ("pca", 4, ("standard",)),
    ("q4_0", 4, ()),
]


def normalizing(rows: int, repeats: int) -> Iterator[Figure]:
    """Every call takes other rows, so that none is still in the processor's cache."""
    torch.set_num_threads(1)
    rows, rounds = rows // 2, 100 * repeats
    picks = [torch.randint(rows, (BATCH,), generator=torch.Generator().manual_seed(seed)) for seed in range(401)]
    batches = itertools.cycle(picks)

    def gathering(scheme: str, bits: int, **options: Any) -> Callable[[], torch.Tensor]:
        output = FOLDER / f"scalars-{rows}-{scheme}-{bits}-packed"
        if not (output / "manifest.json").exists():
            source = dataset("scalars", rows)
            run(Config(input=source, output=output, id="id", scheme=scheme, bits=bits, num_shards=SHARDS))
        store = FeatureStore(output, **options)
        store.packed(slice(None))  # Maps every page.
        return lambda: store[next(batches)]

    def compared(what: str, target: str, ours: Callable[[], Any], plain: Callable[[], Any]) -> Figure:
        seconds = race({"ours": ours, "plain": plain}, rounds)
        detail = f"{seconds['ours'] * 1e6:.0f} µs, against {seconds['plain'] * 1e6:.0f} µs"
        return Figure(f"Time of `store[rows]` {what}", seconds["ours"] / seconds["plain"], target, detail)

    for (scheme, bits, folded), method in itertools.product(_SETTINGS, ("standard", "quantile")):
        what = f"with `{method}` over that without, `{scheme}` at {bits} bits"
        target = "<= 1.05" if method in folded else ""
        yield compared(what, target, gathering(scheme, bits, normalize=method), gathering(scheme, bits))
    selections = {"8 scattered": range(3, 128, 16), "64 adjacent": range(32, 96), "1 and 64": [120, *range(1, 65)]}
    for scheme, (name, chosen) in itertools.product(("clip", "means", "pca"), selections.items()):
        some = gathering(scheme, 4, features=[f"f{j}" for j in chosen])
        yield compared(f"of {name} features over that of all 128, `{scheme}` at 4 bits", "", some, gathering(scheme, 4))
