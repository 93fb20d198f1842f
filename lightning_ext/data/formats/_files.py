"""A path to bytes, unpacked if need be, and bytes to text in the right encoding."""

import codecs
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from lightning_ext._utils.errors import InputError
from lightning_ext.data._messages import MAX_RECORD_LENGTH, MAX_UNPACKED_BYTES, inform, listed

_CHUNK = 2**20
_MARKS = {  # UTF-32 comes first, because its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old (.xls) or password-protected workbook",
    b"%PDF-": "a PDF",
    b"{\\rtf": "a rich text document",
    b"\xfd7zXZ": "packed with xz",
    b"\x28\xb5\x2f\xfd": "packed with Zstandard",
}
_OTHER_CODE_PAGES = [
    *(f"cp{page}" for page in (850, 874, 932, 949, 950, 1250, 1251, 1253, 1254, 1255, 1256, 1257)),
    *("euc_jp", "gb18030", "koi8_r", "mac_roman"),
]
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")  # rare in text, and a tenth of a binary file
# What other code pages look like when read as Windows-1252: whole words of accented letters, a
# symbol inside a word, or an accented capital after a small letter.
_NOT_WESTERN = re.compile(
    r"[\xc0-\xff]{4,}|[^\x00-\x7f]{6,}|(?<=[a-z])[\xc0-\xd6\xd8-\xde\u0160\u0178\u017d]"
    r"|(?<=[a-z])[\xa1-\xac\xaf\xb1-\xb3\xb6\xb8\xb9\xbc-\xbf\u0192\u02c6\u201a\u2020\u2021](?=[a-z])"
)


def check_exists(path: Path) -> None:
    """Refuse a path that leads nowhere."""
    if not path.exists():
        where = "" if path.is_absolute() else f" in {Path.cwd()}"
        raise InputError(f"{path} does not exist{where}. Check the path.")


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, or the one file inside a gzip or zip file, for reading and seeking."""
    check_exists(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder, but a file was expected. Name a file in it.")
    try:
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            if not stream.seekable():
                raise InputError(f"{path} is a pipe, but is read more than once. Save it first.")
            if peek(stream, 2) == b"\x1f\x8b":
                stream = cast(IO[bytes], stack.enter_context(gzip.open(stream)))
                _check_unpacked_size(stream, path)
            elif peek(stream, 4) == b"PK\x03\x04":
                archive = stack.enter_context(zipfile.ZipFile(stream))
                names = [n for n in archive.namelist() if not re.match(r"__MACOSX/|.*/$", n)]
                if len(names) == 1 and not names[0].endswith(".npy"):
                    if archive.getinfo(names[0]).flag_bits & 1:
                        raise InputError(f"{path} is protected by a password. Unpack it first.")
                    stream = stack.enter_context(archive.open(names[0]))
                    _check_unpacked_size(stream, path)
            stream.seek(0)
            yield stream
    except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged or cut short ({error}). Save it again.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def peek(stream: IO[bytes], size: int) -> bytes:
    """Return a stream's first bytes, and leave it at its start."""
    stream.seek(0)
    start = stream.read(size)
    stream.seek(0)
    return start


def _check_unpacked_size(stream: IO[bytes], path: Path) -> None:
    while stream.read(_CHUNK):
        if stream.tell() > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**20:,} MiB. "
                "If it really is that large, unpack it first."
            )


def decode(stream: IO[bytes], name: str, encoding: str | None) -> io.TextIOWrapper:
    """Return a stream as text with its line endings untouched, after checking all of it."""
    start = peek(stream, 2**16)
    for magic, what in _FOREIGN.items():
        if start.startswith(magic):
            raise InputError(f"{name} is {what}. Save it as CSV, xlsx, JSON Lines or Parquet.")
    marked = next((codec for mark, codec in _MARKS.items() if start.startswith(mark)), None)
    codec = marked or encoding or _unmarked_unicode(start)
    opening = start.decode(codec, "replace").rstrip("\0")
    if len(_CONTROL.findall(opening)) > 2 + len(opening) / 20:
        raise InputError(
            f"{name} is not {codec} text, nor another format that can be read. Save it as CSV, "
            "xlsx, JSON Lines or Parquet."
        )
    fault = _first_fault(stream, codec)
    if fault and not (marked or encoding) and codec == "utf-8":
        codec = _legacy_encoding(stream, name, fault)
        fault = _first_fault(stream, codec)
    if fault:
        raise InputError(
            f"{name}, line {fault}: this is not {codec} text. Save the file as UTF-8, or set "
            "encoding to the one that it has."
        )
    stream.seek(0)
    return io.TextIOWrapper(stream, "utf-8-sig" if codec == "utf-8" else codec, newline="")


