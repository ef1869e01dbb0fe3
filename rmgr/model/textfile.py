"""The one reader of the files that users type, as editors really save them."""

from __future__ import annotations

import sys
from json import detect_encoding

from rmgr.model.errors import Refusal, invalid


def read_bytes(path: str, what: str, limit: int) -> bytes:
    """From a file, or stdin for `-`. `what` names the file in a refusal."""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1) if sys.stdin else b""
        else:
            with open(path, "rb") as file:
                data = file.read(limit + 1)
    except OSError as error:
        raise invalid(f"cannot read {what}: {error.strerror}") from None
    if len(data) > limit:
        raise Refusal("too_large", f"{what} is larger than {limit >> 20} MiB")
    return data


def read_text(path: str, what: str, limit: int, errors: str = "strict") -> str:
    return decode_text(read_bytes(path, what, limit), what, errors)


def decode_text(data: bytes, what: str, errors: str = "strict") -> str:
    """Text with LF line ends and no BOM. `errors="replace"` suits formats with letters only in comments."""
    text = _decode(data, what, errors).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise invalid(f"{what} is not text (it holds a NUL byte); save it as UTF-8")
    return text


def clean_script(data: bytes, what: str = "the script") -> bytes:
    """A job script as a shell can run it. One in an 8-bit encoding keeps its bytes."""
    data = _decode(data, what, "surrogateescape").encode(errors="surrogateescape")
    # Judged by the first line alone: a self-extracting script's payload must stay as it is.
    first_line, newline, _ = data.partition(b"\n")
    if not newline:
        return data.replace(b"\r", b"\n")
    return data.replace(b"\r\n", b"\n") if first_line.endswith(b"\r") else data


def _decode(data: bytes, what: str, errors: str) -> str:
    try:
        return data.decode(detect_encoding(data), errors)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        place = f"byte 0x{error.object[error.start]:02x} on line {line}"
        raise invalid(f"{what} is not {error.encoding.upper()} ({place}); save it as UTF-8") from None
