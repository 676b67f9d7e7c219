"""Random commands, killed and racing: no committed row is lost, and no deleted one returns."""

import contextlib
import io
import itertools
import signal
import subprocess
import sys

import pytest

from featpack.pipeline.cli import run_command
from featpack.quantization import FeatpackError
from featpack.storage.filesystems.files import LocalFileSystem
from support.data import ROOT
from support.dying import WRITES
from support.living_table import LivingTable
from support.operations import featpack

MOST_WRITES = 22


def status_of(words):
    with contextlib.redirect_stdout(io.StringIO()):
        return run_command(list(map(str, words)))


@contextlib.contextmanager
def from_write(number, action):
    """Call `action` ahead of each write to the disk from that one on."""
    writes = itertools.count(1)

    def watched(original):
        def write(*arguments):
            if next(writes) >= number:
                action()
            return original(*arguments)

        return write

    with pytest.MonkeyPatch.context() as patch:
        for name in WRITES:
            patch.setattr(LocalFileSystem, name, watched(getattr(LocalFileSystem, name)))
        yield


def halt(table, words):
    """As a kill, in this process: from some write on, none reaches the disk."""

    def fail():
        raise FeatpackError("halted")

    with from_write(table.random.randint(1, MOST_WRITES), fail):
        status_of(words)


def kill(table, words):
    point = f"write {table.random.randint(1, MOST_WRITES)}"
    ended = subprocess.run(
        [sys.executable, ROOT / "tests/support/dying.py", point, *map(str, words)], capture_output=True
    )
    assert ended.returncode in (0, -signal.SIGKILL), ended.stderr


def interrupted(table, stop):
    words, apply = table.choose()
    stop(table, words)
    assert table.held() in (table.expected(), table.expected(apply(table.runs)))
    if table.random.random() < 0.5:
        featpack("clean", table.output)
    featpack(*words)
    table.committed(words, apply)


def race(table):
    """One command and then `clean` run whole while another is under way. That one may lose, and is run again."""
    (first, apply_first), (second, apply_second) = table.choose(), table.choose()
    if first[0] == second[0] == "run" and first[first.index("--run-name") + 1] in second:
        return
    pending, order, before = (
        [second],
        [(first, apply_first), (second, apply_second)],
        (table.output / "manifest.json").read_bytes(),
    )

    def overtake():
        if pending and pending.pop():
            if (table.output / "manifest.json").read_bytes() == before:
                order.reverse()
            featpack(*second)
            featpack("clean", table.output)

    with from_write(table.random.randint(1, MOST_WRITES), overtake):
        status = status_of(first)
    if status:
        assert status == 1 and not pending
        featpack(*first)
    for words, apply in order[: 1 if pending else 2]:
        table.committed(words, apply)


def live(table, steps, stop):
    for _ in range(steps):
        if (draw := table.random.random()) < 0.3:
            interrupted(table, stop)
        elif draw < 0.5:
            race(table)
        else:
            words, apply = table.choose()
            featpack(*words)
            table.committed(words, apply)
        table.check()


def test_a_short_life(tmp_path):
    live(LivingTable(tmp_path, 0, "arrow"), 12, halt)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "format", "stop"), [(3, "parquet", halt), (4, "tfrecord", kill)])
def test_a_long_life(tmp_path, seed, format, stop):
    live(LivingTable(tmp_path, seed, format), 30, stop)
