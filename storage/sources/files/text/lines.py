"""What CSV and JSON Lines share: blocks of whole lines, line numbers, and names that differ only in case or padding."""

import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from .....quantization.errors import DataError
from ....base.batches import MAX_RECORD_BYTES
from ...options import InputOptions, Patterns, Roles
from ..format import InputFormat
from ..input_file import FilePiece, InputFile
from ..sampled import COUNTED_BYTES, Stream, open_stream

BLOCK_BYTES = 2**22
TAIL_BYTES = 2**18
_BOM = b"\xef\xbb\xbf"
_READ_BYTES = 2**16
_OTHER_ENCODING = "Give its encoding with --encoding, such as --encoding cp1252 or --encoding utf-16."


def count_lines(text: bytes) -> int:
    """The line ends in some text."""
    return text.count(b"\n") + (text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0)


class Lines:
    """Reads a text file in whole lines. `position` counts its unpacked bytes."""

    def __init__(self, file: InputFile, stream: Stream, options: InputOptions) -> None:
        self._file, self._options, self.stream = file, options, stream
        self._buffer, self._at, self.position, self._exhausted = b"", 0, 0, False

    def _line_end(self, start: int) -> int:
        """Where in the buffer the first line end from `start` on begins, or else the buffer's length."""
        feed = self._buffer.find(b"\n", start)
        feed = len(self._buffer) if feed < 0 else feed
        carriage = self._buffer.find(b"\r", start, feed)
        return feed if carriage < 0 else carriage

    def _take(self, size: int) -> bytes:
        while True:
            first = self._at + size - 1
            end = self._line_end(first)
            if end - self._at > MAX_RECORD_BYTES:
                begin = max(self._at, *(self._buffer.rfind(mark, self._at, first) + 1 for mark in (b"\n", b"\r")))
                if end - begin > MAX_RECORD_BYTES:
                    limit = f"is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB. Check the format and line ends."
                    limit += " JSON needs one row on each line." * (self._file.format == "jsonl")
                    self.fail(self.position + begin - self._at, limit)
            end += 1 + self._buffer.startswith(b"\r\n", end)
            if self._exhausted or end < len(self._buffer):  # A last "\r" may be half of "\r\n".
                text = self._buffer[self._at : end]
                self._at, self.position = self._at + len(text), self.position + len(text)
                return text
            held = len(self._buffer) - self._at
            more = self.stream.bytes.read(max(size - held, min(held - size, 2**24)) + _READ_BYTES)
            self._buffer, self._at, self._exhausted = self._buffer[self._at :] + more, 0, not more

    @property
    def at_end(self) -> bool:
        """Whether every line has been taken."""
        return self._exhausted and self._at == len(self._buffer)

    def take(self, size: int = 1) -> bytes:
        """The lines that begin in the next `size` bytes, checked to be UTF-8. Empty at the end."""
        start = self.position
        text = self._take(size)
        try:
            if not text.isascii():
                text.decode()
        except UnicodeDecodeError as error:
            self.fail(start + error.start, f"is not UTF-8 text (byte {text[error.start]:#x}). {_OTHER_ENCODING}")
        if start == 0 and b"\0" in text[:4]:
            self.fail(0, f"is not {self._options.encoding} text: it has zero bytes. {_OTHER_ENCODING}")
        return text.removeprefix(_BOM) if start == 0 else text

    def peek(self, size: int) -> list[str]:
        """The lines that begin in the next `size` bytes, left to be taken."""
        text = self._take(size)
        self._buffer, self._at, self.position = text + self._buffer[self._at :], 0, self.position - len(text)
        return [line.decode(errors="replace") for line in text.removeprefix(_BOM).splitlines()]

    def skip_title(self) -> None:
        """Skip the first `--skip-rows` lines."""
        for _ in range(self._options.skip_rows):
            if not self.take():
                break

    def skip_to(self, start: int) -> None:
        """Go on to the first line that begins at `start` or later."""
        if start > self.position and self.stream.plain:
            self.stream.bytes.seek(start - 1)
            self._buffer, self._at, self.position, self._exhausted = b"", 0, start - 1, False
        while start > self.position and self._take(min(start - self.position, BLOCK_BYTES)):
            pass

    def line_at(self, position: int) -> int | None:
        """The number of the line that holds a position, unless counting would take long."""
        if position > COUNTED_BYTES:
            return None
        with open_stream(self._file, self._options.encoding) as stream:
            line, last = 1, b""
            while position and (text := stream.bytes.read(min(position, BLOCK_BYTES))):
                line += count_lines(last + text) - count_lines(last)
                position, last = position - len(text), text[-1:]
            return line

    def fail(self, position: int, problem: str) -> NoReturn:
        """Raise a `DataError` that names the line at a byte position."""
        line = self.line_at(position)
        raise DataError(f"{f'line {line}' if line else f'the line at byte {position:,}'} {problem}")


