"""Outputs and pages for the tests of `featpack plan` and `featpack report`."""

import html
import json
import re

import numpy as np
import pyarrow as pa

from featpack.pipeline import Config, run
from featpack.pipeline.cli import run_command
from support.data import vectors, write_shards


def shop(rows=2000, seed=0, price_factor=1):
    """Skewed, missing, binary and correlated features, with three classes that `score` tells apart."""
    random = np.random.default_rng(seed)
    label = random.integers(0, 3, rows)
    hidden = random.normal(size=(rows, 3)) @ np.random.default_rng(9).normal(size=(3, 8))
    return {
        "id": np.arange(rows) + seed * rows,
        "label": np.array(["cat", "dog", "eel"])[label],
        "price": (price_factor * random.lognormal(3, 0.7, rows)).astype("f4"),
        "age": np.where(np.arange(rows) % 10, random.uniform(18, 90, rows), np.nan).astype("f4"),
        "flag": (np.arange(rows) % 4 == 0).astype("f4"),
        "score": (label + random.normal(size=rows)).astype("f4"),
        "emb": vectors((hidden + 0.3 * random.normal(size=(rows, 8))).astype("f4")),
    }


def words(rows=300):
    """A sparse feature `words` with three entries in each row."""
    indices = np.tile([1, 5, 40], (rows, 1))
    values = np.random.default_rng(0).random((rows, 3), "f4")
    return {"words_indices": vectors(indices), "words_values": vectors(values)}


def graph(folder):
    """The `tables` of a graph whose edges have no features."""
    edges = pa.table({"src": np.arange(50), "dst": np.arange(50) + 1})
    return {
        "nodes": {"input": str(write_shards(folder / "nodes", shop(300))), "id": "id", "label": "label"},
        "links": {"input": str(write_shards(folder / "links", edges)), "src": "src", "dst": "dst"},
    }


def packed(folder, table, job=run, **options):
    """Pack a table into `folder/out`, and return that."""
    job(Config(input=write_shards(folder / "in", table), output=folder / "out", workers=1, **options))
    return folder / "out"


def report(output):
    """The path of the output's page."""
    assert run_command(["report", str(output)]) == 0
    return output / "report.html"


def charts(page):
    """Each table's data, as the page's script gets it."""
    return [
        json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page.read_text())
    ]


def prose(page):
    """The page's text outside scripts, with single spaces."""
    body = re.sub(r"<script.*?</script>", "", page.read_text().split("<body>")[1].split("</main>")[0], flags=re.S)
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", body)).split())


def by_name(page):
    """The first table's rows of features, by name."""
    return {row["name"]: row for row in charts(page)[0]["features"]}


def clustered(rows, width=16, seed=0):
    """Vectors around 60 centres, which a rotation with centroids fits closely."""
    random = np.random.default_rng(seed)
    centres = np.random.default_rng(99).normal(size=(60, width))
    return (centres[random.integers(0, 60, rows)] + 0.2 * random.normal(size=(rows, width))).astype("f4")
