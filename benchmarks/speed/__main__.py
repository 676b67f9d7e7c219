"""Prints a Markdown table of ratios and their targets."""

import argparse
import importlib

from .inputs import dataset
from .measure import featpack, run_once

PARTS = {
    "floor": "jobs",
    "pipelines": "jobs",
    "startup": "jobs",
    "one_pass": "one_pass",
    "one_pass_error": "one_pass",
    "object_store": "stores",
    "codecs": "kernels",
    "gathers": "kernels",
    "trellis": "kernels",
    "growth": "growth",
    "long_rows": "growth",
    "large_store": "growth",
    "many_shards": "scaling",
    "many_ids": "scaling",
    "cold_gathers": "cold",
    "cold_epochs": "cold",
    "disk": "outputs",
    "many_classes": "outputs",
    "small_pack": "in_memory",
    "packed_iterator": "in_memory",
    "editing": "editing",
    "tables": "tables",
    "many_categories": "categories",
    "selections": "selections",
    "normalizing": "normalize",
    "bags": "embeddings",
    "search": "embeddings",
    "ten_billion": "paper",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rows", type=int, default=4_000_000, help="of the main job; the other sizes follow")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for kind in ("vector", "scalars", "npy", "tfrecord") if "floor" in arguments.only else ("vector",):
        run_once(featpack(dataset(kind, 20_000)))  # Compiles the kernels.
    print("| What | Measured | Target | | From |\n|---|---:|---|---|---|")
    for part in arguments.only:
        module = importlib.import_module(f".{PARTS[part]}", __package__)
        for figure in getattr(module, part)(arguments.rows, arguments.repeats):
            print(figure, flush=True)


main()
