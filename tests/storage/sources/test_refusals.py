"""A refusal names the real cause."""

import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pyarrow.parquet.encryption as encryption
import pytest

from featpack.quantization import ConfigError
from featpack.storage.sources import InputOptions, open_source
from support.inputs import put, read, refusal

TABLE = pa.table({"abcd": [0.5]})


class PlainKeys(encryption.KmsClient):
    def wrap_key(self, key, master):
        return key.hex()


@pytest.mark.parametrize("plain_footer", [True, False])
def test_encrypted_parquet(tmp_path, plain_footer):
    keys = encryption.EncryptionConfiguration("f", column_keys={"c": ["abcd"]}, plaintext_footer=plain_footer)
    factory = encryption.CryptoFactory(lambda _: PlainKeys())
    properties = factory.file_encryption_properties(encryption.KmsConnectionConfig(), keys)
    pq.write_table(TABLE, tmp_path / "part-0", encryption_properties=properties)
    assert "part-0: it is encrypted" in refusal(tmp_path)


def test_a_header_is_not_taken_for_encrypted_parquet(tmp_path):
    assert read(put(tmp_path / "a.csv", "PARENT\n0.5\n")).columns == {"PARENT": [0.5]}


def test_names_that_are_not_utf_8(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "a.parquet", store_schema=False)
    put(path, path.read_bytes().replace(b"abcd", b"ab\xe9d"))
    assert "a.parquet: the name of a column, b'ab\\xe9d', is not UTF-8" in refusal(tmp_path)
    path.rename(tmp_path / os.fsdecode(b"caf\xe9.parquet"))
    assert "caf\\xe9.parquet is not UTF-8. Rename it" in refusal(tmp_path)


@pytest.mark.parametrize("given", ["", "*.csv", "b.csv"])
def test_a_dangling_link(tmp_path, given):
    put(tmp_path / "a.csv", "a\n0.5\n")
    (tmp_path / "b.csv").symlink_to("gone.csv")
    assert "b.csv is a link to gone.csv, which is absent" in refusal(tmp_path / given)


@pytest.mark.parametrize("given", ["in", "in/*.csv"])
@pytest.mark.parametrize("output", ["", "in"])
def test_the_output_holds_the_input(tmp_path, given, output):
    put(tmp_path / "in" / "a.csv", "a\n0.5\n")
    with pytest.raises(ConfigError, match=r"in the output's folder.*Give --output a folder of its own"):
        open_source([str(tmp_path / given)], InputOptions(), str(tmp_path / output))


def test_a_pointer_in_place_of_the_data(tmp_path):
    assert "git lfs pull" in refusal(put(tmp_path / "a.parquet", "version https://git-lfs.github.com/spec/v1\n"))


def test_text_of_an_unknown_format_is_not_offered_as_binary(tmp_path):
    message = refusal(put(tmp_path / "a.dat", "first,second\n0.5,1.5\n"))
    assert "--input-format csv" in message and "--dtype" not in message


@pytest.mark.slow
def test_windows_is_refused_by_name():
    program = """
import platform, signal
del signal.SIGKILL
from featpack.pipeline.cli import run_command
import featpack.pipeline.runners.local, featpack.pipeline.runners.processes
platform.system = lambda: "Windows"
raise SystemExit(run_command(["run", "--input", "in", "--output", "out"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 2 and "does not run on Windows" in done.stderr
