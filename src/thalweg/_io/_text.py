"""The one way of opening text: xopen decompresses it, and Python's codecs decode it."""

import codecs
import contextlib
import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from xopen import xopen

from thalweg.errors import InputError

RECORD_LIMIT = 64 * 2**20
_BLOCK = 2**16
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet (.xlsx, .xls, .ods) or a zip archive",
    (b"PAR1\x15",): "a Parquet file",
}
# UTF-8's spelling of accents and punctuation, which Windows-1252 has only by rare accident.
_UTF8 = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}")
_ENCODING_FIX = "Save it as UTF-8, or pass --encoding."

# Turns what does not decode into a NUL, so that one check finds the line of either fault.
codecs.register_error("thalweg-nul", lambda error: ("\0", error.end))


@dataclass(frozen=True)
class Source:
    """A file to read as text, with line ends turned into LF.

    Attributes:
        path: The file. It may be compressed with gzip, xz, bzip2 or Zstandard, whatever its name.
        encoding: None means UTF-8, UTF-16 or UTF-32, or else Windows-1252.
        notify: Receives a sentence for each guess that the reader makes.
    """

    path: Path
    encoding: str | None = None
    notify: Callable[[str], None] = lambda notice: None

    def error(self, line: int | None, cause: str) -> InputError:
        """Return the error for a fault on a line, or in the whole file."""
        return InputError(f"{self.path}{'' if line is None else f', line {line}'}: {cause}")

    def blocks(
        self, size: int = _BLOCK, progress: Callable[[float], None] | None = None
    ) -> Iterator[str]:
        """Yield the text in blocks of characters. ``progress`` is told what share has been read."""
        return self._read(lambda file: file.read(size), progress)

    def lines(self) -> Iterator[str]:
        """Yield the lines, with their ends."""
        for number, line in enumerate(self._read(lambda file: file.readline(RECORD_LIMIT + 1)), 1):
            if len(line) > RECORD_LIMIT:
                raise self.error(number, "the line is over the limit of 64 MiB. Split it.")
            yield line

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """Open the decompressed bytes, and the file on the disk that they come from."""
        try:
            # Given a file with no name, xopen goes by the content. Browsers unpack and keep ".gz".
            with (
                self.path.open("rb", 0) as named,
                open(named.fileno(), "rb", closefd=False) as disk,
                xopen(disk, "rb", threads=0) as stream,
            ):
                yield stream, disk
        except (InputError, MemoryError):
            raise
        # Each decompressor that xopen may choose has an error class of its own.
        except Exception as error:
            reason = getattr(error, "strerror", None) or f"damaged or cut short: {error}"
            raise self.error(None, f"cannot be read ({reason}).") from error

    def _read(
        self, take: Callable[[IO[str]], str], progress: Callable[[float], None] | None = None
    ) -> Iterator[str]:
        for part, share in self._parts(take, told=progress is not None):
            if "\0" in part:
                cause = f"holds a NUL byte or is not valid {self.codec}, so it may be damaged."
                raise self.error(self._first_fault(self.codec), f"{cause} {_ENCODING_FIX}")
            if progress is not None:
                progress(share)
            yield part

    def _parts(self, take: Callable[[IO[str]], str], *, told: bool) -> Iterator[tuple[str, float]]:
        codec = self.codec
        with self.opened() as (stream, disk):
            file, size = io.TextIOWrapper(stream, codec, "thalweg-nul"), self.path.stat().st_size
            part = take(file).removeprefix("\ufeff")
            while part:
                yield part, disk.tell() / size if told else 0.0
                part = take(file)

    def _first_fault(self, codec: str) -> int:
        """Return the first line that does not decode, or that has a NUL."""
        line = 1
        with self.opened() as (stream, _):
            file = io.TextIOWrapper(stream, codec, "thalweg-nul")
            while (block := file.read(_BLOCK)) and "\0" not in block:
                line += block.count("\n")
        return line + block.partition("\0")[0].count("\n")

    @functools.cached_property
    def codec(self) -> str:
        """The encoding. A byte-order mark overrules the one that was given."""
        with self.opened() as (stream, _):
            head = stream.read(8)
        for marks, kind in _NOT_TEXT.items():
            if head.startswith(marks):
                raise self.error(None, f"is {kind}, not text. Save it as CSV, or unpack it.")
        unicode = json.detect_encoding(head)
        if unicode in ("utf-8-sig", "utf-16", "utf-32"):
            return unicode
        if self.encoding is None:
            return (
                unicode
                if unicode != "utf-8" or b"\0" in head or self._is_utf8()
                else self._western()
            )
        try:
            return io.TextIOWrapper(io.BytesIO(), self.encoding).encoding
        except LookupError:
            raise InputError(f"encoding {self.encoding!r} is not a known one.") from None

    def _is_utf8(self) -> bool:
        with self.opened() as (stream, _), contextlib.suppress(UnicodeError):
            for _text in codecs.iterdecode(iter(lambda: stream.read(_BLOCK), b""), "utf-8"):
                pass
            return True
        return False

    def _western(self) -> str:
        """Return Windows-1252 if charset_normalizer finds the accented lines sensible in it."""
        import charset_normalizer

        sample, mixed = b"", False
        with self.opened() as (stream, _):
            while block := stream.read(_BLOCK):
                accents = len(block.translate(None, bytes(range(128))))
                mixed |= 20 * len(_UTF8.findall(block)) > accents
                if accents and len(sample) < _BLOCK:
                    # A few foreign words would vanish among the plain lines.
                    sample += b"\n".join(line for line in block.splitlines() if not line.isascii())
        # The default threshold refuses short lists of accented names.
        if mixed or not charset_normalizer.from_bytes(
            sample, cp_isolation=["cp1252"], threshold=0.8
        ):
            cause = (
                "mixes UTF-8 with another encoding"
                if mixed
                else "is neither UTF-8 nor Windows-1252"
            )
            raise self.error(self._first_fault("utf-8"), f"{cause}. {_ENCODING_FIX}")
        self.notify(f"{self.path}: not UTF-8, so read as Windows-1252; --encoding overrides that.")
        return "cp1252"