def _unmarked_unicode(start: bytes) -> str:
    """Tell UTF-16 from UTF-8 by the zero beside each ASCII character."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    codec = "utf-16-le" if odd > even else "utf-16-be"
    line_ends = sum(map(start.decode(codec, "replace").count, "\r\n"))
    lopsided = max(even, odd) > max(2 * min(even, odd), 2)
    # Text in an Asian script has few zeros, but its line ends show the encoding.
    wide = max(even, odd) > len(start) / 4 or line_ends > sum(map(start.count, b"\r\n")) / 4
    return codec if lopsided and wide else "utf-8"


def _first_fault(stream: IO[bytes], codec: str) -> int | None:
    """Return the first line that ``codec`` cannot decode."""
    stream.seek(0)
    decoder, line = codecs.getincrementaldecoder(codec)(), 1
    while True:
        chunk = stream.read(_CHUNK)
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            return line + error.object.count(b"\n", 0, error.start)
        except UnicodeError:  # UTF-16 was asked for, and there is no byte-order mark
            return line
        if not chunk:
            return None
        line += text.count("\n")


def _legacy_encoding(stream: IO[bytes], name: str, fault: int) -> str:
    """Accept Windows-1252 if the text reads as Western. Other code pages are too alike to guess."""
    stream.seek(0)
    sample = b""
    while len(sample) < 2**16 and (chunk := stream.read(_CHUNK)):
        if not chunk.isascii():
            sample += b"\n".join(line for line in chunk.splitlines() if not line.isascii())
    sample = sample[: 2**16]
    lines = sample.split(b"\n")
    as_utf8 = sum("\ufffd" not in line.decode("utf-8", "replace") for line in lines)
    if as_utf8 > len(lines) / 10:
        raise InputError(
            f"{name} mixes encodings: it holds UTF-8, but line {fault} does not. Retype that line, "
            "or set encoding to cp1252 to read all of it as Windows text."
        )
    western = sample.decode("cp1252", "replace")
    foreign = sum(map(len, _NOT_WESTERN.findall(western))) + 3 * western.count("\ufffd")
    if foreign <= sum(byte > 127 for byte in sample) / 10:
        # Turkish or Croatian can pass for Western, and only a reader can tell.
        words = list(dict.fromkeys(re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", western)))
        inform(
            f"{name} is not UTF-8, so it is read as Windows-1252: {listed(words[:8], most=8)}. "
            "If those look wrong, set encoding."
        )
        return "cp1252"
    import charset_normalizer  # only this message needs it

    guess = charset_normalizer.from_bytes(sample, cp_isolation=_OTHER_CODE_PAGES).best()
    hint = f" It may be {guess.encoding}." if guess else ""
    raise InputError(
        f"{name} is not UTF-8 (see line {fault}), and does not read as Windows-1252.{hint} Save it "
        "as UTF-8, or set encoding to the one that it has."
    )


def read_lines(text: IO[str], name: str) -> Iterator[str]:
    """Yield the lines from the start, each ending in one line feed whatever it ended in."""
    text.seek(0)
    number, after_return = 0, False
    while line := text.readline(MAX_RECORD_LENGTH + 1):
        # Python's csv module on Windows ends lines in CR CR LF if the file is opened carelessly.
        doubled, after_return = after_return and line == "\r\n", line[-1] == "\r"
        if doubled:
            continue
        number += 1
        if len(line) > MAX_RECORD_LENGTH:
            raise InputError(
                f"{name}, line {number}: the line is longer than the limit of "
                f"{MAX_RECORD_LENGTH:,} characters. Put each example on a line of its own."
            )
        # Joined files have byte-order marks inside, and fixed-width exports pad with zeros.
        yield line.replace("\0", "").rstrip("\r\n\x1a").lstrip("\ufeff") + "\n"