@contextmanager
def open_lines(file: InputFile, options: InputOptions) -> Iterator[Lines]:
    """Past the lines to skip."""
    with open_stream(file, options.encoding) as stream:
        try:
            lines = Lines(file, stream, options)
            lines.skip_title()
            yield lines
        except UnicodeError as error:
            raise DataError(f"it is not {options.encoding} text ({error}). {_OTHER_ENCODING}") from None


def check_skipped_line(file: InputFile, options: InputOptions, roles: Roles, is_row: Callable[[bytes], bool]) -> None:
    """Raise `DataError` if `--skip-rows` comes from the last run, and the last line that it skips here is a row."""
    if not options.skip_rows or "skip_rows" not in roles.inherited:
        return
    with open_lines(file, options.replace(skip_rows=options.skip_rows - 1)) as lines:
        if is_row(lines.take()):
            raise DataError(
                f"the last run had --skip-rows {options.skip_rows}, but line {options.skip_rows} of this file reads as "
                "a row of data. Give --skip-rows for this run: 0 keeps every line."
            )


class Names:
    """Gives one spelling to names that differ in padding or case: the user's, or else the first one seen."""

    def __init__(self, known: Iterable[str] = (), globs: Sequence[str] = ()) -> None:
        self._exact, self._globs = dict.fromkeys(known), Patterns(*globs)
        self._folded = {name.casefold(): name for name in reversed(self._exact)}

    @classmethod
    def of_user(cls, roles: Roles, options: InputOptions) -> "Names":
        """The column names and globs that the options mention."""
        given = Patterns(*roles.as_used.names, *roles.dropped, *options.text_columns)
        return cls(given.names, given.globs)

    def resolve(self, names: Iterable[str]) -> list[str]:
        """The names of one header or record. Those in it that differ only in case stay apart."""
        names = [name.strip() for name in names]
        if all(name in self._exact for name in names):
            return names
        counts = Counter(name.casefold() for name in names)
        resolved = [
            name if name in self._exact or counts[name.casefold()] > 1 else self._spelling(name) for name in names
        ]
        for name in resolved:
            self._exact[name] = None
            self._folded.setdefault(name.casefold(), name)
        return resolved

    def _spelling(self, name: str) -> str:
        picked = (spelling for spelling in (name, name.lower(), name.upper()) if spelling in self._globs)
        return self._folded.get(name.casefold()) or next(picked, name)


class _Cursor(threading.local):
    """Where the last look-up of a row ended. Bad rows come in order, so the next one goes on from there."""

    piece: tuple[str, str, int, int] | None = None
    places: Generator[str, None, None]
    row, place = 0, ""


class TextFormat(InputFormat):
    """A format of lines of text. Its messages name lines rather than rows."""

    _cursor = _Cursor()

    @abstractmethod
    def row_lines(self, piece: FilePiece, options: InputOptions) -> Iterator[tuple[Lines, int, bytes, list[int]]]:
        """For each block of the piece: its position, its text, and the line in it on which each row begins."""

    def _places(self, piece: FilePiece, options: InputOptions) -> Generator[str, None, None]:
        line = origin = None
        for lines, position, block, starts in self.row_lines(piece, options):
            if line is None:
                counted = lines.line_at(position)
                line, origin = counted or 1, "" if counted else f" from byte {position:,} on"
            yield from (f"line {line + start}{origin}" for start in starts)
            line += count_lines(block)

    def row_location(self, piece: FilePiece, row: int, options: InputOptions) -> str:
        cursor, key = self._cursor, (piece.fragment.path, piece.fragment.version, piece.start, piece.stop)
        if cursor.piece != key or row < cursor.row:
            cursor.piece, cursor.places, cursor.row = key, self._places(piece, options), -1
        while cursor.row < row:
            cursor.row, cursor.place = cursor.row + 1, next(cursor.places)
        return cursor.place if piece.start else f"{cursor.place} (row {row}, counting from 0)"
