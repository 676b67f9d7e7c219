"""From daily click logs to a served model, with no preprocessing code: `python examples/recommender.py`.

It needs onnx, onnxscript and onnxruntime.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn

from featpack.pipeline import Config, run
from featpack.reader import FeatureStore, PackedDataset, RequestEncoder
from featpack.storage import load_fit

DAYS, CLICKS, USERS, ITEMS, HISTORY, WIDTH = ["2026-01-01", "2026-01-02", "2026-01-03"], 6000, 500, 300, 6, 8


def write_logs(folder: Path) -> dict:
    """Generate what a warehouse would export. Returns the last click, as a server would receive it."""
    random = np.random.default_rng(0)
    age, embedding = random.normal(35, 10, USERS), random.normal(size=(ITEMS, WIDTH)).astype(np.float32)
    genre = random.choice(["film", "game", "book"], ITEMS)
    users = {"user_id": [f"u{user}" for user in range(USERS)], "age": age}
    items = {"item_id": np.arange(ITEMS), "embedding": embedding.tolist(), "genre": genre}
    pq.write_table(pa.table(users), folder / "users.parquet")
    pq.write_table(pa.table(items), folder / "items.parquet")
    for number, day in enumerate(DAYS):
        user, item = random.integers(USERS, size=CLICKS), random.integers(ITEMS, size=CLICKS)
        views, price = random.zipf(2, CLICKS), random.lognormal(3, 1, CLICKS)
        country = random.choice(["jp", "us", "de", f"new on {day}"], CLICKS, p=[0.4, 0.4, 0.19, 0.01])
        tags = [
            random.choice(["sale", "new", "eco"], count, replace=False) for count in random.integers(3, size=CLICKS)
        ]
        history = embedding[random.integers(ITEMS, size=(CLICKS, HISTORY))]
        history[np.arange(HISTORY) >= random.integers(HISTORY + 1, size=(CLICKS, 1))] = 0
        appeal = np.log(views) - np.log(price / 20) + (country == "jp") + ["sale" in each for each in tags]
        appeal += (age[user] - 35) / 10 + embedding[item, 0] - 2 * (genre[item] == "book") + history[..., 1].sum(axis=1)
        columns = {
            "click_id": number * CLICKS + np.arange(CLICKS),
            "user_id": [f"u{each}" for each in user],
            "item_id": item,
            "views": views,
            "price": pa.array(price, mask=random.random(CLICKS) < 0.05),
            "country": country,
            "tags": [each.tolist() for each in tags],
            "history": history.tolist(),
            "clicked": appeal + random.normal(0, 0.5, CLICKS) > 0.5,
        }
        (folder / f"clicks/day={day}").mkdir(parents=True)
        pq.write_table(pa.table(columns), folder / f"clicks/day={day}/part-0.parquet")
    return pa.table(columns).drop_columns("clicked").to_pylist()[-1]


def pack(logs: Path, out: Path) -> None:
    """The first day makes the fit. Each later day is appended under it, and checked for drift."""
    run(Config(input=logs / "users.parquet", output=out / "users", id="user_id"))
    run(Config(input=logs / "items.parquet", output=out / "items", id="item_id", categorical="genre", bits=4))
    clicks = Config(
        output=out / "clicks",
        id="click_id",
        label="clicked",
        features="views,price,history",
        categorical="country,tags",
        min_count=100,
        goal="model",
        bits=4,
        append=True,
    )
    for day in DAYS:
        run(clicks.replace(input=logs / f"clicks/day={day}", run_name=day))


class Ranker(nn.Module):
    """Takes packed bytes and codes. Its decoders fill and normalize, so the exported graph does too."""

    INPUTS = ("x", "country", "tags", "user", "item", "item_genre")

    def __init__(self, clicks: PackedDataset, users: FeatureStore, items: FeatureStore) -> None:
        super().__init__()
        self.click, self.user, self.item = clicks.dequantizer(), users.dequantizer(), items.dequantizer()
        self.country = nn.Embedding(len(clicks.vocabulary("country")), 4)
        self.tags = nn.Embedding(len(clicks.vocabulary("tags")), 4, padding_idx=0)
        self.genre = nn.Embedding(len(items.vocabulary("genre")), 4)
        self.head = nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, x, country, tags, user, item, item_genre) -> torch.Tensor:
        click = self.click.unflatten(self.click(x))
        numbers = torch.stack([click["views"], click["price"], click["missing(price)"]], dim=1)
        pooled = [click["history"].sum(dim=1), self.tags(tags).sum(dim=1)]  # Padding adds nothing to either sum.
        joined = [self.user(user), self.item(item), self.genre(item_genre)]
        return self.head(torch.cat([numbers, self.country(country), *pooled, *joined], dim=1)).squeeze(1)

    def score(self, batch: dict) -> torch.Tensor:
        return self(*(batch[name] for name in self.INPUTS))


def main(folder: Path) -> None:
    request, out = write_logs(folder), folder / "packed"
    pack(folder, out)

    users, items = FeatureStore(out / "users", normalize="standard"), FeatureStore(out / "items", normalize="standard")
    lookups = {"user": (users, "user_id"), "item": (items, "item_id", {"columns": "genre"})}
    options = {
        "columns": ["clicked", "country", "tags"],
        "normalize": {"*": "quantile", "history": "standard"},
        "fill": "mean",
        "missing_marks": ["price"],
        "lookups": lookups,
        "packed": True,
    }
    clicks = PackedDataset(out / "clicks", batch_size=256, **options)
    train, held_out = clicks.split(0.8, 0.2, by="user_id")

    torch.manual_seed(0)
    model = Ranker(clicks, users, items)
    model.score(example := next(iter(train)))  # Gives the lazy layer its width.
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(3):
        train.set_epoch(epoch)
        for batch in train:
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(model.score(batch), batch["clicked"].float()).backward()
            optimizer.step()
    model.eval().requires_grad_(False)
    right = sum(int(((model.score(batch) > 0) == batch["clicked"]).sum()) for batch in held_out)
    print(f"held-out accuracy: {right / held_out.num_rows:.3f}")

    rows = torch.export.Dim("rows")
    shapes = {name: {0: rows} for name in Ranker.INPUTS} | {"tags": {0: rows, 1: torch.export.Dim("tags")}}
    inputs = tuple(example[name] for name in Ranker.INPUTS)
    torch.onnx.export(model, inputs, out / "ranker.onnx", dynamic_shapes=shapes, dynamo=True, verbose=False)

    # The server has the ONNX file, the clicks' fit, and the user and item tables.
    encoder = RequestEncoder(load_fit(out / "clicks", expect_fit_id=clicks.fit_id), lookups)
    session, batch = onnxruntime.InferenceSession(out / "ranker.onnx"), encoder(request)
    (served,) = session.run(None, {name: batch[name].numpy() for name in Ranker.INPUTS})

    (stored,) = PackedDataset(out / "clicks", where=pc.field("click_id") == request["click_id"], **options)
    print(f"at training time: {model.score(stored).sigmoid().item():.6f}")
    print(f"served: {torch.from_numpy(served).sigmoid().item():.6f}")
    np.testing.assert_allclose(served, model.score(stored), atol=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
