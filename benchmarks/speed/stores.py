"""A job whose input and output are in an S3 emulator on loopback, with and without a delay on each request."""

import logging
import os
import statistics
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import boto3
import pyarrow as pa
import pyarrow.parquet as pq
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from .inputs import floats
from .measure import Figure, run_once

ROWS, COLUMNS, DELAY_SECONDS = 32_000, 1000, 0.03
INPUT = "/bench/input/wide.parquet"


class Store:
    """moto with a delay. It serves the input's byte ranges itself, since moto copies the whole object for each."""

    def __init__(self, content: bytes) -> None:
        self.content, self.delay, self.requests = content, 0.0, list[str]()
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        self.requests.append(environ["PATH_INFO"])
        time.sleep(self.delay)
        if environ["PATH_INFO"] != INPUT or "HTTP_RANGE" not in environ:
            return self._moto(environ, start_response)
        first, last = map(int, environ["HTTP_RANGE"].removeprefix("bytes=").split("-"))
        body = self.content[first : last + 1]
        start_response("206 Partial Content", [("Content-Length", str(len(body))), ("ETag", environ["HTTP_IF_MATCH"])])
        return [body]


def object_store(rows: int, repeats: int) -> Iterator[Figure]:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({f"f{j}": column for j, column in enumerate(floats(COLUMNS, ROWS))}), sink)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, store := Store(sink.getvalue().to_pybytes()), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    keys = {"aws_access_key_id": "bench", "aws_secret_access_key": "bench"}
    client = boto3.client("s3", endpoint_url=address, region_name="us-east-1", **keys)
    client.create_bucket(Bucket="bench")
    client.put_object(Bucket="bench", Key=INPUT.removeprefix("/bench/"), Body=store.content)
    env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    env |= {name.upper(): value for name, value in keys.items()}
    env |= {"AWS_ENDPOINT_URL": address, "AWS_DEFAULT_REGION": "us-east-1", "no_proxy": "127.0.0.1"}
    command = [str(Path(sys.executable).with_name("featpack")), "run", "--input", "s3://bench/input", "--bits", "4"]
    seconds: dict[float, list[float]] = {0.0: [], DELAY_SECONDS: []}
    for job, delay in enumerate(list(seconds) * repeats):
        store.delay, store.requests = delay, []
        seconds[delay].append(run_once([*command, "--workers", "2", "--output", f"s3://bench/out-{job}"], env).seconds)
    server.shutdown()
    direct, delayed = map(statistics.median, seconds.values())
    yield Figure(
        "Time of a job in S3 with 30 ms added to each request, over that without",
        delayed / direct,
        "<= 1.5",
        f"{delayed:.1f} s against {direct:.1f} s, for {len(store.content) / 1e6:.0f} MB in {COLUMNS:,} columns; "
        f"{len(store.requests)} requests, {store.requests.count(INPUT)} of them for the input",
    )
