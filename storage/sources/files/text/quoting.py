"""Where a CSV row ends, given its quotes, and the signs that a file is quoted otherwise than the options say."""

import csv
import re
from typing import Any

from ....base.batches import MAX_RECORD_BYTES
from ...options import InputOptions
from .lines import Lines

_QUOTED = re.compile(rb'"(?:[^"]++|"")*+"')
_NUMBER = re.compile(rb" *[-+]?[\d.,]+(e[-+]?\d+)? *", re.IGNORECASE)
_VECTOR = re.compile(rb'"([\w.]+\()?\[+ *[-+]?\d')  # NumPy and torch print a long one on several lines.
ESCAPE_ADVICE = """If the file writes a quote as \\", as Spark does, pass --escape '\\'."""
NO_QUOTE_ADVICE = "If quotes are ordinary characters in this file, pass --quote none."


class Quoting:
    """The user's quote and escape characters, for a file with this `delimiter`."""

    def __init__(self, options: InputOptions, delimiter: str) -> None:
        self.quote = None if options.quote == "none" else options.quote or '"'
        self.escape = None if options.escape == self.quote else options.escape
        self._delimiter, self._stated = delimiter.encode(), options.quote is not None
        inner = rb"[^%s\r\n]" % re.escape(self._delimiter)
        ends_field = rb" *+(?!%s)" % inner
        # Text may follow a closing quote, unless a backslash shows that the quote was not meant to close.
        on_one_line = rb'"(?:[^"\r\n]++|"")*+"(?:(?<!\\")|%s)' % ends_field
        up_to = rb'(?:[^"]++|(?<!%s)(?:%%s)|(?<=%s)")*+' % (inner.replace(b"%", b"%%"), inner.replace(b"%", b"%%"))
        self._to_multiline = re.compile(up_to % on_one_line)
        self._to_unclosed = re.compile(up_to % (on_one_line + b"|" + _QUOTED.pattern + ends_field))
        self._to_partly_quoted = re.compile(up_to % (_QUOTED.pattern + ends_field))

    def for_arrow(self) -> dict[str, Any]:
        """Keywords of `pyarrow.csv.ParseOptions`."""
        return {"quote_char": self.quote or False, "escape_char": self.escape or False}

    def for_csv(self) -> dict[str, Any]:
        """Keywords of `csv.reader`."""
        quoting = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        return {"quotechar": self.quote, "escapechar": self.escape, "quoting": quoting}

    def standard(self, text: bytes) -> bytes:
        """Text of the same length in which `"` is the quote, and nothing is escaped."""
        if self.escape:
            text = re.sub(rb"%s(?:\r\n|.)" % re.escape(self.escape.encode()), _masked, text, flags=re.DOTALL)
        if self.quote != '"':
            text = text.replace(b'"', b"_")
        return text.replace(self.quote.encode(), b'"') if self.quote not in (None, '"') else text

    def spans_lines(self, block: bytes) -> bool:
        """Whether a value may hold a line break."""
        text = self.standard(block)
        if self.escape and text.count(b"\n") != block.count(b"\n"):
            return True
        return b'"' in text and any(line.count(b'"') % 2 for line in text.splitlines())

    def partly_quoted(self, block: bytes) -> int | None:
        """The position of a field that goes on after its closing quote, and so loses its quotes."""
        text = self.standard(block)
        if self._stated or b'"' not in text:
            return None
        return end if (end := _end(self._to_partly_quoted, text)) < len(text) else None

    def closed(self, lines: Lines, block: bytes) -> bytes:
        """The block that `lines` just gave, and the further lines that a value at its end takes."""
        parts, text, opened = [block], self.standard(block), None
        is_simple = b'"' not in text or _end(self._to_multiline, text) == len(text)
        if is_simple and not self.escape:
            return block
        while True:
            if (end := _end(self._to_unclosed, text)) < len(text):
                if opened is None or end:
                    opened = lines.position - len(text) + end
                    advice = ESCAPE_ADVICE if b'\\"' in text[end : end + 2**16].splitlines()[0] else NO_QUOTE_ADVICE
                if _QUOTED.match(text, end) or lines.at_end or lines.position - opened > MAX_RECORD_BYTES:
                    problem = 'opens a quote that is not closed where a field ends. Write a quote as "".'
                    lines.fail(opened, f"{problem} {advice}")
            elif lines.at_end or not text or text.endswith((b"\n", b"\r")):  # Otherwise the line end is escaped.
                break
            parts.append(lines.take())
            text = (b'"\n' if end < len(text) else b"_") + self.standard(parts[-1])
        block = b"".join(parts)
        if not self._stated:
            self._check_multiline_values(lines, self.standard(block))
        return block

    def _check_multiline_values(self, lines: Lines, text: bytes) -> None:
        """In a file that quotes nothing, two stray quotes make one value of all the rows between them."""
        at = 0
        while value := _QUOTED.match(text, _end(self._to_multiline, text, at)):
            start, at = text.rfind(b"\n", 0, value.start()) + 1, value.end()
            rows = text[start : stop if (stop := text.find(b"\n", at)) >= 0 else len(text)].splitlines()
            first, *others = (row.split(self._delimiter) for row in rows)
            alike = [_is_like(first, row) for row in others]
            if alike and alike[-1] and 2 * sum(alike) > len(alike) and not _VECTOR.match(value[0]):
                lines.fail(
                    lines.position - len(text) + value.start(),
                    f"opens a quoted value that swallows the next {len(others):,} lines, which look like rows. "
                    f"{NO_QUOTE_ADVICE} If it is one value, pass --quote '\"'.",
                )


def _masked(match: re.Match[bytes]) -> bytes:
    return b"_" * len(match[0])


def _end(pattern: re.Pattern[bytes], text: bytes, start: int = 0) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _is_like(first: list[bytes], other: list[bytes]) -> bool:
    """Whether two lines have as many fields, with numbers in most of the same ones."""
    if len(first) != len(other) or len(first) < 2:
        return False
    pairs = [(_NUMBER.fullmatch(a), _NUMBER.fullmatch(b)) for a, b in zip(first, other, strict=True) if a and b]
    return sum(bool(a and b) for a, b in pairs) > sum(bool(a) != bool(b) for a, b in pairs)
