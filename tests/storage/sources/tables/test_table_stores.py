"""Tables on the S3 server, and an Iceberg REST catalog that hands out credentials. That catalog is a stand-in."""

import json
import os
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from featpack.storage import RowStore
from featpack.storage.filesystems import buckets, files
from support.inputs import read
from support.jobs import command
from support.stores import _Relay, make_bucket, pointing_at, proxy_to, s3_server
from support.tables import FORMATS, Iceberg, by_id, day

pytestmark = pytest.mark.runners
KEY, SECRET = "AKIAHUNTERTWO", "hunter-two-secret"


class Gateway(_Relay):
    """Answers 403 unless `server.allows(request)`. Otherwise the server lets anyone read."""

    def _forward(self, body):
        if not self.server.allows(self):
            return 403, [("Content-Length", "0")], b""
        if "Authorization" not in self.headers:
            self.headers["Authorization"] = "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/s3/aws4_request"
        return super()._forward(body)


@pytest.fixture(scope="module")
def server():
    with s3_server() as port, proxy_to(port) as proxy:
        proxy.RequestHandlerClass = Gateway
        yield proxy


@pytest.fixture
def bucket(server, monkeypatch):
    server.allows = lambda request: True
    with pointing_at(server.server_port), monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        yield make_bucket("s3", f"bucket-{secrets.token_hex(4)}")


@pytest.fixture(params=FORMATS)
def table(request, server, bucket, tmp_path):
    options = {"catalog_folder": tmp_path} if request.param is Iceberg else {}
    with pointing_at(server.upstream):  # The gateway takes no chunked uploads.
        return request.param(
            f"{bucket}/lake/t", day(1), ["country"] if request.param is not Iceberg else None, **options
        )


def assert_no_secrets(output, *texts):
    for file in files.filesystem(str(output)).walk(str(output)):
        assert not any(text.encode() in files.read_bytes(file.path) for text in texts), file.path


def test_run_append_and_verify(table, bucket, capsys):
    output = f"{bucket}/out"
    words = ["run", "--input", table.path, "--output", output, "--id", "id", "--append", "--where", "price > -1.0"]
    table.delete("id = 105")
    assert command(capsys, *words).status == 0
    table.append(day(2))
    table.compact()
    assert command(capsys, *words, "--direct_running_mode=multi_processing", "--workers=1").status == 0
    ids = RowStore(output).take(["id"], slice(None))["id"].to_pylist()
    assert sorted(ids) == sorted(table.rows("price > -1.0")["id"].to_pylist())
    assert command(capsys, "verify", output, "--source").status == 0
    assert_no_secrets(output, KEY, SECRET)


def test_a_missing_right(table, server, tmp_path, capsys):
    for denied in (lambda request: True, lambda request: request.command == "GET" and "list-type" not in request.path):
        server.allows = lambda request, denied=denied: not denied(request)
        outcome = command(capsys, "run", "--input", table.path, "--output", tmp_path / "out")
        assert outcome.status == 1 and "Check the credentials" in outcome.err, outcome.err
        assert SECRET not in outcome.err and not (tmp_path / "out").exists()


def test_public_and_requester_pays_buckets(table, server, bucket):
    expected = by_id(table.rows())
    server.allows = lambda request: "Authorization" not in request.headers
    with buckets.using(buckets.Access.parse([bucket], [], None)):
        assert by_id(read(table.path).table) == expected
    server.allows = lambda request: request.headers.get("x-amz-request-payer") == "requester"
    with buckets.using(buckets.Access.parse([], [bucket], None)):
        assert by_id(read(table.path).table) == expected


def test_an_aws_profile_serves_the_libraries_too(table, server, tmp_path, monkeypatch):
    expected, endpoint = by_id(table.rows()), os.environ["AWS_ENDPOINT_URL"]
    lines = ["[profile lake]", f"endpoint_url = {endpoint}", "aws_access_key_id = PROFILE", "aws_secret_access_key = s"]
    (tmp_path / "config").write_text("\n".join(lines))
    server.allows = lambda request: "PROFILE" in request.headers.get("Authorization", "")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        patch.setenv("AWS_PROFILE", "lake")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.delenv(name)
        files.object_store.cache_clear()
        assert by_id(read(table.path).table) == expected


class RestCatalog(BaseHTTPRequestHandler):
    def do_GET(self):
        status, answer = 200, {"defaults": {}, "overrides": {}}
        if (token := self.headers.get("Authorization")) != "Bearer good-token":
            status, answer = 403, {"error": {"message": f"{token} may not", "type": "ForbiddenException", "code": 403}}
        elif "/tables/" in self.path:
            answer = self.server.table
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def test_a_catalog_that_hands_out_credentials(server, bucket, tmp_path, monkeypatch, capsys):
    with pointing_at(server.upstream):
        table = Iceberg(f"{bucket}/t", day(1), catalog_folder=tmp_path).table
    vended = {"s3.access-key-id": "VENDED-KEY", "s3.secret-access-key": "vended-secret", "s3.region": "us-east-1"}
    server.allows = lambda request: "VENDED-KEY" in request.headers.get("Authorization", "")
    words = ["run", "--input", "iceberg://rest/ml.features", "--output", tmp_path / "out", "--json"]
    with ThreadingHTTPServer(("127.0.0.1", 0), RestCatalog) as catalog:
        catalog.table = {
            "metadata-location": table.metadata_location,
            "metadata": json.loads(table.metadata.model_dump_json()),
            "config": vended | {"s3.endpoint": os.environ["AWS_ENDPOINT_URL"]},
        }
        threading.Thread(target=catalog.serve_forever, args=(0.02,), daemon=True).start()
        try:
            monkeypatch.setenv("PYICEBERG_CATALOG__REST__URI", f"http://127.0.0.1:{catalog.server_port}")
            monkeypatch.setenv("PYICEBERG_CATALOG__REST__TOKEN", "stale-token")
            refused = command(capsys, *words)
            assert refused.status == 1 and "Check the credentials" in refused.err
            assert "stale-token" not in refused.err + refused.out and not (tmp_path / "out").exists()
            monkeypatch.setenv("PYICEBERG_CATALOG__REST__TOKEN", "good-token")
            assert command(capsys, *words, "--direct_running_mode=multi_processing", "--workers=1").json["rows"] == 60
        finally:
            catalog.shutdown()
    assert_no_secrets(tmp_path / "out", "VENDED-KEY", "vended-secret", "good-token")
